"""Servers of other manners, servers that fail, and credentials."""

import itertools
import json
import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest
from probing import WORK, probe, probe_url

from samebits._core.errors import UsageError
from samebits._core.records.record import was_cut
from samebits._diagnose.probe.address import parse_address
from stand_in_server import StandIn, by_batch, by_prefix

pytestmark = pytest.mark.usefixtures("_short_prompts")
BUSY = 429, {"error": "slow down"}, {"Retry-After": "0"}


@pytest.mark.parametrize(
    ("url", "bases", "endpoints"),
    [
        ("localhost:8000", ("/v1", ""), 2),
        (" http://localhost:8000/v1/ ", ("/v1",), 2),
        ("http://[::1]:8000/v1/models", ("/v1",), 2),
        ("HTTPS://localhost/llm/v1/chat/completions?version=2", ("/llm/v1",), 1),
    ],
)
def test_urls_as_they_are_typed(url, bases, endpoints):
    address = parse_address(url)
    assert (address.bases, len(address.endpoints)) == (bases, endpoints)


@pytest.mark.parametrize(
    "url",
    ["", "ftp://localhost", "localhost:99999", "http://u:hunter/2@localhost", "u:12#hunter@x"],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(UsageError, match="expected a URL") as error:
        parse_address(url)
    assert "hunter" not in str(error.value)


def test_an_api_under_another_path_with_no_list_of_models_is_found():
    result = probe(url="{}/openai", base="/openai", models=None, endpoints=("/chat/completions",))
    assert result.record.server.url == f"{result.server.url}/.../chat/completions"


def test_chat_is_preferred_where_only_it_has_logprobs():
    def intercept(call):
        return call.path == "/v1/completions" and (200, {"choices": [{"text": "a"}]})

    assert probe(intercept=intercept).record.server.url.endswith("/chat/completions")


@pytest.mark.parametrize(
    ("owner", "penalty"),
    [("vllm", "repetition_penalty"), ("llamacpp", "repeat_penalty")],
)
def test_every_request_states_its_sampling_and_the_count_is_kept(owner, penalty):
    result = probe(owner=owner, flaws=(lambda call: 1e-3 * (call.number == 50),))
    neutral = {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, penalty: 1}
    neutral |= {"frequency_penalty": 0, "presence_penalty": 0}
    lone = [call for call in result.server.calls if "upon a time" in (call.prompt or "")]
    assert all(call.body.items() >= neutral.items() for call in lone)
    promised = int(re.search(r"at most (\d+) requests", result.ran.err)[1])
    assert result.record.server.requests == len(result.server.calls) <= promised


def test_a_strict_server_is_sent_all_that_it_takes():
    taken = {"model", "messages", "max_completion_tokens", "temperature", "top_p", "min_p"}
    taken |= {"logprobs", "top_logprobs"}

    def intercept(call):
        if "max_tokens" in (call.body or ()):
            return 400, {"error": {"message": "Use 'max_completion_tokens' instead."}}
        if call.body and (call.body.keys() - taken or call.body.get("top_logprobs", 0) > 1):
            return 422, {"detail": "invalid request"}

    result = probe(intercept=intercept, owner="vllm", flaws=(by_prefix,))
    assert result.verdicts == ("same", "same", "differs")
    assert result.server.calls[-1].body.keys() == taken
    assert {"seed", "repetition_penalty", "cache_salt"} < set(result.record.server.refused)
    assert "its own defaults apply" in result.ran.words


@pytest.mark.parametrize(
    ("line", "endpoint"),
    [
        ({"prompt_token_ids": [5] * 9}, "/v1/completions"),
        (
            {"messages": [{"role": "user", "content": "Hi, and how are you all today?"}]},
            "/v1/chat/completions",
        ),
    ],
)
def test_prompts_as_ids_or_messages_are_cold_on_every_probe(line, endpoint):
    Path("prompts.jsonl").write_text(json.dumps(line))
    with StandIn(flaws=(by_prefix,), reports_cache=False) as server:
        for _ in range(2):
            result = probe_url(server.url, "--prompts", "prompts.jsonl")
            assert result.record.server.differing["prefix"] == 8
    assert result.record.server.url.endswith(endpoint)


@pytest.mark.parametrize(
    ("options", "manners", "message"),
    [
        (["--model", "huge"], {}, "does not list the model 'huge'. It has tiny"),
        (["--model", "huge"], {"owner": "llamacpp"}, "does not list the model 'huge'"),
        ([], {"models": ("a", "b")}, "choose a model with --model: a, b"),
        ([], {"endpoints": ()}, "there is no endpoint at"),
        ([], {"intercept": lambda _: (401, "")}, "401 Unauthorized. No key was sent."),
        ([], {"intercept": lambda _: (200, "<html>\x1b[2J")}, "not JSON: <html>"),
        ([], {"intercept": lambda _: (200, "[" * 100_000)}, "not JSON"),
        ([], {"intercept": lambda _: (200, {"choices": 3})}, "not a completion"),
        ([], {"intercept": lambda _: (200, {"error": "no GPU"})}, "no GPU"),
        ([], {"intercept": lambda _: BUSY}, "still busy after 5 retries"),
        ([], {"intercept": lambda _: (503, "", {"Retry-After": "3600"})}, "waits of 3,600 s"),
        ([], {"intercept": lambda _: (200, itertools.repeat("x" * 2**16))}, "ran past 4 MiB"),
        (
            ["--timeout", 0.3],
            {"intercept": lambda _: (200, (time.sleep(0.05) or " " for _ in itertools.count()))},
            "no whole reply within 0.3 s",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_probe_that_cannot_start_gives_one_message(options, manners, message):
    result = probe(*options, **manners)
    assert message in result.message
    assert result.ran.err.count("\n") == 1
    assert "\x1b" not in result.ran.err


def test_a_refused_connection_gives_one_message():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        result = probe_url(f"127.0.0.1:{ours.getsockname()[1]}")
    assert re.search("cannot connect to .*: connection refused", result.message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--require", "bacth"], "Did you mean 'batch'?"),
        (["--tokens", 40_000], "past the limit of 65,536"),
        (["--prompts", "many.txt"], "257 prompts are past the limit of 256"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--time-limit", 0], "--time-limit must be"),
        (["--require", "against"], "against"),
        (["--against", "samebits-results/traces/typo"], "neither a URL"),
        (["--against", "many.txt"], "not valid JSON"),
        (["--against", "ids.jsonl"], "not a record or trace that probe saved"),
        (["--against", "."], "neither a URL"),
        (["--out", "many.txt"], "choose another --out"),
    ],
)
def test_bad_usage_sends_nothing(options, message):
    Path("many.txt").write_text("a\n" * 257)
    Path("ids.jsonl").write_text('{"token_ids": [1]}')
    result = probe(*options)
    assert message in result.message
    assert not result.server.calls


def test_retry_after_is_obeyed():
    times = []

    def intercept(call):
        times.append(time.monotonic())
        return (503, "", {"Retry-After": "1"}) if call.number == 0 else (401, "")

    probe(intercept=intercept)
    assert times[1] - times[0] > 0.9


def test_a_trial_that_a_retry_took_out_of_its_batch_is_no_agreement():
    salts = set()

    def intercept(call):
        """Every request that bypasses the cache is turned away once."""
        key = call.body and call.body.get("cache_salt")
        if key and key not in salts:
            salts.add(key)
            return BUSY

    result = probe("--require", "batch", owner="vllm", intercept=intercept)
    assert (result.ran.status, result.verdicts) == (3, ("same", "skipped", "same"))
    assert "12 trials not counted: spoiled by a retry" in result.ran.words
    assert result.record.server.retries == len(salts)


def test_a_flaw_is_still_found_among_retries_and_errors():
    def intercept(call):
        return {3: BUSY, 6: (500, "out of memory")}.get(call.number % 11)

    result = probe(intercept=intercept, flaws=(by_batch,), seconds=WORK)
    assert result.verdicts == ("same", "differs", "same")
    assert "HTTP 500 Internal Server Error" in result.record.checks["rerun"].reason
    assert "HTTP 500 Internal Server Error: out of memory" in result.ran.err


def test_a_server_that_stops_answering_keeps_what_was_measured():
    result = probe(intercept=lambda call: call.number > 32 and BUSY)
    assert (result.ran.status, result.verdicts) == (3, ("same", "skipped", "skipped"))
    assert "The probe stopped early" in result.ran.words
    assert len(result.server.calls) == 33 + 6
    assert result.record.checks["rerun"].trials == 16


def test_the_time_limit_keeps_what_was_measured_and_passes_no_unfinished_check():
    started = time.monotonic()
    result = probe("--time-limit", 2, intercept=lambda call: call.number > 34 and time.sleep(20))
    assert time.monotonic() - started < 15
    assert (result.ran.status, result.verdicts) == (3, ("same", "skipped", "skipped"))
    assert was_cut(result.record) and result.record.checks["prefix"].trials > 0
    assert result.ran.out.startswith("Inconclusive") and result.trace("alone").exists()


def test_a_time_limit_before_any_answer_is_inconclusive():
    result = probe("--time-limit", 0.1, intercept=lambda _: time.sleep(5))
    assert (result.ran.status, result.record) == (3, None)
    assert "Nothing had been compared" in result.ran.words


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 1), (signal.SIGINT, 130)])
def test_a_signal_keeps_a_difference_that_was_found(number, status):
    def intercept(call):
        if call.number == 40:
            os.kill(os.getpid(), number)  # the probe runs in this process

    result = probe("--require", "prefix", flaws=(by_prefix,), intercept=intercept)
    assert (result.ran.status, result.verdicts) == (status, ("same", "skipped", "differs"))
    assert f"it was sent {number.name}" in result.ran.words
    assert result.trace("cached").exists()
