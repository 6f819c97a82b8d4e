"""Evidence as bug reports paste it: rows of ids, Markdown tables, and what Python prints."""

import ast
import math
import re
from itertools import zip_longest
from typing import Any

from samebits._core.errors import UsageError
from samebits._diagnose.traces.trace import Generation

_PYTHON_LIMIT = 16 * 2**20  # characters; a syntax tree is a hundred times the size of its source
_NAMES = {"inf": math.inf, "nan": math.nan, "null": None, "true": True, "false": False}
_WORD = re.compile(r"[^\s,;|\[\]()\"]+")
_ID = re.compile(r"[0-9]{1,9}")
_TABLE_RULE = re.compile(r"^ *\|? *:?-+:? *(\| *(:?-+:? *)?)+$", re.MULTILINE)


def looks_like_ids(text: str) -> bool:
    """Tell ids, even damaged ones, from generated text."""
    words = _WORD.findall(re.sub(r"(?m)^# .*|tensor\(", "", text))
    return 2 * sum(bool(re.fullmatch(r"[-0-9.]+", word)) for word in words) >= len(words)


def read_id_rows(text: str) -> list[Generation]:
    # A printed array may run over several lines.
    text = re.sub(r"\[[^\[\]]*\]", lambda row: row[0].replace("\n", " "), text)
    lines = enumerate(text.replace("tensor(", "(").split("\n"), start=1)
    rows = (_ids(line, f"line {number}") for number, line in lines if not line.startswith("# "))
    return [Generation(ids) for ids in rows if ids]


def _ids(line: str, place: str) -> list[Any]:
    words = _WORD.findall(line)
    if wrong := [word for word in words if not _ID.fullmatch(word)]:
        raise UsageError(f"{place}: {wrong[0][:40]!r} is not a token id")
    # An empty cell, or a space as a thousands mark, would shift every later token.
    row = line.rstrip(" \t,;|])")
    if re.search(r"[,;|]", row):
        cells = re.split(r"[,;|]", row.lstrip(" \t[(").removeprefix("|"))
    else:
        cells = row.split("\t") if "\t" in row.strip() else []
    for number, cell in enumerate(cells, start=1):
        if (count := len(_ID.findall(cell))) != 1:
            raise UsageError(
                f"{place}: expected one token id between separators, but cell {number} "
                f"{f'has {count}' if count else 'is empty'}"
            )
    return [int(word) for word in words]


def read_table(text: str) -> list[Generation]:
    """Read the ids of a Markdown table, where a sequence may be a cell, a row or a column."""
    if not _TABLE_RULE.search(text):
        return []
    rows = [
        [cell.strip(" *`_") for cell in line.strip().removeprefix("|").removesuffix("|").split("|")]
        for line in text.split("\n")
        if "|" in line and not _TABLE_RULE.match(line)
    ]
    columns = [list(column) for column in zip_longest(*rows, fillvalue="")]

    def holds_ids(cells: list[str]) -> bool:
        return bool(_ID.search(joined := " ".join(cells))) and looks_like_ids(joined)

    if lists := [
        (rows[0][column], row[0], _ids(cell, f"row {number} of the table"))
        for number, row in enumerate(rows, start=1)
        for column, cell in enumerate(row[: len(rows[0])])
        if len(_ID.findall(cell)) > 1 and holds_ids([cell])
    ]:
        across = len({above for above, _, _ in lists}) > 1
        return [Generation(ids, side=_heading(top if across else left)) for top, left, ids in lists]
    by_column = not holds_ids(rows[0][1:] or rows[0]) and any(map(holds_ids, rows[1:]))
    if by_column and not holds_ids(columns[0][1:]):  # both have headings, so take the long way
        by_column = len(rows) > len(columns)
    generations = []
    for number, cells in enumerate(columns if by_column else rows, start=1):
        headed = by_column or not _ID.fullmatch(cells[0])
        if holds_ids(cells[headed:]):
            place = f"{'column' if by_column else 'row'} {number} of the table"
            ids = _ids(",".join(cells[headed:]), place)
            if number > 1 or ids != list(range(ids[0], ids[0] + len(ids))):  # else it counts steps
                generations.append(Generation(ids, side=_heading(cells[0])))
    return generations


def _heading(cell: str) -> str | None:
    return None if looks_like_ids(cell) else cell


def python_values(text: str) -> list[tuple[int, Any]]:
    """Parse printed lists, dicts and objects as JSON values, with their lines. Nothing is run."""
    try:
        statements: Any = ast.parse(text.strip()).body if len(text) < _PYTHON_LIMIT else []
        # `name = [...]` has a value, and `name: [...]` an annotation.
        nodes = [line.value or line.annotation for line in statements]
        values = [(node.lineno, _literal(node)) for node in nodes]
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return []
    if any(isinstance(node, ast.Tuple) for node in nodes):  # a row of a CSV file
        return []
    return values if all(value and isinstance(value, dict | list) for _, value in values) else []


def _literal(node: Any) -> Any:
    match node:
        case ast.Constant(value) if value is not Ellipsis:
            return value
        case ast.Name(name):
            return _NAMES[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_literal(operand)
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_literal(k)): _literal(v) for k, v in zip(keys, values, strict=True)}
        case ast.Call(args=[*_, contents]):  # tensor([1, 2], device="cuda"), or array("l", [1, 2])
            return _literal(contents)
        case ast.Call(keywords=keywords):  # Logprob(logprob=-0.5, rank=1)
            return {keyword.arg: _literal(keyword.value) for keyword in keywords}
    raise ValueError


def as_entry(step: Any) -> dict[str, Any] | None:
    """Put a step's top logprobs in the shape of OpenAI's chat. Return None for anything else."""
    if isinstance(step, dict) and {"token", "logprob"} <= step.keys():
        return step
    if isinstance(step, list) and all(isinstance(x, list) and len(x) in (2, 3) for x in step):
        step = {str(token): logprob for logprob, token, *_ in step}  # SGLang's triples
    if not (isinstance(step, dict) and step):
        return None
    listed: list[Any] = [
        {"token_id": int(key)} if _ID.fullmatch(key) else {"token": key} for key in map(str, step)
    ]
    for entry, value in zip(listed, step.values(), strict=True):
        entry["logprob"] = value.get("logprob") if isinstance(value, dict) else value
    if not all(isinstance(entry["logprob"], float) for entry in listed):
        return None
    # vLLM lists the token that it chose first, whatever its rank.
    ranked = any(isinstance(value, dict) for value in step.values())
    chosen = listed[0] if ranked else max(listed, key=lambda entry: entry["logprob"])
    return chosen | {"top_logprobs": listed}
