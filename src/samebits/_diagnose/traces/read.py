"""Reads a trace file, and recognises its format by its content."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import ValidationError

from samebits._core.errors import UsageError
from samebits._core.files import is_token_ids, json_values, read_text
from samebits._core.text import listing
from samebits._diagnose.findings import Finding, Kind
from samebits._diagnose.traces import pasted
from samebits._diagnose.traces.arrays import HEAD_BYTES, array_format, read_arrays
from samebits._diagnose.traces.replies import Exchange, exchanges
from samebits._diagnose.traces.trace import (
    ABSURD,
    BLOCK,
    NOT_KNOWN,
    SECOND_COPY,
    Generation,
    Step,
    Trace,
)

TEXT_LIMIT_MIB = 128
PLAIN_TEXT = "plain text"

_IDS = "token ids"
# A lowest value is a server's own clamp if it is this frequent and this low.
_CLAMP_COUNT, _CLAMP_SHARE, _HIGHEST_CLAMP = 5, 0.01, -10
_CODE_FENCE = re.compile("^```.*", re.MULTILINE)  # as when a reply is pasted from a report
# Server-sent events, less the JSON that they carry.
_FRAMING = re.compile(r"^(data: ?\[DONE\].*|data:|(event|id|retry)?:.*)", re.MULTILINE)
# What no generated text is likely to hold, but a trace does.
_TRACE_FIELD = re.compile(
    r"""["'](choices|meta_info|eval_count|generated_text|\w+_ids|\w*log_?p(rob)?s?)["']:"""
    r"|(Logprob|RequestOutput|CompletionOutput)\(|\{\d+: -\d"
)
_OVERFLOW = "That is no rounding: look for an overflow or a row with all keys masked"


def read_trace(path: Path, width: int | None = None) -> Trace:
    """Read a trace in any format. `width` is that of a row, in a file of raw float32 logits."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file. Save the trace in one, and name that")
    try:
        with path.open("rb") as file:
            kind = array_format(file.read(HEAD_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if kind:
        name, batches = read_arrays(path, kind, width)
        generations = _read_objects([(str(path), fields) for fields in batches])[1]
    else:
        name, generations = _read_text(path)
    trace = Trace(str(path), name, generations)
    if name == _IDS and len(generations) > 1 and all(len(g.tokens) == 1 for g in generations):
        column = Generation([generation.tokens[0] for generation in generations])
        return Trace(trace.name, name, [column], (Finding("id_column"),))
    if not any(part.tokens or part.only_text for part in trace.parts()):
        cut = "; llama.cpp left out the first" if any(g.cut for g in generations) else ""
        raise UsageError(f"{path} holds no tokens or text{cut}")
    return _cleaned(trace)


def _read_text(path: Path) -> tuple[str, list[Generation]]:
    """Return the format's name and the sequences. What is in no other format is generated text."""
    whole = read_text(path, TEXT_LIMIT_MIB)
    text = _CODE_FENCE.sub("", whole)
    if streamed := bool(re.search(r"^data: ?\{", text, re.MULTILINE)):
        text = _FRAMING.sub("", text)
    try:
        values = list(json_values(text, path)) if text.lstrip().startswith(("{", "[")) else []
    except UsageError:
        if not (values := _python_items(text)) and "{" in text:
            raise
    if not (values := values or _python_items(text)):
        if _TRACE_FIELD.search(text):
            raise UsageError(
                f"{path} seems to hold a trace that is cut short, or has other lines around it. "
                'Keep only the whole trace. If a model wrote this, save it as {"text": ...}'
            )
        with _placed(str(path)):
            if (table := pasted.read_table(text)) or pasted.looks_like_ids(text):
                return _IDS, table or pasted.read_id_rows(text)
        return PLAIN_TEXT, [Generation([], text=(whole.rstrip("\n"),))]
    if sequences := _top_logprobs(values, one_sequence="[" not in text.partition("{")[0]):
        replies = [{"choices": [{"logprobs": {"content": steps}}]} for steps in sequences]
        return "top logprobs", _read_objects([(str(path), reply) for reply in replies])[1]
    name, generations = _read_objects([(f"{path}, line {n}", x) for n, x in values], streamed)
    return _IDS if all(isinstance(value, list) for _, value in values) else name, generations


def _python_items(text: str) -> list[tuple[int, Any]]:
    """Parse what Python printed, giving a list's items one by one as `json_values` does."""
    return [
        (line, item)
        for line, value in pasted.python_values(text)
        for item in (value if isinstance(value, list) and not is_token_ids(value) else [value])
    ]


def _top_logprobs(values: list[tuple[int, Any]], one_sequence: bool) -> list[Any]:
    """Return each sequence's steps, if the values are nothing but steps' top logprobs."""
    lines = groupby(values, lambda value: one_sequence or value[0])
    by_line = [[item for _, item in items] for _, items in lines]
    for lists in (by_line, [item for _, item in values]):
        sequences = [pasted.top_logprobs(steps) for steps in lists]
        if all(sequences):
            return sequences
    return []


def _read_objects(
    objects: list[tuple[str, Any]], streamed: bool = False
) -> tuple[str, list[Generation]]:
    whole: list[tuple[str, Exchange]] = []
    latest: dict[str | None, Exchange] = {}  # by id, since concurrent streams interleave
    for place, value in objects:
        with _placed(place):
            if not isinstance(value, dict | list | str):
                raise UsageError(f"expected an object or a list of token ids, not {value!r:.40}")
            key = "text" if isinstance(value, str) else "token_ids"
            for piece in exchanges(value if isinstance(value, dict) else {key: value}):
                earlier = latest.get(piece.name)
                if not (earlier and earlier.extend(piece, streamed)):
                    latest[piece.name] = piece
                    whole.append((place, piece))
    generations: list[Generation] = []
    for place, exchange in whole:
        with _placed(f"{place} (sequence {len(generations)})"):
            generations += exchange.generations()
    return listing([exchange.reply.FORMAT for _, exchange in whole] or [""]), generations


@contextmanager
def _placed(place: str) -> Iterator[None]:
    """Turn a parsing error into a UsageError that names this place in the file."""
    try:
        yield
    except (ValueError, ValidationError, RecursionError) as error:
        raise UsageError(f"{place}: {error}") from None


def _cleaned(trace: Trace) -> Trace:
    """Refuse values that overflowed, and leave out those that a server writes for "unknown"."""
    floor, counts = _floor(trace), Counter[Kind]()

    def cleaned(generation: Generation, place: str) -> Generation:
        top: list[Step] = []
        nonfinite, clamped, copies = _masked_choices(generation, place), [], []
        # After top-p, a sampler may well be left with one token, whose logprob is 0.
        zero_is_real = generation.sampling.sampled and not generation.placeholders
        for at, (token, step) in enumerate(
            zip(generation.tokens, generation.top or (), strict=False)
        ):
            if any(math.isnan(value) or value > ABSURD for value in step.values()):
                raise UsageError(
                    f"{place}, step {at} has a NaN or overflowing logprob. {_OVERFLOW}"
                )
            nonfinite += step.get(token, max(step.values(), default=0)) <= NOT_KNOWN
            clamped += sorted((at, max(v, NOT_KNOWN)) for v in step.values() if v <= floor)
            if SECOND_COPY in step:
                step = dict(step)
                copies.append((at, step.pop(SECOND_COPY)))
            known = {rival: value for rival, value in step.items() if value > floor}
            if list(known.values()) == [0.0] and not zero_is_real:
                known = {}
                counts["placeholders"] += 1
            else:
                counts["clamped"] += len(step) - len(known)
            top.append(known)
        nonfinite += _holds_overflow([generation.unread])
        nonfinite += sum(value <= NOT_KNOWN for _, value in copies)
        scored = generation.scored_prompt
        counts.update({"gaps": generation.cut, "broken_off": not generation.ended})
        return replace(
            generation.with_unread(Finding("second_copy"), copies),
            top=top if any(top) else None,
            scored_prompt=scored and cleaned(scored, f"the prompt of {place}"),
            clamped=tuple(clamped),
            nonfinite=nonfinite,
        )

    generations = [cleaned(g, trace.place(n)) for n, g in enumerate(trace.generations)]
    kinds: tuple[Kind, ...] = "placeholders", "clamped", "gaps", "broken_off"
    warnings = tuple(Finding(kind, count=int(counts[kind])) for kind in kinds if counts[kind])
    return replace(trace, generations=generations, warnings=warnings)


def _holds_overflow(values: list[Any]) -> bool:
    """Tell whether there is a NaN or +inf at any depth."""
    for value in values:  # the list grows, since JSON may nest too deeply for recursion
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return any(isinstance(value, float) and not value < math.inf for value in values)


def _masked_choices(generation: Generation, place: str) -> int:
    """Count the chosen tokens that full logits rule out, and refuse rows that overflowed."""
    masked = 0
    for start in range(0, len(generation.tokens), BLOCK) if generation.logits else ():
        block = generation.logits.read(start, start + BLOCK)  # type: ignore[union-attr]
        broken = ~(np.abs(block.max(1)) < ABSURD)  # -inf masks a token, but cannot mask them all
        if broken.any():
            step = start + int(broken.argmax())
            raise UsageError(f"{place}, step {step} has NaN or overflowing logits. {_OVERFLOW}")
        chosen: Any = zip(block, generation.tokens[start:], strict=False)
        masked += sum(token < len(row) and row[token] <= NOT_KNOWN for row, token in chosen)
    return int(masked)


def _floor(trace: Trace) -> float:
    """Return the highest value that means "unknown". A server's clamp is a repeated minimum."""
    steps = {tuple(step.values()) for step in trace.steps()}
    counts = Counter(value for step in steps for value in step if value > NOT_KNOWN)
    lowest = min(counts, default=0.0)
    frequent = counts[lowest] >= max(_CLAMP_COUNT, _CLAMP_SHARE * counts.total())
    return lowest if frequent and lowest <= _HIGHEST_CLAMP else NOT_KNOWN
