"""Rows of logits kept on disk, since a run has prompts × tokens × vocabulary of them."""

import tempfile
from collections.abc import Hashable
from typing import Self

import torch
from torch import Tensor

from samebits._core.errors import UsageError


class RowStore:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.index: dict[Hashable, tuple[int, int, torch.dtype]] = {}
        self.end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def get(self, key: Hashable) -> Tensor | None:
        return self[key] if key in self.index else None

    def __setitem__(self, key: Hashable, row: Tensor) -> None:
        data = row.cpu().contiguous().view(torch.uint8).numpy()
        self.file.seek(self.end)
        try:
            data.tofile(self.file)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise UsageError(f"cannot keep logits in {folder} ({error}); set TMPDIR") from None
        self.index[key] = self.end, len(row), row.dtype
        self.end += len(data)

    def __getitem__(self, key: Hashable) -> Tensor:
        """On the CPU."""
        start, count, dtype = self.index[key]
        row = torch.empty(count, dtype=dtype)
        self.file.seek(start)
        self.file.readinto(row.view(torch.uint8).numpy().data)
        return row
