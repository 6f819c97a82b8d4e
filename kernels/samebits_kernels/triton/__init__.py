"""Invariant kernels for NVIDIA GPUs, from sm_80 on.

A row's bits depend on that row and the weights, not on the batch, the phase or the memory layout.
Every function returns new dense tensors and never waits for the device. A backward pass raises.
What it cannot keep invariant it refuses with ValueError.
"""

import torch
from torch import Tensor

from samebits_kernels import _tensor_parallel, _validate
from samebits_kernels._batch import PagedBatch
from samebits_kernels._guard import guarded_op
from samebits_kernels.triton import _attention, _fp8, _linear_attention, _matmul, _parts, _rows

__all__ = [
    "attention",
    "linear_attention",
    "log_softmax",
    "matmul",
    "matmul_fp8",
    "quantize_fp8",
    "rmsnorm",
    "softmax",
    "tp_matmul",
]


@guarded_op
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute a[M, K] @ b[K, N], accumulating in fp32 and never in TF32.

    `b` is read in place if it is a transposed weight, as in `nn.Linear`, and copied otherwise.
    """
    _validate.check_matmul(a, b)
    return _matmul.matmul(a, b)


@guarded_op
def tp_matmul(
    a: Tensor, b: Tensor, group: "torch.distributed.ProcessGroup | None" = None
) -> Tensor:
    """Return the whole product on every rank, from shards a[M, K/R] and b[K/R, N] in rank order.

    R is 1, 2, 4 or 8, and does not change the bits. K is cut into 8 parts, part p starting at
    ⌊pK/8⌋. Each is accumulated from 0 in fp32, the parts are added as ((0+1)+(2+3))+((4+5)+(6+7)),
    and the sum is rounded once. That is not the order of `matmul`, so call this for R = 1 too.
    Unless 128 divides K, each call copies `b`.
    """
    _validate.check_matmul(a, b)
    subtree = _parts.subtree(a, b, _tensor_parallel.parts_of_rank(group))
    return _tensor_parallel.add_ranks(subtree, group, a.dtype)


@guarded_op
def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x[M, K] in float8_e4m3fn, and an fp32 scale[M] of amax / 448, or 1 if that is 0."""
    _validate.check_rows(x)
    return _fp8.quantize_fp8(x)


@guarded_op
def matmul_fp8(a: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """Compute a[M, K] @ (b[K, N] * b_scale[N]) in a's dtype, quantising each row of `a` to fp8."""
    _validate.check_matmul_fp8(a, b, b_scale)
    return _fp8.matmul_fp8(a, b, b_scale)


@guarded_op
def softmax(x: Tensor) -> Tensor:
    """Take the softmax of each row of x[M, W]. Appending -inf columns changes no other."""
    _validate.check_rows(x)
    return _rows.normalise_rows(x, "softmax")


@guarded_op
def log_softmax(x: Tensor) -> Tensor:
    """Take the log-softmax of each row of x[M, W]. Appending -inf columns changes no other."""
    _validate.check_rows(x)
    return _rows.normalise_rows(x, "log_softmax")


@guarded_op
def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute x[M, W] / sqrt(mean(x^2) + eps) * weight[W] in fp32, and round once."""
    _validate.check_rows(x, weight)
    return _rows.normalise_rows(x, "rmsnorm", weight, float(eps))


@guarded_op
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend from q[T, H, D] to two caches [pages, page_size, Hkv, D], as `batch` describes.

    Prefill, chunked prefill, decode, and chain and tree verification all give the same bits.
    `scale` defaults to 1/sqrt(D). `window` keeps the last so many keys that a query sees, itself
    included. `softcap` turns each scaled score s into softcap * tanh(s / softcap).
    """
    _validate.check_attention(q, k_cache, v_cache, batch, window, softcap, scale)
    tables = [batch.block_table, batch.query_start, batch.kv_len]
    bounds = [batch.max_query_len, batch.max_kv_len, int(window or 0)]
    return _attention.paged_attention(
        q, k_cache, v_cache, tables, batch.parents, bounds, scale, softcap
    )


@guarded_op
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute what `cpu.linear_attention` does, with its arguments and its rule for padding.

    The bits are the same however the tokens are cut into calls. Sums along Dk have another order
    than on the CPU, and tiny entries of the state are kept, since they cost a GPU no time.
    """
    _validate.check_linear_attention(q, k, v, g, beta, state)
    return _linear_attention.linear_attention(q, k, v, g, beta, state)
