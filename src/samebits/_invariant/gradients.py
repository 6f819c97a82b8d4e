"""Backward passes for the kernels, which have none of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samebits_kernels import _dispatch

Func = Callable[..., Any]


def wanted(*values: object) -> bool:
    """Whether autograd would record an op on these values."""
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def with_gradient(kernel: Func, stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Return `kernel`'s result with the gradient of `stock`, which differs only by rounding."""
    if not wanted(*args, *kwargs.values()):
        return kernel(*args, **kwargs)
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    places = [place for place, value in given.items() if isinstance(value, Tensor)]
    # The tensors are left out, so that checkpointing can free them.
    rest, count, names = given | dict.fromkeys(places), len(args), list(kwargs)

    def call(function: Func, tensors: tuple[Tensor, ...]) -> Tensor:
        values = rest | dict(zip(places, tensors, strict=True))
        return function(*(values[at] for at in range(count)), **{n: values[n] for n in names})

    return _Recomputed.apply(call, kernel, stock, *(given[place] for place in places))


class _Recomputed(torch.autograd.Function):
    """Keeps only the inputs. The backward pass runs the stock op again, and differentiates that."""

    @staticmethod
    def forward(ctx: Any, call: Func, kernel: Func, stock: Func, *tensors: Tensor) -> Any:
        ctx.call, ctx.stock = call, stock
        ctx.save_for_backward(*tensors)
        out = call(kernel, tensors)
        # Detached, because a view could not be written to.
        return out.detach() if isinstance(out, Tensor) else tuple(x.detach() for x in out)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed, second_order = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad(), torch._C._DisableAutocast():
            inputs = [
                x.view_as(x) if second_order else x.detach().requires_grad_(need)
                for x, need in zip(ctx.saved_tensors, needed, strict=True)
            ]
            out = ctx.call(ctx.stock, inputs)
            pairs = zip([out] if isinstance(out, Tensor) else out, gradients, strict=True)
            outputs, seeds = zip(
                *((x, g.to(x.dtype)) for x, g in pairs if x.requires_grad), strict=True
            )
        leaves = [x for x, need in zip(inputs, needed, strict=True) if need]
        results = iter(
            torch.autograd.grad(
                outputs, leaves, seeds, create_graph=second_order, allow_unused=True
            )
        )
        return None, None, None, *(next(results) if need else None for need in needed)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if wanted(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return _dispatch.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """Running this op again would cost a third of the step, so its two products are spelt out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        return _dispatch.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        product = _product if len(rows) and _torch_is_slow(gradient) else torch.matmul
        return (
            None if weight is None else product(gradient, weight),
            None if x is None else product(rows.T, x.reshape(-1, x.shape[-1])),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _torch_is_slow(x: Tensor) -> bool:
    """A gradient need not be invariant, so it takes our product only for speed."""
    native = x.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return x.is_cpu and x.dtype != torch.float32 and not native


def _product(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T)
