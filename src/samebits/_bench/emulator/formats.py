"""Maps PTX's number types to numpy's, and rounds to its float types."""

from dataclasses import dataclass

import numba
import numpy as np


@dataclass(frozen=True)
class FloatFormat:
    fraction_bits: int
    min_exponent: int  # of a normal number
    largest: float


FORMATS = {
    "f32": FloatFormat(23, -126, 2.0**128 - 2.0**104),
    "tf32": FloatFormat(10, -126, 2.0**128 - 2.0**117),
    "f16": FloatFormat(10, -14, 65504.0),
    "bf16": FloatFormat(7, -126, 2.0**128 - 2.0**120),
    "e4m3": FloatFormat(3, -6, 448.0),
    "e5m2": FloatFormat(2, -14, 57344.0),
}
FORMATS |= {"fp32": FORMATS["f32"], "fp16": FORMATS["f16"]}  # as `explain` names them
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# How a register holds each type. The floats that numpy lacks are held as their bits.
DTYPES = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **dict.fromkeys(("e4m3", "e5m2"), UNSIGNED[1]),
    **dict.fromkeys(("f16", "bf16"), UNSIGNED[2]),
    "tf32": UNSIGNED[4],
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "pred": np.dtype(bool),
}
_ROUNDINGS = {
    "rn": np.rint,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}


def decode(bits: np.ndarray, kind: str) -> np.ndarray:
    """Return the values that registers of this type hold. The narrow floats become fp32."""
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if kind == "tf32":
        return (bits & 0xFFFF_E000).view(np.float32)
    return _VALUES[kind].take(bits) if kind in _VALUES else bits


def encode(values: np.ndarray, kind: str, mode: str = "rn", saturate: bool = False) -> np.ndarray:
    """Round floats once to a type, and return them as its registers hold them.

    As on a GPU, every NaN becomes the same one. With `saturate`, nothing becomes infinite.
    `values` may be overwritten.
    """
    if kind == "f64":
        return values
    plain = mode == "rn" and not saturate
    if not (plain and (kind in ("f32", "f16") or (kind == "bf16" and values.itemsize == 4))):
        values = _rounded(values.astype(np.float64), FORMATS[kind], mode, saturate)
    if kind in ("f32", "tf32", "bf16"):
        values = np.asarray(values, np.float32)
        _finish(values.ravel("K").view(np.uint32), kind == "bf16")
        if kind == "bf16":
            return values.view(np.uint32).astype(np.uint16)
        return values.view(DTYPES[kind])
    # Scaled by the difference of their biases, e4m3 has fp16's exponent field and subnormals.
    half = (values / 2**8 if kind == "e4m3" else values).astype(np.float16).view(np.uint16)
    half = np.where(np.isnan(values), np.uint16(0x7FFF), half)
    if kind == "e4m3":
        return (half >> 8 & 0x80 | half >> 7 & 0x7F).astype(np.uint8)
    return half if kind == "f16" else (half >> 8).astype(np.uint8)


def to_integral(values: np.ndarray, mode: str) -> np.ndarray:
    return _ROUNDINGS[mode](values)  # type: ignore[operator]


def _rounded(values: np.ndarray, form: FloatFormat, mode: str, saturate: bool) -> np.ndarray:
    exponent = np.maximum(np.frexp(values)[1] - 1, form.min_exponent)
    unit = np.ldexp(1.0, exponent - form.fraction_bits)
    rounded = to_integral(values / unit, mode) * unit
    # A rounding toward zero stops at the largest number.
    inward = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
    beyond = np.where(saturate | (inward & np.isfinite(values)), form.largest, np.inf)
    return np.where(abs(rounded) > form.largest, np.copysign(beyond, values), rounded)


@numba.njit(cache=True)
def _finish(bits: np.ndarray, to_bf16: bool) -> None:
    """Make each fp32 NaN canonical, and then round to bf16 in the low half if asked."""
    for i in range(len(bits)):
        word = bits[i]
        is_nan = word & 0x7FFF_FFFF > 0x7F80_0000
        if to_bf16:
            bits[i] = 0x7FFF if is_nan else (word + 0x7FFF + (word >> 16 & 1)) >> 16
        else:
            bits[i] = 0x7FFF_FFFF if is_nan else word


def _value_tables() -> dict[str, np.ndarray]:
    half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    e4m3 = np.append(half[: 127 << 7 : 1 << 7] * 2**8, np.float32("nan"))
    return {"f16": half, "e5m2": half[:: 1 << 8].copy(), "e4m3": np.concatenate([e4m3, -e4m3])}


_VALUES = _value_tables()
