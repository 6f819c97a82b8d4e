"""Running plain decoding and each check's paths over the same texts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from samebits._core.bits import same_bits
from samebits._core.errors import KernelError, Unsupported, UsageError, describe, traceback_of
from samebits._core.records.cause import Cause, Kind
from samebits._diagnose.judge.oracle import Block, Oracle
from samebits._diagnose.judge.scoring import Rows, join, score
from samebits._diagnose.model.library_paths import batched_path, batchings_of, paths_of
from samebits._diagnose.model.tally import RowStore, Tally, copied, finite_alike
from samebits._hf.paths import BATCH, Path, Row, Text, decode, greedy
from samebits._hf.session import ALONE

_BATCHED_STEPS = 12  # enough for two chunks, and for a draft to be rolled back


class Crash(NamedTuple):
    cause: Cause
    traceback: str


class _Group(NamedTuple):
    """Texts whose logits are in the store: plain decoding's, the oracle's and the baseline's."""

    texts: list[Text]
    first: int  # the number of the first text in the whole comparison
    label: str
    store: RowStore
    plain_scores: dict[tuple[int, int], Rows]


@dataclass
class PathComparison:
    """Texts are added a batch at a time, and only one batch's logits exist, on disk."""

    model: Any
    checks: Sequence[str]
    oracle: Oracle | None
    scope: Callable[[Any], AbstractContextManager[Any]]  # that the paths run in, but not the oracle
    position_limit: int | None
    on_progress: Callable[[str], None]
    crashes: dict[str, Crash] = field(default_factory=dict)  # such a check is not run again
    texts: list[Text] = field(default_factory=list)
    plain: Tally = field(default_factory=lambda: Tally(decode))
    tallies: dict[str, list[Tally]] = field(default_factory=dict)

    def anew(self, model: Any, oracle: Oracle | None) -> "PathComparison":
        """Return the same checks, with no texts yet."""
        return replace(self, model=model, oracle=oracle, texts=[], plain=Tally(decode), tallies={})

    def generate(self, prompts: Sequence[Sequence[int]], tokens: int) -> None:
        """Add the texts that plain greedy decoding writes."""

        def plain(model: Any, texts: list[Text]) -> Iterator[Row]:
            for number, text in enumerate(texts):
                chosen = []
                for step, (token, logits) in enumerate(greedy(model, text.prompt, tokens)):
                    chosen.append(token)
                    yield Row(number, step, logits)
                texts[number] = Text(text.prompt, chosen)

        for first in range(0, len(prompts), BATCH):
            texts = [Text(prompt, ()) for prompt in prompts[first : first + BATCH]]
            label = f"prompts {first + 1}-{first + len(texts)} of {len(prompts)}"
            self.add(texts, self.checks, label, plain)

    def add(
        self,
        texts: list[Text],
        checks: Sequence[str],
        label: str,
        plain: Path = decode,
        further: bool = True,
    ) -> None:
        """Add some texts. Without `further`, each check runs in its first schedule only."""
        not_finite = KernelError(f"plain decoding gives NaN or infinite logits ({label})")
        with RowStore() as store:
            group = _Group(texts, len(self.texts), label, store, {})
            self.on_progress(f"{label}: plain decoding")
            with self.scope(self.model):
                for row in _timed(plain(self.model, texts), self.plain):
                    # Only the oracle can vouch for a logit of -inf.
                    if not (row.logits.max() if self.oracle else row.logits).isfinite().all():
                        raise not_finite
                    store["plain", row.text, row.step] = row.logits
            self.texts += texts
            self.on_progress(f"{label}: the model in a wider dtype")
            for block in self.oracle.rescore(texts) if self.oracle else ():
                for step, rows in enumerate(
                    zip(block.oracle, *block.baseline, strict=True), block.start
                ):
                    key = block.number, step
                    for side, logits in enumerate(rows):
                        store[side, *key] = logits
                    if not finite_alike(store["plain", *key], store[0, *key]):
                        raise not_finite
                    group.plain_scores[key] = self._score(store["plain", *key], group, *key)
            self.plain.evidence += [join([*group.plain_scores.values()])] if self.oracle else []
            for check in (name for name in checks if name not in self.crashes):
                self.on_progress(f"{label}: {check}")
                with self.scope(self.model):
                    self._check(check, group, further)

    def _check(self, check: str, group: _Group, further: bool) -> None:
        batching = None if check == "batch" else ALONE
        tallies = self.tallies.setdefault(
            check, [Tally(path, batching) for path in paths_of(check)]
        )
        for tally in (tally for tally in tallies if not tally.further):
            self._take(check, tally, group, group.texts)
        # The shortest text on which the check made calls of its own.
        numbers = [n - group.first for n in tallies[-1].drift_by_text if n >= group.first]
        if not further or tallies[-1].further or not numbers:
            return
        number = min(numbers, key=lambda n: len(group.texts[n].prompt))
        text = group.texts[number]
        for batching in batchings_of(check):
            tallies.append(tally := Tally(batched_path(check, batching), batching))
            room = (self.position_limit or 2**31) - batching.padding - len(text.prompt) + 1
            if room < 1:
                tally.skipped = "the position table has no room for padding"
            steps = room if batching.size == 1 else min(room, _BATCHED_STEPS)
            self._take(check, tally, group, [Text(text.prompt, text.tokens[:steps])], number)

    def _take(
        self, check: str, tally: Tally, group: _Group, texts: Sequence[Text], first: int = 0
    ) -> None:
        if tally.skipped or check in self.crashes:
            return
        evidence = []
        for row in _timed(self._rows(check, tally, texts, group.label), tally):
            number, step = key = first + row.text, row.step
            plain = group.store["plain", *key]
            same = same_bits(plain, row.logits)
            if not (row.shared and same):
                position = len(texts[row.text].prompt) + step
                tally.compare(plain, row.logits, group.first + number, step, position)
            if row.draft is not None:
                tally.verify(row.draft, row.logits)
            if self.oracle:
                evidence.append(
                    group.plain_scores[key] if same else self._score(row.logits, group, *key)
                )
        tally.evidence += [join(evidence)] if evidence else []

    def _rows(self, check: str, tally: Tally, texts: Sequence[Text], label: str) -> Iterator[Row]:
        try:
            yield from tally.path(self.model, texts)
        except UsageError:
            raise
        except Unsupported as error:
            tally.skipped = str(error)
        except Exception as error:
            stage = f"{check}, {label}, {tally.batching}" if tally.further else f"{check}, {label}"
            cause = Cause(kind=Kind.RAISED, detail=describe(error), stage=stage)
            self.crashes[check] = Crash(cause, traceback_of(error))

    def _score(self, logits: Tensor, group: _Group, text: int, step: int) -> Rows:
        assert self.oracle is not None
        sides = range(1 + len(self.oracle.backends))
        oracle, *baseline = (group.store[side, text, step][None] for side in sides)
        block = Block(text, group.texts[text], step, oracle, baseline, {})
        return score(logits[None], block, group.first + text)


def _timed(rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """Yield copies of the rows, which `invariant` does not watch. Only the path is timed."""
    seconds, count, start = 0.0, 0, time.perf_counter()
    for row in rows:
        logits = row.logits.cpu()
        seconds, count = seconds + time.perf_counter() - start, count + 1
        tally.digest(logits := copied(logits))
        yield row._replace(logits=logits)
        start = time.perf_counter()
    if count:
        tally.seconds.append(seconds / count)
        tally.total_seconds += seconds
        tally.tokens += count
