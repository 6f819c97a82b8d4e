"""Finds a kernel from what a user wrote: a name, `module:function`, a function, or a set."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, reduce
from importlib import import_module, util
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any
from zlib import crc32

from samebits._bench.adapters import compiled, engines, libraries, ours, stock, stock_attention
from samebits._bench.adapters.kernel import Kernel
from samebits._core.declare import declaration_of
from samebits._core.errors import UsageError, describe, known
from samebits._core.suites.dtypes import DTYPES, PRECISIONS
from samebits._core.suites.kernel_specs import is_builtin, located, parts_of
from samebits._core.suites.ops import DECODER_PARTS, OPS, checks_of


@cache
def registered() -> list[Kernel]:
    """Return every built-in kernel, whether or not it can run here."""
    baselines = {op.name: resolve_name(op.baseline) for op in OPS.values() if op.baseline}
    kernels = [Kernel(op, "torch", function) for op, function in baselines.items()]
    kernels += [*stock.KERNELS, *stock_attention.KERNELS, *ours.KERNELS]
    kernels += [*compiled.kernels(baselines), *libraries.KERNELS, *engines.KERNELS]
    kernels = [replace(kernel, spec=kernel.name) for kernel in kernels]
    for name in ("torch", *OPS["matmul"].ours):
        named = [kernel for kernel in kernels if kernel.name == name and "fp8" not in kernel.dtypes]
        parts = {kernel.op: kernel for kernel in named if kernel.op in DECODER_PARTS}
        kernels.append(replace(kernel_set(parts), name=name, spec=name))
    return kernels


def kernel_set(parts: Mapping[str, Kernel], name: str | None = None) -> Kernel:
    """Return a kernel for `verify`. Ops that `parts` leaves out are portable."""
    whole = {op: parts.get(op) or find_kernel(op, "portable", "bf16") for op in DECODER_PARTS}
    claims = [
        check
        for check in checks_of("verify")
        if all(set(part.claims) >= set(checks_of(op)) for op, part in whole.items())
    ]
    declared = {part.precision for part in whole.values()}
    specs = [f"{op}={part.spec}" for op, part in parts.items() if part.spec]
    return Kernel(
        "verify",
        name or "+".join(f"{op}={part.name}" for op, part in parts.items()),
        parts=whole,
        claims=tuple(claims),
        precision=next((name for name in reversed(PRECISIONS) if name in declared), None),
        spec=name or ("+".join(specs) if len(specs) == len(parts) else None),
    )


def kernel_names(op: str, dtype: str, written: str) -> list[str]:
    """Return the kernels of `op` that a suite means by `written`. There may be none."""
    if not is_builtin(written):
        return [written] if OPS[op].takes_a_set or not parts_of(written) else []
    known("kernel", written, dict.fromkeys([*(kernel.name for kernel in registered()), "all"]))
    of_op = [kernel for kernel in registered() if kernel.op == op]
    if written == "all":
        return [kernel.name for kernel in of_op if dtype in kernel.dtypes]
    return [written] if any(kernel.name == written for kernel in of_op) else []


def find_kernel(op: str, wanted: object, dtype: str, folder: Path = Path()) -> Kernel:
    """Return the kernel that is meant. A module is sought here first, and then in `folder`."""
    if not isinstance(wanted, str):
        return _from_object(op, wanted, dtype, None)
    wanted = located(wanted, folder)
    if is_builtin(wanted):
        of_op = [kernel for kernel in registered() if kernel.op == op]
        known(f"{op} kernel", wanted, dict.fromkeys(kernel.name for kernel in of_op))
        named = [kernel for kernel in of_op if kernel.name == wanted]
        return next((kernel for kernel in named if dtype in kernel.dtypes), named[0])
    if parts := parts_of(wanted):
        return _from_object(op, parts, dtype, wanted)
    return _from_object(op, _load(wanted), dtype, wanted)


def user_modules(spec: str, folder: Path) -> list[ModuleType]:
    """Return the modules that `spec` names, which `find_kernel` has imported."""
    spec = located(spec, folder)
    parts = (parts_of(spec) or {"": spec}).values()
    return [_module(part) for part in parts if not is_builtin(part)]


def _from_object(op: str, thing: Any, dtype: str, spec: str | None) -> Kernel:
    if OPS[op].takes_a_set:
        if not isinstance(thing, Mapping) or not thing:
            raise UsageError(
                "a kernel for verify is a set of kernels, such as {'matmul': fn} in Python or "
                "matmul=module:function on the command line"
            )
        for part in thing:
            known("op in a set of kernels", str(part), DECODER_PARTS)
        parts = {part: find_kernel(part, value, dtype) for part, value in thing.items()}
        return kernel_set(parts, spec)
    if not callable(thing):
        raise UsageError(
            f"a kernel for {op} is a function {OPS[op].signature}, not {spec or thing!r}"
        )
    declared = declaration_of(thing)
    if declared.serving and not OPS[op].paged:
        raise UsageError(f"only attention has a serving form, and this case is {op}")
    name = f"{getattr(thing, '__module__', None)}:{_qualified_name(thing)}"
    return Kernel(
        op,
        spec or name,
        thing,
        dtypes=DTYPES,
        claims=tuple(check for check in checks_of(op) if check in declared.claims),
        precision=declared.precision,
        serving=declared.serving,
        spec=spec or _importable_name(thing),
    )


def _qualified_name(function: object) -> str:
    qualified = getattr(function, "__qualname__", type(function).__name__)
    # torch's built-in functions name a class that their module does not have.
    return qualified.removeprefix("_VariableFunctionsClass.")


def _importable_name(function: object) -> str | None:
    """Return the `module:function` by which another process can import it, if there is one."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    if module is None or module.__name__ == "__main__":
        return None
    name = _qualified_name(function)
    member: object = module
    for part in name.split("."):
        member = getattr(member, part, None)
    if member is not function:
        # A function that a factory made has no name of its own, but a module may hold it under one.
        name = next((key for key, value in vars(module).items() if value is function), "")
        if not name:
            return None
    file = getattr(module, "__file__", None)
    if file and not module.__package__ and Path(file).suffix == ".py":
        # A lone file, such as a test module, may be on this process's path and no other's.
        return f"{os.path.relpath(file)}:{name}"
    return f"{module.__name__}:{name}"


def _load(spec: str) -> object:
    where, _, name = spec.rpartition(":")
    try:
        return reduce(getattr, name.split("."), _module(spec))
    except AttributeError:
        raise UsageError(f"kernel {spec}: {where} has no {name!r}") from None


def _module(spec: str) -> ModuleType:
    """Import the module of `[folder/]package.module:function` or `path/to/file.py:function`."""
    where = spec.rpartition(":")[0]
    path = Path(where).expanduser()
    is_file = where.endswith(".py")
    if is_file and not path.is_file():
        raise UsageError(f"kernel {spec}: there is no file {where}")
    folder = str(path.resolve().parent if is_file else path.parent.resolve())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _import_file(path.resolve()) if is_file else import_module(path.name)
    except (Exception, SystemExit) as error:
        raise UsageError(f"kernel {spec}: cannot import {where}: {describe(error)}") from error


def _import_file(file: Path) -> ModuleType:
    module_spec = None if "." in file.stem else util.find_spec(file.stem)
    if module_spec and module_spec.origin and Path(module_spec.origin).resolve() == file:
        return import_module(file.stem)
    # Its name holds a dot, or is another module's.
    name = f"samebits_kernel_{crc32(bytes(file)):x}"
    if name not in sys.modules:
        module_spec = util.spec_from_file_location(name, file)
        assert module_spec and module_spec.loader
        sys.modules[name] = util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
