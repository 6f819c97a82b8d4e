"""Wraps torch's own matmul, softmax and RMSNorm."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core import cuda
from samebits._core.errors import Unsupported
from samebits._core.flags import with_flags
from samebits_kernels import portable


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def tp_matmul(a: Tensor, b: Tensor, group: "torch.distributed.ProcessGroup") -> Tensor:
    out = a @ b
    torch.distributed.all_reduce(out, group=group)
    return out


def _per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scale = portable.quantize_fp8(x.reshape(1, -1))
    return values.view(x.shape), scale[0]


def _quantizer(x: Tensor, rowwise: bool) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return an fp8 quantiser. On a GPU it is fused, since eager ops would slow the baseline."""
    if x.is_cuda and not torch.version.hip and find_spec("triton"):
        from samebits_kernels.triton import _fp8

        return _fp8.quantize_fp8 if rowwise else _fp8.quantize_fp8_per_tensor
    return (lambda x: portable.quantize_fp8(x.contiguous())) if rowwise else _per_tensor


def _plan_scaled_matmul(a: Tensor, b: Tensor, *, rowwise: bool) -> Function:
    """Quantise the weight ahead of time and the activations in each call, as engines do."""
    if a.is_cuda and (b.shape[0] % 16 or b.shape[1] % 16):
        raise Unsupported("torch's scaled matmul needs K and N to be multiples of 16")
    quantize = _quantizer(a, rowwise)
    weight, b_scale = quantize(b.T)
    b_scale = b_scale.view(1, -1) if rowwise else b_scale

    def scaled_matmul(a: Tensor, _: Tensor) -> Tensor:
        values, a_scale = quantize(a)
        a_scale = a_scale[:, None] if rowwise else a_scale
        return torch._scaled_mm(values, weight.T, a_scale, b_scale, out_dtype=a.dtype)

    return scaled_matmul


def _reduction(name: str, reduced: bool) -> Kernel:
    flags = {"fp16_reduced_reduction": reduced, "bf16_reduced_reduction": reduced}
    return Kernel(
        "matmul",
        name,
        torch.matmul,
        devices=("cuda",),
        dtypes=("fp16", "bf16"),
        precision="reduced" if reduced else None,
        settings=partial(with_flags, **flags),
    )


KERNELS = [
    Kernel("tp_matmul", "torch", tp_matmul),
    Kernel(
        "matmul",
        "torch-tf32",
        torch.matmul,
        devices=("cuda",),
        dtypes=("fp32",),
        precision="tf32",
        settings=partial(with_flags, cuda_fp32="tf32"),
        missing=partial(cuda.needs_capability, 8, 0),
    ),
    # torch allows reduced-precision reduction by default, so both settings get a name.
    _reduction("torch-reduced", True),
    _reduction("torch-unreduced", False),
    *(
        Kernel(
            "matmul",
            name,
            plan=partial(_plan_scaled_matmul, rowwise=rowwise),
            dtypes=("fp8",),
            missing=partial(cuda.needs_capability, 8, 9),
        )
        for name, rowwise in (("torch", False), ("torch-rowwise", True))
    ),
]
