"""Digests of the code that a case runs, by which `--resume` sees an edit or an upgrade."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from types import ModuleType

import samebits_kernels
from samebits._base.pulse import beat
from samebits._records.record import Env

_OURS = Path(__file__).parents[1], Path(samebits_kernels.__file__).parent
_STDLIB = Path(sysconfig.get_path("stdlib"))
_NATIVE = (".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".ptx", ".so", ".dylib", ".dll")


def of_harness(env: Env) -> str:
    """samebits, the versions of all that is installed, and the settings."""
    sources = (file for package in _OURS for file in package.rglob("*.py"))
    installed = {path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    settings = env.torch, env.python, env.driver, env.threads, sorted(env.flags.items())
    return _digest(sources, sorted(installed), settings)


def of_modules(modules: Sequence[ModuleType], harness: str) -> str:
    """A user's kernel: its modules, and whatever they import that is not installed."""
    mine = list(filter(None, map(_file_of, modules)))
    loaded = filter(None, map(_file_of, list(sys.modules.values())))
    folders = [file.parent for file in mine]
    roots = [Path(folder) for folder in sys.path if not _is_installed(Path(folder))]
    waiting = [file for file in (*mine, *loaded) if not _is_installed(file)]
    files: set[Path] = set()
    while waiting:
        file = waiting.pop()
        # An import inside a function has not happened yet, so the sources are read too.
        if file not in files and any(map(file.is_relative_to, folders)):
            waiting += _named_in(file, roots)
        files.add(file)
    return _digest(files.union(mine), harness)


def _named_in(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """The modules that a source imports, and the native code that it names."""
    beat()
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import(names):
                    for alias in names:
                        yield from _files_of(alias.name, roots)
                case ast.ImportFrom(module, names, level):
                    places = file.parents[level - 1 : level] if level else roots
                    for alias in names:
                        yield from _files_of(f"{module or ''}.{alias.name}", places)
                case ast.Call(
                    ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    [ast.Constant(str(name)), *_],
                ):
                    yield from _files_of(name, [file.parent, *roots])
                case ast.Constant(str(name)) if name.endswith(_NATIVE) and len(name) < 200:
                    yield from filter(Path.is_file, (file.parent / name, Path(name).absolute()))


def _files_of(module: str, places: Sequence[Path]) -> Iterator[Path]:
    """The module's file, and that of each package above it."""
    for place in places:
        for part in filter(None, module.split(".")):
            place /= part
            found = filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))
            yield from (file for file in found if not _is_installed(file))


def _file_of(module: object) -> Path | None:
    # Through its dict, since asking a lazy module for an attribute would import it.
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).absolute() if isinstance(file, str) else None


def _is_installed(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(map(path.is_relative_to, (_STDLIB, *_OURS)))


def _digest(files: Iterable[Path], *more: object) -> str:
    """Of contents alone, so that a checkout may move."""
    contents = set()
    for path in files:
        with suppress(OSError), path.open("rb") as file:
            contents.add(file_digest(file, "sha256").hexdigest())
    return sha256(repr((sorted(contents), more)).encode()).hexdigest()
