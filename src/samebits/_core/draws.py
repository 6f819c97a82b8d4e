"""Random inputs that are the same on every device and under every version of torch and numpy.

numpy promises a stable stream only for a bit generator's raw words, so values are made from those.
"""

import hashlib
from functools import cache
from math import prod
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor


def _words(seed: str, count: int, dtype: str) -> np.ndarray:
    generator = np.random.PCG64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:16]))
    raw = generator.random_raw(count * np.dtype(dtype).itemsize // 8 + 1)
    return raw.astype("<u8", copy=False).view(dtype)[:count]


@cache
def _normal_quantiles() -> np.ndarray:
    quantile = NormalDist().inv_cdf
    return np.array([quantile((i + 0.5) / 2**16) for i in range(2**16)], dtype=np.float32)


def normal(seed: str, *shape: int) -> Tensor:
    """Draw standard normal fp32 values. A longer first axis extends a shorter one."""
    return torch.from_numpy(_normal_quantiles()[_words(seed, prod(shape), "<u2")]).view(shape)


def integers(seed: str, high: int, *shape: int) -> Tensor:
    words = _words(seed, prod(shape), "<u4").astype(np.int64)
    return torch.from_numpy(words % high).view(shape)


def spread(seed: str, octaves: int, *shape: int) -> Tensor:
    """Draw fp32 values of either sign, with exponents spread evenly over ±`octaves`."""
    words = _words(seed, prod(shape), "<u4")
    exponent = ((words >> 23) & 0xFF) % (2 * octaves) + (127 - octaves)
    return torch.from_numpy(((words & 0x807FFFFF) | (exponent << 23)).view("<f4")).view(shape)


def permutation(seed: str, size: int) -> Tensor:
    return torch.from_numpy(np.argsort(_words(seed, size, "<u8"), kind="stable"))
