"""Multiplies bf16 two at a time, by `vdpbf16ps`, with the bits of two fused multiply-adds.

That instruction takes the upper half of each word first, and flushes subnormals. So the halves are
swapped as they are read, and a number small enough to lead to a subnormal is read as NaN. Whoever
then finds a sum that is not finite must compute it again without pairs.
"""

from typing import Any

from llvmlite import binding, ir

from samebits_kernels.cpu._intrinsics import F32, FEATURES, I16, I32, call, filled, like, pick

PAIR = "bfloat16x2"  # as a view's element: two neighbours along K, in the place of one fp32

# Zen does twice an FMA's work with it. We know of no other CPU where it is the faster way.
HAS_PAIRS = "+avx512bf16" in FEATURES and binding.get_host_cpu_name() in ("znver4", "znver5")

# The bits of 2^-56. Numbers this large are multiples of 2^-63, so their products and all sums of
# those are multiples of 2^-126, the least normal number.
_LEAST = (127 - 56) << 7
_NAN = 0x7FC0


def read_pairs(b: Any, stored: Any) -> Any:
    count = 2 * getattr(stored.type, "count", 1)
    halves = b.bitcast(stored, ir.VectorType(I16, count))
    below = b.sub(b.and_(halves, filled(halves, 0x7FFF)), filled(halves, 1))  # 0 wraps around
    tiny = b.icmp_unsigned("<", below, filled(halves, _LEAST - 1))
    halves = b.select(tiny, filled(halves, _NAN), halves)
    return b.bitcast(pick(b, halves, halves, [half ^ 1 for half in range(count)]), stored.type)


def add_pair_products(b: Any, x: Any, y: Any, sums: Any) -> Any:
    """Add both products of each pair to `sums`, which has 8, 16 or 32 lanes."""
    lanes = sums.type.count
    if lanes == 32:
        low, high = (
            add_pair_products(b, *(pick(b, v, v, [*range(j, j + 16)]) for v in (x, y, sums)))
            for j in (0, 16)
        )
        return pick(b, low, high, [*range(32)])
    words = (b.bitcast(v, like(v, I32)) for v in (x, y))
    return call(b, f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", like(sums, F32), sums, *words)
