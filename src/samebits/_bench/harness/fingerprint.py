"""Digests of a case's code and environment, by which `--resume` sees that they have changed."""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import file_digest, sha256
from itertools import islice
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace

import samebits_kernels
from samebits._core.pulse import beat
from samebits._core.records.record import Env

_OURS = Path(__file__).parents[2], Path(samebits_kernels.__file__).parent
_PYTHONS = sysconfig.get_path("stdlib"), Path(sys.base_prefix, "DLLs")
_NOT_A_USERS = tuple(os.path.join(folder, "") for folder in (*_PYTHONS, *_OURS))
_MOST_READ = 300  # sources, so that a kernel in a large checkout starts quickly
_NATIVE = (".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".ptx", ".so", ".dylib", ".dll")
# Any variable may switch a kernel. These only tell of a shell, a login or a job, or hold a secret,
# and they differ whenever a run is resumed elsewhere. PYTHONPATH counts by the code that it finds.
_SESSION_VARIABLES = re.compile(
    r"_|(OLD)?PWD|SHLVL|PS\d|LINES|COLUMNS|DISPLAY|WINDOW(ID)?|STY|HOSTNAME|TMPDIR|PYTHONPATH|ARGS"
    r"|MFLAGS|INVOCATION_ID|JOURNAL_STREAM|MASTER_PORT|CUDA_VISIBLE_DEVICES|SAMEBITS_TORCHRUN"
    r"|(COLOR)?TERM.*|TMUX.*|MAKE.*|.*_(TOKEN|SECRET|PASSWORD|API_KEY|PID)"
    r"|(SSH|XDG|DBUS|GPG|VSCODE|GITHUB|RUNNER|ACTIONS|CI|BUILDKITE|SLURMD?|PBS|TORCHELASTIC|PYTEST)_.*"
)


def of_harness(env: Env) -> str:
    """Digest samebits, the installed versions, the machine and the environment's variables."""
    sources = (file for package in _OURS for file in package.rglob("*.py"))
    installed = {path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    variables = [item for item in os.environ.items() if not _SESSION_VARIABLES.fullmatch(item[0])]
    return digest(sources, sorted(installed), replace(env, time="", commit=None), sorted(variables))


def of_modules(modules: Sequence[ModuleType], harness: str) -> str:
    """Digest a user's kernel: its modules, and whatever they import that is not installed."""
    named = list(filter(None, map(_file_of, modules)))
    loaded = filter(None, map(_file_of, list(sys.modules.values())))
    roots = [Path(folder) for folder in sys.path if not _is_installed(folder)]
    # An import inside a function has not happened yet, so the sources are read too, nearest first.
    reached = [Path(file) for file in named if not _is_installed(file)]
    for file in islice(reached, _MOST_READ):
        reached += [path for path in dict.fromkeys(_named_in(file, roots)) if path not in reached]
    uninstalled = (file for file in loaded if not _is_installed(file))
    return digest({*reached, *map(Path, (*named, *uninstalled))}, harness)


def _named_in(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the modules that a source imports, and the native code that it names."""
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
    """Yield the module's file, and that of each package above it."""
    for place in places:
        for part in filter(None, module.split(".")):
            place /= part
            present = filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))
            yield from (file for file in present if not _is_installed(str(file)))


def _file_of(module: object) -> str | None:
    # Through its dict, since asking a lazy module for an attribute would import it.
    file = getattr(module, "__dict__", {}).get("__file__")
    return os.path.abspath(file) if isinstance(file, str) else None


def _is_installed(path: str) -> bool:
    path = os.path.join(path, "")
    return "site-packages" in path or "dist-packages" in path or path.startswith(_NOT_A_USERS)


def digest(files: Iterable[Path], *more: object) -> str:
    """Digest the files' contents, and `more`. Paths are left out, so that a checkout may move."""
    contents = set()
    for path in files:
        with suppress(OSError), path.open("rb") as file:
            contents.add(file_digest(file, "sha256").hexdigest())
    return sha256(repr((sorted(contents), more)).encode()).hexdigest()[:16]
