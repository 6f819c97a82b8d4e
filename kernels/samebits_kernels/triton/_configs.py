"""Launch configurations, and the defaults for a device that has no tuning table.

A default keeps one tile for every batch size and phase, so it does not assume that two tiles
round alike. It varies only who adds up the fp32 partial results, never their order.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch

from samebits_kernels.triton._device import cdiv


@dataclass(frozen=True)
class MatmulConfig:
    segment: int  # K is summed in runs of this length, a multiple of block_k
    spread: bool  # one program for each segment, instead of one for all of them
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int

    @property
    def order(self) -> tuple[int, ...]:
        """The parameters that decide the reduction order on any hardware."""
        return (self.segment,)


@dataclass(frozen=True)
class AttentionConfig:
    split: int  # keys in each independent softmax, a multiple of block_n
    block_n: int  # keys in each step of that softmax
    block_m: int
    warps: int
    stages: int

    @property
    def order(self) -> tuple[int, ...]:
        """The parameters that decide the reduction order on any hardware."""
        return (self.split, self.block_n)


# A constant near a large GPU's processor count: the order must not depend on the actual count.
_PROGRAMS_TO_FILL_A_GPU = 128
SEGMENT_UNIT = 256  # every block_k divides it
_SHORTEST_TENSOR_CORE_SEGMENT = 512


def segment_length(k: int, segments: int) -> int:
    return cdiv(k, segments * SEGMENT_UNIT) * SEGMENT_UNIT


@lru_cache(maxsize=4096)
def default_matmul_config(m: int, n: int, k: int, dtype: torch.dtype) -> MatmulConfig:
    """Only `spread` depends on m."""
    if dtype == torch.float32:
        # Each segment is one chain of fused multiply-adds, whose error grows with its length.
        block, block_k, warps, segment = 64, 16, 4, SEGMENT_UNIT
    else:
        block, block_k, warps = 128, 128 // dtype.itemsize, 8
        # Enough segments for a single row of tiles to occupy the GPU.
        wanted = min(_PROGRAMS_TO_FILL_A_GPU // cdiv(n, block), k // _SHORTEST_TENSOR_CORE_SEGMENT)
        segment = segment_length(k, max(wanted, 1))
    segmented = segment < k
    spread = segmented and 2 * cdiv(m, block) * cdiv(n, block) <= _PROGRAMS_TO_FILL_A_GPU
    # A second accumulator leaves registers for one program per processor, which then has the
    # shared memory to itself.
    stages = 4 if segmented else 3
    return MatmulConfig(segment, spread, block, block, block_k, warps, stages)


@lru_cache(maxsize=64)
def default_attention_config(head_dim: int, dtype: torch.dtype) -> AttentionConfig:
    if dtype == torch.float32:
        return AttentionConfig(split=256, block_n=32, block_m=16, warps=4, stages=2)
    # 64 rows are the fewest that Hopper's warp-group MMA takes. Decode leaves most of them empty,
    # but it waits for memory, not for the tensor cores.
    block_n = 64 if head_dim <= 128 else 32
    return AttentionConfig(split=256, block_n=block_n, block_m=64, warps=4, stages=3)
