"""Holds all of attention's floating-point arithmetic, so that every phase shares it.

A state is (m_i[M], l_i[M], acc[M, D]) in fp32: the running max of the scores, in base-2 units, the
sum of 2^(score - m_i), and the values weighted by those terms. Absorbing a block of invisible keys,
or merging an empty state, multiplies by exactly 1 and adds exactly 0. So a row is unaffected by
steps that are taken only for the sake of other rows in its tile.
"""

import math

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, because the difference of two infinite maxima would be NaN.
EMPTY_MAX = tl.constexpr(-3e38)


@triton.jit
def empty_state(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    m_i = tl.full((ROWS,), EMPTY_MAX, tl.float32)
    return m_i, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh with full relative accuracy near 0, where a soft cap magnifies any error."""
    square = x * x
    decay = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    small = square < 0.5  # where the [5/4] Padé approximant is good to fp32
    rising = tl.where(x < 0, decay - 1, 1 - decay)
    numerator = tl.where(small, x * tl.fma(square + 105, square, 945.0), rising)
    denominator = tl.where(small, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1 + decay)
    root = tl.rsqrt(denominator)  # a division would also handle extremes, which cannot occur
    return numerator * (root * root)


@triton.jit
def block_scores(q: tl.tensor, k: tl.tensor, cap_scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Compute q[M, D] @ k[N, D].T, and with CAP, the tanh of `cap_scale` times that."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    return _tanh(scores * cap_scale) if CAP else scores


@triton.jit
def _sum_pairs(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Halve x[M, N] by adding each column to the one that is DISTANCE further on."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    pairs = tl.reshape(x, (M, N // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.sum(pairs, 2), (M, N // 2))


@triton.jit
def _sum_rows(x: tl.tensor) -> tl.tensor:
    """Sum each row of x[M, N] in a fixed tree, where `tl.sum` would follow the tile's layout.

    A sum of two has no order. Columns that one thread holds after an MMA are paired first: those
    that are 1 apart, then 8, 16 and so on. Two steps across threads remain.
    """
    x = _sum_pairs(x, 1)
    for _ in tl.static_range(5):  # enough for N = 256
        if x.shape[1] > 4:
            x = _sum_pairs(x, 4)
    return tl.sum(_sum_pairs(x, 1), 1)


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, scale: tl.tensor, v: tl.tensor) -> tl.tuple:
    """Add one block of keys to a state. `scale` is positive. Weights are rounded to v's dtype."""
    m_i, l_i, acc = state
    top = tl.max(scores, 1)
    # The exponent's FMA leaves the rounding error of top * scale in the largest weight, which would
    # overflow for huge scores. Those are too coarse to weigh anyway, so they get the next power of
    # two as their scale, whose products are exact.
    power = ((scale.to(tl.int32, bitcast=True) | 0x7FFFFF) + 1).to(tl.float32, bitcast=True)
    scales = tl.where(tl.abs(top * scale) < 2.0**24, scale, power)
    m_new = tl.maximum(m_i, top * scales)
    decay = tl.exp2(m_i - m_new)
    weights = tl.exp2(tl.fma(scores, scales[:, None], -m_new[:, None]))
    l_i = tl.fma(l_i, decay, _sum_rows(weights))
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return m_new, l_i, acc


@triton.jit
def merge(state: tl.tuple, next_state: tl.tuple) -> tl.tuple:
    """Append the next split's state. This is elementwise, so no layout can change it."""
    m_i, l_i, acc = state
    m_next, l_next, acc_next = next_state
    m_new = tl.maximum(m_i, m_next)
    decay = tl.exp2(m_i - m_new)
    next_decay = tl.exp2(m_next - m_new)
    l_i = tl.fma(l_i, decay, l_next * next_decay)
    acc = tl.fma(acc, decay[:, None], acc_next * next_decay[:, None])
    return m_new, l_i, acc


@triton.jit
def normalise(state: tl.tuple) -> tl.tensor:
    # Adding 0 turns -0 into +0: the sign of a zero is all that an idle step can alter.
    return state[2] * tl.div_rn(1.0, state[1])[:, None] + 0.0
