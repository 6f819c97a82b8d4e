"""Suites: TOML files that list cases. docs/reference/suites.md describes the format."""

import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from reprlib import repr as short
from typing import Any

import msgspec

from samebits._core.errors import UsageError, known
from samebits._core.files import read_text
from samebits._core.suites.case import Case, Sweep, default_lengths, parse_sweep
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.dtypes import FLOATS, dtype_name
from samebits._core.suites.kernel_specs import is_builtin
from samebits._core.suites.ops import DECODER_OPS, FUNCTION, OPS, NoSuchLayer, checks_of
from samebits._core.suites.selection import Selected, Selection
from samebits._core.suites.shapes import Shape, fits, parse_spec, resolve_shape

# Given an op, a dtype and what the user wrote, such as "all", it returns the kernels' names.
KernelNames = Callable[[str, str, str], Sequence[str]]

_LISTS = ("op", "kernel", "gpu_kernel", "dtype", "shape", "check")
MAX_CASES = 20_000
_MAX_COMBINATIONS = 100_000  # repeats included
# tomllib takes time and memory by the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?<![\w"'-])(?:[\w"'-]++[ \t]*+\.[ \t]*+){100}""")


@dataclass(frozen=True)
class Group:
    """A group is one [[case]] table. Every combination of its lists is a case."""

    op: Sequence[str]
    kernel: Sequence[str]
    gpu_kernel: Sequence[str]
    dtype: Sequence[str]
    shape: Sequence[dict[str, Any]]
    check: Sequence[str]
    sweep: Sweep

    @property
    def combinations(self) -> int:
        lists = self.op, [*self.kernel, *self.gpu_kernel], self.dtype
        return prod(map(len, lists)) * max(1, len(self.shape))


@dataclass(frozen=True)
class Suite:
    path: Path
    description: str
    device: str | None
    groups: list[Group]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def folder(self) -> Path:
        return self.path.parent


def selected(suite: Suite, chosen: Selection, shard: tuple[int, int], cases: int) -> Selected:
    """Return what a run's records state that it was asked for. No absolute path is kept."""
    path, here = suite.path.resolve(), Path.cwd()
    name = path.relative_to(here).as_posix() if path.is_relative_to(here) else path.name
    shipped = path in map(Path.resolve, shipped_suites().values())
    filters = msgspec.structs.asdict(chosen) | {"dtype": tuple(map(dtype_name, chosen.dtype))}
    return Selected(suite=suite.name if shipped else name, shard=shard, cases=cases, **filters)


def shipped_suites() -> dict[str, Path]:
    package = Path(__file__).parents[2]
    folder = package / "suites" if (package / "suites").is_dir() else package.parents[1] / "suites"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_suite(name: str) -> Suite:
    shipped = shipped_suites()
    is_path = name not in shipped and (name.endswith(".toml") or Path(name).exists())
    path = Path(name) if is_path else shipped[known("suite", name, shipped)]
    text = read_text(path)
    try:
        if _LONG_KEY.search(text):
            raise RecursionError
        top = tomllib.loads(text)
        for key in top:
            known("key", key, ["description", "device", *_LISTS, "sweep", "case"])
        tables = top.get("case", [{}])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError("write each case as a [[case]] table")
        if not top.keys() & {"case", *_LISTS} or not tables:
            raise UsageError("it lists no case; add a [[case]] table")
        for key in ("description", "device"):
            if not isinstance(top.get(key, ""), str):
                raise UsageError(f"{key} must be text")
        groups, combinations = [], 0
        for table in tables:
            groups.append(_group(top, table))
            combinations += groups[-1].combinations
            if combinations > _MAX_COMBINATIONS:
                raise UsageError(f"its lists pass the limit of {_MAX_COMBINATIONS:,} combinations")
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply") from None
    return Suite(path, top.get("description", ""), top.get("device"), groups)


def default_suite(chosen: Selection, emulating: bool) -> Suite:
    """Return the suite to run if none is named.

    Under emulation it is the first that lists all the chosen kernels, since each suite's shapes are
    small enough only for its own kernels.
    """
    if not emulating:
        return load_suite("quick")
    suites = [load_suite("emulated"), load_suite("engines")]
    for suite in () if chosen.shape else suites:
        if set(chosen.kernel) <= {kernel for group in suite.groups for kernel in group.kernel}:
            return suite
    return suites[0]


def with_ops(suite: Suite, ops: Sequence[str]) -> Suite:
    """Add to a default suite each op that it leaves out, set up like its first table."""
    first, added = suite.groups[0], []
    for op in (OPS[known("op", name, OPS)] for name in ops):
        if not any(op.name in group.op for group in suite.groups):
            shapes = [spec for spec in first.shape if fits(op.name, spec)]
            added.append(replace(first, op=[op.name], shape=shapes, check=()))
    return replace(suite, groups=suite.groups + added)


def _group(top: dict[str, Any], table: dict[str, Any]) -> Group:
    for key in table:
        known("key in a [[case]]", key, [*_LISTS, "sweep"])

    def listed(key: str, default: Sequence[str] = ()) -> list[Any]:
        value = table.get(key, top.get(key))
        if value is None:
            return list(default)
        values = value if isinstance(value, list) else [value]
        if not values and key != "gpu_kernel":
            raise UsageError(f"{key} is an empty list")
        if key != "shape" and not all(isinstance(item, str) for item in values):
            raise UsageError(f"{key} must be a name or a list of names, not {short(value)}")
        return values

    sweeps = [source.get("sweep", {}) for source in (top, table)]
    if not all(isinstance(sweep, dict) for sweep in sweeps):
        raise UsageError("sweep must be a table")
    sweep = parse_sweep(sweeps[0] | sweeps[1])
    ops = [known("op", op, OPS) for op in listed("op", DECODER_OPS)]
    kernels = listed("kernel", ["torch", "portable"])
    if FUNCTION in ops and (ops[1:] or all(map(is_builtin, [*kernels, *listed("gpu_kernel")]))):
        raise UsageError(
            "the op function needs a [[case]] to itself, whose kernel is a module:function that "
            "builds the example"
        )
    return Group(
        op=ops,
        kernel=kernels,
        gpu_kernel=listed("gpu_kernel"),
        dtype=[dtype_name(dtype) for dtype in listed("dtype", FLOATS)],
        shape=[parse_spec(spec, any_keys=FUNCTION in ops) for spec in listed("shape")],
        check=[known("check", check, CHECKS) for check in listed("check")],
        sweep=sweep,
    )


def list_cases(suite: Suite, chosen: Selection, gpu: bool, names: KernelNames) -> list[Case]:
    """Return the suite's cases in order, with those that share inputs side by side.

    A case that several tables list comes once, in its first place, with all their checks and sizes.
    """
    ops = [known("op", op, OPS) for op in chosen.op]
    dtypes = [dtype_name(dtype) for dtype in chosen.dtype]
    checks = [known("check", check, CHECKS) for check in chosen.check]
    free = any(FUNCTION in group.op for group in suite.groups) and (not ops or FUNCTION in ops)
    specs = [parse_spec(spec, any_keys=free) for spec in chosen.shape]
    cases: dict[str, Case] = {}
    for group in suite.groups:
        kernels = chosen.kernel or [*group.kernel, *(group.gpu_kernel if gpu else ())]
        wanted = checks or group.check
        group_ops = [op for op in group.op if not ops or op in ops]
        folder = Path() if specs else suite.folder
        named = ops if specs else group.op
        # A [[case]] must have a use for each of its shapes. --shape need only suit some op.
        for spec in () if specs else group.shape:
            if not any(fits(op, spec) for op in group.op):
                resolve_shape(group.op[0], spec, folder)
        for op, spec, shape in _shapes(group_ops, specs or group.shape, folder, named):
            sweep = group.sweep.within(spec) if specs else group.sweep
            op_checks = tuple(name for name in checks_of(op) if not wanted or name in wanted)
            for dtype, kernel in product(dtypes or group.dtype, kernels):
                if op_checks and dtype in OPS[op].dtypes:
                    for name in names(op, dtype, kernel):
                        case = Case(op, name, dtype, shape, op_checks, sweep)
                        cases[case.id] = _merged(cases.get(case.id, case), case)
            if len(cases) > MAX_CASES:
                raise UsageError(f"{suite.name} has more than the limit of {MAX_CASES:,} cases")
    for spec in specs:
        candidates = ops or [op for group in suite.groups for op in group.op]
        if not any(fits(op, spec) for op in candidates):
            resolve_shape(candidates[0], spec)
    return list(cases.values())


def check_matched(suite: Suite, chosen: Selection, cases: Sequence[Case]) -> None:
    """Raise if `list_cases` found no case, or no single op for one of the chosen kernels."""
    if not cases:
        asked = " ".join(chosen.options()) or "on this device"
        raise UsageError(
            f"no case of the suite {suite.name} matches {asked}. "
            "`samebits list` shows which kernels, dtypes and checks each op has."
        )
    for name in chosen.kernel:
        ops = {case.op for case in cases if case.kernel == name}
        if not ops and name != "all":
            raise UsageError(f"{name} is not a kernel of any op that was chosen")
        if not is_builtin(name) and len(ops) > 1 and not chosen.op:
            raise UsageError(f"say which op {name} computes, for example with --op matmul")


def _merged(first: Case, second: Case) -> Case:
    if first == second:
        return first
    checks = tuple(name for name in checks_of(first.op) if name in first.checks + second.checks)
    sweeps = [msgspec.structs.asdict(case.sweep) for case in (first, second)]
    if listed := [sweep["lengths"] for sweep in sweeps if sweep["lengths"]]:
        # Beside a table that lists lengths, one that lists none still means the usual ones.
        usual = default_lengths(first.shape.sizes.get("context", max(listed[0])))
        sweeps = [sweep | {"lengths": sweep["lengths"] or usual} for sweep in sweeps]
    sweep = Sweep(**{key: _union(value, sweeps[1][key]) for key, value in sweeps[0].items()})
    contexts = [keys["wide_context"] for keys in sweeps if keys["wide_context"]]
    wides = first.sweep.wide, second.sweep.wide
    wide = first.sweep.is_wide or second.sweep.is_wide or ("user" in wides and "user")
    sweep = sweep.but(wide=wide, wide_context=max(contexts, default=None))
    return replace(first, checks=checks, sweep=sweep)


def _union(a: Any, b: Any) -> Any:
    """Merge two values of a sweep key, so that all of either is tried. None means no limit."""
    if a == b or None in (a, b):
        return a if a == b else None
    if isinstance(a, tuple):
        return tuple(sorted({*a, *b}))
    return "every" if isinstance(a, str) else max(a, b)


def _shapes(
    ops: Sequence[str], specs: Sequence[dict[str, Any]], folder: Path, named: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any], Shape]]:
    for op in ops:
        # The decoder has its parts' keys too, but bare keys that fit a part are meant for that.
        parts = [name for name in ops if name != op] if OPS[op].takes_a_set else []
        for spec in specs or [parse_spec(OPS[op].default_shape)]:
            for_a_part = "preset" not in spec and any(fits(name, spec) for name in parts)
            if fits(op, spec) and not for_a_part:
                try:
                    yield op, spec, resolve_shape(op, spec, folder)
                except NoSuchLayer:  # among several ops, a model's shape is for those that it uses
                    if {*named} == {op}:
                        raise
