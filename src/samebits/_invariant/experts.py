"""transformers' mixture of experts, for the few tokens of a decoding step on a CPU.

Its default code runs one expert at a time, and adds the experts in the order of their numbers.
This has the same bits, but no shape depends on the routing, so a layer's call can be replayed.
"""

from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from samebits._invariant.attention import PLAIN
from samebits._invariant.gradients import Func
from samebits._invariant.originals import is_copy, is_untouched
from samebits._invariant.shortcuts import shortcut
from samebits_kernels import _dispatch
from samebits_kernels.cpu import _compiled

_MAX_TOKENS = 8  # with more, tokens often share an expert, whose weights the default reads once


def forward(default: Func, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    few = len(args) == 3 and len(args[0]) <= _MAX_TOKENS and _dispatch.runs_on_cpu(args[0])
    name = _first_weight(default) if few and not (kwargs or torch.is_grad_enabled()) else None
    out = None if name is None else _mix(module, name, *args)
    return default(module, *args, **kwargs) if out is None else out


@cache
def _first_weight(default: Func) -> str | None:
    if is_copy(default, "mixtral", "MixtralExperts.forward"):
        return "gate_up_proj"
    return "up_proj" if is_copy(default, "nemotron_h", "NemotronHExperts.forward") else None


def _mix(module: Any, name: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
    """Pass x[T, H] through its `chosen` experts [T, k], and add them with `weights` [T, k]."""
    up, down = getattr(module, name), module.down_proj
    # A hook on the activation expects one expert's tokens at a time.
    if not ({type(up), type(down)} <= PLAIN and all(map(is_untouched, module.children()))):
        return None
    chosen, order = chosen.sort(-1)
    linear = _compiled("_matmul").expert_linear
    if (h := shortcut(linear, x[:, None].expand(-1, chosen.shape[1], -1), up, chosen)) is None:
        return None
    if name == "gate_up_proj":
        gate, h = h.chunk(2, -1)
        h = module.act_fn(gate) * h
    else:
        h = module.act_fn(h)
    if (h := shortcut(linear, h, down, chosen)) is None:
        return None
    terms = (h * weights.gather(1, order)[..., None]).to(x.dtype)
    return reduce(torch.add, terms.unbind(1), torch.zeros_like(x))
