"""Measuring one case: its checks, accuracy, drift and speed, into one record."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from samebits._bench.adapters.kernel import Kernel
from samebits._bench.emulator import caveats, forget_caveats
from samebits._bench.harness.child import Child
from samebits._bench.harness.drift import decoder_for, drift_in_decoder
from samebits._bench.harness.subject import Subject
from samebits._bench.harness.sweep import Limit, Sweeper
from samebits._bench.harness.timing import ceilings, time_workloads
from samebits._bench.ops import forget_inputs, op_class
from samebits._bench.ops.base import Op
from samebits._core import cuda
from samebits._core.errors import KernelError, Unsupported, describe, root_traceback
from samebits._core.flags import with_flags
from samebits._core.gpus import emulated_gpu, refuse_interpreter
from samebits._core.records.build import new_record
from samebits._core.records.cause import Cause, Kind, cause_of
from samebits._core.records.environment import describe_env, memory_limit
from samebits._core.records.files import new_run_id
from samebits._core.records.record import Record
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.kernel_specs import is_builtin

SAFETY_SECONDS = 3600.0  # for a case whose caller sets no limit
_MEMORY_SHARE = 0.85  # the rest is for the kernel itself, and for torch
_TIMING_SHARE = 0.25  # of a case's time limit, which the checks must leave for timing


@dataclass(frozen=True)
class Run:
    """What the cases of one run share."""

    device: torch.device
    child: Child
    id: str = field(default_factory=new_run_id)
    on_stage: Callable[[str], None] = lambda _: None
    seconds: float | None = None  # that a case may take. It cuts trials to fit, and says so.


class TooLarge(Unsupported):
    def __init__(self, needed: float, limit: float) -> None:
        super().__init__(
            f"too large: it needs an estimated {needed / 2**30:,.1f} GiB of memory, and a case may "
            f"take {limit / 2**30:,.1f} GiB here"
        )
        self.cause = Cause(kind=Kind.TOO_LARGE, amount=needed, limit=limit)


def why_refused(case: Case, kernel: Kernel, device: torch.device) -> str | None:
    """Say why the case cannot be measured here, if it cannot. This is quick."""
    try:
        _require_measurable(case, kernel, device)
    except Unsupported as refusal:
        return describe(refusal)
    return None


def _require_measurable(case: Case, kernel: Kernel, device: torch.device) -> None:
    if reason := kernel.unavailable(device, case.dtype):
        raise Unsupported(reason)
    if op := op_class(case.op).preview(case, kernel, device):
        _require_room(op, case.sweep)


def _require_room(op: Op, sweep: Sweep) -> None:
    if reason := op.unavailable():
        raise Unsupported(reason)
    decoder = decoder_for(op, sweep)
    needed = op.memory(op.fitted(sweep)) + (decoder.memory(sweep) if decoder else 0)
    if needed > (limit := _MEMORY_SHARE * memory_limit(op.device)):
        raise TooLarge(needed, limit)


def make_subject(
    case: Case, kernel: Kernel, device: torch.device, child: Child | None = None
) -> Subject:
    """Prepare the case without calling its kernel, or raise Unsupported if it cannot run here."""
    _require_measurable(case, kernel, device)
    return Subject(*op_class(case.op).for_case(case, kernel, device), child)


def measure(case: Case, kernel: Kernel, run: Run) -> Record:
    """Return the case's record, whatever the kernel does. Its text fields are left empty."""
    refuse_interpreter()
    forget_caveats()
    env, subject = describe_env(run.device), None
    try:
        with with_flags(), torch.inference_mode(False), torch.no_grad():
            subject = make_subject(case, kernel, run.device, run.child)
            kernel = subject.kernel
            fields = _measure(subject, case, run)
        quiet = any(not timing.disturbed for timing in fields.get("timings", ()))
        if quiet and not (peak := ceilings(run.device, subject.op.dtype)).disturbed:
            env = msgspec.structs.replace(
                env, bandwidth_gb_s=peak.bandwidth / 1e9, matmul_tflop_s=peak.matmul / 1e12
            )
    except NotImplementedError as refusal:
        fields = {"status": "skipped", "causes": (cause_of(refusal),)}
    except Exception as error:
        fields = _failure(error, run.device)
        forget_inputs()
    except BaseException:
        forget_inputs()
        raise
    del subject
    if fields["status"] == "error":
        gc.collect()  # a traceback's frames hold tensors, which the next case may need room for
    return record_of(case, kernel, run.device, run.id, env=env, **fields)


def record_of(case: Case, kernel: Kernel, device: torch.device, run: str, **fields: Any) -> Record:
    """Return a record that describes the case and its kernel. `fields` must hold `status`."""
    return new_record(
        device,
        case=case.id,
        op=case.op,
        kernel=case.kernel,
        dtype=case.dtype,
        shape=case.shape.sizes,
        model=case.shape.model.name if case.shape.model else None,
        run=run,
        emulated=emulated_gpu(),
        claims=kernel.claims,
        control=kernel.control,
        kernel_version=kernel.version(),
        sweep=msgspec.json.decode(msgspec.json.encode(_sweep_of(case))),
        **fields,
    )


def _sweep_of(case: Case) -> Sweep:
    sweep = case.sweep
    return sweep.but(wide=not is_builtin(case.kernel)) if sweep.wide == "user" else sweep


def _failure(error: Exception, device: torch.device) -> dict[str, Any]:
    cause = cause_of(error)
    if cause.kind == Kind.INTERNAL and device.type == "cuda" and cuda.is_broken():
        # Nothing waits for a call that is timed or replayed, so its fault surfaces in our code.
        cause = Cause(
            kind=Kind.RAISED, detail=f"the kernel broke the GPU's context: {cause.detail}"
        )
    traceback = None if cause.kind == Kind.MISDESCRIBED else root_traceback(error)
    return {"status": "error", "causes": (cause,), "traceback": traceback}


def _measure(subject: Subject, case: Case, run: Run) -> dict[str, Any]:
    op, sweep, start = subject.op, _sweep_of(case), time.monotonic()
    seconds = run.seconds or max(SAFETY_SECONDS, 2 * (sweep.wide_seconds or 0))
    clock = Cause(kind=Kind.TIME_LIMIT if run.seconds else Kind.SAFETY_LIMIT, limit=seconds)
    timed = sweep.timed_seconds and not emulated_gpu()
    run.on_stage("inputs")
    _require_room(op, sweep)
    sweeper = Sweeper(subject, sweep, run.on_stage)
    reserved = _TIMING_SHARE if timed and run.seconds else 0
    fields = sweeper.run(case.checks, Limit(start + seconds * (1 - reserved), clock))
    cut = clock in sweeper.cuts
    del sweeper  # and with it the further shapes' inputs

    if time.monotonic() > start + seconds:
        cut = True
    else:
        run.on_stage("drift")
        if decoder := decoder_for(op, sweep):
            try:
                fields["max_logit_drift"] = drift_in_decoder(subject, decoder, sweep)
            except KernelError as error:
                raise KernelError(f"in the built-in decoder, {error}") from error
        fields |= op.findings(subject.caller, sweep)
        if timed:
            run.on_stage("timing")
            fields["timings"] = time_workloads(subject, sweep)
    subject.caller.check_weights()
    return fields | {"status": "ok", "causes": (*[clock] * cut, *caveats(), *op.caveats(None))}
