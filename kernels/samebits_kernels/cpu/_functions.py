"""Computes elementary functions in fp64 from +, −, × and ÷, since libraries' last bits differ.

They are for fp32 arguments, and are right to far less than an fp32 rounding.
"""

import math

import numpy as np

from samebits_kernels.cpu._launch import inlined

_ROUNDER = 1.5 * 2**52  # adding it leaves a whole number in the low bits
_EXPM1 = tuple(1 / math.factorial(n) for n in range(10, 0, -1))
_ATANH = tuple(1 / n for n in range(17, 0, -2))
_SINE = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(17, 0, -2))
# π is their sum. The first two have 26 bits or fewer, so their products with a count are exact.
_PI = (
    float.fromhex("0x1.921fb5p+1"),
    float.fromhex("0x1.110b46p-25"),
    float.fromhex("0x1.1a62633145c07p-53"),
)
# exp(x²) erfc(x) / t for t = 3 / (3 + x): the Chebyshev interpolant on 0 ≤ x ≤ 11, in powers of t.
_ERFC = (
    0.0147519908118504, -0.115921531679654, 0.386051999485562, -0.701668840064343,
    0.776125654330548, -0.614861509968645, 0.381082720369139, -0.0933181319622326,
    0.139399010462846, 0.116319118664625, 0.158478339212593, 0.177422434232272,
    0.188075934768504, 0.188062811338314,
)  # fmt: skip
_ERF = tuple((-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, -1, -1))
_LN2, _ROOT_HALF, _TWO_BY_ROOT_PI = 0.6931471805599453, 0.7071067811865476, 1.1283791670955126


@inlined
def _polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    result = 0.0
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


@inlined
def _exp_parts(x: float) -> tuple[float, float]:
    """Return 2^n and e^r − 1, where x = n ln 2 + r."""
    x = -700.0 if x < -700 else 700.0 if x > 700 else x
    shifted = x * (1 / _LN2) + _ROUNDER
    r = x - (shifted - _ROUNDER) * _LN2
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    return power, r * _polynomial(r, _EXPM1)


@inlined
def exp(x: float) -> float:
    power, rest = _exp_parts(x)
    return power * (1 + rest)


@inlined
def expm1(x: float) -> float:
    power, rest = _exp_parts(x)
    return power * rest + (power - 1)


@inlined
def log(x: float) -> float:
    """Split x into 2^n m with m near 1, and use log m = 2 atanh((m − 1) / (m + 1))."""
    bits = np.float64(x).view(np.int64)
    n = (bits - np.float64(_ROOT_HALF).view(np.int64)) >> 52
    m = np.int64(bits - (n << 52)).view(np.float64)
    s = (m - 1) / (m + 1)
    result = n * _LN2 + 2 * s * _polynomial(s * s, _ATANH)
    return result if 0 < x < np.inf else -np.inf if x == 0 else x if x > 0 else np.nan


@inlined
def sqrt(x: float) -> float:
    """Given a negative number, LLVM would keep the CPU's own NaN in place of the standard one."""
    return math.copysign(math.sqrt(abs(x)), x) if x >= 0 else np.nan


@inlined
def softplus(x: float) -> float:
    small = exp(-abs(x))
    return (0.0 if x < 0 else x) + (log(1 + small) if small > 1e-5 else small - small * small / 2)


@inlined
def tanh(x: float) -> float:
    grown = expm1(2 * abs(x))
    return math.copysign(grown / (grown + 2), x)


@inlined
def sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


@inlined
def sine(x: float, half_turns: float) -> float:
    """Return sin(x + π half_turns), for |x| up to 2^27."""
    shifted = x * (1 / math.pi) + half_turns + _ROUNDER
    count = shifted - _ROUNDER - half_turns
    r = x - count * _PI[0] - count * _PI[1] - count * _PI[2]
    result = r * _polynomial(r * r, _SINE)
    return -result if np.float64(shifted).view(np.int64) & 1 else result


@inlined
def erfc(x: float) -> float:
    t = 3 / (3 + abs(x))
    tail = exp(-x * x) * t * _polynomial(t, _ERFC)
    return 2 - tail if x < 0 else tail


@inlined
def erf(x: float) -> float:
    near_zero = _TWO_BY_ROOT_PI * x * _polynomial(x * x, _ERF)
    return near_zero if abs(x) < 0.25 else 1 - erfc(x)
