"""A linear layer at close to torch's own speed, on x86 CPUs where oneDNN proves to allow it.

oneDNN usually keeps one order along K whatever the number of rows, but does not promise to. So
each shape of call is tried once, on terms that cancel, and is used only if every row comes out
with the bits that it has in a tile of 16. The order cannot depend on the values.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from samebits_kernels._validate import check_floats, require
from samebits_kernels.portable._matmul import matmul

_TILE = 16
_SIZES = (1, 2, 4, 8, _TILE, 32, 64, 128, 256)
_PATTERN = 61  # distinct rows in a trial's weight
_GROUP = 2**19  # weights widened at a time, so that the fp32 copy is read back from cache


def settings() -> tuple[int, str]:
    """What oneDNN's choice of kernel depends on, besides shapes."""
    return torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, key: tuple[int, str]) -> Tensor:
    """x[..., K] @ weight[N, K].T + bias[N] on the CPU, where `key` is the present `settings()`."""
    n, k = weight.shape
    if x.dtype != weight.dtype or x.shape[-1] != k or not x.is_cpu:
        check_floats(x, weight)
        require(False, f"cannot multiply {x.shape} by a weight of {weight.shape} on a CPU")
    plan = _plan(x.numel() // k, n, k, weight.dtype, bias is not None, key)
    return plan(x.contiguous(), weight.contiguous(), bias)


_Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@cache
def _plan(rows: int, n: int, k: int, dtype: torch.dtype, biased: bool, key: object) -> _Linear:
    check_floats(torch.empty(0, dtype=dtype))
    # Without bf16 instructions torch takes one dot product for each output. That is tried too,
    # since widening the weights for every token would be three times slower.
    direct = _supports(dtype) or (dtype == torch.bfloat16 and _supports(torch.float32))
    if not rows or not direct or not _passes(_TILE, n, k, dtype, biased, key):
        widen = not _supports(dtype) and _supports(torch.float32)
        return partial(_widened, key=key) if widen else _fixed_slabs
    wanted = next((size for size in _SIZES if size >= rows), _SIZES[-1])
    nearest = sorted(_SIZES, key=lambda size: (size < wanted, abs(size - wanted)))
    bounded = (size for size in nearest if size <= max(wanted, _TILE))
    size = next(size for size in bounded if _passes(size, n, k, dtype, biased, key))
    return _call if size == rows else partial(_in_tiles, size=size)


def _call(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _supports(x.dtype):
        return torch.nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _in_tiles(x: Tensor, weight: Tensor, bias: Tensor | None, size: int) -> Tensor:
    *outer, k = x.shape
    rows = x.view(-1, k)
    count = len(rows)
    if count % size:
        rows = torch.constant_pad_nd(rows, (0, 0, 0, -count % size))
    if count <= size:
        out = _call(rows, weight, bias)
    else:
        out = torch.cat([_call(tile, weight, bias) for tile in rows.split(size)])
    return out[:count].view(*outer, -1)


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None, key: object) -> Tensor:
    (n, k), wide = weight.shape, x.float()
    step = max(1, _GROUP // (k * 64)) * 64
    out = x.new_empty(*x.shape[:-1], n)
    for start in range(0, n, step):
        part = weight[start : start + step].float()
        plan = _plan(x.numel() // k, len(part), k, torch.float32, False, key)
        product = plan(wide, part, None)
        if bias is not None:
            product += bias[start : start + step]
        out[..., start : start + step] = product
    return out


def _fixed_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = matmul(x.view(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))
    return out if bias is None else out.add_(bias)


@cache
def _supports(dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not x86 or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


@cache
def _passes(size: int, n: int, k: int, dtype: torch.dtype, biased: bool, key: object) -> bool:
    """Whether rows keep their bits in every place of a tile of `size`."""
    draw = torch.Generator().manual_seed(0)
    half, order = k // 2, torch.randperm(k, generator=draw, device="cpu")

    def terms(count: int, sign: int) -> Tensor:
        values = torch.empty(count, k, dtype=torch.float32, device="cpu").normal_(generator=draw)
        values *= 2.0 ** torch.randint(-6, 7, values.shape, generator=draw, device="cpu")
        values[:, half : 2 * half] = sign * values[:, :half]
        values[:, 2 * half :] = 0
        return values[:, order].to(dtype)

    weight = terms(_PATTERN, 1).repeat(-(-n // _PATTERN), 1)[:n]
    bias = weight[:, 0] * 2**-16 if biased else None
    for row in terms(-(-64 // n), -1):  # a narrow weight shows little, so it is tried repeatedly
        expected = _call(row.repeat(_TILE, 1), weight, bias)[0]
        if not (_call(row.repeat(size, 1), weight, bias) == expected).all():
            return False
    return True
