"""Bad models and options: one message, exit 2, and nothing written."""

import json
import re
import sys
from pathlib import Path

import pytest
import transformers
from model_commands import commands, diagnoses  # noqa: F401

from samebits import invariant
from tiny_models import tiny_model, tiny_vision_model

# ruff: noqa: F811


def refused(commands, *words):
    status, text = commands.run(*words)
    assert status == 2
    assert not (commands.folder / "samebits-results").exists()
    return text


@pytest.mark.parametrize("command", ["model", "locate"])
def test_bad_models_and_options(commands, command):
    assert "no such folder" in refused(commands, command, "./absent")
    assert "has no config.json" in refused(commands, command, commands.folder)
    assert "is a file" in refused(commands, command, commands.prompts)
    transformers.BertConfig().save_pretrained("bert")
    assert "encoder-only" in refused(commands, command, "bert")
    transformers.T5Config().save_pretrained("t5")
    assert "encoder-decoder" in refused(commands, command, "t5")
    transformers.PaliGemmaConfig().save_pretrained("prefix")
    assert "both directions" in refused(commands, command, "prefix")
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained("bare")
    assert "cannot load the weights" in refused(commands, command, "bare")

    path = commands.save("llama")
    assert "Did you mean 'chain'" in refused(commands, command, path, "--check", "chian")
    assert "cannot run in fp8" in refused(commands, command, path, "--dtype", "fp8")
    assert "--tokens" in refused(commands, command, path, "--tokens", 0)
    for content, message in [("[5, 211]", "token id 211"), ('"text"', "has no tokenizer")]:
        commands.prompts.write_text(content)
        assert message in refused(commands, command, path, "--prompts", commands.prompts)


def test_a_vision_language_model_is_measured_on_text(commands):
    tiny_vision_model().save_pretrained("vision")
    options = "--quick", "--check", "cache,batch"
    status, _, record = commands.model("vision", *options, tokens=24)
    assert status == 0 and diagnoses(record)["cache"] == "rounding"
    status, _, record = commands.model("vision", *options, "--invariant")
    assert (status, diagnoses(record)) == (0, {"cache": "identical", "batch": "identical"})


def test_a_checkpoint_without_a_head_is_refused(commands):
    transformers.AutoModel.from_pretrained(commands.save("llama")).save_pretrained("trunk")
    assert "lacks lm_head.weight" in refused(commands, "model", "trunk")


def test_a_missing_extra_is_named(commands, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[models]"' in refused(commands, "model", "anything")


@pytest.mark.parametrize("version", ["4.57.6", "5.2.0", "5.12.1"])
def test_an_old_transformers_is_refused(commands, monkeypatch, version):
    model = tiny_model("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ValueError, match=f"{version} is installed"), invariant(model):
        pass
    bound = re.search(
        r'"transformers>=.*?"', (Path(__file__).parents[3] / "pyproject.toml").read_text()
    )
    assert f"{version} is installed. Run pip install --upgrade {bound[0]}" in refused(
        commands, "model", "anything"
    )


def test_remote_code_runs_only_when_asked(commands, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", "modules")
    monkeypatch.syspath_prepend(commands.folder / "modules")
    path, marker = commands.save("llama"), commands.folder / "ran"
    (path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    assert "--trust-remote-code" in refused(commands, "model", path)
    assert not marker.exists()
    assert commands.model(path, "--trust-remote-code", "--check", "cache")[0] == 0
    assert marker.exists()
