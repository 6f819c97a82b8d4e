"""PTX's instructions, a family to a module. Importing them fills the table in `wave`."""

from samebits._bench.emulator.instructions import (
    floats,
    integers,
    matrix,
    threads,
    tiles,
    transfers,
)

__all__ = ["floats", "integers", "matrix", "threads", "tiles", "transfers"]
