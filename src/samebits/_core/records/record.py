"""The record of one case. docs/reference/records.md describes every field."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

from msgspec import Struct

from samebits._core.records.cause import Cause, Kind, find_cause
from samebits._core.records.model import Decoding, Flip
from samebits._core.records.server import PROBE_CHECKS, SERVER_CHECKS, Server
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._core.suites.ops import FUNCTION, OPS, checks_of
from samebits._core.suites.selection import Selected

FORMAT = 1
MAX_WAITED = 0.2  # a timing whose `waited` is higher was disturbed
COMMON_SIZES = ("M", "B", "context")  # every check counts these; the rest belong to one check
WIDENED = "-widened"  # follows the dtype in the id of a function that is given fp32 arguments


class Witness(Struct, frozen=True, kw_only=True):
    text: str = ""
    inputs: str
    base: dict[str, Any]
    other: dict[str, Any]
    column: int
    values: tuple[str, str]  # text, since either may be NaN
    command: str | None = None  # for readers of the file; samebits builds its own from `case`
    case: str | None = None  # the id to replay; None if no other process can find the kernel
    target: str | None = None  # a key of `CheckResult.further`, if it was found there
    row: int | None = None  # or request
    token: int | None = None
    output: str | None = None  # the name of a function's output, if it has several
    variant: str | None = None  # the name of the variant that `other` calls


class CheckResult(Struct, frozen=True, kw_only=True):
    verdict: Literal["same", "differs", "skipped"]
    causes: tuple[Cause, ...] = ()
    reason: str | None = None  # the causes in words
    compared: int = 0
    differing: int = 0
    nonfinite: int = 0
    max_abs: float | None = None
    max_ulp: int | None = None
    sizes: tuple[int, ...] = ()
    digest: str | None = None
    witness: Witness | None = None
    trials: int = 0  # that were planned; 0 in a record that does not say
    declined: int = 0  # of those, by the kernel or the server
    cut: int = 0  # of those, for lack of time or memory
    cut_for_memory: int = 0
    wide: int = 0  # of those, in the wide sweep, which a kernel need not be able to take
    wide_lost: int = 0  # of the wide ones, declined or cut
    counted: dict[str, tuple[int, ...]] = {}  # the sizes that ran, by what they count
    # The largest sizes that ran at other shapes, by "op/shape", or by WIDENED.
    further: dict[str, dict[str, int]] = {}
    cover: str | None = None  # what ran in words, as in "M ≤ 8,192 (412 sizes)"
    # Only for the op `model`:
    diagnosis: Literal["identical", "rounding", "fault", "inconclusive"] | None = None
    evidence: str | None = None  # for the diagnosis, as a sentence
    decoding: Decoding | None = None


class Accuracy(Struct, frozen=True, kw_only=True):
    precision: str
    torch_error: float
    bound: float
    nonfinite: int
    worst: str = ""  # `schedule`, `target` and `output` in words
    schedule: str | None = None
    target: str | None = None  # as in a witness
    output: str | None = None
    gain: float | None = None  # of the outputs over the exact ones, where that alone is wrong


class Speculation(Struct, frozen=True, kw_only=True):
    """How speculative decoding compares with plain decoding, when the draft is the target."""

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
    waited: float | None = None  # seconds that threads waited for a CPU, for each second timed
    disturbed: bool = False  # the machine was busy each time it was timed, so it has no ratio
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


class Method(Struct, frozen=True, kw_only=True):
    """The versions of samebits' ways of measuring. Figures compare only within one version."""

    bits: int = 1  # inputs, checks, references and drift
    cpu_time: int = 1
    gpu_time: int = 1


# Raise a number in the commit that changes those figures for a kernel that did not change.
METHOD = Method(bits=3, cpu_time=1, gpu_time=2)


class Record(Struct, frozen=True, kw_only=True):
    format: int
    case: str
    op: str
    kernel: str
    dtype: str
    shape: dict[str, int]
    model: str | None = None
    run: str
    selected: Selected | None = None  # without it, the run selected just what it holds
    machine: str
    status: Literal["ok", "skipped", "error"]
    causes: tuple[Cause, ...] = ()
    reason: str | None = None  # the causes in words
    traceback: str | None = None
    fingerprint: str | None = None  # of the code that was measured, so that resuming sees an edit
    kernel_version: str | None = None  # of the package that it comes from, as in "vllm 0.32.0"
    emulated: str | None = None  # the GPU whose arithmetic a CPU stood in for
    server: Server | None = None
    claims: tuple[str, ...] = ()
    control: bool = False
    checks: dict[str, CheckResult] = {}
    accurate: bool | None = None
    error: float | None = None
    accuracy: Accuracy | None = None
    max_logit_drift: float | None = None
    drift_note: str | None = None  # why the drift seems to contradict the verdicts
    speculation: Speculation | None = None
    uncovered: tuple[str, ...] = ()  # what `invariant` could not cover in a real model
    input_digest: str | None = None
    output_digest: str | None = None
    timings: tuple[Timing, ...] = ()
    sweep: dict[str, Any] = {}
    method: Method = Method()
    env: Env


@cache
def known_checks(op: str) -> dict[str, str]:
    """Return the checks that a record of this op can hold, with what each one varies."""
    if op == "model":
        return {name: check.compares for name, check in MODEL_CHECKS.items()}
    if op == "server":
        return PROBE_CHECKS
    return {name: CHECKS[name].change for name in checks_of(op)}


def with_verdict(record: Record, verdict: str) -> list[str]:
    return [name for name, result in record.checks.items() if result.verdict == verdict]


def lost_most(name: str, result: CheckResult) -> bool:
    """Return whether most of the basic trials never ran, in a check that is not optional."""
    lost = result.declined + result.cut - result.wide_lost
    optional = name in CHECKS and CHECKS[name].optional
    return not optional and 2 * lost > result.trials - result.wide


def barely_tried(record: Record) -> list[str]:
    """Return the checks that found no difference, but ran under half of their basic trials."""
    return [
        name
        for name, result in record.checks.items()
        if result.verdict != "differs" and lost_most(name, result)
    ]


def unproven(record: Record) -> list[str]:
    """Return the checks that apply and found no difference, and yet cannot count as a pass."""

    def never_ran(name: str, result: CheckResult) -> bool:
        kinds = {cause.kind for cause in result.causes}
        if result.verdict != "skipped" or not kinds or Kind.NOT_APPLICABLE in kinds:
            return False
        return not (name in CHECKS and CHECKS[name].optional and kinds == {Kind.DECLINED})

    barely = barely_tried(record)
    return [
        name
        for name, result in record.checks.items()
        if name in barely or (record.op in OPS and never_ran(name, result))
    ]


def inconclusive(record: Record) -> bool:
    """Return whether too little was shown for the case to pass, which is exit status 3."""
    return bool(unproven(record) or find_cause(record.causes, Kind.SAFETY_LIMIT, Kind.NO_LAUNCH))


def applies(record: Record, name: str) -> bool:
    """Whether the check has a meaning for the record's kernel and device, chosen or not."""
    if result := record.checks.get(name):
        return result.verdict != "skipped" or not find_cause(result.causes, Kind.NOT_APPLICABLE)
    if record.op == "server":
        return name in SERVER_CHECKS
    needs = CHECKS[name].needs if name in CHECKS else None
    if needs == "tokens" and record.op == FUNCTION:  # only if it was given a sequence
        return any("context" in result.counted for result in record.checks.values())
    return needs not in ("cpu", "cuda") or needs == record.env.device_type


def agreed_sizes(record: Record) -> dict[str, set[int]]:
    """Return the sizes at which checks agreed. Batch sizes are those of `batch`, if it agreed."""
    counted: defaultdict[str, set[int]] = defaultdict(set)
    same = {name: record.checks[name].counted for name in with_verdict(record, "same")}
    for name, sizes in same.items():
        for what in sizes.keys() & {*COMMON_SIZES, "ranks"}:
            if what in ("context", "ranks") or name == "batch" or "batch" not in same:
                counted[what].update(sizes[what])
    return counted


def oracle_dtype(record: Record) -> str | None:
    """Return the dtype that `error` is measured against, or None for a user's own reference."""
    if record.op == FUNCTION:
        return None
    return "fp32" if record.op == "model" and record.dtype != "fp32" else "fp64"


def broken_claims(record: Record) -> list[str]:
    differing = with_verdict(record, "differs") if record.claims else []
    return [name for name in differing if name in record.claims]


def faults(record: Record) -> list[str]:
    """Return the checks of a model in which the judge found a fault. A kernel has no judge."""
    checks = {} if record.op in OPS else record.checks
    return [name for name, result in checks.items() if result.diagnosis == "fault"]


def was_cut(record: Record) -> bool:
    """Whether a time limit that the caller set cut the case short."""
    return find_cause(record.causes, Kind.TIME_LIMIT) is not None


def failed(record: Record) -> bool:
    """Whether the case crashed, was wrong, broke a claim or has a fault."""
    broken = broken_claims(record) or faults(record)
    return record.status == "error" or record.accurate is False or bool(broken)


def shape_of(record: Record) -> str:
    return record.case.rpartition(f"/{record.dtype}/")[2]


def speed_ratio(timing: Timing) -> float | None:
    """Return the speed as a multiple of torch's, by graph replay if both were timed that way."""
    return None if timing.disturbed else timing.graph_vs_torch or timing.vs_torch


def mean_speed(timings: Iterable[Timing]) -> float | None:
    """Return the geometric mean of the ratios to torch, or None if any timing was disturbed."""
    timings = list(timings)
    if any(timing.disturbed for timing in timings):  # the rest would be a biased sample
        return None
    ratios = [ratio for timing in timings if (ratio := speed_ratio(timing))]
    return statistics.geometric_mean(ratios) if ratios else None
