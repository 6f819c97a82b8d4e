"""Linear attention in `cpu` and `portable` is right, and has the same bits however it is called."""

from itertools import pairwise

import cpu_twins
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_testing import both, draw, dtypes, quick, same, seeds, with_threads

from samebits_kernels import cpu

sizes = st.tuples(*(st.integers(1, most) for most in (3, 9, 3, 40, 140)))


def operands(seed, dtype, requests, tokens, heads, dim, value_dim, delta_rule=True):
    q, k = (draw(seed + i, dtype, requests, tokens, heads, dim) / dim**0.5 for i in (0, 1))
    v = draw(seed + 2, dtype, requests, tokens, heads, value_dim)
    g = -draw(seed + 3, torch.float32, requests, tokens, heads).square()
    beta = draw(seed + 4, dtype, requests, tokens, heads).sigmoid() if delta_rule else None
    return q, k, v, g, beta, draw(seed + 5, torch.float32, requests, heads, dim, value_dim)


def sliced(tensors, *index):
    return [x if x is None else x[index] for x in tensors]


def exact(q, k, v, g, beta, state):
    q, k, v, g, state = (x.double() for x in (q, k, v, g, state))
    out = []
    for t in range(q.shape[1]):
        state, update = state * g[:, t, :, None, None].exp(), v[:, t, :, None]
        if beta is not None:
            update = beta[:, t, :, None, None] * (update - k[:, t, :, None] @ state)
        state = state + k[:, t, :, :, None] * update
        out.append((q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(out, 1), state


def assert_cuts_change_nothing(kernel, arguments, cuts):
    *tokens, state = arguments
    out, final = kernel(*arguments)
    for start, end in pairwise([0, *sorted(cuts), out.shape[1]]):
        part, state = kernel(*sliced(tokens, slice(None), slice(start, end)), state)
        assert same(part, out[:, start:end])
    assert same(state, final)


@both
@quick
@given(seeds, dtypes, sizes, st.booleans(), st.lists(st.integers(0, 9), max_size=4))
@example(0, torch.bfloat16, (1, 5, 4, 128, 128), True, [1, 1, 2])
def test_it_is_right_and_invariant(kernels, seed, dtype, size, delta_rule, cuts):
    arguments, kernel = operands(seed, dtype, *size, delta_rule), kernels.linear_attention
    results = with_threads(2, kernel, *arguments)
    for result, right in zip(results, exact(*arguments), strict=True):
        assert (result - right).norm() <= 8 * torch.finfo(result.dtype).eps * max(right.norm(), 1)
    if kernels is cpu:
        assert all(map(same, results, cpu_twins.linear_attention(*arguments)))
    assert_cuts_change_nothing(kernel, arguments, [min(cut, size[1]) for cut in cuts])
    alone = with_threads(1, kernel, *sliced(arguments, slice(-1, None)))
    assert all(map(same, alone, sliced(results, slice(-1, None))))
    strided = (
        x if x is None else x.transpose(0, -1).contiguous().transpose(0, -1) for x in arguments
    )
    assert all(map(same, kernel(*strided), results))
    untouched = operands(seed, dtype, *size, delta_rule)
    assert all(x is None or same(x, y) for x, y in zip(arguments, untouched, strict=True))


def test_the_comparison_catches_a_state_that_is_rounded_between_calls():
    def flawed(*arguments):
        out, state = cpu.linear_attention(*arguments)
        return out, state.bfloat16().float()

    with pytest.raises(AssertionError):
        assert_cuts_change_nothing(flawed, operands(0, torch.bfloat16, 1, 6, 2, 16, 16), [3])


@both
def test_heads_may_share_keys_and_beta_may_be_fp32(kernels):
    q, k, v, g, beta, state = operands(0, torch.float32, 2, 3, 4, 8, 5)
    q, k = (x[:, :, :1].expand(-1, -1, 4, -1) for x in (q.bfloat16(), k.bfloat16()))
    v, beta = v.bfloat16(), beta.bfloat16()
    shared = kernels.linear_attention(q, k, v, g, beta.float(), state)
    copied = kernels.linear_attention(q.contiguous(), k.contiguous(), v, g, beta, state)
    assert all(map(same, shared, copied))


@both
@pytest.mark.parametrize(("delta_rule", "zeroed"), [(True, "k"), (True, "beta"), (False, "k")])
def test_padding_leaves_every_bit_of_the_state(kernels, delta_rule, zeroed):
    q, k, v, g, beta, state = operands(0, torch.float32, 2, 3, 2, 8, 70, delta_rule)
    state[:, :, 0, :3] = torch.tensor([-0.0, 1e-42, torch.inf])
    {"k": k, "beta": beta}[zeroed].zero_()
    assert not same(kernels.linear_attention(q, k, v, g, beta, state)[1], state)  # it decays
    assert same(kernels.linear_attention(q, k, v * torch.nan, g * 0, beta, state)[1], state)


@both
@pytest.mark.parametrize("log_decay", [-3.0, -80.0, -95.0, -torch.inf])
def test_a_decaying_state_reaches_zero_without_becoming_subnormal(kernels, log_decay):
    q, k, v, g, _, state = operands(0, torch.float32, 1, 1, 2, 8, 8)
    for _ in range(30):
        _, state = kernels.linear_attention(q, k, v * 0, g.fill_(log_decay), None, state)
        assert ((state == 0) | (state.abs() > 2.0**-101)).all()
    assert not state.any()


@both
def test_a_nan_spoils_its_own_head_only(kernels):
    q, k, v, g, beta, state = arguments = operands(0, torch.float32, 2, 4, 2, 8, 8)
    clean, _ = kernels.linear_attention(*arguments)
    g[0, 2, 0] = torch.nan
    out, _ = kernels.linear_attention(q, k, v, g, beta, state)
    assert out[0, 2:, 0].isnan().all()
    out[0, 2:, 0] = clean[0, 2:, 0]
    assert same(out, clean)


@both
@pytest.mark.parametrize(
    "size", [(2, 0, 2, 4, 3), (0, 2, 2, 4, 3), (2, 2, 0, 4, 3), (2, 2, 2, 4, 0)]
)
def test_an_empty_call_returns_a_copy_of_the_state(kernels, size):
    *_, state = arguments = operands(0, torch.float32, *size)
    out, after = kernels.linear_attention(*arguments)
    assert out.shape == arguments[2].shape and torch.equal(after, state)
    assert not state.numel() or after.data_ptr() != state.data_ptr()


@both
@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize("spoil", [lambda x: x[:, :1], lambda x: x[0], torch.Tensor.half])
def test_operands_that_do_not_fit_are_refused(kernels, place, spoil):
    arguments = list(operands(0, torch.float32, 2, 3, 2, 4, 5))
    arguments[place] = spoil(arguments[place])
    with pytest.raises(ValueError, match=r"expected|must"):
        kernels.linear_attention(*arguments)
