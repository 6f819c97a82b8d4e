"""Runs the Triton kernels' tests in the interpreter, which checks algorithms but not compilers.

The mode is fixed when triton is imported, so this takes a process of its own.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

HERE = Path(__file__).parent


def passes_in_the_interpreter(*arguments, gpu="h100"):
    """Returns the number of tests that passed, if none failed."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    env = os.environ | {"TRITON_INTERPRET": "1", "EMULATE": gpu}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return int(re.search(r"(\d+) passed", done.stdout)[1])


def test_the_kernels():
    assert passes_in_the_interpreter("-m", "not slow", *HERE.glob("test_triton_*_gpu.py")) > 100


@pytest.mark.slow
def test_the_harness_and_the_tuner_on_the_kernels():
    assert passes_in_the_interpreter("-m", "slow", *HERE.glob("test_triton_*_gpu.py")) > 5


@pytest.mark.slow
def test_attention_on_a_tensor_core_with_shorter_steps():
    chosen = "bf16 and (match_one_prefill or expose_a_prefill)"
    file = HERE / "test_triton_attention_gpu.py"
    assert passes_in_the_interpreter(file, "-k", chosen, gpu="a100") >= 2
