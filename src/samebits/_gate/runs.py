"""Records from files and folders, as runs in the order in which they ended."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile

import msgspec

from samebits._core.errors import UsageError
from samebits._core.records.files import Warn, read_records, time_of
from samebits._core.records.record import Record

Subject = tuple[str, str | None]

_IN_MEMORY = 32 * 2**20


def subject(record: Record) -> Subject:
    """Return what was measured, on whatever machine. An emulated case is not the real one."""
    return record.case, record.emulated


def read_runs(paths: Sequence[Path], warn: Warn) -> Iterator[list[Record]]:
    """Yield each run's records in order of time. The last is the run that `latest_run` picks."""
    places: dict[str, list[tuple[int, int]]] = {}
    ended: dict[str, tuple[datetime, int]] = {}
    decode = msgspec.json.Decoder(Record).decode
    try:
        with SpooledTemporaryFile(_IN_MEMORY) as spool:  # a year of records does not fit in memory
            for file in (file for path in paths for file in _files(path)):
                for record in read_records(file, warn):
                    place = spool.tell(), spool.write(msgspec.json.encode(record))
                    places.setdefault(record.run, []).append(place)
                    end = time_of(record), place[0]
                    ended[record.run] = max(end, ended.get(record.run, end))
            if not places:
                raise UsageError(f"there is no record in {', '.join(map(str, paths))}")
            for run in sorted(ended, key=ended.__getitem__):
                records = []
                for start, size in places.pop(run):
                    spool.seek(start)
                    records.append(decode(spool.read(size)))
                yield sorted(records, key=time_of)
    except OSError as error:
        raise UsageError(f"cannot sort the records in a temporary file: {error.strerror}") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `samebits probe` keeps its replies beside its records, in traces/RUN/.
    return sorted(set(path.rglob("*.jsonl")) - set(path.rglob("traces/*/*.jsonl")))
