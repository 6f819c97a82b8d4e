"""The emulator against the card: one compiled kernel gives the same bits on both."""

import pytest
import torch

import samebits
from samebits._core.bits import same_bits
from samebits._core.gpus import GPUS
from triton_testing import this_gpu

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu


def product_and_row_sums(a_ptr, b_ptr, out_ptr, sums_ptr, K: tl.constexpr):
    """Only additions and MMAs, since an approximate instruction's last bit is the card's own."""
    index = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        a = tl.load(a_ptr + index[:, None] * K + start + index[None, :])
        b = tl.load(b_ptr + (start + index[:, None]) * 64 + index[None, :])
        total = tl.dot(a, b, total)
    tl.store(out_ptr + index[:, None] * 64 + index[None, :], total)
    tl.store(sums_ptr + index, tl.sum(total, 1))


def launch(a, b):
    out, sums = (torch.empty(shape, device=a.device) for shape in ((64, 64), (64,)))
    triton.jit(product_and_row_sums)[(1,)](a, b, out, sums, len(b))
    return out.cpu(), sums.cpu()


def test_a_chain_of_mmas_and_a_reduction():
    name = {capability: name for name, capability in GPUS.items()}.get(this_gpu().capability)
    if name is None:
        pytest.skip("this GPU is not one that can be emulated")
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator).bfloat16() for shape in ((64, 256), (256, 64)))
    on_card = launch(a.cuda(), b.cuda())
    with samebits.emulate(name):
        emulated, reordered = launch(a, b), launch(a.flip(1), b.flip(0))
    assert list(map(same_bits, on_card, emulated)) == [True, True]
    assert list(map(same_bits, on_card, reordered)) == [False, False]
