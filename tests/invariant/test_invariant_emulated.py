"""`invariant` on the Triton kernels, in the interpreter. It shows the wiring, not a GPU's bits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import torch
from tiny_models import TEXTS, differing_checks, tiny_model

import samebits
from samebits._hf.paths import no_cache
from samebits_kernels import _routed, triton

emulation = samebits.emulate("h100")
emulation.__enter__()
_routed.triton_kernels = lambda _: triton
_routed._compiled = lambda name, real=_routed._compiled: name == "_activations" and real(name)

model = tiny_model("gemma2", hidden_size=32, intermediate_size=32, head_dim=16)
stock = [row.logits for row in no_cache(model, TEXTS)]
with samebits.invariant(model) as block:
    assert differing_checks(model, ["cache", "batch", "tree"]) == []
    found = [row.logits for row in no_cache(model, TEXTS)]
torch.testing.assert_close(found, stock, atol=3e-5, rtol=0)
assert not block.uncovered, block
"""


@pytest.mark.slow
def test_windows_caps_padding_and_trees_reach_the_triton_kernels():
    pytest.importorskip("triton")
    folders = [*sys.path, str(Path(__file__).parents[1] / "kernels")]
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(folders)}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
