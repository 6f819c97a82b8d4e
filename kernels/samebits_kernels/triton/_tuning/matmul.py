"""Lists the configurations to try for one weight shape, and makes the inputs to try them on."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from samebits_kernels._validate import FP8
from samebits_kernels.triton import _table
from samebits_kernels.triton._configs import (
    MatmulConfig,
    default_matmul_config,
    default_split,
    split_length,
)
from samebits_kernels.triton._device import cdiv, device_of
from samebits_kernels.triton._fp8 import quantize_fp8
from samebits_kernels.triton._matmul import multiply_into
from samebits_kernels.triton._tuning.probes import (
    cancelling_fp8_product,
    cancelling_product,
    gaussian,
)

# Between the powers of two, another tile may fill the last wave better.
SIZES = (1, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 8192)
# block_m, block_n, bytes along K, warps, stages
TILES = (
    (16, 32, 512, 2, 4),
    (16, 64, 256, 4, 4),
    (16, 64, 512, 4, 3),
    (16, 128, 256, 4, 3),
    (32, 32, 512, 4, 4),
    (32, 64, 256, 4, 4),
    (64, 32, 256, 4, 6),
    (64, 64, 128, 4, 6),
    (64, 64, 256, 4, 5),
    (64, 128, 128, 4, 4),
    (64, 128, 256, 4, 4),
    (128, 32, 256, 8, 5),
    (128, 64, 128, 4, 4),
    (128, 64, 256, 8, 4),
    (128, 128, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 5),
    (128, 128, 256, 8, 3),
    (128, 256, 128, 8, 3),
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
)
# split_k, tma, persistent
_MODES = (*product((False, True), (False, True), (False,)), (False, True, True))
PROBE_ROWS = 272  # every place in the tallest tile, and a ragged tile after it
_MOST_ACCUMULATORS_PER_THREAD = 192  # of its 255 registers


class MatmulProblem:
    """Holds the operands for one weight of `dtype`. With fp8, activations and results are bf16."""

    def __init__(
        self, n: int, k: int, dtype: torch.dtype, device: str, sizes: Sequence[int] = SIZES
    ) -> None:
        self.key = _table.matmul_key(n, k, dtype)
        self.sizes = sizes
        self._n, self._k, self._dtype = n, k, dtype
        self._out_dtype = wide = torch.bfloat16 if dtype == FP8 else dtype
        if dtype == FP8:
            self._sensitive = self._operands(*cancelling_fp8_product(PROBE_ROWS, n, k, device))
        else:
            self._sensitive = cancelling_product(PROBE_ROWS, n, k, dtype, device)
        a = gaussian((max(*sizes, PROBE_ROWS), k), wide, device, seed=1)
        self._realistic = self._operands(a, gaussian((n, k), wide, device, seed=2).T)
        self._device = device_of(a)

    def _operands(self, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        if self._dtype != FP8:
            return a, b
        (a, a_scale), (weight, b_scale) = quantize_fp8(a), quantize_fp8(b.T)
        return a, weight.T, a_scale, b_scale

    def _multiply(self, operands: tuple[Tensor, ...], config: MatmulConfig, m: int) -> Tensor:
        a, b, *scales = operands
        out = a.new_empty((m, self._n), dtype=self._out_dtype)
        return multiply_into(out, a[:m], b, config, tuple(scales) or (None, None))

    def default(self, size: int) -> MatmulConfig:
        return default_matmul_config(size, self._n, self._k, self._dtype, self._device)

    def candidates(self) -> dict[MatmulConfig, list[int]]:
        """Return each configuration, with the sizes at which it is worth timing."""
        usual = default_split(self._n, self._k, self._dtype)
        count = cdiv(self._k, usual)
        counts = (1, 2, 2 * count) if count > 1 else (1,)
        splits = sorted({usual, *(split_length(self._k, count) for count in counts)})
        candidates = {}
        for split, tile, (split_k, tma, persistent) in product(splits, TILES, _MODES):
            block_m, block_n, k_bytes, warps, stages = tile
            blocks = block_m, block_n, k_bytes // self._dtype.itemsize
            if split % blocks[2] or (tma and (block_m < 64 or self._device.capability < 90)):
                continue
            config = MatmulConfig(split, split_k, *blocks, warps, stages, tma, persistent)
            if sizes := [size for size in self.sizes if self._is_promising(config, size)]:
                candidates[config] = sizes
        return candidates

    def _is_promising(self, config: MatmulConfig, m: int) -> bool:
        is_split = config.split < self._k
        accumulators = 1 + (is_split and not config.split_k) + (self._dtype == FP8)
        per_thread = accumulators * config.block_m * config.block_n // (32 * config.warps)
        tiles = cdiv(m, config.block_m) * cdiv(self._n, config.block_n)
        # The last size also serves all larger ones, whose workspace would have no bound.
        may_split = is_split and tiles <= self._device.processors and m < self.sizes[-1]
        return (
            per_thread <= _MOST_ACCUMULATORS_PER_THREAD
            and min(m, 1024) // 8 <= config.block_m <= max(m, 64)
            and (may_split or not config.split_k)
            # With splits to add up as well, ptxas makes a persistent loop wait after every MMA.
            and ((tiles > self._device.processors and not is_split) or not config.persistent)
        )

    def probe(self, config: MatmulConfig) -> list[Tensor]:
        """Compute the same order-sensitive rows in each way that has to agree."""
        # Only with more tiles than processors does a persistent program take a second one.
        copies = cdiv(max(self.sizes), PROBE_ROWS) if config.persistent else 1
        a, b, *scales = self._sensitive
        tall = (torch.cat([a] * copies), b, *(scales and [scales[0].repeat(copies), scales[1]]))
        whole, again, first = (self._multiply(tall, config, m) for m in (len(a), len(tall[0]), 1))
        return [whole, again[-PROBE_ROWS:], torch.cat([first, whole[1:]])]

    def sample(self, config: MatmulConfig) -> Tensor:
        return self._multiply(self._realistic, config, PROBE_ROWS)

    def workloads(self, config: MatmulConfig, size: int) -> list[Callable[[], object]]:
        return [partial(self._multiply, self._realistic, config, size)]
