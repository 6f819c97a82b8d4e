"""Puts a record's data into words: its stored text fields, and phrases that reports share."""

from msgspec.structs import replace

from samebits._core.records.cause import Cause, Kind, find_cause
from samebits._core.records.model import Decoding, Drafting
from samebits._core.records.record import (
    Accuracy,
    CheckResult,
    Record,
    Speculation,
    oracle_dtype,
    with_verdict,
)
from samebits._core.suites.ops import OPS
from samebits._core.text import figure, plural
from samebits._report.causes import cause_text, causes_text
from samebits._report.cover import check_cover
from samebits._report.witness import replay_command, target_name, witness_text

BUSY = "the machine was busy with other work, or has fewer free cores than threads"
_HOW_TO_NARROW = (
    "If the kernel is not meant for such a call, have it raise NotImplementedError, or narrow the "
    "sweep: name a shape, or set the sweep keys batch, sizes, lengths, wide_batch or wide"
)


def worded(record: Record) -> Record:
    """Return the record with its text fields filled in. One without data keeps its old text."""
    reason = causes_text(record.causes, record.dtype) or record.reason
    if record.status == "error" and any(c.kind == Kind.RAISED and c.stage for c in record.causes):
        reason = f"{reason}. {_HOW_TO_NARROW}"
    return replace(
        record,
        checks={name: _worded_check(record, name) for name in record.checks},
        accuracy=record.accuracy and _worded_accuracy(record.accuracy),
        reason=reason,
        drift_note=drift_note(record),
    )


def _worded_check(record: Record, name: str) -> CheckResult:
    result = record.checks[name]
    if record.op not in OPS:
        return replace(result, reason=causes_text(result.causes) or result.reason)
    witness, cover = result.witness, check_cover(result)
    if witness and witness.row is not None:
        command = replay_command(record, name)
        witness = replace(witness, text=witness_text(name, witness), command=command)
    if cover and find_cause(record.causes, Kind.NOT_WIDENED):
        cover += f", in {record.dtype} only"
    reason = "; ".join(_check_cause(result, cause) for cause in result.causes)
    return replace(
        result, witness=witness, cover=cover or result.cover, reason=reason or result.reason
    )


def _check_cause(result: CheckResult, cause: Cause) -> str:
    """Word a cause with the number of trials that it cost."""
    trials = plural(result.trials, "trial")
    if cause.kind == Kind.DECLINED:
        where = f", in {target_name(cause.stage)}" if cause.stage else ""
        return f"the kernel declined {result.declined:,} of {trials}: {cause.detail}{where}"
    if cause.kind == Kind.MEMORY:
        return f"{result.cut_for_memory:,} of {trials} cut for memory"
    if cause.kind == Kind.TIME_LIMIT:
        return f"{result.cut - result.cut_for_memory:,} of {trials} cut for time"
    return cause_text(cause)


def _worded_accuracy(accuracy: Accuracy) -> Accuracy:
    places = [accuracy.target and target_name(accuracy.target), accuracy.output]
    worst = ", in ".join(filter(None, [accuracy.schedule, *places]))
    return replace(accuracy, worst=worst or accuracy.worst)


def heading(record: Record) -> str:
    """Name the hardware that a record comes from."""
    env = record.env
    if env.device_type == "server":
        return env.device_name
    where = plural(env.threads, "thread") if env.device_type == "cpu" else f"CUDA {env.cuda}"
    emulated = f"An emulated {record.emulated}, not a GPU: " if record.emulated else ""
    return f"{emulated}{env.device_name}, {where}, torch {env.torch}"


def kernel_name(record: Record) -> str:
    return record.kernel + _emulation(record)


def case_name(record: Record) -> str:
    return record.case + _emulation(record)


def _emulation(record: Record) -> str:
    return f" (emulated {record.emulated})" if record.emulated else ""


def oracle_name(record: Record) -> str:
    """Name what the record's error is measured against."""
    return oracle_dtype(record) or "its reference"


def accuracy_problem(record: Record) -> str:
    """Say why the record counts as a wrong answer."""
    if (details := record.accuracy) is None:
        return "wrong answer"
    if record.error is None:
        finding = f"{plural(details.nonfinite, 'output')} not finite"
    elif details.gain is not None and record.error <= details.bound:
        finding = f"its outputs are {details.gain:.3g} times the exact ones, on average"
    elif oracle_dtype(record) is None:
        finding = (
            f"error {record.error:.2g} against its reference, over the bound of {details.bound:.2g}"
        )
    else:
        finding = (
            f"error {record.error:.2g} against {oracle_name(record)}, over the bound of "
            f"{details.bound:.2g} (plain torch in {details.precision}: {details.torch_error:.2g})"
        )
    advice = f". {_HOW_TO_NARROW}" if details.target else ""
    return f"wrong answer: {finding} [schedule {details.worst}]{advice}"


def drift_note(record: Record) -> str | None:
    """Explain why a record is `same` and yet drifts, or `differs` and yet does not."""
    drift, differs = record.max_logit_drift, with_verdict(record, "differs")
    if record.op not in OPS or drift is None:
        return None
    in_decoder = OPS[record.op].decoder == "layer"
    if drift and not differs and in_decoder:
        return (
            f"No check differed, yet logits move by {figure(drift)}, so the kernel does vary. "
            "Drift is measured in the built-in decoder, which also calls it at shapes and on "
            "schedules that these checks did not try. For a witness, measure it in verify."
        )
    if differs and not drift:
        where = ", in a few short schedules of the built-in decoder," * in_decoder
        return (
            f"A drift of 0 does not clear it. Drift is measured on realistic inputs{where} and "
            "there the difference was rounded away or never arose. The checks' order-sensitive "
            "inputs show it, and other values can."
        )
    return None


def speculation_sentence(speculation: Speculation) -> str:
    """Say how the built-in decoder did as its own draft."""
    if speculation.identical_rows == speculation.rows and not speculation.max_ratio_error:
        return f"all {speculation.rows} verified rows match plain decoding, and p/q is exactly 1"
    margins = ", ".join(figure(flip.margin) for flip in speculation.flips)
    return (
        f"{speculation.identical_rows} of {speculation.rows} verified rows match plain decoding; "
        f"{plural(len(speculation.flips), 'synthetic flip')}"
        f"{f' (top-2 margins {margins})' if margins else ''}, {plural(speculation.ties, 'tie')}; "
        f"{_acceptance(speculation)}"
    )


def drafts_sentence(decoding: Decoding) -> str | None:
    """Say how a real model did as its own draft or with prompt lookup, if the check used one."""
    if drafting := decoding.drafting:
        accepted = f"{drafting.accepted:,} of {drafting.drafted:,} drafts accepted"
        return f"{accepted}; {_acceptance(drafting)}"
    if lookup := decoding.lookup:
        matches = zip(lookup.aligned_sequences, lookup.lengths, strict=False)
        text = "texts that match plain decoding: "
        text += ", ".join(f"{count} with {length}-grams" for count, length in matches)
        if changed := lookup.disagreeing_sequences:
            text += f"; the length changes at least {plural(changed, 'text')}"
        return text
    return None


def _acceptance(drafts: Speculation | Drafting) -> str:
    if not (drafts.max_ratio_error or drafts.acceptance_lost):
        return "p/q is exactly 1"
    return (
        f"p/q strays from 1 by up to {figure(drafts.max_ratio_error)}, which loses "
        f"{figure(100 * drafts.acceptance_lost)}% of acceptance"
    )
