"""Made-up records, for testing what reads them."""

import itertools
import subprocess
from pathlib import Path

import msgspec
from msgspec.structs import replace

from samebits._core.records.model import Decoding, Divergence, Drafting
from samebits._core.records.record import Accuracy, CheckResult, Env, Record, Timing, Witness
from samebits._core.records.server import Server
from samebits._core.suites.ops import checks_of
from samebits._core.suites.selection import Selected

ROOT = Path(__file__).parents[2]
HOSTILE = "=1+1 </script><img src=x onerror=alert(1)> `a` **b** [c](d) | @e {{7*7}} %{x}"

ENV = Env(
    device_type="cpu",
    device_name="Some CPU",
    torch="2.11.0",
    triton="3.6.0",
    cuda=None,
    driver=None,
    cpu="Some CPU",
    cpu_capability="AVX2",
    threads=2,
    flags={"onednn": "True"},
    python="3.11.7",
    samebits="0.1.0",
    commit="abc",
    time="2026-01-01T02:00:00.000+00:00",
)
OPS = ("matmul", "softmax", "rmsnorm", "attention")
H100 = {"device_type": "cuda", "device_name": "NVIDIA H100"}
A100 = {"device_type": "cuda", "device_name": "NVIDIA A100"}
ACCURACY = Accuracy(precision="bf16", torch_error=0.002, bound=0.008, nonfinite=0, worst="count=8")
WITNESS = Witness(
    text="row 0 changes when M goes from 3 to 4",
    inputs="sensitive",
    base={"batch": 3},
    other={"batch": 4},
    column=7,
    values=("0.5", "0.25"),
    case="matmul/mine/bf16/k=8,n=8",
    command="echo never offered",
)
COMMAND = "samebits replay matmul/mine/bf16/k=8,n=8 batch batch=3 batch=4 --device cpu"
NIGHTLY = Selected(suite="nightly")
SAME = CheckResult(verdict="same", compared=100, max_abs=0.0, max_ulp=0, sizes=(2, 4), digest="aa")
DIFFERS = replace(SAME, verdict="differs", differing=25, max_abs=0.25, digest="bb", witness=WITNESS)
SKIPPED = CheckResult(verdict="skipped", reason="the kernel declined")


VARIES = {"checks": {"batch": DIFFERS}}
BROKEN = VARIES | {"claims": ("batch",)}


def timings(seconds=1e-3, vs_torch=0.5, **fields):
    fields = {"spread": 0.02, "samples": 50, "unit": "TFLOP/s", "waited": 0.0} | fields
    return tuple(
        Timing(
            label=f"{phase} M={size}",
            phase=phase,
            size=size,
            seconds=seconds * size**0.5,
            throughput=size**0.5 / seconds / 1e3,
            vs_torch=vs_torch,
            **fields,
        )
        for phase, size in [("decode", 1), ("decode", 4), ("verify", 16), ("prefill", 256)]
    )


def record(
    kernel="mine", op="matmul", dtype="bf16", day=1, env=None, checks=None, k=8, hour=2, **fields
):
    """A case that passes every check on the given day. `checks` and `env` hold the exceptions."""
    time = f"2026-{1 + (day - 1) // 28:02}-{1 + (day - 1) % 28:02}T{hour:02}:00:00.000+00:00"
    results = dict.fromkeys(checks_of(op), SAME) | (checks or {})
    made = Record(
        format=1,
        case=f"{op}/{kernel}/{dtype}/k={k},n=8",
        op=op,
        kernel=kernel,
        dtype=dtype,
        shape={"k": k, "n": 8},
        run=f"night-{day}",
        selected=NIGHTLY,
        machine="box",
        status="ok",
        checks={name: result for name, result in results.items() if result},
        accurate=True,
        error=0.002,
        accuracy=ACCURACY,
        max_logit_drift=0.0,
        input_digest="11",
        output_digest="22",
        timings=timings(vs_torch=1.0 if kernel == "torch" else 0.5),
        env=replace(ENV, **({"time": time} | (env or {}))),
    )
    return replace(made, **fields)


def unmeasured(status, *args, reason="out of luck", **fields):
    nothing = dict.fromkeys(
        ["accurate", "error", "accuracy", "max_logit_drift", "input_digest", "output_digest"]
    )
    made = record(*args, status=status, reason=reason, **fields | nothing | {"timings": ()})
    return replace(made, checks={})


def night(day, edits=None, kernels=("torch", "portable"), ops=OPS, **fields):
    """Every kernel of every op in two dtypes. `edits` holds more fields for "op/kernel/dtype", or
    for a part of that."""

    def made(*names):
        own = [edit for key, edit in (edits or {}).items() if set(key.split("/")) <= set(names)]
        merged = fields | {key: value for edit in own for key, value in edit.items()}
        status = merged.pop("status", None)
        return (
            unmeasured(status, *names, day, **merged) if status else record(*names, day, **merged)
        )

    names = list(itertools.product(ops, ("fp32", "bf16"), kernels))
    if selected := fields.get("selected", NIGHTLY):
        fields["selected"] = replace(selected, cases=len(names))
    return [made(kernel, op, dtype) for op, dtype, kernel in names]


def only(**filters):
    """The fields of a run of the nightly suite with these filters."""
    return {"selected": replace(NIGHTLY, **{key: tuple(names) for key, names in filters.items()})}


def sharded(records, *machines):
    """Dealt in turn to machines, each a name and its hardware."""
    return [
        replace(
            dealt,
            machine=name,
            env=replace(dealt.env, **env),
            selected=replace(dealt.selected, shard=(index, len(machines))),
        )
        for dealt, (index, (name, env)) in zip(records, itertools.cycle(enumerate(machines, 1)))
    ]


def model_record(diagnosis="rounding", day=1, text="The", kernel="torch", seconds=0.1, **fields):
    """As `samebits model` writes it: checks of its own, no witness and no ratio to torch."""
    first = Divergence(request=0, step=3, margin=0.0, context=text, plain=" a", other=" b")
    decoding = Decoding(
        **dict.fromkeys(["rows", "sequences", "flip_count"], 8),
        **dict.fromkeys(["identical_rows", "aligned_sequences", "tied_flips"], 1),
        **dict.fromkeys(["mean_kl", "max_kl", "tokens_per_second"], 0.5),
        flips=(),
        first_divergence=first,
        drafting=Drafting(drafted=114, accepted=110, max_ratio_error=0.12, acceptance_lost=0.0119),
    )
    result = replace(DIFFERS, witness=None, diagnosis=diagnosis, evidence="why", decoding=decoding)
    timing = timings(seconds, vs_torch=None, samples=2, spread=0.9, waited=None, unit="tokens/s")[0]
    paths = tuple(replace(timing, label=label) for label in ("decode", "ngram"))
    plain = {"accurate": None, "error": None, "accuracy": None, "max_logit_drift": 0.5}
    plain["selected"] = None
    return record(
        kernel, "model", day=day, checks={"ngram": result}, timings=paths, **plain | fields
    )


def _unjudged(kernel, op, dtype, day, checks, **fields):
    own = timings(vs_torch=None, unit="tokens/s")[:2]
    plain = {"accurate": None, "error": None, "accuracy": None, "timings": own}
    return record(kernel, op, dtype, day, checks=checks, **plain | fields)


def server_record(day=1, evidence="logprobs", checks=None, **fields):
    same = replace(SAME, trials=8, cover="8 prompts", sizes=(), digest=None)
    results = dict.fromkeys(["rerun", "batch", "prefix"], same) | (checks or {})
    env = {"device_type": "server", "device_name": "vllm at host:8000", "torch": "", "threads": 0}
    server = Server(url="http://host:8000/v1/completions", evidence=evidence, requests=40)
    plain = {"machine": "host:8000", "env": env, "server": server, "selected": None}
    return _unjudged("vllm", "server", "served", day, results, **plain | fields)


def function_record(day=1, checks=None, **fields):
    names = ["rerun", "batch", "position", "neighbours", "layout", "threads", "variants"]
    results = dict.fromkeys(names, replace(SAME, cover="batch ≤ 64 (20 sizes)")) | (checks or {})
    return _unjudged(
        "my.ops:rope", "function", "bf16", day, results, max_logit_drift=None, **fields
    )


def engines_night(day, edits=None, **fields):
    """Fifteen kernels with the names that engines give theirs, in eight ops and two shapes."""
    rows = ["matmul", "softmax", "log_softmax", "rmsnorm"]
    every = [*rows, "attention", "linear_attention", "tp_matmul", "verify"]
    ops = dict.fromkeys(["torch", "torch-compiled", "torch-deterministic"], every[:5] + every[7:])
    ops |= dict.fromkeys(["portable", "cpu", "triton"], every)
    ops |= dict.fromkeys(["vllm", "vllm-invariant", "sglang", "sglang-invariant"], every[:5])
    ops |= {
        "liger": rows[1:],
        "fla": ["rmsnorm", "linear_attention"],
        "flash-attn-3": ["attention"],
    }
    ops |= {"torch-flex": ["attention"], "my_engine.layers.norm:fused_add_rms_norm": ["rmsnorm"]}
    versions = {"vllm": "vllm 0.32.0", "sglang": "sglang 0.5.9", "liger": "liger-kernel 0.7.0"}
    records = []
    for place, (kernel, names) in enumerate(ops.items()):
        for op, dtype, k in itertools.product(names, ("fp32", "fp16", "bf16"), (576, 4096)):
            varies = kernel.split("-")[0] in ("torch", "flash") or kernel in (
                "vllm",
                "sglang",
                "fla",
            )
            varies &= op not in rows[1:3]
            made = {"kernel_version": versions.get(kernel.split("-")[0]), "env": H100}
            made["timings"] = timings(1e-3, 1.0 if kernel == "torch" else 0.4 + place / 9 + k / 9e3)
            made["checks"] = dict.fromkeys(checks_of(op) or ["batch"], SAME)
            made |= VARIES | {"max_logit_drift": 0.01 * (1 + place)} if varies else {}
            made |= fields | (edits or {}).get(f"{op}/{kernel}/{dtype}/{k}", {})
            records.append(record(kernel, op, dtype, day, k=k, **made))
    return records


def emulated_record(*arguments, **fields):
    return record("triton", *arguments, **{"emulated": "h100", "timings": ()} | fields)


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return path


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
