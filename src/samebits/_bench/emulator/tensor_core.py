"""Models a tensor core's arithmetic bit for bit, and the fused multiply-add of the other cores.

The model is that of Faizan A. Khattak and Mantas Mikaitis, "Accurate Models of NVIDIA Tensor
Cores". One step aligns a group of exact products and the accumulator to the largest exponent among
them, truncates each, adds them exactly, and truncates the sum.
"""

from collections.abc import Callable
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
    """Return c[..., M, N] + a[..., M, K] @ b[..., K, N] in c's dtype.

    The values of a and b must fit their formats.
    """
    half = c.dtype == np.float16
    result = FORMATS["fp16" if half else "fp32"]
    a, b, before = (
        np.ascontiguousarray(x, np.float32).reshape(-1, *x.shape[-2:]) for x in (a, b, c)
    )
    out = np.empty_like(before)
    _steps(
        *(a, 2.0 ** FORMATS[a_format].min_exponent),
        *(b, 2.0 ** FORMATS[b_format].min_exponent),
        *(before, out, 2.0**result.min_exponent, result.largest),
        *(core.group, 2.0**core.kept_bits, 2.0 ** min(core.kept_bits, result.fraction_bits), half),
    )
    return out.astype(c.dtype, copy=False).reshape(c.shape)


@numba.njit(inline="always")
def _binade(x: float, smallest_normal: float) -> float:
    """Return 2 to the power of x's exponent field. A zero takes no part in the alignment."""
    power = np.int64(np.float64(x).view(np.int64) & _EXPONENT_FIELD).view(np.float64)
    return min(max(power, smallest_normal), 2.0**127) if x != 0 else 0.0


@numba.njit(inline="always")
def _repeats_last_row(x: np.ndarray, tile: int, row: int) -> bool:
    different = False
    for column in range(x.shape[2]):
        different |= x[tile, row, column] != x[tile, row - 1, column]
    return not different


@numba.njit(cache=True, error_model="numpy")
def _steps(
    a: np.ndarray,
    a_normal: float,
    b: np.ndarray,
    b_normal: float,
    c: np.ndarray,
    out: np.ndarray,
    out_normal: float,
    out_largest: float,
    group: int,
    aligned_units: float,
    out_units: float,
    to_nearest: bool,
) -> None:
    """Fill `out`, working in fp64, where each step is exact and non-finite values carry over."""
    (tiles, rows, depth), columns = a.shape, b.shape[2]
    b_values, b_binades = np.empty((depth, columns)), np.empty((depth, columns))
    acc, scale, total = np.empty(columns), np.empty(columns), np.empty(columns)
    for tile in range(tiles):
        for k in range(depth):
            for n in range(columns):
                b_values[k, n] = b[tile, k, n]
                b_binades[k, n] = _binade(b_values[k, n], b_normal)
        for m in range(rows):
            # In a decode step most of a tile is padding, whose rows are all alike.
            if m and _repeats_last_row(a, tile, m) and _repeats_last_row(c, tile, m):
                for n in range(columns):
                    out[tile, m, n] = out[tile, m - 1, n]
                continue
            for n in range(columns):
                acc[n] = c[tile, m, n]
            for first in range(0, depth, group):
                end = min(first + group, depth)
                for n in range(columns):
                    scale[n] = max(_binade(acc[n], out_normal), _LOWEST_ALIGNMENT)
                for k in range(first, end):
                    binade = _binade(a[tile, m, k], a_normal)
                    for n in range(columns):
                        scale[n] = max(scale[n], binade * b_binades[k, n])
                for n in range(columns):
                    scale[n] = aligned_units / scale[n]
                    total[n] = np.trunc(acc[n] * scale[n])
                for k in range(first, end):
                    factor = np.float64(a[tile, m, k])
                    for n in range(columns):
                        total[n] += np.trunc(factor * b_values[k, n] * scale[n])
                for n in range(columns):
                    exact = total[n] / scale[n]
                    unit = max(_binade(exact, out_normal), out_normal) / out_units
                    units = exact / unit
                    rounded = (np.rint(units) if to_nearest else np.trunc(units)) * unit
                    acc[n] = rounded * np.inf if abs(rounded) > out_largest else rounded + 0.0
            for n in range(columns):
                out[tile, m, n] = np.float32(acc[n]) if acc[n] == acc[n] else _NAN


@intrinsic
def _fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return z(x, y, z), lambda _, builder, __, operands: builder.fma(*operands)


@numba.njit(cache=True)
def _fma_loop(x: np.ndarray, y: np.ndarray, z: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = _fma(x[i], y[i], z[i])


def fma(x: Any, y: Any, z: Any) -> np.ndarray:
    """Return x * y + z, rounded once."""
    return elementwise(_fma_loop, (x, y, z))


def elementwise(loop: Callable[..., None], operands: tuple, *options: Any) -> np.ndarray:
    """Broadcast operands, and call a compiled loop on flat copies of them and on the result."""
    shape = np.broadcast(*operands).shape
    arrays = np.empty((len(operands), *shape), np.result_type(*operands))
    for index, operand in enumerate(operands):
        arrays[index] = operand
    out = np.empty(shape, arrays.dtype)
    loop(*arrays.reshape(len(operands), -1), out.ravel(), *options)
    return out


@numba.njit(cache=True)
def fma_chain(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Add a[M, K] @ b[K, N] to `out`, one fused multiply-add after another along K."""
    for m in range(a.shape[0]):
        for k in range(a.shape[1]):
            factor = a[m, k]
            for n in range(b.shape[1]):
                out[m, n] = _fma(factor, b[k, n], out[m, n])
    return out
