"""Elementwise functions. On a CPU, torch's vector body and scalar tail round differently."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits._invariant.gradients import with_gradient
from samebits_kernels import _dispatch
from samebits_kernels._validate import FLOAT_DTYPES, require

# Ours, with the same bits on every CPU.
_COMPILED = """
    silu gelu mish softplus sigmoid tanh erf exp log sin cos sqrt rsqrt
""".split()  # noqa: SIM905
# torch's, which are the same for every element but not for every CPU.
_PADDED = """
    expit elu selu celu hardswish hardsigmoid log_sigmoid logsigmoid pow rpow ipow exp2 expm1 log1p
    log2 log10 sinh cosh atan tan erfc addcmul addcdiv lerp polar
""".split()  # noqa: SIM905
NAMES = (*_COMPILED, *_PADDED)

_DEFAULTS = {"approximate": "none", "beta": 1, "threshold": 20}
_POWERS = {0.5: "sqrt", -0.5: "rsqrt"}
_LANES = 128  # a multiple of every vector loop's step
_PIECE = 16384  # torch shares nothing this small among threads, whose ends would be tails too


def elementwise(func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: Any) -> Tensor:
    x, name = args[0] if args else None, func.__name__.strip("_")
    if not isinstance(x, Tensor) or not x.is_cpu or x.dtype not in FLOAT_DTYPES:
        return without_tails(func, args, kwargs)
    options, rest = dict(kwargs), args[1:]
    in_place = options.pop("inplace", False) or func.__name__ == f"{name}_"
    if name == "pow" and not in_place and len(rest) == 1 and type(rest[0]) in (int, float):
        if rest[0] in (2, 3):  # IEEE 754 fixes products
            return x * x if rest[0] == 2 else (x.float() * x * x).to(x.dtype)
        name = _POWERS.get(rest[0], name)
    elif name == "softplus" and rest:
        options |= dict(zip(("beta", "threshold"), rest, strict=False))
    if name == "gelu" and options.get("approximate") == "tanh":
        name, options = "gelu_tanh", {}
    elif name not in _COMPILED or not options.items() <= _DEFAULTS.items():
        return without_tails(func, args, kwargs)

    def stock(x: Tensor, _: str) -> Tensor:
        return func(x.clone() if in_place else x, *rest, **kwargs)

    result = with_gradient(_dispatch.activation, stock, x.clone() if in_place else x, name)
    return x.copy_(result) if in_place else result


def without_tails(func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: Any) -> Tensor:
    """Call `func` so that every element takes its vector code."""
    require(bool(args) and "out" not in kwargs, "named tensors are not covered")
    places = [at for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.ndim]
    if not places or not args[places[0]].is_cpu:
        return func(*args, **kwargs)
    x = args[0]
    if places == [0] and x.numel() <= _PIECE and not x.numel() % _LANES and x.is_contiguous():
        return func(*args, **kwargs)

    tensors = torch.broadcast_tensors(*(args[at] for at in places))
    shape, count = tensors[0].shape, tensors[0].numel()
    flat = [tensor.contiguous().view(-1) for tensor in tensors]
    if count % _LANES:
        flat = [torch.nn.functional.pad(x, (0, -count % _LANES), value=1) for x in flat]
    results = []
    for pieces in zip(*(x.split(_PIECE) for x in flat), strict=True):
        own = dict(zip(places, pieces, strict=True))
        results.append(func(*(own.get(at, arg) for at, arg in enumerate(args)), **kwargs))
    result = torch.cat(results)[:count].view(shape)
    # A function that works in place returns its first argument.
    in_place = places[0] == 0 and results[0].data_ptr() == flat[0].data_ptr()
    return x.copy_(result) if in_place else result
