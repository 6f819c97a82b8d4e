"""Token ids as plain text: a sequence a line."""

import re
from pathlib import Path

from samebits._core.errors import UsageError
from samebits._diagnose.traces.trace import Generation


def read_bare(text: str, path: Path) -> list[Generation]:
    # A printed array may run over several lines.
    text = re.sub(r"\[[^\[\]]*\]", lambda row: row[0].replace("\n", " "), text)
    generations = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.startswith("# "):
            continue
        line = re.sub(r'" *([0-9]+) *"', r"\1", line).replace("tensor(", "(")
        words = re.findall(r"[^\s,;|\[\]()]+", line)
        for word in words:
            if not re.fullmatch(r"[0-9]{1,9}", word):
                raise UsageError(
                    f"{path}, line {number}: {word[:40]!r} is not a token id. A trace is JSON, "
                    "an array file, or one sequence of ids a line"
                )
        if words:
            _check_cells(line, f"{path}, line {number}")
            generations.append(Generation([int(word) for word in words]))
    return generations


def _check_cells(line: str, place: str) -> None:
    """An empty cell, or a space as a thousands mark, would shift every later token."""
    row = line.rstrip(" \t,;|])")
    if re.search(r"[,;|]", row):
        cells = re.split(r"[,;|]", row.lstrip(" \t[(").removeprefix("|"))
    else:
        cells = row.split("\t") if "\t" in row.strip() else []
    for number, cell in enumerate(cells, start=1):
        if (count := len(re.findall(r"[0-9]+", cell))) != 1:
            raise UsageError(
                f"{place}: expected one token id between separators, but cell {number} "
                f"{f'has {count}' if count else 'is empty'}"
            )
