"""How a kernel is written: a name, `module:function`, `file.py:function`, or `op=kernel+...`.

A path may itself hold any of the signs that separate these.
"""

import os
import re
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._core.suites.ops import DECODER_PARTS


def is_builtin(spec: str) -> bool:
    return ":" not in spec and "=" not in spec


def parts_of(spec: str) -> dict[str, str] | None:
    """Return the kernel for each op, if `spec` is a set."""
    head, equals, _ = spec.partition("=")
    where = spec.rpartition(":")[0]
    is_path = head not in DECODER_PARTS and re.search(r"[/\\]|\.py$", where)
    if not equals or is_path or os.path.isfile(where):
        return None
    parts = [part.partition("=")[::2] for part in split_outside_paths(spec, "+", Path())]
    if len(dict(parts)) < len(parts):
        raise UsageError(f"kernel {spec} names an op twice")
    return dict(parts)


def split_outside_paths(text: str, sign: str, folder: Path) -> list[str]:
    """Split at each `sign` that is not in the path of a module, here or in `folder`."""
    starts = [0, *(match.end() for match in re.finditer(r"[,+=] *", text))]
    inside: set[int] = set()
    for colon in (match.start() for match in re.finditer(":", text)):
        for start in starts:
            if any(_exists(place, text[start:colon]) for place in (Path(), folder)):
                inside.update(range(start, colon))
                break
    cuts = [at for at, char in enumerate(text) if char == sign and at not in inside]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def located(spec: str, folder: Path) -> str:
    """Give a path to each module that is only in `folder`, so that `spec` works from here."""
    if parts := parts_of(spec):
        return "+".join(f"{op}={located(part, folder)}" for op, part in parts.items())
    where, _, name = spec.rpartition(":")
    if not _exists(folder, where) or _exists(Path(), where):
        return spec
    file = folder / f"{where}.py"
    return f"{file if os.path.isfile(file) else folder / where}:{name}"


def _exists(folder: Path, where: str) -> bool:
    parent, name = os.path.split(os.path.expanduser(where))
    module = name.replace(".", "/")
    files = [name] if name.endswith(".py") else [f"{module}.py", f"{module}/__init__.py"]
    return bool(name) and any(os.path.isfile(folder / parent / file) for file in files)
