"""bf16 and fp8, which numpy lacks and Triton's interpreter holds as unsigned integers."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FloatFormat:
    fraction_bits: int
    min_exponent: int  # of a normal number
    largest: float


# By Triton's names.
FORMATS = {
    "fp32": FloatFormat(23, -126, float(np.finfo(np.float32).max)),
    "fp16": FloatFormat(10, -14, 65504.0),
    "bf16": FloatFormat(7, -126, 2.0**128 - 2.0**120),
    "fp8e4nv": FloatFormat(3, -6, 448.0),
    "fp8e5": FloatFormat(2, -14, 57344.0),
}
HELD_AS_INTEGERS = ("bf16", "fp8e4nv", "fp8e5")
_E4M3_NAN = 0x7F


def decode(data: np.ndarray, name: str) -> np.ndarray:
    """The values that the interpreter's `data` stands for."""
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    if name == "fp8e5":
        return (data.astype(np.uint16) << 8).view(np.float16).astype(np.float32)
    if name == "fp8e4nv":
        return _E4M3_VALUES[data]
    return data


def encode(values: np.ndarray, name: str, *, toward_zero: bool = False) -> np.ndarray:
    """Rounds once, by default to nearest even. fp8 saturates, as a GPU's conversion does."""
    if name == "bf16" and values.dtype == np.float32 and not (values.view("u4") & 0xFFFF).any():
        return (values.view("u4") >> 16).astype(np.uint16)  # such as a masked load's `other`
    form, values = FORMATS[name], values.astype(np.float64)
    unit = np.ldexp(
        1.0, np.maximum(np.frexp(values)[1] - 1, form.min_exponent) - form.fraction_bits
    )
    rounded = (np.trunc if toward_zero else np.rint)(values / unit) * unit
    if name == "bf16":
        return (rounded.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    rounded = rounded.clip(-form.largest, form.largest)
    if name == "fp8e5":
        return (rounded.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8)
    # Scaled by the difference of their biases, e4m3 has fp16's exponent field and subnormals.
    half = (rounded / 2**8).astype(np.float16).view(np.uint16)
    return np.where(np.isnan(values), _E4M3_NAN, half >> 8 & 0x80 | half >> 7 & 0x7F).astype("u1")


def _e4m3_values() -> np.ndarray:
    magnitudes = (np.arange(128, dtype=np.uint16) << 7).view(np.float16).astype(np.float32) * 2**8
    magnitudes[_E4M3_NAN] = np.nan
    return np.concatenate([magnitudes, -magnitudes])


_E4M3_VALUES = _e4m3_values()
