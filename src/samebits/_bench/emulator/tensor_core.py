"""A tensor core's arithmetic, bit for bit, and the fused multiply-add of the other cores.

The model is that of Faizan A. Khattak and Mantas Mikaitis, "Accurate Models of NVIDIA Tensor
Cores". One step aligns a group of exact products and the accumulator to the largest exponent among
them, truncates each, adds them exactly, and truncates the sum.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from samebits._bench.emulator.formats import FORMATS

_EXPONENT_FIELD = 0x7FF << 52
_LOWEST_ALIGNMENT = 2.0**-133
_NAN = np.uint32(0x7FFF_FFFF).view(np.float32)  # the only one that a tensor core returns


@dataclass(frozen=True)
class TensorCore:
    group: int  # products in one step
    kept_bits: int  # fraction bits that survive the alignment


def multiply_add(
    core: TensorCore, a: np.ndarray, b: np.ndarray, c: np.ndarray, a_format: str, b_format: str
) -> np.ndarray:
    """c[M, N] + a[M, K] @ b[K, N] in c's dtype, for operands whose values fit those formats."""
    half = c.dtype == np.float16
    result = FORMATS["fp16" if half else "fp32"]
    # In a decode step most of a tile is padding, whose rows are all alike.
    fresh = np.append(True, (a[1:] != a[:-1]).any(1) | (c[1:] != c[:-1]).any(1))
    a, b, out = (np.array(x, np.float64, order="C") for x in (a[fresh], b, c[fresh]))
    _steps(
        *(a, 2.0 ** FORMATS[a_format].min_exponent),
        *(b, 2.0 ** FORMATS[b_format].min_exponent),
        *(out, 2.0**result.min_exponent, result.largest),
        *(core.group, 2.0**core.kept_bits, 2.0 ** min(core.kept_bits, result.fraction_bits), half),
    )
    return np.where(np.isnan(out), _NAN, out.astype(np.float32)).astype(c.dtype)[fresh.cumsum() - 1]


@numba.njit
def _binade(x: float, smallest_normal: float) -> float:
    """2 to the power of x's exponent field. A zero has none, and takes no part in the alignment."""
    power = np.int64(np.float64(x).view(np.int64) & _EXPONENT_FIELD).view(np.float64)
    return min(max(power, smallest_normal), 2.0**127) if x != 0 else 0.0


@numba.njit(cache=True, error_model="numpy")
def _steps(
    a: np.ndarray,
    a_normal: float,
    b: np.ndarray,
    b_normal: float,
    out: np.ndarray,
    out_normal: float,
    out_largest: float,
    group: int,
    aligned_units: float,
    out_units: float,
    to_nearest: bool,
) -> None:
    """Every value here is exact in fp64, which also carries infinities and NaN as a GPU does."""
    (rows, depth), columns = a.shape, b.shape[1]
    b_binades = np.empty_like(b)
    for k in range(depth):
        for n in range(columns):
            b_binades[k, n] = _binade(b[k, n], b_normal)
    scale, total = np.empty(columns), np.empty(columns)
    for m in range(rows):
        acc = out[m]
        for first in range(0, depth, group):
            end = min(first + group, depth)
            for n in range(columns):
                scale[n] = max(_binade(acc[n], out_normal), _LOWEST_ALIGNMENT)
            for k in range(first, end):
                binade = _binade(a[m, k], a_normal)
                if binade != 0:
                    for n in range(columns):
                        scale[n] = max(scale[n], binade * b_binades[k, n])
            for n in range(columns):
                scale[n] = aligned_units / scale[n]
                total[n] = np.trunc(acc[n] * scale[n])
            for k in range(first, end):
                factor = a[m, k]
                for n in range(columns):
                    total[n] += np.trunc(factor * b[k, n] * scale[n])
            for n in range(columns):
                exact = total[n] / scale[n]
                unit = max(_binade(exact, out_normal), out_normal) / out_units
                rounded = (np.rint(exact / unit) if to_nearest else np.trunc(exact / unit)) * unit
                acc[n] = rounded * np.inf if abs(rounded) > out_largest else rounded + 0.0


@intrinsic
def _fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return z(x, y, z), lambda _, builder, __, operands: builder.fma(*operands)


@numba.vectorize(cache=True)
def fma(x: Any, y: Any, z: Any) -> Any:
    return _fma(x, y, z)


@numba.njit(cache=True)
def fma_chain(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Adds a[M, K] @ b[K, N] to `out`, one fused multiply-add after another along K."""
    for m in range(a.shape[0]):
        for k in range(a.shape[1]):
            factor = a[m, k]
            for n in range(b.shape[1]):
                out[m, n] = _fma(factor, b[k, n], out[m, n])
    return out
