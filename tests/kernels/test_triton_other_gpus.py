"""The kernels keep their bits on the emulated GPUs that the other tests do not run on.

Those with `mma.sync` take short tiles for few rows, so one row meets tiles of several heights.
"""

import pytest
import torch
from paged_requests import make_pool, reference, span
from test_triton_attention_gpu import random_tree, run, small_pool

import samebits
from samebits_kernels.triton import matmul
from samebits_kernels.triton._tuning.probes import cancelling_product
from triton_testing import assert_accurate, assert_same_bits, differing, emulated_only, gaussian

pytestmark = [emulated_only, pytest.mark.slow, pytest.mark.filterwarnings("error:a load outside")]
BF16 = torch.bfloat16


@pytest.fixture
def gpu(request):
    with samebits.emulate(request.param):
        yield request.param


@pytest.mark.parametrize("gpu", ["a100", "b200"], indirect=True)
def test_matmul_has_the_same_bits_in_every_tile(gpu):
    a, b = cancelling_product(65, 48, 1024, BF16, "cpu")
    whole = matmul(a, b)
    for rows in (1, 17, 33):
        assert_same_bits(matmul(a[-rows:], b), whole[-rows:])
    assert differing(matmul(a[:1].flip(1), b.flip(0)), whole[:1]).any()  # another order shows
    a = gaussian(3, 1024, dtype=BF16)
    assert_accurate(matmul(a, b), a @ b, a.double() @ b.double())


@pytest.mark.parametrize("gpu", ["a100", "b200"], indirect=True)
def test_attention_has_the_same_bits_in_every_tile(gpu):
    pool = small_pool(262, BF16)
    chunk = run(pool, [span(262, 30)], split_kv=False)
    assert_same_bits(run(pool, [span(262, 1), span(256, 1)]), chunk[[29, 23]])
    assert_same_bits(run(pool, [span(260, 9)], page_size=7), chunk[19:28])
    if gpu == "a100":
        tree = span(259, 5, random_tree(5))
        assert_same_bits(run(pool, [tree]), run(pool, tree.as_decodes()))
    pool, requests = make_pool(262, 3, 1, 32, BF16, cancelling=False), [span(262, 1)]
    plain, exact = (reference(pool, requests, dtype) for dtype in (BF16, torch.float64))
    assert_accurate(run(pool, requests), plain, exact)
