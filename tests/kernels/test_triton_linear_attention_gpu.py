"""Triton's linear attention is right, and has the same bits however it is called."""

import pytest
import torch
from test_linear_attention import assert_cuts_change_nothing, exact, operands, sliced

from samebits_kernels.triton import linear_attention
from triton_testing import (
    DEVICE,
    NEEDS_COMPILING,
    RUNS_KERNELS,
    assert_same_bits,
    differing,
    gpu_only,
)

pytestmark = [RUNS_KERNELS, pytest.mark.filterwarnings("error:a load outside")]
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def on_device(dtype=FP32, size=(2, 5, 2, 20, 24), delta_rule=True):
    """Most tests share the default shape, which is ragged both ways, to share its compilation."""
    return [x if x is None else x.to(DEVICE) for x in operands(0, dtype, *size, delta_rule)]


def assert_all_same_bits(results, expected):
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)


def assert_close_to_fp64(arguments):
    for result, right in zip(linear_attention(*arguments), exact(*arguments), strict=True):
        assert (result - right).norm() <= 8 * torch.finfo(result.dtype).eps * right.norm()


@pytest.mark.parametrize(
    "case",
    [
        (),
        (FP16, (2, 5, 2, 16, 5), False),
        pytest.param((BF16, (2, 5, 2, 128, 128)), marks=NEEDS_COMPILING),
        pytest.param((BF16, (2, 5, 1, 136, 16), False), marks=gpu_only),
    ],
    ids=str,
)
def test_it_is_right_in_any_cuts_and_batch(case):
    arguments = on_device(*case)
    assert_close_to_fp64(arguments)
    for cuts in ([1, 2, 3, 4], [0, 3]):
        assert_cuts_change_nothing(linear_attention, arguments, cuts)
    results, last = linear_attention(*arguments), slice(-1, None)
    assert_all_same_bits(linear_attention(*sliced(arguments, last)), sliced(results, last))
    assert all(x is None or x.equal(y) for x, y in zip(arguments, on_device(*case), strict=True))


def test_the_cuts_expose_a_state_that_is_off_by_one_bit():
    def flawed(*arguments):
        out, state = linear_attention(*arguments)
        return out, (state.view(torch.int32) & -2).view(FP32)

    with pytest.raises(AssertionError):
        assert_cuts_change_nothing(flawed, on_device(), [3])


def test_a_slow_decay_stays_accurate_over_many_tokens():
    q, k, v, g, beta, state = on_device(size=(1, 64, 2, 20, 24))
    assert_close_to_fp64((q, k, v, g / 50, beta / 50, state))


def test_layout_and_shared_keys_change_nothing():
    q, k, *rest = on_device()
    shared = [x[:, :, :1].expand_as(x) for x in (q, k)]
    arguments = [x.contiguous() for x in (*shared, *rest)]
    expected = linear_attention(*arguments)
    assert_all_same_bits(linear_attention(*shared, *rest), expected)
    reversed_axes = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in arguments]
    misaligned = [x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x) for x in arguments]
    for views in (reversed_axes, misaligned):
        assert_all_same_bits(linear_attention(*views), expected)


@pytest.mark.parametrize(
    ("case", "zeroed"), [((), "k"), ((), "beta"), ((FP16, (2, 5, 2, 16, 5), False), "k")], ids=str
)
def test_padding_leaves_every_bit_of_the_state(case, zeroed):
    q, k, v, g, beta, state = on_device(*case)
    state[:, :, 0, :3] = torch.tensor([-0.0, 1e-42, torch.inf])
    assert differing(linear_attention(q, k, v, g * 0, beta, state)[1], state).any()
    {"k": k, "beta": beta}[zeroed].zero_()
    assert differing(linear_attention(q, k, v, g, beta, state)[1], state).any()
    assert_same_bits(linear_attention(q, k, v * torch.nan, g * 0, beta, state)[1], state)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_column_only(value):
    arguments = on_device()
    clean, _ = linear_attention(*arguments)
    arguments[2][0, 2, 0, 7] = value
    assert_cuts_change_nothing(linear_attention, arguments, [3])
    out, _ = linear_attention(*arguments)
    assert not out[0, 2:, 0, 7].isfinite().any()
    out[0, 2:, 0, 7] = clean[0, 2:, 0, 7]
    assert_same_bits(out, clean)


@pytest.mark.parametrize("size", [(2, 0, 2, 4, 3), (0, 2, 2, 4, 3), (2, 2, 2, 4, 0)])
def test_an_empty_call_returns_a_copy_of_the_state(size):
    *_, state = arguments = on_device(size=size)
    out, new_state = linear_attention(*arguments)
    assert out.shape == arguments[2].shape and new_state.equal(state) and new_state is not state


def test_what_the_kernel_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="Dk may be at most 256"):
        linear_attention(*on_device(size=(1, 1, 1, 257, 4)))
    *tokens, state = on_device()
    with pytest.raises(ValueError, match="fp32"):
        linear_attention(*tokens, state.half())
