"""Invariant kernels in plain torch, for any device that has fp64."""

from samebits_kernels.portable._attention import attention
from samebits_kernels.portable._linear_attention import linear_attention
from samebits_kernels.portable._matmul import matmul, matmul_fp8, quantize_fp8
from samebits_kernels.portable._rows import log_softmax, rmsnorm, softmax

__all__ = [
    "attention",
    "linear_attention",
    "log_softmax",
    "matmul",
    "matmul_fp8",
    "quantize_fp8",
    "rmsnorm",
    "softmax",
]
