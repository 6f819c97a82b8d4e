"""Softmax and RMSNorm are right, and a row's bits do not depend on the rest of the call."""

import pytest
import torch
import torch.nn.functional as F

from samebits_kernels.triton import _rows, log_softmax, rmsnorm, softmax
from samebits_kernels.triton._rows import CHUNK
from triton_testing import (
    DEVICE,
    NEEDS_COMPILING,
    RUNS_KERNELS,
    assert_accurate,
    assert_same_bits,
    differing,
    every_dtype,
    gaussian,
    other_layouts,
)

pytestmark = [RUNS_KERNELS, pytest.mark.filterwarnings("error:a load outside")]
both_softmaxes = pytest.mark.parametrize(
    ("kernel", "plain"),
    [(softmax, torch.softmax), (log_softmax, torch.log_softmax)],
    ids=["softmax", "log_softmax"],
)


def rmsnorm_of_rows(x):
    return rmsnorm(x, gaussian(x.shape[1], dtype=x.dtype, seed=1), 1e-5)


def sum_in_halves(terms):
    """The width decides which terms meet."""
    while terms.shape[1] > 1:
        terms = sum(F.pad(terms, (0, terms.shape[1] % 2)).chunk(2, dim=1))
    return terms


def float_softmax(x):
    """The flawed twin: its sum is in floating point."""
    terms = (x.float() - x.amax(1, keepdim=True)).exp()
    return (terms / sum_in_halves(terms)).to(x.dtype)


def switching_rmsnorm(x):
    """The flawed twin: it sums in another order from 256 rows on."""
    squares = sum_in_halves(F.pad(x.float() ** 2, (0, 6 if len(x) >= 256 else 0)))
    weight = gaussian(x.shape[1], dtype=x.dtype, seed=1)
    return (x * (squares / x.shape[1] + 1e-5).rsqrt() * weight).to(x.dtype)


@every_dtype
@both_softmaxes
@pytest.mark.parametrize("width", [7, 4096, 262144 + 5])
def test_softmax_matches_fp64(kernel, plain, dtype, width):
    x = gaussian(16 if width < CHUNK else 2, width, dtype=dtype, scale=3.0)
    assert_accurate(kernel(x), plain(x, 1), plain(x.double(), 1))


def test_many_tiny_terms_are_not_lost():
    x = torch.full((1, 8 * CHUNK), -20.0, device=DEVICE)
    x[0, 0] = 0
    exact = torch.softmax(x.double(), 1)[0, 0]
    assert abs(softmax(x)[0, 0] - exact) <= 2 * torch.finfo(torch.float32).eps


@both_softmaxes
@pytest.mark.parametrize("width", [250, CHUNK - 3, CHUNK + 100])
def test_masked_columns_change_nothing(kernel, plain, width):
    x = gaussian(8, width, dtype=torch.float32, scale=3.0)
    expected, flawed = kernel(x), float_softmax(x)
    exposed = False
    for extra in (3, 7, CHUNK + 4):
        padded = F.pad(x, (0, extra), value=-torch.inf)
        result = kernel(padded)
        assert_same_bits(result[:, :width], expected)
        assert_same_bits(result[:, width:], plain(padded, 1)[:, width:])
        exposed |= bool(differing(float_softmax(padded)[:, :width], flawed).any())
    assert exposed


@both_softmaxes
@pytest.mark.parametrize("width", [7, CHUNK + 100])
def test_non_finite_rows_behave_as_in_torch(kernel, plain, width):
    x = gaussian(5, width, dtype=torch.float32)
    x[0, -1], x[1, 0], x[2], x[3, :-1] = torch.nan, torch.inf, -torch.inf, -torch.inf
    torch.testing.assert_close(kernel(x), plain(x, 1), equal_nan=True)


@every_dtype
@pytest.mark.parametrize("width", [7, 4096, 2 * CHUNK + 5])
def test_rmsnorm_matches_fp64(dtype, width):
    x, weight = gaussian(8, width, dtype=dtype, scale=0.01), gaussian(width, dtype=dtype, seed=1)
    exact = F.rms_norm(x.double(), (width,), weight.double(), 1e-4)
    assert_accurate(rmsnorm(x, weight, 1e-4), F.rms_norm(x, (width,), weight, 1e-4), exact)


@pytest.mark.parametrize("kernel", [softmax, log_softmax, rmsnorm_of_rows])
@pytest.mark.parametrize("width", [250, 4096, CHUNK + 16])
def test_batch_position_and_layout_change_nothing(kernel, width):
    x = gaussian(6, width, dtype=torch.float32, scale=3.0)
    original = x.clone()
    expected = kernel(x)
    assert_same_bits(kernel(x[5:]), expected[5:])
    assert kernel(x[:0]).shape == (0, width)
    for view in other_layouts(x):
        assert_same_bits(kernel(view), expected)
    assert_same_bits(x, original)


@pytest.mark.parametrize("kernel", [softmax, rmsnorm_of_rows])
@NEEDS_COMPILING
def test_more_rows_than_a_grids_second_axis_holds(kernel):
    x = gaussian(2**16 + 3, 7, dtype=torch.bfloat16)
    x[-3], x[1] = torch.nan, torch.inf
    rows = [0, 2, 2**15, -4, -2, -1]
    assert_same_bits(kernel(x)[rows], kernel(x[rows]))


def test_the_weights_layout_changes_nothing():
    x, weight = gaussian(6, 4096, dtype=torch.float32), gaussian(4096, dtype=torch.float32, seed=1)
    for view in other_layouts(weight):
        assert_same_bits(rmsnorm(x, view, 1e-5), rmsnorm(x, weight, 1e-5))


def test_these_inputs_expose_another_order_in_rmsnorm(monkeypatch):
    x = gaussian(6, CHUNK + 16, dtype=torch.float32, scale=3.0)
    expected = rmsnorm_of_rows(x)
    monkeypatch.setattr(_rows, "CHUNK", 1024)
    assert differing(rmsnorm_of_rows(x), expected).any()


@pytest.mark.parametrize(("kernel", "flawed"), [(softmax, False), (float_softmax, True)])
def test_padding_shows_in_bf16_only_for_the_flawed_softmax(kernel, flawed):
    x = gaussian(256, 8000, dtype=torch.bfloat16, scale=3.0)
    padded = kernel(F.pad(x, (0, 300), value=-torch.inf))
    assert differing(padded[:, :8000], kernel(x)).any() == flawed


@pytest.mark.parametrize(
    ("kernel", "flawed"), [(rmsnorm_of_rows, False), (switching_rmsnorm, True)]
)
def test_the_batch_shows_in_bf16_only_for_the_flawed_rmsnorm(kernel, flawed):
    x = gaussian(256, 8192, dtype=torch.bfloat16, scale=3.0)
    assert differing(kernel(x[1:]), kernel(x)[1:]).any() == flawed


def test_too_wide_a_row_is_refused():
    with pytest.raises(ValueError, match="wide"):
        softmax(torch.zeros(1, 1, device=DEVICE).expand(1, 2**22 + 1))
