"""transformers' gated delta rule and Mamba-2, as one recurrence for prefill and decoding alike.

Each function takes the torch function that it replaces, and then that function's arguments.
"""

from collections.abc import Iterator
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits._invariant import pointwise, rows
from samebits._invariant.gradients import Func, wanted, with_gradient
from samebits._invariant.lineage import ACTIVATION, mark_result
from samebits._invariant.state import running
from samebits_kernels import _dispatch

_CHUNK = 64  # tokens at a time in the backward pass


def _documents() -> Iterator[list[tuple[slice, slice]]]:
    """Yield each row of a packed call as its documents' (row, tokens)."""
    assert running.documents is not None
    for row, numbers in enumerate(running.documents):
        ends = numbers.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        yield [(slice(row, row + 1), slice(*span)) for span in pairwise([0, *ends])]


def short_convolution(stock: Func, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Convolve hidden_states[B, C, L], starting afresh in each document."""
    if running.documents is None:
        return stock(hidden_states, *args, **kwargs)
    extra = hidden_states.shape[2] - running.documents.shape[1]  # zeros from an empty cache
    x = hidden_states[..., extra:]
    outs = [[stock(x[row, :, at], *args, **kwargs) for row, at in spans] for spans in _documents()]
    return torch.cat([torch.cat(parts, 2) for parts in outs])


def _unwatched(function: Func) -> Func:
    """Run `function` without the mode or autocast. Its ops must be exact, or our own kernels."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            mark_result(result := function(*args, **kwargs), ACTIVATION)
        return result

    return call


def _scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run `linear_attention` in fp32, with q and k shared among heads, and documents apart."""
    size, length, heads, width = v.shape
    if q.shape[2] == 1:
        q, k = (x.expand(-1, -1, heads, -1) for x in (q.float(), k.float()))
    elif q.shape[2] != heads:
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    if state is None:
        state = q.new_zeros(size, heads, k.shape[3], width, dtype=torch.float32)
    # The cache writes to its state in place, and the backward pass needs the old one.
    state = state.to(torch.float32, copy=wanted(q, k, v, g, beta))
    operands = [x if x is None else x.float() for x in (q, k, v, g, beta)]
    if running.documents is None or not length:
        return with_gradient(_dispatch.linear_attention, _chunked, *operands, state)

    def run(row: slice, at: slice) -> tuple[Tensor, Tensor]:
        parts = (x if x is None else x[row, at] for x in operands)
        return with_gradient(_dispatch.linear_attention, _chunked, *parts, state[row])

    results = [[run(*span) for span in spans] for spans in _documents()]
    out = torch.cat([torch.cat([out for out, _ in parts], 1) for parts in results])
    return out, torch.cat([parts[-1][1] for parts in results])


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the same with matrix products, which are quick to differentiate."""
    outputs, operands = [], (q, k, v, g[..., None], (g if beta is None else beta)[..., None])
    for q, k, u, g, gain in zip(
        *(x.transpose(1, 2).split(_CHUNK, 2) for x in operands), strict=True
    ):
        total = g.cumsum(2)  # the logarithm of the decay since the chunk began
        future = torch.ones(g.shape[2], g.shape[2], dtype=torch.bool, device=g.device).triu(1)
        decay = (total - total.mT).masked_fill(future, -torch.inf).exp()
        if beta is not None:  # each update depends on the earlier ones: a triangular system
            known = gain * (u - (k * total.exp()) @ state)
            system = gain * (k @ k.mT) * decay
            u = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
        outputs.append((q * total.exp()) @ state + (q @ k.mT * decay) @ u)
        whole = g.sum(2, keepdim=True)
        state = state * whole.exp() + (k * (whole - total).exp()).mT @ u
    return torch.cat(outputs, 2).transpose(1, 2), state


@_unwatched
def delta_rule(
    stock: Func,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    both, width = torch.stack([query, key]).float(), key.shape[-1]
    if use_qk_l2norm_in_kernel:  # x / √(Σx² + ε) is an RMSNorm with ε / width, over √width
        norm = rows.rms_norm, functional.rms_norm
        both = with_gradient(*norm, both, [width], None, 1e-6 / width) * width**-0.5
    out, state = _scan(both[0] * width**-0.5, both[1], value, g, beta, initial_state)
    return out.to(query.dtype), state if output_final_state else None


def mamba2_layer(stock: Func, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """transformers limits the time step in a prefill only. This hands decoding the same limits."""
    return stock(module, *args, step_limit=module.time_step_limit, **kwargs)


@_unwatched
def mamba2_scan(
    stock: Func,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (
        (pointwise.elementwise(functional.softplus, dt) if dt_softplus else dt)
        .clamp(*dt_limit)
        .float()
    )
    state = None if initial_states is None else initial_states.mT
    out, state = _scan(C, B, x * dt[..., None], A.float() * dt, None, state)
    out = out if D is None else out + D[..., None] * x.float()
    return (out, state.mT) if return_final_states else out


@_unwatched
def mamba2_step(
    stock: Func,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    dt_softplus: bool,
    step_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """Scan one token. transformers has expanded dt, A, D and dt_bias over each head's channels."""
    out, new_state = mamba2_scan(
        *(stock, x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None]),
        D=D[:, 0],
        dt_bias=dt_bias[:, 0],
        initial_states=state,
        dt_softplus=dt_softplus,
        dt_limit=step_limit,
        return_final_states=True,
    )
    state.copy_(new_state)
    return out[:, 0]
