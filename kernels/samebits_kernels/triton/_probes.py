"""Inputs whose exact result is zero, so that what comes out is nothing but rounding error.

With ordinary inputs, the last rounding to 16 bits hides most changes in a sum's order.
"""

import torch
from torch import Tensor


def _spread(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Gaussian values times powers of two up to 2^±4."""
    device = generator.device
    exponents = torch.randint(-4, 5, shape, generator=generator, device=device)
    return torch.randn(shape, generator=generator, device=device) * torch.exp2(exponents.float())


def _in_pairs(first: Tensor, second: Tensor, places: Tensor, dim: int) -> Tensor:
    """Shuffles two halves together along `dim`, with a zero to make up an odd length."""
    spare = torch.zeros_like(first.narrow(dim, 0, len(places) % 2))
    return torch.cat([first, second, spare], dim).index_select(dim, places)


def cancelling_product(
    m: int, n: int, k: int, dtype: torch.dtype, device: str
) -> tuple[Tensor, Tensor]:
    """a[M, K] and a transposed weight b[K, N] whose products cancel in pairs."""
    generator = torch.Generator(device).manual_seed(0)
    places = torch.randperm(k, generator=generator, device=device)
    a, weight = (_spread((rows, k // 2), generator).to(dtype) for rows in (m, n))
    return _in_pairs(a, a, places, 1), _in_pairs(weight, -weight, places, 1).T


def cancelling_keys(
    length: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: str
) -> tuple[Tensor, Tensor]:
    """Keys and values [length, Hkv, D] in which each key occurs twice, with opposite values."""
    generator = torch.Generator(device).manual_seed(0)
    places = torch.randperm(length, generator=generator, device=device)
    shape = (length // 2, kv_heads, head_dim)
    k = torch.randn(shape, generator=generator, device=device).to(dtype)
    v = _spread(shape, generator).to(dtype)
    return _in_pairs(k, k, places, 0), _in_pairs(v, -v, places, 0)
