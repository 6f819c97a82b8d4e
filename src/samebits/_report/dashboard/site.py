"""Writing the site: a page for each machine, with everything that it loads beside it."""

import json
import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from samebits._core import text
from samebits._core.errors import UsageError
from samebits._core.files import write_files
from samebits._core.groups import grouped
from samebits._core.records import record as records
from samebits._core.suites.checks import CHECKS
from samebits._gate import cover, rules
from samebits._gate.rules import Change
from samebits._report import wording
from samebits._report.cover import gaps
from samebits._report.dashboard import data, trust
from samebits._report.dashboard.history import History
from samebits._report.dashboard.page import (
    RETIRED_AFTER,
    USUAL_KERNELS,
    Page,
    by_record,
    case_name,
    in_order,
    page_of,
)
from samebits._report.gate import summary

_MARK = '<meta name="generator" content="samebits">'
_ASSETS = ("style.css", "view.js", "details.js", "page.js", "plots.js", "charts.js", "history.js")


def check_destination(folder: Path) -> None:
    """Refuse to replace a page that is somebody else's."""
    index = folder / "index.html"
    try:
        if index.exists() and _MARK.encode() not in index.read_bytes():
            raise UsageError(f"{index} is not a samebits report; choose another --out")
    except OSError as error:
        raise UsageError(f"cannot read {index}: {error.strerror}") from None


def write_site(history: History, folder: Path) -> Path:
    write_files((folder / name, body.encode()) for name, body in _contents(history))
    return folder / "index.html"


def _contents(history: History) -> Iterator[tuple[str, str]]:
    for name in _ASSETS:
        yield f"samebits/{name}", (files(__package__) / "assets" / name).read_text("utf-8")
    yield "samebits/plotly.min.js", get_plotlyjs()

    environment = _environment()
    pages = [page_of(machine, history) for machine in history.machines.values()]
    details: Any = environment.get_template("details.html").module
    past = _linked_records(history, pages)
    for run, linked in past.items():
        views = [[*key, details.case_view(own[0].record, own)] for key, own in linked.items()]
        yield f"samebits/{_slug('run', run)}.js", _script(f"PAST[{json.dumps(run)}]", views)

    machines = {page.machine.name: _slug("machine", page.machine.name) for page in pages}
    site = {"machines": machines, "runs": {run: _slug("run", run) for run in past}}
    home = _home(pages, history)
    for page in pages:
        slug = machines[page.machine.name]
        yield f"samebits/{slug}.js", _script("const HISTORY", data.history_data(page))
        kernels = sorted(summary.kernel_name(case.record) for case in page.cases)
        own = {
            "machine": page.machine.name,
            "kernels": in_order(kernels, USUAL_KERNELS),
            "cases": [data.case_data(case) for case in page.cases],
        }
        # As pairs, since a user's name could be `__proto__`.
        shared = {key: list(names.items()) for key, names in site.items()}
        text = environment.get_template("page.html").render(
            page=page, pages=pages, slugs=machines, site=shared | own
        )
        yield f"{slug}.html", text
        if page is home:
            yield "index.html", text


def _home(pages: Sequence[Page], history: History) -> Page:
    """The machine with the longest history that still runs, so that it is the same every night."""
    oldest = history.events[-1].time - RETIRED_AFTER
    live = [page for page in pages if page.events[-1].time >= oldest]
    return min(live, key=lambda page: bool(page.machine.latest.emulated))


def _linked_records(
    history: History, pages: Sequence[Page]
) -> dict[str, dict[tuple[str, str], list[Change]]]:
    """The changes of every record to which a finding links: by run, then by case and machine."""
    linked: dict[str, dict[tuple[str, str], list[Change]]] = {}
    groups = [event.changes for event in history.events]
    for page in pages:
        here = {id(change) for case in page.cases for change in case.changes}
        groups.append([change for change in page.review.changes if id(change) not in here])
    for own in (own for changes in groups for own in by_record(changes).values()):
        record = own[0].record
        known = linked.setdefault(record.run, {}).setdefault(
            (case_name(record), record.machine), []
        )
        known += [change for change in own if all(change.text != other.text for other in known)]
    return linked


def _script(target: str, value: object) -> str:
    """A script, since a page on disk may not fetch; of one string, which browsers parse fastest."""
    return f"{target} = JSON.parse({json.dumps(json.dumps(value, separators=(',', ':')))});\n"


def _slug(kind: str, name: str) -> str:
    """A file name that is safe, differs between names, and stays the same every night."""
    words = re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-")
    return f"{kind}-{words}-{sha256(name.encode()).hexdigest()[:8]}"


def _link(change: Change) -> str:
    record = change.record
    view = {"case": case_name(record), "run": record.run, "on": record.machine}
    return "?" + urlencode(view | ({"check": change.check} if change.check else {}))


def _long_name_parts(text: str) -> list[str]:
    """Cut where a line may break inside a name such as `my_engine.attention:paged_forward`."""
    return re.split(r"(?<=\S{5}[._:/])(?=[a-z]\S{6})", text)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "words": wording,
        "text": text,
        "records": records,
        "summary": summary,
        "cover": cover,
        "gaps": gaps,
        "trust": trust,
        "wrong_answer": rules.wrong_answer,
        "has_changed": data.has_changed,
        "case_name": case_name,
        "link": _link,
        "long_name_parts": _long_name_parts,
        "by_shape": lambda cases: grouped(cases, lambda case: records.shape_of(case.record)),
        "by_op_and_dtype": lambda cases: grouped(cases, lambda c: (c.record.op, c.record.dtype)),
        "in_check_order": lambda names: in_order(names, CHECKS),
    }
    return environment
