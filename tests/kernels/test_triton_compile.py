"""Compiles, with no GPU, what the launchers would run, and reads the compiler's output.

Matching instructions and layouts are evidence. Only a GPU proves bits or speed.
"""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import offline_compiler as offline

from samebits_kernels import PagedBatch
from samebits_kernels import triton as kernels
from samebits_kernels.triton import _attention, _matmul, _parts, _table, controls
from triton_testing import forget_tuning_tables

pytestmark = pytest.mark.slow
FP32, FP16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
TENSOR_CORE_MMA = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


@pytest.fixture(autouse=True)
def without_tables(monkeypatch):
    monkeypatch.setattr(_table, "tuned_config", lambda *_: None)
    forget_tuning_tables()


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype)  # never touched, so it takes no memory


def misaligned(x):
    return empty(x.numel() + 1, dtype=x.dtype)[1:].view(x.shape)


def padded(x, extra):
    return empty(*x.shape[:-1], x.shape[-1] + extra, dtype=x.dtype)[..., : x.shape[-1]]


def build(capability, function, *args, **options):
    """Returns the call's kernels, having checked what holds for each one."""
    compiled = offline.compile_call(capability, function, *args, **options)
    assert compiled
    for kernel in compiled:
        assert kernel.metadata.shared <= offline.SHARED_MEMORY[capability], kernel.name
        assert not offline.fused_by_the_compiler(kernel), kernel.name
        if capability == 90:
            assert offline.resource_usage(kernel)["STACK"] == 0, kernel.name
    return compiled


def named(name, compiled):
    (kernel,) = (kernel for kernel in compiled if kernel.name == name)
    return kernel


def assert_one_way_to_multiply(variants, capability, dtype):
    instructions = {frozenset(offline.mma_instructions(kernel)) for kernel in variants}
    assert len(instructions) == 1
    if dtype == FP32:  # any MMA would be TF32
        assert instructions == {frozenset()}
        return
    used = instructions.pop()
    assert used and all(name.startswith(TENSOR_CORE_MMA[capability]) for name in used)
    if capability == 90:
        assert not any(map(offline.waits_after_every_mma, variants))
    elif capability == 100:  # the shape is an operand of the instruction, so compare the tiles too
        assert len({kernel.metadata.num_warps for kernel in variants}) == 1


# In splits; whole; wide; and with nothing a multiple of 16.
WEIGHTS = [(4096, 4096), (14336, 4096), (28672, 4096), (130, 1601)]


@pytest.mark.parametrize(
    ("capability", "dtype", "weights"),
    [
        (90, BF16, WEIGHTS),
        *((capability, BF16, WEIGHTS[:1]) for capability in (80, 100)),
        (90, FP32, WEIGHTS[:1]),
        *((capability, FP8, WEIGHTS[:1]) for capability in (89, 90)),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_matmul_multiplies_alike_at_every_batch_size(capability, dtype, weights):
    for n, k in weights:
        function, weight = kernels.matmul, [empty(n, k, dtype=dtype).T]
        if dtype == FP8:
            function, weight = kernels.matmul_fp8, [*weight, empty(n, dtype=FP32)]
        variants = []
        for m in (1, 65, 8192):
            a = empty(m, k, dtype=BF16 if dtype == FP8 else dtype)
            compiled = build(capability, function, a, *weight)
            assert not any(map(offline.float_sums, compiled))
            variants.append(named("_matmul_kernel", compiled))
        assert_one_way_to_multiply(set(variants), capability, dtype)
        assert all("cp.async" in kernel.asm["ptx"] for kernel in variants)


@pytest.mark.parametrize(("n", "k"), [WEIGHTS[0], WEIGHTS[-1]])
def test_no_layout_selects_another_matmul(n, k):
    a, b = empty(65, k, dtype=BF16), empty(n, k, dtype=BF16)
    layouts = (lambda x: x, misaligned, lambda x: padded(x, 3), lambda x: padded(x, 16))
    calls = [build(90, kernels.matmul, arrange(a), arrange(b).T) for arrange in layouts]
    assert all(compiled == calls[0] for compiled in calls)


def test_the_controls_build():
    for control in (controls.matmul_split_k, controls.matmul_atomic):
        build(90, control, empty(4, 576, dtype=BF16), empty(192, 576, dtype=BF16).T)


def test_the_tuners_descriptor_variants_fit_hopper():
    a, out = empty(14336, 4096, dtype=BF16), empty(14336, 14336, dtype=BF16)
    q, k, v, batch = attention_call(1, 4096, LLAMA, BF16, page_size=64)

    def launch_both():
        _matmul.multiply_into(out, a, a.T, replace(_matmul.choose_config(a, a.T), persistent=True))
        config = _attention.default_config(_attention.sizes_of(q, k, batch))
        _attention.attend(q, k, v, batch, replace(config, tma=True), False)

    matmul, attention = build(90, launch_both)
    assert "cp.async.bulk.tensor.2d.global.shared" in matmul.asm["ptx"]
    assert "cp.async.bulk.tensor.4d" in attention.asm["ptx"]
    assert not any(map(offline.waits_after_every_mma, (matmul, attention)))


@pytest.mark.parametrize(("dtype", "width"), [(FP32, 577), (BF16, 128256)], ids=str)
def test_a_row_kernel_is_one_binary_for_every_batch_and_layout(dtype, width):
    capability = 90
    x, weight = empty(17, width, dtype=dtype), empty(width, dtype=dtype)
    views = (x, x[:1], x[:16], misaligned(x), padded(x, 3), padded(x, 16))
    for function in (kernels.softmax, kernels.log_softmax):
        compiled = build(capability, function, x)
        assert not any(map(offline.float_sums, compiled))
    first = build(capability, kernels.rmsnorm, x, weight, 1e-5)
    assert all(map(offline.float_sums, first))
    for view in views:
        other = offline.compile_call(capability, kernels.rmsnorm, view, misaligned(weight), 1.0)
        assert [k.asm["cubin"] for k in other] == [k.asm["cubin"] for k in first]


def attention_call(requests, queries, shape, dtype, *, tree=False, page_size=16, context=4096):
    heads, kv_heads, head_dim = shape
    batch = PagedBatch(
        block_table=empty(requests, -(-context // page_size), dtype=torch.int32),
        query_start=empty(requests + 1, dtype=torch.int32),
        kv_len=empty(requests, dtype=torch.int32),
        max_query_len=queries,
        max_kv_len=context,
        parents=empty(requests * queries, dtype=torch.int32) if tree else None,
    )
    cache = empty(2, page_size, kv_heads, head_dim, dtype=dtype)
    return empty(requests * queries, heads, head_dim, dtype=dtype), cache, cache, batch


# requests, queries, whether a tree, and whether split-KV is used
PHASES = [(1, 4096, False, False), (1, 1, False, True), (1, 64, True, True), (64, 64, True, False)]
LLAMA, SMOLLM, WIDE = (32, 8, 128), (9, 3, 64), (16, 8, 256)


@pytest.mark.parametrize(
    ("capability", "dtype", "shape", "softcap"),
    [
        *((capability, BF16, LLAMA, None) for capability in (80, 90, 100)),
        (90, BF16, WIDE, 50.0),
        (90, FP32, SMOLLM, None),
    ],
    ids=str,
)
def test_attention_computes_alike_in_every_phase(capability, dtype, shape, softcap):
    variants = set()
    phases = PHASES if (capability, shape) == (90, LLAMA) else PHASES[:2]
    for requests, queries, tree, split_kv in phases:
        call = attention_call(requests, queries, shape, dtype, tree=tree)
        compiled = build(capability, kernels.attention, *call, softcap=softcap)
        assert (compiled[-1].name == "merge_kernel") == split_kv
        # A sum of two terms has no order, so no layout can matter.
        assert {terms for kernel in compiled for terms, _ in offline.float_sums(kernel)} == {2}
        variants.add(named("attention_kernel", compiled))
    assert len(variants) == len(phases)
    assert_one_way_to_multiply(variants, capability, dtype)
    assert all("cp.async" in kernel.asm["ptx"] for kernel in variants)


def test_no_batch_page_size_window_or_layout_selects_another_attention():
    q, k, v, batch = attention_call(1, 1, LLAMA, BF16)
    first = build(90, kernels.attention, q, k, v, batch)
    for call, options in [
        (attention_call(16, 1, LLAMA, BF16, page_size=1), {}),
        (attention_call(3, 5, LLAMA, BF16, page_size=7, context=333), {"scale": 1}),
        ((q, k, v, batch), {"window": 1}),
        ((misaligned(q), padded(k, 8), padded(v, 8), batch), {"window": 4096}),
        ((padded(q, 3), misaligned(k), v, batch), {}),
    ]:
        assert build(90, kernels.attention, *call, **options) == first


@pytest.mark.parametrize("queries", [1, 4096])
def test_decode_and_prefill_do_not_spill_on_blackwell(queries):
    for kernel in build(100, kernels.attention, *attention_call(1, queries, LLAMA, BF16)):
        assert offline.resource_usage(kernel)["STACK"] == 0


def test_linear_attention_keeps_its_state_in_registers():
    q, g = empty(2, 5, 4, 128, dtype=BF16), empty(2, 5, 4, dtype=FP32)
    state = empty(2, 4, 128, 128, dtype=FP32)
    (kernel,) = build(90, kernels.linear_attention, q, q, q, g, g, state)
    assert {terms for terms, _ in offline.float_sums(kernel)} == {2}


def test_ada_adds_each_run_of_fp8_products_outside_the_tensor_core():
    operands = empty(1, 4096, dtype=BF16), empty(14336, 4096, dtype=FP8).T, empty(14336, dtype=FP32)
    kernel = named("_matmul_kernel", build(89, kernels.matmul_fp8, *operands))
    assert "arith.addf" in kernel.asm["ttgir"]


def test_two_decoding_programs_fit_one_hopper_processor():
    kernel = build(90, kernels.attention, *attention_call(1, 1, LLAMA, BF16))[0]
    reserved = 1024  # by CUDA, for each program
    assert 2 * (kernel.metadata.shared + reserved) <= offline.SHARED_MEMORY[90] + reserved


def test_tp_matmul_multiplies_one_way_for_every_number_of_ranks():
    capability, depth = 90, 11008  # its parts take a narrower step than usual

    def compiled(rows, ranks):
        a, weight = (empty(size, depth // ranks, dtype=BF16) for size in (rows, 256))
        return named("_matmul_kernel", build(capability, _parts.subtree, a, weight.T, 8 // ranks))

    variants = [compiled(rows, ranks) for rows in (1, 300) for ranks in (1, 8)]
    assert_one_way_to_multiply(variants, capability, BF16)
