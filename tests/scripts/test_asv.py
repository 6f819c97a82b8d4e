import json
import math
import re
import sysconfig

import pytest
from msgspec.structs import replace
from tiny_project import break_invariance, commit, make_project, python

from made_records import ROOT, SAME, record, run, timings
from samebits._core.records.record import METHOD


def test_the_version_follows_the_method_and_the_sweeps_and_not_the_source(tmp_path):
    environment = make_project(tmp_path) | {"PYTHONPATH": "benchmarks"}
    code = "import asv_suite.cases as c; print(c.Bits.version, 'torch' in c.sys.modules)"
    versions = [python(tmp_path, environment, "-c", code).stdout]
    assert versions[0].endswith("False\n")

    def changes(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new, 1))
        versions.append(python(tmp_path, environment, "-c", code).stdout)
        return versions[-1] != versions[-2]

    (tmp_path / "src/samebits/_core/draws.py").unlink()
    assert not changes("benchmarks/suite.toml", '"torch", ', "")
    assert changes("src/samebits/_core/records/record.py", "Method(bits=", "Method(bits=1")
    assert changes("benchmarks/suite.toml", "[1, 2, 8]", "[1, 2, 9]")


def test_asv_gets_no_figure_from_a_busy_machine_or_a_check_that_was_barely_tried(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from asv_suite.cases import Bits, Time

    def measured(benchmark, **fields):
        benchmark.setup({"case": record(method=METHOD, **fields)}, "case")
        return benchmark

    assert measured(Time()).track_verify(None, None) == pytest.approx(4e-3)
    assert math.isnan(measured(Time(), timings=timings(disturbed=True)).track_verify(None, None))
    assert measured(Bits()).track_differing_checks(None, None) == 0
    with pytest.raises(NotImplementedError, match="too little"):
        measured(Bits(), checks={"batch": replace(SAME, trials=9, declined=8)})


def asv_in(folder, environment):
    """asv builds and installs each commit itself. Only the dependencies are borrowed from here."""
    config = json.loads((folder / "asv.conf.json").read_text()) | {"matrix": {}}
    link = f"{{env_dir}}/lib/python{sysconfig.get_python_version()}/site-packages/borrowed.pth"
    borrow = f"open('{link}', 'w').write('{sysconfig.get_path('purelib')}')"
    config["install_command"].append(f'python -c "{borrow}"')
    (folder / "asv.conf.json").write_text(json.dumps(config))

    def asv(*arguments, check=True):
        return python(folder, environment, "-m", "asv", *arguments, check=check)

    asv("machine", "--yes")
    return asv


@pytest.mark.slow
def test_an_older_commit_may_have_other_modules_kernels_and_methods(tmp_path):
    environment = make_project(tmp_path)
    for path in tmp_path.glob("src/**/*.py"):
        path.write_text(path.read_text().replace("samebits._core.records", "samebits._core.stored"))
    (tmp_path / "src/samebits/_core/records").rename(tmp_path / "src/samebits/_core/stored")
    registry = tmp_path / "src/samebits/_bench/adapters/registry.py"
    unknown = 'known("kernel", written.replace("portable", "unknown"),'
    registry.write_text(registry.read_text().replace('known("kernel", written,', unknown))
    stored = tmp_path / "src/samebits/_core/stored/record.py"
    stored.write_text(stored.read_text().replace("Method(bits=", "Method(bits=1"))
    commit(tmp_path, "As it once was")
    run("git", "checkout", "HEAD^", "--", "src", "benchmarks", cwd=tmp_path)

    asv_in(tmp_path, environment)("run", "-e", "--bench", "track_decode|fp64", "HEAD^!")
    [path] = tmp_path.glob(".asv/results/*/*-virtualenv*.json")
    results = json.loads(path.read_text())["results"]
    (torch, portable, _), errors = (
        results["cases.Time.track_decode"][0],
        results["cases.Accuracy.track_fp64_error"][0],
    )
    assert torch > 0 and all(map(math.isnan, [portable, *errors]))


FUNCTIONS = """
device = "cpu"
sweep = { batch = [1, 2, 9], sizes = [1], reruns = 2, threads = [2], timed_seconds = 0.005 }
[[case]]
op = "function"
kernel = ["mine:steady", "mine:switching"]
dtype = "fp32"
"""
MINE = """
import torch
def steady(): return dict(fn=lambda x: x * 3, args=(torch.randn(2, 8),))
def switching(): return steady() | {"fn": lambda x: x * 3 * (1 + 2**-23 * (len(x) > 4))}
"""


@pytest.mark.slow
def test_asv_tracks_the_functions_of_a_suite_file(tmp_path):
    environment = make_project(tmp_path) | {"SAMEBITS_SUITE": "own/suite.toml"}
    (tmp_path / "own").mkdir()
    (tmp_path / "own/suite.toml").write_text(FUNCTIONS)
    (tmp_path / "own/mine.py").write_text(MINE)
    here = ["--python=same", "--set-commit-hash", "HEAD"]
    asv_in(tmp_path, environment)("run", "-e", "--bench", "differing_checks|decode", *here)
    [path] = tmp_path.glob(".asv/results/*/*-existing*.json")
    results = json.loads(path.read_text())["results"]
    steady, switching = results["cases.Bits.track_differing_checks"][0]
    assert steady == 0 < switching
    assert all(seconds > 0 for seconds in results["cases.Time.track_decode"][0])


@pytest.mark.slow
def test_asv_continuous_flags_the_commit_that_breaks_invariance(tmp_path):
    environment = make_project(tmp_path)
    break_invariance(tmp_path)
    asv = asv_in(tmp_path, environment)
    done = asv("continuous", "-e", "--bench", "Bits.track_differing", "HEAD^", "HEAD", check=False)
    worse = re.findall(r"\| \+ .*?(track_\w+)\('rmsnorm/(\w+)/", done.stdout)
    assert set(worse) == {(f"track_differing_{n}", "portable") for n in ("checks", "share")}, (
        done.stdout
    )
    assert done.returncode == 1
