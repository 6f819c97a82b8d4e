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
    result = samebits("diagnose", SAMPLES / a, SAMPLES / b, "--json").json
    assert result["verdict"] == "inconclusive"
    assert [sequence["first_divergence"] for sequence in result["sequences"]] == firsts


def test_real_llamacpp_replies_read():
    assert "placeholder" in samebits("diagnose", SAMPLES / "llamacpp-bf16-speculative.jsonl").err
    result = samebits("diagnose", SAMPLES / "llamacpp-chat.json")
    assert "3 tokens, top-5 logprobs" in result.words and "--prompts" in result.words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "verdicts", "kind"),
    [
        (["bf16-decode", "bf16-speculative"], [{"rounding"}] * 3, ""),
        (["llamacpp-bf16-speculative"], [{"rounding"}] * 2, ""),
        (["bf16-rejected-token-kept"], [{"fault"}] * 2, "rejected draft"),
        (["bf16-position-off-by-one"], [{"fault", "inconclusive"}] * 2, ""),
        (["fp32-decode", "fp32-wrong-norm-eps"], [{"fault"}, {"rounding"}, {"fault"}], "eps"),
    ],
)
def test_known_answers(names, verdicts, kind):
    """`verdicts` are those allowed for the whole diagnosis, and then for each trace."""
    options = "--model", SMOLLM2, "--dtype", "fp32" if "fp32" in names[0] else "bf16", "--json"
    answer = samebits("diagnose", *(SAMPLES / f"{name}.jsonl" for name in names), *options).json
    for part, allowed in zip([answer, *answer["traces"]], verdicts, strict=True):
        assert part["verdict"] in allowed, answer["summary"]
    assert kind in (answer["traces"][-1]["kind"] or "")


@pytest.mark.slow
def test_a_wrong_model_or_wrong_prompts_are_not_taken_for_a_fault(tmp_path):
    lines = [json.loads(line) for line in (SAMPLES / "fp32-decode.jsonl").read_text().splitlines()]
    # With no logprobs there is the least to go by, and no fault is planted, which saves time.
    lines = [{key: line[key] for key in ("prompt_token_ids", "token_ids")} for line in lines]
    trace = write(tmp_path / "ids.jsonl", lines)
    result = samebits("diagnose", trace, "--model", "distilbert/distilgpt2", "--dtype", "bf16")
    assert result.status == 2 and "another tokenizer" in result.err

    prompts = [line.pop("prompt_token_ids") for line in lines]
    shuffled = write(tmp_path / "prompts.jsonl", prompts[1:] + prompts[:1])
    options = "--prompts", shuffled, "--model", SMOLLM2, "--dtype", "bf16"
    result = samebits("diagnose", write(tmp_path / "trace.jsonl", lines), *options)
    assert result.status == 2 and "do not match" in result.err
