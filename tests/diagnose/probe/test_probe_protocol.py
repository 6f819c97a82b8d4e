"""Servers of other manners, servers that fail, and credentials."""

import itertools
import json
import re
import socket
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from probing import WORK, probe, probe_url

from samebits._core.errors import UsageError
from samebits._diagnose.probe.address import parse_address
from stand_in_server import StandIn, by_batch, by_prefix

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
    found = probe(url="{}/openai", base="/openai", models=None, endpoints=("/chat/completions",))
    assert found.record.server.url == f"{found.server.url}/.../chat/completions"


def test_chat_is_preferred_where_only_it_has_logprobs():
    def intercept(call):
        return call.path == "/v1/completions" and (200, {"choices": [{"text": "a"}]})

    assert probe(intercept=intercept).record.server.url.endswith("/chat/completions")


@pytest.mark.parametrize(
    ("owner", "penalty"),
    [("vllm", "repetition_penalty"), ("llamacpp", "repeat_penalty"), ("x", "repetition_penalty")],
)
def test_every_request_states_its_sampling_and_the_count_is_kept(owner, penalty):
    found = probe(owner=owner, flaws=(lambda call: 1e-3 * (call.number == 50),))
    neutral = {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, penalty: 1}
    neutral |= {"frequency_penalty": 0, "presence_penalty": 0}
    assert all(call.body.items() >= neutral.items() for call in found.server.calls if call.body)
    promised = int(re.search(r"at most (\d+) requests", found.ran.err)[1])
    assert found.record.server.requests == len(found.server.calls) <= promised


def test_a_strict_server_is_sent_all_that_it_takes():
    taken = {"model", "messages", "max_completion_tokens", "temperature", "top_p", "min_p"}
    taken |= {"logprobs", "top_logprobs"}

    def intercept(call):
        if "max_tokens" in (call.body or ()):
            return 400, {"error": {"message": "Use 'max_completion_tokens' instead."}}
        if call.body and (call.body.keys() - taken or call.body.get("top_logprobs", 0) > 1):
            return 422, {"detail": "invalid request"}

    found = probe(intercept=intercept, owner="vllm", flaws=(by_prefix,))
    assert found.verdicts == ("same", "same", "differs")
    assert found.server.calls[-1].body.keys() == taken
    assert {"seed", "repetition_penalty", "cache_salt"} < set(found.record.server.refused)
    assert "its own defaults apply" in found.ran.words


@pytest.mark.parametrize(
    ("line", "endpoint"),
    [
        ({"prompt_token_ids": [5, 5, 5]}, "/v1/completions"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "/v1/chat/completions"),
    ],
)
def test_prompts_as_ids_or_messages_are_cold_on_every_probe(line, endpoint):
    Path("prompts.jsonl").write_text(json.dumps(line))
    with StandIn(flaws=(by_prefix,), reports_cache=False) as server:
        for _ in range(2):
            found = probe_url(server.url, "--prompts", "prompts.jsonl")
            assert found.record.server.differing["prefix"] == 8
    assert found.record.server.url.endswith(endpoint)


@pytest.mark.parametrize(
    ("options", "manners", "message"),
    [
        (["--model", "huge"], {}, "does not list the model 'huge'. It has tiny"),
        (["--model", "huge"], {"owner": "llamacpp"}, "does not list the model 'huge'"),
        ([], {"models": ("a", "b")}, "choose a model with --model: a, b"),
        ([], {"endpoints": ()}, "no endpoint at /v1/completions or /v1/chat/completions"),
        ([], {"intercept": lambda _: (401, "")}, "401 Unauthorized. No key was sent."),
        ([], {"intercept": lambda _: (200, "<html>\x1b[2J")}, "not JSON, and starts '<html>"),
        ([], {"intercept": lambda _: (200, "[" * 100_000)}, "not JSON"),
        ([], {"intercept": lambda _: (200, {"choices": 3})}, "not a completion"),
        ([], {"intercept": lambda _: (200, {"error": "no GPU"})}, "no GPU"),
        ([], {"intercept": lambda _: BUSY}, "still busy after 5 retries"),
        ([], {"intercept": lambda _: (503, "", {"Retry-After": "3600"})}, "asked to wait 3,600 s"),
        ([], {"intercept": lambda _: (200, itertools.repeat("x" * 2**16))}, "limit of 4 MiB"),
        (
            ["--timeout", 0.3],
            {"intercept": lambda _: (200, (time.sleep(0.05) or " " for _ in itertools.count()))},
            "no whole reply within 0.3 s",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_probe_that_cannot_start_gives_one_message(options, manners, message):
    found = probe(*options, **manners)
    assert message in found.message
    assert found.ran.err.count("\n") == 1
    assert "\x1b" not in found.ran.err


def test_a_refused_connection_gives_one_message():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        found = probe_url(f"127.0.0.1:{ours.getsockname()[1]}")
    assert "cannot connect (connection refused)" in found.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--require", "bacth"], "Did you mean 'batch'?"),
        (["--tokens", 40_000], "past the limit of 65,536"),
        (["--prompts", "many.txt"], "257 prompts are past the limit of 256"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--out", "many.txt"], "choose another --out"),
    ],
)
def test_bad_usage_sends_nothing(options, message):
    Path("many.txt").write_text("a\n" * 257)
    found = probe(*options)
    assert message in found.message
    assert not found.server.calls


@pytest.mark.parametrize("header", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_obeyed(header):
    times = []

    def intercept(call):
        times.append(time.monotonic())
        return (503, "", {"Retry-After": header()}) if call.number == 0 else (401, "")

    probe(intercept=intercept)
    assert times[1] - times[0] > 0.9


def test_a_trial_that_a_retry_took_out_of_its_batch_is_no_agreement():
    salts = set()

    def intercept(call):
        """Every request of a wave is turned away once."""
        key = call.body and call.body.get("cache_salt")
        if call.number > 47 and key not in salts:
            salts.add(key)
            return BUSY

    found = probe("--require", "batch", owner="vllm", intercept=intercept)
    assert (found.ran.status, found.verdicts) == (3, ("same", "skipped", "same"))
    assert "6 trials not counted: spoiled by a retry" in found.ran.words
    assert found.record.server.retries == len(salts)


def test_a_flaw_is_still_found_among_retries_and_errors():
    def intercept(call):
        return {3: BUSY, 6: (500, "out of memory")}.get(call.number % 11)

    found = probe(intercept=intercept, flaws=(by_batch,), seconds=WORK)
    assert found.verdicts == ("same", "differs", "same")
    assert "HTTP 500 Internal Server Error: out of memory" in found.record.checks["rerun"].reason


def test_a_server_that_stops_answering_keeps_what_was_measured():
    found = probe(intercept=lambda call: call.number > 32 and BUSY)
    assert (found.ran.status, found.verdicts) == (3, ("same", "skipped", "same"))
    assert "The probe stopped early" in found.ran.words
    assert len(found.server.calls) == 33 + 6
    assert [result.trials for result in found.record.checks.values()] == [17, 6, 8]
