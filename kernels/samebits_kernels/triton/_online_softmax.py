"""All of attention's floating-point arithmetic. Every phase goes through these functions.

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
    """Keeps its relative accuracy near 0, where a soft cap would magnify an absolute error."""
    square = x * x
    decay = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    small = square < 0.5  # where the [5/4] Padé approximant is good to fp32
    rising = tl.where(x < 0, decay - 1, 1 - decay)
    numerator = tl.where(small, x * tl.fma(square + 105, square, 945.0), rising)
    denominator = tl.where(small, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1 + decay)
    root = tl.rsqrt(denominator)  # a division would also handle extremes, which cannot occur
    return numerator * (root * root)


@triton.jit
def block_scores(
    q: tl.tensor, k: tl.tensor, inner_scale: tl.tensor, outer_scale: tl.tensor, CAP: tl.constexpr
) -> tl.tensor:
    """q[M, D] @ k[N, D].T * inner_scale, and with CAP, the tanh of that times outer_scale."""
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * inner_scale
    if CAP:
        scores = _tanh(scores) * outer_scale
    return scores


@triton.jit
def _sum_pairs(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Halves x[M, N] by adding each column to the one that is DISTANCE further on."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    pairs = tl.reshape(x, (M, N // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.sum(pairs, 2), (M, N // 2))


@triton.jit
def _sum_rows(x: tl.tensor) -> tl.tensor:
    """Sums each row of x[M, N] in a fixed tree, where `tl.sum` would follow the tile's layout.

    A sum of two has no order. Columns that one thread holds after an MMA are paired first: those
    that are 1 apart, then 8, 16 and so on. Two steps across threads remain.
    """
    x = _sum_pairs(x, 1)
    for _ in tl.static_range(5):  # enough for N = 256
        if x.shape[1] > 4:
            x = _sum_pairs(x, 4)
    return tl.sum(_sum_pairs(x, 1), 1)


@triton.jit
def absorb(
    m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor, scores: tl.tensor, v: tl.tensor
) -> tl.tuple:
    """Adds one block of keys to a state. The weights are rounded to v's dtype for the product."""
    m_new = tl.maximum(m_i, tl.max(scores, 1))
    decay = tl.exp2(m_i - m_new)
    weights = tl.exp2(scores - m_new[:, None])
    l_i = tl.fma(l_i, decay, _sum_rows(weights))
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return m_new, l_i, acc


@triton.jit
def merge(
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    m_next: tl.tensor,
    l_next: tl.tensor,
    acc_next: tl.tensor,
) -> tl.tuple:
    """Appends the next split's state. It is elementwise, so no layout can change it."""
    m_new = tl.maximum(m_i, m_next)
    decay = tl.exp2(m_i - m_new)
    next_decay = tl.exp2(m_next - m_new)
    l_i = tl.fma(l_i, decay, l_next * next_decay)
    acc = tl.fma(acc, decay[:, None], acc_next * next_decay[:, None])
    return m_new, l_i, acc


@triton.jit
def normalise(l_i: tl.tensor, acc: tl.tensor) -> tl.tensor:
    # Adding 0 turns -0 into +0: the sign of a zero is all that an idle step can alter.
    return acc * tl.div_rn(1.0, l_i)[:, None] + 0.0
