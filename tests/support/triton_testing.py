"""What the Triton kernels' tests share.

They run on the GPU if there is one. Otherwise they run on an emulated H100, or on the GPU named in
$EMULATE, all but those that are marked `gpu_only`.
"""

import pytest
import torch

triton = pytest.importorskip("triton")

EMULATED = not torch.cuda.is_available()
DEVICE = "cpu" if EMULATED else "cuda"
RUNS_KERNELS = pytest.mark.usefixtures("emulation") if EMULATED else pytest.mark.gpu
NEEDS_COMPILING = pytest.mark.slow if EMULATED else pytest.mark.gpu  # of many variants
gpu_only = pytest.mark.gpu
emulated_only = pytest.mark.skipif(not EMULATED, reason="a test of emulation itself")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])


def this_gpu():
    from samebits_kernels.triton._device import device_of

    return device_of(torch.empty(0, device=DEVICE))


def forget_tuning_tables():
    from samebits_kernels.triton import _attention, _matmul, _table

    for cached in (_table._installed, _attention.choose, _matmul.choose):
        cached.cache_clear()


def require_fp8():
    if this_gpu().capability < 89:
        pytest.skip("fp8 needs sm_89")


def gaussian(*shape, dtype, seed=0, scale=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.to(DEVICE, dtype)


def differing(x, y):
    """Where the bits differ; `!=` is wrong for NaN and for the sign of zero."""
    assert (x.shape, x.dtype) == (y.shape, y.dtype)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[x.element_size()]
    return x.view(integers) != y.view(integers)


def assert_same_bits(x, y):
    places = differing(x, y).nonzero()
    assert not len(places), f"{len(places)} of {x.numel()} differ, first at {places[0].tolist()}"


def assert_accurate(result, plain, exact):
    """The error may be a small multiple of plain torch's in the same dtype."""
    assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
    factor = 8 if result.dtype == torch.float32 else 4
    error, plain_error = ((x.double() - exact).abs().max().item() for x in (result, plain))
    # As in the harness, no kernel is held to what plain torch gets by luck on a tiny shape.
    luck = torch.finfo(result.dtype).eps / 8 * exact.abs().max().item()
    assert error <= factor * max(plain_error, luck)


def other_layouts(x):
    """The same values misaligned, with padded rows, with gaps, and with the axes reversed."""
    width = x.shape[-1]
    views = [
        x.new_empty(x.numel() + 1)[1:].view(x.shape),
        x.new_empty((*x.shape[:-1], width + 3))[..., :width],
        x.new_empty((*x.shape[:-1], width + 16))[..., :width],
        x.new_empty((*x.shape[:-1], 2 * width))[..., ::2],
        x.new_empty(x.shape[::-1]).permute(*reversed(range(x.ndim))),
    ]
    return [view.copy_(x) for view in views]
