"""Running plain decoding and each check's paths over the same texts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from samebits._base.errors import KernelError, Unsupported, UsageError, describe
from samebits._diagnose.evidence import Rows, join
from samebits._diagnose.reference import Reference
from samebits._diagnose.scoring import score
from samebits._hf.paths import BATCH, Path, Row, Text, decode, greedy
from samebits._models.library_paths import paths_of
from samebits._models.store import RowStore
from samebits._models.tally import Tally

Scope = Callable[[Any], AbstractContextManager[Any]]


@dataclass
class PathComparison:
    """Texts are added a batch at a time, and only one batch's logits exist, on disk."""

    model: Any
    checks: Sequence[str]
    reference: Reference | None  # for `model`
    block: Scope = nullcontext  # what the paths run in; the oracle and its yardstick never do
    on_progress: Callable[[str], None] = lambda _: None
    texts: list[Text] = field(default_factory=list)
    plain: Tally = field(default_factory=Tally)
    tallies: dict[str, list[Tally]] = field(default_factory=dict)

    def decode(self, prompts: Sequence[Sequence[int]], tokens: int) -> None:
        """Add the texts that plain greedy decoding writes."""

        def plain(model: Any, group: list[Text]) -> Iterator[Row]:
            for number, text in enumerate(group):
                chosen = []
                for step, (token, logits) in enumerate(greedy(model, text.prompt, tokens)):
                    chosen.append(token)
                    yield Row(number, step, logits)
                group[number] = Text(text.prompt, chosen)

        for first in range(0, len(prompts), BATCH):
            group = [Text(prompt, ()) for prompt in prompts[first : first + BATCH]]
            label = f"prompts {first + 1}-{first + len(group)} of {len(prompts)}"
            self._add(group, plain, self.checks, label)

    def follow(self, texts: Sequence[Text], label: str, without: Sequence[str] = ()) -> None:
        """Add texts whose tokens are given."""
        self._add(list(texts), decode, [name for name in self.checks if name not in without], label)

    def _add(self, group: list[Text], plain: Path, checks: Sequence[str], label: str) -> None:
        first = len(self.texts)
        with RowStore() as store:
            self.on_progress(f"{label}: plain decoding")
            with self.block(self.model):
                for row in _timed(plain(self.model, group), self.plain):
                    if not row.logits.max().isfinite():
                        raise KernelError("plain decoding gives NaN or infinite logits")
                    store["plain", row.text, row.step] = row.logits
                    self.plain.digest(row.logits)
            self.texts += group
            scorer = _Scorer(store, group, first)
            if self.reference is not None:
                self.on_progress(f"{label}: the oracle")
                self.plain.evidence.append(scorer.prepare(self.reference))
            for check in checks:
                paths = paths_of(check)
                tallies = self.tallies.setdefault(check, [Tally() for _ in paths])
                self.on_progress(f"{label}: {check}")
                for path, tally in zip(paths, tallies, strict=True):
                    if tally.skipped is None:
                        with self.block(self.model):
                            self._take(path, tally, scorer)

    def _take(self, path: Path, tally: Tally, scorer: "_Scorer") -> None:
        evidence = []
        for row in _timed(_or_skipped(path, self.model, scorer.group, tally), tally):
            tally.digest(row.logits)
            plain, same = scorer.store["plain", row.text, row.step], True
            if not row.shared:
                position = len(scorer.group[row.text].prompt) + row.step
                same = tally.compare(plain, row.logits, scorer.first + row.text, row.step, position)
            if row.draft is not None:
                tally.verify(row.draft, row.logits)
            if self.reference is not None:
                key = row.text, row.step
                evidence.append(scorer.plain[key] if same else scorer.score(row.logits, *key))
        if evidence:
            tally.evidence.append(join(evidence))


class _Scorer:
    """Sets a row against the oracle's and the baseline paths', which wait in the store."""

    def __init__(self, store: RowStore, group: list[Text], first: int) -> None:
        self.store, self.group, self.first = store, group, first
        self.sides = 0
        self.plain: dict[tuple[int, int], Rows] = {}

    def prepare(self, reference: Reference) -> Rows:
        """Returns the evidence about plain decoding."""
        self.sides = 1 + len(reference.backends)
        for number, text in enumerate(self.group):
            for block in reference.blocks(text):
                for side, logits in enumerate((block.oracle, *block.baseline)):
                    for step, row in enumerate(logits, block.start):
                        self.store[side, number, step] = row
            for step in range(len(text.tokens)):
                row = self.store["plain", number, step]
                self.plain[number, step] = self.score(row, number, step)
        return join(list(self.plain.values()))

    def score(self, logits: Tensor, text: int, step: int) -> Rows:
        oracle, *baseline = (self.store[side, text, step][None] for side in range(self.sides))
        return score(
            logits[None],
            oracle,
            baseline,
            sequence=self.first + text,
            prompt_length=len(self.group[text].prompt),
            first_step=step,
        )


def _or_skipped(path: Path, model: Any, texts: Sequence[Text], tally: Tally) -> Iterator[Row]:
    try:
        yield from path(model, texts)
    except UsageError:
        raise
    except Unsupported as error:
        tally.skipped = str(error)
    except Exception as error:  # few models say beforehand which masks and caches they refuse
        tally.skipped = f"the model raised {describe(error)}"


def _timed(rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """The rows on the CPU. Only the time taken to get them there is counted."""
    seconds, count, start = 0.0, 0, time.perf_counter()
    for row in rows:
        row = row._replace(logits=row.logits.cpu())
        seconds, count = seconds + time.perf_counter() - start, count + 1
        yield row
        start = time.perf_counter()
    if count:
        tally.seconds.append(seconds / count)
        tally.total_seconds += seconds
        tally.tokens += count
