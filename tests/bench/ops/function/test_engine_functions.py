"""What engines really have, each with a twin that changes its order past four rows."""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from function_testing import check, differing, normal, past, steady, total, verdicts

Routed = namedtuple("Routed", "weights experts")


@dataclass(frozen=True, slots=True)
class Packed:
    nibbles: torch.Tensor
    scales: torch.Tensor


def linear(x, weight, flip):
    return total(x.float()[:, None] * weight.float(), flip)


def swiglu(flips, x, gate, up):
    a, b = linear(x, gate, flips(x)), linear(x, up, False)
    return (a / (1 + a.abs()) * b).to(x.dtype)


def rope(flips, q, positions, table):
    cos, sin = table[positions].float()[:, None].unbind(-1)
    a, b = q.float().chunk(2, -1)
    first = (a - b * sin / cos) * cos if flips(q) else a * cos - b * sin
    q.copy_(torch.cat([first, b * cos + a * sin], -1))
    return q


def complex_rope(flips, q, turns):
    return total(q * turns.real, flips(q)).to(q.dtype), turns.conj()


def logsumexp(flips, x):
    return total(x.double().exp(), flips(x)).double().log().to(x.dtype)


def router(flips, x, weight, k, options):
    top = linear(x, weight, flips(x)).topk(k)
    return Routed(top.values * options["gain"], top.indices), None


def int4(flips, x, packed):
    weight = torch.cat([packed.nibbles & 15, packed.nibbles >> 4], 1).float() - 8
    return linear(x, weight * packed.scales, flips(x)).to(x.dtype)


def sinks(flips, q, k, v, sink, mask):
    scores = (total(q[:, :, None].float() * k.float()) + mask[:, None]).double().exp().float()
    mass = total(scores, flips(q)) + sink.float()
    out = total(scores[:, :, None] * v.float().transpose(2, 3)) / mass[..., None]
    return {"out": out.to(q.dtype), "lse": mass.double().log().float()}


def quantise(flips, x, out, scales):
    scales.copy_(total(x.abs(), flips(x)))
    out.copy_(x.float() / scales[:, None] * 100)


def w8a8(flips, x, weight):
    values, scales = x
    return linear(values.float() * scales, weight.dequantize(), flips(values)).to(scales.dtype)


def embed(flips, ids, table):
    return total(table[ids], flips(ids)).to(table.dtype)


def integers(high, *shape, dtype=torch.int64):
    return (normal(*shape, dtype=torch.float32).abs() * 1000).long().remainder(high).to(dtype)


def _qint8():
    return torch.quantize_per_tensor(normal(5, 16, dtype=torch.float32), 0.03, 0, torch.qint8)


FP8 = torch.float8_e4m3fn
MASK = torch.tensor([0, 0, 0, 0, 0, -torch.inf])
CASES = {
    swiglu: lambda b: ((normal(b, 16), normal(6, 16), normal(6, 16, seed=1)), {}),
    rope: lambda b: (
        (normal(b, 2, 8), integers(20, b), normal(20, 4, 2)),
        {"batched": (0, 1), "mutates": (0,)},
    ),
    complex_rope: lambda b: (
        (normal(b, 16), normal(b, 16, dtype=torch.complex64, seed=1)),
        {"batched": (0, 1)},
    ),
    logsumexp: lambda b: ((normal(b, 24),), {}),
    router: lambda b: ((normal(b, 16), normal(6, 16), 2, {"gain": 1.5}), {}),
    int4: lambda b: (
        (normal(b, 16), Packed(integers(256, 5, 8, dtype=torch.uint8), normal(5, 1))),
        {},
    ),
    sinks: lambda b: (
        (normal(b, 2, 4), *normal(2, b, 2, 6, 4), normal(2).abs(), MASK.expand(b, 6)),
        {"batched": (0, 1, 2, 4)},
    ),
    quantise: lambda b: (
        (normal(b, 16), torch.zeros(b, 16, dtype=FP8), torch.zeros(b)),
        {"batched": (0, 1, 2), "mutates": (1, 2)},
    ),
    w8a8: lambda b: (((integers(99, b, 16, dtype=torch.int8), normal(b, 1)), _qint8()), {}),
    embed: lambda b: ((integers(9, b, 3), normal(9, 16)), {}),
}


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("fn", CASES)
def test_it_is_same_and_its_twin_is_caught(fn):
    args, options = CASES[fn](3)
    record = check(partial(fn, steady), *args, **options)
    assert verdicts(record) == {
        **dict.fromkeys(["rerun", "threads", "layout", "batch", "position", "neighbours"], "same"),
        **dict.fromkeys(["graph", "variants"], "skipped"),
    }
    assert (record.accurate, record.checks["layout"].declined) == (None, 0)
    args, options = CASES[fn](1)
    twin = check(partial(fn, past(4)), *args, **options, checks=["batch", "rerun"])
    assert differing(twin) == {"batch"}
    assert "when M goes from 4 to 5" in twin.checks["batch"].witness.text
