"""Writes to the terminal: findings to standard output, progress and warnings to standard error."""

import os
import re
import shlex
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
    """Spell out control characters, so that a name in a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _one_line(text: str) -> str:
    return re.sub(r"(?<=\S) {3,}", "  ", printable(text).replace("\n", "\\n"))


def say(text: str = "", style: str | None = None, indent: int = 0) -> None:
    """Print a sentence, wrapped with a hanging indent. No text in it can start a line."""
    console = _console()
    lines = Text(_one_line(text)).wrap(console, console.width - indent - 2)
    for number, line in enumerate(lines):
        margin = " " * (indent + 2 * (number > 0))
        console.print(margin + line.plain.rstrip(), style=style, soft_wrap=True)


def say_command(command: str, indent: int = 4) -> None:
    """Print a samebits command on one line, spelt so that it can be pasted into this shell."""
    say_verbatim(runnable(command), indent)


def say_verbatim(text: str, indent: int = 4) -> None:
    """Print lines that must not be wrapped."""
    _console().print(textwrap.indent(printable(text), " " * indent), style="dim", soft_wrap=True)


def runnable(command: str) -> str:
    """Run the command through this Python, unless the shell would find `samebits` itself."""
    if not sys.argv[0].endswith("__main__.py") and shutil.which("samebits"):
        return command
    python = shlex.quote(sys.executable.removeprefix(f"{os.getcwd()}/"))
    return f"{python} -m {command}"


def warn(text: str) -> None:
    print(f"samebits: warning: {printable(text)}", file=sys.stderr)


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print a table. A header that starts with > aligns right. A row of one cell spans it all."""
    grid, console = Table(box=None, pad_edge=False, header_style="bold"), _console()
    for header in headers:
        justify = "right" if header.startswith(">") else "left"
        grid.add_column(header.removeprefix(">"), justify=justify, overflow="fold")  # type: ignore[arg-type]
    spanning = []  # rich has no spans, so each takes the place of an empty row
    for row in rows:
        cells = [Text(_one_line(cell)) if isinstance(cell, str) else cell for cell in row]
        spanning += cells if len(cells) == 1 else []
        grid.add_row(*(cells if len(cells) > 1 else []))
    with console.capture() as drawn:
        console.print(grid)
    for line in drawn.get().splitlines():
        if spanning and not line.strip():
            console.print(spanning.pop(0), soft_wrap=True)
        else:
            print(line.rstrip())


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function to call with what is being done: a live line, or one line each in a log."""
    console, start = _console(stderr=True), time.monotonic()
    if not console.is_terminal:
        yield lambda text: print(
            f"{time.monotonic() - start:5.0f} s  {printable(text)}", file=sys.stderr, flush=True
        )
        return
    with console.status("") as status:
        yield lambda text: status.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))
