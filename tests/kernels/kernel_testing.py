"""Inputs and comparisons that the tests of `cpu` and `portable` share."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from samebits_kernels import cpu, portable

both = pytest.mark.parametrize("kernels", [cpu, portable], ids=["cpu", "portable"])
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
seeds = st.integers(0, 2**16)


def draw(seed, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def bits(x):
    return x.contiguous().view(torch.uint8)


def same(a, b):
    return a.shape == b.shape and torch.equal(bits(a), bits(b))


def with_threads(count, function, *args):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function(*args)
    finally:
        torch.set_num_threads(before)


def cancelling(seed, dtype, m, k, n):
    """Operands whose exact product is 0, so that a result is its rounding errors alone."""
    order = torch.randperm(2 * k, generator=torch.Generator().manual_seed(seed))
    a, b = draw(seed, dtype, m, k) ** 3, draw(seed + 1, dtype, n, k)
    return torch.cat([a, -a], 1)[:, order], torch.cat([b, b], 1)[:, order].T


def indices(values):
    return torch.tensor(values, dtype=torch.int32)
