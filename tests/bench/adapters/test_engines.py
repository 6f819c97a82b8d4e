"""How the engines' packages are loaded, tried on small imitations of Liger, and the table."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import samebits
from command_line import samebits as command
from samebits._bench.adapters.engines import KERNELS, engine
from samebits._core.records.files import read_records

ROOT = Path(__file__).parents[3]
RECORDS = ROOT / "results" / "engines-emulated-h100.jsonl"
SOFTMAX = """
import os
os.environ["SET_BY_THE_ENGINE"] = "1"

class LigerSoftmaxFunction:
    def apply(x):
        from liger_kernel.ops.late import softmax
        return softmax(x)
"""


@pytest.fixture
def liger(tmp_path, monkeypatch):
    """Return the folder of a package `liger_kernel.ops`, whose parent must never be run."""
    pytest.importorskip("triton")
    ops, info = tmp_path / "liger_kernel" / "ops", tmp_path / "liger_kernel-9.9.dist-info"
    ops.mkdir(parents=True)
    info.mkdir()
    (info / "METADATA").write_text("Name: liger-kernel\nVersion: 9.9\n")
    (ops.parent / "__init__.py").write_text("raise SystemExit('the package was started')")
    (ops / "softmax.py").write_text(SOFTMAX)
    (ops / "late.py").write_text("softmax = lambda x: x.double().softmax(-1).to(x.dtype)")
    monkeypatch.syspath_prepend(tmp_path)
    yield ops
    for cached in (engine._modules, engine._prepare, engine._resolve):
        cached.cache_clear()


def measured():
    from samebits._bench.adapters.registry import find_kernel, kernel_names
    from samebits._bench.harness.case import Run, measure
    from samebits._core.suites.suite import Selection, list_cases, load_suite
    from samebits._report.record import worded

    chosen = Selection(op=["softmax"], kernel=["liger"], shape=["width=64"], check=["rerun"])
    (case,) = list_cases(load_suite("engines"), chosen, True, kernel_names)
    with samebits.emulate("h100"):
        kernel = find_kernel(case.op, case.kernel, case.dtype)
        return worded(measure(case, kernel, Run(torch.device("cpu"), None)))


def test_an_engine_leaves_nothing_behind(liger, monkeypatch):
    imported_by_the_user = type(sys)("liger_kernel.chunked_loss")
    monkeypatch.setitem(sys.modules, "liger_kernel.chunked_loss", imported_by_the_user)
    record = measured()
    assert (record.checks["rerun"].verdict, record.kernel_version) == ("same", "liger-kernel 9.9")
    assert "SET_BY_THE_ENGINE" not in os.environ
    left = [module for name, module in sys.modules.items() if name.startswith("liger_kernel")]
    assert left == [imported_by_the_user]


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("softmax.py", "import a_new_dependency", "a_new_dependency"),
        ("softmax.py", "class Renamed: ...", "LigerSoftmaxFunction"),
        ("late.py", "def softmax(x, dim): ...", "dim"),
        ("late.py", "from liger_kernel import softmax", "liger_kernel.softmax, which is not"),
    ],
)
def test_a_release_that_we_cannot_drive_is_skipped(liger, file, text, reason):
    (liger / file).write_text(text)
    record = measured()
    assert record.status == "skipped"
    assert "samebits cannot drive liger-kernel 9.9" in record.reason and reason in record.reason


def test_list_says_what_to_install_and_imports_no_engine(liger, monkeypatch):
    monkeypatch.setattr(engine, "installed_version", lambda name: None)
    ran = command("list")
    assert ran.status == 0 and "pip install --no-deps fla-core" in ran.words
    assert not {"vllm", "sglang", "liger_kernel", "fla"} & sys.modules.keys()


def test_the_published_table_is_that_of_the_records():
    script = [sys.executable, ROOT / "scripts" / "engines-table", RECORDS]
    table = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    pages = [page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))]
    showing = [text for text in pages if table.splitlines()[0] in text]
    assert showing and all(f"\n\n{table}\n" in text for text in showing)


def test_the_records_hold_every_kernel_at_its_pinned_release():
    records, pins = list(read_records(RECORDS, pytest.fail)), ROOT / ".ci" / "install-engines"
    assert {(r.op, r.kernel) for r in records} == {(k.op, k.name) for k in KERNELS}
    assert all(record.accurate for record in records)
    assert all(r.kernel_version.replace(" ", "==") in pins.read_text() for r in records)
