"""Which baseline a case meets, and which cases a run must hold."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from made_records import (
    A100,
    DIFFERS,
    H100,
    NIGHTLY,
    OPS,
    SAME,
    SKIPPED,
    VARIES,
    emulated_record,
    night,
    only,
    record,
    sharded,
    timings,
    unmeasured,
    write,
)
from samebits._core.records.files import latest_run
from samebits._gate.runs import read_runs


def test_only_the_latest_run_and_its_last_duplicate_count(gate):
    bad = {"checks": {"batch": DIFFERS}}
    old = [record(day=2), record(day=1, **bad)]
    status, out = gate(old, [record(day=4, **bad), record(day=4), record(day=3, **bad)])
    assert status == 0 and "holds 2 runs" in out
    assert gate(old, [record(day=4, **bad), record(day=3)])[0] == 1


def test_every_command_agrees_on_the_latest_run(tmp_path):
    tied = [record(run="a", day=2), record(run="b", day=2), record(run="c"), record("x", run="a")]
    for records in (tied, tied[::-1], [*tied, record("y", run="a", day=2)]):
        *_, latest = read_runs([write(tmp_path / "r.jsonl", *records)], print)
        assert latest[0].run == latest_run(records)[0].run


def test_runs_are_read_whole_from_a_pipe_and_from_files_as_editors_save_them(tmp_path):
    records = [record(day=2), record(), record("b", day=2)]
    lines = write(tmp_path / "r.jsonl", *records).read_bytes().splitlines()
    saved = b"\xef\xbb\xbf" + b" \r\n\r\n  ".join(lines)
    (tmp_path / "r.jsonl").write_bytes(saved)
    pipe, inlet = os.pipe()
    with open(inlet, "wb") as file:
        file.write(saved)
    for path in (tmp_path / "r.jsonl", Path(f"/dev/fd/{pipe}")):
        assert list(read_runs([path], pytest.fail)) == [records[1:2], records[::2]]
    os.close(pipe)


def test_the_baseline_is_the_same_machines_even_if_another_ran_later(gate):
    old = [record(day=1), record(day=2, machine="other", checks={"batch": DIFFERS})]
    assert gate(old, [record(day=3, checks={"batch": DIFFERS})])[0] == 1


@pytest.mark.parametrize("hardware", [{}, H100])
def test_a_machine_that_stays_away_is_named_and_its_cases_have_not_vanished(gate, hardware):
    old = night(1) + night(1, machine="other", env=hardware)
    status, out = gate(old, night(2))
    assert status == 0 and "other took no part" in out and "vanished" not in out
    status, out = gate(old, night(2) + night(2, ops=OPS[1:], machine="other", env=hardware))
    assert status == 1 and "4 of 32 cases regressed" in out and "on other vanished" in out


PAIR = [("a", {}), ("b", {})]


def test_a_shard_may_move_to_another_machine_and_takes_its_baseline_along(gate):
    def moved(day, **fields):
        return sharded(night(day, **fields), *PAIR[:: 1 if day % 2 else -1])

    assert gate(moved(1), moved(2))[0] == 0
    assert gate(moved(1), moved(2, **VARIES))[0] == 1
    assert gate(moved(1) + moved(2, **VARIES), moved(3, **VARIES))[0] == 0


def test_a_lost_shard_is_no_pass_and_no_regression_and_hides_no_vanished_case(gate):
    whole, edited = sharded(night(1), *PAIR), night(2, ops=OPS[1:])
    status, out = gate(whole, half := sharded(edited, *PAIR)[::2])
    assert status == 3 and "no record came from shard 2/2" in out and "vanished" not in out
    assert gate(whole, half, "--partial")[0] == 0
    status, out = gate(whole + half, sharded(night(3, ops=OPS[1:]), *PAIR))
    assert status == 1 and "4 of 16 cases regressed. torch vanished in matmul" in out


def test_a_shard_with_no_case_is_not_lost(gate):
    def lone(day):
        return sharded(night(day, kernels=["torch"], ops=["matmul"]), *PAIR, ("c", {}))

    assert gate(lone(1), lone(2))[0] == 0


def test_a_run_that_stopped_early_says_so(gate):
    status, out = gate(night(1), night(2)[:10])
    assert status == 1 and "holds only 10 of the 16 cases that it selected" in out
    status, out = gate(night(1) + night(2)[:10], night(3)[:10])
    assert status == 3 and "6 cases could not be compared" in out


def test_a_machine_is_missed_however_long_ago_it_ran_until_a_like_one_takes_its_shard(gate):
    assert "other took no part" in gate(night(1) + night(1, machine="other"), night(300))[1]
    status, out = gate(sharded(night(1), *PAIR), sharded(night(2), ("a", {}), ("c", {})))
    assert status == 0 and "took no part" not in out


def test_two_suites_under_one_run_id_each_answer_for_their_own_cases(gate):
    small = {"checks": {"batch": replace(SAME, sizes=(2,))}, "sweep": {"batch": [2]}}

    def both(day, ops=("matmul", "verify")):
        quick = night(day, ops=ops, hour=3, selected=replace(NIGHTLY, suite="quick"), **small)
        return night(day, {"matmul/torch": VARIES}) + quick

    first = night(1, {"matmul/torch": VARIES})
    assert gate(first, both(2))[0] == gate(first + both(2), both(3))[0] == 0
    assert gate(both(1), both(2)[:16])[0] == 0
    status, out = gate(both(1), both(2, ops=["matmul"]))
    assert status == 1 and "torch vanished in verify" in out


@pytest.mark.parametrize(
    "change", [{"device_name": "Other"}, {"threads": 1}, {"cpu_capability": "AVX512"}]
)
def test_other_hardware_is_not_blamed_on_the_code_and_is_no_pass(gate, change):
    other = {"timings": timings(1.0, 0.01), "env": change, "output_digest": "33", **VARIES}
    status, out = gate([record()], [record(max_logit_drift=1.0, **other)], "--fail-on-digest")
    assert status == 3 and "1 case ran only on other hardware before" in out
    assert "same to differs" in out and "Speed was not compared in 1 case" in out
    assert gate([record()], [record(day=2), record(day=2, machine="new", **other)])[0] == 3


def test_a_gpu_on_another_host_is_gated_on_bits_but_not_on_speed(gate):
    moved = {"timings": timings(1.0, 0.01), "env": H100 | {"cpu": "Other"}}
    assert gate([record(env=H100)], [record(**moved)])[0] == 0
    assert gate([record(env=H100)], [record(**moved, **VARIES)])[0] == 1


def test_unlike_gpus_that_swap_shards_are_each_held_to_their_own_past(gate):
    def swapped(day, newly_varies=None):
        machines = [("a", A100), ("h", H100)][:: 1 if day % 2 else -1]
        records = sharded(night(day), *machines)
        varying = [
            r.kernel == newly_varies or (r.kernel, r.machine) == ("torch", "h") for r in records
        ]
        return [
            replace(r, checks=r.checks | VARIES["checks"]) if varies else r
            for r, varies in zip(records, varying, strict=True)
        ]

    status, out = gate(swapped(1), swapped(2))
    assert status == 3 and "16 cases ran only on other hardware" in out
    history = [*swapped(1), *swapped(2), *swapped(3)]
    assert gate(history, swapped(4))[1].startswith(
        "Passed: No regression in 16 cases. old: night-2"
    )
    assert gate(history, swapped(4, "portable"))[1].startswith("Failed: 8 of 16")


def test_a_history_that_holds_the_new_run_is_read_up_to_it(gate):
    new = [record(day=2, **VARIES)]
    for later in ([], [record(day=3, **VARIES)]):
        status, out = gate([record(), *new, *later], new)
        assert status == 1 and "old: night-1" in out
    status, out = gate(new, new)
    assert status == 3 and out.startswith("Inconclusive: Nothing to compare with yet.")


def test_two_runs_that_were_given_one_id_are_still_compared(gate):
    assert gate([record(run="ci")], [record(run="ci", day=2, **VARIES)])[0] == 1
    assert gate([record(run="ci")], [record(run="ci", day=2)])[0] == 0


@pytest.mark.parametrize(
    "between",
    [
        unmeasured("error", day=2),
        unmeasured("skipped", day=2),
        record(day=2, checks={"batch": SKIPPED}),
    ],
)
def test_a_night_without_a_verdict_hides_no_change(gate, between):
    status, out = gate([record(), between], [record(day=3, **VARIES)])
    assert status == 1 and "batch went from same to differs" in out


def test_a_rerun_in_the_history_does_not_excuse_a_vanished_case(gate):
    history = night(1) + night(1, ops=["matmul"], run="again", hour=9, **only(op=["matmul"]))
    status, out = gate(history, night(2)[:-1])
    assert status == 1 and "1 of 16 cases regressed. portable vanished in attention." in out


@pytest.mark.parametrize(
    "rerun",
    [
        {"ops": ["matmul"], **only(op=["matmul"])},
        {"kernels": ["torch"], **only(kernel=["torch"])},
        {"ops": ["matmul"], **only(shape=["k=8,n=8"])},
        {"checks": {"layout": None}, **only(check=["batch"])},
        {"ops": ["matmul"], "checks": {"layout": None}, "selected": None},
    ],
)
def test_a_rerun_answers_only_for_what_it_selected(gate, rerun):
    assert gate(night(1), night(2, **rerun))[0] == 0
    assert gate(night(1), night(2, {"matmul/torch": VARIES}, **rerun))[0] == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"ops": ["matmul"]}),
        ({}, {"checks": {"layout": None}}),
        ({}, {"ops": ["matmul"], "kernels": ["torch"], **only(op=["matmul"])}),
        ({}, {"ops": ["matmul"], "selected": replace(NIGHTLY, suite="renamed.toml")}),
        ({"selected": None}, {"ops": ["matmul"]}),
        (only(kernel=["torch", "portable"]), {"kernels": ["torch"], **only(kernel=["torch"])}),
        (only(check=["batch", "layout"]), {"checks": {"layout": None}, **only(check=["batch"])}),
    ],
)
def test_an_edited_selection_loses_its_cases_unless_the_run_is_partial(gate, old, new):
    assert gate(night(1, **old), night(2, **new))[0] == 1
    assert gate(night(1, **old), night(2, **new), "--partial")[0] == 0
    assert gate(night(1, **old), night(2, {"matmul/torch": VARIES}, **new), "--partial")[0] == 1


def test_emulated_and_real_records_are_never_compared(gate):
    real, emulated = [record("triton", env=H100)], [emulated_record(day=2, **VARIES)]
    assert gate(real, emulated)[0] == gate(emulated, real)[0] == 3
    assert gate(real + emulated, [record("triton", day=3, env=H100, **VARIES)])[0] == 1
