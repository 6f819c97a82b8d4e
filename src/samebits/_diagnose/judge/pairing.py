"""Finds which sequences of two traces answer the same request, and gives each its prompt."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from samebits._core.errors import UsageError
from samebits._core.files import is_token_ids
from samebits._core.text import plural
from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.contrast import common_steps, first_unequal
from samebits._diagnose.traces.read import PLAIN_TEXT, read_trace
from samebits._diagnose.traces.request import TEMPLATE_KEYS
from samebits._diagnose.traces.trace import Generation, Token, Trace
from samebits._hf.prompts import Prompt, read_prompts

_PADDING, _PADDING_SHARE = 512, 0.25  # of a vocabulary: more than engines are known to add
_OPENING = 8  # tokens, which answers to different prompts seldom share

_Key = Callable[[Generation], Hashable]


def read_paired(
    paths: Sequence[Path], prompts_path: Path | None = None, width: int | None = None
) -> list[Trace]:
    """Read one or two traces, and put the second in the order of the first.

    A sequence that lacks its prompt takes it from `prompts_path`, or else from the other trace.
    """
    traces = [read_trace(path, width) for path in paths]
    prompts = read_prompts(prompts_path) if prompts_path else []
    if len(traces) == 1 and len(prompts) != len(traces[0].generations):
        traces = _sides(traces[0])
    first, *others = (_split_lines(trace) if len(prompts) > 1 else trace for trace in traces)
    first = _with_prompts(first, prompts, prompts_path)
    if not others:
        return [first]
    second = _with_prompts(in_order_of(first, others[0]), prompts, prompts_path)
    for number, (a, b) in enumerate(zip(first.generations, second.generations, strict=True)):
        if not _same_request(a, b):
            unit, at = _first_difference(*_comparable_prompts(a, b))
            raise UsageError(
                f"the prompts of sequence {number} differ between {first.name} and {second.name}, "
                f"from {unit} {at} on. Both must answer the same prompts"
            )
        if a.logits and b.logits and not same_width(a.logits.width, b.logits.width):
            raise UsageError(
                f"{first.name} has logits for a vocabulary of {a.logits.width:,} and {second.name} "
                f"for {b.logits.width:,}, so they do not come from the same model"
            )
    return [_borrowing(first, second), _borrowing(second, first)]


def _sides(trace: Trace) -> list[Trace]:
    """Split a file that holds two runs, such as a sampler's logprobs and a trainer's."""
    sides: dict[str | None, list[Generation]] = defaultdict(list)
    for generation in trace.generations:
        sides[generation.side].append(generation)
    if len(sides) != 2 or None in sides:
        return [trace]
    return [replace(trace, name=f"{trace.name} [{k}]", generations=v) for k, v in sides.items()]


def _split_lines(trace: Trace) -> Trace:
    """Read each line of a plain text as a sequence."""
    if trace.format != PLAIN_TEXT:
        return trace
    lines = filter(str.strip, trace.generations[0].text[0].split("\n"))
    return replace(trace, generations=[Generation([], text=(line,)) for line in lines])


def in_order_of(a: Trace, b: Trace) -> Trace:
    """Reorder `b` to pair its sequences with those of `a`: by id, then prompt, and then line."""
    if len(a.generations) != len(b.generations):
        names = [{g.name for g in trace.generations if g.name} for trace in (a, b)]
        lone = sorted(names[0] ^ names[1]) if names[0] & names[1] else []
        raise UsageError(
            f"{a.name} has {plural(len(a.generations), 'sequence')} and {b.name} has "
            f"{len(b.generations):,}. Both must answer the same prompts"
            + (f", but only one has {lone[0]!r:.80}" if lone else "")
        )
    partners: dict[int, int] = {}
    free, moved_by = dict(enumerate(b.generations)), []
    for basis, key in _keys(a, b):
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for number, theirs in free.items():
            waiting[key(theirs)].append(number)
        for number, ours in enumerate(a.generations):
            queue = waiting[key(ours)] if number not in partners and key(ours) else None
            # An id may be a counter that gave another request this number in the other run.
            if queue and (basis != "id" or not _prompt_difference(ours, free[queue[0]])):
                partners[number] = queue.popleft()
                del free[partners[number]]
                moved_by += [basis] if partners[number] != number else []
    if not moved_by:
        return b
    rest = iter(free)
    order = [partners[n] if n in partners else next(rest) for n in range(len(a.generations))]
    warnings = *b.warnings, Finding("reordered", keys=moved_by, other=a.name)
    return replace(b, generations=[b.generations[number] for number in order], warnings=warnings)


def _keys(a: Trace, b: Trace) -> list[tuple[str, _Key]]:
    def whole(generation: Generation) -> str | None:
        return repr((generation.prompt, generation.tokens)) if generation.prompt else None

    # Several samples of each prompt, such as a sampler's and the trainer's scores for them.
    same_texts = Counter(map(whole, a.generations)) == Counter(map(whole, b.generations))
    return [
        ("id", lambda g: g.name),
        ("prompt", whole if same_texts else lambda g: g.prompt and repr(g.prompt)),
        ("prompt", lambda g: g.prompt_text and repr(g.prompt_text)),
    ]


def seem_shuffled(a: Trace, b: Trace) -> bool:
    """Tell whether a sequence that is paired only by its line seems to answer another request."""
    pairs = list(zip(a.generations, b.generations, strict=True))
    some_named = any(ours.name and ours.name == theirs.name for ours, theirs in pairs)
    texts = sorted(_spelt(theirs.tokens) for theirs in b.generations)

    def has_a_better_match(ours: Generation, theirs: Generation) -> bool:
        opening = _spelt(ours.tokens[: max(common_steps(ours, theirs), _OPENING)])
        at = bisect_left(texts, opening)
        matched = at < len(texts) and texts[at].startswith(opening)
        return matched and not _spelt(theirs.tokens).startswith(opening)

    return any(
        (some_named and ours.name and theirs.name) or has_a_better_match(ours, theirs)
        for ours, theirs in pairs
        if not (ours.name and ours.name == theirs.name)
        if not all(side.prompt and not side.borrowed for side in (ours, theirs))
    )


def _spelt(tokens: list[Token]) -> str:
    return "".join(f"{token!r} " for token in tokens)


def same_width(a: int, b: int) -> bool:
    """Compare two vocabularies' sizes. Engines add padding, or cut the model's off."""
    return abs(a - b) <= min(_PADDING, _PADDING_SHARE * max(a, b))


def _comparable_prompts(a: Generation, b: Generation) -> tuple[Any, Any]:
    for x, y in ((a.prompt, b.prompt), (a.prompt_text or a.prompt, b.prompt_text or b.prompt)):
        if x and y and type(x[0]) is type(y[0]):
            return x, y
    return (), ()


def different_prompts(a: Trace, b: Trace) -> Finding | None:
    differences = map(_prompt_difference, a.generations, b.generations, count())
    return next(filter(None, differences), None)


def _prompt_difference(a: Generation, b: Generation, sequence: int = 0) -> Finding | None:
    """Compare two prompts, or else their counts of tokens."""
    x, y = _comparable_prompts(a, b)
    if x != y:
        unit, at = _first_difference(x, y)
        return Finding("prompts_differ", sequence=sequence, unit=unit, at=at)
    m, n = (len(g.prompt or ()) if is_token_ids(g.prompt) else g.prompt_length for g in (a, b))
    return Finding("prompt_lengths_differ", sequence=sequence) if m and n and m != n else None


def _first_difference(a: Prompt, b: Prompt) -> tuple[str, int]:
    return {str: "character", int: "token"}.get(type(a[0]), "message"), first_unequal(a, b)


def _same_request(a: Generation, b: Generation) -> bool:
    """Tell whether one prompt is the other with something added, as by a BOS or a template."""
    shorter, longer = sorted(_comparable_prompts(a, b), key=len)
    rest = iter(longer)
    same_text = a.prompt_text is not None and a.prompt_text == b.prompt_text
    return same_text or all(item in rest for item in shorter)


def _with_prompts(trace: Trace, prompts: list[Prompt], path: Path | None) -> Trace:
    if not prompts:
        return trace
    if len(prompts) not in (1, len(trace.generations)):
        raise UsageError(
            f"{path} has {plural(len(prompts), 'prompt')}, but {trace.name} has "
            f"{plural(len(trace.generations), 'sequence')}. Give one prompt for each, in the same "
            "order; JSON Lines can hold prompts and texts of several lines"
        )
    generations = []
    for number, generation in enumerate(trace.generations):
        given, held = prompts[number % len(prompts)], generation.prompt
        if held and type(held[0]) is type(given[0]) and held != given:
            raise UsageError(
                f"{trace.place(number)} holds its own prompt, and the one in {path} does not "
                "match it"
            )
        # Ids say more than text, whichever side has them, and settle what a template did.
        if not (held and (isinstance(held[0], int) or not isinstance(given[0], int))):
            settled = TEMPLATE_KEYS if isinstance(given[0], int) else []
            unused = tuple(name for name in generation.unused if name not in settled)
            generation = replace(generation, prompt=given, borrowed=True, unused=unused)
        generations.append(generation)
    return replace(trace, generations=generations)


def _borrowing(trace: Trace, lender: Trace) -> Trace:
    """Give the sequences that lack a prompt those of the other trace."""
    generations = [
        ours if ours.prompt else replace(ours, prompt=theirs.prompt, borrowed=True)
        for ours, theirs in zip(trace.generations, lender.generations, strict=True)
    ]
    return replace(trace, generations=generations)
