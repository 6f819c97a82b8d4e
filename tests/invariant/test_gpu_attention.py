"""The GPU's path for attention, without a GPU: its plans, and how much work they take."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from samebits._core.bits import same_bits
from samebits_kernels import _dense, _dispatch, cpu
from samebits_kernels._dense import Mask, paged

LENGTH, WINDOW = 40, 9
SLOTS = torch.arange(LENGTH)
CAUSAL = SLOTS[:, None] >= SLOTS
BAND = CAUSAL & (SLOTS[:, None] - WINDOW < SLOTS)
REAL = torch.stack([SLOTS >= 0, SLOTS >= 7])
POSITIONS = (REAL.cumsum(1) - 1).clamp_min(0)
DOCUMENT = SLOTS // 15


def operands():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, LENGTH, 8, generator=generator) for heads in (4, 2, 2)]


@pytest.mark.parametrize("block", [_dense.MASK_BLOCK, 300])
@pytest.mark.parametrize(
    ("mask", "requests"),
    [
        (Mask(causal=True), 2),
        (Mask.of(CAUSAL & REAL[:, None, None]), 2),
        (Mask.of(BAND & REAL[:, None, None], WINDOW, POSITIONS), 2),
        (
            Mask.of((BAND & (DOCUMENT[:, None] == DOCUMENT))[None, None], WINDOW, SLOTS[None] % 15),
            6,
        ),
        (Mask.of(CAUSAL[None, None], WINDOW, POSITIONS), 2),
        (Mask.of(BAND[None, None]), 64),
        (Mask.of(REAL[:, None, None]), 80),
    ],
    ids=["causal", "padded", "window", "packed", "window-not-applied", "band", "bidirectional"],
)
def test_a_plan_reads_the_cache_in_place_and_sees_what_the_mask_sees(
    mask, requests, block, monkeypatch
):
    (q, k, v), _ = operands(), mask.plans.clear()
    expected = _dispatch.attention(q, k, v, mask).transpose(1, 2).flatten(0, 1)
    monkeypatch.setattr(_dense, "MASK_BLOCK", block)
    packed, k_cache, v_cache, (batch, kept, window) = paged(q, k, v, mask)
    assert (k_cache.data_ptr(), v_cache.data_ptr()) == (k.data_ptr(), v.data_ptr())
    assert len(batch.kv_len) == requests
    out = cpu.attention(packed, k_cache, v_cache, batch, window=window)
    assert same_bits(out, expected if kept is None else expected[kept])


def test_a_window_keeps_a_keys_place_in_its_request_once_the_cache_has_dropped_the_first_keys():
    q, k, v = (x[:, :, -count:] for x, count in zip(operands(), (1, WINDOW, WINDOW), strict=True))
    mask = Mask.of(torch.ones(1, 1, 1, WINDOW, dtype=torch.bool), WINDOW, POSITIONS[:, -1:])
    assert paged(q, k, v, mask)[3].batch.kv_len.tolist() == [40, 33]


COUNTING = """
import json, torch
from samebits._invariant.block import covering
from samebits_kernels import _dense, triton
from stand_in_tensors import context
from tiny_models import tiny_model
import stand_in_tensors

counts = dict.fromkeys(["waits", "ops", "to_cpu", "attention", "requests", "largest"], 0)
wait, dispatch = context.wait, stand_in_tensors._dispatch

def counted_wait():
    counts["waits"] += 1
    wait()

def counted_dispatch(op, args, kwargs):
    out = dispatch(op, args, kwargs)
    counts["ops"] += not op.is_view
    if isinstance(out, torch.Tensor):
        counts["to_cpu"] += not out.is_cuda and out.is_floating_point()
        if out.is_cuda and not out.is_floating_point() and not op.is_view:
            counts["largest"] = max(counts["largest"], out.numel())
    return out

def attention(q, k, v, batch, **options):
    counts["attention"] += 1
    counts["requests"] = max(counts["requests"], len(batch.kv_len))
    return q.clone()

context.wait, stand_in_tensors._dispatch = counted_wait, counted_dispatch
# Only the host's work is counted here, so the kernels need not run.
triton.attention, triton.rmsnorm = attention, lambda x, *_: x.clone()
triton.matmul = lambda a, b: a.new_zeros(len(a), b.shape[1])
_dense.MASK_BLOCK = 2**14
results = {}
for name, layers in (("mistral", 1), ("mistral", 3), ("bloom", 1)):
    model = tiny_model(name, device="cuda", num_hidden_layers=layers, sliding_window=64)
    ids = torch.ones(2, 257 if name == "mistral" else 9, dtype=torch.long)
    ids[0, :3] = 0
    ids = ids.cuda()
    prompt, token = ids[:, :-1], ids[:, -1:]
    with torch.no_grad(), covering(model, ["matmul", "attention", "norm"]):  # with no self-test
        cache = model(prompt, attention_mask=prompt).past_key_values  # it uploads in each layer
        calls = {"prefill": (prompt, prompt, None), "decode": (token, ids, cache)}
        for phase, (fed, mask, past) in calls.items():
            counts.update(dict.fromkeys(counts, 0))
            model(fed, attention_mask=mask, past_key_values=past, use_cache=past is not None)
            results[f"{name} {layers} {phase}"] = dict(counts)
print(json.dumps(results))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
def test_planning_does_not_grow_with_the_layers_and_nothing_moves_to_the_cpu():
    folders = [str(Path(__file__).parents[1] / "stand_in_cuda"), *sys.path]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run([sys.executable, "-c", COUNTING], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = json.loads(done.stdout)
    assert not any(count["to_cpu"] for count in counts.values())
    for phase in ("prefill", "decode"):
        one, three = (counts[f"mistral {layers} {phase}"] for layers in (1, 3))
        assert one["waits"] == three["waits"] and (one["attention"], three["attention"]) == (1, 3)
        assert three["requests"] == 2 and three["largest"] < 2 * 256 * 256 / 4
        assert three["ops"] - one["ops"] <= 2 * 32
