"""All that was measured for one case. docs/records.md describes every field."""

from typing import Any, Literal

from msgspec import Struct

FORMAT = 1


class Witness(Struct, frozen=True, kw_only=True):
    text: str
    inputs: str
    base: dict[str, Any]
    other: dict[str, Any]
    column: int
    values: tuple[str, str]  # text, since either may be NaN
    command: str | None


class CheckResult(Struct, frozen=True, kw_only=True):
    verdict: Literal["same", "differs", "skipped"]
    reason: str | None = None
    compared: int = 0
    differing: int = 0
    nonfinite: int = 0
    max_abs: float | None = None
    max_ulp: int | None = None
    sizes: tuple[int, ...] = ()
    digest: str | None = None
    witness: Witness | None = None


class Accuracy(Struct, frozen=True, kw_only=True):
    precision: str
    torch_error: float
    bound: float
    nonfinite: int
    worst: str


class Flip(Struct, frozen=True, kw_only=True):
    request: int
    position: int
    margin: float  # between the top two logits of plain decoding; 0 is a tie


class Speculation(Struct, frozen=True, kw_only=True):
    """Speculative against plain decoding, with the draft equal to the target."""

    rows: int
    identical_rows: int
    max_logit_drift: float
    flips: tuple[Flip, ...]
    ties: int
    drafted: int
    accepted: int
    max_ratio_error: float
    acceptance_lost: float


class Timing(Struct, frozen=True, kw_only=True):
    label: str
    phase: str
    size: int
    seconds: float
    spread: float
    samples: int
    throughput: float
    unit: str
    vs_torch: float | None = None
    graph_seconds: float | None = None
    graph_vs_torch: float | None = None
    of_bandwidth: float | None = None
    of_matmul: float | None = None


class Env(Struct, frozen=True, kw_only=True):
    device_type: str
    device_name: str
    torch: str
    triton: str | None
    cuda: str | None
    driver: str | None
    cpu: str
    cpu_capability: str
    threads: int
    flags: dict[str, str]
    python: str
    samebits: str | None
    commit: str | None
    time: str
    bandwidth_gb_s: float | None = None
    matmul_tflop_s: float | None = None


class Record(Struct, frozen=True, kw_only=True):
    format: int
    case: str
    op: str
    kernel: str
    dtype: str
    shape: dict[str, int]
    model: str | None = None
    run: str
    machine: str
    status: Literal["ok", "skipped", "error"]
    reason: str | None = None
    claims: tuple[str, ...] = ()
    control: bool = False
    checks: dict[str, CheckResult] = {}
    accurate: bool | None = None
    error: float | None = None
    accuracy: Accuracy | None = None
    max_logit_drift: float | None = None
    speculation: Speculation | None = None
    input_digest: str | None = None
    output_digest: str | None = None
    timings: tuple[Timing, ...] = ()
    sweep: dict[str, Any] = {}
    env: Env


def with_verdict(record: Record, verdict: str) -> list[str]:
    return [name for name, result in record.checks.items() if result.verdict == verdict]


def broken_claims(record: Record) -> list[str]:
    return [name for name in with_verdict(record, "differs") if name in record.claims]


def failed(record: Record) -> bool:
    """A crash, a wrong answer or a broken claim. Merely differing is a measurement."""
    return record.status == "error" or record.accurate is False or bool(broken_claims(record))
