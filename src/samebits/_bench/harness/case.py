"""Measuring one case: accuracy, each check, drift and speed, into one record."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from samebits._bench.adapters.example import builder_options
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.emulator import caveat, forget_caveats
from samebits._bench.harness.checking import run_checks
from samebits._bench.harness.child import Child
from samebits._bench.harness.drift import decoder_for, drift_in_decoder
from samebits._bench.harness.function.subjects import make_subject
from samebits._bench.harness.speculation import speculate
from samebits._bench.harness.subject import Subject
from samebits._bench.harness.timing import ceilings, time_workloads
from samebits._bench.ops import forget_inputs, make_op
from samebits._bench.ops.base import Op
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._bench.ops.verify import Verify
from samebits._core.errors import KernelError, Unsupported, cause_of, root_traceback
from samebits._core.flags import with_flags
from samebits._core.gpus import emulated_gpu, interpreting_triton
from samebits._core.ranks import why_no_ranks
from samebits._core.records.build import new_record
from samebits._core.records.cause import Cause, Kind
from samebits._core.records.environment import describe_env, memory_limit
from samebits._core.records.files import new_run_id
from samebits._core.records.record import Record
from samebits._core.suites.case import Case, Sweep
from samebits._core.suites.ops import FUNCTION

_MEMORY_SHARE = 0.85  # the rest is for the kernel itself, and for torch
_TIMING_SHARE = 0.25  # of a case's limit, so that a first call's compiling cannot cost the timing


@dataclass(frozen=True)
class Run:
    """What the cases of one run share."""

    device: torch.device
    child: Child
    id: str = field(default_factory=new_run_id)
    on_stage: Callable[[str], None] = lambda _: None
    seconds: float | None = None  # that a case may take. It cuts trials to fit, and says so.


def why_refused(case: Case, kernel: Kernel, device: torch.device) -> str | None:
    """Why the case cannot be measured here. This draws no inputs, so it is quick."""
    if reason := kernel.unavailable(device, case.dtype):
        return reason
    if case.op != FUNCTION:
        return _why_unfit(make_op(case.op, case.shape, case.dtype, device), case.sweep)
    if kernel.function and not kernel.example:
        builder_options(kernel.function, kernel.name, case.shape.sizes)
    return None  # its size is known only once it has been called


def _why_unfit(op: Op, sweep: Sweep) -> str | None:
    if isinstance(op, TPMatmul) and (reason := why_no_ranks(op.device.type)):
        return reason
    decoder = decoder_for(op, sweep)
    needed = op.memory(sweep) + (decoder.memory(sweep) if decoder else 0)
    limit = memory_limit(op.device)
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
        results = {"status": "skipped", "causes": (Cause(kind=Kind.UNAVAILABLE, detail=reason),)}
    else:
        forget_caveats()
        subject = None
        try:
            with with_flags(), torch.inference_mode(False), torch.no_grad():
                subject = make_subject(case, kernel, run.device, run.child)
                kernel = subject.kernel
                results |= _measure(subject, case, run)
            if results["timings"]:
                peak = ceilings(run.device, subject.op.dtype)
                env = msgspec.structs.replace(
                    env, bandwidth_gb_s=peak.bandwidth / 1e9, matmul_tflop_s=peak.matmul / 1e12
                )
        except Unsupported as refusal:
            results = {"status": "skipped", "causes": (cause_of(refusal),)}
        except Exception as error:
            results = _crash(error)
            forget_inputs()
        except BaseException:
            forget_inputs()
            raise
        del subject
        if results["status"] == "error":
            gc.collect()  # a traceback's frames hold tensors, which the next case may need room for
    return record_of(case, kernel, run.device, run.id, env=env, **results)


def record_of(case: Case, kernel: Kernel, device: torch.device, run: str, **results: Any) -> Record:
    """`results` are the record's other fields: at least `status`."""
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
        sweep=msgspec.json.decode(msgspec.json.encode(case.sweep)),
        **results,
    )


def _crash(error: Exception) -> dict[str, Any]:
    cause = cause_of(error)
    traceback = None if cause.kind == Kind.MISDESCRIBED else root_traceback(error)
    return {"status": "error", "causes": (cause,), "traceback": traceback}


def _measure(subject: Subject, case: Case, run: Run) -> dict[str, Any]:
    op, sweep, start = subject.op, case.sweep, time.monotonic()
    deadline = start + (run.seconds or math.inf)
    run.on_stage("inputs")
    if case.op == FUNCTION and (reason := _why_unfit(op, op.fitted(sweep))):
        raise Unsupported(reason)
    kept = _TIMING_SHARE * (run.seconds or 0) if sweep.timed_seconds else 0
    results, hurried = run_checks(subject, case, deadline - kept, run.on_stage)
    results["timings"] = ()
    subject.deadline = math.inf
    checks, late = results["checks"].values(), time.monotonic() > deadline
    decoder = decoder_for(op, sweep)

    run.on_stage("drift")
    if decoder and not late:
        try:
            results["max_logit_drift"] = drift_in_decoder(subject, decoder, sweep)
        except KernelError as error:
            raise KernelError(f"in the built-in decoder, {error}") from error
    if isinstance(op, Verify) and not late:
        results["speculation"] = _speculation(subject, op, sweep)
    if sweep.timed_seconds and not late and not emulated_gpu():
        run.on_stage("timing")
        results["timings"] = time_workloads(subject, sweep)
    subject.caller.check_weights()

    suspect = results["accurate"] is False or any(check.verdict == "differs" for check in checks)
    if late or hurried:
        results["causes"] = (Cause(kind=Kind.TIME_LIMIT, limit=run.seconds),)
    notes = [
        interpreting_triton() and "not timed, because Triton's interpreter is on",
        caveat(suspect),
        results.get("reason"),
    ]
    return results | {"reason": "; ".join(note for note in notes if note) or None}


def _speculation(subject: Subject, op: Verify, sweep: Sweep) -> object:
    try:
        return speculate(subject.caller, op, op.short(sweep))
    except NotImplementedError:
        return None
