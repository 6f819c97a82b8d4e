"""One request and its reply, for a client that talks to a server itself."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import ValidationError

from samebits._core.errors import UsageError
from samebits._diagnose.traces.replies import exchanges
from samebits._diagnose.traces.trace import Generation


def read_reply(request: dict[str, Any], reply: dict[str, Any]) -> list[Generation]:
    """Return a sequence for each choice, with its logprobs as the server sent them."""
    try:
        return next(exchanges({"request": request, "response": reply})).generations()
    except ValidationError as error:
        raise UsageError(f"the reply is not in a known shape: {error}") from None


def save_trace(path: Path, named: Iterable[tuple[str, dict[str, Any], dict[str, Any]]]) -> None:
    """Save each name, request and reply as a line. Two traces are paired by those names."""
    lines = ({"custom_id": name, "request": ask, "response": got} for name, ask, got in named)
    try:
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
