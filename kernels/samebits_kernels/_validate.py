"""Checks the arguments of all the kernels. No check reads the device."""

import torch
from torch import Tensor

from samebits_kernels._batch import PagedBatch

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MAX_TERMS = 2**22  # in a sum of whole numbers up to 2^40, which must fit an int64
LEAST_STATE = 2.0**-100  # linear attention flushes what would decay below this
_FP32_MAX = torch.finfo(torch.float32).max


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_floats(first: Tensor, *others: Tensor) -> None:
    if first.dtype not in FLOAT_DTYPES:
        raise ValueError(f"expected fp32, fp16 or bf16, not {first.dtype}")
    for other in others:
        if other.dtype != first.dtype or other.device != first.device:
            raise ValueError(
                f"operands must share a dtype and a device, not {first.dtype} on {first.device} "
                f"and {other.dtype} on {other.device}"
            )


def _check_product_shapes(a: Tensor, b: Tensor) -> None:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or a.shape[1] == 0:
        raise ValueError(f"expected a[M, K] and b[K, N], K > 0, not {a.shape} and {b.shape}")


def check_matmul(a: Tensor, b: Tensor) -> None:
    check_floats(a, b)
    _check_product_shapes(a, b)


def check_matmul_fp8(a: Tensor, b: Tensor, b_scale: Tensor) -> None:
    check_floats(a)
    _check_product_shapes(a, b)
    require(b.dtype == FP8, "b must be float8_e4m3fn")
    require(b_scale.dtype == torch.float32, "b_scale must be fp32")
    require(b_scale.shape == (b.shape[1],), "b_scale must hold one scale for each column of b")
    require(a.device == b.device == b_scale.device, "operands must share a device")


def check_rows(x: Tensor, weight: Tensor | None = None) -> None:
    check_floats(x, x if weight is None else weight)
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"expected x[M, W] with W > 0, not {x.shape}")
    if weight is not None and weight.shape != (x.shape[1],):
        raise ValueError(f"expected weight[{x.shape[1]}], not {weight.shape}")


def check_summable_rows(x: Tensor, weight: Tensor | None = None) -> None:
    check_rows(x, weight)
    require(x.shape[1] <= MAX_TERMS, "rows wider than 2^22 would overflow the integer sum")


def check_scores(scale: float | None, softcap: float | None) -> None:
    if scale is not None and not -_FP32_MAX <= scale <= _FP32_MAX:
        raise ValueError(f"scale must be finite in fp32, not {scale}")
    if softcap is not None and not 1 / _FP32_MAX <= softcap <= _FP32_MAX:
        raise ValueError(f"softcap must be positive and finite in fp32, or None, not {softcap}")


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    window: int | None,
    softcap: float | None,
    scale: float | None,
) -> None:
    """Avoid `require` here, since a small call spends much of its time in these checks."""
    check_scores(scale, softcap)
    check_floats(q, k, v)
    queries, cache, device = q.shape, k.shape, q.device
    if len(queries) != 3 or len(cache) != 4 or cache != v.shape or queries[2] != cache[3]:
        raise ValueError(
            "expected q[T, H, D] and two caches [pages, page_size, Hkv, D], "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    if not (cache[1] and cache[2] and cache[3]):
        raise ValueError("a page needs a slot, a head and a channel")
    if queries[1] % cache[2]:
        raise ValueError("query heads must be a multiple of key heads")
    if window is not None and (window < 1 or window % 1 != 0):
        raise ValueError("window counts the query itself, so it is a whole number of at least 1")
    table, starts, lengths = batch.block_table, batch.query_start, batch.kv_len
    parents = batch.parents
    if parents is not None and parents.shape != (queries[0],):
        raise ValueError("parents must hold one entry for each query")
    for x in (table, starts, lengths, parents):
        if x is not None and (x.dtype != torch.int32 or x.device != device):
            raise ValueError("the batch's tensors must be int32 and on the queries' device")
    size = table.shape
    if len(size) != 2 or lengths.shape != (size[0],) or starts.shape != (size[0] + 1,):
        raise ValueError("expected block_table[B, pages], kv_len[B] and query_start[B + 1]")


def check_linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor
) -> None:
    check_floats(q, k, v)
    rates = g if beta is None else beta
    if not (
        q.ndim == v.ndim == 4
        and q.shape == k.shape
        and q.shape[:3] == v.shape[:3] == g.shape == rates.shape
        and state.shape == (len(q), *q.shape[2:], v.shape[3])
        and q.shape[3]
    ):
        shapes = [x if x is None else list(x.shape) for x in (q, k, v, g, beta, state)]
        raise ValueError(
            "expected q and k [B, L, H, Dk] with Dk > 0, v[B, L, H, Dv], g and beta [B, L, H] and "
            f"state[B, H, Dk, Dv], not {shapes}"
        )
    require(g.dtype == state.dtype == torch.float32, "g and the state must be fp32")
    require(rates.dtype in (q.dtype, torch.float32), "beta must be fp32 or have q's dtype")
    require(q.device == g.device == rates.device == state.device, "operands must share a device")
