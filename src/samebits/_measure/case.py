"""Measuring one case: accuracy, each check, drift and speed, into one record."""

import gc
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any

import msgspec
import torch

from samebits._base.bits import digest
from samebits._base.errors import KernelError, Unsupported, describe
from samebits._base.flags import with_flags
from samebits._checks.series import Trial
from samebits._kernels.kernel import Kernel
from samebits._measure.accuracy import AccuracyJudge
from samebits._measure.child import Child
from samebits._measure.drift import DriftMeter, decoder_for, drift_in_decoder
from samebits._measure.speculation import speculate
from samebits._measure.subject import Subject
from samebits._measure.timing import ceilings, time_workloads
from samebits._measure.verdicts import run_check
from samebits._ops import forget_inputs, make_op
from samebits._ops.base import Op, Outputs
from samebits._ops.sequences import SequenceOp, ending_at
from samebits._ops.verify import Verify
from samebits._records.environment import (
    describe_env,
    interpreting_triton,
    machine_name,
    memory_limit,
)
from samebits._records.record import FORMAT, Record
from samebits._suites.case import Case, Sweep
from samebits._suites.schedule import INPUTS, Schedule

_MEMORY_SHARE = 0.85  # the rest is for the kernel itself, and for torch
_FRAMES, _LINE = 30, 400  # of a traceback, and characters of each of its lines


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(2)}"


@dataclass(frozen=True)
class Run:
    """What the cases of one run share."""

    device: torch.device
    child: Child
    id: str = field(default_factory=new_run_id)
    on_stage: Callable[[str], None] = lambda _: None


def why_refused(case: Case, kernel: Kernel, device: torch.device) -> str | None:
    """Why the case cannot be measured here. This draws no inputs, so it is quick."""
    if reason := kernel.unavailable(device, case.dtype):
        return reason
    op = make_op(case.op, case.shape, case.dtype, device)
    decoder = decoder_for(op, case.sweep)
    needed = op.memory(case.sweep) + (decoder.memory(case.sweep) if decoder else 0)
    limit = memory_limit(device)
    if needed > _MEMORY_SHARE * limit:
        return (
            f"too large: it needs an estimated {needed / 2**30:,.1f} GiB of memory, and a case may "
            f"take {_MEMORY_SHARE:.0%} of the {limit / 2**30:,.1f} GiB here"
        )
    return None


def measure(case: Case, kernel: Kernel, run: Run) -> Record:
    """Whatever the kernel does, this returns a record."""
    env = describe_env(run.device)
    results: dict[str, Any] = {"status": "ok"}
    if reason := why_refused(case, kernel, run.device):
        results = {"status": "skipped", "reason": reason}
    else:
        subject = Subject(make_op(case.op, case.shape, case.dtype, run.device), kernel, run.child)
        try:
            with with_flags(), torch.inference_mode(False), torch.no_grad():
                results |= _measure(subject, case, run.on_stage)
            if results["timings"]:
                peak = ceilings(run.device, subject.op.dtype)
                env = msgspec.structs.replace(
                    env, bandwidth_gb_s=peak.bandwidth / 1e9, matmul_tflop_s=peak.matmul / 1e12
                )
        except Unsupported as refusal:
            results = {"status": "skipped", "reason": describe(refusal)}
        except Exception as error:
            results = _crash(error)
            forget_inputs()
        except BaseException:
            forget_inputs()
            raise
        finally:
            subject.close()
        if results["status"] == "error":
            gc.collect()  # a traceback's frames hold tensors, which the next case may need room for
    return record_of(case, kernel, run.device, run.id, env=env, **results)


def record_of(case: Case, kernel: Kernel, device: torch.device, run: str, **results: Any) -> Record:
    """`results` are the record's other fields: at least `status`."""
    return Record(
        format=FORMAT,
        case=case.id,
        op=case.op,
        kernel=case.kernel,
        dtype=case.dtype,
        shape=case.shape.sizes,
        model=case.shape.model.name if case.shape.model else None,
        run=run,
        machine=machine_name(device),
        claims=kernel.claims,
        control=kernel.control,
        sweep=msgspec.json.decode(msgspec.json.encode(case.sweep)),
        env=results.pop("env", None) or describe_env(device),
        **results,
    )


def _crash(error: Exception) -> dict[str, Any]:
    """The kernel's own exception is at the root of a KernelError. Any other is the harness's."""
    reason = describe(error)
    if not isinstance(error, KernelError):
        reason = f"samebits itself failed, outside the kernel: {reason}"
    root: BaseException = error
    while isinstance(root, KernelError) and root.__cause__:
        root = root.__cause__
    if isinstance(root, KernelError):  # a broken contract: nothing was raised in the kernel
        return {"status": "error", "reason": _printable(reason)}
    lines = "".join(traceback.format_exception(root, limit=-_FRAMES)).splitlines()[-4 * _FRAMES :]
    text = "\n".join(line[:_LINE] for line in lines)
    return {"status": "error", "reason": _printable(reason), "traceback": _printable(text)}


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate


def _measure(subject: Subject, case: Case, on_stage: Callable[[str], None]) -> dict[str, Any]:
    op, sweep = subject.op, case.sweep
    judge, meter = AccuracyJudge(subject), DriftMeter(op)

    def observe(trial: Trial, base: Outputs, other: Outputs, agreed: bool) -> None:
        judge.observe(trial, base, other, agreed)
        meter.observe(trial, base, other, agreed)

    on_stage("inputs")
    results: dict[str, Any] = {"checks": {}, "timings": ()}
    results["input_digest"] = digest(part for inputs in INPUTS for part in op.sample(inputs))
    results["output_digest"] = _output_digest(subject, judge)
    for check in case.checks:
        on_stage(check)
        results["checks"][check] = run_check(subject, check, sweep, observe)
    on_stage("accuracy")
    judge.cover_other_checks(case.checks, sweep)
    subject.baseline.cache_clear()
    results["accurate"], results["error"], results["accuracy"] = judge.result()

    on_stage("drift")
    results["max_logit_drift"] = meter.drift
    if decoder := decoder_for(op, sweep):
        try:
            results["max_logit_drift"] = drift_in_decoder(subject, decoder, sweep)
        except KernelError as error:
            raise KernelError(f"in the built-in decoder, {error}") from error
    if isinstance(op, Verify):
        results["speculation"] = _speculation(subject, op, sweep)

    if interpreting_triton():
        results["reason"] = "not timed, because Triton's interpreter is on"
    elif sweep.timed_seconds:
        on_stage("timing")
        results["timings"] = time_workloads(subject, sweep)
    subject.caller.check_weights()
    return results


def _speculation(subject: Subject, op: Verify, sweep: Sweep) -> object:
    try:
        return speculate(subject.caller, op, op.short(sweep))
    except NotImplementedError:
        return None


def _output_digest(subject: Subject, judge: AccuracyJudge) -> str:
    """Of a few schedules that no suite or choice of checks changes. Every kernel must take one."""
    digests, refusal = [], None
    for schedule in _signature(subject.op):
        try:
            digests += [subject.baseline(inputs, schedule).digest for inputs in INPUTS]
            judge.judge(schedule, subject.baseline("realistic", schedule))
        except NotImplementedError as error:
            refusal = error
    if not digests and refusal:
        raise refusal
    return digest(digests)


def _signature(op: Op) -> list[Schedule]:
    if isinstance(op, SequenceOp):
        context = op.shape["context"]
        return [ending_at(context, 1), ending_at(context, 5), ending_at(8, 8)]
    return [Schedule(count=2), Schedule(count=16, batch=16)]
