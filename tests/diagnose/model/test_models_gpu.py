"""The route that a GPU takes. Without one, `test_invariant_emulated.py` runs a part of it."""

import pytest
import torch
from model_commands import commands, diagnoses  # noqa: F401

import samebits
from samebits._core.bits import same_bits
from samebits._core.suites.model_checks import MODEL_CHECKS as CHECKS
from samebits._hf.paths import no_cache
from samebits_kernels._dispatch import triton_kernels
from tiny_models import TEXTS, differing_checks, generated, random_ids, tiny_model

# ruff: noqa: F811

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:samebits.invariant")]

# Wide enough for cuBLAS to change kernels with the number of rows.
WIDE = {"hidden_size": 512, "head_dim": 64, "intermediate_size": 2048, "initializer_range": 0.05}


def logits_of(model):
    return torch.stack([row.logits for row in no_cache(model, TEXTS)]).double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2", "bloom"])
def test_every_schedule_gives_the_same_bits(kind, dtype):
    model = tiny_model(kind, dtype, "cuda")
    exact = tiny_model(kind, torch.float64, "cuda", "eager")
    exact.load_state_dict(model.state_dict())
    stock_error = (logits_of(model) - logits_of(exact)).norm()
    with samebits.invariant(model):
        # transformers 5.17 cannot run an assistant past a sliding window, with any kernels.
        assert differing_checks(model, [name for name in CHECKS if name != "draft"]) == []
        assert (logits_of(model) - logits_of(exact)).norm() < 3 * stock_error


def test_experts():
    model = tiny_model("mixtral", torch.bfloat16, "cuda")
    with samebits.invariant(model):
        assert differing_checks(model) == []


def test_generate_across_attention_splits():
    model = tiny_model("llama", torch.float32, "cuda", max_position_embeddings=2048, **WIDE)
    prompt = random_ids(102) * 5
    assert not same_bits(generated(model, prompt), generated(model, prompt, use_cache=False))
    with samebits.invariant(model):
        plain = generated(model, prompt)
        for way in (
            {"use_cache": False},
            {"prompt_lookup_num_tokens": 4},
            {"beside": random_ids(700, 1)},
            {"cache_implementation": "static"},
        ):
            assert same_bits(generated(model, prompt, **way), plain), way


def test_the_triton_kernels_are_chosen():
    supported = not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)
    assert (triton_kernels(torch.ones(1, device="cuda")) is not None) == supported


@pytest.mark.parametrize(
    ("sizes", "checks", "tokens"),
    [({}, ["--check", "cache,batch,tree"], 4), (WIDE, [], 8)],
    ids=["narrow", "wide"],
)
def test_the_commands(commands, sizes, checks, tokens):
    path, options = commands.save("llama", **sizes), ["--dtype", "bf16", *checks]
    status, _, record = commands.model(path, *options, tokens=tokens)
    assert (status, record.env.device_type) == (0, "cuda")
    assert set(diagnoses(record).values()) <= {"rounding", "identical"}
    status, _, record = commands.model(path, *options, "--invariant", tokens=tokens)
    assert (status, set(diagnoses(record).values())) == (0, {"identical"})
    status, text = commands.run("locate", path, "--check", "backend", "--tokens", 3)
    assert status == 0
    assert "With all ops on invariant kernels the bits are the same" in text
