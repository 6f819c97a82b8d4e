"""Runs plain decoding and each check's paths over the same texts."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from samebits._core.bits import as_integers, same_bits
from samebits._core.errors import KernelError, Unsupported, UsageError, describe, traceback_of
from samebits._core.records.cause import Cause, Kind
from samebits._diagnose.judge.oracle import Block, Oracle
from samebits._diagnose.judge.scoring import score
from samebits._diagnose.model.library_paths import batched_path, batchings_of, paths_of
from samebits._diagnose.model.tally import RowStore, Tally, copied, finite_alike
from samebits._hf.paths import BATCH, Path, Row, Text, decode, greedy
from samebits._hf.session import ALONE

_BATCHED_STEPS = 12  # enough for two chunks, and for a draft to be rolled back


class Crash(NamedTuple):
    cause: Cause
    traceback: str


class _Group(NamedTuple):
    """Texts that run together. The store has each path's logits, by tally, text and step."""

    texts: list[Text]
    first: int  # the number of the first text in the whole comparison
    label: str
    store: RowStore


@dataclass
class PathComparison:
    """Compares each check with plain decoding. Only one batch of texts has its logits kept."""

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

    def restarted(self, model: Any, oracle: Oracle | None) -> "PathComparison":
        """Return a comparison of the same checks on another model, with no texts yet."""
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
        rebatch: bool = True,
    ) -> None:
        """Add some texts. With `rebatch`, checks also run at other batch sizes and paddings."""
        with RowStore() as store:
            group = _Group(texts, len(self.texts), label, store)
            self.on_progress(f"{label}: plain decoding")
            with self.scope(self.model):
                for row in _timed(plain(self.model, texts), self.plain):
                    # A logit of -inf is allowed only if the oracle can confirm it.
                    if not (row.logits.max() if self.oracle else row.logits).isfinite().all():
                        raise _not_finite(label)
                    store[self.plain, row.text, row.step] = row.logits
            self.texts += texts
            for check in (name for name in checks if name not in self.crashes):
                self.on_progress(f"{label}: {check}")
                with self.scope(self.model):
                    self._check(check, group, rebatch)
            self.on_progress(f"{label}: the model in a wider dtype")
            for block in self.oracle.rescore(texts) if self.oracle else ():
                self._score(block, group)

    def _check(self, check: str, group: _Group, rebatch: bool) -> None:
        """Run a check on a group. Its other batch sizes and paddings run once, on one text."""
        batching = None if check == "batch" else ALONE
        tallies = self.tallies.setdefault(check, [Tally(p, batching) for p in paths_of(check)])
        for tally in (tally for tally in tallies if not tally.rebatched):
            self._take(check, tally, group, group.texts)
        # The shortest text on which the check made calls of its own.
        numbers = [n - group.first for n in tallies[-1].drift_by_text if n >= group.first]
        if not rebatch or tallies[-1].rebatched or not numbers:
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
        """Run one path, and count its rows. `first` is the place of its first text in the group."""
        if tally.skipped or check in self.crashes:
            return
        for row in _timed(self._rows(check, tally, texts, group.label), tally):
            number, step = first + row.text, row.step
            plain = group.store[self.plain, number, step]
            if not (row.shared and same_bits(plain, row.logits)):
                position = len(texts[row.text].prompt) + step
                tally.compare(plain, row.logits, group.first + number, step, position)
            if row.draft is not None:
                tally.verify(row.draft, row.logits)
            if self.oracle:
                group.store[tally, number, step] = row.logits

    def _rows(self, check: str, tally: Tally, texts: Sequence[Text], label: str) -> Iterator[Row]:
        try:
            yield from tally.path(self.model, texts)
        except UsageError:
            raise
        except Unsupported as error:
            tally.skipped = str(error)
        except Exception as error:
            stage = f"{check}, {label}" + (f", {tally.batching}" if tally.rebatched else "")
            cause = Cause(kind=Kind.RAISED, detail=describe(error), stage=stage)
            self.crashes[check] = Crash(cause, traceback_of(error))

    def _score(self, block: Block, group: _Group) -> None:
        """Score every path's logits against a block of the oracle's. A path may have fewer rows."""
        for tally in chain([self.plain], *self.tallies.values()):
            keys = ((tally, block.number, block.start + at) for at in range(len(block.oracle)))
            if not (rows := [group.store[key] for key in keys if key in group.store.index]):
                continue
            logits, count = torch.stack(rows).to(block.oracle.device), len(rows)
            baseline = [path[:count] for path in block.baseline]
            head = replace(block, oracle=block.oracle[:count], baseline=baseline)
            if tally is self.plain and not finite_alike(logits, head.oracle):
                raise _not_finite(group.label)
            tally.evidence.append(score(logits, head, group.first + block.number))


def _not_finite(label: str) -> KernelError:
    return KernelError(f"plain decoding gives NaN or infinite logits ({label})")


def _timed(rows: Iterator[Row], tally: Tally) -> Iterator[Row]:
    """Yield a CPU copy of each row. Add the rows' bits and the path's own time to the tally."""
    seconds, count, start = 0.0, 0, time.perf_counter()
    for row in rows:
        logits = row.logits.cpu()
        seconds, count = seconds + time.perf_counter() - start, count + 1
        logits = copied(logits)
        tally.sha.update(as_integers(logits).numpy().data)
        yield row._replace(logits=logits)
        start = time.perf_counter()
    if count:
        tally.seconds.append(seconds / count)
        tally.total_seconds += seconds
        tally.tokens += count
