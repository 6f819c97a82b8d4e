"""Reads records from files and folders, and yields them run by run."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import msgspec

from samebits._core.errors import UsageError
from samebits._core.records.files import (
    Warn,
    parse_record,
    parse_time,
    record_lines,
    runs_in_order,
    time_of,
)
from samebits._core.records.record import Record

Subject = tuple[str, str | None]


class _Stored(msgspec.Struct, gc=False):
    """Where a record's line is in its file."""

    place: str
    start: int
    size: int
    text: bytes | None  # the line itself, if it came from a pipe


class _Time(msgspec.Struct):
    time: str


class _Stamp(msgspec.Struct):
    """The fields that sorting needs. They decode far faster than the whole record."""

    run: str
    case: str
    env: _Time


_decode_stamp = msgspec.json.Decoder(_Stamp).decode


def subject(record: Record) -> Subject:
    """Return what was measured, on whatever machine. An emulated case is not the real one."""
    return record.case, record.emulated


def read_runs(paths: Sequence[Path], warn: Warn) -> Iterator[list[Record]]:
    """Yield each run's records, with the run that ended last coming last."""
    # A year of records does not fit in memory, so each is found first and read again in its turn.
    runs: dict[str, dict[Path, list[_Stored]]] = {}
    stamps = []
    for file in (file for path in paths for file in _files(path)):
        is_pipe = not file.is_file()
        for text, place, start in record_lines(file, warn):
            run, time = _stamp(text, place)
            stamps.append((run, time))
            stored = _Stored(place, start, len(text), text if is_pipe else None)
            runs.setdefault(run, {}).setdefault(file, []).append(stored)
    if not runs:
        raise UsageError(f"there is no record in {', '.join(map(str, paths))}")
    for run in runs_in_order(stamps):
        records = [record for item in runs.pop(run).items() for record in _read_again(*item)]
        yield sorted(records, key=time_of)


def _read_again(path: Path, lines: Sequence[_Stored]) -> Iterator[Record]:
    if lines[0].text:
        yield from (parse_record(line.text, line.place) for line in lines if line.text)
        return
    try:
        with path.open("rb", buffering=0) as file:
            for line in lines:
                file.seek(line.start)
                yield parse_record(file.read(line.size), line.place)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _stamp(line: bytes, place: str) -> tuple[str, datetime]:
    stamp: _Stamp | Record
    try:
        stamp = _decode_stamp(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        stamp = parse_record(line, place)  # which says what is wrong
    return stamp.run, parse_time(stamp.env.time, stamp.case)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `samebits probe` keeps its replies beside its records, in traces/RUN/.
    return sorted(set(path.rglob("*.jsonl")) - set(path.rglob("traces/*/*.jsonl")))
