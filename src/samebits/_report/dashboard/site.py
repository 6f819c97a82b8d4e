"""Writes the site: an overview, a page for each machine, and all that they load."""

import json
import re
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from samebits._core import text
from samebits._core.errors import UsageError
from samebits._core.files import check_replaceable, write_files
from samebits._core.groups import grouped
from samebits._core.records import record as records
from samebits._core.records.record import Record
from samebits._core.suites.checks import CHECKS
from samebits._gate import cover
from samebits._gate.rules import Change, Topic
from samebits._report import record as words
from samebits._report.cover import gaps, left_out
from samebits._report.dashboard.history import History
from samebits._report.dashboard.page import (
    USUAL_KERNELS,
    Page,
    case_data,
    history_data,
    in_order,
    page_of,
)
from samebits._report.gate import changes, summary
from samebits._report.witness import replay_command

_ASSETS = ("style.css", "view.js", "details.js", "trust.js", "page.js")
_CHARTS = ("plots.js", "history.js", "charts.js")
_STAMP = "/* samebits report */\n"
# How each file that `report` writes begins, in this release and in earlier ones.
_OURS = (
    r'\s*<!doctype html>\s+<html lang="en">\s+<head>\s+<meta charset="utf-8">\s+'
    rf'<meta name="generator" content="samebits">|{re.escape(_STAMP)}|'
    r"const HISTORY = JSON\.parse\(|PAST\["
)


def check_destination(folder: Path, name: str = "index.html") -> None:
    check_replaceable(folder / name, "a part of a dashboard", _OURS)


def write_site(history: History, folder: Path) -> Path:
    """Write the site, and then delete what an earlier build wrote and this one did not."""
    contents = _contents(history)
    for name in contents:
        check_destination(folder, name)
    write_files((folder / name, body.encode()) for name, body in contents.items())
    digest = "-" + "[0-9a-f]" * 8
    try:
        for path in [
            *folder.glob(f"machine-*{digest}.html"),
            *folder.glob(f"samebits/*{digest}.*"),
        ]:
            if path.relative_to(folder).as_posix() not in contents and path.is_file():
                with path.open(errors="replace") as file:
                    ours = re.match(_OURS, file.read(500))
                if ours:
                    path.unlink()
    except OSError as error:
        raise UsageError(f"cannot delete {error.filename}: {error.strerror}") from None
    return folder / "index.html"


def _contents(history: History) -> dict[str, str]:
    contents: dict[str, str] = {}

    def add(name: str, body: str) -> str:
        """Name a file by its content, so that no browser pairs a cached one with a new page."""
        stem, _, suffix = name.rpartition(".")
        path = f"samebits/{stem}-{_digest(body)}.{suffix}"
        contents[path] = _STAMP + body
        return path

    folder = files(__package__) / "assets"
    assets = {name: add(name, (folder / name).read_text("utf-8")) for name in _ASSETS + _CHARTS}
    plotly = add("plotly.js", get_plotlyjs())
    environment = _environment()
    details: Any = environment.get_template("details.html").module
    pages = sorted((page_of(name, history) for name in history.machines), key=lambda p: p.name)
    links = {page.name: f"machine-{_words(page.name)}-{_digest(page.name)}.html" for page in pages}
    shared = {"pages": pages, "links": links, "assets": assets}
    for page in pages:
        runs = []  # as pairs, here and below, since a user's name could be `__proto__`
        for run, past in grouped(_past_records(page), lambda pair: pair[0].run).items():
            views = [[words.case_name(r), details.case_view(r, news)] for r, news in past]
            runs.append([run, add("run.js", _script(f"PAST[{json.dumps(run)}]", views))])
        figures = add("history-data.js", _script("const HISTORY", history_data(page)))
        kernels = sorted(words.kernel_name(case.record) for case in page.cases)
        site = {
            "machine": page.name,
            "machines": list(links.items()),
            "runs": runs,
            "charts": [plotly, figures, *(assets[name] for name in _CHARTS)],
            "kernels": in_order(kernels, USUAL_KERNELS),
            "cases": [case_data(case) for case in page.cases],
        }
        body = environment.get_template("page.html").render(shared, page=page, site=site)
        contents[links[page.name]] = contents["index.html"] = body
    if len(pages) > 1:
        site = {"machines": list(links.items()), "cases": []}
        contents["index.html"] = environment.get_template("fleet.html").render(shared, site=site)
    return contents


def _past_records(page: Page) -> Iterator[tuple[Record, list[Change]]]:
    """Yield the last few records of each case, and any to which a finding links."""
    news = [change for event in page.events for change in event.changes] + page.review.changes
    linked = grouped(news, lambda change: (change.record.run, words.case_name(change.record)))
    for group in linked.values():
        yield group[0].record, list({changes.sentence(change): change for change in group}.values())
    for record in (record for case in page.cases for record in case.earlier):
        if (record.run, words.case_name(record)) not in linked:
            yield record, []


def _script(target: str, value: object) -> str:
    """Return data as a script, since a page on disk may not fetch. One string parses fastest."""
    return f"{target} = JSON.parse({json.dumps(json.dumps(value, separators=(',', ':')))});\n"


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-")


def _digest(content: str) -> str:
    return sha256(content.encode()).hexdigest()[:8]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "words": words,
        "text": text,
        "records": records,
        "summary": summary,
        "say": changes,
        "cover": cover,
        "gaps": gaps,
        "left_out": left_out,
        "replay_command": replay_command,
        "Topic": Topic,
        "CHECKS": CHECKS,
        "in_order": in_order,
        "by_shape": lambda cases: grouped(cases, lambda case: records.shape_of(case.record)),
        "by_op_and_dtype": lambda cases: grouped(cases, lambda c: (c.record.op, c.record.dtype)),
    }
    return environment
