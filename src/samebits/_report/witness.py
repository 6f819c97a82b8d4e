"""Describes a witness by how its two schedules differ, and builds the command that replays it."""

import shlex

import msgspec

from samebits._core.records.record import WIDENED, Record, Witness
from samebits._core.suites.case import split_case
from samebits._core.suites.ops import OPS
from samebits._core.suites.schedule import Schedule
from samebits._core.text import plural

_NEIGHBOURS = {
    "other": "hold other values",
    "huge": "are 300 times larger",
    "zero": "are zero",
    "nan": "are NaN",
    "inf": "are infinite",
    "masked": "are masked differently",
}
_LAYOUTS = {
    "offset": "starts one element past an aligned address",
    "padded": "has rows 8 elements further apart",
    "odd": "has rows 1 element further apart",
    "transposed": "has its last two axes swapped in memory",
    "strided": "is every second element of a wider tensor",
    "interleaved": "has its heads and tokens swapped in memory",
}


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


def target_name(target: str) -> str:
    """Name a further shape that a check tried. Its key in a record is `op/shape` or WIDENED."""
    op, _, shape = target.partition("/")
    return "the fp32-widened arguments" if target == WIDENED else f"{op} at {shape}"


def witness_text(check: str, witness: Witness) -> str:
    base, other = (msgspec.convert(side, Schedule) for side in (witness.base, witness.other))
    requests = witness.token is not None
    if base.batch != other.batch:
        change = f"when {'B' if requests else 'M'} goes from {base.batch} to {other.batch}"
        change += f" ({_call_text(other)})" if requests else ""
    elif other.first_batch:
        change = f"when the kernel's first call {'in a process ' * other.process}has "
        change += _first_call(other, requests)
    elif (base.step, base.tokens, base.prefix) != (other.step, other.tokens, other.prefix):
        change = _other_steps(check, base, other)
    else:
        call = f"B = {other.batch}, {_call_text(other)}" if requests else f"M = {other.batch}"
        call += f", on rank {other.rank}" if other.rank else ""
        change = f"{_condition(base, other, witness)} ({call})"
    where = f", in {target_name(witness.target)}" if witness.target else ""
    return f"{witness_place(witness)} changes {change}{where}"


def witness_place(witness: Witness) -> str:
    """Name the row or token that differed."""
    if witness.token is None:
        return f"row {witness.row}" + (f" of {witness.output}" if witness.output else "")
    if witness.other.get("tree"):
        node = witness.token - witness.other.get("prefix", 0)
        place = f"tree node {node} of request {witness.row}"
    else:
        place = f"token {witness.token} of request {witness.row}"
    return f"{witness.output} at {place}" if witness.output else place


def _call_text(schedule: Schedule) -> str:
    """Say what each request of a sequence op's schedule is doing."""
    context, tokens = schedule.prefix + schedule.tokens, schedule.step or schedule.tokens
    if tokens == 1:
        return f"decode at context {context}"
    if schedule.tree:
        return f"a tree at context {context}"
    if schedule.prefix:
        return f"{tokens} tokens each at context {context}"
    return f"prefill of {context} tokens"


def _first_call(schedule: Schedule, requests: bool) -> str:
    if not requests:
        return "1 row" if schedule.first_batch == 1 else f"{schedule.first_batch} rows"
    if schedule.first_batch == 1:
        return f"a prefill of {schedule.first_tokens} tokens"
    return f"{schedule.first_batch} requests of {schedule.first_tokens} tokens"


def _other_steps(check: str, base: Schedule, other: Schedule) -> str:
    """Describe a change in how the same tokens are cut into calls."""
    where = f"(prefix {other.prefix}, B = {other.batch})"
    if other.tree:
        tree = f"a tree of {other.tokens} nodes"
        return f"when {tree} is verified at once instead of path by path {where}"
    if check == "chain":
        drafts = f"{plural(other.tokens - 1, 'draft')} {'is' if other.tokens == 2 else 'are'}"
        return f"when {drafts} verified at once instead of decoded {where}"
    if other.step > 1:
        return f"when a prefill of {other.tokens} tokens is cut into chunks of {other.step}"
    if not (base.prefix or base.step or other.step) and other.prefix + other.tokens == base.tokens:
        reuse = f"reuses a prefix of {other.prefix}, which leaves {other.tokens}"
        return f"when a prefill of {base.tokens} tokens {reuse}"
    return f"when {_feeding(other)} instead of {_feeding(base)}"


def _feeding(schedule: Schedule) -> str:
    if schedule.step == 1:
        return "decoded with a cache"
    if schedule.prefix:
        return f"in a chunk of {schedule.tokens} after {schedule.prefix} tokens"
    return f"in one pass of {schedule.tokens} tokens"


def _condition(base: Schedule, other: Schedule, witness: Witness) -> str:
    """Describe a change that leaves the size and the steps of the calls as they are."""
    items = "rows" if witness.token is None else "requests"
    operand, _, layout = (other.layout or "").partition(":")
    side = "before" if other.pad_before else "after"
    padding = other.pad_before or other.pad_after
    filling = "NaN" if other.unseen == "nan" else other.unseen
    # The first field that differs decides.
    phrases = {
        "process": "in a fresh process",
        "graph": "when replayed from a CUDA graph",
        "threads": f"from 1 thread to {other.threads}",
        "ranks": f"from 1 rank to {other.ranks}",
        "variant": f"in the variant {witness.variant!r}",
        "layout": f"when {operand} {_LAYOUTS.get(layout)}",
        "shift": f"when the {items} are rotated by {plural(other.shift, 'place')}",
        "neighbours": f"when the {items} beside it "
        + _NEIGHBOURS["masked" if other.masked else other.neighbours or "other"],
        "neighbour_tokens": f"when its neighbour's prefill grows from {base.neighbour_tokens} to "
        f"{other.neighbour_tokens} tokens"
        if other.neighbour_tokens
        else "when a request beside it has no query"
        + " and no keys" * (other.neighbour_prefix == 0),
        "neighbour_prefix": f"when its neighbour's context goes from {base.prefix + base.tokens} "
        f"to {(other.neighbour_prefix or 0) + other.tokens}",
        "page_size": f"with pages of {other.page_size}",
        "shuffle_pages": "when the pages are shuffled",
        "shared": f"when requests share the pages of their first {other.shared} tokens",
        "max_kv_len": f"when max_kv_len is a loose bound of {other.max_kv_len}",
        "unseen": f"when unseen slots {side} its keys hold {filling}",
        f"pad_{side}": f"when {padding} masked {'entry is' if padding == 1 else 'entries are'} "
        f"added {side}",
        "rejected": f"after rejecting {plural(other.rejected, 'draft')} and accepting "
        f"{other.accepted - 1}",
    }
    changes = (
        text for name, text in phrases.items() if getattr(base, name) != getattr(other, name)
    )
    return next(changes, "between identical calls")
