"""Reading and appending files of records. They are JSON Lines, so they can be concatenated."""

import os
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple

import msgspec

from samebits._core.errors import UsageError
from samebits._core.records.record import FORMAT, CheckResult, Record
from samebits._core.records.upgrade import upgraded

Warn = Callable[[str], None]

RESULTS = Path("samebits-results")
MAX_LINE = 2**24
_OPENING = b'{"format":'
_BOM = b"\xef\xbb\xbf"


class _Versioned(msgspec.Struct):
    format: int


class _Outline(Record, frozen=True, kw_only=True):
    checks: msgspec.Raw = msgspec.Raw(b"{}")  # type: ignore[assignment]
    sweep: msgspec.Raw = msgspec.Raw(b"{}")  # type: ignore[assignment]


class Line(NamedTuple):
    text: bytes
    place: str  # for a message
    start: int  # of `text` in the file


_decode_outline = msgspec.json.Decoder(_Outline).decode
# The checks and the sweep are most of a record, and on most nights they are exactly last night's.
_decode_checks = lru_cache(2048)(msgspec.json.Decoder(dict[str, CheckResult]).decode)
_decode_sweep = lru_cache(256)(msgspec.json.Decoder(dict[str, Any]).decode)


def read_records(path: Path, warn: Warn) -> Iterator[Record]:
    """Yield the file's records. A half-written last line is skipped; other damage is refused."""
    return (parse_record(line.text, line.place) for line in record_lines(path, warn))


def record_lines(path: Path, warn: Warn) -> Iterator[Line]:
    end = 0
    try:
        with path.open("rb", buffering=2**18) as file:
            for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE), b""), start=1):
                if len(raw) == MAX_LINE:
                    raise UsageError(f"{path}, line {number}: longer than the limit of 16 MiB")
                end += len(raw)
                unindented = raw.removeprefix(_BOM).lstrip()
                line = unindented.rstrip()
                if not line:
                    continue
                if not raw.endswith(b"\n") and _half_written(line):
                    warn(f"{path}, line {number}: skipped a half-written record")
                    return
                yield Line(line, f"{path}, line {number}", end - len(unindented))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def time_of(record: Record) -> datetime:
    return parse_time(record.env.time, record.case)


def parse_time(text: str, case: str) -> datetime:
    """Return when the case was measured. A time without a zone is taken as UTC."""
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise UsageError(f"{case!r} has the time {text!r}, which is not ISO 8601") from None


def last_of_each_case(records: Iterable[Record]) -> list[Record]:
    """Where a machine measured a case twice in one run, keep only the later record."""
    kept: dict[tuple[str, str, str, str | None], Record] = {}
    for record in records:
        key = record.run, record.machine, record.case, record.emulated
        if key not in kept or time_of(record) >= time_of(kept[key]):
            kept[key] = record
    return list(kept.values())


def runs_in_order(stamps: Iterable[tuple[str, datetime]]) -> list[str]:
    """Sort run ids by when each run ended, given every record's run and time as they were written.

    Of two runs that end at the same time, the one that was written last is the later.
    """
    ended: dict[str, tuple[datetime, int]] = {}
    for place, (run, time) in enumerate(stamps):
        ended[run] = max((time, place), ended.get(run, (time, place)))
    return sorted(ended, key=ended.__getitem__)


def latest_run(records: Iterable[Record]) -> list[Record]:
    """Return the records of the run that ended last."""
    records = list(records)
    order = runs_in_order((record.run, time_of(record)) for record in records)
    return last_of_each_case(record for record in records if record.run == order[-1])


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(2)}"


def results_path(run: str) -> Path:
    """Return where a run's records go, unless the user names a file."""
    stem = "".join(c if c.isalnum() or c in "-_." else "_" for c in run)[:200]
    return RESULTS / f"{stem}.jsonl"


def start_results(out: Path | None, run: str, warn: Warn) -> Path:
    """Return the file for a new run, ready for `append_record`."""
    path = out or results_path(run)
    if open_results(path, warn):
        warn(f"{path} already holds records; this run's are added after them")
    return path


def open_results(path: Path, warn: Warn) -> list[Record]:
    """Make `path` ready for `append_record`, and return what it already holds."""
    try:
        earlier = list(read_records(path, warn)) if path.is_file() else []
    except UsageError as error:
        raise UsageError(f"{error}. It was left as it is; choose another --out") from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab+") as file:
            size = file.tell()
            file.seek(max(0, size - MAX_LINE))
            tail = file.read().rpartition(b"\n")[2]
            if tail.strip() and _half_written(tail.removeprefix(_BOM).strip()):
                file.truncate(size - len(tail))
            elif tail:
                file.write(b"\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
    return earlier


def append_record(path: Path, record: Record) -> None:
    try:
        with path.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")
            file.flush()
            if path.is_file():
                os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _half_written(line: bytes) -> bool:
    """Whether the line is the start of a record, as a process that was killed leaves it."""
    if not _OPENING.startswith(line[: len(_OPENING)]):
        return False
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        # Whole records that have lost their line breaks are damage, and must not be cut off.
        return "trailing characters" not in str(error)
    except RecursionError:
        pass
    return False


def _decode(line: bytes) -> Record:
    fields = msgspec.structs.asdict(_decode_outline(line))
    fields["checks"] = dict(_decode_checks(bytes(fields["checks"])))
    fields["sweep"] = dict(_decode_sweep(bytes(fields["sweep"])))
    return Record(**fields)


def parse_record(line: bytes, place: str) -> Record:
    """Decode a line, and bring it up to date. `place` names the line in an error's message."""
    try:
        try:
            version = (record := _decode(line)).format
        except msgspec.ValidationError:  # which a record of another format may well raise
            if (version := msgspec.json.decode(line, type=_Versioned).format) == FORMAT:
                raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{place}: not a samebits record on one UTF-8 line ({error})") from None
    except RecursionError:
        raise UsageError(f"{place}: not a samebits record: it is nested too deeply") from None
    if version != FORMAT:
        advice = "; upgrade samebits" if version > FORMAT else ""
        raise UsageError(f"{place}: the record has format {version}, and this is {FORMAT}{advice}")
    return upgraded(record)
