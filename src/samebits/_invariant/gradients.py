"""Backward passes for the kernels, which have none of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits_kernels import _dispatch

Func = Callable[..., Any]


def _wanted(*values: object) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def with_gradient(kernel: Func, stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    """`kernel`'s result, with the gradient of `stock`, which computes the same but for rounding."""
    if not torch.is_grad_enabled() or not _wanted(*args, *kwargs.values()):
        return kernel(*args, **kwargs)
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    places = [place for place, value in given.items() if isinstance(value, Tensor)]
    # The tensors are left out, so that checkpointing can free them.
    rest, count, names = given | dict.fromkeys(places), len(args), list(kwargs)

    def call(function: Func, tensors: tuple[Tensor, ...]) -> Tensor:
        own = rest | dict(zip(places, tensors, strict=True))
        return function(*(own[place] for place in range(count)), **{n: own[n] for n in names})

    return _Recomputed.apply(call, kernel, stock, *(given[place] for place in places))


class _Recomputed(torch.autograd.Function):
    """Keeps only the inputs. The backward pass runs the stock op again, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, call: Func, kernel: Func, stock: Func, *tensors: Tensor) -> Tensor:
        ctx.call, ctx.stock = call, stock
        ctx.save_for_backward(*tensors)
        return call(kernel, tensors).detach()  # not a view, which could not be written to

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        pairs = zip(ctx.saved_tensors, needed, strict=True)
        inputs = [x.detach().requires_grad_(need) for x, need in pairs]
        with torch.enable_grad():
            out = ctx.call(ctx.stock, inputs)
        leaves = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(out, leaves, gradient.to(out.dtype)))
        return None, None, None, *(next(found) if need else None for need in needed)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and _wanted(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return _dispatch.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """Running this one again would cost a third of the step, so its two products are spelt out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return _dispatch.linear(x, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        # An expert may get no rows. On a GPU, cuBLAS repeats itself too, and transposes for free.
        product = _product if gradient.is_cpu and len(rows) else torch.matmul
        return (
            None if weight is None else product(gradient, weight),
            None if x is None else product(rows.T, x.reshape(-1, x.shape[-1])),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _dispatch.linear(a, b.T)
