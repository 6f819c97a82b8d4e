"""Comparing a server with another, or with an earlier probe."""

import pytest
from probing import probe

from command_line import samebits
from stand_in_server import StandIn, by_rerun

pytestmark = pytest.mark.usefixtures("_short_prompts")


def shifted(call):
    return 2.0**-6


def against(*options, ours=None, **theirs):
    with StandIn(**theirs) as other:
        return probe("--against", other.url, *options, owner="llamacpp", **ours or {}), other


@pytest.mark.parametrize(
    ("flaws", "status", "headline"),
    [
        ((), 0, "The same logprobs as"),
        ((shifted,), 1, "Differs from"),
        ((by_rerun,), 3, "No verdict"),
    ],
)
def test_two_servers_are_compared(flaws, status, headline):
    result, other = against("--require", "against", flaws=flaws, models=("renamed",))
    assert (result.ran.status, result.verdicts) == (status, ("same",) * 3)
    assert result.ran.out.startswith(headline) and other.url in result.ran.out
    assert "the other side's model is named renamed" in result.ran.words
    judged = samebits("diagnose", result.trace("ours"), result.trace("theirs"), "--json")
    assert (judged.json["verdict"] == "identical") == (not flaws)


def test_an_earlier_probe_gives_the_prompts_and_the_other_side():
    earlier = probe(owner="llamacpp", endpoints=("/chat/completions",))
    assert "add --against URL" in earlier.ran.words
    options = "--against", earlier.record.server.traces, "--require", "against"
    by_record = probe("--against", "results.jsonl", owner="llamacpp")
    assert by_record.record.checks["against"].verdict == "same"
    moved = probe(*options, owner="llamacpp", flaws=(shifted,), small=False)
    assert (moved.ran.status, moved.record.checks["against"].max_abs) == (1, pytest.approx(2**-6))
    assert earlier.record.output_digest not in (None, moved.record.output_digest)
    assert moved.record.shape["prompts"] == 2 and "add --against" not in moved.ran.words
    assert "Leave them out" in probe(*options, "--tokens", 5).message


def test_both_servers_get_the_prompts_in_one_form():
    result, _ = against(ours={"endpoints": ("/chat/completions",)}, fingerprint="fp_ollama")
    assert result.record.checks["against"].verdict == "same"
    refused, _ = against(endpoints=("/chat/completions",))
    assert "there is no endpoint at" in refused.message


@pytest.mark.parametrize("option", ["--api-key-env", "--against-key-env"])
def test_one_servers_key_does_not_go_to_the_other(option, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    result, other = against(option, "OPENAI_API_KEY")
    sent = [{call.headers["Authorization"] for call in s.calls} for s in (result.server, other)]
    expected = [{"Bearer made-up-key"}, {None}]
    assert sent == (expected if option == "--api-key-env" else expected[::-1])


def test_a_401_from_the_other_server_names_its_own_option():
    result, _ = against(intercept=lambda _: (401, ""))
    assert "add --against-key-env NAME" in result.message
