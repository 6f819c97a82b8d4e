"""Changes to global state that several blocks may need at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_lock = threading.Lock()
_changes: dict[object, tuple[int, ExitStack]] = {}


@contextmanager
def shared(key: object, change: Callable[[ExitStack], None]) -> Iterator[None]:
    """Make a change that lasts until the last block that needs it ends, in whatever order."""
    with _lock:
        users, undo = _changes.get(key, (0, ExitStack()))
        if not users:
            change(undo)
        _changes[key] = users + 1, undo
    try:
        yield
    finally:
        with _lock:
            users, undo = _changes.pop(key)
            if users > 1:
                _changes[key] = users - 1, undo
            else:
                undo.close()
