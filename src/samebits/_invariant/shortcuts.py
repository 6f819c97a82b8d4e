"""Short ways through the code that decoding calls most. Each has the bits of the long way.

Watching an op costs more than computing it for one token, so these run without the mode.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, SiLU

from samebits._invariant import gradients
from samebits._invariant.attention import PLAIN
from samebits._invariant.gradients import Func, wanted, with_gradient
from samebits._invariant.lineage import ACTIVATION, derived, mark_result, tensors_in
from samebits._invariant.originals import is_stock
from samebits._invariant.state import running, watching
from samebits_kernels import _dispatch
from samebits_kernels._validate import require
from samebits_kernels.cpu import _compiled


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


def is_plain_linear(module: Module) -> bool:
    """Whether calling `module` would do nothing but multiply by its weight and add its bias."""
    if not is_stock(module, Linear):
        return False
    parameters = module._parameters
    return len(parameters) == 2 and type(parameters.get("weight")) in PLAIN


def linear(x: Tensor, module: Any) -> Tensor:
    return gradients.linear(x, module._parameters["weight"], module._parameters["bias"])


def gated_mlp(stock: Func, module: Module, x: Tensor) -> Tensor:
    """Replace the `forward` of Llama's MLP, which most decoders share."""
    out = shortcut(_mlp, x, module) if watching("activation") else None
    return stock(module, x) if out is None else out


def _mlp(x: Tensor, module: Module) -> Tensor:
    from transformers.activations import SiLUActivation

    parts: Any = map(module._modules.get, ("gate_proj", "up_proj", "down_proj", "act_fn"))
    gate, up, down, act = parts
    plain = is_stock(act, SiLUActivation, SiLU) and all(map(is_plain_linear, (gate, up, down)))
    require(plain and x.is_cpu and not torch.is_grad_enabled(), "there is no fused MLP")
    return linear(
        _compiled("_activations").activation(linear(x, gate), "silu", linear(x, up)), down
    )


def rotary(stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Replace Llama's `apply_rotary_pos_emb`, whose 20 ops are all exact."""
    fused = None if kwargs else shortcut(_rotate, *args)
    return fused or shortcut(stock, *args, **kwargs) or stock(*args, **kwargs)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    require(_dispatch.runs_on_cpu(q) and not wanted(q, k, cos, sin), "there is no fused rotation")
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


def _rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    require(type(weight) in PLAIN, "the weight is a subclass of Tensor")
    return with_gradient(_dispatch.rmsnorm, _stock_rmsnorm, x, weight, eps)


def _stock_rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
