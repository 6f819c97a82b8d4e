"""torch's products and convolutions, with torch's own argument names, on our two products."""

import math
from collections.abc import Sequence
from itertools import product
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits._invariant import gradients, rows
from samebits._invariant.attention import PLAIN
from samebits._invariant.gradients import with_gradient
from samebits._invariant.lineage import is_weight, mark_of
from samebits._invariant.state import running
from samebits_kernels import _dispatch
from samebits_kernels._validate import check_floats, require
from samebits_kernels.cpu import _compiled

Sizes = int | Sequence[int]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if type(weight) not in PLAIN:
        raise ValueError(f"the weight is a {type(weight).__name__}")
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return gradients.linear(x, weight, bias)
    out = matmul(x, weight.t())
    return out if bias is None else out + bias


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A module's product of two activations may be attention, and so must ignore masked terms."""
    require(type(a) in PLAIN and type(b) in PLAIN, "an operand is a subclass of Tensor")
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    if a.ndim == 1:
        return matmul(a[None], b).squeeze(-2)
    if b.ndim == 2 and (running.block is None or is_weight(mark_of(b))):
        return gradients.linear(a, b.T)
    if a.ndim == b.ndim == 3 and len(a) and running.block and is_weight(mark_of(b)):  # experts
        pairs = zip(*(x.expand(max(len(a), len(b)), -1, -1) for x in (a, b)), strict=True)
        return torch.stack([gradients.linear(x, weight.T) for x, weight in pairs])
    return with_gradient(_dispatch.batched_product, torch.matmul, a, b)


def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if b.ndim == 2 and x.shape == b.shape[1:] and alpha == beta == 1:
        return linear(a, b.T, x)
    result = matmul(a, b) * alpha
    return result if beta == 0 else result + x * beta


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply the operands from left to right, in an order that no size can change."""
    require(isinstance(equation, str), "the subscripts are not a string")
    tensors = [*operands[0]] if isinstance(operands[0], list | tuple) else [*operands]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    extra = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(extra)]
    if not arrow:
        once = (letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        output = "..." + "".join(sorted(once))
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, extra, strict=True)]
    output = output.replace("...", spare)

    def arranged(x: Tensor, term: str, *groups: list[str]) -> Tensor:
        """Sum the axes that are in no group, and put the others in the groups' order."""
        wanted = "".join(letter for group in groups for letter in group)
        summed = "".join(dict.fromkeys(letter for letter in term if letter not in wanted))
        x = torch.einsum(f"{term}->{wanted}{summed}", x)
        return with_gradient(rows.total, torch.sum, x.flatten(len(wanted)), -1) if summed else x

    a, left = tensors[0], terms[0]
    for at, (b, right) in enumerate(zip(tensors[1:], terms[1:], strict=True), 2):
        later, letters = output + "".join(terms[at:]), dict.fromkeys(left + right)
        inner = [c for c in letters if c in left and c in right and c not in later]
        batch = [c for c in letters if c in left and c in right and c in later]
        m, n = ([c for c in letters if c not in term and c in later] for term in (right, left))
        a, b = arranged(a, left, batch, m, inner), arranged(b, right, batch, inner, n)
        m_sizes, n_sizes = a.shape[len(batch) :][: len(m)], b.shape[len(batch) + len(inner) :]
        k = math.prod(a.shape[len(batch) + len(m) :])
        require(k == math.prod(b.shape[len(batch) :][: len(inner)]), "a summed axis is broadcast")
        a = a.reshape(*a.shape[: len(batch)], math.prod(m_sizes), k)
        out = matmul(a, b.reshape(*b.shape[: len(batch)], k, math.prod(n_sizes)))
        a, left = out.reshape((*out.shape[:-2], *m_sizes, *n_sizes)), "".join(batch + m + n)
    return arranged(a, left, [*output])


def _each_axis(sizes: Sizes, axes: int) -> list[int]:
    values = [sizes] if isinstance(sizes, int) else [*sizes]
    return values * axes if len(values) == 1 else values


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Each output is a linear layer on its window. A depthwise one adds its taps in order."""
    check_floats(x, weight)
    if x.ndim < weight.ndim:
        return convolution(x[None], weight, bias, stride, padding, dilation, groups)[0]
    axes, kernel = weight.ndim - 2, weight.shape[2:]
    require(x.shape[1] == groups * weight.shape[1], "the channels do not match")
    steps, gaps = _each_axis(stride, axes), _each_axis(dilation, axes)
    spans = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
    if padding == "same":
        sides = [(span // 2, span - span // 2) for span in spans]
    else:
        sides = [(n, n) for n in _each_axis(0 if isinstance(padding, str) else padding, axes)]
    if any(map(any, sides)):
        x = functional.pad(x, [n for side in reversed(sides) for n in side])
    if x.is_cpu and weight.shape[:2] == (groups, 1) and steps == gaps == [1]:
        return _compiled("_convolution").depthwise(x, weight, bias)  # the same bits, faster
    windows = x.movedim(1, -1).contiguous()  # becomes [B, *outputs, C, *kernel]
    for axis, (span, step, gap) in enumerate(zip(spans, steps, gaps, strict=True)):
        windows = windows.unfold(1 + axis, span + 1, step)[..., ::gap]
    if weight.shape[:2] == (groups, 1):
        taps = weight.flatten(1).T.to(torch.float32, memory_format=torch.contiguous_format)
        out: Any = 0.0 if bias is None else bias
        for place, tap in zip(product(*map(range, kernel)), taps, strict=True):
            index: Any = ..., *place
            out = (windows[index] * tap).add_(out)
    else:
        biases = [None] * groups if bias is None else bias.chunk(groups)
        parts = zip(windows.chunk(groups, axes + 1), weight.chunk(groups), biases, strict=True)
        out = torch.cat(
            [_dispatch.linear(p.flatten(axes + 1), w.flatten(1), b) for p, w, b in parts], -1
        )
    return out.to(x.dtype).movedim(-1, 1).contiguous()


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Spread the input out with zeros, and convolve it with the mirrored filters."""
    axes = weight.ndim - 2
    steps, pads, extras, gaps = (
        _each_axis(n, axes) for n in (stride, padding, output_padding, dilation)
    )
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[-axes:], steps, strict=True)]
    spread = x.new_zeros(*x.shape[:-axes], *sizes)
    index: Any = ..., *(slice(None, None, step) for step in steps)
    spread[index] = x
    edges = [gap * (k - 1) - pad for gap, k, pad in zip(gaps, weight.shape[2:], pads, strict=True)]
    sides = [n for at in reversed(range(axes)) for n in (edges[at], edges[at] + extras[at])]
    filters = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    mirrored = filters.flip([*range(2, weight.ndim)])
    return convolution(functional.pad(spread, sides), mirrored, bias, 1, 0, dilation, groups)
