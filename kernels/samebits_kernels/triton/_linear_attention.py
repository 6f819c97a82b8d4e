"""Linear attention as a recurrence over tokens, with the state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from samebits_kernels.triton._device import cdiv, device_of, launch, next_power_of_2
from samebits_kernels.triton._ops import custom_op

_MAX_KEY_DIM = 256


@triton.jit
def _decay(g: tl.tensor) -> tl.tensor:
    """Compute exp(g). Near 0 the hardware's error would compound over many tokens."""
    series = tl.fma(tl.fma(tl.fma(tl.fma(g, 1 / 120, 1 / 24), g, 1 / 6), g, 0.5), g, 1.0)
    return tl.where(tl.abs(g) < 0.125, tl.fma(series, g, 1.0), tl.exp(g))


@triton.jit
def _times_state(x: tl.tuple, state: tl.tuple) -> tl.tensor:
    sums = tl.zeros_like(state[0])
    for i in tl.static_range(len(state)):
        sums = tl.fma(state[i], x[i].to(tl.float32), sums)
    return tl.sum(tl.sum(tl.sum(sums, 3, keep_dims=True), 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _load_token(sources: tl.tuple, token: tl.tensor, rows: tl.tuple, DK: tl.constexpr) -> tl.tuple:
    q_ptr, k_ptr, v_ptrs, g_ptr, beta_ptr, q_stride, k_stride, v_stride, heads = sources
    token = tl.cast(token, tl.int64)
    q = [tl.load(q_ptr + token * q_stride + row, row < DK, other=0.0) for row in rows]
    k = [tl.load(k_ptr + token * k_stride + row, row < DK, other=0.0) for row in rows]
    v = tl.load(v_ptrs + token * v_stride)
    return q, k, v, tl.load(g_ptr + token * heads), tl.load(beta_ptr + token * heads)


@triton.jit(do_not_specialize=["q_ptr", "k_ptr", "v_ptr", "g_ptr", "beta_ptr", "tokens", "heads"])
def _linear_attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    new_state_ptr: tl.tensor,
    q_strides: tl.tuple,  # between requests, tokens and heads
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    tokens: tl.int32,
    heads: tl.int32,
    DELTA_RULE: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Run every token through BLOCK_V columns of one head's state, which no other column affects.

    Order: row i of the state belongs to chain i % 8. A product with the state is a run of fused
    multiply-adds along each chain, from 0. The chains are added as ((0+1)+(2+3))+((4+5)+(6+7)).
    Everything is fp32, and the output is rounded when it is stored.
    """
    strips: tl.constexpr = (DV + BLOCK_V - 1) // BLOCK_V
    index = (tl.program_id(0) // strips).to(tl.int64)
    request, head = index // heads, index % heads
    # The state is a tuple of [BLOCK_V, 2, 2, 2], since no layout can reorder a sum of two.
    columns = tl.program_id(0) % strips * BLOCK_V + tl.arange(0, BLOCK_V)[:, None, None, None]
    bit = tl.arange(0, 2)
    chains = (4 * bit[:, None, None] + 2 * bit[None, :, None] + bit[None, None, :])[None, :, :, :]
    rows = ()  # type: tuple
    for first in tl.static_range(0, DK, 8):
        rows += (first + chains,)
    offsets = [(index * DK + row) * DV + columns for row in rows]
    masks = [(row < DK) & (columns < DV) for row in rows]
    state = ()  # type: tuple
    for i in tl.static_range(len(rows)):
        state += (tl.load(state_ptr + offsets[i], masks[i], other=0.0),)

    first_token = request * tokens * heads + head
    q_ptr += request * q_strides[0] + head * q_strides[2]
    k_ptr += request * k_strides[0] + head * k_strides[2]
    v_ptrs = v_ptr + request * v_strides[0] + head * v_strides[2] + tl.minimum(columns, DV - 1)
    pointers = (q_ptr, k_ptr, v_ptrs, g_ptr + first_token, beta_ptr + first_token)
    sources = pointers + (q_strides[1], k_strides[1], v_strides[1], heads)  # noqa: RUF005
    upcoming = _load_token(sources, 0, rows, DK)
    for token in range(tokens):
        q, k, v, g, beta = upcoming
        # Loading a token ahead hides the wait for memory behind this token's arithmetic.
        upcoming = _load_token(sources, tl.minimum(token + 1, tokens - 1), rows, DK)
        is_padding = g == 0
        if is_padding:
            dims = tl.arange(0, BLOCK_K)
            key = tl.load(k_ptr + tl.cast(token, tl.int64) * k_strides[1] + dims, dims < DK, 0.0)
            is_padding = (tl.max(key != 0) == 0) | ((beta == 0) & DELTA_RULE)
        if not is_padding:
            decay = _decay(g)
            decayed = [part * decay for part in state]
            update = v.to(tl.float32)
            if DELTA_RULE:
                update = (update - _times_state(k, decayed)) * beta.to(tl.float32)
            state = ()
            for i in tl.static_range(len(k)):
                part = tl.fma(update, k[i].to(tl.float32), decayed[i])
                # Rows past Dk stay 0 even after an infinite update, as they do between two calls.
                state += (tl.where(rows[i] < DK, part, 0.0) if DK % 8 else part,)
        out_row = first_token + tl.cast(token, tl.int64) * heads
        tl.store(out_ptr + out_row * DV + columns, _times_state(q, state), columns < DV)
    for i in tl.static_range(len(rows)):
        tl.store(new_state_ptr + offsets[i], state[i], masks[i])


@custom_op(lambda q, k, v, g, beta, state: (v.new_empty(v.shape), state.new_empty(state.shape)))
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    device_of(q)
    (requests, tokens, heads, key_dim), value_dim = q.shape, v.shape[3]
    if key_dim > _MAX_KEY_DIM:
        raise ValueError(f"Dk may be at most {_MAX_KEY_DIM}, not {key_dim}")
    out, new_state = v.new_empty(v.shape), state.new_empty(state.shape)
    if not out.numel():
        return out, new_state.copy_(state)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    dense = [x.contiguous() for x in (g, g if beta is None else beta, state)]
    # A program is one warp, so that it needs no barrier, and each thread holds up to 64 entries.
    block_v = 16 if key_dim <= 128 else 8
    launch(
        _linear_attention_kernel,
        (requests * heads * cdiv(value_dim, block_v),),
        *(q, k, v, *dense, out, new_state),
        *(q.stride()[:3], k.stride()[:3], v.stride()[:3], tokens, heads),
        DELTA_RULE=beta is not None,
        DK=key_dim,
        DV=value_dim,
        BLOCK_K=next_power_of_2(key_dim),
        BLOCK_V=block_v,
        num_warps=1,
        num_stages=1,
    )
    return out, new_state
