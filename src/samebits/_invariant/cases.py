"""The arithmetic of `invariant` that is no op's, as functions for `samebits run invariant`.

Replay commands name this module, so it stays where it is.
"""

from typing import Any

import torch
from torch import Tensor

from samebits._core.declare import declare
from samebits._invariant.rows import logsumexp
from samebits_kernels import _dispatch

_WIDTH = 577  # odd, so that an element's place in a vector changes from row to row


@declare(claims="all")
def activations(dtype: torch.dtype) -> dict[str, Any]:
    """Always on the CPU, since a GPU keeps torch's own."""
    from samebits_kernels.cpu._activations import FORMULAS

    def every(x: Tensor) -> tuple[Tensor, ...]:
        positive = ("log", "sqrt", "rsqrt")
        return tuple(_dispatch.activation(x.abs() if n in positive else x, n) for n in FORMULAS)

    return {"fn": every, "args": (2 * torch.randn(8, _WIDTH, dtype=dtype),)}


@declare(claims="all")
def reductions(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    def every(x: Tensor) -> tuple[Tensor, ...]:
        x = x.float()
        variance = _dispatch.row_variance(x, 1)
        return _dispatch.row_sum(x), _dispatch.row_mean(x), variance, logsumexp(x, -1, True)

    def reference(x: Tensor) -> tuple[Tensor, ...]:
        ops = torch.sum, torch.mean, torch.var, torch.logsumexp
        return tuple(op(x, -1, keepdim=True) for op in ops)

    x = 1 + torch.randn(8, _WIDTH, dtype=dtype, device=device)
    return {"fn": every, "args": (x,), "reference": reference}
