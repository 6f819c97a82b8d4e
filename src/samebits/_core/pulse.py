"""A heartbeat, by which a worker's parent tells a slow case from one that hangs."""

from collections.abc import Callable

listeners: list[Callable[[str | None], None]] = []


def beat(stage: str | None = None) -> None:
    for listener in listeners:
        listener(stage)
