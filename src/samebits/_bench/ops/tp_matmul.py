"""tp_matmul: a matmul whose K is shared among ranks, and the all-reduce that follows it."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits._bench.adapters.caller import Caller
from samebits._bench.ops.base import Call
from samebits._bench.ops.matmul import Matmul
from samebits._core.errors import Unsupported
from samebits._core.ranks import RANKS, most_ranks
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.text import listing

_USUAL = 4  # ranks in the other checks: an all-reduce between two has no order that could vary


class TPMatmul(Matmul):
    """The whole of the values. A cancelling pair's terms mostly lie on different ranks."""

    name = "tp_matmul"
    added_shapes = ()

    @property
    def rank_counts(self) -> list[int]:
        return [ranks for ranks in RANKS if not self.why_not(ranks)]

    def why_not(self, ranks: int) -> str | None:
        most, limit = most_ranks(self.device)
        if ranks not in RANKS:
            return f"the sizes are {listing(map(str, RANKS))}"
        if self.shape["k"] % ranks:
            return f"they do not divide K = {self.shape['k']}"
        return limit if ranks > most else None

    def untried(self, check: str) -> str | None:
        beyond = [ranks for ranks in RANKS if self.why_not(ranks)]
        if check != "ranks" or not beyond:
            return None
        return f"{listing(map(str, beyond))} ranks were not tried: {self.why_not(beyond[0])}"

    def explicit(self, schedule: Schedule) -> Schedule:
        return schedule.but(ranks=schedule.ranks or min(_USUAL, self.rank_counts[-1]))

    def extents(self, schedule: Schedule) -> dict[str, int]:
        return {"ranks": self.explicit(schedule).ranks} | super().extents(schedule)

    def calls(self, caller: Caller, inputs: Inputs, schedule: Schedule) -> Iterator[Call]:
        raise Unsupported("tp_matmul runs on its ranks, which only `samebits run` times")

    def plain(self, x: Tensor, precision: str) -> Tensor:
        """Plain torch all-reduces in the dtype, so in 16 bits it rounds each rank's sum."""
        return super().plain(x, "reduced" if precision in ("fp16", "bf16") else precision)

    def memory(self, sweep: Sweep) -> int:
        processes = self.rank_counts[-1] + 1 if self.device.type == "cpu" else 2
        return processes * super().memory(sweep)


class Shard(Matmul):
    """What one rank of `group` holds of a TPMatmul."""

    name = TPMatmul.name

    def __init__(self, whole: Matmul, group: "dist.ProcessGroup") -> None:
        super().__init__(whole.shape, whole.dtype_name, whole.device)
        self._whole, self._group = whole, group

    def _own(self, x: Tensor) -> Tensor:
        return x.chunk(self._group.size(), 1)[self._group.rank()]

    def rows(self, inputs: Inputs, count: int) -> Tensor:
        return self._own(self._whole.rows(inputs, count))

    def weights(self, inputs: Inputs, layout: str | None = None) -> tuple[Any, ...]:
        if inputs not in self._weights:
            self._weights[inputs] = self._own(self._whole.weights(inputs)[0].T).contiguous()
        return self._weights[inputs].T, self._group

    def on_any_rank(self, flag: bool) -> bool:
        votes = torch.tensor([int(flag)], device=self.device)
        dist.all_reduce(votes, group=self._group)
        return bool(votes)
