"""Elementwise functions whose vector body and scalar tail round differently on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NAMES = frozenset(
    """
    silu gelu sigmoid expit softplus mish elu selu celu hardswish hardsigmoid log_sigmoid logsigmoid
    rsqrt pow rpow ipow exp2 expm1 log1p sinh cosh atan tan erfc addcmul addcdiv lerp polar
    """.split()  # noqa: SIM905
)

_LANES = 128  # a multiple of every vector loop's step
_PIECE = 16384  # torch shares nothing this small among threads, whose ends would be tails too


def without_tails(func: Callable[..., Tensor], args: tuple[Any, ...], kwargs: Any) -> Tensor:
    """Call `func` so that every element takes its vector code."""
    x = args[0]
    places = [at for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.ndim]
    if not places or not args[places[0]].is_cpu or _needs_no_care(func.__name__, args):
        return func(*args, **kwargs)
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


def _needs_no_care(name: str, args: tuple[Any, ...]) -> bool:
    """The two that every RMSNorm calls: in fp32, x * x and 1 / sqrt(x) are fixed by IEEE 754."""
    if name == "pow":
        return len(args) == 2 and type(args[1]) is int and args[1] == 2
    return name == "rsqrt" and args[0].dtype == torch.float32
