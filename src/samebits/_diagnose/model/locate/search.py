"""Finds the first module that differs between two runs, and which of its ops are to blame."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.nn import Module

from samebits._core.errors import Unsupported, UsageError, describe
from samebits._core.records.record import Env
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._diagnose.findings import Finding
from samebits._diagnose.model.library_paths import batched_path, batchings_of, paths_of
from samebits._diagnose.model.locate.blame import (
    BlamedCase,
    BlamedOp,
    OpListener,
    blamed_case,
    blamed_ops,
    short_name,
)
from samebits._diagnose.model.locate.pairing import (
    LayerDrift,
    OutputDrift,
    PairedToken,
    RunPair,
    nonfinite,
)
from samebits._diagnose.model.tally import RowStore, Tally, copied
from samebits._hf.loading import Source, model_env
from samebits._hf.paths import BATCH, Path, Text, decode, greedy
from samebits._hf.recording import Depth, Recorder, Recording
from samebits._hf.session import Batching, Watch
from samebits._hf.tracing import Culprit, differing, rerouting
from samebits._invariant import FAMILIES

_TRACED = 2  # texts, unless they must share a batch

_Run = Callable[[Watch], Any]


@dataclass(frozen=True, kw_only=True)
class Located:
    """Where two runs of the same tokens first differ. docs/reference/api.md has the fields."""

    verdict: Literal["same", "differs", "nonfinite", "inconclusive"]
    model: str
    dtype: str
    runs: tuple[str, str]
    culprit: Culprit | None
    nonfinite: Culprit | None  # where the first NaN or infinity appears
    nonfinite_runs: tuple[str, ...]
    ops: tuple[BlamedOp, ...] = ()
    case: BlamedCase | None = None  # that measures the blamed op alone
    notes: tuple[Any, ...]  # these two hold findings, which a `Location` has as sentences
    not_compared: tuple[Any, ...]
    tokens: tuple[PairedToken, ...]
    layers: tuple[LayerDrift, ...]
    families: dict[str, OutputDrift]  # by what is left on stock kernels: "all", a family or "none"
    remaining: Culprit | None = None  # with every family invariant
    uncovered: tuple[str, ...] = ()
    error: str | None = None  # of a further run, made to blame ops
    env: Env


def locate_runs(module: Module, run_a: Callable[..., Any], run_b: Callable[..., Any]) -> Located:
    if not isinstance(module, Module):
        raise UsageError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    runs = {"run_a": _run_of(module, run_a, "run_a"), "run_b": _run_of(module, run_b, "run_b")}
    return _Search(module, type(module).__name__, runs, grad=torch.is_grad_enabled()).location()


def _run_of(module: Module, run: Callable[..., Any], name: str) -> _Run:
    if not callable(run):
        raise UsageError(
            f"{name} must be a function that runs the module, not a {type(run).__name__}"
        )
    for arguments in ((), (module,)):
        with suppress(TypeError):
            inspect.signature(run).bind(*arguments)
            return lambda _: run(*arguments)
    raise UsageError(f"{name} must take the module, or no argument")


def locate_check(
    source: Source,
    model: Any,
    check: str,
    batching: Batching | None,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    on_progress: Callable[[str], None] = lambda _: None,
) -> Located:
    """Compare plain decoding with a check's path, on the texts and in a batching that differ."""
    try:
        on_progress("looking for a text that differs")
        batching, path, texts = _worst_case(model, check, batching, prompts, tokens)
    except Unsupported as error:
        raise UsageError(f"the check {check} cannot be made: {error}") from None
    numbers = list(texts)

    def run(path: Path) -> _Run:
        def renumbered(watch: Watch) -> Watch:
            return lambda places: watch([[p and (numbers[p[0]], p[1]) for p in r] for r in places])

        return lambda watch: sum(1 for _ in path(model, [*texts.values()], renumbered(watch)))

    label = f"{check} ({batching or MODEL_CHECKS[check].compares})"
    runs = {"plain decoding": run(decode), label: run(path)}
    spell = source.tokenizer and source.spell
    return _Search(model, source.name, runs, spell, on_progress).location()


def _worst_case(
    model: Any, check: str, given: Batching | None, prompts: Sequence[Sequence[int]], tokens: int
) -> tuple[Batching | None, Path, dict[int, Text]]:
    """Return the first batching that differs, its path, and the texts that drifted most in it."""
    with RowStore() as store:
        texts = []
        for number, prompt in enumerate(prompts):
            chosen: list[int] = []
            texts.append(Text(prompt, chosen))
            for token, logits in greedy(model, prompt, tokens):
                store[number, len(chosen)] = logits
                chosen.append(token)
        if given:
            tallies = [Tally(batched_path(check, given), given)]
        else:
            tallies = [Tally(path, None) for path in paths_of(check)[::-1]]
            tallies += [Tally(batched_path(check, b), b) for b in batchings_of(check)]
        for tally in tallies:
            optional = tally.batching is not given  # a batching that we chose may not fit the model
            with suppress(Unsupported, IndexError) if optional else nullcontext():
                for row in tally.path(model, texts[:BATCH] if optional else texts):
                    if not row.shared:
                        tally.compare(store[row.text, row.step], copied(row.logits), row.text, 0, 0)
            if tally.differs:
                break
    tally = next((tally for tally in tallies if tally.differs), tallies[0])
    if not tally.rows:
        raise Unsupported("it made only the calls of plain decoding; give more --tokens")
    drifts = tally.drift_by_text | {n: torch.inf for n, d in tally.departures.items() if d is None}
    worst = sorted(drifts, key=drifts.__getitem__, reverse=True)[:_TRACED]
    if check == "batch" and tally.batching is None:
        worst = [number for number in drifts if number // BATCH == worst[0] // BATCH]
    return tally.batching, tally.path, {number: texts[number] for number in sorted(worst)}


@dataclass(frozen=True)
class _Search:
    """Runs both sides to find the module, again to list its ops, and then on invariant kernels."""

    module: Module
    name: str
    runs: dict[str, _Run]
    spell: Callable[[list[int]], str] | None = None
    on_progress: Callable[[str], None] = lambda _: None
    grad: bool = False  # a run may call backward

    def location(self) -> Located:
        self.on_progress("tracing every module")
        with self._paired() as pair:
            located = self._first_look(pair)
        if located.verdict == "same":
            return self._without_hooks() or located
        if located.verdict != "differs":
            return located
        try:
            self.on_progress("listening for ops")
            with self._paired(ops=True) as listened:
                steady = not self._changed(pair, listened)
            if not steady:  # the listener itself can cause that, by turning a fused path off
                with self._paired() as again:
                    if names := self._changed(pair, again):
                        notes = Finding("unsteady", run=names[0]), *located.notes
                        return replace(located, notes=notes)
            located = self._with_ops(located, listened)
            return self._with_families(located) if located.families else located
        except Exception as error:  # the module is known by now, and that is worth keeping
            return replace(located, error=describe(error))

    @contextmanager
    def _paired(self, depth: Depth = "all", ops: bool = False) -> Iterator[RunPair]:
        with ExitStack() as stores:
            recordings = []
            for run in self.runs.values():
                recorder = Recorder(self.module, stores.enter_context(RowStore()))
                listener = OpListener(recorder.ops) if ops else nullcontext()
                with recorder.listening(depth) as recording, listener:
                    run(recorder.watch)
                recordings.append(recording)
            yield RunPair(*recordings)

    def _first_look(self, pair: RunPair) -> Located:
        (culprit, _), (broken, rows) = pair.first(differing), pair.first(nonfinite)
        a, b = self.runs
        worst = max((seen.finiteness for row in rows for seen in row[1:]), default=None)
        seen_in = {a: [row[1].finiteness for row in rows], b: [row[2].finiteness for row in rows]}
        sides = [run for run, values in seen_in.items() if worst in values]
        notes = [pair.alignment.oddity] if culprit and pair.alignment.oddity else []
        if rerouted := rerouting(pair.a, pair.b, pair.alignment.pairs):
            notes.append(Finding("rerouted", **rerouted._asdict()))
        enough = pair.alignment.complete and pair.output
        weight = next(self.module.parameters(), torch.empty(0))
        agreement: Any = "same" if enough else "inconclusive"
        return Located(
            verdict="nonfinite" if broken else "differs" if culprit else agreement,
            model=self.name,
            dtype=short_name(weight.dtype),
            runs=(a, b),
            culprit=culprit,
            nonfinite=broken,
            nonfinite_runs=tuple(sides),
            notes=tuple(notes),
            not_compared=tuple(pair.not_compared((a, b))),
            tokens=pair.tokens(self.spell),
            layers=tuple(pair.layers()),
            families={"all": pair.output_drift()} if pair.output else {},
            env=model_env(weight.device, self.module),
        )

    def _without_hooks(self) -> Located | None:
        """Compare only the outputs, since hooks turn off fused paths and may hide a difference."""
        # A run that goes straight to `forward`, or to a submodule, is not seen from the root.
        with suppress(UsageError), self._paired("root") as pair:
            if (located := self._first_look(pair)).verdict in ("differs", "nonfinite"):
                return replace(located, notes=(Finding("hidden_by_hooks"),))
        return None

    def _changed(self, first: RunPair, again: RunPair) -> list[str]:
        """Name the runs that differ from themselves, and so would differ on any kernels."""

        def outputs(run: Recording) -> Any:
            ends = [edge for edge in run.order if edge.module in run.outermost]
            return [[seen.digest for seen in run.rows[edge].values()] for edge in ends]

        both = zip(self.runs, (first.a, first.b), (again.a, again.b), strict=True)
        return [name for name, before, after in both if outputs(before) != outputs(after)]

    def _with_ops(self, located: Located, listened: RunPair) -> Located:
        """Add the ops that ran in the culprit, unless listening for them moved the difference."""
        assert located.culprit is not None
        culprit, rows = listened.first(differing)
        if culprit is None or culprit.module != located.culprit.module:
            return located
        calls = [call for _, ours, theirs in rows for call in (*ours.ops, *theirs.ops)]
        ops = blamed_ops(rows[0][1].ops, rows[0][2].ops)
        return replace(located, ops=ops, case=blamed_case(calls, culprit.kind))

    def _with_families(self, located: Located) -> Located:
        """Add the drift that each family of ops causes alone, and what remains without any."""
        from samebits._invariant.block import covering  # it loads the kernels

        families, grad = dict(located.families), self.grad
        for family in FAMILIES:
            self.on_progress(f"all invariant but {family}")
            others = [other for other in FAMILIES if other != family]
            with covering(self.module, others, grad=grad), self._paired("layers") as pair:
                families[family] = pair.output_drift()
        self.on_progress("all invariant")
        with covering(self.module, grad=grad) as coverage, self._paired() as pair:
            families["none"], (remaining, _) = pair.output_drift(), pair.first(differing)
        return replace(
            located, families=families, remaining=remaining, uncovered=coverage.uncovered
        )
