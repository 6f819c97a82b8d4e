"""Inference kernels whose bits for one row depend on that row alone.

`samebits_kernels.cpu` is compiled for CPUs, `samebits_kernels.triton` for CUDA GPUs, and
`samebits_kernels.portable` is plain torch. They offer the same functions, and none imports the
samebits harness.
"""

from samebits_kernels._batch import PagedBatch

__all__ = ["PagedBatch"]
