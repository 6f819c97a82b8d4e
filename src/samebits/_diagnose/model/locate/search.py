"""Running two ways of feeding a module the same tokens, as often as it takes to explain a gap."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Module

from samebits._core.errors import Unsupported, UsageError, describe
from samebits._diagnose.model.checks import CHECKS
from samebits._diagnose.model.library_paths import batched_path, paths_of
from samebits._diagnose.model.locate.blame import OpListener, blamed_ops, commands_for, short_name
from samebits._diagnose.model.locate.location import Location
from samebits._diagnose.model.locate.pairing import RunPair, nonfinite
from samebits._diagnose.model.store import RowStore
from samebits._diagnose.model.versions import model_env
from samebits._hf.batching import Batching
from samebits._hf.loading import Source
from samebits._hf.paths import Row, Text, decode, greedy
from samebits._hf.recording import Depth, Recorder, Recording
from samebits._hf.session import Watch
from samebits._hf.tracing import differing, rerouting
from samebits._invariant import FAMILIES

_UNSTEADY = (
    "{} gives other bits when it is run again, so no op was blamed. Look for dropout, a cache "
    "that is not emptied, or a kernel that is not deterministic."
)


def locate(module: Module, run_a: Callable[..., Any], run_b: Callable[..., Any]) -> Location:
    """Find the first submodule whose output differs between two ways of running the same tokens.

    `run_a` and `run_b` call the module in any way: at once, in chunks, through a cache or in a
    batch. Each takes the module or no argument, and what it returns is ignored. Each is called
    several times, so it must start from an empty cache.

        print(samebits.locate(model, lambda: model(ids), lambda: decode(model, ids)))

    Raises ValueError if no token of one run can be found in the other.
    """
    if not isinstance(module, Module):
        raise UsageError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    runs = {"run_a": _run_of(module, run_a, "run_a"), "run_b": _run_of(module, run_b, "run_b")}
    return _Search(module, type(module).__name__, runs, grad=torch.is_grad_enabled()).location()


def locate_check(
    source: Source,
    model: Any,
    check: str,
    batching: Batching | None,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    on_progress: Callable[[str], None] = lambda _: None,
) -> Location:
    """Between plain decoding of a transformers model and a check's path over the same texts."""
    path = batched_path(check, batching) if batching else paths_of(check)[-1]

    texts: list[Text] = []

    def checked(watch: Watch) -> None:
        if not _own_rows(path(model, texts, watch)):
            raise Unsupported("it made only the calls of plain decoding; give more --tokens")

    runs: dict[str, Callable[[Watch], Any]] = {
        "plain decoding": lambda watch: _own_rows(decode(model, texts, watch)),
        f"{check} ({batching or CHECKS[check]})": checked,
    }
    spell = source.spell if source.tokenizer is not None else None
    try:
        on_progress("plain decoding")
        texts += [Text(own, [token for token, _ in greedy(model, own, tokens)]) for own in prompts]
        return _Search(model, source.name, runs, spell, on_progress).location()
    except Unsupported as error:
        raise UsageError(f"the check {check} cannot be made: {error}") from None


def _own_rows(rows: Iterator[Row]) -> int:
    return sum(not row.shared for row in rows)


def _run_of(module: Module, run: Callable[..., Any], name: str) -> Callable[[Watch], Any]:
    if not callable(run):
        raise UsageError(
            f"{name} must be a function that runs the module, not a {type(run).__name__}"
        )
    for arguments in ((), (module,)):
        try:
            inspect.signature(run).bind(*arguments)
        except TypeError:
            continue
        return lambda _: run(*arguments)
    raise UsageError(f"{name} must take the module, or no argument")


@dataclass(frozen=True)
class _Search:
    module: Module
    name: str
    runs: dict[str, Callable[[Watch], Any]]
    spell: Callable[[list[int]], str] | None = None
    on_progress: Callable[[str], None] = lambda _: None
    grad: bool = False  # a run may call backward

    def location(self) -> Location:
        self.on_progress("tracing every module")
        with self._paired() as pair:
            found = self._first_look(pair)
        if found.verdict == "same":
            return self._without_hooks() or found
        if found.verdict != "differs":
            return found
        try:
            self.on_progress("listening for ops")
            with self._paired(ops=True) as heard:
                steady = not self._changed(pair, heard)
            if not steady:  # listening alone may do that, by turning a fused path off
                with self._paired() as again:
                    if names := self._changed(pair, again):
                        return replace(found, notes=(_UNSTEADY.format(names[0]), *found.notes))
            found = self._with_ops(found, heard)
            return self._with_families(found) if found.families else found
        except Exception as error:  # the module is known by now, and that is worth keeping
            return replace(found, error=describe(error))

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

    def _first_look(self, pair: RunPair) -> Location:
        (culprit, _), (broken, rows) = pair.first(differing), pair.first(nonfinite)
        a, b = self.runs
        worst = max((seen.values for row in rows for seen in row[1:]), default=None)
        seen_in = {a: [row[1].values for row in rows], b: [row[2].values for row in rows]}
        sides = [run for run, values in seen_in.items() if worst in values]
        notes = list(pair.alignment.oddities) if culprit else []
        if rerouted := rerouting(pair.a, pair.b, pair.alignment.pairs):
            notes.append(f"{rerouted}.")
        enough = pair.alignment.whole and pair.output
        weight = next(self.module.parameters(), torch.empty(0))
        agreement: Any = "same" if enough else "inconclusive"
        return Location(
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

    def _without_hooks(self) -> Location | None:
        """Hooks on submodules turn off fused paths and split compiled graphs, hiding a gap."""
        # A run that goes straight to `forward`, or to a submodule, is not seen from the root.
        with suppress(UsageError), self._paired("root") as pair:
            if (found := self._first_look(pair)).verdict in ("differs", "nonfinite"):
                note = (
                    "The runs agree once submodules have hooks, so suspect fused or compiled code."
                )
                return replace(found, notes=(note,))
        return None

    def _changed(self, first: RunPair, again: RunPair) -> list[str]:
        """A run that differs from itself would differ from the other whatever the kernels."""

        def outputs(run: Recording) -> Any:
            ends = [own for own in run.order if own.module in run.outermost]
            return [[seen.digest for seen in run.rows[own].values()] for own in ends]

        both = zip(self.runs, (first.a, first.b), (again.a, again.b), strict=True)
        return [name for name, before, after in both if outputs(before) != outputs(after)]

    def _with_ops(self, found: Location, heard: RunPair) -> Location:
        assert found.culprit is not None
        culprit, rows = heard.first(differing)
        if culprit is None or culprit.module != found.culprit.module:
            return found
        calls = [call for _, ours, theirs in rows for call in (*ours.ops, *theirs.ops)]
        device = next(self.module.parameters(), torch.empty(0)).device
        commands = commands_for(calls, culprit.kind, device)
        return replace(found, ops=blamed_ops(rows[0][1].ops, rows[0][2].ops), commands=commands)

    def _with_families(self, found: Location) -> Location:
        from samebits._invariant.block import covering  # it loads the kernels

        families, grad = dict(found.families), self.grad
        for family in FAMILIES:
            self.on_progress(f"all invariant but {family}")
            others = [other for other in FAMILIES if other != family]
            with covering(self.module, others, grad=grad), self._paired("layers") as pair:
                families[family] = pair.output_drift()
        self.on_progress("all invariant")
        with covering(self.module, grad=grad) as coverage, self._paired() as pair:
            families["none"], (remaining, _) = pair.output_drift(), pair.first(differing)
        return replace(found, families=families, remaining=remaining, uncovered=coverage.uncovered)
