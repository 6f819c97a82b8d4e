"""What `run` and `show` print of records, and a standard output that cannot be written."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from command_line import samebits
from samebits._core.records.files import read_records
from samebits._report.run import summarise

STORED = Path(__file__).parents[1] / "core/stored/format-1.jsonl"


@pytest.fixture
def varying():
    """A stored record with a witness in `batch`, and timings."""
    lines = map(json.loads, STORED.read_text().splitlines())
    return next(r for r in lines if r["timings"] and r["checks"].get("batch", {}).get("witness"))


def saved(folder, record):
    (folder / "r.jsonl").write_text(json.dumps(record) + "\n")
    return folder / "r.jsonl"


def test_a_disturbed_timing_gets_a_reason_and_no_ratio(varying, tmp_path, capsys):
    for waited, busy in ((0.01, False), (1.7, True)):
        varying["timings"] = [t | {"waited": waited, "vs_torch": 8.9} for t in varying["timings"]]
        summarise(list(read_records(saved(tmp_path, varying), pytest.fail)))
        for out in (capsys.readouterr().out, samebits("show", tmp_path / "r.jsonl").words):
            assert ("8.90×" not in out, "machine was busy" in out) == (busy, busy)


def test_many_kernels_with_long_names_still_give_a_table(varying, tmp_path, capsys):
    (record,) = read_records(saved(tmp_path, varying), pytest.fail)
    names = [f"my_engine/layers/attention/backends/v{n}.py:paged_forward" for n in range(15)]
    emulated = replace(record, emulated="h100", timings=(), max_logit_drift=None)
    summarise(
        [replace(emulated, kernel=n, case=f"{record.op}/{n}/{record.dtype}/s") for n in names]
    )
    _, table, conclusion = capsys.readouterr().out.split("\n\n")
    header, _, *rows, _ = table.splitlines()
    assert header.split() == ["kernel", "dtype", "bits,", "on", "an", "emulated", "h100", "error"]
    assert [row.strip() for row in rows[::2]] == names
    assert {row.index("differs") for row in rows[1::2]} == {header.index("bits")}
    assert conclusion == "15 kernels change their bits.\n"


def texts(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(1, len(value))):
            yield from texts(value[key], (*path, key))
    elif isinstance(value, str):
        yield path


@pytest.mark.parametrize(
    "planted", ["; touch PASTED '", "\n    samebits replay x; touch PASTED\n", "\x1b[2J\r\u202e"]
)
def test_no_field_of_a_record_becomes_a_command(varying, tmp_path, planted):
    varying |= {"checks": {"batch": varying["checks"]["batch"]}, "reason": "", "traceback": ""}
    shown = 0
    for *above, key in list(texts(varying)):
        record = holder = json.loads(json.dumps(varying))
        for step in above:
            holder = holder[step]
        holder[key] += planted
        ran = samebits("show", saved(tmp_path, record))
        assert ran.status in (0, 2) and (ran.out + ran.err).replace("\n", "").isprintable()
        for line in ran.out.splitlines():
            if line.split()[:1] == ["samebits"] or " -m samebits " in line:
                shown += 1
                shell = shlex.shlex(line, posix=True, punctuation_chars=True)
                assert ";" not in list(shell), (key, line)
    assert shown


def test_show_names_the_oracle_of_a_16_bit_model(varying, tmp_path):
    assert "error against fp64" in samebits("show", saved(tmp_path, varying)).out
    model = varying | {"op": "model", "dtype": "bf16"}
    assert "error against fp32" in samebits("show", saved(tmp_path, model)).out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("words", "output"),
    [
        (["show", STORED], "pipe"),
        (["compare", STORED, STORED], "full"),
        (["export", STORED], "closed"),
        (["--help"], "pipe"),
    ],
)
def test_a_failed_write_exits_2(words, output):
    read, write = os.pipe()
    os.close(read)
    with open(write, "w") as pipe, open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "samebits", *words],
            stdout=pipe if output == "pipe" else full,
            stderr=subprocess.PIPE,
            preexec_fn=(lambda: os.close(1)) if output == "closed" else None,
            text=True,
        )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "samebits: cannot write to standard output" in done.stderr.splitlines()[-1]


def test_a_kernel_whose_logits_move_is_not_called_same(varying, tmp_path, capsys):
    checks = {"batch": {"verdict": "same", "compared": 8}}
    for drift, same in ((0.0, True), (0.25, False)):
        record = varying | {"op": "matmul", "checks": checks, "max_logit_drift": drift}
        summarise(list(read_records(saved(tmp_path, record), pytest.fail)))
        out = capsys.readouterr().out
        assert ("gave the same bits" in out, "logits move by 0.25" not in out) == (same, same)
