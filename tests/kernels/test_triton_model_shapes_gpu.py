"""The public functions at llama-3-8b's shapes, where they switch tiles and fill a GPU.

These see what emulation cannot: ptxas, the real tensor cores, races, and any installed
tuning table. The emulator is given a small model instead, to test the tests themselves.
"""

import pytest
import torch
import torch.nn.functional as F
from paged_requests import make_pool, pack, reference, span

from samebits_kernels import triton as kernels
from samebits_kernels.triton._tuning.probes import (
    cancelling_fp8_product,
    cancelling_product,
    gaussian,
)
from triton_testing import (
    DEVICE,
    EMULATED,
    NEEDS_COMPILING,
    RUNS_KERNELS,
    assert_accurate,
    assert_same_bits,
    gpu_only,
    require_fp8,
)

pytestmark = [RUNS_KERNELS, NEEDS_COMPILING, pytest.mark.filterwarnings("error:a load outside")]
BF16 = torch.bfloat16
BATCHES = (1, 2, 16, 17, 33, 64, 65, 128, 129, 256, 257, 513, 1025, 4096)
WEIGHTS = [(4096, 4096), (6144, 4096), (14336, 4096), (28672, 4096), (4096, 14336)]
HEADS, CONTEXT, VOCABULARY, RERUNS = (32, 8, 128), 2070, 128256, 8
if EMULATED:
    BATCHES, WEIGHTS = (1, 65), [(130, 1024), (24576, 16)]
    HEADS, CONTEXT, VOCABULARY, RERUNS = (3, 1, 32), 278, 16400, 0


def assert_rows_stand_alone(kernel, x):
    whole = kernel(x)
    for rows in BATCHES[:-1]:
        assert_same_bits(kernel(x[-rows:]), whole[-rows:])
    for _ in range(RERUNS):
        assert_same_bits(kernel(x), whole)


@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [
        *((BF16, *weight) for weight in WEIGHTS),
        pytest.param(torch.float16, *WEIGHTS[0], marks=gpu_only),
        pytest.param(torch.float32, *WEIGHTS[0], marks=gpu_only),
    ],
    ids=str,
)
def test_matmul(dtype, n, k):
    a, b = cancelling_product(BATCHES[-1], n, k, dtype, DEVICE)
    assert_rows_stand_alone(lambda a: kernels.matmul(a, b), a)
    a = gaussian((BATCHES[-1], k), dtype, DEVICE, seed=1)
    assert_accurate(kernels.matmul(a, b)[::7], (a @ b)[::7], a[::7].double() @ b.double())


@pytest.mark.parametrize(("n", "k"), WEIGHTS[:3:2])
def test_fp8_matmul(n, k):
    require_fp8()
    a, b = cancelling_fp8_product(BATCHES[-1], n, k, DEVICE)
    weight, scale = kernels.quantize_fp8(b.T)
    assert_rows_stand_alone(lambda a: kernels.matmul_fp8(a, weight.T, scale), a)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=gpu_only), BF16], ids=str)
def test_row_kernels(dtype):
    logits = 3 * gaussian((min(BATCHES[-1], 1100), VOCABULARY), dtype, DEVICE, seed=1)
    hidden = gaussian((BATCHES[-1], 4096), dtype, DEVICE, seed=2)
    assert_rows_stand_alone(lambda x: kernels.rmsnorm(x, hidden[0], 1e-5), hidden)
    for kernel in (kernels.softmax, kernels.log_softmax):
        assert_rows_stand_alone(kernel, logits)
        padded = F.pad(hidden[:600], (0, VOCABULARY - 4096), value=-torch.inf)
        assert_same_bits(kernel(padded)[:, :4096], kernel(hidden[:600]))


def attend(pool, requests, **options):
    result = kernels.attention(*pack(pool, requests), **options)
    assert result.isfinite().all()
    return result


@pytest.mark.parametrize("softcap", [None, pytest.param(30.0, marks=gpu_only)])
def test_attention_in_every_phase(softcap):
    pool = make_pool(CONTEXT, *HEADS, BF16, cancelling=True)
    prefill = attend(pool, [span(CONTEXT, CONTEXT)], softcap=softcap)
    for _ in range(RERUNS):
        assert_same_bits(attend(pool, [span(CONTEXT, CONTEXT)], softcap=softcap), prefill)
    # A few requests split their keys between programs, and many do not.
    for queries, requests in ((1, 1), (1, 8), (1, 40), (5, 2), (5, 24), (200, 1)):
        ends = range(CONTEXT, CONTEXT - 3 * requests, -3)
        result = attend(pool, [span(end, queries) for end in ends], softcap=softcap)
        assert_same_bits(result, torch.cat([prefill[end - queries : end] for end in ends]))


def test_a_tree_of_64_nodes():
    length = CONTEXT // 256 * 256 - 2 + 64  # so that the paths cross into another split
    pool = make_pool(length, *HEADS, BF16, cancelling=True)
    tree = span(length, 64, [(node - 1) // 3 for node in range(64)])
    decoded = attend(pool, tree.as_decodes())
    for requests in (1,) if EMULATED else (1, 8):
        assert_same_bits(attend(pool, [tree] * requests), decoded.repeat(requests, 1, 1))


def test_attention_matches_fp64():
    pool, requests = make_pool(CONTEXT, *HEADS, BF16, cancelling=False), [span(CONTEXT, CONTEXT)]
    plain, exact = (reference(pool, requests, dtype) for dtype in (BF16, torch.float64))
    assert_accurate(attend(pool, requests), plain, exact)
