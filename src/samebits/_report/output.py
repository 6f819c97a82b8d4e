"""Writes whole documents: HTML pages to files, and any text to standard output."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from samebits._core.errors import UsageError
from samebits._core.files import check_replaceable, write_files
from samebits._report.terminal import say


def check_page(out: Path | None, command: str) -> None:
    """Refuse an `--out` that is not a new .html file, or an earlier page of this command."""
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out takes the name of an .html file, not {out}")
    if out:
        mark = rf"<!doctype html>.*?<title>[^<]* · samebits {command}</title>"
        check_replaceable(out, f"a page of `{command}`", mark)


def save_page(out: Path, html: str, quiet: bool) -> None:
    write_files([(out, html.encode(errors="backslashreplace"))])
    if not quiet:
        say(f"Drawn in {out}")


def rendered(template: str, **values: object) -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template).render(values)


def write_output(text: str) -> None:
    """Write as bytes, so that neither the locale nor the platform's line ends alter the text."""
    sys.stdout.buffer.write(text.encode())


@contextmanager
def checked_output() -> Iterator[None]:
    """Raise UsageError at the end if a write to standard output failed, whatever else happened.

    The write itself does not raise: rich and typer would turn a closed pipe into exit status 1.
    """
    out, err = _Stream(sys.stdout), _Stream(sys.stderr)
    try:
        with redirect_stdout(out.as_text()), redirect_stderr(err.as_text()):
            yield
    finally:
        if out.failure:
            raise UsageError(f"cannot write to standard output: {out.failure}") from None


class _Stream(io.RawIOBase):
    """Passes bytes on to a standard stream, and keeps the reason why that first failed."""

    def __init__(self, target: TextIO | None) -> None:
        self._target = target
        self.failure: str | None = None

    def as_text(self) -> TextIO:
        if self._target and not hasattr(self._target, "buffer"):  # a caller's own StringIO
            return self._target
        encoding = getattr(self._target, "encoding", None)  # which may lack × or µ
        return io.TextIOWrapper(self, encoding, "backslashreplace", write_through=True)  # type: ignore[type-var]

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return bool(self._target and self._target.isatty())

    def fileno(self) -> int:
        return self._target.fileno() if self._target else super().fileno()

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            if self._target is None:
                raise OSError(errno.EBADF, "it is closed")
            while rest and not self.failure:  # under `python -u`, a write may take only a part
                rest = rest[self._target.buffer.write(rest) :]
                self._target.buffer.flush()
        except OSError as error:
            self.failure = error.strerror or "it failed"
            if self._target:  # or Python would try again as it exits, and print a traceback
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._target.fileno())
        return len(data)
