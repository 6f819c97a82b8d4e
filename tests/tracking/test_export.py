import csv
import io
import json

import pytest
from made_records import DIFFERS, HOSTILE, model_record, record, unmeasured, write

from command_line import samebits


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
    found = export("bencher", VARYING)
    latency = {"value": 1e6, "lower_value": 0.99e6, "upper_value": 1.01e6}
    assert found[f"{CASE} decode M=1"] == {"latency": latency}
    assert found[CASE]["differing-checks"] == {"value": 1}
    assert found[CASE]["differing-share"] == {"value": 25 / 800}


def test_two_machines_in_one_run_do_not_overwrite_each_other(export):
    found = export("bencher", record(), record(machine="other"))
    assert {f"box: {CASE}", f"other: {CASE}"} <= found.keys()


@pytest.mark.parametrize("name", ["csv", "github-action-benchmark", "bencher"])
def test_skipped_and_failed_cases_are_left_out(export, name):
    left_out = [unmeasured("skipped", "a"), unmeasured("error", "b"), record("c", accurate=False)]
    left_out += [record("d", claims=("batch",), checks={"batch": DIFFERS}), model_record("fault")]
    assert export(name, record(), *left_out) == export(name, record())
    assert not export(name, *left_out)


def test_what_a_model_record_lacks_is_left_out(export):
    case = model_record().case
    assert set(export("bencher", model_record())[case]) == {
        *("differing-checks", "differing-share", "max-logit-drift")
    }
    rows = export("csv", record(timings=()), model_record())
    assert [(row["check_ngram"], row["fp64_error"]) for row in rows] == [
        *(("", "0.002"), ("differs", ""))
    ]


def test_an_unknown_format_is_refused_with_the_choices(tmp_path):
    status, _, errors = samebits("export", tmp_path / "any", "--format", "xml")
    assert status == 2 and "csv, github-action-benchmark, bencher" in errors
