"""Each planted flaw is blamed on its own check, and a verdict says how far it reaches."""

import math

import pytest
from probing import WORK, probe

from command_line import samebits
from stand_in_server import by_batch, by_prefix, by_rerun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_short_prompts")]
SAME = ("same", "same", "same")


def test_a_sound_server_is_deterministic():
    result = probe("--require", "rerun,batch", "--require", "prefix", seconds=WORK, small=False)
    assert (result.ran.status, result.verdicts) == (0, SAME)
    assert result.ran.out.startswith("Deterministic") and result.record.max_logit_drift == 0
    assert [result.trials for result in result.record.checks.values()] == [17, 48, 8]
    assert result.record.checks["rerun"].compared == 17 * 4 * 3
    crowded = [call for call in result.server.calls if call.crowded]
    assert len({len(call.prompt) for call in crowded}) > 8
    assert len({call.body["max_tokens"] for call in crowded}) > 2


@pytest.mark.parametrize("owner", ["someone", "vllm", "llamacpp"])
def test_a_flaw_by_concurrency_is_blamed_on_batch_alone(owner):
    result = probe("--require", "batch", flaws=(by_batch,), owner=owner, seconds=WORK)
    assert (result.ran.status, result.verdicts) == (1, ("same", "differs", "same"))
    assert result.record.checks["batch"].max_abs == pytest.approx(1e-3)
    assert result.ran.out.startswith("Not deterministic: batch differs;")
    assert ("VLLM_BATCH_INVARIANT=1" in result.ran.words) == (owner == "vllm")
    assert ("-np 1" in result.ran.words) == (owner == "llamacpp")


@pytest.mark.parametrize(
    "manners",
    [
        {"reports_cache": False},
        {"owner": "llamacpp", "capacity": 1},
        {"owner": "vllm", "obeys_cache_switch": False, "reports_cache": False},
        {"capacity": 1},
        {"capacity": 3, "reports_cache": False},
    ],
    ids=str,
)
def test_a_flaw_by_prefix_cache_is_blamed_on_prefix_alone(manners):
    result = probe("--require", "rerun", flaws=(by_prefix,), **manners)
    assert (result.ran.status, result.verdicts) == (0, ("same", "same", "differs"))
    assert result.record.checks["prefix"].max_abs == pytest.approx(1e-2)


def test_both_flaws_are_told_apart():
    result = probe(flaws=(by_batch, by_prefix), reports_cache=False, seconds=WORK)
    assert (result.ran.status, result.verdicts) == (0, ("same", "differs", "differs"))
    assert [check.max_abs for check in result.record.checks.values()] == pytest.approx(
        [0, 1e-3, 1e-2]
    )


def test_a_flaw_by_rerun_leaves_the_others_without_a_verdict():
    result = probe("--require", "batch", flaws=(by_rerun,))
    assert (result.ran.status, result.verdicts) == (3, ("differs", "skipped", "skipped"))
    assert "so do plain reruns" in result.record.checks["batch"].reason
    assert result.record.output_digest is None


def test_an_effect_far_above_the_noise_of_reruns_is_still_found():
    assert probe(flaws=(by_rerun, by_prefix)).verdicts == ("differs", "skipped", "differs")


def test_a_rare_flaw_that_the_first_reruns_miss_is_not_blamed_on_batch():
    def every_fourth(call):
        return 1e-3 * (call.number % 4 == 0)  # which falls on each prompt's warm-up

    result = probe(flaws=(every_fourth,), small=False)
    assert result.record.checks["rerun"].trials > 17
    assert result.verdicts == ("differs", "skipped", "skipped")


def test_a_server_that_changes_during_the_probe_is_not_blamed_on_batch():
    changed = []

    def from_the_first_batch_on(call):
        changed.append(call.crowded)
        return 1e-3 * any(changed)

    result = probe(flaws=(from_the_first_batch_on,), seconds=WORK)
    assert result.verdicts == ("differs", "skipped", "same")
    assert "the server changed" in result.record.checks["rerun"].reason
    traces = result.trace("first"), result.trace("again")
    assert samebits("diagnose", *traces, "--json").json["verdict"] != "identical"


def test_a_flaw_in_a_request_that_others_join_is_seen():
    def joined_by_others(call):
        return 1e-3 * (call.crowded and not call.joined)

    result = probe("--concurrency", 2, flaws=(joined_by_others,), seconds=2 * WORK)
    assert result.verdicts == ("same", "differs", "same")


@pytest.mark.parametrize("endpoint", ["/completions", "/chat/completions"])
def test_a_flaw_in_a_partly_cached_prompt_is_seen(endpoint):
    def partly(call):
        return 1e-2 * (0 < call.cached < len(call.tokens) - 2)

    result = probe(flaws=(partly,), owner="vllm", endpoints=(endpoint,))
    assert result.verdicts == ("same", "same", "differs")
    assert result.record.server.differing["prefix"] == 4


@pytest.mark.parametrize(
    ("reply_id", "verdict"), [(lambda call: call.prompt, "skipped"), (lambda call: "1", "same")]
)
def test_replies_from_a_gateways_cache_are_no_agreement(reply_id, verdict):
    result = probe(reply_id=reply_id, seconds=WORK)
    assert result.verdicts == (verdict,) * 3
    assert ("a cache of whole replies" in result.ran.words) == (verdict == "skipped")


def test_other_alternatives_with_the_same_logprobs_differ():
    def edit(call, choice):
        step = choice["logprobs"]["top_logprobs"][0]
        step[" other" if call.cached else " one"] = step.pop(list(step)[1])

    result = probe(edit=edit)
    assert result.verdicts == ("same", "same", "differs")
    assert "the list of alternatives" in result.record.checks["prefix"].witness.text


def test_a_change_in_the_last_bit_of_one_alternative_is_seen():
    def edit(call, choice):
        step = choice["logprobs"]["top_logprobs"][-1]
        last = list(step)[-1]
        step[last] = math.nextafter(step[last], 0) if call.cached else step[last]

    result = probe(edit=edit)
    assert result.verdicts == ("same", "same", "differs")
    assert result.record.checks["prefix"].differing == 8


def test_a_tie_for_the_last_alternative_is_no_difference():
    def edit(call, choice):
        for step in choice["logprobs"]["top_logprobs"]:
            step[f"tied {call.number}"] = -9.5

    assert probe(edit=edit).verdicts == SAME


@pytest.mark.parametrize(
    ("manners", "limit"),
    [({"capacity": 0}, "was never hit"), ({"reports_cache": False}, "may be untested")],
)
def test_a_cache_that_was_not_seen_to_be_hit_narrows_the_verdict(manners, limit):
    result = probe(**manners)
    assert result.verdicts == SAME
    assert limit in result.record.checks["prefix"].reason
    assert result.ran.out.startswith("No difference found")


def test_without_logprobs_the_verdict_is_said_to_be_weaker():
    result = probe("--tokens", 15, logprobs=False, flaws=(by_prefix,))
    assert (result.ran.status, result.verdicts, result.record.server.evidence) == (0, SAME, "text")
    assert "far weaker" in result.ran.words
    assert "1 token of 10" in result.ran.words  # 2 prompts of 15 tokens, by the rule of three
    assert result.record.max_logit_drift is None


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_reply_that_stops_sooner_differs(logprobs):
    def edit(call, choice):
        if call.cached:
            choice["text"] = choice["text"].rpartition(" ")[0]
            choice["logprobs"] = {k: v[:3] for k, v in (choice["logprobs"] or {}).items()}

    result = probe(edit=edit, logprobs=logprobs)
    assert result.verdicts == ("same", "same", "differs")
    assert result.record.server.outputs == {"rerun": 1, "batch": 1, "prefix": 2}
    assert "2 of 2 replies stopped early" in result.ran.words


def test_empty_replies_are_no_agreement():
    result = probe(edit=lambda call, choice: choice.update(text="", logprobs=None))
    assert (result.ran.status, result.verdicts) == (3, ("skipped",) * 3)
    assert result.ran.out.startswith("Inconclusive")


def _setting(value, when=lambda call: True, steps=slice(1, 2)):
    def edit(call, choice):
        for entry in choice["logprobs"]["content"][steps] if when(call) else ():
            entry.update(logprob=value(entry["logprob"]), top_logprobs=[])

    return {"edit": edit, "url": "{}/v1/chat/completions"}


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_on_both_sides_is_no_agreement(value):
    result = probe(**_setting(lambda _: value))
    assert (result.ran.status, result.verdicts) == (3, ("skipped",) * 3)
    assert result.record.checks["rerun"].nonfinite == 17


@pytest.mark.parametrize("value", [math.nan, None])
def test_nan_or_null_on_one_side_differs(value):
    result = probe(**_setting(lambda _: value, when=lambda call: not call.cached))
    assert result.verdicts == ("same", "same", "differs")
    assert result.record.checks["prefix"].nonfinite == 8


@pytest.mark.parametrize("value", [None, -9999.0, 0.0])
def test_nulls_and_placeholders_are_counted_as_missing(value):
    result = probe(**_setting(lambda _: value))
    assert result.verdicts == SAME
    assert "missing for 17 of 68 tokens" in result.record.checks["rerun"].reason


@pytest.mark.parametrize(("llama_cpp", "verdict"), [(False, "differs"), (True, "same")])
def test_a_zero_on_one_side_differs_unless_it_is_a_placeholder(llama_cpp, verdict):
    def edit(call, choice):
        entries = choice["logprobs"]["content"]
        entries[1].update(logprob=0.0 if call.cached else -1e-7, top_logprobs=[])
        for number, entry in enumerate(entries if llama_cpp else ()):
            entry["id"] = number

    assert probe(edit=edit, url="{}/v1/chat/completions").verdicts == ("same", "same", verdict)


def test_logprobs_after_a_character_that_llama_cpp_leaves_unlisted_are_compared():
    def edit(call, choice):
        entries = choice["logprobs"]["content"]
        entries[:] = [{"id": n, "token": "é", "logprob": -1.0} for n in range(3)]  # of 4
        entries[-1]["logprob"] -= 0.5 * bool(call.cached)

    result = probe(edit=edit, url="{}/v1/chat/completions")
    assert result.verdicts == ("same", "same", "differs")
    assert result.record.checks["prefix"].max_abs == 0.5


def test_logprobs_that_go_missing_on_one_side_weaken_that_check():
    result = probe(edit=lambda call, choice: call.cached or choice.update(logprobs=None))
    assert result.record.checks["rerun"].reason is None
    assert "logprobs were missing" in result.record.checks["prefix"].reason


def test_rounded_logprobs_are_said_to_hide_small_changes():
    result = probe(**_setting(lambda value: round(value, 2), steps=slice(None)))
    assert "only 2 decimals" in result.ran.words
