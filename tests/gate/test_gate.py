"""What counts as a regression, and how the gate says so."""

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
    ROOT,
    SAME,
    SKIPPED,
    VARIES,
    WITNESS,
    emulated_record,
    function_record,
    model_record,
    record,
    run,
    server_record,
    timings,
    unmeasured,
    write,
)
from samebits._core.records.record import Method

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
# The nightly workflow publishes without any of these.
assert not {{"torch", "numpy", "psutil", "httpx"}} & set(sys.modules)
"""
    run(sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ROOT / "src"})
