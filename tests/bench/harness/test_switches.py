"""The sweep finds where a Triton launcher switches, however far that is from any listed size."""

import pytest
import torch

import samebits
from samebits._core.records.cause import Kind, find_cause

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.slow


@triton.jit
def _norm(x_ptr, weight_ptr, out_ptr, eps, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.program_id(0) * WIDTH + columns
    x = tl.load(x_ptr + row).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out_ptr + row, x * scale * tl.load(weight_ptr + columns).to(tl.float32))


def norm_with_more_warps_at(sizes):
    def norm(x, weight, eps):
        out = torch.empty_like(x)
        _norm[(len(x),)](x, weight, out, eps, x.shape[1], num_warps=4 if len(x) in sizes else 1)
        return out

    return norm


def batch(kernel):
    with samebits.emulate("h100"):
        return samebits.check("rmsnorm", kernel, shape="width=256", checks="batch").checks["batch"]


def test_one_odd_size_is_found_and_the_verdict_says_that_ptxas_may_fuse():
    result = batch(norm_with_more_warps_at({731}))
    assert result.witness.text.endswith("when M goes from 730 to 731")
    assert find_cause(result.causes, Kind.MAY_FUSE).detail == "_norm"


def test_one_binary_is_the_same_with_no_such_caveat():
    result = batch(norm_with_more_warps_at(()))
    assert (result.verdict, result.causes) == ("same", ()) and max(result.sizes) > 256
