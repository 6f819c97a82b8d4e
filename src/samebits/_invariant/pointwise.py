"""Elementwise functions. On a CPU, torch's vector body and scalar tail round differently."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits._invariant.gradients import with_gradient
from samebits_kernels import _dispatch
from samebits_kernels._validate import FLOAT_DTYPES, require

# Ours, with the same bits on every CPU.
COMPILED = "silu gelu mish softplus sigmoid tanh erf exp log sin cos sqrt rsqrt".split()  # noqa: SIM905
# torch's, which are the same for every element but not for every CPU.
_PADDED = """
    expit elu selu celu hardswish hardsigmoid log_sigmoid logsigmoid pow rpow exp2 expm1 log1p log2
    log10 sinh cosh tan asin acos atan atan2 asinh acosh atanh erfc erfinv addcmul addcdiv lerp
    polar angle hypot logit logaddexp xlogy xlog1py entr lgamma sinc softshrink
"""
NAMES = COMPILED + _PADDED.split()

_DEFAULTS = {"approximate": "none", "beta": 1, "threshold": 20}
_POWERS = {0.5: "sqrt", -0.5: "rsqrt"}
_LANES = 128  # a multiple of every vector loop's step
_PIECE = 16384  # torch shares nothing this small among threads, whose ends would be tails too


def elementwise(func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    x, rest, name = args[0], args[1:], func.__name__.strip("_").removeprefix("special_")
    if not isinstance(x, Tensor) or not x.is_cpu or x.dtype not in FLOAT_DTYPES:
        return without_tails(func, *args, **kwargs)
    options = kwargs
    if name == "pow" and len(rest) == 1 and type(rest[0]) in (int, float):
        if rest[0] in (2, 3):  # IEEE 754 fixes products
            return x * x if rest[0] == 2 else (x.float() * x * x).to(x.dtype)
        name = _POWERS.get(rest[0], name)
    elif name == "softplus" and rest:
        options = kwargs | dict(zip(("beta", "threshold"), rest, strict=False))
    if name == "gelu" and options.get("approximate") == "tanh":
        name = "gelu_tanh"
    elif name not in COMPILED or not options.items() <= _DEFAULTS.items():
        return without_tails(func, *args, **kwargs)
    return with_gradient(_dispatch.activation, lambda x, _: func(x, *rest, **kwargs), x, name)


def without_tails(func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Call `func` so that every element takes its vector code."""
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    places = [at for at, x in given.items() if isinstance(x, Tensor) and x.ndim]
    if not places or not given[places[0]].is_cpu:
        return func(*args, **kwargs)
    x = args[0]
    if places == [0] and x.numel() <= _PIECE and not x.numel() % _LANES and x.is_contiguous():
        return func(*args, **kwargs)

    tensors = torch.broadcast_tensors(*(given[at] for at in places))
    shape, count = tensors[0].shape, tensors[0].numel()
    flat = [tensor.contiguous().view(-1) for tensor in tensors]
    if count % _LANES:
        flat = [torch.nn.functional.pad(x, (0, -count % _LANES), value=1) for x in flat]
    results = []
    for pieces in zip(*(x.split(_PIECE) for x in flat), strict=True):
        given |= dict(zip(places, pieces, strict=True))
        results.append(func(*map(given.get, range(len(args))), **{n: given[n] for n in kwargs}))
    return torch.cat(results)[:count].view(shape)


def one_at_a_time(func: Callable[..., Tensor], x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run an op on images once for each image, so that the batch cannot matter."""
    require(x.ndim > 2 or func.__name__.endswith("norm"), "there is no batch axis")
    return torch.cat([func(image.contiguous(), *args, **kwargs) for image in x.split(1)])
