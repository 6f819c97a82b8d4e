"""Emits LLVM code that converts between fp32 and the dtypes in memory."""

import platform
from functools import partial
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
    """Round a number or a vector to nearest even. Every NaN gets the same bits, on every CPU."""
    bits, halves = b.bitcast(x, like(x, I32)), like(x, I16)
    constant = partial(filled, bits)
    bits = b.select(b.fcmp_unordered("uno", x, x), constant(0x7FC00000), bits)
    if dtype == "float32":
        return b.bitcast(bits, x.type)
    if dtype == "bfloat16":
        return b.trunc(_shifted_to_even(b, bits, 16), halves)
    if _HAS_FP16:
        return b.bitcast(b.fptrunc(b.bitcast(bits, x.type), like(x, ir.HalfType())), halves)
    size = b.and_(bits, constant(0x7FFFFFFF))
    # Adding 0.5 rounds a small number to a multiple of 2^-24, which is a subnormal's spacing.
    subnormal = b.bitcast(b.fadd(b.bitcast(size, x.type), filled(x, 0.5)), bits.type)
    half = b.sub(subnormal, constant(0x3F000000))
    normal = _shifted_to_even(b, b.sub(size, constant(_FP16_TO_FP32_EXPONENT)), 13)
    infinity, nan = constant(0x7C00), constant(0x7E00)
    for least, result in ((0x38800000, normal), (0x47800000, infinity), (0x7FC00000, nan)):
        half = b.select(b.icmp_unsigned(">=", size, constant(least)), result, half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, constant(16)), constant(0x8000))), halves)


def _shifted_to_even(b: Any, bits: Any, places: int) -> Any:
    shift, almost_half = filled(bits, places), filled(bits, 2 ** (places - 1) - 1)
    odd = b.and_(b.lshr(bits, shift), filled(bits, 1))
    return b.lshr(b.add(b.add(bits, odd), almost_half), shift)
