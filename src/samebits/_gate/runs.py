"""Records from files and folders, as runs in the order in which they ended."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile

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

_IN_MEMORY = 32 * 2**20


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
    places: dict[str, list[tuple[int, int, str]]] = {}  # by run: each line's start, size and source
    stamps = []
    try:
        with SpooledTemporaryFile(_IN_MEMORY) as spool:  # a year of records does not fit in memory
            for file in (file for path in paths for file in _files(path)):
                for line, source in record_lines(file, warn):
                    run, time = _stamp(line, source)
                    stamps.append((run, time))
                    places.setdefault(run, []).append((spool.tell(), spool.write(line), source))
            if not places:
                raise UsageError(f"there is no record in {', '.join(map(str, paths))}")
            for run in runs_in_order(stamps):
                records = []
                for start, size, source in places.pop(run):
                    spool.seek(start)
                    records.append(parse_record(spool.read(size), source))
                yield sorted(records, key=time_of)
    except OSError as error:
        raise UsageError(f"cannot sort the records in a temporary file: {error.strerror}") from None


def _stamp(line: bytes, source: str) -> tuple[str, datetime]:
    stamp: _Stamp | Record
    try:
        stamp = _decode_stamp(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        stamp = parse_record(line, source)  # which says what is wrong
    return stamp.run, parse_time(stamp.env.time, stamp.case)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `samebits probe` keeps its replies beside its records, in traces/RUN/.
    return sorted(set(path.rglob("*.jsonl")) - set(path.rglob("traces/*/*.jsonl")))
