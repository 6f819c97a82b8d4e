"""Figures and findings in words, shared by everything that reports a record."""

import shlex
from collections.abc import Iterable

import msgspec

from samebits._core.records.record import CheckResult, Record, Speculation, oracle_dtype
from samebits._core.suites.case import split_case
from samebits._core.suites.ops import OPS
from samebits._core.suites.schedule import Schedule
from samebits._core.text import figure, listing, plural

BUSY = "the machine was busy with other work, or has fewer free cores than threads"
HOW_TO_NARROW = (
    "If the kernel is not meant for such a call, have it raise NotImplementedError, or narrow the "
    "sweep: name a shape, or set the sweep keys batch, sizes, lengths, wide_batch or wide"
)


def heading(record: Record) -> str:
    env = record.env
    if env.device_type == "server":
        return env.device_name
    where = f"{plural(env.threads, 'thread')}" if env.device_type == "cpu" else f"CUDA {env.cuda}"
    emulated = f"An emulated {record.emulated}, not a GPU: " if record.emulated else ""
    return f"{emulated}{env.device_name}, {where}, torch {env.torch}"


def oracle_name(record: Record) -> str:
    """Name what the record's error is measured against."""
    return oracle_dtype(record) or "its reference"


def accuracy_problem(record: Record) -> str:
    assert record.accuracy is not None
    details = record.accuracy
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
    advice = f". {HOW_TO_NARROW}" if details.target else ""
    return f"wrong answer: {finding} [schedule {details.worst}]{advice}"


def left_out(results: Iterable[CheckResult]) -> str | None:
    """Say what these checks' verdicts do not cover, as in "144 of 146 trials declined"."""
    results = list(results)
    planned = sum(result.trials for result in results)
    declined = sum(result.declined for result in results)
    cut = sum(result.cut for result in results)
    memory = sum(result.cut_for_memory for result in results)
    lost = {"declined": declined, "cut for time": cut - memory, "cut for memory": memory}
    if causes := [(count, cause) for cause, count in lost.items() if count]:
        (count, cause), *rest = causes
        first = f"{count:,} of {planned:,} trials {cause}"
        return listing([first, *(f"{count:,} {cause}" for count, cause in rest)])
    return None


def record_left_out(record: Record) -> str | None:
    """Say the same for each check, as in "layout: 8 of 90 trials declined"."""
    notes = ((name, left_out([result])) for name, result in record.checks.items())
    return "; ".join(f"{name}: {note}" for name, note in notes if note) or None


def replay_command(record: Record, check: str) -> str | None:
    """Build the command that replays a check's witness, or return None if there can be none.

    A record may come from anywhere, so its stored command is never used, and words are quoted.
    """
    witness = record.checks[check].witness if check in record.checks else None
    parts = split_case(witness.case) if witness and witness.case else None
    if not (witness and parts and parts["op"] in OPS):
        return None
    try:
        schedules = [msgspec.convert(side, Schedule) for side in (witness.base, witness.other)]
    except msgspec.ValidationError:
        return None
    # To a part of the decoder that takes rows, drafts and chunks are only a larger batch.
    check = check if check in OPS[parts["op"]].checks else "batch"
    words = ["samebits", "replay", str(witness.case), check, *(side.text() for side in schedules)]
    words += ["--device", record.env.device_type]
    words += ["--realistic"] if witness.inputs == "realistic" else []
    words += ["--emulate", record.emulated] if record.emulated else []
    return shlex.join(words) if all(word.isprintable() for word in words) else None


def witness_lines(record: Record, check: str) -> list[str]:
    """Return the finding, and then the command that replays it."""
    witness = record.checks[check].witness
    assert witness is not None
    command = replay_command(record, check) or (
        "(for a replay command, define the kernel in a module, or name the function in a suite)"
    )
    return [f"{check} differs: {witness.text}", f"  {command}"]


def speculation_sentence(speculation: Speculation) -> str:
    if speculation.identical_rows == speculation.rows and not speculation.max_ratio_error:
        return f"all {speculation.rows} verified rows match plain decoding, and p/q is exactly 1"
    margins = ", ".join(figure(flip.margin) for flip in speculation.flips)
    return (
        f"{speculation.identical_rows} of {speculation.rows} verified rows match plain decoding; "
        f"{plural(len(speculation.flips), 'synthetic flip')}"
        f"{f' (top-2 margins {margins})' if margins else ''}, {plural(speculation.ties, 'tie')}; "
        f"p/q strays from 1 by up to {figure(speculation.max_ratio_error)}, which loses "
        f"{figure(100 * speculation.acceptance_lost)}% of acceptance"
    )
