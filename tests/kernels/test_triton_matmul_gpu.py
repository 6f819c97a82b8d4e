"""The matmuls are right, and a row's bits do not depend on the rest of the call."""

from dataclasses import replace

import pytest
import torch

from samebits_kernels.triton import _matmul, controls, matmul, matmul_fp8, quantize_fp8
from samebits_kernels.triton._configs import default_matmul_config
from samebits_kernels.triton._fp8 import quantize_fp8_per_tensor
from samebits_kernels.triton._tuning.probes import cancelling_fp8_product, cancelling_product
from triton_testing import (
    DEVICE,
    EMULATED,
    RUNS_KERNELS,
    assert_accurate,
    assert_same_bits,
    differing,
    every_dtype,
    gaussian,
    other_layouts,
    require_fp8,
    this_gpu,
)

pytestmark = [RUNS_KERNELS, pytest.mark.filterwarnings("error:a load outside")]
FP8 = torch.float8_e4m3fn


def multiply(a, b, scales=(None, None), out_dtype=None, **changes):
    config = default_matmul_config(a.shape[0], b.shape[1], b.shape[0], b.dtype, this_gpu())
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)
    _matmul.multiply_into(out, a, b, replace(config, **changes), scales)
    return out


def quantize_in_torch(x):
    x = x.float().cpu()  # on a GPU, torch divides by a number by multiplying by its reciprocal
    scale = x.abs().amax(1) / 448
    scale[scale == 0] = 1
    return (x / scale[:, None]).to(FP8).to(DEVICE), scale.to(DEVICE)


@every_dtype
@pytest.mark.parametrize(("m", "n", "k"), [(5, 40, 1), (1100, 130, 33), (3, 48, 4096)])
def test_matmul_matches_fp64(dtype, m, n, k):
    a, b = gaussian(m, k, dtype=dtype), gaussian(n, k, dtype=dtype, seed=1).T
    assert_accurate(matmul(a, b), a @ b, a.double() @ b.double())


def test_fp32_stays_accurate_along_a_long_k():
    a, b = (gaussian(16, 14336, dtype=torch.float32, seed=seed) for seed in (0, 1))
    assert_accurate(matmul(a, b.T), a @ b.T, a.double() @ b.T.double())


@every_dtype
def test_batch_size_and_position_change_nothing(dtype):
    a, b = cancelling_product(131, 48, 1024, dtype, DEVICE)
    whole = matmul(a, b)
    for rows in (slice(0, 1), slice(130, 131), slice(60, 125)):
        assert_same_bits(matmul(a[rows], b), whole[rows])


@every_dtype
@pytest.mark.parametrize("k", [1024, 1601])
def test_folding_in_the_kernel_matches_split_k(dtype, k):
    a, b = cancelling_product(7, 48, k, dtype, DEVICE)
    split_k = multiply(a, b, split_k=True)
    assert_same_bits(multiply(a, b, split_k=False), split_k)
    one_split = multiply(a, b, split_k=False, split=2048)
    assert differing(one_split, split_k).float().mean() > 0.5


@pytest.mark.parametrize("k", [1024, 1000])
def test_fetching_by_descriptor_changes_nothing(k):
    if this_gpu().capability < 90:
        pytest.skip("descriptors need sm_90")
    a, b = cancelling_product(70, 130, k, torch.bfloat16, DEVICE)
    expected = multiply(a, b, tma=False)
    for split_k in (False, True):
        assert_same_bits(multiply(a, b, tma=True, split_k=split_k), expected)
    for view in (*other_layouts(a)[1:3], a[:1].expand(70, -1)):
        assert_same_bits(multiply(view, b, tma=True)[0], expected[0])


def test_persistent_programs_that_store_by_descriptor_change_nothing(monkeypatch):
    if this_gpu().capability < 90:
        pytest.skip("descriptors need sm_90")
    small_gpu = this_gpu()._replace(processors=4)  # so that programs take one or two of six tiles
    monkeypatch.setattr(_matmul, "device_of", lambda _: small_gpu)
    for n in (136, 130):  # the second's rows are not aligned, so it takes the usual way
        a, b = cancelling_product(130, n, 512, torch.bfloat16, DEVICE)
        persistent = multiply(a, b, block_m=64, warps=4, tma=True, persistent=True)
        assert_same_bits(persistent, matmul(a, b))


def test_layout_changes_nothing_and_inputs_are_kept():
    a, b = cancelling_product(7, 48, 160, torch.bfloat16, DEVICE)
    originals = a.clone(), b.clone()
    expected = matmul(a, b)
    for a_view, weight_view in zip(other_layouts(a), other_layouts(b.T), strict=True):
        assert_same_bits(matmul(a_view, weight_view.T), expected)
    assert_same_bits(matmul(a[:1].expand(7, -1), b), expected[:1].expand(7, -1))
    assert_same_bits(a, originals[0])
    assert_same_bits(b, originals[1])


def test_a_neighbours_nan_stays_in_its_row():
    a, b = cancelling_product(7, 48, 160, torch.bfloat16, DEVICE)
    expected = matmul(a, b)
    a[1:] = torch.nan
    assert_same_bits(matmul(a, b)[0], expected[0])


@pytest.mark.parametrize("function", [matmul, controls.matmul_split_k, controls.matmul_atomic])
@pytest.mark.parametrize(("m", "n"), [(0, 3), (3, 0)])
def test_an_empty_product_has_the_right_shape(function, m, n):
    a, b = gaussian(m, 8, dtype=torch.float16), gaussian(8, n, dtype=torch.float16)
    assert function(a, b).shape == (m, n)


@every_dtype
@pytest.mark.parametrize("width", [77, 4200])
def test_quantisation_matches_torch_exactly(dtype, width):
    require_fp8()
    x = gaussian(5, width, dtype=dtype)
    x[2] = 0
    for result, expected in zip(quantize_fp8(x), quantize_in_torch(x), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("k", [200, 1024])
def test_fp8_matmul_matches_fp64(k):
    require_fp8()
    a = gaussian(5, k, dtype=torch.bfloat16)
    weight, b_scale = quantize_in_torch(gaussian(48, k, dtype=torch.bfloat16, seed=1))
    a_quantized, a_scale = quantize_in_torch(a)
    exact = a_quantized.double() @ weight.double().T * a_scale[:, None] * b_scale
    assert_accurate(matmul_fp8(a, weight.T, b_scale), exact.to(a.dtype), exact)


def test_fp8_matmul_is_invariant():
    require_fp8()
    a, b = cancelling_fp8_product(131, 48, 1024, DEVICE)
    weight, b_scale = quantize_fp8(b.T)
    whole = matmul_fp8(a, weight.T, b_scale)
    for scale_view, weight_view in zip(other_layouts(b_scale), other_layouts(weight), strict=True):
        assert_same_bits(matmul_fp8(a[129:], weight_view.T, scale_view), whole[129:])

    quantized, a_scale = quantize_fp8(a)
    operands = (quantized, weight.T, (a_scale, b_scale), a.dtype)
    assert_same_bits(multiply(*operands, split_k=False), whole)
    assert differing(multiply(*operands, split_k=False, split=1024), whole).any()


def test_one_scale_for_a_whole_tensor_matches_torch_exactly():
    require_fp8()
    x = gaussian(5, 77, dtype=torch.bfloat16)
    values, scale = quantize_in_torch(x.view(1, -1))
    for result, expected in zip(
        quantize_fp8_per_tensor(x), (values.view(5, 77), scale[0]), strict=True
    ):
        assert_same_bits(result, expected)


def test_fp8_sums_leave_the_narrow_accumulator():
    """Left in 14 bits, a long sum of positive terms falls short by over 1%."""
    require_fp8()
    a, weight = (gaussian(64, 4096, dtype=torch.float32, seed=s).abs().to(FP8) for s in (0, 1))
    result = multiply(a, weight.T, out_dtype=torch.float32, split=4096)
    assert (result / (a.double() @ weight.double().T) - 1).abs().max() < 2e-3


@every_dtype
@pytest.mark.parametrize("control", [controls.matmul_split_k, controls.matmul_atomic])
def test_the_controls_are_accurate(control, dtype):
    a, b = gaussian(66, 300, dtype=dtype), gaussian(70, 300, dtype=dtype, seed=1).T
    for rows in (a[:3], a):
        assert_accurate(control(rows, b), rows @ b, rows.double() @ b.double())


def test_the_split_k_control_changes_with_the_batch():
    a, b = cancelling_product(5, 48, 576, torch.bfloat16, DEVICE)
    three, four, five = (controls.matmul_split_k(a[:m], b)[:3] for m in (3, 4, 5))
    assert_same_bits(three, four)
    assert differing(four, five).any()


def test_the_atomic_control_changes_between_runs():
    a, b = cancelling_product(64, 64 if EMULATED else 4096, 4096, torch.bfloat16, DEVICE)
    first = controls.matmul_atomic(a, b)
    assert any(differing(controls.matmul_atomic(a, b), first).any() for _ in range(20))
