"""invariant(grad=True): the sampler's bits, and a true gradient."""

import re
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import samebits
from plain_models import gpt_fast, token_ids
from samebits._core.bits import same_bits
from tiny_models import random_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("error:samebits.invariant")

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
    positions = (real.cumsum(1) - 1).clamp_min(0)
    return model(ids, attention_mask=real, position_ids=positions, use_cache=False).logits[real]


def gradients(model, logits):
    labels = torch.tensor(random_ids(len(logits), 3))
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    model.zero_grad()
    torch.nn.functional.cross_entropy(wide, labels).backward()
    return [parameter.grad for parameter in model.parameters()]


def error(found, exact):
    return sum(((a - b) ** 2).sum() for a, b in zip(found, exact, strict=True)).sqrt()


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral"])
def test_the_trainer_has_the_bits_of_cached_decoding(kind, reentrant):
    model = trainable(kind)
    with samebits.invariant(model.eval()):
        sampler = torch.cat([decoded(model, text) for text in TEXTS])
    assert not same_bits(padded(model.train()).detach(), sampler)
    with samebits.invariant(model, grad=True):
        plain = gradients(model, padded(model))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with samebits.invariant(model, grad=True) as block:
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
    with samebits.invariant(model, grad=True):
        found = gradients(model, padded(model, left=False))
        assert all(map(same_bits, found, gradients(model, padded(model, left=False))))
    assert error(found, exact) < 1.25 * stock


def test_backward_may_follow_the_block_even_through_a_checkpointed_function():
    model, ids = gpt_fast().train(), token_ids(1, 9)
    with samebits.invariant(model, grad=True):
        plain = gradients(model, model(ids)[0])
    part = model.layers[0].feed_forward
    part.forward = lambda x, whole=part.forward: checkpoint(whole, x, use_reentrant=False)
    with samebits.invariant(model, grad=True):
        logits = model(ids)[0]
    assert all(map(same_bits, gradients(model, logits), plain))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_models_own_loss_is_covered(autocast):
    model, ids = trainable("llama"), torch.tensor(TEXTS[:1])
    stock = model(ids, labels=ids).loss
    precision = torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext()
    with samebits.invariant(model, grad=True), precision:
        loss = model(ids, labels=ids).loss
    loss.backward()
    torch.testing.assert_close(loss, stock)
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_training_mode_without_the_flag_warns():
    model, ids = trainable("llama"), torch.tensor(TEXTS[:1])
    with pytest.warns(RuntimeWarning, match="grad=True"), samebits.invariant(model):
        pass
    with samebits.invariant(model.eval()), pytest.warns(RuntimeWarning, match="grad=True"):
        assert not model.train()(ids).logits.requires_grad


def test_the_rl_example_has_a_ratio_of_exactly_1(tmp_path, monkeypatch, capsys):
    tiny_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path), "--dtype", "float32"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/on_policy_rl.py"), run_name="__main__")
    counts = [int(count) for count in re.findall(r"for (\d+) of 96", capsys.readouterr().out)]
    assert max(counts[:3]) < 96 and counts[3:] == [96] * 3
