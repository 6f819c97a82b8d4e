import os
import sys

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from command_line import samebits
from made_records import (
    A100,
    BROKEN,
    COMMAND,
    DIFFERS,
    H100,
    HOSTILE,
    NIGHTLY,
    OPS,
    ROOT,
    SAME,
    SKIPPED,
    VARIES,
    WITNESS,
    emulated_record,
    function_record,
    model_record,
    night,
    only,
    record,
    run,
    server_record,
    sharded,
    timings,
    unmeasured,
    write,
)
from samebits._core.records.files import latest_run
from samebits._core.records.record import Method
from samebits._gate.runs import read_runs


@pytest.fixture
def gate(tmp_path):
    """Compares two runs by the command line. Gives the status, and the output on one line."""

    def compare(old, new, *options):
        if {made.run for made in [*old, *new]} == {"night-1"}:
            new = [replace(made, run="the-change") for made in new]
        files = write(tmp_path / "old.jsonl", *old), write(tmp_path / "new.jsonl", *new)
        status, out, _ = samebits("compare", *files, *options)
        return status, out if "--markdown" in options else " ".join(out.split())

    return compare


WRONG = {"accurate": False, "error": 0.5}
WIDE = {"checks": {"batch": replace(SAME, sizes=(1, 2, 3, 64, 512), trials=146)}}


def batch(**fields):
    return record(checks={"batch": replace(WIDE["checks"]["batch"], **fields)})


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (record(), record(checks={"batch": DIFFERS}), "batch went from same to differs: row 0"),
        (record(), record(checks={"rerun": DIFFERS}), "rerun went from same to differs"),
        (record(), record(**WRONG), "lost its accuracy"),
        (record(), record(accurate=False, error=None), "not finite"),
        (record(), record(accurate=False, accuracy=None), "wrong answer"),
        (record(), unmeasured("error"), "errors: out of luck"),
        (record(), unmeasured("skipped"), "now skipped: out of luck"),
        (record(), None, "vanished"),
        (record(), record(checks={"batch": SKIPPED}), "no longer checked for batch: the kernel"),
        (record(), record(checks={"batch": None}), "no longer checked for batch"),
        (batch(), batch(sizes=(512,)), "batch says less: its sizes went from 5 to 1"),
        (batch(), batch(sizes=(1, 2, 3, 4)), "its largest size went from 512 to 4"),
        (batch(), batch(declined=144), "144 of 146 trials declined"),
        (batch(), batch(cut=100), "100 of 146 trials cut"),
        (batch(), batch(nonfinite=100), "most outputs are no longer finite"),
        (batch(verdict="differs"), batch(sizes=(1,)), "batch says less"),
        (record(), record(checks={"batch": replace(SAME, sizes=(2,))}), "from 2 to 1"),
        (record(env=A100), record(env=H100, **BROKEN), "breaks its claim to batch"),
        (model_record(), model_record(seconds=0.2), "2.00× slower"),
        (server_record(), server_record(checks={"batch": DIFFERS}), "batch went from same"),
        (server_record(), server_record(evidence="text"), "now hold only text"),
        (function_record(), function_record(checks={"variants": DIFFERS}), "variants went"),
        (emulated_record(), emulated_record(**VARIES), "triton (emulated h100) began to differ"),
        (record(), record(max_logit_drift=1e-6), "drift grew from 0 to 1e-6"),
        (record(max_logit_drift=0.1), record(max_logit_drift=0.21), "past the bound of 2×"),
        (record(checks={"batch": SKIPPED}), record(**BROKEN), "breaks its claim to batch"),
        (None, record(**BROKEN), "breaks its claim to batch"),
        (None, record(**WRONG), "gives a wrong answer"),
        (None, unmeasured("error"), "errors"),
        (unmeasured("error"), record(**WRONG), "wrong answer"),
        (record(control=True), record(control=True, **WRONG), "lost its accuracy"),
        (record(control=True), unmeasured("error", control=True), "errors"),
        (model_record(), model_record("fault"), "ngram is now a fault: why"),
        (record(op="fft", checks={"odd": SAME}), record(op="fft", checks={"odd": DIFFERS}), "odd"),
    ],
)
def test_a_regression_fails_and_is_named(gate, old, new, finding):
    status, out = gate(*([record("other"), *filter(None, [side])] for side in (old, new)))
    assert status == 1
    assert out.startswith("Failed: 1 of 2 cases regressed.")
    assert finding in out.partition("Regressions:")[2]


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (record(), record(), "No regression in 2 cases."),
        (record(checks={"batch": DIFFERS}), record(checks={"batch": DIFFERS}), "No regression"),
        (record(checks={"batch": DIFFERS}), record(), "now gives the same bits in batch"),
        (record(checks={"batch": None}), record(checks={"batch": DIFFERS}), "not checked before"),
        (record(max_logit_drift=0.125), record(max_logit_drift=0.25), "No regression"),
        (record(max_logit_drift=None), record(max_logit_drift=0.25), "No regression"),
        (record(max_logit_drift=0.5), record(max_logit_drift=None), "no longer has a logit drift"),
        (record(max_logit_drift=0.5), record(), "drift fell"),
        (unmeasured("error"), unmeasured("error"), "1 case still fails."),
        (record(**WRONG), record(**WRONG), "still gives a wrong answer"),
        (record(**BROKEN), record(**BROKEN), "still breaks its claim to batch"),
        (record(**WRONG), record(), "accurate again"),
        (unmeasured("error"), record(), "no longer errors"),
        (unmeasured("skipped"), None, "No regression"),
        (None, record(checks={"batch": DIFFERS}), "newly measured"),
        (model_record(), model_record(seconds=0.13), "No regression"),
        (model_record(), model_record(seconds=0.5, input_digest="other"), "other inputs"),
        (batch(), batch(declined=20, sizes=(1, 2, 3, 512)), "No regression"),
        (batch(declined=144), batch(declined=144), "No regression"),
        (server_record(), server_record(max_logit_drift=1.0, timings=timings(9)), "not gated"),
        (model_record("fault"), model_record(), "no longer has a fault in ngram"),
    ],
)
def test_what_is_no_worse_passes(gate, old, new, finding):
    status, out = gate(*([record("other"), *filter(None, [side])] for side in (old, new)))
    assert (status, out[:7]) == (0, "Passed:")
    assert finding in out


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"control": True, "checks": {}}, "it is a control"),
        ({"checks": {"rerun": DIFFERS}}, "it already differed between reruns"),
        ({"checks": {"process": DIFFERS}}, "it already differed between reruns"),
    ],
)
def test_kernels_that_vary_anyway_are_shown_but_not_gated_on_bits(gate, fields, why):
    worse = fields | {"checks": fields["checks"] | {"batch": DIFFERS}}
    new = record(**worse, max_logit_drift=3.0, output_digest="33")
    status, out = gate([record(**fields)], [new], "--fail-on-digest")
    assert status == 0
    assert all(text in out for text in ("same to differs", "drift grew", "22 → 33"))
    assert out.count(f"(not gated: {why})") == 3


def test_a_new_digest_is_listed_beside_the_upgrade_and_fails_on_request(gate):
    new = record(day=2, output_digest="33", env={"torch": "2.13.0", "flags": {"onednn": "False"}})
    status, out = gate([record()], [new])
    assert status == 0
    for text in ("torch 2.11.0 → 2.13.0", "onednn True → False", "output digest 22 → 33"):
        assert text in out
    assert gate([record()], [new], "--fail-on-digest")[0] == 1


def test_bits_that_changed_only_at_a_swept_size_count_if_the_sweep_is_the_same(gate):
    new = record(checks={"batch": replace(SAME, digest="cc")})
    status, out = gate([record()], [new], "--fail-on-digest")
    assert status == 1 and "other bits in the schedules of batch" in out
    assert gate([record()], [replace(new, sweep={"batch": [9]})], "--fail-on-digest")[0] == 0


def test_digests_of_other_inputs_are_not_compared(gate):
    new = record(input_digest="99", output_digest="33")
    status, out = gate([record()], [new], "--fail-on-digest")
    assert status == 0 and "other inputs" in out


def test_the_package_that_changed_with_the_bits_is_named(gate):
    new = record(kernel_version="vllm 0.33.0", output_digest="33", **VARIES)
    status, out = gate([record(kernel_version="vllm 0.32.0")], [new])
    assert status == 1 and "environment: vllm 0.32.0 → 0.33.0" in out
    assert "from 3 to 4 (vllm 0.32.0 → 0.33.0)" in out and "22 → 33 (vllm 0.32.0 → 0.33.0)" in out


METHOD_2 = {"day": 2, "method": Method(bits=2)}


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        (record(), record(**METHOD_2), 3),
        (record(), record(**METHOD_2, **VARIES, output_digest="33", max_logit_drift=1.0), 3),
        (record(), record(**METHOD_2, checks={"batch": SKIPPED}), 3),
        (record(), record(**METHOD_2, **BROKEN), 1),
        (record(**BROKEN), record(**METHOD_2, **BROKEN), 1),
        (record(), record(**METHOD_2, **WRONG), 1),
        (record(), unmeasured("error", **METHOD_2), 1),
        (record(), record(**METHOD_2, timings=timings(3e-3, 0.17)), 1),
    ],
)
def test_a_new_method_starts_a_new_baseline_but_excuses_no_failure(gate, old, new, status):
    got, out = gate([old], [new], "--fail-on-digest")
    assert got == status and "a new baseline starts in 1 case" in out and "method 1 → 2" in out
    assert "lost its accuracy" not in out and "same to differs" not in out


def test_the_night_after_a_new_method_is_held_to_that_method_alone(gate):
    history = [record(), record(**METHOD_2, checks={"layout": SKIPPED})]
    tonight = METHOD_2 | {"day": 3}
    assert gate(history, [record(**tonight, checks={"layout": DIFFERS})])[0] == 0
    assert gate(history, [record(**tonight, **VARIES)])[0] == 1


def test_times_are_compared_only_by_one_timer(gate):
    slower = {"timings": timings(3e-3, 0.17), "method": Method(gpu_time=2)}
    status, out = gate([record(env=H100)], [record(env=H100, **slower)])
    assert status == 0 and "samebits' timer differs" in out
    assert gate([record()], [record(**slower)])[0] == 1


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_a_pass_says_how_far_it_reaches_and_what_it_left_out(gate, options):
    both = [
        batch(counted={"M": (1, 512)}, declined=144),
        record(k=9, checks={"batch": replace(SAME, counted={"M": (1, 8193)})}),
        unmeasured("skipped", k=10),
    ]
    status, out = gate(both, both, *options)
    assert status == 0
    assert (
        "mine: agreement reaches M ≤ 512 to 8,193; 1 of 3 cases skipped (out of luck); "
        "batch not tried, or barely; 144 of 146 trials declined"
    ) in out


def test_a_regression_comes_with_its_replay_command(gate):
    _, out = gate([record()], [record(checks={"batch": DIFFERS})])
    assert COMMAND in out and WITNESS.command not in out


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


def test_markdown_keeps_users_text_as_text(gate):
    name = f"{HOSTILE}\n# heading"
    witness = replace(WITNESS, text=name)
    old = [record(name, machine=name), record("b", machine=name)]
    common = {"machine": name, "run": name, "env": {"torch": name}}
    new = [
        record(name, checks={"batch": replace(DIFFERS, witness=witness)}, **common),
        unmeasured("error", "b", reason="see www.example.com or @someone", **common),
    ]
    status, out = gate(old, new, "--markdown")
    assert status == 1 and out.startswith("## Failed: 2 of 2 cases regressed.")
    inline = [part for token in MarkdownIt().parse(out) for part in token.children or ()]
    assert {part.type for part in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert sum(HOSTILE in part.content for part in inline if part.type == "code_inline") == 7
    prose = "".join(part.content for part in inline if part.type == "text")
    assert not any(text in prose for text in ("heading", "www", "@"))


def test_markdown_fits_a_github_summary(gate):
    old = [record(f"{number}{'x' * 900}") for number in range(1200)]
    new = [replace(made, max_logit_drift=1.0 + number) for number, made in enumerate(old)]
    status, out = gate(old, new, "--markdown")
    assert status == 1 and len(out.encode()) < 2**20 and " more\n" in out


@pytest.mark.parametrize("command", ["compare", "export", "report"])
def test_damage_is_refused_with_its_line_and_half_a_last_line_is_skipped(tmp_path, command):
    good = write(tmp_path / "good.jsonl", record()).read_bytes()
    path = tmp_path / "results.jsonl"
    first = write(tmp_path / "first.jsonl", record(run="first"))
    rest = {"compare": [first], "export": [], "report": ["--out", tmp_path / "site"]}[command]
    for content, wanted, message in [
        (good + good[:70], 0, "line 2: skipped a half-written record"),
        (good[:70] + b"\n" + good, 2, f"{path}, line 1"),
        (good + good.replace(b'"format":1', b'"format":2'), 2, f"{path}, line 2"),
        (b"", 2, "no record"),
    ]:
        path.write_bytes(content)
        status, _, errors = samebits(command, path, *rest)
        assert status == wanted and message in errors


def test_reading_records_imports_no_torch(tmp_path):
    path = str(write(tmp_path / "results.jsonl", record()))
    first = str(write(tmp_path / "first.jsonl", record(run="first")))
    commands = [["compare", first, path], ["export", path], ["report", path, "--out", "site"]]
    code = f"""
import sys
from samebits._cli import app
for command in {commands}:
    assert not app(command, standalone_mode=False)
assert "torch" not in sys.modules
"""
    run(sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ROOT / "src"})
