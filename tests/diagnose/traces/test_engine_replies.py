"""Every engine's replies read as the same trace, and nothing in them is lost."""

import json
import math
from dataclasses import replace

import pytest

from diagnose_testing import write
from engine_replies import (
    ECHO,
    NATIVE,
    PROMPT,
    PROMPT_LOGPROB,
    TEXT,
    TOKENS,
    TOP,
    WITH_IDS,
    WITH_TEXT,
    asked,
    chunks,
    entries,
    offline,
    spelt_id,
    text_maps,
)
from samebits._core.errors import UsageError
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.pair_verdict import diagnose_without_model
from samebits._diagnose.judge.pairing import read_paired
from samebits._diagnose.traces.contrast import contrast
from samebits._diagnose.traces.read import read_trace
from samebits._diagnose.traces.trace import Generation, Sampling
from samebits._report.diagnose.diagnosis import summary

REPLIES = WITH_IDS | WITH_TEXT
LOGPROBS = [PROMPT_LOGPROB, *(value for top in TOP for value in top.values())]


@pytest.fixture
def read(tmp_path):
    return lambda lines: read_trace(write(tmp_path / "trace", lines))


@pytest.fixture
def compared(tmp_path):
    def compare(a, b):
        traces = read_paired([write(tmp_path / "a", a), write(tmp_path / "b", b)])
        return diagnose_without_model(traces, None, False)

    return compare


@pytest.mark.parametrize("name", WITH_IDS)
def test_every_engine_reads_as_the_same_trace(read, name):
    trace = read(WITH_IDS[name] * 2)
    assert len(trace.generations) == 2 and not trace.unread and not trace.warnings
    for generation in trace.generations:
        assert (generation.prompt, generation.tokens) == (PROMPT, TOKENS)
        assert generation.top == [pytest.approx(step) for step in TOP]
        if str(PROMPT_LOGPROB) in json.dumps(WITH_IDS[name]):
            assert (generation.scored_prompt.tokens, generation.scored_prompt.top) == (
                [2],
                [{2: PROMPT_LOGPROB}],
            )


@pytest.mark.parametrize("name", WITH_TEXT)
def test_replies_without_ids_read_as_text(read, name):
    trace = read(WITH_TEXT[name] * 2)
    top = [{TEXT[n].encode(): value for n, value in step.items()} for step in TOP]
    assert [(generation.tokens, generation.top) for generation in trace.generations] == [
        ([b" a", b"c"], top)
    ] * 2
    assert not trace.unread


@pytest.mark.parametrize("name", [name for name in REPLIES if "stream" in name])
def test_server_sent_events(tmp_path, read, name):
    events = "".join(f"event: x\r\ndata: {json.dumps(line)}\r\n\r\n" for line in REPLIES[name])
    (tmp_path / "events").write_text(f": ping\n\n{events}data: [DONE]\n\n" * 2)
    assert read_trace(tmp_path / "events").generations == read(REPLIES[name] * 2).generations


def test_concurrent_streams_are_told_apart_by_id(read):
    pieces = WITH_IDS["vllm completion stream"]
    trace = read([piece | {"id": name} for piece in pieces for name in "ab"])
    assert [generation.tokens for generation in trace.generations] == [TOKENS] * 2


def test_an_output_that_has_ended_is_not_doubled_by_later_pieces(read):
    trace = read([offline(0, 2) | {"finished": False}, offline(0, 2)])
    assert [generation.tokens for generation in trace.generations] == [TOKENS]


def test_a_stream_that_broke_off_is_pointed_out(read):
    whole = WITH_TEXT["ollama chat stream"]
    broken = [*whole[:2], *whole[:2], *whole]
    assert read(broken).unread == [Finding("uncounted")]


@pytest.mark.parametrize("name", [name for name in REPLIES if "after sampling" not in name])
def test_identical_covers_every_logprob_and_none_that_is_not_finite(compared, name):
    text = json.dumps(REPLIES[name])
    assert compared(REPLIES[name], REPLIES[name]).verdict == "identical"
    for value in (value for value in LOGPROBS if str(value) in text):
        result = compared(REPLIES[name], json.loads(text.replace(str(value), str(value - 2**-10))))
        assert (result.verdict, result.comparison.max_drift) == ("inconclusive", 2**-10)
        for word in ("NaN", "Infinity"):
            with pytest.raises(UsageError, match="NaN or overflowing"):
                compared(*[json.loads(text.replace(str(value), word))] * 2)
    for word in ("null", "-Infinity", "-9999.0"):
        broken = json.loads(text.replace(str(TOP[1][7]), word))
        assert compared(broken, broken).reason.includes("not_finite")


@pytest.mark.parametrize("key", ["logprobs", "prompt_logprobs"])
def test_logprobs_that_are_all_null_are_no_agreement(compared, key):
    lines = [{"prompt_token_ids": PROMPT, "token_ids": TOKENS, key: [None, None]}]
    assert compared(lines, lines).reason.includes("not_finite")


@pytest.mark.parametrize(
    ("more", "name"),
    [
        (lambda x: {"ref_log_probs": [x, x]}, "ref_log_probs"),
        (lambda x: {"extra": {"draft_logprobs": [[x]]}}, "extra.draft_logprobs"),
        (lambda x: {"scores": [x, x]}, "scores"),
        (lambda x: {"cumulative_logprob": x}, "cumulative_logprob"),
        (lambda x: {"prompt_logprobs": [x, -1.0]}, Finding("first_prompt_token")),
    ],
)
def test_what_is_not_judged_is_named_and_still_compared(read, compared, more, name):
    a, b, broken = ([NATIVE | more(x)] for x in (-4.0, -5.0, math.nan))
    assert read(a).unread == [name]
    assert compared(a, a).verdict == "identical"
    assert compared(a, b).comparison.unread_differences == [name]
    assert compared(broken, broken).verdict == "inconclusive"


def test_different_clamps_are_not_identical(compared):
    def clamped(floor):
        return [
            {"token_ids": [1] * 6, "top_logprobs": [{1: -n / 7, 2: floor} for n in range(1, 7)]}
        ]

    assert compared(clamped(-12.0), clamped(-12.0)).verdict == "identical"
    assert "clamped" in summary(compared(clamped(-12.0), clamped(-15.0)))


def test_openai_tokens_stay_text_and_partial_characters_stay_bytes(read):
    names = {5: " a", 6: "bytes:\\xe2\\x80", 7: "c"}
    reply = {"choices": [{"logprobs": text_maps(names.get)}], "usage": {"prompt_tokens": 9}}
    (generation,) = read([reply]).generations
    assert (generation.tokens, generation.prompt, generation.prompt_length) == (
        [b" a", b"c"],
        None,
        9,
    )
    assert generation.top[0] == {b" a": -0.25, b"\xe2\x80": -2.0}


def test_an_echoed_prompt_is_split_off(read):
    reply = {"choices": [{"logprobs": text_maps(TEXT.get, ECHO)}], "usage": {"prompt_tokens": 2}}
    (generation,) = read([reply]).generations
    assert (generation.prompt, generation.tokens) == ("x y", [b" a", b"c"])
    assert generation.scored_prompt.top == [{b" y": PROMPT_LOGPROB}]


def test_an_echo_with_no_new_tokens_is_a_forced_prompt(read):
    choice = {"logprobs": text_maps(spelt_id, ECHO), "prompt_token_ids": PROMPT + TOKENS}
    (generation,) = read([{"choices": [choice | {"token_ids": [30]}]}]).generations
    assert (generation.tokens, generation.scored_prompt.tokens, generation.unread) == (
        [],
        [2, *TOKENS],
        {"token_ids": [30]},
    )


def test_several_prompts_with_several_choices_each(read):
    choices = [{"index": n, "token_ids": [n]} for n in (3, 1, 0, 2)]
    trace = read(asked({"choices": choices}, prompt=["one", "two"], n=2))
    result = [(generation.prompt, *generation.tokens) for generation in trace.generations]
    assert result == [("one", 0), ("one", 1), ("two", 2), ("two", 3)]


def test_tokens_that_llamacpp_leaves_out_are_restored_or_end_the_sequence(read):
    first, second = entries()
    listed = [first, second | {"token": "é"}, first]
    reply = {"completion_probabilities": listed, "tokens_predicted": 4}
    (generation,) = read([reply | {"tokens": [5, 99, 7, 5]}]).generations
    assert (generation.tokens, generation.top) == ([5, 99, 7, 5], [TOP[0], {}, {}, TOP[0]])
    trace = read([reply])
    assert trace.generations[0].tokens == [5]
    assert trace.warnings[0].kind == "gaps"


@pytest.mark.parametrize("holder", ["sampling_params", "parameters", "options"])
def test_the_request_gives_the_sampling_and_the_system_message(read, holder):
    request = {"prompt": "Hi", "system": "Be brief", holder: {"temperature": 0.7, "top_p": 0.9}}
    (generation,) = read(asked(*chunks({"token_ids": TOKENS}), **request)).generations
    assert generation.sampling == Sampling(temperature=0.7, top_p=0.9)
    assert [message["content"] for message in generation.prompt] == ["Be brief", "Hi"]


@pytest.mark.parametrize(
    "option", [{"tools": [{"type": "function"}]}, {"add_generation_prompt": False}]
)
def test_options_of_the_chat_template_need_the_prompts_ids(read, option):
    request = {"messages": [{"role": "user", "content": "Hi"}]} | option
    without, with_ids = (
        read(asked(*replies, **request)).generations[0]
        for replies in (WITH_TEXT["openai completion"], WITH_IDS["vllm chat"])
    )
    assert (without.unused, with_ids.unused) == (tuple(option), ())


@pytest.mark.parametrize(("options", "penalty"), [({}, 1.1), ({"repeat_penalty": 1}, 1)])
def test_ollama_has_a_penalty_unless_the_request_says_otherwise(read, options, penalty):
    (reply,) = read(asked(*WITH_TEXT["ollama"], prompt="Hi", options=options)).generations
    assert reply.sampling == Sampling(repetition_penalty=penalty, repeat_last_n=64)


def test_the_requests_ids_are_kept_over_a_replys_text(read):
    (generation,) = read(asked(WITH_IDS["llama.cpp"][0] | {"prompt": "x y"})).generations
    assert generation.prompt == PROMPT


@pytest.mark.parametrize("name", ["vllm completion", "vllm chat", "sglang", "tgi", "llama.cpp"])
@pytest.mark.parametrize("copy", [0, 1])
def test_both_copies_of_the_chosen_tokens_logprob_count(compared, name, copy):
    parts = json.dumps(REPLIES[name]).split("-0.5")
    changed = "-0.5".join(parts[: copy + 1]) + "-7.0" + "-0.5".join(parts[copy + 1 :])
    result = compared(REPLIES[name], json.loads(changed))
    assert result.verdict == "inconclusive" and result.traces[1].unread == [Finding("second_copy")]


def test_text_that_no_listed_token_covers_is_compared(read, compared):
    def whole(thought):
        (reply,) = WITH_IDS["vllm chat"]
        return [reply | {"choices": [reply["choices"][0] | {"message": {"reasoning": thought}}]}]

    def streamed(text):
        listed = {"delta": {"content": " a"}, "logprobs": {"content": entries()[:1]}}
        return chunks(listed, {"delta": {"content": text}})

    def ollama(thought):
        return [WITH_TEXT["ollama"][0] | {"thinking": thought}]

    for lines in (whole, streamed, ollama):
        assert compared(lines("x"), lines("x")).verdict == "identical"
        assert "the generated text" in summary(compared(lines("x"), lines("y")))
    assert read(streamed("x")).unread == [Finding("unlisted")]


@pytest.mark.parametrize("name", [name for name in REPLIES if "stream" in name])
def test_a_stream_without_its_end_gets_a_warning(read, name):
    lines = REPLIES[name]
    start = lines[: 2 if name in ("vllm chat stream", "openai responses stream") else 1]
    assert read(start).warnings[-1].kind == "broken_off" and not read(lines).warnings


def test_sglang_tokens_past_the_last_logprob_still_count(compared):
    def reply(ids):
        return [
            {
                "output_ids": ids,
                "meta_info": {"completion_tokens": 3, "output_token_logprobs": [[-0.4, 5, None]]},
            }
        ]

    assert "first at step 1" in summary(compared(reply([5, 6, 7]), reply([5, 8, 7])))


@pytest.mark.parametrize(
    "reply",
    [
        lambda text: {"choices": [{"message": {"content": text}}]},
        lambda text: {"content": text, "tokens_predicted": 2},
        lambda text: {"response": text, "done": True},
        lambda text: {"text": text, "meta_info": {"finish_reason": "stop"}},
        lambda text: {"generated_text": text},
        lambda text: {"object": "response", "output": [{"content": [{"text": text}]}]},
        lambda text: {"text": text},
    ],
)
def test_replies_with_no_logprobs_are_compared_as_text(compared, reply):
    assert compared([reply("ab")], [reply("ab")]).verdict == "identical"
    assert compared([reply("ab")], [reply("ac")]).comparison.sequences[0].character == 1


def test_ids_against_texts_part_only_where_the_text_does():
    ids = Generation([5, 7], [{5: -0.5, 6: -2.0}, {7: -0.25, 1: -3.0}], text=(" ac",))
    spelt = Generation(
        [b" a", b"c"], [{b" a": -0.5, b"x": -2.5}, {b"c": -0.25, b"y": -3.0}], text=(" ac",)
    )
    result = contrast(ids, spelt)
    assert (result.parting, result.largest.values, result.logprobs) == (None, (-2.0, -2.5), 4)
    assert contrast(replace(ids, text=(" ad",)), spelt).parting.step == 1
