"""Signs of progress, by which a worker's parent tells a slow case from one that hangs."""

from collections.abc import Callable

listeners: list[Callable[[], None]] = []


def beat() -> None:
    for listener in listeners:
        listener()
