"""Makes realistic inputs, and ones whose exact result is zero, leaving only rounding error.

With ordinary inputs, the last rounding to 16 bits hides most changes in a sum's order.
"""

import torch
from torch import Tensor


def gaussian(shape: tuple[int, ...], dtype: torch.dtype, device: str, *, seed: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype, device=device)


def _spread(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw Gaussian values times powers of two up to 2^±4."""
    device = generator.device
    exponents = torch.randint(-4, 5, shape, generator=generator, device=device)
    return torch.randn(shape, generator=generator, device=device) * torch.exp2(exponents.float())


def _in_pairs(first: Tensor, second: Tensor, places: Tensor, dim: int) -> Tensor:
    """Shuffle two halves together along `dim`, with a zero to make up an odd length."""
    spare = torch.zeros_like(first.narrow(dim, 0, len(places) % 2))
    return torch.cat([first, second, spare], dim).index_select(dim, places)


def cancelling_product(
    m: int, n: int, k: int, dtype: torch.dtype, device: str
) -> tuple[Tensor, Tensor]:
    """Make a[M, K] and a transposed weight b[K, N] whose products cancel in pairs."""
    generator = torch.Generator(device).manual_seed(0)
    places = torch.randperm(k, generator=generator, device=device)
    a, weight = (_spread((rows, k // 2), generator).to(dtype) for rows in (m, n))
    return _in_pairs(a, a, places, 1), _in_pairs(weight, -weight, places, 1).T


def cancelling_fp8_product(m: int, n: int, k: int, device: str) -> tuple[Tensor, Tensor]:
    """Make a `cancelling_product` in bf16, but with small terms in every third run of 128.

    Hopper sums such a run of fp8 products in so few bits that runs of similar size would then add
    up exactly in fp32, in any order.
    """
    large = torch.arange(k, device=device) // 128 % 3 != 1
    large_a, large_b = cancelling_product(m, n, int(large.sum()), torch.bfloat16, device)
    a, weight = (gaussian((m + n, k), torch.bfloat16, device, seed=1) / 16).split([m, n])
    a[:, large], weight[:, large] = large_a, large_b.T
    return a, weight.T


def cancelling_keys(
    length: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: str
) -> tuple[Tensor, Tensor]:
    """Make keys and values [length, Hkv, D], each key occurring twice with opposite values."""
    generator = torch.Generator(device).manual_seed(0)
    places = torch.randperm(length, generator=generator, device=device)
    shape = (length // 2, kv_heads, head_dim)
    k = torch.randn(shape, generator=generator, device=device).to(dtype)
    v = _spread(shape, generator).to(dtype)
    return _in_pairs(k, k, places, 0), _in_pairs(v, -v, places, 0)
