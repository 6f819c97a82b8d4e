"""A cache that is bounded by bytes, since its tensors vary in size a thousandfold."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """Keeps the most recently used values, up to `limit` bytes. The newest is always kept."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._held: dict[Hashable, tuple[_Value, int]] = {}

    def get(self, key: Hashable) -> _Value | None:
        if key not in self._held:
            return None
        self._held[key] = self._held.pop(key)
        return self._held[key][0]

    def put(self, key: Hashable, value: _Value, size: int) -> None:
        self._drop(key)
        self._held[key] = value, size
        self._room -= size
        while self._room < 0 and len(self._held) > 1:
            self._drop(next(iter(self._held)))

    def clear(self) -> None:
        for key in list(self._held):
            self._drop(key)

    def _drop(self, key: Hashable) -> None:
        self._room += self._held.pop(key, (None, 0))[1]
