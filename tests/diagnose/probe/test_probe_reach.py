"""The probe reaches flaws that need one length, one kind of neighbour, or one engine's manners."""

import json
import random
import shlex

import pytest
from probing import WORK, probe, probe_url

from command_line import samebits
from stand_in_server import StandIn, by_batch, by_one_token_prefill, by_prefix

pytestmark = pytest.mark.slow

SAME = ("same", "same", "same")


@pytest.mark.parametrize(
    ("block", "reported", "owner"),
    [
        (128, True, "vllm"),
        (128, False, "vllm"),
        (16, True, "sglang"),
        (32, False, "someone"),
        (1, True, "llamacpp"),
    ],
)
def test_a_drift_just_past_the_edge_of_a_block_is_found(block, reported, owner):
    manners = {"block": block, "reports_cache": reported, "owner": owner, "context": 2 * block + 99}
    result = probe(flaws=(by_one_token_prefill,), **manners)
    assert result.verdicts == ("same", "same", "differs")
    assert result.record.checks["prefix"].max_abs == pytest.approx(0.166)
    assert result.record.server.cache_block == (block if reported else None)


@pytest.mark.parametrize("url", ["{}", "{}/v1/chat/completions"])
def test_an_odd_block_is_learned_and_its_second_edge_is_tried(url):
    def two_blocks_and_a_token(call):
        return by_one_token_prefill(call) * (call.cached == 96)

    result = probe(url=url, flaws=(two_blocks_and_a_token,), block=48, context=200)
    assert result.record.server.cache_block == 48
    assert result.record.checks["prefix"].witness.text.startswith("a prompt of 97 tokens")
    assert '"length-97"' in result.trace("cached").read_text()


def test_only_hits_count_where_the_server_reports_them():
    result = probe("--require", "prefix", owner="vllm", block=128, context=5000)
    assert (result.ran.status, result.verdicts) == (0, SAME)
    hits = [call for call in result.server.calls if call.full and call.cached]
    assert [len(call.tokens) for call in hits] == [129, 130, 255, 256, 257, 258, 385, 448]
    assert result.record.checks["prefix"].trials == len(hits)
    assert "in blocks of 128" in result.record.checks["prefix"].cover


@pytest.mark.parametrize(
    ("upsets", "company"),
    [
        (lambda other: other.body["temperature"] > 0, "requests that sample"),
        (lambda other: other.body["repeat_penalty"] > 1, "requests with penalties"),
        (lambda other: len(other.tokens) - other.cached > 2048, "a long prefill"),
    ],
    ids=["sampling", "penalties", "prefill"],
)
def test_a_flaw_beside_another_kind_of_request_is_found(upsets, company):
    def flaw(call):
        return 1e-3 * any(map(upsets, call.beside))

    result = probe(flaws=(flaw,), owner="llamacpp", seconds=WORK, context=5000)
    assert result.verdicts == ("same", "differs", "same")
    assert f"differs only beside {company}" in result.ran.words


def test_neighbours_that_the_server_refuses_narrow_the_verdict():
    result = probe(intercept=lambda call: call.body and call.body["temperature"] and (400, "no"))
    assert "no trial ran beside requests that sample" in result.record.checks["batch"].reason


def test_the_witness_is_the_largest_change():
    def edit(call, choice):
        for step, rival, change in ((0, 1, 1e-4), (2, 2, 0.25)) if call.cached else ():
            listed = choice["logprobs"]["top_logprobs"][step]
            listed[list(listed)[rival]] -= change

    result = probe(edit=edit).record.checks["prefix"]
    cold, cached = map(float, result.witness.values)
    assert (result.witness.column, cold - cached) == (2, result.max_abs)


def test_a_check_that_lost_most_trials_is_unknown_in_the_table_too():
    def intercept(call):
        return call.full and "cache_prompt" not in call.body and call.number % 4 and (500, "")

    result = probe("--require", "prefix", owner="llamacpp", intercept=intercept)
    assert result.record.checks["prefix"].compared > 0
    assert (result.ran.status, result.verdicts) == (3, ("same", "same", "skipped"))
    assert "no verdict on prefix" in result.ran.words and "cached one unknown" in result.ran.words


def test_the_witness_command_repeats_the_difference_unless_it_would_need_a_secret():
    with StandIn(flaws=(by_prefix,)) as server:
        command = probe_url(server.url).record.checks["prefix"].witness.command
        assert samebits(*shlex.split(command)[1:]).status == 1
        hidden = probe_url(f"{server.url}/v1?key=secret")
    assert hidden.record.checks["prefix"].witness.command is None


@pytest.mark.parametrize("flaws", [(), (by_batch,)])
def test_ollama_behind_a_gateway_is_known_by_its_fingerprint(flaws):
    """Its ids collide, its cache is not reported, and its bits depend on how much of it is hit."""

    def by_hit(call):
        return 1e-4 * call.cached

    draw = random.Random(0)
    manners = {"fingerprint": "fp_ollama", "reports_cache": False, "capacity": 1, "least_hit": 1}
    manners |= {"reply_id": lambda _: f"chatcmpl-{draw.randrange(20)}", "serial": not flaws}
    result = probe(
        flaws=(by_hit, *flaws), endpoints=("/chat/completions",), seconds=WORK, **manners
    )
    assert result.verdicts == ("same", "differs" if flaws else "same", "differs")
    assert not result.record.checks["batch"].declined
    assert ("OLLAMA_NUM_PARALLEL=1" in result.ran.words) == bool(flaws)
    assert "vLLM" not in result.ran.words and "its own repetition penalty" in result.ran.words
    request = json.loads(result.trace("alone").read_text().splitlines()[0])["request"]
    assert request["messages"][0]["role"] == "system" and "repeat_penalty" not in request
