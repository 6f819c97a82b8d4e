"""Decides whether a check differs by rounding or by a fault, and tests likely causes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from samebits._core.suites.dtypes import dtype_name
from samebits._diagnose.findings import GRAVITY, Finding, Kind, Verdict
from samebits._diagnose.judge.diagnosis import Judgement
from samebits._diagnose.judge.judge import judge
from samebits._diagnose.judge.scoring import Rows, join
from samebits._diagnose.model.comparison import PathComparison
from samebits._diagnose.model.library_paths import other_backend
from samebits._diagnose.model.tally import Tally, copied
from samebits._hf.paths import Path, Text, decode, no_cache
from samebits._hf.session import Batching, Places, cache_argument, is_recurrent
from samebits._hf.tracing import Rerouting, pairs_by_place, rerouting, trace

_FP32_ROUNDING = 1e-3  # relative; thousands of times what fp32's rounding does to a hidden state
# As shares of the fault's size: how far an experiment must move the logits, and how much may
# remain after a cure. Where nothing leaks, the logits move by 0.
_MOVED, _CURED = 0.05, 0.25
_STATES = ("recurrent_states", "ssm_states")  # in transformers' caches
_LEAKS: tuple[Kind, ...] = ("padding_leak", "neighbour_leak", "draft_leak")

_Experiment = Callable[[dict[str, Any], Places], None]  # changes the arguments of a call in place


@dataclass(frozen=True)
class CheckDiagnosis:
    verdict: Verdict
    evidence: Finding
    faulty: tuple[Batching | None, ...] = ()  # the batchings that went wrong

    def within(self, kind: Kind, **facts: Any) -> "CheckDiagnosis":
        """Wrap the evidence in a finding that says more about it."""
        return replace(self, evidence=Finding(kind, finding=self.evidence, **facts))


SAME_BITS = CheckDiagnosis("identical", Finding("same_bits"))


@dataclass
class Examiner:
    """Diagnoses the checks of one comparison. It runs the model again to find a cause."""

    run: PathComparison
    is_moe: bool
    all_invariant: bool  # every op is invariant, so rounding cannot make a difference

    def examine(self, check: str) -> CheckDiagnosis:
        tallies = [tally for tally in self.run.tallies.get(check, ()) if tally.tokens]
        differing = [tally for tally in tallies if tally.differs]
        if broken := [tally for tally in tallies if tally.nonfinite_rows]:
            count = sum(tally.nonfinite_rows for tally in broken)
            path = f"{other_backend(self.run.model)} attention" if check == "backend" else check
            return _fault(Finding("nonfinite_rows", path=path, count=count), broken, tallies)
        if self.all_invariant:
            if not differing:
                return SAME_BITS
            return self._explained(Finding("logic_differs"), differing, tallies)
        if self.run.oracle is None:
            return CheckDiagnosis("inconclusive", Finding("no_oracle"))
        if flaw := self.run.oracle.flaw:
            # Even in the wider dtype, the model's logits depend on how it is called. That is a
            # fault in the checks that vary the same thing, and the others have no reference.
            reached = (flaw.kind == "oracle_backends") == (check == "backend")
            verdict: Verdict = "fault" if reached else "inconclusive"
            return CheckDiagnosis(verdict, flaw) if differing else SAME_BITS

        judged = [(tally, self._judged(tally)) for tally in tallies]
        if faults := [(tally, result) for tally, result in judged if result.verdict == "fault"]:
            return self._explained(faults[0][1].reason, [tally for tally, _ in faults], tallies)
        # One batch size and padding gives too few rows to be cleared alone, so they are pooled.
        pooled = self._judge([rows for tally in tallies for rows in tally.evidence], self.is_moe)
        sides = CheckDiagnosis(pooled.verdict, pooled.reason), self._plain
        return max(sides, key=lambda side: GRAVITY.index(side.verdict))

    def rerouted(self, check: str) -> Rerouting | None:
        """Look for tokens that went to other experts, in the batching that drifted most."""
        tally = max(self.run.tallies[check], key=lambda tally: tally.difference.max_abs)
        return self._rerouting(tally) if self.is_moe and tally.difference.differing else None

    @cached_property
    def _plain(self) -> CheckDiagnosis:
        """Diagnose plain decoding itself, since a check may be the side that is right."""
        plain = self.run.plain
        judged = self._judged(plain)
        reason = Finding("in_plain_decoding", finding=judged.reason)
        if judged.verdict == "fault":
            return replace(self._explained(reason, [plain], [plain]), faulty=())
        return CheckDiagnosis(judged.verdict, reason)

    @property
    def _seldom_reroutes(self) -> bool:
        """Tell whether rounding is too small to reroute tokens to other experts often."""
        return self.all_invariant or self.run.model.dtype == torch.float32

    def _judge(self, evidence: list[Rows], is_moe: bool) -> Judgement:
        return judge(join(evidence), dtype_name(self.run.model.dtype), is_moe=is_moe)

    def _judged(self, tally: Tally) -> Judgement:
        """Judge a tally. In fp32, experts excuse an error only if rounding rerouted a token."""
        judged = self._judge(tally.evidence, self.is_moe)
        excused = self._seldom_reroutes and judged.reason.includes("experts")
        if excused and not self._rerouted_by_rounding(tally):
            return self._judge(tally.evidence, False)
        return judged

    def _sides(self, tally: Tally) -> tuple[Text, Path, Path]:
        """Return the text on which a path errs most, the path, and the one to set it against."""
        if tally is self.run.plain:
            rows = join(tally.evidence)
            return self.run.texts[rows.sequence[rows.error.argmax()]], decode, no_cache
        drifts = tally.drift_by_text or {0: 0.0}
        text = self.run.texts[max(drifts, key=drifts.__getitem__)]
        steps = tally.tokens if tally.rebatched else None
        return Text(text.prompt, text.tokens[:steps]), tally.path, decode

    def _rerouting(self, tally: Tally) -> Rerouting | None:
        text, *paths = self._sides(tally)
        with self.run.scope(self.run.model):
            a, b = (trace(self.run.model, path, [text], "layers") for path in paths)
        return rerouting(a, b, pairs_by_place(a, b))

    def _rerouted_by_rounding(self, tally: Tally) -> Rerouting | None:
        seen = self._rerouting(tally) if self.is_moe else None
        return seen if seen and seen.drift < _FP32_ROUNDING else None

    def _explained(
        self, reason: Finding, faulty: list[Tally], tallies: list[Tally]
    ) -> CheckDiagnosis:
        """Diagnose a fault, and add its likely kind if an experiment finds one."""
        diagnosis = _fault(reason, faulty, tallies)
        if self.is_moe and not self._seldom_reroutes:  # any experiment may reroute a token
            return diagnosis
        tally = min(faulty, key=lambda tally: (tally.batching is None, tally.batching))
        if seen := self._rerouted_by_rounding(tally):
            cause = Finding("router", rerouted=Finding("rerouted", **seen._asdict()))
        else:
            with self.run.scope(self.run.model):
                if (kind := self._cause(tally)) is None:
                    return diagnosis
            cause = Finding(kind)
        return diagnosis.within("likely", cause=cause)

    def _cause(self, tally: Tally) -> Kind | None:
        """Change one thing at a time, and see whether the wrong logits move."""
        model, (text, path, right) = self.run.model, self._sides(tally)
        wrong, expected = _logits(model, path, text), _logits(model, right, text)
        gaps = _gaps(wrong, expected)
        size = float(gaps.max())
        if not size > _CURED * max(tally.drift_by_text.values(), default=0.0):
            return None  # this text goes wrong only beside the others
        for leak in _LEAKS:
            moved = _gaps(_logits(model, path, text, partial(_replace_tokens, leak)), wrong)
            if moved.max() > _MOVED * size:
                return leak
        if is_recurrent(model):
            wiped: list[Tensor] = []
            wipe = partial(_wipe_state, cache_argument(model) or "", wiped)
            moved = _gaps(_logits(model, path, text, wipe), wrong)
            first = int((gaps > _MOVED * size).byte().argmax())
            if wiped and moved[first] < _MOVED * gaps[first]:
                return "lost_state"
        if tally.batching and tally.batching.padding:
            unpadded = partial(path, batching=tally.batching._replace(padding=0))
            if _gaps(_logits(model, unpadded, text), expected).max() < _CURED * size:
                return "padded_positions"
        return None


def _fault(reason: Finding, faulty: Sequence[Tally], tallies: Sequence[Tally]) -> CheckDiagnosis:
    """Diagnose a fault, and say which batch sizes or padding it needs, unless all have it."""
    wrong, tried = ({t.batching for t in group if t.batching} for group in (faulty, tallies))
    sizes, padded = {batching.size for batching in wrong}, {b.padding > 0 for b in wrong}
    common = []
    if wrong and wrong != tried:
        if max(batching.size for batching in tried) > 1 and (sizes == {1} or 1 not in sizes):
            common.append(Finding("size_one" if sizes == {1} else "from_size", size=min(sizes)))
        if len(padded) == 1:
            common.append(Finding("padded" if True in padded else "unpadded"))
    reason = Finding("only_in", finding=reason, common=common) if common else reason
    return CheckDiagnosis("fault", reason, tuple(tally.batching for tally in faulty))


def _logits(model: Any, path: Path, text: Text, experiment: _Experiment | None = None) -> Tensor:
    """Return the path's logits [tokens, V], with `experiment` applied before each call."""
    told: list[Places] = []

    def before(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if experiment:
            experiment(inputs, told[-1])
        return args, inputs

    with model.register_forward_pre_hook(before, with_kwargs=True):
        return torch.stack([copied(row.logits) for row in path(model, [text], told.append)])


def _gaps(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() - b.float()).nan_to_num(0.0).abs().amax(1)


def _replace_tokens(leak: Kind, inputs: dict[str, Any], places: Places) -> None:
    """Change the tokens of one kind that should be invisible: padding, neighbours or drafts."""
    ids = inputs["input_ids"] = inputs["input_ids"].clone()
    for row, slots in enumerate(places):
        real = [slot for slot, place in enumerate(slots) if place]
        for slot in (slot for slot, place in enumerate(slots) if not place):
            in_row = "padding_leak" if real and slot < real[0] else "draft_leak"
            kind = in_row if real else "neighbour_leak"
            if kind == leak:
                ids[row, slot] = ids[row, slot] // 2 if ids[row, slot] else 1


def _wipe_state(name: str, wiped: list[Tensor], inputs: dict[str, Any], _: Places) -> None:
    cache = inputs.get(name)
    for holder in (cache, *getattr(cache, "layers", ())):
        for state in _tensors([getattr(holder, key, None) for key in _STATES]):
            wiped.append(state.zero_())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
