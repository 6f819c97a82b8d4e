"""Writing the site: a page for each machine, with everything that it loads beside it."""

import json
import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from samebits._base.errors import UsageError
from samebits._records import wording
from samebits._records.record import broken_claims
from samebits._suites.checks import CHECKS
from samebits._tracking.dashboard import standing, timeline
from samebits._tracking.dashboard.history import Machine, state_of
from samebits._tracking.gate import summary

_MARK = '<meta name="generator" content="samebits">'
_ASSETS = ("style.css", "page.js", "plots.js", "charts.js")


def check_destination(folder: Path) -> None:
    """Refuse to replace a page that is somebody else's."""
    index = folder / "index.html"
    try:
        if index.exists() and _MARK.encode() not in index.read_bytes():
            raise UsageError(f"{index} is not a samebits report; choose another --out")
    except OSError as error:
        raise UsageError(f"cannot read {index}: {error.strerror}") from None


def write_site(machines: Sequence[Machine], folder: Path) -> Path:
    try:
        (folder / "samebits").mkdir(parents=True, exist_ok=True)
        for name, text in _contents(machines):
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return folder / "index.html"


def _contents(machines: Sequence[Machine]) -> Iterator[tuple[str, str]]:
    for name in _ASSETS:
        yield f"samebits/{name}", (files(__package__) / "assets" / name).read_text("utf-8")
    yield "samebits/plotly.min.js", get_plotlyjs()
    template = _environment().get_template("page.html")
    latest = {own.name: timeline.latest_comparisons(own, machines) for own in machines}
    links = [
        (own.name, _slug(own.name), any(found.failures for found in latest[own.name]))
        for own in machines
    ]
    for machine in machines:
        records, comparisons = standing.arranged(machine.current()), latest[machine.name]
        events, slug = timeline.events(machine), _slug(machine.name)
        history = timeline.history_data(machine, events, [record.case for record in records])
        # A script, since a page on disk may not fetch; as one string, which browsers parse fastest.
        text = json.dumps(json.dumps(history, separators=(",", ":")))
        yield f"samebits/{slug}.js", f"const HISTORY = JSON.parse({text});\n"

        changes = [change for found in comparisons for change in found.changes]
        changed = {change.record.case for change in changes if change.kind != "note"}
        page = template.render(
            machine=machine,
            slug=slug,
            links=links,
            env=machine.envs[events[-1].run],
            comparisons=comparisons,
            events=events,
            records=records,
            number={record.case: number for number, record in enumerate(records)},
            changed=changed,
            cases=[standing.case_data(record, record.case in changed) for record in records],
            trust=standing.trust_table(records),
            grids=standing.grids(records),
        )
        yield f"{slug}.html", page
        if machine is machines[0]:
            yield "index.html", page


def _slug(machine: str) -> str:
    """A file name that is safe, differs between machines, and stays the same every night."""
    words = re.sub(r"[^a-z0-9]+", "-", machine.lower())[:60].strip("-")
    return f"machine-{words}-{sha256(machine.encode()).hexdigest()[:8]}"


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
        "summary": summary,
        "state_of": state_of,
        "broken_claims": broken_claims,
        "trust_sentence": standing.trust_sentence,
        "meanings": {name: check.change for name, check in CHECKS.items()},
    }
    return environment
