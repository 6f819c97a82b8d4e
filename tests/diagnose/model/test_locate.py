"""Locating a planted op. The model runs on invariant kernels, so nothing else can differ first."""

import shlex

import pytest
import torch
import transformers
from model_commands import commands  # noqa: F401
from transformers.models.llama import modeling_llama

import samebits
from command_line import samebits as command_line
from samebits._diagnose.model import library_paths
from samebits._diagnose.model.locate.search import locate_check
from samebits._hf import paths
from samebits._hf.loading import Source
from samebits._hf.tracing import first_culprit, trace
from tiny_models import TEXTS, tiny_model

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
    located = culprit_of(model, check, lambda: plant(model.get_submodule(module)))
    assert (located.module, located.layer, located.after, located.before) == (
        module,
        layer,
        None,
        None,
    )
    if check in ("cache", "batch", "tree", "chain"):
        assert located.place == (0, len(TEXTS[0].prompt))  # the first token that was decoded alone


def test_code_between_modules_is_blamed_on_their_parent():
    model = tiny_model("llama")
    projection = model.model.layers[1].self_attn.o_proj
    located = culprit_of(
        model, "cache", lambda: projection.register_forward_pre_hook(lambda _, x: variant(x[0]))
    )
    assert (located.module, located.kind) == ("model.layers.1.self_attn", "LlamaAttention")
    assert located.before == "model.layers.1.self_attn.o_proj"


def test_with_nothing_planted_nothing_is_found():
    assert culprit_of(tiny_model("gemma3_text"), "tree", lambda: None) is None


def test_drift_is_attributed_and_a_planted_op_remains():
    model = tiny_model("llama", num_hidden_layers=3)
    prompts = [text.prompt for text in TEXTS]
    given = (Source("tiny", model.config, None, False), model, "cache", None, prompts, 3)
    plant(model.model.layers[2].mlp.down_proj)
    located = locate_check(*given)
    assert located.culprit.layer == 0
    assert [drift.layer for drift in located.layers if drift.differing] == ["0", "1", "2", "output"]
    assert located.families["none"].identical_rows < located.families["none"].rows
    assert located.remaining.module == "model.layers.2.mlp.down_proj"


@pytest.mark.parametrize(
    ("when", "sequences", "run"),
    [
        (lambda x: x.shape[:2] == (1, 6), [3], "cache (one pass with no cache)"),
        (lambda x: len(x) == 5, range(4), "cache (batch size 5 with no padding)"),
    ],
)
def test_it_looks_at_the_text_and_the_schedule_that_differ(when, sequences, run):
    model, prompts = tiny_model("llama"), [[1, 2], [3, 4], [5, 6], [7, 8, 9, 10]]
    stock = model.model.norm.forward
    model.model.norm.forward = lambda x: stock(x) + when(x)
    source = Source("tiny", model.config, None, False)
    with samebits.invariant(model, strict=False):
        located = locate_check(source, model, "cache", None, prompts, 3)
    assert (located.runs[1], located.culprit.module) == (run, "model.norm")
    assert located.culprit.place[0] in sequences


def test_the_command(commands):
    path = commands.save("llama")
    status, text = commands.run("locate", path, "--check", "backend", "--tokens", 3)
    assert status == 0
    assert "in layer 0, in model.layers.0.self_attn (LlamaAttention)" in text
    assert "plain decoding: scaled_dot_product_attention([1,4," in text
    assert "matmul alone 6/6 0 0" in text
    assert "Alone, attention moves the logits most." in text
    assert f"transformers {transformers.__version__}" in text
    for words, message in [
        ([commands.save("bloom"), "--check", "tree"], "the check tree cannot be made"),
        ([path, "--check", "draft", "--batch", 2], "batch size 1 only"),
        ([path, "--out", "map.png"], "an .html file"),
        ([commands.save("gpt2"), "--padding", 250], "behind 250 of padding"),
    ]:
        status, text = commands.run("locate", *words, "--tokens", 3)
        assert (status, message in text) == (2, True)


def test_json_and_the_heatmap(commands, monkeypatch):
    stock = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: stock(self, x) / (len(x) == 1)
    )
    path = commands.save("llama").rename(commands.folder / "<b>&")
    ran = command_line("locate", path, "--tokens", 2, "--batch", 2, "--json", "--out", "map.html")
    located, page = ran.json, (commands.folder / "map.html").read_text()
    assert (ran.status, located["verdict"]) == (1, "nonfinite")
    assert located["nonfinite"]["module"] == "model.layers.0.mlp"
    assert located["env"]["threads"] == torch.get_num_threads()
    assert page.count("<td ") == len(located["layers"]) * len(located["tokens"]) == 3 * 19
    cells = [cell for layer in located["layers"] for cell in layer["by_token"]]
    assert page.count('<td class="nonfinite') == cells.count("nonfinite") == 2 * 19 + 4
    assert ("<b>" in page, "&lt;b&gt;&amp;" in page) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(("check", "op"), [("cache", "matmul"), ("backend", "attention")])
def test_the_commands_that_it_suggests_run(commands, check, op):
    path = commands.save("llama")
    located = command_line("locate", path, "--check", check, "--tokens", 3, "--json").json
    run, explain = (shlex.split(line)[1:] for line in located["commands"])
    assert run[:3] == ["run", "--op", op]
    assert command_line(*run, "--check", "batch").status == 0
    assert command_line(*explain, "--time-limit", 20, "--json").json["regimes"]
