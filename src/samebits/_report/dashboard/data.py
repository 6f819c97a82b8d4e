"""The figures that the page's scripts filter and draw."""

from typing import Any

from samebits._core.records.record import shape_of, speed_ratio, with_verdict
from samebits._gate.cover import oracle
from samebits._report.dashboard.history import STATES
from samebits._report.dashboard.page import Page, Standing, case_name
from samebits._report.gate.summary import kernel_name


def has_changed(case: Standing) -> bool:
    return any(c.kind not in ("failing", "note") and c.topic != "is new" for c in case.changes)


def case_data(case: Standing) -> dict[str, Any]:
    record = case.record
    return {
        "name": case_name(record),
        "run": record.run,
        "machine": record.machine,
        "op": record.op,
        "kernel": kernel_name(record),
        "dtype": record.dtype,
        "shape": shape_of(record),
        "state": case.state,
        "differs": with_verdict(record, "differs"),
        "changed": has_changed(case),
        "regressed": any(change.kind == "regression" for change in case.changes),
        "drift": record.max_logit_drift,
        "oracle": oracle(record),
        "timings": [
            {
                "label": timing.label,
                "phase": timing.phase,
                "size": timing.size,
                "throughput": timing.throughput,
                "unit": timing.unit,
                "speed": speed_ratio(timing),
            }
            for timing in record.timings
        ],
    }


def history_data(page: Page) -> dict[str, Any]:
    """Columns of figures for each case, in the page's order."""
    place = {event: number for number, event in enumerate(page.events)}

    def short(value: float | None) -> float | None:
        return None if value is None else float(f"{value:.3g}")

    def columns(case: Standing) -> dict[str, Any]:
        events = sorted(case.points.keys() & place.keys(), key=place.__getitem__)
        points = [case.points[event] for event in events]
        seconds = [point.seconds or {} for point in points]
        return {
            "runs": [place[event] for event in events],
            "states": [STATES.index(point.state) for point in points],
            "changes": [
                {
                    "x": place[event],
                    "kind": change.kind,
                    "topic": change.topic,
                    "view": {
                        "run": change.record.run,
                        "on": change.record.machine,
                        "check": change.check,
                    },
                }
                for event, point in zip(events, points, strict=True)
                if (change := point.change)
            ],
            "drift": [short(point.drift) for point in points],
            "error": [short(point.error) for point in points],
            "seconds": [
                [label, [short(own.get(label)) for own in seconds]]
                for label in dict.fromkeys(label for own in reversed(seconds) for label in own)
            ],
        }

    return {
        "states": STATES,
        "runs": [
            {"id": event.run, "time": f"{event.time:%Y-%m-%d %H:%M}", "changes": event.environment}
            for event in page.events
        ],
        "cases": [columns(case) for case in page.cases],
    }
