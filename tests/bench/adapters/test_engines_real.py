"""The real packages, from $ENGINES or where .ci/install-engines puts them."""

import os
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize, pad

import samebits
from command_line import samebits as command
from samebits._bench.adapters.registry import find_kernel
from samebits._core.records.files import read_records
from samebits._core.records.record import with_verdict
from samebits_kernels import PagedBatch, portable

pytest.importorskip("triton")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
ROOT = Path(__file__).parents[3]
FOLDER = Path(os.environ.get("ENGINES", ROOT / ".venv" / "engines")).resolve()
RECORDS = list(read_records(ROOT / "results" / "engines-emulated-h100.jsonl", pytest.fail))
DIFFERING = [(r.op, r.kernel, check) for r in RECORDS for check in with_verdict(r, "differs")]


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    if not (FOLDER / "vllm").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/install-engines first")
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
    torch.manual_seed(0)


def plain(op, name):
    """Return the kernel as a function, with none of the harness around it."""
    kernel = find_kernel(op, name, "bf16")

    def call(*args, **options):
        with samebits.emulate("h100"), kernel.configured(), torch.no_grad():
            return kernel.call_site()(*args, **options)

    return call


def normal(*shape):
    return torch.randn(shape).bfloat16()


def attention_call(q, k, v, requests, parents=None):
    """Each request is (context, new tokens) of one and the same sequence."""

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32)

    contexts, counts = zip(*requests, strict=True)
    batch = PagedBatch(
        block_table=ints([range(len(k))] * len(requests)),
        query_start=ints([0, *accumulate(counts)]),
        kv_len=ints(contexts),
        max_query_len=max(counts),
        max_kv_len=max(contexts),
        parents=parents and ints(parents),
    )
    return torch.cat([q[context - new : context] for context, new in requests]), k, v, batch


def attention_pair(kernel, check):
    sequence = normal(288, 16, 16), normal(18, 16, 8, 16), normal(18, 16, 8, 16)

    def attend(*requests, parents=None):
        arguments = attention_call(*sequence, requests, parents)
        return kernel(*arguments, scale=0.25, window=None, softcap=None)

    return {
        "batch": lambda: (attend((70, 1))[0], attend(*[(70, 1)] * 17)[0]),
        "neighbours": lambda: (attend(*[(70, 1)] * 3)[0], attend((70, 1), (288, 1), (70, 33))[0]),
        "cache": lambda: (attend((70, 1))[0], attend((70, 70))[-1]),
        "chunk": lambda: (attend((70, 5)), attend((70, 70))[-5:]),
        "chain": lambda: (attend((256, 1))[0], attend((260, 5))[0]),
        "tree": lambda: (attend((68, 1))[0], attend((70, 3), parents=[-1, 0, 0])[0]),
    }[check]()


def linear_attention_pair(kernel, check):
    q, k = (normalize(torch.randn(1, 70, 1, 32), dim=-1).bfloat16() for _ in "qk")
    inputs = q, k, normal(1, 70, 1, 32), -torch.rand(1, 70, 1) / 8, torch.rand(1, 70, 1).bfloat16()
    first = torch.randn(1, 1, 32, 32)

    def last_token(*cuts):
        state = first
        for start, stop in zip((0, *cuts), cuts, strict=False):
            out, state = kernel(*(x[:, start:stop] for x in inputs), state)
        return out[:, -1]

    sides = {"cache": ([70], [69, 70]), "chunk": ([70], [33, 70]), "chain": ([2], [1, 2])}
    return [last_token(*cuts) for cuts in sides[check]]


def rmsnorm_pair(kernel, check):
    x, weight = normal(265, 128), normal(128)
    return {"batch": (kernel(x[:264], weight, 1e-5), kernel(x, weight, 1e-5)[:264])}[check]


def softmax_pair(kernel, check):
    x = normal(48, 2500)
    x[::2, 0] = 17  # a confident token, whose logprob shows the last bits of the sum
    padded = torch.stack([kernel(pad(x, (0, n), value=-torch.inf))[:, :2500] for n in (1, 1597)])
    return {"padding": (kernel(x).expand_as(padded), padded)}[check]


PAIRS = {"attention": attention_pair, "linear_attention": linear_attention_pair}
PAIRS |= {"rmsnorm": rmsnorm_pair, "softmax": softmax_pair, "log_softmax": softmax_pair}


def differs(op, name, check, draws):
    """Rounding to bf16 hides most changes of order, so one draw of the inputs may not show it."""
    return any(not torch.equal(*PAIRS[op](plain(op, name), check)) for _ in range(draws))


@pytest.mark.parametrize(("op", "name", "check"), DIFFERING)
def test_each_published_difference_shows_in_two_plain_calls(op, name, check):
    assert differs(op, name, check, draws=32)


@pytest.mark.parametrize(
    ("op", "name", "check"),
    [
        *(("attention", "vllm-invariant", check) for check in ("batch", "cache", "chain")),
        *(("attention", "sglang-invariant", check) for check in ("batch", "chunk")),
        ("rmsnorm", "vllm-invariant", "batch"),
    ],
)
def test_the_invariant_modes_agree_in_those_calls(op, name, check):
    assert not differs(op, name, check, draws=2 if op == "attention" else 32)


@pytest.mark.parametrize("name", ["vllm", "sglang", "sglang-invariant"])
def test_a_window_and_a_soft_cap_reach_the_engine(name):
    sequence = normal(288, 16, 16), normal(18, 16, 8, 16), normal(18, 16, 8, 16)
    arguments = attention_call(*sequence, [(270, 1), (200, 3), (100, 0)])
    options = {"scale": 0.25, "window": 7, "softcap": 1.0}
    out, expected = (
        f(*arguments, **options) for f in (plain("attention", name), portable.attention)
    )
    torch.testing.assert_close(out, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("op", "shape", "check", "verdicts"),
    [
        (
            "attention",
            "heads=2,kv_heads=1,head_dim=16,context=70",
            "cache",
            {"vllm": "differs", "vllm-invariant": "same", "sglang": "differs"},
        ),
        ("matmul", "k=256,n=64", "batch", {"vllm-invariant": "same"}),
    ],
)
def test_the_command_gives_the_known_answers(op, shape, check, verdicts, tmp_path):
    options = "--op", op, "--check", check, "--kernel", ",".join(verdicts)
    options += "--shape", shape
    ran = command("run", "engines", "--emulate", "h100", *options, "--out", tmp_path / "r.jsonl")
    assert ran.status == 0, ran.out + ran.err
    records = list(read_records(tmp_path / "r.jsonl", pytest.fail))
    assert {r.kernel: r.checks[check].verdict for r in records if r.accurate} == verdicts
