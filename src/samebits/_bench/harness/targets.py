"""What a case's checks run on: its own subject, further shapes, and the parts of a set."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from samebits._bench.checks import series_of, why_skipped
from samebits._bench.checks.series import Round, Series
from samebits._bench.checks.wide import wide_series_of
from samebits._bench.checks.wide.shared import growing
from samebits._bench.harness.accuracy import AccuracyJudge
from samebits._bench.harness.drift import DriftMeter
from samebits._bench.harness.function import widening
from samebits._bench.harness.function.reference import ReferenceJudge
from samebits._bench.harness.subject import Subject
from samebits._bench.ops import new_op
from samebits._bench.ops.function import FunctionOp
from samebits._bench.ops.rows import RowOp
from samebits._bench.ops.sequences import SequenceOp
from samebits._bench.ops.verify import Verify
from samebits._core.errors import KernelError, Unsupported, describe
from samebits._core.suites.case import Sweep
from samebits._core.suites.ops import OPS
from samebits._core.suites.schedule import Schedule
from samebits._core.suites.shapes import resolve_shape, shape_text


@dataclass(eq=False)
class Target:
    subject: Subject
    sweep: Sweep
    basic: bool = True  # whether it gets the basic sweep as well as the wide one
    added: bool = False  # nobody asked for this shape
    decoder: Verify | None = None  # which the kernel is a part of
    meter: DriftMeter | None = None
    label: str | None = None  # where its shape does not tell it from the case's own
    widened: "Target | None" = None
    judge: AccuracyJudge = field(init=False)
    wide_judge: AccuracyJudge = field(init=False)

    def __post_init__(self) -> None:
        # A sampler is given fp32, but need be no more exact than the logits were.
        dtype = self.decoder.dtype if self.decoder else None
        judge = ReferenceJudge if isinstance(self.subject.op, FunctionOp) else AccuracyJudge
        self.judge = judge(self.subject, self.name, dtype)
        self.wide_judge = judge(self.subject, self.name, dtype, wide=True)

    @property
    def name(self) -> str | None:
        op = self.subject.op
        other = self.added or self.decoder
        return f"{op.name} at {shape_text(op.name, op.shape)}" if other else self.label

    def own_check(self, check: str) -> str:
        """To an op that takes rows, drafts and chunks are only a larger batch."""
        return check if check in OPS[self.subject.op.name].checks else "batch"

    def series(self, check: str, *, wide: bool) -> list[Series]:
        op, sweep = self.subject.op, self.sweep
        if self.decoder and self.own_check(check) != check:
            rows = _rows_in(check, self.decoder, sweep)
            if not isinstance(op, RowOp) or wide == self.basic:
                return []
            return [growing(rows, op.repeating, "M", turn=Round.EDGES if wide else Round.BASIC)]
        if why_skipped(check, self.subject.kernel, op.device):
            return []
        if not wide:
            return series_of(check, op, sweep) if self.basic else []
        # The decoder is too slow for the wide sweep, so its parts take that one by one.
        series = wide_series_of(
            check, op, sweep.but(wide=False) if isinstance(op, Verify) else sweep
        )
        if self.added:
            kept = () if check == "process" else (Round.EDGES, Round.PREFILLS)
            return [each for each in series if each.round in kept]
        return series

    @property
    def first_schedule(self) -> Schedule:
        sequence = isinstance(self.subject.op, SequenceOp)
        return Schedule(tokens=8) if sequence else Schedule(count=2, batch=2)

    @cached_property
    def refusal(self) -> str | None:
        """A kernel that was written for other shapes may raise at this one, or just be wrong."""
        if not self.added:
            return None
        schedule = self.first_schedule
        with suppress(NotImplementedError):
            try:
                self.wide_judge.judge(schedule, self.subject.outputs("realistic", schedule))
            except KernelError as error:
                return describe(error)
        return None if self.wide_judge.result()[0] else "its answer is wrong"


def _rows_in(check: str, decoder: Verify, sweep: Sweep) -> list[int]:
    if check in ("chain", "rollback"):
        return [drafts + 1 for drafts in sweep.drafts] * (check == "chain")
    return list(sweep.trees) if check == "tree" else decoder.lengths(sweep)


def targets_of(subject: Subject, sweep: Sweep) -> list[Target]:
    """The first is the subject itself. Call this before the kernel's first call."""
    sweep = subject.op.fitted(sweep)
    own = Target(subject, sweep, meter=DriftMeter(subject.op), widened=_widened(subject, sweep))
    targets = [own, *_parts(subject, sweep), *filter(None, [own.widened])]
    if sweep.is_wide and sweep.wide_shapes:
        targets += [added for target in targets for added in _added(target)]
    return targets


def _parts(subject: Subject, sweep: Sweep) -> Iterator[Target]:
    """Each part that the set was given. Nothing else tests a sampler: checks end at logits."""
    op, kernel = subject.op, subject.kernel
    if not isinstance(op, Verify):
        return
    sizes = op.shape.sizes
    shapes = {
        "matmul": {"k": sizes["intermediate"], "n": sizes["hidden"]},
        "rmsnorm": {"width": sizes["hidden"]},
        "attention": {key: sizes[key] for key in ("heads", "kv_heads", "head_dim", "context")},
    }
    for name, part in kernel.parts.items():
        sampler = OPS[name].decoder == "sampler"
        given = f"+{name}=" in f"+{kernel.name}"
        # The parts of a built-in set have cases of their own, which a narrow sweep leaves them to.
        if (given and sampler) or (sweep.is_wide and (given or part.name == kernel.name)):
            shape = resolve_shape(name, shapes.get(name, {"width": sizes["vocab"]}))
            alone = new_op(name, shape, "fp32" if sampler else op.dtype_name, op.device)
            yield Target(Subject(alone, part, subject.child), sweep, sampler, decoder=op)


def _widened(subject: Subject, sweep: Sweep) -> Target | None:
    if isinstance(subject.op, FunctionOp):
        try:
            if wide := widening.widened(subject, sweep.widen_args):
                return Target(wide, sweep, label=widening.NAME)
        except Unsupported as refusal:
            subject.op.not_widened = str(refusal)
    return None


def _added(target: Target) -> Iterator[Target]:
    subject, op = target.subject, target.subject.op
    for spec, most in op.added_shapes:
        other = new_op(op.name, resolve_shape(op.name, spec), op.dtype_name, op.device)
        # Of the basic lists, the wide sweep would take up the large sizes.
        sweep = Sweep(batch=(1,), sizes=(1,), wide=True, wide_batch=most, wide_context=most)
        fresh = Subject(other, subject.kernel, subject.child, subject.unused)
        yield Target(fresh, sweep, basic=False, added=True, decoder=target.decoder)
