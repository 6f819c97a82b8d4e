"""Records from files and folders, as runs in the order in which they ended."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile

import msgspec

from samebits._core.errors import UsageError
from samebits._core.records.files import Warn, read_records
from samebits._core.records.record import Record

_IN_MEMORY = 32 * 2**20


def time_of(record: Record) -> datetime:
    time = datetime.fromisoformat(record.env.time)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def subject(record: Record) -> tuple[str, str | None]:
    """What was measured, wherever that was. An emulated case never stands for a real one."""
    return record.case, record.emulated


def read_runs(paths: Sequence[Path], warn: Warn) -> Iterator[list[Record]]:
    """Of a case that a machine measured twice in one run, the later record counts."""
    places: dict[str, list[tuple[int, int]]] = {}
    ended: dict[str, datetime] = {}
    decode = msgspec.json.Decoder(Record).decode
    try:
        with SpooledTemporaryFile(_IN_MEMORY) as spool:  # a year of records does not fit in memory
            for record, time in _records(paths, warn):
                place = spool.tell(), spool.write(msgspec.json.encode(record))
                places.setdefault(record.run, []).append(place)
                ended[record.run] = max(time, ended.get(record.run, time))
            if not places:
                raise UsageError(f"there is no record in {', '.join(map(str, paths))}")
            for run in sorted(ended, key=ended.__getitem__):
                records = []
                for start, size in places.pop(run):
                    spool.seek(start)
                    records.append(decode(spool.read(size)))
                yield list(
                    {(r.machine, subject(r)): r for r in sorted(records, key=time_of)}.values()
                )
    except OSError as error:
        raise UsageError(f"cannot sort the records in a temporary file: {error.strerror}") from None


def _records(paths: Sequence[Path], warn: Warn) -> Iterator[tuple[Record, datetime]]:
    for path in (file for given in paths for file in _files(given)):
        for record in read_records(path, warn):
            try:
                time = time_of(record)
            except (ValueError, OverflowError):
                raise UsageError(
                    f"{path}: {record.case} has the time {record.env.time!r}, which is not ISO 8601"
                ) from None
            yield record, time


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `samebits probe` keeps its replies beside its records, in traces/RUN/.
    return sorted(set(path.rglob("*.jsonl")) - set(path.rglob("traces/*/*.jsonl")))
