"""Running plain decoding and each check's paths over the same texts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, Unsupported, UsageError, describe, traceback_of
from samebits._diagnose.judge.evidence import Rows, join
from samebits._diagnose.judge.reference import Reference
from samebits._diagnose.judge.scoring import score
from samebits._diagnose.model.library_paths import batched_path, batchings_of, paths_of
from samebits._diagnose.model.store import RowStore
from samebits._diagnose.model.tally import Tally, finite_alike
from samebits._hf.batching import ALONE
from samebits._hf.paths import BATCH, Path, Row, Text, decode, greedy

Scope = Callable[[Any], AbstractContextManager[Any]]

_BATCHED_STEPS = 12  # enough for two chunks, and for a draft to be rolled back
# Their verifying calls are those of `chain`, and each would cost two more long prefills.
_NOT_PROBED_LONG = ("ngram", "draft")


class Crash(NamedTuple):
    reason: str
    traceback: str


@dataclass
class PathComparison:
    """Texts are added a batch at a time, and only one batch's logits exist, on disk."""

    model: Any
    checks: Sequence[str]
    reference: Reference | None  # for `model`
    block: Scope  # what the paths run in; the oracle and the baseline paths never do
    position_limit: int | None
    on_progress: Callable[[str], None]
    crashes: dict[str, Crash]  # by check. One that has crashed is not run again
    texts: list[Text] = field(default_factory=list)
    plain: Tally = field(default_factory=lambda: Tally(decode))
    tallies: dict[str, list[Tally]] = field(default_factory=dict)

    def anew(self, model: Any, reference: Reference | None) -> "PathComparison":
        """The same checks, with no texts yet."""
        empty: dict[str, Any] = {"texts": [], "plain": Tally(decode), "tallies": {}}
        return replace(self, model=model, reference=reference, **empty)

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

    def follow(self, texts: Sequence[Text], label: str) -> None:
        """Add texts whose tokens are given."""
        self._add(list(texts), decode, self.checks, label)

    def probe(self, text: Text, label: str) -> None:
        """Add one long text, in each check's first schedule only."""
        checks = [name for name in self.checks if name not in _NOT_PROBED_LONG]
        self._add([text], decode, checks, label, further=False)

    def _add(
        self,
        group: list[Text],
        plain: Path,
        checks: Sequence[str],
        label: str,
        further: bool = True,
    ) -> None:
        with RowStore() as store:
            self.on_progress(f"{label}: plain decoding")
            scorer = _Scorer(store, group, len(self.texts), label)
            with self.block(self.model):
                for row in _timed(plain(self.model, group), self.plain):
                    # Only the oracle can vouch for a logit of -inf.
                    if not (row.logits.max() if self.reference else row.logits).isfinite().all():
                        raise scorer.not_finite()
                    store["plain", row.text, row.step] = row.logits
                    self.plain.digest(row.logits)
            self.texts += group
            if self.reference is not None:
                self.on_progress(f"{label}: the oracle")
                self.plain.evidence.append(scorer.prepare(self.reference))
            for check in (name for name in checks if name not in self.crashes):
                self.on_progress(f"{label}: {check}")
                with self.block(self.model):
                    self._check(check, scorer, further)

    def _check(self, check: str, scorer: "_Scorer", further: bool) -> None:
        batching = None if check == "batch" else ALONE
        tallies = self.tallies.setdefault(check, [Tally(own, batching) for own in paths_of(check)])
        for tally in tallies:
            if not tally.further:
                self._take(check, tally, scorer, scorer.group)
        # The shortest text on which the check made calls of its own.
        numbers = [n - scorer.first for n in tallies[-1].drift_by_text if n >= scorer.first]
        if not further or tallies[-1].further or not numbers:
            return
        number = min(numbers, key=lambda n: len(scorer.group[n].prompt))
        for batching in batchings_of(check):
            tallies.append(tally := Tally(batched_path(check, batching), batching))
            text = scorer.group[number]
            room = (self.position_limit or 2**31) - batching.padding - len(text.prompt) + 1
            if room < 1:
                tally.skipped = "the position table has no room for padding"
            steps = room if batching.size == 1 else min(room, _BATCHED_STEPS)
            self._take(check, tally, scorer, [Text(text.prompt, text.tokens[:steps])], number)

    def _take(
        self, check: str, tally: Tally, scorer: "_Scorer", texts: Sequence[Text], first: int = 0
    ) -> None:
        if tally.skipped or check in self.crashes:
            return
        evidence = []
        for row in _timed(self._rows(check, tally, texts, scorer.label), tally):
            tally.digest(row.logits)
            number, step = key = first + row.text, row.step
            plain = scorer.store["plain", *key]
            same = same_bits(plain, row.logits)
            if not (row.shared and same):
                position = len(texts[row.text].prompt) + step
                tally.compare(plain, row.logits, scorer.first + number, step, position)
            if row.draft is not None:
                tally.verify(row.draft, row.logits)
            if self.reference is not None:
                evidence.append(scorer.plain[key] if same else scorer.score(row.logits, *key))
        if evidence:
            tally.evidence.append(join(evidence))

    def _rows(self, check: str, tally: Tally, texts: Sequence[Text], label: str) -> Iterator[Row]:
        try:
            yield from tally.path(self.model, texts)
        except UsageError:
            raise
        except Unsupported as error:
            tally.skipped = str(error)
        except Exception as error:
            where = f"{label}, {tally.batching}" if tally.further else label
            reason = f"{check} crashed ({where}): {describe(error)}"
            self.crashes[check] = Crash(reason, traceback_of(error))


class _Scorer:
    """Sets a row against the oracle's and the baseline paths', which wait in the store."""

    def __init__(self, store: RowStore, group: list[Text], first: int, label: str) -> None:
        self.store, self.group, self.first, self.label = store, group, first, label
        self.sides = 0
        self.plain: dict[tuple[int, int], Rows] = {}

    def not_finite(self) -> KernelError:
        return KernelError(f"plain decoding gives NaN or infinite logits ({self.label})")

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
                if not finite_alike(row, self.store[0, number, step]):
                    raise self.not_finite()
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
