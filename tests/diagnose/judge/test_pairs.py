"""A pair is rounding only if rounding explains every place where the two part."""

import shutil

import pytest
import torch
from test_sampling import decoded, processed
from transformers import GenerationConfig

from command_line import samebits
from diagnose_testing import PROMPTS, STEPS, generated, write


def diagnosed(engine, folder, a, b, *options):
    paths = write(folder / "a", a), write(folder / "b", b)
    result = engine.diagnose(*paths, "--json", *options)
    return result.status, result.json["summary"]


def scores(engine, settings):
    """Lines whose logprobs come after the sampler's steps, as generate's `scores` do."""
    logits, texts = decoded(engine, settings)
    rows = [
        torch.stack(
            [processed(row, [*t.prompt, *t.tokens[:n]], settings) for n, row in enumerate(x)]
        )
        for x, t in zip(logits, texts, strict=True)
    ]
    return engine.lines(rows, texts)


def nudged(lines):
    """The same run from an engine that rounds its logprobs a little differently."""
    return [
        line | {"top_logprobs": [{t: v - 1e-7 for t, v in s.items()} for s in line["top_logprobs"]]}
        for line in lines
    ]


def shortened(line, steps):
    return line | {key: line[key][:steps] for key in ("token_ids", "top_logprobs")}


@pytest.mark.parametrize("how", ["shown", "stated", "hidden"])
def test_a_penalty_on_one_side_is_the_headline(fp32, tmp_path, how):
    settings = {"temperature": 0, "repetition_penalty": 1.2}
    lines = scores(fp32, settings) if how == "shown" else fp32.lines(*decoded(fp32, settings))
    lines = [line | (settings if how == "stated" else {}) for line in lines]
    status, summary = diagnosed(fp32, tmp_path, fp32.lines(), lines)
    assert status == 3 and "only B has a repetition penalty of 1." in summary
    if how != "hidden":
        assert diagnosed(fp32, tmp_path, nudged(lines), lines)[0] == 0


def test_a_stated_penalty_that_the_server_ignored_parts_nothing(fp32, tmp_path):
    claimed = [line | {"repetition_penalty": 1.3} for line in nudged(fp32.lines())]
    assert diagnosed(fp32, tmp_path, fp32.lines(), claimed)[0] == 0


def test_one_penalty_over_the_prompt_too_or_over_the_output_alone(fp32, tmp_path):
    settings = {"temperature": 0, "repetition_penalty": 1.3}

    def output_only(step, row, ids):
        return (processed(row, ids[-step:], settings) if step else row).argmax()

    runs = decoded(fp32, settings), generated(fp32, output_only)
    a, b = ([line | settings for line in fp32.lines(*run)] for run in runs)
    result = fp32.diagnose(write(tmp_path / "a", a), write(tmp_path / "b", b), "--json")
    assert [trace["verdict"] for trace in result.json["traces"]] == ["rounding", "rounding"]
    assert result.status == 3 and "penalty of 1.3 differently" in result.json["summary"]


def test_a_top_k_of_1_is_greedy_at_any_temperature(fp32, tmp_path):
    stated = {"temperature": 1.0, "top_k": 1}
    good, bad = (
        [line | stated for line in lines]
        for lines in (fp32.lines(), fp32.lines(*runner_up_at(fp32, closest=False)[1]))
    )
    assert fp32.judged(tmp_path, good)["verdict"] == "rounding"
    assert diagnosed(fp32, tmp_path, good, bad)[0] == 1


def test_an_end_of_text_that_one_side_must_pass_over(fp32, tmp_path):
    text = fp32.texts[0]
    at = next(n for n in range(8, STEPS) if text.tokens[n] not in text.tokens[:n])
    end, folder = text.tokens[at], shutil.copytree(fp32.folder, tmp_path / "model")
    GenerationConfig(eos_token_id=end).save_pretrained(folder)  # config.json does not name it
    run = generated(fp32, lambda _, row, ids: row.index_fill(0, torch.tensor(end), -99).argmax())
    endless = fp32.lines(*run)
    ending = [shortened(fp32.lines()[0], at + 1), *endless[1:]]
    paths = write(tmp_path / "a", ending), write(tmp_path / "b", endless)
    result = samebits("diagnose", *paths, "--model", folder, "--dtype", "fp32", "--greedy")
    assert result.status == 3 and "the other is not allowed to" in result.words


def test_texts_that_both_leave_the_oracle_put_the_prompt_in_doubt(fp32, tmp_path):
    """The engines applied the chat template, and the user gives the bare prompt."""
    asked = [{"role": "user", "content": PROMPTS[0]}]
    prompt = fp32.tokenizer.apply_chat_template(asked)["input_ids"]
    (text,), _ = fp32.decode([prompt])
    tokens = [fp32.texts[0].tokens[0], *text.tokens]
    paths = write(tmp_path / "a", [tokens]), write(tmp_path / "b", [[*tokens[:-1], 5]])
    for given, status in ((PROMPTS[0], 3), (fp32.texts[0].prompt, 1)):
        prompts = write(tmp_path / "prompts.jsonl", [given])
        result = fp32.diagnose(*paths, "--prompts", prompts, "--greedy")
        assert (result.status, "another prompt" in result.words) == (status, status == 3)


@pytest.mark.parametrize("stated", [{}, {"temperature": 1.0}])
def test_sampling_is_not_rounding(fp32, tmp_path, stated):
    sampled = [line | stated for line in fp32.lines(*decoded(fp32, {"temperature": 1.0}))]
    status, summary = diagnosed(fp32, tmp_path, sampled, fp32.lines())
    assert status == 3 and "the tokens of A were sampled" in summary


def test_logprobs_from_after_a_temperature_on_one_side(fp32, tmp_path):
    tempered = fp32.lines(values=lambda x: (x / 0.7).log_softmax(-1))
    status, summary = diagnosed(fp32, tmp_path, fp32.lines(), tempered)
    assert status == 3 and "only B has logprobs from after a temperature of 0.7" in summary


def test_stopping_early_is_not_rounding(fp32, tmp_path):
    lines = fp32.lines()
    status, summary = diagnosed(fp32, tmp_path, lines, [*lines[:-1], shortened(lines[-1], 9)])
    assert status == 3 and "B stops at step 9 of sequence 5" in summary


def test_an_added_bos_is_the_headline(fp32, tmp_path):
    texts, logits = fp32.decode([[1, *text.prompt] for text in fp32.texts])
    status, summary = diagnosed(fp32, tmp_path, fp32.lines(), fp32.lines(logits, texts))
    assert status == 3 and "the prompts of sequence 0 differ, from token 0 on" in summary


def test_a_stated_temperature_of_0_is_only_a_claim(fp32, tmp_path):
    lines = [line | {"temperature": 0} for line in fp32.lines(*decoded(fp32, {"temperature": 1.0}))]
    assert fp32.judged(tmp_path, lines)["verdict"] == "inconclusive"
    assert fp32.judged(tmp_path, lines, "--greedy")["verdict"] == "fault"


def runner_up_at(engine, closest):
    """A run that takes the runner-up once, at the nearest or the farthest call of sequence 0."""
    margins = -engine.logits[0].float().topk(2).values.diff()[:-1, 0]
    at, prompt = int(margins.argmin() if closest else margins.argmax()), engine.texts[0].prompt

    def choose(step, row, ids):
        other = step == at and ids[: len(prompt)] == prompt
        return row.index_fill(0, row.argmax(), -99).argmax() if other else row.argmax()

    return at, generated(engine, choose)


@pytest.mark.parametrize("near", [True, False])
def test_two_texts_lead_with_whether_rounding_explains_the_flip(bf16, tmp_path, near):
    at, (_, texts) = runner_up_at(bf16, near)
    for name, text in (("a", bf16.texts[0]), ("b", texts[0])):
        (tmp_path / name).write_text(bf16.tokenizer.decode(text.tokens[: at + 2]) + "\n")
    (tmp_path / "prompts").write_text(PROMPTS[0])
    files = tmp_path / "a", tmp_path / "b", "--prompts", tmp_path / "prompts"
    result = bf16.diagnose(*files, "--greedy", "--json")
    opening = "Inconclusive: rounding explains" if near else "Fault: rounding does not explain"
    assert result.json["summary"].startswith(opening)
    assert result.json["sequences"][0]["first_divergence"] == at


def test_a_text_that_the_tokenizer_would_split_otherwise_is_no_fault(fp32, tmp_path):
    texts = [fp32.tokenizer.decode(text.tokens) for text in fp32.texts]
    assert any(fp32.tokenizer.encode(x) != t.tokens for x, t in zip(texts, fp32.texts, strict=True))
    replies = [
        {"request": {"prompt": prompt}, "response": {"choices": [{"text": text, "logprobs": None}]}}
        for prompt, text in zip(PROMPTS, texts, strict=True)
    ]
    judged = fp32.judged(tmp_path, replies, "--greedy")
    assert (judged["verdict"], judged["worst_logit_gap"]) == ("inconclusive", 0)


def test_a_side_that_passes_over_its_own_best_token_is_not_rounding(bf16, tmp_path):
    _, run = runner_up_at(bf16, closest=True)
    lines = bf16.lines(*run)
    for step, token in zip(lines[0]["top_logprobs"], lines[0]["token_ids"], strict=True):
        step[token] -= 0.01 * (token != next(iter(step)))
    assert diagnosed(bf16, tmp_path, bf16.lines(), lines, "--greedy")[0] == 3
    for step, token in zip(lines[0]["top_logprobs"], lines[0]["token_ids"], strict=True):
        step[token] = max(step.values())
    assert diagnosed(bf16, tmp_path, bf16.lines(), lines, "--greedy")[0] == 0
