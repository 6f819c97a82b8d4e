"""Whole documents: pages made from templates, and writing to standard output."""

import os
import sys
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._core.files import check_replaceable


def check_page_name(out: Path | None) -> None:
    if out and (out.is_dir() or out.suffix.lower() not in (".html", ".htm")):
        raise UsageError(f"--out takes the name of an .html file, not {out}")


def check_page(out: Path | None, command: str) -> None:
    """Refuse an `--out` that is not a new .html file, or an earlier page of this command."""
    check_page_name(out)
    if out:
        mark = rf"<!doctype html>.*?<title>[^<]* · samebits {command}</title>"
        check_replaceable(out, f"a page of `{command}`", mark)


def rendered(template: str, **values: object) -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template).render(values)


def write_output(text: str) -> None:
    """As bytes, so that neither the locale nor the platform's line ends alter it."""
    if sys.stdout is None:
        raise UsageError("cannot write to standard output: it is closed")
    rest = memoryview(text.encode())
    try:
        sys.stdout.flush()
        while rest:  # unbuffered, as under `python -u`, a write may take only a part
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Or Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise UsageError(f"cannot write to standard output: {error.strerror}") from None
