"""Digests of a case's code and environment, by which `--resume` sees that they have changed."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from hashlib import file_digest, sha256
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from msgspec.structs import replace

import samebits_kernels
from samebits._core.pulse import beat
from samebits._core.records.record import Env

_OURS = Path(__file__).parents[2], Path(samebits_kernels.__file__).parent
_PYTHONS = sysconfig.get_path("stdlib"), Path(sys.base_prefix, "DLLs")
_NOT_A_USERS = tuple(os.path.join(folder, "") for folder in (*_PYTHONS, *_OURS))
# Sources are searched, not parsed, which would take a minute in an engine's checkout. A match that
# is no real import names no file, or one more than is needed.
_IMPORT = re.compile(r"import\b(?:[ \t]*\(([^)]*)|((?:\\\n|[^\n;])*))")
_FROM = re.compile(r"\bfrom[ \t]+(\.*)([\w.]*)[\s\\]*$")
_BY_NAME = re.compile(r"""(?:import_module|__import__)\(\s*["']([\w.]+)["']""")
_NATIVE = re.compile(r"""["']([^"'\n]{1,200}\.(?:cc?|cpp|h|hpp|cuh?|ptx|so|dylib|dll))["']""")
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
    named = {file for module in modules if (file := _file_of(module))}
    loaded = {file for module in list(sys.modules.values()) if (file := _file_of(module))}
    # An import inside a function has not happened yet, so the sources are followed too.
    reached = {file for file in named if not _is_installed(file)}
    unread, resolve = list(reached), cache(_files_of)
    while unread:
        beat()
        for file in set(_named_in(unread.pop(), resolve)) - reached:
            reached.add(file)
            unread += [file] if file.endswith(".py") else []
    uninstalled = (file for file in loaded if not _is_installed(file))
    return digest(map(Path, {*named, *reached, *uninstalled}), harness)


def _named_in(file: str, resolve: Callable[[str | None, str], list[str]]) -> Iterator[str]:
    """Yield the modules that a source imports, and the native code that it names."""
    folder = os.path.dirname(file)
    try:
        source = re.sub(r"(?m)(^|\s)#.*", "", Path(file).read_text("utf-8", errors="replace"))
    except OSError:
        return
    for statement in _IMPORT.finditer(source):
        origin = _FROM.search(source, max(0, statement.start() - 200), statement.start())
        dots, package = origin.groups() if origin else ("", "")
        start = os.path.normpath(folder + "/.." * (len(dots) - 1)) if dots else None
        for name in re.findall(r"[\w.*]+", statement[1] or statement[2] or ""):
            yield from resolve(start, f"{package}.{name}".strip("."))
    for name in _BY_NAME.findall(source):
        yield from resolve(folder if name.startswith(".") else None, name.strip("."))
    for name in _NATIVE.findall(source):
        yield from filter(os.path.isfile, (os.path.join(folder, name), os.path.abspath(name)))


def _files_of(folder: str | None, module: str) -> list[str]:
    """Return the files of a module and its packages, in `folder` or where Python would look."""
    names = module.split(".")
    files: list[str] = []
    for root in [folder] if folder else _folders_holding(names[0]):
        for depth in range(1, len(names) + 1):
            place = os.path.join(root, *names[:depth])
            files += filter(os.path.isfile, (f"{place}.py", os.path.join(place, "__init__.py")))
    return [file for file in files if not _is_installed(file)]


def _folders_holding(name: str) -> list[str]:
    """Return where `import name` would find it, without importing it."""
    with suppress(ImportError, ValueError):  # as for a module that was made without a spec
        if spec := find_spec(name):
            paths = spec.submodule_search_locations or filter(None, [spec.origin])
            return [os.path.dirname(os.path.abspath(p)) for p in paths if not _is_installed(p)]
    return []


def _file_of(module: object) -> str | None:
    # It is read from the dict, since asking a lazy module for it would import the module.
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
