"""`invariant` on the Triton kernels, under emulation. torch's own ops still run on the CPU."""

import pytest
import torch

import samebits
from samebits._hf.paths import no_cache
from samebits_kernels import _dispatch
from tiny_models import TEXTS, differing_checks, tiny_model


@pytest.mark.slow
def test_windows_caps_padding_and_trees_reach_the_triton_kernels(emulation, monkeypatch):
    from samebits._bench.emulator import watching_launches
    from samebits_kernels import triton

    monkeypatch.setattr(_dispatch, "triton_kernels", lambda _: triton)
    model = tiny_model("gemma2", hidden_size=32, intermediate_size=32, head_dim=16)
    stock = [row.logits for row in no_cache(model, TEXTS)]
    with samebits.invariant(model) as block, watching_launches() as launches:
        assert differing_checks(model, ["cache", "batch", "tree"]) == []
        logits = [row.logits for row in no_cache(model, TEXTS)]
    torch.testing.assert_close(logits, stock, atol=3e-5, rtol=0)
    assert not block.uncovered, block
    for op in ("matmul", "attention"):
        assert any(op in launch.kernel for launch in launches)
