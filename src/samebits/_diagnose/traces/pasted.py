"""Reads what people paste in bug reports: rows of ids, Markdown tables, and Python's output."""

import ast
import math
import re
from itertools import zip_longest
from typing import Any

from samebits._core.errors import UsageError
from samebits._diagnose.findings import Finding
from samebits._diagnose.traces.trace import Generation

_PYTHON_LIMIT = 16 * 2**20  # characters; a syntax tree is a hundred times the size of its source
_NAMES = {"inf": math.inf, "nan": math.nan, "null": None, "true": True, "false": False}
_ARRAYS = re.compile(r"tensor|array|(np|numpy)\.\w+")
_WORD = re.compile(r"[^\s,;|\[\]()\"]+")
_ID = re.compile(r"[0-9]{1,9}")
_THOUSANDS = re.compile(r"(?<![\d,])\d{1,3},\d{3}(?!,?\d)")
_TABLE_RULE = re.compile(r"^ *\|? *:?-+:? *(\| *(:?-+:? *)?)+$", re.MULTILINE)


def looks_like_ids(text: str) -> bool:
    """Tell whether at least half of the words are numbers, so that this is not generated text."""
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
    # An empty cell, or a thousands mark, would shift every later token.
    if (marked := _THOUSANDS.search(line)) and re.search(r'["\s;|]', line.strip(" \t[]()")):
        raise UsageError(f"{place}: {marked[0]} could be one id or several. Use no thousands marks")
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
    """Read the ids of a Markdown table, if that is most of the text."""
    lines = [line.strip() for line in text.split("\n") if "|" in line]
    if not _TABLE_RULE.search(text) or 2 * sum(map(len, lines)) < len(text.strip()):
        return []
    rows = [
        [cell.strip(" \xa0*`_") for cell in line.removeprefix("|").removesuffix("|").split("|")]
        for line in lines
        if not _TABLE_RULE.match(line)
    ]
    generations = _ids_in_cells(rows) or _ids_in_lines(rows)
    # The file could still be an answer that a model wrote, so its words count for `identical`.
    words = [cell for row in rows for cell in row if not looks_like_ids(cell)]
    words += [line for line in text.split("\n") if line.strip() and "|" not in line]
    return [g.with_unread(Finding("table_words"), words) for g in generations]


def _holds_ids(cells: list[str]) -> bool:
    return bool(_ID.search(joined := " ".join(cells))) and looks_like_ids(joined)


def _ids_in_cells(rows: list[list[str]]) -> list[Generation]:
    """Read each cell that lists several ids as a sequence."""
    cells = [
        (rows[0][column], row[0], _ids(f'"{cell}"', f"row {number} of the table"))
        for number, row in enumerate(rows, start=1)
        for column, cell in enumerate(row[: len(rows[0])])
        if len(_ID.findall(cell)) > 1 and _holds_ids([cell])
    ]
    across = len({above for above, _, _ in cells}) > 1
    return [Generation(ids, side=_heading(above if across else left)) for above, left, ids in cells]


def _ids_in_lines(rows: list[list[str]]) -> list[Generation]:
    """Read each column, or else each row, as a sequence."""
    columns = [list(column) for column in zip_longest(*rows, fillvalue="")]
    by_column = not _holds_ids(rows[0][1:] or rows[0]) and any(map(_holds_ids, rows[1:]))
    if by_column and not _holds_ids(columns[0][1:]):  # both have headings, so take the long way
        by_column = len(rows) > len(columns)
    generations = []
    for number, cells in enumerate(columns if by_column else rows, start=1):
        headed = by_column or not _ID.fullmatch(cells[0])
        if _holds_ids(cells[headed:]):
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
        case ast.Call(function, [*_, contents]) if _ARRAYS.fullmatch(ast.unparse(function)):
            return _literal(contents)  # tensor([1, 2], device="cuda"), or array("l", [1, 2])
        case ast.Call(args=[], keywords=keywords):  # Logprob(logprob=-0.5, rank=1)
            return {keyword.arg: _field(keyword.value) for keyword in keywords}
    raise ValueError


def _field(node: Any) -> Any:
    """Read a printed object's field. vLLM leaves strings unquoted, as in finish_reason=length."""
    try:
        return _literal(node)
    except (ValueError, LookupError):
        if isinstance(node, ast.Name | ast.Attribute | ast.BinOp):
            return ast.unparse(node)
        raise


def top_logprobs(steps: Any) -> list[dict[str, Any]] | None:
    """Put a sequence's top logprobs in the shape of OpenAI's chat, or return None if it is not."""
    if not (isinstance(steps, list) and steps):
        return None
    if isinstance(steps[0], dict) and {"token", "logprob"} <= steps[0].keys():
        return steps
    # SGLang lists triples of a logprob, an id and a text.
    if all(isinstance(step, list) for step in steps):
        if not all(isinstance(x, list) and len(x) in (2, 3) for step in steps for x in step):
            return None
        steps = [{str(token): logprob for logprob, token, *_ in step} for step in steps]
    if not all(isinstance(step, dict) and step for step in steps):
        return None
    # Among keys that are texts, "7" is a text too.
    by_id = all(_ID.fullmatch(key) for step in steps for key in step)
    entries = []
    for step in steps:
        listed: list[dict[str, Any]] = []
        for key, value in step.items():
            logprob = value.get("logprob") if isinstance(value, dict) else value
            if not (isinstance(logprob, float) or (type(logprob) is int and logprob <= 0)):
                return None
            listed.append(
                ({"token_id": int(key)} if by_id else {"token": key}) | {"logprob": logprob}
            )
        # vLLM lists the token that it chose first, whatever its rank.
        ranked = any(isinstance(value, dict) for value in step.values())
        chosen = listed[0] if ranked else max(listed, key=lambda entry: entry["logprob"])
        entries.append(chosen | {"top_logprobs": listed})
    return entries
