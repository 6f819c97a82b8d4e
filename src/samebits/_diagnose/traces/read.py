"""Reading a trace, whose format is recognised by its content."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import ValidationError

from samebits._core.errors import UsageError
from samebits._core.files import json_values, read_text
from samebits._core.text import listing, plural
from samebits._diagnose.traces.arrays import HEAD_BYTES, array_format, read_arrays
from samebits._diagnose.traces.bare import read_bare
from samebits._diagnose.traces.replies import Exchange, exchanges
from samebits._diagnose.traces.trace import ABSURD, NOT_KNOWN, SECOND_COPY, Generation, Step, Trace

TEXT_LIMIT_MIB = 128

_BARE = "token ids"
# A lowest value is a server's own clamp if it is this frequent and this low. Chosen, not fitted.
_CLAMP_COUNT, _CLAMP_SHARE, _HIGHEST_CLAMP = 5, 0.01, -10
_CODE_FENCE = re.compile("^```.*", re.MULTILINE)  # as when a reply is pasted from a report
# Server-sent events, less the JSON that they carry.
_FRAMING = re.compile(r"^(data: ?\[DONE\].*|data:|(event|id|retry)?:.*)", re.MULTILINE)


def read_trace(path: Path, width: int | None = None) -> Trace:
    """`width` is that of a row, in a file of raw float32 logits."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file. Save the trace in one, and name that")
    try:
        with path.open("rb") as file:
            kind = array_format(file.read(HEAD_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    name, generations = read_arrays(path, kind, width) if kind else _read_text(path)
    trace = Trace(str(path), name, generations)
    if name == _BARE and len(generations) > 1 and all(len(g.tokens) == 1 for g in generations):
        column = Generation([one.tokens[0] for one in generations])
        return Trace(trace.name, name, [column], ("its one id a line is read as one sequence",))
    if not any(one.tokens for one in trace.parts()):
        cut = "; llama.cpp left out the first" if any(one.cut for one in generations) else ""
        raise UsageError(f"{path} holds no tokens{cut}")
    return _without_placeholders(trace)


def _read_text(path: Path) -> tuple[str, list[Generation]]:
    text = _CODE_FENCE.sub("", read_text(path, TEXT_LIMIT_MIB))
    if streamed := bool(re.search(r"^data: ?\{", text, re.MULTILINE)):
        text = _FRAMING.sub("", text)
    if not text.lstrip().startswith(("{", "[")):
        return _BARE, read_bare(text, path)
    try:
        values = list(json_values(text, path))
    except UsageError:
        if "{" in text:
            raise
        return _BARE, read_bare(text, path)  # as numpy prints an array
    found: list[tuple[int, Exchange]] = []
    latest: dict[str | None, Exchange] = {}  # by id, since concurrent streams interleave
    for line, value in values:
        with _placed(f"{path}, line {line}"):
            if not isinstance(value, dict | list):
                raise UsageError(f"expected an object or a list of token ids, not {value!r:.40}")
            for one in exchanges(value if isinstance(value, dict) else {"token_ids": value}):
                earlier = latest.get(one.name)
                if not (earlier and _same_stream(earlier, one, streamed) and earlier.extend(one)):
                    latest[one.name] = one
                    found.append((line, one))
    generations: list[Generation] = []
    for line, one in found:
        with _placed(f"{path}, line {line} (sequence {len(generations)})"):
            generations += one.generations()
    if not any(isinstance(value, dict) for _, value in values):
        return _BARE, generations
    return listing(one.reply.FORMAT for _, one in found), generations


def _same_stream(earlier: Exchange, piece: Exchange, streamed: bool) -> bool:
    """A whole reply may have a null finish_reason too, so those with no id are not joined."""
    if piece.request and piece.request != earlier.request:
        return False
    streamed = streamed or piece.said.get("object") == "chat.completion.chunk"
    return streamed or piece.name is not None or not piece.reply.STREAMS_HAVE_IDS


@contextmanager
def _placed(place: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, ValidationError, RecursionError) as error:
        raise UsageError(f"{place}: {error}") from None


def _without_placeholders(trace: Trace) -> Trace:
    floor, counts = _floor(trace), Counter[str]()

    def cleaned(one: Generation, place: str) -> Generation:
        top: list[Step] = []
        nonfinite, clamped, copies = one.nonfinite, [], []
        # After top-p, a sampler may well be left with one token, whose logprob is 0.
        zero_is_real = one.sampling.sampled and not one.placeholders
        for at, (token, step) in enumerate(zip(one.tokens, one.top or (), strict=False)):
            if any(math.isnan(value) or value > ABSURD for value in step.values()):
                raise UsageError(
                    f"{place}, step {at} has a NaN or overflowing logprob. That is no "
                    "rounding: look for an overflow or a row with all keys masked"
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
        nonfinite += any(re.search(r"\b(nan|(?<!-)inf)\b(?!')", v) for v in one.unread.values())
        if copies:
            nonfinite += sum(value <= NOT_KNOWN for _, value in copies)
            name = "a second, different logprob for the chosen token"
            one = replace(one, unread=one.unread | {name: repr(copies)})
        scored = one.scored_prompt and cleaned(one.scored_prompt, f"the prompt of {place}")
        one = replace(one, top=top if any(top) else None, scored_prompt=scored)
        return replace(one, clamped=tuple(clamped), nonfinite=nonfinite)

    generations = [cleaned(one, trace.place(n)) for n, one in enumerate(trace.generations)]
    warnings = []
    if placeholders := counts["placeholders"]:
        warnings.append(
            f"treated as missing: {plural(placeholders, 'step')} with a placeholder logprob of 0.0 "
            "and no alternatives"
        )
    if clamped := counts["clamped"]:
        warnings.append(f"treated as missing: {plural(clamped, 'clamped or null logprob')}")
    if cut := sum(one.cut for one in generations):
        warnings.append(
            "the server left out tokens that end inside a character, so only the steps before "
            f"the first such gap are used in {plural(cut, 'sequence')}"
        )
    if unended := sum(not one.ended for one in generations):
        warnings.append(f"aborted or broken off: {plural(unended, 'sequence')}")
    return replace(trace, generations=generations, warnings=tuple(warnings))


def _floor(trace: Trace) -> float:
    """Values at or below this are not known. A server's own clamp shows as a repeated minimum."""
    steps = {tuple(step.values()) for step in trace.steps()}
    counts = Counter(value for step in steps for value in step if value > NOT_KNOWN)
    lowest = min(counts, default=0.0)
    frequent = counts[lowest] >= max(_CLAMP_COUNT, _CLAMP_SHARE * counts.total())
    return lowest if frequent and lowest <= _HIGHEST_CLAMP else NOT_KNOWN
