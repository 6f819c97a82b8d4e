"""The tensor-core model again, in exact fractions, to hold the compiled one to."""

import math
from fractions import Fraction

import torch

# products in a step, and fraction bits kept: for 16-bit operands, then for 8
CORES = {
    "a100": ((8, 24),),
    "ada": ((8, 24), (16, 13)),
    "h100": ((16, 25), (32, 13)),
    "b200": ((16, 25),),
}


def _exponent(x, dtype):
    return math.frexp(max(abs(x), torch.finfo(dtype).smallest_normal))[1] - 1


def _truncated(x, exponent):
    return math.trunc(x / Fraction(2) ** exponent) * Fraction(2) ** exponent


def _step(pairs, c, dtype, bits):
    if not math.isfinite(plain := sum(x * y for x, y in pairs) + c):
        return plain
    exponents = [_exponent(x, dtype) + _exponent(y, dtype) for x, y in pairs if x and y]
    top = max([-133, *exponents, *[_exponent(c, torch.float32)] * bool(c)])
    total = sum(_truncated(Fraction(term), top - bits) for term in [c, *(x * y for x, y in pairs)])
    total = float(_truncated(total, _exponent(float(total), torch.float32) - min(bits, 23)))
    return total if abs(total) < 2.0**128 else total * math.inf


def exact_row_dots(gpu, a, b, c):
    group, bits = CORES[gpu][a.element_size() == 1]
    results = []
    for x, y, acc in zip(a.float().tolist(), b.float().tolist(), c.tolist(), strict=True):
        pairs = list(zip(x, y, strict=True))
        for first in range(0, len(pairs), group):
            acc = _step(pairs[first : first + group], acc, a.dtype, bits)
        results.append(acc)
    return torch.tensor(results)
