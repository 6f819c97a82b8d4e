"""Launch configurations, and the defaults for a device that has no tuning table.

A default never assumes that two tensor-core instructions round alike. For one weight or head shape,
every row meets the same instructions in the same order. The batch decides only how operands are
fetched, who adds up the fp32 partial results, and how many of that instruction's rows a tile holds.
"""

from dataclasses import dataclass

import torch

from samebits_kernels.triton._device import Device, cdiv, next_power_of_2


@dataclass(frozen=True)
class MatmulConfig:
    split: int  # K is summed in runs of this length, a multiple of block_k
    split_k: bool  # one program for each split, instead of one that adds them all
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool = False  # fetch with the tensor memory accelerator where the strides allow it
    persistent: bool = False  # with tma, one program for each processor, which stores by TMA too

    def __post_init__(self) -> None:
        if min(self.split, self.block_k) < 1 or self.split % self.block_k:
            raise ValueError("split must be a positive multiple of block_k")

    @property
    def order(self) -> tuple[int, ...]:
        """Return the parameters that decide the reduction order on any hardware."""
        return (self.split,)


@dataclass(frozen=True)
class AttentionConfig:
    split: int  # keys in each independent softmax, a multiple of block_n
    block_n: int  # keys in each step of that softmax
    block_m: int
    warps: int
    stages: int
    always_split_kv: bool = False  # in every step that allows it, however many tiles it has
    tma: bool = False  # fetch unmasked blocks by TMA, where a page holds whole blocks

    def __post_init__(self) -> None:
        if min(self.split, self.block_n) < 1 or self.split % self.block_n:
            raise ValueError("split must be a positive multiple of block_n")

    @property
    def order(self) -> tuple[int, ...]:
        """Return the parameters that decide the reduction order on any hardware."""
        return (self.split, self.block_n)


# A constant near a large GPU's processor count: the order must not depend on the actual count.
_PROGRAMS_TO_FILL_A_GPU = 128
SPLIT_UNIT = 256  # every block_k divides it
_SHORTEST_TENSOR_CORE_SPLIT = 512
_WARP_GROUP_ROWS = 64
_ROWS_PER_WARP = 16
_TILE = 128
_WIDE_TILE = 256
_WIDE_WEIGHT = 96 * _WIDE_TILE  # from here, one row of wide tiles occupies most of a GPU
# A guess at the time for a tile of half the height: it does 0.5 of the sums and 0.75 of the loads.
_SHORT_TILE_COST = 0.625


def split_length(k: int, splits: int) -> int:
    return cdiv(k, splits * SPLIT_UNIT) * SPLIT_UNIT


def default_split(n: int, k: int, dtype: torch.dtype) -> int:
    if dtype == torch.float32:
        # Each split is one chain of fused multiply-adds, whose error grows with its length.
        return SPLIT_UNIT
    # Enough splits for a single row of tiles to occupy the GPU.
    wanted = min(_PROGRAMS_TO_FILL_A_GPU // cdiv(n, _TILE), k // _SHORTEST_TENSOR_CORE_SPLIT)
    return split_length(k, max(wanted, 1))


def default_matmul_config(
    m: int, n: int, k: int, dtype: torch.dtype, device: Device
) -> MatmulConfig:
    split = default_split(n, k, dtype)
    is_split = split < k

    def uses_split_k(block_m: int, block_n: int) -> bool:
        return is_split and 2 * cdiv(m, block_m) * cdiv(n, block_n) <= _PROGRAMS_TO_FILL_A_GPU

    if dtype == torch.float32:
        return MatmulConfig(split, uses_split_k(64, 64), 64, 64, 16, warps=8, stages=3)
    block_m, block_n, block_k = _TILE, _TILE, 128 // dtype.itemsize
    if device.has_short_mma and m <= _WARP_GROUP_ROWS:
        block_m = max(next_power_of_2(m), _ROWS_PER_WARP)
        return MatmulConfig(split, uses_split_k(block_m, _TILE), block_m, _TILE, block_k, 4, 4)
    if not device.is_hopper:
        return MatmulConfig(split, uses_split_k(_TILE, _TILE), _TILE, _TILE, block_k, 8, stages=3)

    if n >= _WIDE_WEIGHT and dtype.itemsize == 2:  # fp8 needs registers for a second accumulator
        block_n = _WIDE_TILE

    def waves(block_m: int) -> float:
        """Count waves of programs. A last one that is mostly idle takes as long as a full one."""
        splits = cdiv(k, split) if uses_split_k(block_m, block_n) else 1
        return cdiv(cdiv(m, block_m) * cdiv(n, block_n) * splits, device.processors) / splits

    if m <= _WARP_GROUP_ROWS or waves(_WARP_GROUP_ROWS) * _SHORT_TILE_COST < waves(_TILE):
        block_m = _WARP_GROUP_ROWS
    # Three stages let two programs share a processor, if each has one accumulator of a square tile.
    shares = block_m == block_n and not is_split and dtype.itemsize == 2
    stages = 3 if shares and cdiv(m, _TILE) * cdiv(n, _TILE) > device.processors else 4
    warps = block_m // _ROWS_PER_WARP
    # Descriptors are encoded on the host at each launch, which only larger products repay.
    tma = m > _WARP_GROUP_ROWS
    return MatmulConfig(
        split, uses_split_k(block_m, block_n), block_m, block_n, block_k, warps, stages, tma
    )


def default_attention_config(
    head_dim: int, dtype: torch.dtype, device: Device, rows: int = 64, capped: bool = False
) -> AttentionConfig:
    """Choose the tile nearest to `rows` in height that keeps the device's one MMA instruction."""
    if dtype == torch.float32:
        return AttentionConfig(split=256, block_n=32, block_m=16, warps=4, stages=2)
    # 64 rows are the fewest that Hopper's warp-group MMA takes. Decode leaves most of them empty,
    # but it waits for memory, not for the tensor cores. Two warp groups share each key that they
    # load, which halves a prefill's traffic from L2.
    fewest = _ROWS_PER_WARP if device.has_short_mma else _WARP_GROUP_ROWS
    block_m = min(max(next_power_of_2(rows), fewest), _WARP_GROUP_ROWS * (1 + device.is_hopper))
    # Wider heads, or the tanh of a soft cap, leave registers for only half as many scores.
    block_n = 64 if head_dim <= (64 if capped else 128) else 32
    # On sm_100, four warps would spill registers.
    warps = 8 if device.capability // 10 == 10 or block_m > _WARP_GROUP_ROWS else 4
    return AttentionConfig(256, block_n, block_m, warps, stages=3)
