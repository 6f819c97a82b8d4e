"""Reading a trace, whose format is recognised by its content."""

import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from msgspec import ValidationError

from samebits._base.errors import UsageError
from samebits._base.files import json_values, read_text
from samebits._records.wording import listing, plural
from samebits._traces.arrays import array_format, read_arrays
from samebits._traces.replies import read_object
from samebits._traces.trace import ABSURD, Generation, Step, Trace

TEXT_LIMIT_MIB = 128

_NOT_KNOWN = -9999.0  # OpenAI's and vLLM's floor; llama.cpp's is the lowest float
_BARE = "token ids"


def read_trace(path: Path) -> Trace:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file. Save the trace in one, and name that")
    try:
        with path.open("rb") as file:
            kind = array_format(file.read(16))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    name, generations = read_arrays(path, kind) if kind else _read_text(path)
    trace = Trace(str(path), name, generations)
    if name == _BARE and len(generations) > 1 and all(len(g.tokens) == 1 for g in generations):
        column = Generation([one.tokens[0] for one in generations])
        return Trace(trace.name, name, [column], ("its one id a line is read as one sequence",))
    if not any(one.tokens for one in generations):
        cut = "; llama.cpp left out the first" if any(one.cut for one in generations) else ""
        raise UsageError(f"{path} holds no tokens{cut}")
    return _without_placeholders(trace)


def _read_text(path: Path) -> tuple[str, list[Generation]]:
    text = read_text(path, TEXT_LIMIT_MIB)
    opening = text.lstrip()[:5]
    if opening in ("data:", "event"):
        raise UsageError(f'{path} is a streamed reply. Record it with "stream": false')
    if not opening.startswith(("{", "[")):
        return _BARE, _bare(text, path)
    try:
        values = list(json_values(text, path))
    except UsageError:
        if "{" in text:
            raise
        return _BARE, _bare(text, path)  # as numpy prints an array
    names: list[str] = []
    generations: list[Generation] = []
    for line, value in values:
        try:
            if isinstance(value, dict):
                name, found = read_object(value)
            elif isinstance(value, list):
                name, found = _BARE, read_object({"token_ids": value})[1]
            else:
                raise UsageError(f"expected an object or a list of token ids, not {value!r:.40}")
        except (UsageError, ValidationError, RecursionError) as error:
            raise UsageError(
                f"{path}, line {line} (sequence {len(generations)}): {error}"
            ) from None
        names.append(name)
        generations += found
    return listing(names or [_BARE]), generations


def _bare(text: str, path: Path) -> list[Generation]:
    # A printed array may run over several lines.
    text = re.sub(r"\[[^\[\]]*\]", lambda row: row[0].replace("\n", " "), text)
    generations = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.startswith(("# ", "```")):
            continue
        line = re.sub(r'"([0-9]+)"', r"\1", line).replace("tensor(", "(")
        words = re.findall(r"[^\s,;|\[\]()]+", line)
        for word in words:
            if not re.fullmatch(r"[0-9]{1,9}", word):
                raise UsageError(
                    f"{path}, line {number}: {word[:40]!r} is not a token id. A trace is JSON, "
                    "an array file, or one sequence of ids a line"
                )
        # An empty cell, or a space as a thousands mark, would shift every later token.
        cells = re.split(r"[,;|]", line.strip(" \t,;|[]()"))
        if len(cells) > 1 and len(cells) != len(words):
            raise UsageError(f"{path}, line {number}: expected one token id between separators")
        if words:
            generations.append(Generation([int(word) for word in words]))
    return generations


def _without_placeholders(trace: Trace) -> Trace:
    floor = _floor(trace)
    placeholders = clamped = 0
    generations = []
    for number, one in enumerate(trace.generations):
        top: list[Step] = []
        for at, step in enumerate(one.top or ()):
            if any(math.isnan(value) or value > ABSURD for value in step.values()):
                raise UsageError(
                    f"{trace.place(number, at)} has a NaN or overflowing logprob. That is no "
                    "rounding: look for an overflow or a row with all keys masked"
                )
            known = {token: value for token, value in step.items() if value > floor}
            if list(known.values()) == [0.0]:
                known, placeholders = {}, placeholders + 1
            else:
                clamped += len(step) - len(known)
            top.append(known)
        generations.append(replace(one, top=top if any(top) else None))
    warnings = []
    if placeholders:
        warnings.append(
            f"treated as missing: {plural(placeholders, 'step')} with a placeholder logprob of 0.0 "
            "and no alternatives"
        )
    if clamped:
        warnings.append(f"treated as missing: {plural(clamped, 'clamped or null logprob')}")
    if cut := sum(one.cut for one in generations):
        warnings.append(
            "the server left out tokens that end inside a character, so only the steps before "
            f"the first such gap are used in {plural(cut, 'sequence')}"
        )
    return replace(trace, generations=generations, warnings=tuple(warnings))


def _floor(trace: Trace) -> float:
    """Values at or below this are not known. A server's own clamp shows as a repeated minimum."""
    steps = {tuple(step.values()) for one in trace.generations for step in one.top or ()}
    counts = Counter(value for step in steps for value in step if value > _NOT_KNOWN)
    lowest = min(counts, default=0.0)
    return lowest if lowest < 0 and counts[lowest] >= max(5, counts.total() / 100) else _NOT_KNOWN
