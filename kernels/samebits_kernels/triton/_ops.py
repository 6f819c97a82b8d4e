"""The kernels as torch custom ops, which torch.compile calls whole instead of rewriting."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch
from samebits_kernels._validate import FP8
from samebits_kernels.triton import (
    _attention,
    _fp8,
    _linear_attention,
    _matmul,
    _parts,
    _rmsnorm,
    _softmax,
)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def register(launcher: Callable[_P, _R], fake: Callable[..., _R]) -> Callable[_P, _R]:
    """Returns a function that calls the op while it is being traced, and otherwise the launcher.

    Eager calls skip the dispatcher, which would only add to the cost of a launch.
    """
    name = launcher.__name__.lstrip("_")
    torch.library.custom_op(f"samebits_kernels::{name}", launcher, mutates_args=()).register_fake(
        fake
    )
    op = getattr(torch.ops.samebits_kernels, name).default

    def call(*args: Any) -> _R:
        if torch.compiler.is_compiling():
            # There is no backward pass. Eager results are detached too.
            return op(*[arg.detach() if isinstance(arg, Tensor) else arg for arg in args])
        return cast(Callable[..., _R], launcher)(*args)

    return cast(Callable[_P, _R], call)


def fake_product(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


def _fake_subtree(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return fake_product(a, b).float()


def _fake_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(x.shape[0], dtype=torch.float32)


def _fake_recurrence(*operands: Any) -> tuple[Tensor, Tensor]:
    return _fake_like(operands[2]), _fake_like(operands[5])


def _paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    query_start: Tensor,
    kv_len: Tensor,
    max_query_len: int,
    max_kv_len: int,
    parents: Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """An op's schema has no place for a dataclass."""
    batch = PagedBatch(
        block_table=block_table,
        query_start=query_start,
        kv_len=kv_len,
        max_query_len=max_query_len,
        max_kv_len=max_kv_len,
        parents=parents,
    )
    return _attention.attention(q, k, v, batch, scale, window, softcap)


matmul = register(_matmul.matmul, fake_product)
subtree = register(_parts.subtree, _fake_subtree)
quantize_fp8 = register(_fp8.quantize_fp8, _fake_quantized)
matmul_fp8 = register(_fp8.matmul_fp8, fake_product)
softmax = register(_softmax.softmax, _fake_like)
rmsnorm = register(_rmsnorm.rmsnorm, _fake_like)
paged_attention = register(_paged_attention, _fake_like)
linear_attention = register(_linear_attention.linear_attention, _fake_recurrence)
