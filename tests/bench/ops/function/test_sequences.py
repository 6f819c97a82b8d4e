"""Functions with a token axis: each kind of state passes when right, and its flaw is caught."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from function_testing import check, differing, normal, total, verdicts

import command_line
import samebits
from samebits._core.records.files import read_records

SWEEP = {
    "batch": [1, 2, 3],
    "sizes": [2],
    "lengths": [2, 9],
    "reruns": 1,
    "threads": [2],
    "timed_seconds": 0,
    "widen_args": False,
}
TOKENS = ["batch", "cache", "chunk"]
X = normal(2, 3, 8)
POSITIONS = torch.tensor([[0, 1, 2], [5, 6, 7]])
run = partial(check, sweep=SWEEP)


def scan(x, state=None, kept_in=None):
    state, outs = torch.zeros(len(x), x.shape[2]) if state is None else state, []
    for value in x.unbind(1):
        outs.append(state := state * 0.9 + value)
    return torch.stack(outs, 1).to(x.dtype), state.to(kept_in or state.dtype).to(state.dtype)


def in_a_dict(x, state, **flaw):
    out, last = scan(x, state["last"], **flaw)
    return out, {"last": last, "seen": state["seen"] + x.shape[1]}


@dataclass
class Cache:
    last: torch.Tensor
    seen: int = 0


def in_an_object(x, cache, **flaw):
    out, cache.last = scan(x, cache.last, **flaw)
    cache.seen += x.shape[1]
    return out, cache


def in_place(x, state, **flaw):
    out, last = scan(x, state, **flaw)
    state.copy_(last)
    return out


def with_a_kv_cache(x, cache, kept_in=torch.float32):
    keys = torch.cat([cache[0], x.float() / 3], 1)
    start = keys.shape[1] - x.shape[1]
    outs = [total(keys[:, : end + 1].mT) for end in range(start, keys.shape[1])]
    return torch.stack(outs, 1).to(x.dtype), (keys.to(kept_in).float(),)


ZEROS = torch.zeros(2, 8)
STATES = {
    "tensor": (scan, ZEROS, ()),
    "none at first": (scan, None, ()),
    "dict": (in_a_dict, {"last": ZEROS, "seen": torch.tensor([0, 4])}, ()),
    "object": (in_an_object, Cache(ZEROS), ()),
    "in place": (in_place, ZEROS, 1),
    "growing": (with_a_kv_cache, (torch.zeros(2, 0, 8),), ()),
}


@pytest.mark.parametrize("kind", STATES)
def test_a_state_that_is_rounded_between_calls_is_caught(kind):
    fn, state, mutates = STATES[kind]
    options = {"sequence": 0, "state": 1, "mutates": mutates}
    timed = SWEEP | {"timed_seconds": 0.001, "timed_batch": [2]}
    record = run(fn, X, state, sweep=timed, **options)
    unmet = {name for name, verdict in verdicts(record).items() if verdict != "same"}
    assert unmet == {"graph", "variants"}
    assert {timing.phase for timing in record.timings} == {"decode", "verify", "prefill"}
    flawed = run(partial(fn, kept_in=torch.bfloat16), X, state, checks=TOKENS, **options)
    assert differing(flawed) == {"cache", "chunk"}
    assert not ZEROS.any()


def test_the_last_state_is_compared():
    def flawed(x, state):
        out, state = scan(x, state)
        return out * 0, state * (1 + 2**-23 * (len(x) > 2))

    result = run(flawed, X, ZEROS, sequence=0, state=1, checks="batch").checks["batch"]
    assert result.witness.text.startswith("the state at token ")
    assert "when B goes from 2 to 3" in result.witness.text and result.max_ulp <= 16


def packed_scan(x, packed=True):
    """Chunks of 16 are counted from the start of the packed batch, or of each request."""
    starts = torch.arange(len(x))[:, None] * x.shape[1] * packed
    done, chunk, outs = torch.zeros(()), torch.zeros(()), []
    for t, value in enumerate(x.float().unbind(1)):
        edge = (starts + t) % 16 == 0
        done, chunk = done + chunk * edge, chunk * ~edge + value * 0.3
        outs.append(done + chunk)
    return torch.stack(outs, 1).to(x.dtype)


@pytest.mark.parametrize("length", [1, 32, 37, 256])
def test_a_packed_scan_is_caught_whatever_the_examples_length(length):
    sweep = {"batch": [2], "sizes": [2], "timed_seconds": 0}
    options = {"sequence": 0, "checks": "position", "sweep": sweep}
    assert differing(check(packed_scan, normal(2, length, 16), **options)) == {"position"}


def test_a_scan_with_no_state_is_given_its_earlier_tokens_again():
    assert not differing(run(partial(packed_scan, packed=False), X, sequence=0, checks=TOKENS))

    def by_length(x):
        return packed_scan(x, False) * (1 + 2**-23 * (x.shape[1] > 3))

    assert differing(run(by_length, X.float(), sequence=0, checks=TOKENS)) == {"cache", "chunk"}


def test_positions_count_on_and_a_function_of_each_token_is_decoded_alone():
    seen = set()

    def rotate(x, positions, flawed=False):
        seen.update((x.shape[1], last) for last in positions[:, -1].tolist())
        is_decode = flawed and x.shape[1] == 1
        return x * positions[..., None] / 3 if is_decode else x / 3 * positions[..., None]

    options = {"sequence": (0, 1), "checks": ["cache", "neighbours"]}
    assert not differing(run(rotate, X, POSITIONS, **options))
    assert {(1, 8), (9, 8), (1, 13)} <= seen
    assert "cache" in differing(run(partial(rotate, flawed=True), X, POSITIONS, **options))


def test_other_integers_stay_in_their_range_and_written_tokens_are_compared():
    def embed(ids, out, flawed=False):
        out.copy_(normal(5, 8)[ids] * (1 + 2**-7 * (flawed and ids.shape[1] == 1)))

    ids, options = torch.tensor([[4, 0, 3], [1, 4, 2]]), {"sequence": (0, 1), "mutates": 1}
    assert not differing(run(embed, ids, X, checks=TOKENS, **options))
    assert "cache" in differing(run(partial(embed, flawed=True), ids, X, checks=TOKENS, **options))


def test_a_reference_judges_the_examples_tokens():
    options = {"sequence": 0, "state": 1, "reference": scan, "checks": "cache"}
    assert run(scan, X, normal(2, 8).float(), **options).accurate
    forgetful = run(lambda x, state: scan(x), X, normal(2, 8).float(), **options)
    assert forgetful.accurate is False


def test_without_a_sequence_a_named_cache_check_is_no_pass():
    with pytest.raises(AssertionError, match="applies to a function that is given a sequence"):
        samebits.assert_invariant(lambda x: x, (X,), checks=["cache"], sweep=SWEEP)


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (scan, (X, ZEROS), {"state": 1}, "state needs sequence"),
        (scan, (X, ZEROS), {"sequence": 0, "state": 2}, "one of the 2 args"),
        (scan, (X, ZEROS), {"sequence": (0, 1)}, "a second axis of one length"),
        (scan, (X, ZEROS), {"sequence": 0, "batched": (0, 1)}, "no second axis of 3 tokens"),
        (in_place, (X, ZEROS), {"sequence": 0, "state": 1}, "and then the next state"),
        (in_place, (X, ZEROS), {"sequence": 0, "mutates": 1}, "only the state is carried"),
        (torch.mul, (X[:, :1], POSITIONS[:, :1]), {"sequence": (0, 1)}, "two tokens or more"),
    ],
)
def test_a_wrong_description_is_refused(fn, args, options, message):
    with pytest.raises(ValueError, match=message):
        run(fn, *args, **options)


def test_a_token_argument_that_was_left_out_is_asked_for():
    record = run(torch.mul, X, X, batched=(0, 1), sequence=0)
    assert record.status == "error" and "every argument that has a token axis" in record.reason


def built():
    fn = partial(scan, kept_in=torch.bfloat16)
    return {"fn": fn, "args": (X, ZEROS), "sequence": 0, "state": 1}


@pytest.mark.slow
def test_a_suites_builder_gives_a_witness_that_replays(tmp_path):
    suite, out = tmp_path / "s.toml", tmp_path / "out"
    suite.write_text(
        f"op = 'function'\nkernel = '{__file__}:built'\ndtype = 'bf16'\ncheck = 'cache'\n"
        "sweep.lengths = [9]\nsweep.timed_seconds = 0"
    )
    command_line.samebits("run", suite, "--out", out)
    (record,) = read_records(out, pytest.fail)
    replayed = command_line.samebits(*record.checks["cache"].witness.command.split()[1:])
    assert differing(record) == {"cache"} and "differs" in replayed.out
