"""What an engine relies on: torch.compile, CUDA graphs, threads, and offsets past 2^31."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from paged_requests import make_pool, pack, span

from samebits_kernels import triton as kernels
from samebits_kernels.triton import controls
from triton_testing import (
    DEVICE,
    EMULATED,
    NEEDS_COMPILING,
    RUNS_KERNELS,
    assert_same_bits,
    gaussian,
    gpu_only,
    this_gpu,
)

pytestmark = [RUNS_KERNELS, NEEDS_COMPILING, pytest.mark.filterwarnings("error:a load outside")]
BF16 = torch.bfloat16
HAS_FP8 = EMULATED or this_gpu().capability >= 89


def every_kernel(x, weight, q, k, v, batch):
    """Includes each kernel that needs a workspace and a second launch."""
    results = [
        kernels.matmul(x, weight.T),
        kernels.matmul(x[:1], weight.T),
        controls.matmul_split_k(x[:1], weight.T),
        kernels.softmax(x[:2].repeat(1, 17)),
        kernels.log_softmax(x[:2]),
        kernels.rmsnorm(x[:2], weight[0], 1e-5),
        kernels.attention(q, k, v, batch, window=280),
    ]
    tokens, gates = x[:2, :16].view(1, 2, 1, 16), -x[:2, :1].float().abs()[None]
    state = x[:16, :16].float()[None, None]
    results += kernels.linear_attention(tokens, tokens, tokens, gates, None, state)
    if HAS_FP8:
        quantized, scale = kernels.quantize_fp8(weight)
        results.append(kernels.matmul_fp8(x[:1], quantized.T, scale))
    return results


@pytest.fixture
def operands():
    pool = make_pool(300, 3, 1, 32, BF16, cancelling=False)
    attention = pack(pool, [span(300, 3, [-1, 0, 0]), span(20, 1)], filler=0.0)
    return gaussian(70, 1024, dtype=BF16), gaussian(16, 1024, dtype=BF16, seed=1), *attention


def assert_all_same_bits(results, expected):
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)


def test_torch_compile_keeps_each_kernel_whole(operands):
    called = set()

    def backend(module, inputs):
        called.update(str(node.target) for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    operands[1].requires_grad_()  # as a module's weight does
    compiled = torch.compile(every_kernel, backend=backend, fullgraph=True)
    assert_all_same_bits(compiled(*operands), every_kernel(*operands))
    ops = ["matmul", "matmul_split_k", "normalise_rows", "paged_attention", "linear_attention"]
    ops += ["quantize_fp8", "matmul_fp8"] * HAS_FP8
    assert {f"samebits_kernels.{op}.default" for op in ops} <= called


@gpu_only
def test_a_graph_replays_on_new_values_and_lengths(operands):
    x, _, q, _, _, batch = operands
    every_kernel(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # this fails if anything waits for the device
        results = every_kernel(*operands)
    x.mul_(1.5)
    q.mul_(1.5)
    batch.kv_len.sub_(17)
    batch.parents[2] = 1
    graph.replay()
    assert_all_same_bits(results, every_kernel(*operands))


@gpu_only
def test_a_new_thread_can_launch(operands):
    expected = every_kernel(*operands)
    with ThreadPoolExecutor(1) as pool:
        assert_all_same_bits(pool.submit(every_kernel, *operands).result(), expected)


def huge(*shape):
    """On a CPU, only the pages that are touched take memory."""
    if not EMULATED:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 12 * 2**30:
            pytest.skip("needs 12 GiB of free GPU memory")
    return torch.empty(shape, dtype=BF16, device=DEVICE)


def test_rows_may_lie_past_32_bit_offsets():
    x, weight = gaussian(3, 1024, dtype=BF16), gaussian(1024, dtype=BF16, seed=1)
    far = huge(2**31 + 1024).as_strided(x.shape, (2**30, 1)).copy_(x)
    assert_same_bits(kernels.softmax(far), kernels.softmax(x))
    assert_same_bits(kernels.rmsnorm(far, weight, 1e-5), kernels.rmsnorm(x, weight, 1e-5))
    assert_same_bits(kernels.matmul(far, far.T), kernels.matmul(x, x.T))


def test_pages_may_lie_past_32_bit_offsets(operands):
    q, k, _, batch = operands[2:]
    first = 2**31 // k[0].numel()
    cache = huge(first + len(k), *k.shape[1:])
    cache[first:] = k
    moved = replace(batch, block_table=batch.block_table.clamp(max=len(k)) + first)
    assert_same_bits(kernels.attention(q, cache, cache, moved), kernels.attention(q, k, k, batch))


@gpu_only
def test_results_may_be_longer_than_32_bit_offsets():
    x = huge(2**21 + 1, 1024).normal_()
    weight = gaussian(1024, 1024, dtype=BF16)
    for kernel in (
        kernels.softmax,
        lambda x: kernels.rmsnorm(x, weight[0], 1e-5),
        lambda x: kernels.matmul(x, weight.T),
    ):
        assert_same_bits(kernel(x)[-2:], kernel(x[-2:]))
