"""Sorting records into runs, in the order in which the runs ended."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile

import msgspec

from samebits._core.errors import UsageError
from samebits._core.records.files import Warn, read_records
from samebits._core.records.record import Record
from samebits._core.records.selection import Selected

Subject = tuple[str, str | None]

_IN_MEMORY = 32 * 2**20


def time_of(record: Record) -> datetime:
    try:
        time = datetime.fromisoformat(record.env.time)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{record.case} in run {record.run} has the time {record.env.time!r}, "
            "which is not ISO 8601"
        ) from None


def subject(record: Record) -> Subject:
    """Return what was measured, on whatever machine. An emulated case is not the real one."""
    return record.case, record.emulated


def scope_of(record: Record) -> Selected | None:
    return record.selected.scope() if record.selected else None


def read_runs(paths: Sequence[Path], warn: Warn) -> Iterator[list[Record]]:
    """Yield the runs in these files and folders, oldest first."""
    files = (file for path in paths for file in _files(path))
    run = None
    for run in split_runs(record for file in files for record in read_records(file, warn)):
        yield run
    if run is None:
        raise UsageError(f"there is no record in {', '.join(map(str, paths))}")


def latest_run(records: Iterable[Record]) -> list[Record]:
    """Return the run that ended last, with the last record of each case on each machine."""
    run = deque(split_runs(records), maxlen=1)
    return last_of_each(run[0]) if run else []


def last_of_each(run: Iterable[Record]) -> list[Record]:
    return list({(record.machine, subject(record)): record for record in run}.values())


def split_runs(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yield each run's records in order of time. A case that was resumed keeps its later record."""
    places: dict[str, list[tuple[int, int]]] = {}
    ended: dict[str, datetime] = {}
    decode = msgspec.json.Decoder(Record).decode
    try:
        with SpooledTemporaryFile(_IN_MEMORY) as spool:  # a year of records does not fit in memory
            for record in records:
                place = spool.tell(), spool.write(msgspec.json.encode(record))
                places.setdefault(record.run, []).append(place)
                time = time_of(record)
                if time >= ended.get(record.run, time):
                    ended.pop(record.run, None)  # of two that end together, the one written later
                    ended[record.run] = time
            for run_id in sorted(ended, key=ended.__getitem__):
                run = []
                for start, size in places.pop(run_id):
                    spool.seek(start)
                    run.append(decode(spool.read(size)))
                run.sort(key=time_of)
                yield list({(r.machine, subject(r), scope_of(r)): r for r in run}.values())
    except OSError as error:
        raise UsageError(f"cannot sort the records in a temporary file: {error.strerror}") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `samebits probe` keeps its replies beside its records, in traces/RUN/.
    return sorted(set(path.rglob("*.jsonl")) - set(path.rglob("traces/*/*.jsonl")))
