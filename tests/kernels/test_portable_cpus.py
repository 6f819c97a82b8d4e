"""The portable kernels keep their claims on the code paths that other CPUs take."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
PROPERTIES = ("tests/kernels/test_properties.py", "-k", "portable")
CLAIMS = "tests/bench/checks/test_checks.py::test_portable_keeps_its_claims"


def run_tests(variables, *tests):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("threads", ["1", "2"])
def test_avx2(threads):
    claims = [CLAIMS] if threads == "2" else []
    run_tests(AVX2 | {"OMP_NUM_THREADS": threads}, *PROPERTIES, *claims)


@pytest.mark.slow
def test_no_vector_instructions():
    run_tests({"ATEN_CPU_CAPABILITY": "default"}, *PROPERTIES)
