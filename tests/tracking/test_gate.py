import os
import sys

import pytest
from made_records import (
    DIFFERS,
    HOSTILE,
    ROOT,
    SAME,
    SKIPPED,
    WITNESS,
    model_record,
    record,
    run,
    timings,
    unmeasured,
    write,
)
from markdown_it import MarkdownIt
from msgspec.structs import replace

from command_line import samebits


@pytest.fixture
def gate(tmp_path):
    """Compares two runs by the command line. Gives the status, and the output on one line."""

    def compare(old, new, *options):
        files = write(tmp_path / "old.jsonl", *old), write(tmp_path / "new.jsonl", *new)
        status, out, _ = samebits("compare", *files, *options)
        return status, out if "--markdown" in options else " ".join(out.split())

    return compare


WRONG = {"accurate": False, "error": 0.5}
BROKEN = {"claims": ("batch",), "checks": {"batch": DIFFERS}}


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
    status, out = gate(*([record("other"), *filter(None, [one])] for one in (old, new)))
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
        (model_record(), model_record(), "No regression"),
        (model_record("fault"), model_record(), "no longer has a fault in ngram"),
        (record(), record(checks={"threads": SKIPPED}, env={"device_type": "cuda"}), "hardware"),
    ],
)
def test_what_is_no_worse_passes(gate, old, new, finding):
    status, out = gate(*([record("other"), *filter(None, [one])] for one in (old, new)))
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


def test_a_regression_comes_with_its_replay_command(gate):
    _, out = gate([record()], [record(checks={"batch": DIFFERS})])
    assert WITNESS.command in out


def test_only_the_latest_run_and_its_last_duplicate_count(gate):
    bad = {"checks": {"batch": DIFFERS}}
    old = [record(day=2), record(day=1, **bad)]
    status, out = gate(old, [record(day=4, **bad), record(day=4), record(day=3, **bad)])
    assert status == 0 and "holds 2 runs" in out
    assert gate(old, [record(day=4, **bad), record(day=3)])[0] == 1


def test_the_baseline_is_the_same_machines_even_if_another_ran_later(gate):
    old = [record(day=1), record(day=2, machine="other", checks={"batch": DIFFERS})]
    assert gate(old, [record(day=3, checks={"batch": DIFFERS})])[0] == 1


def test_a_machine_that_drops_out_of_a_run_is_missed(gate):
    status, out = gate([record(), record(machine="other")], [record(day=2)])
    assert status == 1 and "on other vanished" in out


def test_a_shard_may_move_to_another_machine(gate):
    old = [record("a"), record("b", machine="other")]
    assert gate(old, [record("a", day=2, machine="other"), record("b", day=2)])[0] == 0


@pytest.mark.parametrize("change", [{"device_name": "Other"}, {"threads": 1}, {"cpu": "Other"}])
def test_other_hardware_is_gated_on_bits_but_not_on_speed(gate, change):
    slow = {"timings": timings(1.0, 0.01), "env": change}
    status, out = gate([record()], [record(**slow)])
    assert status == 0 and "Speed was not compared in 1 case" in out
    assert gate([record()], [record(checks={"batch": DIFFERS}, **slow)])[0] == 1


def test_markdown_keeps_users_text_as_text(gate):
    name = f"{HOSTILE}\n# heading"
    witness = replace(WITNESS, text=name, command=name)
    old = [record(name, machine=name), record("b", machine=name)]
    common = {"machine": name, "run": name, "env": {"torch": name}}
    new = [
        record(name, checks={"batch": replace(DIFFERS, witness=witness)}, **common),
        unmeasured("error", "b", reason="see www.example.com or @someone", **common),
    ]
    status, out = gate(old, new, "--markdown")
    assert status == 1 and out.startswith("## Failed: 2 of 2 cases regressed.")
    inline = [part for token in MarkdownIt().parse(out) for part in token.children or ()]
    assert {part.type for part in inline} == {"text", "code_inline"}
    assert sum(HOSTILE in part.content for part in inline if part.type == "code_inline") == 6
    prose = "".join(part.content for part in inline if part.type == "text")
    assert not any(text in prose for text in ("heading", "www", "@"))


def test_markdown_fits_a_github_summary(gate):
    old = [record(f"{number}{'x' * 900}") for number in range(1200)]
    new = [replace(one, max_logit_drift=1.0 + number) for number, one in enumerate(old)]
    status, out = gate(old, new, "--markdown")
    assert status == 1 and len(out.encode()) < 2**20 and " more\n" in out


@pytest.mark.parametrize("command", ["compare", "export", "report"])
def test_damage_is_refused_with_its_line_and_half_a_last_line_is_skipped(tmp_path, command):
    good = write(tmp_path / "good.jsonl", record()).read_bytes()
    path = tmp_path / "results.jsonl"
    rest = {"compare": [path], "export": [], "report": ["--out", tmp_path / "site"]}[command]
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
    commands = [["compare", path, path], ["export", path], ["report", path, "--out", "site"]]
    code = f"""
import sys
from samebits._cli import app
for command in {commands}:
    assert not app(command, standalone_mode=False)
assert "torch" not in sys.modules
"""
    run(sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ROOT / "src"})
