"""Builds the JSON that the page's scripts filter and draw."""

from collections.abc import Iterable
from typing import Any

from samebits._core.groups import grouped
from samebits._core.records.record import (
    agreed_sizes,
    mean_speed,
    shape_of,
    speed_ratio,
    with_verdict,
)
from samebits._report.dashboard.history import STATES
from samebits._report.dashboard.page import CaseView, Page
from samebits._report.gate.changes import env_text, title
from samebits._report.gate.summary import day, omissions, reach
from samebits._report.record import case_name, kernel_name, oracle_name


def case_data(case: CaseView) -> dict[str, Any]:
    record = case.record
    copied = ("run", "op", "dtype", "model", "emulated", "control", "kernel_version")
    figures = ("label", "phase", "size", "throughput", "unit", "disturbed")
    return {field: getattr(record, field) for field in copied} | {
        "name": case_name(record),
        "kernel": kernel_name(record),
        "bare_kernel": record.kernel,
        "shape": shape_of(record),
        "state": case.state,
        "absence": case.absence,
        "day": day(record),
        "differs": with_verdict(record, "differs"),
        "reach": reach([record]),
        "largest": {what: max(sizes) for what, sizes in agreed_sizes(record).items() if sizes},
        "omissions": record.reason if case.state == "skipped" else "; ".join(omissions([record])),
        "changed": case.has_changed,
        "regressed": any(change.kind == "regression" for change in case.changes),
        "drift": record.max_logit_drift,
        "oracle": oracle_name(record),
        "speed": mean_speed(record.timings),
        "timings": [
            {field: getattr(timing, field) for field in figures} | {"speed": speed_ratio(timing)}
            for timing in record.timings
        ],
    }


def history_data(page: Page) -> dict[str, Any]:
    """Return columns of figures for each case, in the page's order."""
    marks: dict[str, list[dict[str, Any]]] = {}
    for place, event in enumerate(page.events):
        bad_news = (change for change in event.changes if change.kind != "improvement")
        for name, (worst, *_) in grouped(bad_news, lambda c: case_name(c.record)).items():
            view = {"run": worst.record.run, "check": next(iter(worst.checks), None)}
            mark = {"x": place, "kind": worst.kind, "topic": title(worst), "view": view}
            marks.setdefault(name, []).append(mark)

    def short(values: Iterable[float | None]) -> list[float | None]:
        return [value and float(f"{value:.3g}") for value in values]

    def columns(case: CaseView) -> dict[str, Any]:
        seconds = [point.seconds or {} for point in case.points]
        return {
            "runs": [point.event for point in case.points],
            "states": [STATES.index(point.state) for point in case.points],
            "changes": marks.get(case_name(case.record), []),
            "drift": short(point.drift for point in case.points),
            "error": short(point.error for point in case.points),
            "seconds": [
                [label, short([times.get(label) for times in seconds])]
                for label in dict.fromkeys(label for times in reversed(seconds) for label in times)
            ],
        }

    runs = [
        {
            "id": event.run,
            "time": f"{event.time:%Y-%m-%d %H:%M}",
            "changes": [
                {"text": env_text(change), "brief": env_text(change, brief=True)}
                for change in event.environment
            ],
        }
        for event in page.events
    ]
    return {"states": STATES, "runs": runs, "cases": [columns(case) for case in page.cases]}
