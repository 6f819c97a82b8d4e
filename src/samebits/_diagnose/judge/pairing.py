"""Which sequence of one trace answers the same request as which of another, and its prompt."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._core.text import listing, plural
from samebits._diagnose.judge.drift import common_steps
from samebits._diagnose.traces.trace import Generation, Token, Trace
from samebits._hf.prompts import Prompt

_PADDING, _PADDING_SHARE = 512, 0.25  # of a vocabulary: more than engines are known to add
_OPENING = 8  # tokens; chosen so that answers to different prompts seldom share them

_Key = Callable[[Generation], Hashable]


def paired(traces: Sequence[Trace], prompts: list[Prompt] | None, path: Path | None) -> list[Trace]:
    """In the first trace's order. A missing prompt is the user's, or else the other trace's."""
    first = _with_prompts(traces[0], prompts, path)
    if len(traces) == 1:
        return [first]
    second = _with_prompts(in_order_of(first, traces[1]), prompts, path)
    return [_borrowing(first, second), _borrowing(second, first)]


def in_order_of(a: Trace, b: Trace) -> Trace:
    """`b` with its sequences paired to those of `a`: by id, then by prompt, and then by line."""
    if len(a.generations) != len(b.generations):
        names = [{one.name for one in trace.generations if one.name} for trace in (a, b)]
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
        for theirs, other in free.items():
            waiting[key(other)].append(theirs)
        for ours, one in enumerate(a.generations):
            queue = waiting[key(one)] if ours not in partners and key(one) else None
            # An id may be a counter that gave another request this number in the other run.
            if queue and not _prompt_difference(one, free[queue[0]]):
                partners[ours] = queue.popleft()
                del free[partners[ours]]
                moved_by += [basis] * (partners[ours] != ours)
    if not moved_by:
        return b
    rest = iter(free)
    order = [partners[n] if n in partners else next(rest) for n in range(len(a.generations))]
    warning = f"paired by {listing(moved_by)}; its sequences are numbered as those of {a.name}"
    generations = [b.generations[number] for number in order]
    return replace(b, generations=generations, warnings=(*b.warnings, warning))


def _keys(a: Trace, b: Trace) -> list[tuple[str, _Key]]:
    def text(one: Generation) -> str | None:
        return repr((one.prompt, one.tokens)) if one.prompt else None

    # Several samples of each prompt, such as a sampler's and the trainer's scores for them.
    same_texts = Counter(map(text, a.generations)) == Counter(map(text, b.generations))
    prompt: _Key = text if same_texts else lambda one: text(replace(one, tokens=[]))
    return [
        ("id", lambda one: one.name),
        ("prompt", prompt),
        ("prompt", lambda one: repr(one.prompt_text) if one.prompt_text else None),
    ]


def seem_shuffled(a: Trace, b: Trace) -> bool:
    """Whether a sequence that only its line pairs seems to answer another request."""
    pairs = list(zip(a.generations, b.generations, strict=True))
    some_named = any(one.name and one.name == other.name for one, other in pairs)
    texts = sorted(_spelt(other.tokens) for other in b.generations)

    def has_a_better_match(one: Generation, other: Generation) -> bool:
        opening = _spelt(one.tokens[: max(common_steps(one, other), _OPENING)])
        at = bisect_left(texts, opening)
        found = at < len(texts) and texts[at].startswith(opening)
        return found and not _spelt(other.tokens).startswith(opening)

    return any(
        (some_named and one.name and other.name) or has_a_better_match(one, other)
        for one, other in pairs
        if not (one.name and one.name == other.name)
        if not all(side.prompt and not side.borrowed for side in (one, other))
    )


def _spelt(tokens: list[Token]) -> str:
    return "".join(f"{token!r} " for token in tokens)


def check_pairing(a: Trace, b: Trace) -> None:
    for number, (one, other) in enumerate(zip(a.generations, b.generations, strict=True)):
        if difference := _prompt_difference(one, other):
            raise UsageError(
                f"the prompts of sequence {number} differ between {a.name} and {b.name}: "
                f"{difference}. Check the order, the BOS token and the chat template"
            )
        if one.logits and other.logits and not same_width(one.logits.width, other.logits.width):
            raise UsageError(
                f"{a.name} has logits for a vocabulary of {one.logits.width:,} and {b.name} for "
                f"{other.logits.width:,}, so they do not come from the same model"
            )


def same_width(a: int, b: int) -> bool:
    """Engines pad the vocabulary, or cut the model's padding off."""
    return abs(a - b) <= min(_PADDING, _PADDING_SHARE * max(a, b))


def _prompt_difference(one: Generation, other: Generation) -> str | None:
    x, y = one.prompt, other.prompt
    if x and y and type(x[0]) is not type(y[0]):
        x, y = one.prompt_text or x, other.prompt_text or y
    if x and y and type(x[0]) is type(y[0]) and x != y:
        unit = {str: "character", int: "token"}.get(type(x[0]), "message")
        pairs = enumerate(zip(x, y, strict=False))
        return f"from {unit} {next((n for n, (p, q) in pairs if p != q), min(len(x), len(y)))} on"
    m, n = (
        len(g.prompt) if g.prompt and isinstance(g.prompt[0], int) else g.prompt_length
        for g in (one, other)
    )
    return f"{m} tokens against {n}" if m and n and m != n else None


def _with_prompts(trace: Trace, prompts: list[Prompt] | None, path: Path | None) -> Trace:
    if not prompts:
        return trace
    if len(prompts) not in (1, len(trace.generations)):
        raise UsageError(
            f"{path} has {plural(len(prompts), 'prompt')}, but {trace.name} has "
            f"{plural(len(trace.generations), 'sequence')}. Give one prompt for each, in the same "
            "order; JSON Lines can hold prompts of several lines"
        )
    generations = []
    for number, one in enumerate(trace.generations):
        prompt = prompts[number % len(prompts)]
        if one.prompt and type(one.prompt[0]) is type(prompt[0]) and one.prompt != prompt:
            raise UsageError(
                f"{trace.place(number)} holds its own prompt, and the one in {path} does not "
                "match it"
            )
        # Ids say more than text, whichever side has them.
        kept = one.prompt and (isinstance(one.prompt[0], int) or not isinstance(prompt[0], int))
        generations.append(one if kept else replace(one, prompt=prompt, borrowed=True))
    return replace(trace, generations=generations)


def _borrowing(trace: Trace, lender: Trace) -> Trace:
    generations = [
        one if one.prompt else replace(one, prompt=other.prompt, borrowed=True)
        for one, other in zip(trace.generations, lender.generations, strict=True)
    ]
    return replace(trace, generations=generations)
