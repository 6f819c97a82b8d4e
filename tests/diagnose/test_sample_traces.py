"""Traces from real engines, with known answers."""

import json
from pathlib import Path

import pytest

from command_line import samebits
from diagnose_testing import write

SAMPLES = Path(__file__).parent / "samples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("a", "b", "firsts"),
    [
        ("medusa-tokens.txt", "base-tokens.txt", [9, 3]),
        ("bf16-decode.jsonl", "bf16-speculative.jsonl", [None, 31, 4, 10]),
    ],
)
def test_first_divergences(a, b, firsts):
    found = samebits("diagnose", SAMPLES / a, SAMPLES / b, "--json").json
    assert found["verdict"] == "inconclusive"
    assert [one["first_divergence"] for one in found["sequences"]] == firsts


def test_real_llamacpp_replies_read():
    assert "placeholder" in samebits("diagnose", SAMPLES / "llamacpp-bf16-speculative.jsonl").err
    found = samebits("diagnose", SAMPLES / "llamacpp-chat.json")
    assert "3 tokens, top-5 logprobs" in found.words and "--prompts" in found.words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "verdicts", "kind"),
    [
        ("bf16-decode", "bf16", {"rounding"}, ""),
        ("bf16-speculative", "bf16", {"rounding"}, ""),
        ("llamacpp-bf16-speculative", "bf16", {"rounding"}, ""),
        ("fp32-decode", "fp32", {"rounding"}, ""),
        ("bf16-rejected-token-kept", "bf16", {"fault"}, "rejected draft"),
        ("bf16-position-off-by-one", "bf16", {"fault", "inconclusive"}, ""),
        ("fp32-wrong-norm-eps", "fp32", {"fault"}, "eps"),
    ],
)
def test_known_answers(name, dtype, verdicts, kind):
    options = "--model", SMOLLM2, "--dtype", dtype, "--json"
    found = samebits("diagnose", SAMPLES / f"{name}.jsonl", *options).json
    assert found["verdict"] in verdicts, found["summary"]
    assert kind in (found["traces"][0]["kind"] or "")


@pytest.mark.slow
def test_a_wrong_model_or_wrong_prompts_are_not_taken_for_a_fault(tmp_path):
    trace = SAMPLES / "fp32-decode.jsonl"
    found = samebits("diagnose", trace, "--model", "distilbert/distilgpt2", "--dtype", "fp32")
    assert found.status == 2 and "another tokenizer" in found.err

    lines = [json.loads(line) for line in trace.read_text().splitlines()]
    prompts = [line.pop("prompt_token_ids") for line in lines]
    shuffled = write(tmp_path / "prompts.jsonl", prompts[1:] + prompts[:1])
    options = "--prompts", shuffled, "--model", SMOLLM2, "--dtype", "fp32"
    found = samebits("diagnose", write(tmp_path / "trace.jsonl", lines), *options)
    assert found.status == 2 and "do not match" in found.err
