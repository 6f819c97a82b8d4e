"""Locating a planted op. The model runs on invariant kernels, so nothing else can differ first."""

import pytest
import torch
from model_commands import commands  # noqa: F401
from tiny_models import TEXTS, tiny_model

import samebits
from samebits._hf import paths
from samebits._hf.tracing import first_culprit, trace
from samebits._models import library_paths
from samebits._models.attribution import locate

# ruff: noqa: F811


def variant(x):
    """One step up for every value, but only when several tokens share the call."""
    return x if x[..., 0].numel() == 1 else x * (1 + torch.finfo(x.dtype).eps)


def plant(module):
    stock = module.forward
    module.forward = lambda *args, **kwargs: variant(stock(*args, **kwargs))


def culprit_of(model, check, planting):
    with samebits.invariant(model):
        planting()
        path = library_paths.paths_of(check)[0]
        return first_culprit(trace(model, paths.decode, TEXTS), trace(model, path, TEXTS))


@pytest.mark.parametrize(
    ("kind", "check", "module", "layer"),
    [
        ("llama", "cache", "model.layers.2.mlp.up_proj", 2),
        ("llama", "batch", "model.layers.1.post_attention_layernorm", 1),
        ("llama", "ngram", "model.layers.1.mlp.act_fn", 1),
        ("llama", "draft", "lm_head", None),
        ("gpt2", "tree", "transformer.h.2.attn.c_proj", 2),
        ("opt", "chain", "model.decoder.layers.1.fc2", 1),
    ],
)
def test_a_planted_op_is_found(kind, check, module, layer):
    model = tiny_model(kind, num_hidden_layers=3)
    found = culprit_of(model, check, lambda: plant(model.get_submodule(module)))
    assert (found.module, found.layer, found.after, found.before) == (module, layer, None, None)
    if check in ("cache", "batch", "tree", "chain"):
        assert found.place == (0, len(TEXTS[0].prompt))  # the first token that was decoded alone


def test_code_between_modules_is_blamed_on_their_parent():
    model = tiny_model("llama")
    projection = model.model.layers[1].self_attn.o_proj
    found = culprit_of(
        model, "cache", lambda: projection.register_forward_pre_hook(lambda _, x: variant(x[0]))
    )
    assert (found.module, found.kind) == ("model.layers.1.self_attn", "LlamaAttention")
    assert found.before == "model.layers.1.self_attn.o_proj"


def test_with_nothing_planted_nothing_is_found():
    assert culprit_of(tiny_model("gemma3_text"), "tree", lambda: None) is None


def test_drift_is_attributed_and_a_planted_op_remains():
    model = tiny_model("llama", num_hidden_layers=3)
    prompts = [text.prompt for text in TEXTS]
    found = locate(model, prompts, 5, "cache")
    assert found.culprit.layer == 0
    assert [drift.layer for drift in found.layers if drift.differing] == [0, 1, 2]
    assert found.alone["matmul"].difference.differing
    assert (found.invariant.difference.differing, found.remaining) == (0, None)

    plant(model.model.layers[2].mlp.down_proj)
    found = locate(model, prompts, 5, "cache")
    assert found.invariant.difference.differing
    assert found.remaining.module == "model.layers.2.mlp.down_proj"


def test_the_command(commands):
    status, text = commands.run(
        "locate", commands.save("llama"), "--check", "backend", "--tokens", 3
    )
    assert status == 0
    assert "in layer 0, in model.layers.0.self_attn (LlamaAttention)" in text
    assert "matmul alone 6/6 0 0" in text
    assert "Alone, attention moves the logits most." in text
    status, text = commands.run("locate", commands.save("bloom"), "--check", "tree", "--tokens", 3)
    assert status == 2
    assert "the check tree cannot be made" in text
