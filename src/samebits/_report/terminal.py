"""Writing to the terminal: findings to standard output, progress and warnings to standard error."""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

WIDTH = 100

Cell = str | Text


def _console(stderr: bool = False) -> Console:
    # Users' names are text, whatever brackets or colons they hold.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    return console


def printable(text: str) -> str:
    """Control characters spelt out, so that a name in a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "", style: str | None = None, indent: int = 0) -> None:
    """A sentence, wrapped with a hanging indent."""
    console = _console()
    lines = Text(printable(text)).wrap(console, console.width - indent - 2)
    for number, line in enumerate(lines):
        margin = " " * (indent + 2 * (number > 0))
        console.print(margin + line.plain.rstrip(), style=style, soft_wrap=True)


def say_command(command: str, indent: int = 4) -> None:
    """A samebits command on one line, spelt so that it can be pasted into this shell."""
    say_verbatim(runnable(command), indent)


def say_verbatim(text: str, indent: int = 4) -> None:
    """Lines that must not be wrapped."""
    _console().print(textwrap.indent(printable(text), " " * indent), style="dim", soft_wrap=True)


def runnable(command: str) -> str:
    if not sys.argv[0].endswith("__main__.py") and shutil.which("samebits"):
        return command
    python = sys.executable.removeprefix(f"{os.getcwd()}/")
    return command.replace("samebits", f"{python} -m samebits", 1)


def warn(text: str) -> None:
    print(f"samebits: warning: {printable(text)}", file=sys.stderr)


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """A header that starts with > marks a column of figures, which is aligned right."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        justify = "right" if header.startswith(">") else "left"
        grid.add_column(header.removeprefix(">"), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    console = _console()
    with console.capture() as drawn:
        console.print(grid)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function to call with what is being done: a live line, or one line each in a log."""
    console, start = _console(stderr=True), time.monotonic()
    if not console.is_terminal:
        yield lambda text: print(
            f"{time.monotonic() - start:5.0f} s  {printable(text)}", file=sys.stderr, flush=True
        )
        return
    with console.status("") as status:
        yield lambda text: status.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))
