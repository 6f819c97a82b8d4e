"""The tensor cores' arithmetic. On a GPU, these tests check the model against the card.

The results that Khattak and Mikaitis recorded on real GPUs are not part of samebits. To compare
with them, set TENSOR_CORE_VECTORS to a folder with a vectors.npz of fp32 arrays. Its keys are such
as h100_bf16_a, for a[rows, K], b[rows, K], c and d = c + Σ a·b.
"""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from exact_tensor_core import exact_row_dots
from user_kernels import elementwise, inquisitive_matmul, matmul, row_dots, split_k_matmul

import samebits
from samebits._core.gpus import GPUS
from triton_testing import (
    DEVICE,
    NEEDS_COMPILING,
    assert_same_bits,
    differing,
    emulated_only,
    gaussian,
)

pytestmark = NEEDS_COMPILING
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES = {BF16: "bf16", FP16: "fp16", E4M3: "e4m3"}
CONFIRMED = [(gpu, dtype) for gpu in GPUS for dtype in (BF16, FP16)]
every_confirmed_pair = pytest.mark.parametrize(
    ("gpu", "dtype"), [*CONFIRMED, ("ada", E4M3), ("h100", E4M3)], ids=str, indirect=["gpu"]
)


def spread(*shape, dtype, octaves, seed, centre=0):
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-octaves, octaves + 1, shape, generator=generator) + centre
    values = torch.randn(shape, generator=generator).clamp(-2, 2) * 2.0**exponents
    return (values * (torch.rand(shape, generator=generator) > 0.2)).to(DEVICE, dtype)


def assert_as_modelled(gpu, a, b, c):
    result, expected = row_dots(a, b, c).cpu(), exact_row_dots(gpu, a, b, c)
    assert torch.equal(result.isnan(), expected.isnan())
    assert_same_bits(result[~result.isnan()], expected[~result.isnan()])
    return result


@every_confirmed_pair
def test_results_recorded_on_real_gpus(gpu, dtype):
    if not (folder := os.environ.get("TENSOR_CORE_VECTORS")):
        pytest.skip("the top of this file says how to get the recorded results")
    with np.load(Path(folder) / "vectors.npz") as data:
        a, b, c, d = (torch.from_numpy(data[f"{gpu}_{NAMES[dtype]}_{x}"]) for x in "abcd")
    a, b = (torch.nn.functional.pad(x, (0, 32 - x.shape[1])).to(DEVICE, dtype) for x in (a, b))
    assert_same_bits(row_dots(a, b, c.flatten()).cpu(), d.flatten())


@every_confirmed_pair
def test_a_long_sum_with_zeros_and_an_accumulator(gpu, dtype):
    a, b = (spread(16, 128, dtype=dtype, octaves=6, seed=seed) for seed in (0, 1))
    c = spread(16, dtype=FP32, octaves=12, seed=2)
    result = assert_as_modelled(gpu, a, b, c)
    rounded_once = ((a.double() * b.double()).sum(1) + c).float().cpu()
    assert differing(result, rounded_once).any()


@every_confirmed_pair
def test_subnormals_overflow_infinity_and_nan(gpu, dtype):
    info = torch.finfo(dtype)
    a = spread(16, 32, dtype=FP32, octaves=2, seed=0) * info.smallest_normal / 4
    b = spread(16, 32, dtype=FP32, octaves=3, seed=1)
    c = torch.zeros(16)
    a[0], b[0] = info.max, info.max
    a[1], b[1] = 0.0, -1.0
    a[2, 0], a[3, :2], b[2:4, :2] = torch.inf, torch.inf, torch.tensor([-1.0, 1.0])
    a[4], b[4, 5] = 0, torch.inf
    c[1], c[5], c[6], c[7] = -0.0, torch.nan, -torch.inf, 2.0**-140
    result = assert_as_modelled(gpu, a.to(dtype), b.to(dtype), c)
    assert result[5].isnan() and result[8:].any()
    assert result[4].isnan() or dtype == E4M3  # which has no infinity


def test_adding_a_dot_is_passing_it_an_accumulator(gpu):
    a, b = (spread(64, 32, dtype=BF16, octaves=4, seed=seed) for seed in (0, 1))
    c = spread(64, dtype=FP32, octaves=4, seed=2)
    assert_same_bits(row_dots(a, b, c, "+="), row_dots(a, b, c))
    assert differing(row_dots(a, b, c * 0) + c, row_dots(a, b, c)).any()


def test_hopper_moves_fp8_sums_into_fp32_only_when_asked(gpu):
    a, b = (spread(64, 64, dtype=E4M3, octaves=4, seed=seed) for seed in (0, 1))
    c = spread(64, dtype=FP32, octaves=4, seed=2)
    first, second = (row_dots(a[:, ks], b[:, ks], c * 0) for ks in (slice(32), slice(32, 64)))
    assert_same_bits(row_dots(a, b, c, "flushed"), c + first + second)
    assert_same_bits(row_dots(a, b, c, "+="), c + row_dots(a, b, c * 0))
    assert differing(row_dots(a, b, c), c + first + second).any()


@pytest.mark.filterwarnings("ignore:no real GPU")
def test_fp32_is_tf32_unless_asked(gpu):
    a, b, c = gaussian(16, 32, dtype=FP32), gaussian(16, 32, dtype=FP32, seed=1), torch.zeros(16)
    exact = (a.double() * b.double()).sum(1)
    errors = {
        how: (row_dots(a, b, c, how, tile=16) - exact).abs().max()
        for how in ("plain", "tf32x3", "ieee")
    }
    assert max(errors["ieee"], errors["tf32x3"]) < 1e-5 < 1e-3 < errors["plain"] < 1e-1


@emulated_only
@pytest.mark.parametrize(
    ("gpu", "dtype", "accumulator", "tile"),
    [
        ("b200", E4M3, FP32, 64),
        ("h100", E5M2, FP32, 64),
        ("a100", FP32, FP32, 16),
        ("ada", FP16, FP16, 16),
    ],
    ids=str,
    indirect=["gpu"],
)
def test_what_no_gpu_confirms_is_close_and_says_so(gpu, dtype, accumulator, tile):
    a, b = (gaussian(16, 32, dtype=dtype, seed=seed) for seed in (0, 1))
    with pytest.warns(UserWarning, match="no real GPU's results have confirmed"):
        result = row_dots(a, b, torch.zeros(16, dtype=accumulator), tile=tile)
    assert (result - (a.float() * b.float()).sum(1)).abs().max() < 0.03


@emulated_only
def test_an_a100_has_no_e4m3():
    a = torch.ones(16, 32).to(E4M3)
    with samebits.emulate("a100"), pytest.raises(Exception, match="fp8e4nv not supported"):
        row_dots(a, a, torch.zeros(16))


@emulated_only
@pytest.mark.parametrize(
    ("gpu", "twin"), [("a100", matmul), ("h100", split_k_matmul)], indirect=["gpu"]
)
def test_a_launcher_learns_about_the_emulated_gpu(gpu, twin):
    a, b = spread(4, 256, dtype=FP16, octaves=4, seed=0), gaussian(256, 64, dtype=FP16)
    a[:, 128:], b[128:] = -a[:, :128], b[:128]
    assert differing(matmul(a, b), split_k_matmul(a, b)).any()
    assert_same_bits(inquisitive_matmul(a, b), twin(a, b))


@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2], ids=str)
def test_casts_round_to_nearest_even_and_fp8_saturates(gpu, dtype):
    x = torch.arange(2**16, dtype=torch.int32).short().view(FP16).float().to(DEVICE)
    x[x.isnan()] = 0
    limit = torch.inf if dtype == BF16 else torch.finfo(dtype).max
    expected = x.clamp(-limit, limit).to(dtype)
    assert_same_bits(elementwise("copy", x, dtype=dtype), expected)
    assert_same_bits(elementwise("copy", expected, dtype=FP32), expected.float())
    nans = torch.full((16,), torch.nan, device=DEVICE)
    assert elementwise("copy", elementwise("copy", nans, dtype=dtype), dtype=FP32).isnan().all()


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_fma_rounds_once(gpu, dtype):
    x, y = (gaussian(256, dtype=dtype, seed=seed) for seed in (0, 1))
    lost = x.double() * y.double() - (x * y).double()
    assert lost.any() and torch.equal(elementwise("fma", x, y).double(), lost)
