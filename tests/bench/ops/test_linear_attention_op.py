"""linear_attention: each check catches a flawed twin of our kernel in bf16, and ours passes."""

import itertools
import json
import os

import msgspec
import pytest
import torch

from samebits._bench.adapters.registry import kernel_names
from samebits._bench.harness.replay import replay
from samebits._bench.ops import make_op
from samebits._bench.ops.linear_attention import chunked
from samebits._bench.ops.sequences import Token
from samebits._core.suites.ops import OPS
from samebits._core.suites.schedule import Schedule
from samebits._core.suites.shapes import resolve_shape
from samebits._core.suites.suite import Selection, list_cases, load_suite
from samebits_kernels import cpu
from small import measured, verdicts

OP, SHAPE = "linear_attention", "heads=2,key_dim=16,value_dim=8,context=24"
CALLS = itertools.count()


def measure(kernel, checks=None, shape=SHAPE, **options):
    sweep = {"batch": (1, 2, 3), "sizes": (3,), "lengths": (5,), "drafts": (4,), "reruns": 4}
    return measured(OP, kernel, checks, shape=shape, realistic="fewer", **sweep | options)


def reordered_when(condition):
    """Only the sum q @ S changes its order, so the state is as it was and bf16 could hide it."""

    def kernel(q, k, v, g, beta, state):
        out, after = cpu.linear_attention(q, k, v, g, beta, state)
        if rows := condition(q, k, v, g, beta, state):
            other, _ = cpu.linear_attention(q.flip(3), k.flip(3), v, g, beta, state.flip(2))
            rows = rows if isinstance(rows, slice) else slice(None)
            out[rows] = other[rows]
        return out, after

    return kernel


def state_in_16_bits(*args):
    out, state = cpu.linear_attention(*args)
    return out, state.bfloat16().float()


def padding_decays(q, k, v, g, beta, state):
    return cpu.linear_attention(q, k, v, g.clamp_max(-1e-4), beta, state)


def chunks_by_batch(q, k, v, g, beta, state):
    """A call is cut in two when the batch is too small to fill the device."""
    cut, outs = (q.shape[1] + 1) // 2 if len(q) < 3 else q.shape[1], []
    for part in (slice(cut), slice(cut, None))[: 1 + (cut < q.shape[1])]:
        operands = [x if x is None else x[:, part] for x in (q, k, v, g, beta)]
        out, state = chunked(*operands, state)
        outs.append(out)
    return torch.cat(outs, 1), state


def by_process(*args):
    is_child = os.environ.get("FIRST_PROCESS") != str(os.getpid())
    return reordered_when(lambda *_: is_child)(*args)


FLAWS = [
    ("rerun", reordered_when(lambda *_: next(CALLS) % 7 == 6), "between identical calls"),
    ("process", by_process, "in a fresh process"),
    ("threads", reordered_when(lambda *_: torch.get_num_threads() > 1), "from 1 thread to 2"),
    ("layout", reordered_when(lambda *args: not args[5].is_contiguous()), "when state has"),
    ("batch", reordered_when(lambda q, *_: len(q) > 2), "when B goes from 2 to 3"),
    ("batch", chunks_by_batch, "when B goes from 2 to 3"),
    ("position", reordered_when(lambda q, *_: slice(2, None)), "are rotated"),
    ("neighbours", reordered_when(lambda *args: args[5].isnan().any()), "beside it are NaN"),
    ("padding", padding_decays, "when 1 masked entry is added"),
    ("cache", state_in_16_bits, "decoded with a cache"),
    ("chunk", state_in_16_bits, "is cut into chunks of 2"),
    ("chunk", reordered_when(lambda q, *_: q.shape[1] > 16), "a prefill of 17 tokens"),
    ("chain", reordered_when(lambda q, *_: 1 < q.shape[1] < 8), "verified at once"),
]


@pytest.mark.parametrize(("check", "kernel", "cause"), FLAWS)
def test_a_flaw_is_caught(check, kernel, cause, monkeypatch):
    monkeypatch.setenv("FIRST_PROCESS", str(os.getpid()))
    record = measure(kernel, [check])
    assert verdicts(record) == {check: "differs"}
    assert cause in record.checks[check].witness.text


def test_every_check_has_a_flaw():
    assert {check for check, *_ in FLAWS} == {*OPS[OP].checks} - {"graph"}


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("cpu", "bf16"), pytest.param("portable", "fp16", marks=pytest.mark.slow)]
)
def test_ours_keeps_its_claims(kernel, dtype):
    record = measure(kernel, dtype=dtype, reruns=1)
    assert {name for name, verdict in verdicts(record).items() if verdict != "same"} == {"graph"}
    assert record.accurate and set(record.claims) == set(record.checks)


def test_torchs_decode_differs_from_its_prefill_and_both_are_right():
    record = measure("torch", ["cache", "chain"], dtype="fp32", shape=SHAPE.replace("24", "70"))
    assert verdicts(record) == {"cache": "differs", "chain": "differs"} and record.accurate


def last_state_of_mamba(q, k, v, g, beta, state):
    out, state = cpu.linear_attention(q, k, v, g, beta, state)
    return out, state * (1 + 2**-23 * (beta is None and len(q) > 2))


def test_mamba_and_the_last_state_are_tried_and_the_witness_replays():
    witness = measure(last_state_of_mamba, ["batch"]).checks["batch"].witness
    assert witness.text.startswith("the state at token ") and witness.case.endswith("mamba=1")
    sides = (msgspec.convert(side, Schedule) for side in (witness.base, witness.other))
    again = replay(witness.case, "batch", *sides, "cpu", witness.inputs).mismatch
    assert (again.output, again.values) == ("the state", witness.values)


def test_a_kernel_may_decline_mamba():
    def delta_only(q, k, v, g, beta, state):
        if beta is None:
            raise NotImplementedError
        return cpu.linear_attention(q, k, v, g, beta, state)

    result = measure(delta_only, ["cache"]).checks["cache"]
    assert result.verdict == "same" and result.declined


@pytest.mark.parametrize(
    "wrong",
    [
        lambda q, k, v, g, beta, state: cpu.linear_attention(q, k, v, g, None, state),
        lambda q, k, v, g, beta, state: cpu.linear_attention(q, k, v, g * 0.9, beta, state),
        lambda q, k, v, g, beta, state: cpu.linear_attention(q, k, v, g, beta, state * 0),
        lambda *args: (cpu.linear_attention(*args)[0], args[5].clone()),
    ],
)
def test_a_wrong_answer_fails(wrong):
    assert measure(wrong, ["rerun"], reruns=1).accurate is False


@pytest.mark.parametrize("rule", ["", ",mamba=1"])
def test_the_reference_is_the_recurrence(rule):
    op = make_op(OP, resolve_shape(OP, SHAPE + rule), "fp32", torch.device("cpu"))
    q, k, v, g, beta, state = (x.double() for x in op._pools["realistic"])
    exact, state = [], state[0]
    for t in range(70):
        state = state * g[t, :, None, None].exp()
        u = v[t] if rule else beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * u[:, None]
        exact.append(torch.einsum("hk,hkv->hv", q[t], state).flatten())
    reference = op.reference([Token(0, t) for t in range(70)], "fp64")
    torch.testing.assert_close(reference, torch.stack(exact), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3_next", (32, 128, 128)),
        ("qwen3_5", (32, 128, 128)),
        ("mamba2", (128, 128, 64, 1)),
        ("nemotron_h", (128, 128, 64, 1)),
        ("granitemoehybrid", (128, 256, 64, 1)),
        ("falcon_h1", (128, 256, 8, 1)),
    ],
)
@pytest.mark.slow
def test_a_hybrids_config_is_a_shape(family, sizes, tmp_path):
    config = pytest.importorskip("transformers").AutoConfig.for_model(family).to_dict()
    config |= {"mamba_d_head": "auto"} if family == "falcon_h1" else {}
    (tmp_path / "config.json").write_text(json.dumps(config, default=str))
    shape = resolve_shape(OP, tmp_path)
    assert tuple(size for key, size in shape.items if key != "context") == sizes
    if family == "qwen3_next":
        preset = resolve_shape(OP, "qwen3-next").model
        assert vars(shape.model) | {"name": preset.name} == vars(preset)


def test_a_model_without_such_layers_leaves_the_op_out_unless_it_was_named():
    def ops(**chosen):
        cases = list_cases(load_suite("quick"), Selection(**chosen), False, kernel_names)
        return {case.op for case in cases}

    assert ops(shape=["qwen3-next"]) - ops(shape=["llama-3-8b"]) == {OP}
    with pytest.raises(ValueError, match="llama-3-8b has no gated delta rule"):
        ops(shape=["llama-3-8b"], op=[OP])
