"""Ordinary Triton kernels against fp64. A wrong fragment, descriptor or swizzle gives garbage."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits._core.gpus import GPUS
from triton_testing import DEVICE, NEEDS_COMPILING, gaussian

pytestmark = [NEEDS_COMPILING, pytest.mark.filterwarnings("ignore:no real GPU")]
BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def on(*gpus):
    return pytest.mark.parametrize("gpu", gpus, indirect=True)


def small_integers(*shape, dtype, seed=0):
    """Every type holds these exactly, and every tensor core sums their products exactly."""
    return gaussian(*shape, dtype=FP32, seed=seed).round().to(dtype)


@triton.jit
def _matmul(a_ptr, b_ptr, c_ptr, K, strides, M: tl.constexpr, N: tl.constexpr):
    rows, columns, ks = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 32)
    acc = tl.zeros((M, N), c_ptr.dtype.element_ty)
    for k in range(0, K, 32):
        a = tl.load(a_ptr + rows * strides[0] + (k + ks[None, :]) * strides[1])
        b = tl.load(b_ptr + (k + ks[:, None]) * strides[2] + columns * strides[3])
        acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    tl.store(c_ptr + rows * N + columns, acc)


@on("ada", "h100", "b200")
@pytest.mark.parametrize(
    ("dtype", "accumulator", "rows", "transposed"),
    [
        (BF16, FP32, 64, True),
        (FP16, FP16, 128, False),
        (FP32, FP32, 64, False),
        (E4M3, FP32, 128, False),
        (torch.float8_e5m2, FP32, 16, True),
        (torch.int8, torch.int32, 64, True),
        (torch.float64, torch.float64, 16, False),
    ],
    ids=str,
)
def test_a_matmul_of_each_type(gpu, dtype, accumulator, rows, transposed):
    a, b = small_integers(rows, 96, dtype=dtype), small_integers(32, 96, dtype=dtype, seed=1).T
    if transposed:
        a, b = a.T.contiguous().T, b.contiguous()
    c = a.new_empty(rows, 32, dtype=accumulator)
    _matmul[(1,)](a, b, c, 96, (*a.stride(), *b.stride()), rows, 32)
    assert torch.equal(c.double(), a.double() @ b.double())


@triton.jit
def _described_matmul(a_desc, b_ptr, c_ptr, M, K, N: tl.constexpr):
    b_desc = tl.make_tensor_descriptor(b_ptr, [K, N], [N, 1], [64, N])
    c_desc = tl.make_tensor_descriptor(c_ptr, [M, N], [N, 1], [64, N])
    acc, row = tl.zeros((64, N), tl.float32), tl.program_id(0) * 64
    for k in range(0, K, 64):
        acc = tl.dot(a_desc.load([row, k]), b_desc.load([k, 0]), acc)
    c_desc.store([row, 0], acc)
    tl.debug_barrier()
    c_desc.atomic_add([row, 0], acc)


@on(*GPUS)
def test_descriptors_from_the_host_and_the_device_stop_at_a_tensors_edge(gpu):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=DEVICE))
    a, b = small_integers(100, 152, dtype=BF16), small_integers(152, 32, dtype=BF16, seed=1)
    c = torch.zeros(128, 32, device=DEVICE)
    _described_matmul[(2,)](TensorDescriptor.from_tensor(a, [64, 64]), b, c, 90, 152, 32)
    assert torch.equal(c[:90], 2 * a[:90].float() @ b.float()) and not c[90:].any()


@triton.jit
def _functions(x_ptr, out_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    x = tl.load(x_ptr + i)
    unit = x - libdevice.floor(x)
    results = (
        libdevice.sin(x),
        libdevice.cos(x),
        libdevice.tanh(x),
        libdevice.erf(x),
        libdevice.log1p(x),
        libdevice.expm1(unit),
        libdevice.asin(unit),
        libdevice.pow(x, unit),
        libdevice.log(x.to(tl.float64)),
        tl.inline_asm_elementwise(
            "{ .reg .f32 t; mul.rn.f32 t, $1, 3.0; sqrt.rn.f32 $0, t; }",
            *("=r,r", [x], tl.float32, True, 1),
        ),
    )
    for row in tl.static_range(len(results)):
        tl.store(out_ptr + row * N + i, results[row])


@on("a100", "b200")
def test_libdevice_and_inline_assembly(gpu):
    """Large angles take a slow path, on which threads diverge and use local memory."""
    x = torch.logspace(-2, 9, 128, device=DEVICE)
    out = x.new_empty(10, 128)
    _functions[(1,)](x, out, 128)
    x, unit = x.double(), x.double().frac()
    exact = [x.sin(), x.cos(), x.tanh(), x.erf(), x.log1p(), unit.expm1(), unit.asin(), x**unit]
    exact = torch.stack([*exact, x.log(), (3 * x).sqrt()])
    torch.testing.assert_close(out.double(), exact, rtol=5e-7, atol=0)


@triton.jit
def _sort_scan_and_count(x_ptr, out_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    x = tl.load(x_ptr + i)
    tl.store(out_ptr + i, tl.sort(x))
    tl.store(out_ptr + N + i, tl.cumsum(x, 0))
    tl.store(out_ptr + 2 * N + i, tl.histogram(x, N))
    tl.store(out_ptr + 3 * N + i, tl.gather(x, x, 0) + tl.argmax(x, 0))
    tl.store(out_ptr + 4 * N + i, (tl.rand(7, i) * 100).to(tl.int32))


@on("h100")
def test_sorts_scans_histograms_and_random_numbers(gpu):
    x = torch.randint(256, (256,), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    out = x.new_empty(5, 256, dtype=torch.int32)
    _sort_scan_and_count[(1,)](x.int(), out, 256)
    expected = [x.sort().values, x.cumsum(0), x.bincount(minlength=256), x[x] + x.argmax()]
    assert torch.equal(out[:4].long(), torch.stack(expected))
    assert 44 < out[4].float().mean() < 55 and len(out[4].unique()) > 80


@triton.jit
def _locked_sum(pointers_ptr, total_ptr, lock_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    x = tl.load(tl.load(pointers_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + i)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(total_ptr + i, tl.load(total_ptr + i, volatile=True) + x)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


@on("h100")
def test_programs_take_a_lock_and_follow_a_table_of_pointers(gpu):
    rows = [small_integers(128, dtype=FP32, seed=seed) for seed in range(9)]
    pointers = torch.tensor([row.data_ptr() for row in rows], device=DEVICE)
    total, lock = torch.zeros(128, device=DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    _locked_sum[(9,)](pointers, total, lock, 128)
    assert torch.equal(total, sum(rows))


@triton.jit
def _atomics(x_ptr, sum_ptr, max_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    x = tl.load(x_ptr + tl.program_id(0) * N + i)
    tl.atomic_add(sum_ptr + i, x)
    tl.atomic_max(max_ptr + i % 2, x.to(tl.float32))


@on("a100", "h100")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_atomics(gpu, dtype):
    x = small_integers(7, 512, dtype=dtype)
    total, largest = x.new_zeros(512), torch.full((2,), -torch.inf, device=DEVICE)
    _atomics[(7,)](x, total, largest, 512)
    assert torch.equal(total, x.sum(0)) and torch.equal(largest, x.view(-1, 2).amax(0).float())
