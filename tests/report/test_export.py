import csv
import io
import json
import os
import resource
import subprocess
import sys

import pytest
from msgspec.structs import replace

from command_line import samebits
from made_records import (
    DIFFERS,
    HOSTILE,
    ROOT,
    SAME,
    emulated_record,
    model_record,
    night,
    record,
    timings,
    unmeasured,
    write,
)


@pytest.fixture
def export(tmp_path):
    def exported(name, *records):
        path = write(tmp_path / "results.jsonl", *records)
        status, out, errors = samebits("export", path, "--format", name)
        assert status == 0, errors
        return list(csv.DictReader(io.StringIO(out))) if name == "csv" else json.loads(out)

    return exported


CASE = "matmul/mine/bf16/k=8,n=8"
VARYING = record(checks={"batch": DIFFERS}, max_logit_drift=0.125)


def test_csv_has_a_row_for_each_timing_of_every_run(export):
    rows = export("csv", VARYING, VARYING, record(day=2, timings=(), max_logit_drift=None))
    assert [row["run"] for row in rows] == ["night-1"] * 4 + ["night-2"]
    first = {"shape": "k=8,n=8", "check_batch": "differs", "label": "decode M=1"}
    first |= {"seconds": "0.001", "differing_share": "0.03125", "max_logit_drift": "0.125"}
    assert rows[0].items() >= first.items()
    assert rows[-1]["seconds"] == rows[-1]["max_logit_drift"] == ""


@pytest.mark.parametrize("name", [HOSTILE, "+1", "-1", "@a", "\t=a", " =a", "\n=a"])
def test_a_spreadsheet_runs_no_name_as_a_formula(export, name):
    row = export("csv", record(name, machine=name, run=name))[0]
    assert row["kernel"] == row["machine"] == row["run"] == f"'{name}"


def test_commas_quotes_and_line_ends_survive_csv(export):
    assert export("csv", record('é,"b"\nc'))[0]["kernel"] == 'é,"b"\nc'


def test_github_gets_the_latest_run_with_smaller_always_better(export):
    entries = export("github-action-benchmark", record("gone"), record(day=2, max_logit_drift=0.5))
    values = {entry["name"].removeprefix(f"{CASE} "): entry["value"] for entry in entries}
    assert values == {
        "differing-checks": 0,
        "differing-share": 0,
        "max-logit-drift": 0.5,
        "fp64-error": 0.002,
        "decode M=1": 1000,
        "decode M=4": 2000,
        "verify M=16": 4000,
        "prefill M=256": 16000,
    }
    assert (entries[-1]["unit"], entries[-1]["range"]) == ("us", "± 160")


def test_bencher_gets_latency_in_nanoseconds(export):
    benchmarks = export("bencher", VARYING)
    latency = {"value": 1e6, "lower_value": 0.99e6, "upper_value": 1.01e6}
    assert benchmarks[f"{CASE} decode M=1"] == {"latency": latency}
    assert benchmarks[CASE]["differing-checks"] == {"value": 1}
    assert benchmarks[CASE]["differing-share"] == {"value": 25 / 800}


def test_two_machines_in_one_run_do_not_overwrite_each_other(export):
    benchmarks = export("bencher", record(), record(machine="other"))
    assert {f"box: {CASE}", f"other: {CASE}"} <= benchmarks.keys()


@pytest.mark.parametrize("name", ["csv", "github-action-benchmark", "bencher"])
def test_skipped_and_failed_cases_are_left_out(export, name):
    left_out = [unmeasured("skipped", "a"), unmeasured("error", "b"), record("c", accurate=False)]
    left_out += [record("d", claims=("batch",), checks={"batch": DIFFERS}), model_record("fault")]
    assert export(name, record(), *left_out) == export(name, record())
    assert not export(name, *left_out)


def test_what_a_model_record_lacks_is_left_out(export):
    case = model_record().case
    assert set(export("bencher", model_record())[case]) == {
        *("differing-checks", "differing-share", "max-logit-drift", "untried-checks")
    }
    rows = export("csv", record(timings=()), model_record())
    assert [(row["check_ngram"], row["fp64_error"]) for row in rows[:2]] == [
        *(("", "0.002"), ("differs", ""))
    ]


def test_an_unknown_format_is_refused_with_the_choices(tmp_path):
    status, _, errors = samebits("export", tmp_path / "any", "--format", "xml")
    assert status == 2 and "csv, github-action-benchmark, bencher" in errors


def test_emulated_records_and_declined_trials_are_marked(export):
    declined = record(checks={"batch": replace(SAME, trials=10, declined=9)}, timings=())
    rows = export("csv", emulated_record(), declined, model_record(error=0.05))
    marks = [(row["emulated"], row["error_against"]) for row in rows[:3]]
    assert marks == [("h100", "fp64"), ("", "fp64"), ("", "fp32")]
    assert [row["left_out"] for row in rows[:2]] == ["", "batch: 9 of 10 trials declined"]
    assert list(export("bencher", emulated_record())) == [
        f"{emulated_record().case} (emulated h100)"
    ]
    assert all(
        "(emulated" in e["name"] for e in export("github-action-benchmark", emulated_record())
    )


def test_every_format_says_what_a_verdict_rests_on(export):
    batch = replace(SAME, trials=10, declined=2, counted={"M": (1, 257)})
    thin = record(checks={"batch": batch, "layout": None})
    lost = "batch: 2 of 10 trials declined; layout: not tried"
    assert export("csv", thin)[0].items() >= {"cover": "M ≤ 257", "left_out": lost}.items()
    assert export("github-action-benchmark", thin)[0]["extra"].endswith(f"M ≤ 257, {lost}")
    measures = export("bencher", thin)[CASE]
    assert (measures["lost-trials"], measures["untried-checks"]) == ({"value": 2}, {"value": 1})


def in_a_process(*arguments, room=resource.RLIM_INFINITY, **options):
    """`room` limits the size of each file, as a disk that fills does."""
    return subprocess.run(
        [sys.executable, "-m", "samebits", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONUNBUFFERED": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        **options,
    )


def test_output_that_is_cut_short_is_an_error(tmp_path):
    path = write(tmp_path / "results.jsonl", *night(1))
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed_pipe, (tmp_path / "out.csv").open("wb") as file:
        for stdout, cause in [(closed_pipe, "Broken pipe"), (file, "File too large")]:
            done = in_a_process("export", path, stdout=stdout, room=2000)
            assert done.returncode == 2
            assert done.stderr == f"samebits: cannot write to standard output: {cause}\n"


@pytest.mark.parametrize(("command", "out"), [("export", "out/all.csv"), ("report", "out")])
def test_a_failed_write_leaves_the_old_files_whole(tmp_path, command, out):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.glob("out/**/*") if path.is_file()}

    path = write(tmp_path / "results.jsonl", record())
    assert samebits(command, path, "--out", tmp_path / out).status == 0
    before = contents()
    write(path, *night(1), *night(2))
    done = in_a_process(command, path, "--out", tmp_path / out, room=15_000)
    assert done.returncode == 2 and done.stderr.startswith("samebits: cannot write")
    assert contents() == before


FORMATS = ["csv", "github-action-benchmark", "bencher"]


@pytest.mark.parametrize("name", FORMATS)
def test_export_replaces_only_an_export(tmp_path, name):
    path, out = write(tmp_path / "results.jsonl", record()), tmp_path / "out"
    for earlier in FORMATS:
        assert samebits("export", path, "--format", earlier, "--out", out).status == 0
    assert samebits("export", path, "--format", name, "--out", out).status == 0
    others = [b"run,time\n1,2\n", b'{\n  "name": "my-package"\n}\n', b'[\n  {"name": "a"}\n]']
    for content in (path.read_bytes(), *others):
        out.write_bytes(content)
        assert samebits("export", path, "--format", name, "--out", out).status == 2
        assert out.read_bytes() == content


def test_a_disturbed_timing_has_no_ratio_and_the_export_says_why(export, tmp_path):
    calm, *busy = timings()
    made = record(timings=(calm, *(replace(timing, waited=0.9) for timing in busy)))
    first, second, *_ = export("csv", made)
    assert (first["vs_torch"], first["disturbed"], second["vs_torch"]) == ("0.5", "", "")
    assert "machine was busy" in second["disturbed"]
    benchmarks = export("bencher", made)
    assert list(benchmarks) == [CASE, f"{CASE} decode M=1"]
    assert benchmarks[CASE]["disturbed-timings"] == {"value": 3}
    assert len([e for e in export("github-action-benchmark", made) if e["unit"] == "us"]) == 1
    assert "disturbed 3 timings" in samebits("export", tmp_path / "results.jsonl").err
