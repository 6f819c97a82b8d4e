"""Reading the files that users write, and writing files whole."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebits._core.errors import UsageError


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
    """Each JSON value with its line. A value may span lines, and an array gives its items."""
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
