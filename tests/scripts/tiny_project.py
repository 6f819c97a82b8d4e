"""A throwaway copy of the project, with a tiny suite and a git history of its own."""

import os
import shutil
import sys

from made_records import ROOT, run

SUITE = """
op = "rmsnorm"
shape = "width=64"
kernel = ["torch", "portable"]
gpu_kernel = ["triton"]
dtype = "fp32"
check = ["rerun", "batch"]
device = "cpu"

[sweep]
batch = [1, 2, 8]
sizes = [1, 3]
reruns = 2
timed_batch = [1]
timed_prefill = [16]
timed_seconds = 0.005
"""
_FLAW = """

_invariant = rmsnorm


def rmsnorm(x, weight, eps):
    return _invariant(x, weight, eps) * (1 + 2**-23 * (len(x) > 3))
"""
_COPIED = ("src", "kernels", "suites", "benchmarks", "scripts")


def make_project(folder):
    """Returns the environment in which to run things there."""
    for name in _COPIED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "asv.conf.json", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    (folder / "benchmarks/suite.toml").write_text(SUITE)
    with (folder / "src/samebits/_core/busy.py").open("a") as file:
        file.write("Watch.read = lambda _: (0.0, False)  # whatever other tests are running\n")
    run("git", "init", "--quiet", "--initial-branch=main", cwd=folder)
    commit(folder, "Start")
    # pytest-benchmark saves nothing where it takes itself for a worker of xdist.
    dropped = "SAMEBITS", "PYTHONPATH", "PYTEST_XDIST"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    # asv keeps its list of machines in the home folder.
    (folder / ".asv").mkdir()
    return inherited | {"HOME": str(folder / ".asv"), "OMP_NUM_THREADS": "1"}


def commit(folder, message):
    run("git", "add", "--all", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", message, cwd=folder)


def break_invariance(folder):
    """Leaves `portable` accurate, but with other bits from 4 rows on."""
    with (folder / "kernels/samebits_kernels/portable/__init__.py").open("a") as file:
        file.write(_FLAW)
    commit(folder, "Break invariance")


def python(folder, environment, *arguments, check=True):
    return run(sys.executable, *arguments, cwd=folder, env=environment, check=check)
