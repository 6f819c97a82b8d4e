"""Short ways through the code that decoding calls most. Each has the bits of the long way.

Watching an op costs more than computing it for one token, so these run without the mode.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Linear, Module, SiLU
from torch.nn.modules.module import _has_any_global_hook

from samebits._invariant import gradients
from samebits._invariant.attention import PLAIN
from samebits._invariant.gradients import Func, wanted, with_gradient
from samebits._invariant.lineage import ACTIVATION, derived, mark_result, tensors_in
from samebits._invariant.state import running, watching
from samebits_kernels import _dispatch
from samebits_kernels.cpu import _compiled

_file_of: Func = cache(inspect.getfile)


def shortcut(function: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` without the mode. None means that the caller must take the long way."""
    if torch._C._is_any_autocast_enabled():
        return None
    with torch._C.DisableTorchFunction():
        try:
            result = function(*args, **kwargs)
        except (TypeError, ValueError):
            return None
        mark_result(result, derived(tensors_in(args)) if running.pooled else ACTIVATION)
    return result


def _needs_no_guard(*tensors: Tensor) -> bool:
    """Whether a CPU kernel may skip its guard, which takes a third of a small call."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    for x in tensors:
        if type(x) not in PLAIN or not x.is_cpu or x.is_sparse or x.is_neg() or not x.data_ptr():
            return False
    return not wanted(*tensors) and not _dispatch.triton_kernels(tensors[0])


def _is_stock(module: Module, *kinds: type) -> bool:
    """Whether `module` is of one of these classes, with no hook and no patched `forward`."""
    if (kind := type(module)) not in kinds or kind.forward.__code__.co_filename != _file_of(kind):
        return False
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    backward = module._backward_hooks or module._backward_pre_hooks
    return not (forward or backward or _has_any_global_hook())


def is_plain_linear(module: Module) -> bool:
    """Whether calling `module` would do nothing but multiply by its weight and add its bias."""
    if not _is_stock(module, Linear):
        return False
    parameters = module._parameters
    return len(parameters) == 2 and type(parameters.get("weight")) in PLAIN


def linear(x: Tensor, module: Module) -> Tensor:
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    assert weight is not None
    if _needs_no_guard(x, weight) and (bias is None or _needs_no_guard(bias)):
        return _compiled("_matmul").linear.__wrapped__(x, weight, bias)
    return gradients.linear(x, weight, bias)


def gated_mlp(stock: Func, module: Module, x: Tensor) -> Tensor:
    """Replace the `forward` of Llama's MLP, which most decoders share."""
    out = shortcut(_gated_mlp, x, module) if watching("activation") else None
    return stock(module, x) if out is None else out


def _gated_mlp(x: Tensor, module: Module) -> Tensor | None:
    from transformers.activations import SiLUActivation

    parts: Any = map(module._modules.get, ("gate_proj", "up_proj", "down_proj", "act_fn"))
    gate, up, down, act = parts
    plain = _is_stock(act, SiLUActivation, SiLU) and all(map(is_plain_linear, (gate, up, down)))
    if not plain or torch.is_grad_enabled() or not x.is_cpu:
        return None
    silu = _compiled("_activations").activation.__wrapped__
    return linear(silu(linear(x, gate), "silu", linear(x, up)), down)


def rotary(stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Replace Llama's `apply_rotary_pos_emb`, whose 20 ops are all exact."""
    fused = None if kwargs else shortcut(_rotary, *args)
    return fused or shortcut(stock, *args, **kwargs) or stock(*args, **kwargs)


def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    if not _needs_no_guard(q, k, cos, sin):
        return None
    kernel = _compiled("_rotary").rotary
    return kernel(q, cos, sin), kernel(k, cos, sin)


def norm(stock: Func, module: Any, hidden_states: Tensor) -> Tensor:
    """Replace the 8 ops of Llama's RMSNorm. Autocast changes neither them nor the kernel."""
    with torch._C._DisableAutocast():
        out = shortcut(_rmsnorm, hidden_states, module.weight, module.variance_epsilon)
    return stock(module, hidden_states) if out is None else out


def unweighted_norm(stock: Func, module: Any, x: Tensor) -> Tensor:
    """Replace Gemma's `_norm`, which leaves the weight to its caller."""
    with torch._C._DisableAutocast():
        out = shortcut(lambda x: _rmsnorm(x, x.new_ones(x.shape[-1]), module.eps), x)
    return stock(module, x) if out is None else out


def _rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if type(weight) not in PLAIN or weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
        return None
    if x.dtype != torch.float64 and _needs_no_guard(x, weight):
        return _compiled("_rows").rmsnorm.__wrapped__(x, weight, eps)
    return with_gradient(_dispatch.rmsnorm, _stock_rmsnorm, x, weight, eps)


def _stock_rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
