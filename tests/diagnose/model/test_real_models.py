"""SmolLM2 and distilgpt2, downloaded from the hub: real tokenizers, shapes and weights."""

import pytest
import torch
import transformers
from model_commands import commands, diagnoses  # noqa: F401
from transformers.models.llama import modeling_llama

import samebits
from samebits._core.bits import same_bits
from samebits._hf.loading import load_model, open_model
from samebits._hf.paths import Text, no_cache
from samebits._hf.prompts import default_prompt_ids
from tiny_models import generated

# ruff: noqa: F811

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:samebits.invariant")]

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each model's first layers. The later ones would only run the same ops again."""
    saved = {}
    for name, layers in ((SMOLLM2, 12), (GPT2, 2)):
        saved[name] = tmp_path_factory.mktemp("model")
        config = transformers.AutoConfig.from_pretrained(name)
        config.num_hidden_layers = layers
        model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config)
        model.save_pretrained(saved[name])
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(saved[name])
    return saved


@pytest.mark.parametrize(("name", "dtype"), [(SMOLLM2, "bf16"), (SMOLLM2, "fp32"), (GPT2, "fp16")])
def test_generate_gives_the_same_bits_and_stays_accurate(folders, name, dtype):
    source = open_model(str(folders[name]))
    model, prompts = load_model(source, dtype, "cpu"), default_prompt_ids(source)
    prompt, beside = prompts[2], prompts[6]
    ways = [{"use_cache": False}, {"prompt_lookup_num_tokens": 4}, {"beside": beside}]
    ways += [{"assistant_model": model}]
    assert not same_bits(generated(model, prompt, 6), generated(model, prompt, 6, **ways[0]))

    text = Text(prompt[:1], [*prompt[1:], *beside])
    wide = load_model(source, torch.float64, "cpu")
    exact = torch.stack([row.logits for row in no_cache(wide, [text])])

    def error():
        gap = torch.stack([row.logits for row in no_cache(model, [text])]) - exact
        return gap.std(1).mean()

    stock_error = error()
    with samebits.invariant(model):
        plain = generated(model, prompt, 6)
        assert all(same_bits(generated(model, prompt, 6, **way), plain) for way in ways)
        assert error() < 1.5 * stock_error


def test_every_check_on_text_and_chat_prompts(commands, folders):
    commands.prompts.write_text(
        '{"prompt": "One fish, two fish, one fish,"}\n"Tides are caused by"'
    )
    status, _, record = commands.model(folders[GPT2])
    assert (status, set(diagnoses(record).values())) == (0, {"rounding"})

    commands.prompts.write_text('{"messages": [{"role": "user", "content": "Name a river."}]}')
    status, text = commands.run("model", GPT2, "--prompts", commands.prompts)
    assert (status, "chat template" in text) == (2, True)
    status, _, record = commands.model(
        folders[SMOLLM2], "--invariant", "--check", "cache", tokens=4
    )
    assert (status, diagnoses(record)) == (0, {"cache": "identical"})


def test_rotary_angles_in_bf16_are_a_fault(commands, folders, monkeypatch):
    def forward(self, x, position_ids):
        angles = position_ids[..., None].to(x.dtype) * self.inv_freq.to(x.dtype)
        return angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", forward)
    commands.prompts.write_text('"Tides are caused by"\n"To repot a fern, first"')
    status, _, record = commands.model(folders[SMOLLM2], "--check", "cache")
    assert (status, diagnoses(record)) == (1, {"cache": "fault"})


def test_models_that_are_not_causal_are_refused(commands):
    status, text = commands.run("model", "google-bert/bert-base-uncased")
    assert (status, "encoder-only" in text) == (2, True)
