"""What a run was asked to measure, as each of its records states it."""

from msgspec import Struct


class Selected(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A suite, the command line's filters, and a shard. An empty filter lets everything through."""

    suite: str  # a shipped suite's name, or a file's name without its folder
    op: tuple[str, ...] = ()
    kernel: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()
    check: tuple[str, ...] = ()
    shard: tuple[int, int] = (1, 1)  # part I of N
