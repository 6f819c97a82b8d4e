"""Removes local paths and kernels' own output from records that are about to be published."""

import dataclasses
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from samebits._core.records.record import Record, shape_of
from samebits._core.suites.case import split_case
from samebits._gate.review import EnvChange, Review

# A path starts with /, ~/, ../ or a drive, and not in the middle of a word, a URL or a tag.
_START = r"file://|(?<=\w/)(?=/)|(?<![\w/\\.…~)\]])(?!(?<=:)//)(?:~\w*|(?:\./)?\.\.|[A-Za-z]:)?"
_ROOT = rf"(?:{_START})[/\\]++(?!\w+>)"
_IN_NAME = re.compile(rf"{_ROOT}(?:(?![+,]\w+=)[^:])*[/\\]|{_ROOT}")
# In a message, only a folder that another follows is known to have spaces in its name.
_IN_TEXT = re.compile(rf"{_ROOT}(?:[^\s/\\'\"]+(?: [^\s/\\'\"]+){{0,3}}[/\\]+)*([^\s/\\'\"]+)")
_MESSAGES = ("reason", "detail")  # an exception's further lines hold source, stacks and output


def public_text(text: str) -> str:
    """Replace each local path by its file's name, or by an ellipsis if it may be a folder."""
    return _IN_TEXT.sub(lambda path: f"…/{path[1]}" if "." in path[1] else "…", text)


class Publisher:
    """Gives each kernel, model and machine one public name, which no other has."""

    def __init__(self) -> None:
        self._sources: dict[str, list[str]] = {}

    def name(self, private: str) -> str:
        public = _IN_NAME.sub("", private)
        sources = self._sources.setdefault(public, [])
        sources += [] if private in sources else [private]
        return f"{public} #{place + 1}" if (place := sources.index(private)) else public

    def record(self, record: Record) -> Record:
        public = msgspec.convert(_cleaned(msgspec.to_builtins(record)), Record)
        kernel, machine = self.name(record.kernel), self.name(record.machine)
        case = f"{public.op}/{kernel}/{public.dtype}/{self.name(shape_of(record))}"
        model = record.model and self.name(record.model)
        return replace(public, case=case, kernel=kernel, model=model, machine=machine)

    def review(self, review: Review) -> Review:
        records = [*review.old, *review.new]
        records += [record for c in review.changes for record in (c.old, c.record) if record]
        public = {key: self.record(record) for key, record in {id(r): r for r in records}.items()}
        return dataclasses.replace(
            review,
            old=[public[id(record)] for record in review.old],
            new=[public[id(record)] for record in review.new],
            changes=[
                dataclasses.replace(c, old=public.get(id(c.old)), record=public[id(c.record)])
                for c in review.changes
            ],
            environment=[EnvChange(*_cleaned(change)) for change in review.environment],
            away=[self.name(machine) for machine in review.away],
        )


def _cleaned(value: Any, key: str = "") -> Any:
    if not isinstance(value, str | dict | list | tuple):
        return value
    if isinstance(value, dict):
        return {name: _cleaned(item, name) for name, item in value.items() if name != "traceback"}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _cleaned(item) for item in value]
    if key == "case" and (parts := split_case(value)):  # its replay then works in the file's folder
        return "/".join(_IN_NAME.sub("", part) for part in parts.values())
    text = value.strip().partition("\n")[0] if key in _MESSAGES else value
    return public_text(text) if "/" in text or "\\" in text else text
