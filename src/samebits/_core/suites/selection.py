"""What a run was asked to measure, as each of its records states it."""

from msgspec import Struct
from msgspec.structs import replace

FILTERS = ("op", "kernel", "dtype", "shape", "check")


class Selected(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A suite, the command line's filters, and a shard. An empty filter lets everything through."""

    # A shipped suite's name, or a file's path from the current folder, or else the file's name.
    suite: str
    op: tuple[str, ...] = ()
    kernel: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()
    check: tuple[str, ...] = ()
    shard: tuple[int, int] = (1, 1)  # part I of N
    cases: int = 0  # how many the suite and filters chose, in all shards together

    def scope(self) -> "Selected":
        """Return the suite and filters alone, which stay equal from one night to the next."""
        filters = {name: tuple(sorted(set(getattr(self, name)))) for name in FILTERS}
        return replace(self, shard=(1, 1), cases=0, **filters)
