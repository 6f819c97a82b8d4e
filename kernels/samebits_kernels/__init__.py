"""Inference kernels whose bits for one row depend on that row alone.

`samebits_kernels.portable` is plain torch and runs anywhere. `samebits_kernels.triton` is the fast
twin for CUDA GPUs. Both offer the same functions, and neither imports the samebits harness.
"""

from samebits_kernels._batch import PagedBatch

__all__ = ["PagedBatch"]
