"""Computes one tensor-parallel rank's share of a product: whole parts of K, in a fixed tree."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from samebits_kernels._tensor_parallel import PARTS, add_pairwise
from samebits_kernels.triton._configs import MatmulConfig, default_matmul_config
from samebits_kernels.triton._device import Device, cdiv, device_of
from samebits_kernels.triton._matmul import launch_tiles
from samebits_kernels.triton._ops import custom_op, fake_product

_STEP = 16  # the fewest terms that a tensor core takes


@lru_cache(maxsize=4096)
def choose(m: int, length: int, n: int, dtype: torch.dtype, device: Device) -> MatmulConfig:
    """Choose a configuration for parts of `length`, without knowing the number of ranks."""
    whole = default_matmul_config(m, n, PARTS * length, dtype, device)
    return replace(whole, split=length, split_k=True, block_k=math.gcd(length, whole.block_k))


def _padded(x: Tensor, parts: int, length: int) -> Tensor:
    """Append zeros to each part of x[rows, K], to make it `length` long."""
    rows, k = x.shape
    if k == parts * length:
        return x
    padded = x.new_zeros(rows, parts, length)
    for part in range(parts):
        start, stop = part * k // parts, (part + 1) * k // parts
        padded[:, part, : stop - start] = x[:, start:stop]
    return padded.view(rows, -1)


@custom_op(lambda a, b, parts: fake_product(a, b).float())
def subtree(a: Tensor, b: Tensor, parts: int) -> Tensor:
    """Compute a[M, K] @ b[K, N] in fp32. A program takes one tile of one part."""
    device, (m, k), n = device_of(a), a.shape, b.shape[1]
    sums = a.new_empty(parts, m, n, dtype=torch.float32)
    if sums.numel():
        length = cdiv(k, parts * _STEP) * _STEP
        config = choose(m, length, n, a.dtype, device)
        launch_tiles(sums, _padded(a, parts, length), _padded(b.T, parts, length).T, config)
    return add_pairwise(sums, torch.float32)
