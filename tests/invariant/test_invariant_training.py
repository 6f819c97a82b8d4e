"""Training inside `invariant`: the sampler's bits, and a true gradient."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import samebits
from plain_models import gpt_fast, token_ids
from samebits._core.bits import same_bits
from tiny_models import random_ids, tiny_model

TEXTS = [random_ids(13, 1), random_ids(9, 2)]
NO_DROPOUT = {"gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}}


def trainable(kind, dtype=torch.float32):
    return tiny_model(kind, dtype, **NO_DROPOUT.get(kind, {})).train()


@torch.no_grad()
def decoded(model, text):
    cache, rows = None, []
    for token in text:
        out = model(torch.tensor([[token]]), past_key_values=cache, use_cache=True)
        cache = out.past_key_values
        rows.append(out.logits[0, 0])
    return torch.stack(rows)


def packed(model):
    positions = torch.tensor([[place for text in TEXTS for place in range(len(text))]])
    ids = torch.tensor([TEXTS[0] + TEXTS[1]])
    return model(ids, position_ids=positions, use_cache=False).logits[0]


def padded(model, left=True):
    pad = [0] * (len(TEXTS[0]) - len(TEXTS[1]))
    ids = torch.tensor([TEXTS[0], pad + TEXTS[1] if left else TEXTS[1] + pad])
    real = ids != 0
    return model(ids, attention_mask=real, use_cache=False).logits[real]


def gradients(model, logits):
    labels = torch.tensor(random_ids(len(logits), 3))
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    model.zero_grad()
    torch.nn.functional.cross_entropy(wide, labels).backward()
    return [parameter.grad for parameter in model.parameters()]


def error(ours, exact):
    return sum(((a - b) ** 2).sum() for a, b in zip(ours, exact, strict=True)).sqrt()


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral"])
def test_the_trainer_has_the_bits_of_cached_decoding(kind, reentrant):
    model = trainable(kind)
    with samebits.invariant(model.eval()):
        sampler = torch.cat([decoded(model, text) for text in TEXTS])
    assert not same_bits(padded(model.train()).detach(), sampler)
    with samebits.invariant(model):
        plain = gradients(model, padded(model))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with samebits.invariant(model) as block:
        for logits in (packed(model), padded(model, left=False), padded(model)):
            assert logits.requires_grad and same_bits(logits.detach(), sampler)
        assert all(map(same_bits, gradients(model, logits), plain))
    assert block.uncovered == ()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "bloom"])
def test_gradients_are_as_close_to_fp64_as_stocks(kind, dtype):
    model, wide = trainable(kind, dtype), trainable(kind, torch.float64)
    wide.load_state_dict(model.state_dict())
    exact = gradients(wide, padded(wide, left=False))
    stock = error(gradients(model, padded(model, left=False)), exact)
    with samebits.invariant(model):
        ours = gradients(model, padded(model, left=False))
        assert all(map(same_bits, ours, gradients(model, padded(model, left=False))))
    assert error(ours, exact) < 1.25 * stock


def test_backward_may_follow_the_block_even_through_a_checkpointed_function():
    model, ids = gpt_fast().train(), token_ids(1, 9)
    with samebits.invariant(model):
        plain = gradients(model, model(ids)[0])
    part = model.layers[0].feed_forward
    part.forward = lambda x, whole=part.forward: checkpoint(whole, x, use_reentrant=False)
    with samebits.invariant(model):
        logits = model(ids)[0]
    assert all(map(same_bits, gradients(model, logits), plain))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_autocast_is_honoured(kind):
    model, ids = trainable(kind), torch.tensor(TEXTS[:1])
    wide = model(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        stock = model(ids, labels=ids)
        with samebits.invariant(model):
            out = model(ids, labels=ids)
            assert same_bits(out.logits[0], decoded(model, TEXTS[0]))
    assert (out.logits.dtype, out.loss.dtype) == (stock.logits.dtype, stock.loss.dtype)
    assert 0.3 < (out.logits - wide).norm() / (stock.logits - wide).norm() < 1.5
    out.loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_gradients_flow_in_eval_mode_unless_they_are_turned_off():
    model, ids = tiny_model("mixtral"), torch.tensor(TEXTS[:1])
    inputs = {"labels": ids, "attention_mask": ids > 0, "output_router_logits": True}
    stock = torch.autograd.grad(model(ids, **inputs).loss, [*model.parameters()])
    for options in ({}, {"grad": True}):
        with samebits.invariant(model, **options):
            ours = torch.autograd.grad(model(ids, **inputs).loss, [*model.parameters()])
        torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    with samebits.invariant(model, grad=False):
        assert not model(ids).logits.requires_grad


def test_a_gradient_can_be_differentiated_again():
    layers = torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1)
    model, x = torch.nn.Sequential(*layers), torch.randn(3, 8, requires_grad=True)

    def penalty_gradient():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    with samebits.invariant(model):
        ours = penalty_gradient()
    torch.testing.assert_close(ours, penalty_gradient(), atol=1e-4, rtol=1e-4)


def test_the_rl_example_has_a_ratio_of_exactly_1(tmp_path, monkeypatch, capsys):
    tiny_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path), "--dtype", "float32"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/on_policy_rl.py"), run_name="__main__")
    counts = [int(count) for count in re.findall(r"for (\d+) of 96", capsys.readouterr().out)]
    assert max(counts[:3]) < 96 and counts[3:] == [96] * 3
