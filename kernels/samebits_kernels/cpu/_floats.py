"""Emits LLVM code that converts between fp32 and the dtypes in memory."""

import platform
from typing import Any

from llvmlite import ir

from samebits_kernels.cpu._intrinsics import F32, FEATURES, I16, I32, filled, like
from samebits_kernels.cpu._pairs import PAIR, read_pairs

_HAS_FP16 = "+f16c" in FEATURES or platform.machine().lower() in ("arm64", "aarch64")
_FP16_TO_FP32_EXPONENT = (127 - 15) << 23


def widened(b: Any, stored: Any, dtype: str) -> Any:
    """Convert a number or a vector to fp32, exactly. 16-bit floats arrive as integers."""
    if dtype == "float32":
        return stored
    if dtype == PAIR:
        return read_pairs(b, stored)
    if dtype == "float16" and _HAS_FP16:
        return b.fpext(b.bitcast(stored, like(stored, ir.HalfType())), like(stored, F32))
    bits, floats = b.zext(stored, like(stored, I32)), like(stored, F32)
    if dtype == "bfloat16":
        return b.bitcast(b.shl(bits, filled(bits, 16)), floats)
    size = b.shl(b.and_(bits, filled(bits, 0x7FFF)), filled(bits, 13))
    moved = b.bitcast(size, floats)
    finite = b.bitcast(b.fmul(moved, filled(moved, 2.0**112)), bits.type)
    special = b.icmp_unsigned(">=", size, filled(bits, 0x7C00 << 13))
    size = b.select(special, b.or_(size, filled(bits, 0x7F800000)), finite)
    sign = b.shl(b.and_(bits, filled(bits, 0x8000)), filled(bits, 16))
    return b.bitcast(b.or_(sign, size), floats)


def rounded(b: Any, x: Any, dtype: str) -> Any:
    """Round one number to nearest even. Every NaN gets the same bits, since CPUs differ there."""
    bits = b.select(b.fcmp_unordered("uno", x, x), I32(0x7FC00000), b.bitcast(x, I32))
    if dtype == "float32":
        return b.bitcast(bits, F32)
    if dtype == "bfloat16":
        return b.trunc(_shifted_to_even(b, bits, 16), I16)
    if _HAS_FP16:
        return b.bitcast(b.fptrunc(b.bitcast(bits, F32), ir.HalfType()), I16)
    size = b.and_(bits, I32(0x7FFFFFFF))
    # Adding 0.5 rounds a small number to a multiple of 2^-24, which is a subnormal's spacing.
    half = b.sub(b.bitcast(b.fadd(b.bitcast(size, F32), F32(0.5)), I32), I32(0x3F000000))
    normal = _shifted_to_even(b, b.sub(size, I32(_FP16_TO_FP32_EXPONENT)), 13)
    for least, result in (
        (0x38800000, normal),
        (0x47800000, I32(0x7C00)),
        (0x7FC00000, I32(0x7E00)),
    ):
        half = b.select(b.icmp_unsigned(">=", size, I32(least)), result, half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, I32(16)), I32(0x8000))), I16)


def _shifted_to_even(b: Any, bits: Any, places: int) -> Any:
    odd = b.and_(b.lshr(bits, I32(places)), I32(1))
    return b.lshr(b.add(b.add(bits, odd), I32(2 ** (places - 1) - 1)), I32(places))
