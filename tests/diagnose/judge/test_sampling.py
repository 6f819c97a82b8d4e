"""Traces from a sampler with penalties, a temperature and top-p, as transformers applies them."""

import math

import pytest
import torch
import transformers

from command_line import samebits
from diagnose_testing import generated, write
from samebits._diagnose.judge import faults

PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def processed(row, ids, settings):
    for key in (key for key in PROCESSORS if settings.get(key)):
        row = PROCESSORS[key](settings[key])(torch.tensor([list(ids)]), row[None].float())[0]
    return row


def decoded(engine, settings):
    draw = torch.Generator().manual_seed(0)

    def choose(_, row, ids):
        row = processed(row, ids, settings)
        sampled = settings["temperature"]
        return row.softmax(0).multinomial(1, generator=draw) if sampled else row.argmax()

    return generated(engine, choose)


def rollouts(logits, texts, applied, stated):
    """Only the sampled token's logprob, after the `applied` steps of the sampler."""
    return [
        {
            "prompt_token_ids": text.prompt,
            "token_ids": text.tokens,
            "logprobs": [
                processed(row, [*text.prompt, *text.tokens[:step]], applied)
                .float()
                .log_softmax(0)[token]
                .clamp(min=-20)
                .item()
                for step, (row, token) in enumerate(zip(rows, text.tokens, strict=True))
            ],
        }
        | stated
        for rows, text in zip(logits, texts, strict=True)
    ]


NUCLEUS = {"temperature": 0.7, "top_p": 0.9}
EVERYTHING = {"temperature": 1.2, "top_k": 10, "min_p": 0.02, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("dtype", "settings", "after"),
    [
        ("bf16", {"temperature": 1.0}, False),
        ("bf16", NUCLEUS, True),
        ("fp32", NUCLEUS, False),
        ("fp32", {"temperature": 0.6}, True),
        ("fp32", EVERYTHING, True),
    ],
)
def test_rollouts_get_a_verdict_under_their_stated_sampling(
    request, tmp_path, dtype, settings, after
):
    engine, applied = request.getfixturevalue(dtype), settings if after else {}
    logits, texts = decoded(engine, settings)
    result = engine.judged(tmp_path, rollouts(logits, texts, applied, settings))
    assert result["verdict"] == "rounding", result["reason"]
    assert bool(result["renormalised_after"]) == (after and len(settings) > 1)
    if not result["renormalised_after"]:
        assert result["importance_ratio"]["mean"] == pytest.approx(1, abs=0.03)
    wrong = [faults.rejected_token_kept(engine.model, text) for text in texts]
    assert engine.judged(tmp_path, rollouts(wrong, texts, applied, settings))["verdict"] == "fault"


@pytest.mark.parametrize("stated", [{"temperature": 1, "top_p": 0.8}, {"temperature": 1}])
def test_renormalising_after_top_p_is_named(bf16, tmp_path, stated):
    settings = {"temperature": 1.0, "top_p": 0.8}
    run = decoded(bf16, settings)
    sampler, trainer = (rollouts(*run, applied, stated) for applied in (settings, {}))
    ratios = [
        math.exp(y - x)
        for a, b in zip(sampler, trainer, strict=True)
        for x, y in zip(a["logprobs"], b["logprobs"], strict=True)
    ]
    paths = write(tmp_path / "sampler", sampler), write(tmp_path / "trainer", trainer)
    answers = [bf16.diagnose(*paths, "--json").json]
    if "top_p" in stated:
        answers.append(samebits("diagnose", *paths, "--json", "--dtype", "fp32").json)
    for result in answers:
        assert result["renormalised"] and "sampler has logprobs that were" in result["summary"]
        mean = result["comparison"]["importance_ratio"]["mean"]
        assert mean == pytest.approx(sum(ratios) / len(ratios)) and mean < 0.95
    alone = bf16.diagnose(paths[0], "--json").json
    assert "renormalised after top-p 0.8" in alone["summary"]


def test_a_fault_is_not_put_down_to_top_p(fp32, tmp_path):
    settings = {"temperature": 1.0, "top_p": 0.9}
    logits, texts = decoded(fp32, settings)
    wrong = [faults.position_off_by_one(fp32.model, text) for text in texts]
    a = write(tmp_path / "a", rollouts(wrong, texts, settings, settings))
    b = write(tmp_path / "b", rollouts(logits, texts, {}, settings))
    for result in (
        fp32.diagnose(a, b, "--json"),
        samebits("diagnose", a, b, "--dtype", "fp32", "--json"),
    ):
        assert (result.json["verdict"], result.json["renormalised"]) == ("fault", False)


@pytest.mark.parametrize("penalty", [1.05, 1.3])
def test_a_default_penalty_is_no_fault_even_if_the_request_turned_it_off(fp32, tmp_path, penalty):
    lines = fp32.lines(*decoded(fp32, {"temperature": 0, "repetition_penalty": penalty}))

    def judged(**stated):
        return fp32.judged(tmp_path, [line | stated for line in lines], "--greedy")

    result = judged()
    assert result["verdict"] == "inconclusive" and "repetition penalty of 1." in result["reason"]
    assert judged(repetition_penalty=penalty)["verdict"] == "rounding"
    off = judged(repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
    assert off["verdict"] == "inconclusive" and "ignored the request" in off["reason"]


def test_a_default_penalty_that_shows_in_the_logprobs(fp32, tmp_path):
    settings = {"temperature": 0, "repetition_penalty": 1.1}
    result = fp32.judged(tmp_path, rollouts(*decoded(fp32, settings), settings, {"temperature": 0}))
    assert result["verdict"] == "rounding"
    assert any("repetition penalty of 1.1;" in note for note in result["notes"])
