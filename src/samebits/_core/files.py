"""Reading the files that users write, and writing files whole."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebits._core.errors import UsageError

_HEAD = 2**16  # bytes at the start of a file, in which samebits looks for its own mark


def read_text(path: Path, limit_mib: int = 1) -> str:
    limit = limit_mib * 2**20
    try:
        with path.open(encoding="utf-8-sig") as file:
            # A pipe has no size, and may have no end.
            if path.stat().st_size > limit or len(text := file.read(limit + 1)) > limit:
                raise UsageError(f"{path} is larger than the limit of {limit_mib} MiB")
        if "\0" in text:  # as in UTF-16 without a byte-order mark, which decodes without error
            raise UnicodeError
        return text
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def check_replaceable(path: Path, kind: str, mark: str) -> None:
    """Refuse an `--out` file that samebits may not or cannot replace. Call it before any work.

    A file may be replaced if it is empty, or if samebits wrote it for the same purpose: `mark`, a
    regular expression, then matches at its start. `kind` names such a file, as in "a CSV export".
    """
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder; --out takes the name of a file")
        if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose
            return
        if path.exists():
            with path.open("rb") as file:
                head = file.read(_HEAD).decode("utf-8-sig", errors="replace")
            if head and not re.match(mark, head, re.DOTALL):
                raise UsageError(
                    f"{path} is not {kind} that samebits wrote, so it was left as it is. "
                    "Choose another --out, or delete the file"
                )
        folder = next(above for above in Path(os.path.realpath(path)).parents if above.exists())
        if not folder.is_dir():
            raise UsageError(f"cannot write {path}: {folder} is not a folder")
        if not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
            raise UsageError(f"cannot write {path}: Permission denied")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_files(contents: Iterable[tuple[Path, bytes]]) -> None:
    """Replace these files only once all are written, so that a failure leaves the old ones."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in contents:
            if path.exists() and not path.is_file():  # such as /dev/stdout, which must stay
                path.write_bytes(content)
                continue
            path = Path(os.path.realpath(path))
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".samebits-{os.getpid()}-{path.name[-200:]}")
            with drafts[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line. A value may span lines, and an array gives its items."""
    decode, start, line = json.JSONDecoder().raw_decode, 0, 1
    while start < len(text):
        if text[start].isspace():
            end = start + 1
        else:
            try:
                value, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{path}, line {line}: not valid JSON ({error})") from None
            several = isinstance(value, list) and not (is_token_ids(value) or is_chat(value))
            yield from ((line, item) for item in (value if several else [value]))
        line += text.count("\n", start, end)
        start = end


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and "role" in item for item in value)
    )
