"""tp_matmul: a matmul whose K is shared among ranks, and the all-reduce that follows it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samebits._bench.ops.matmul import Matmul
from samebits._bench.ops.series import Phase, Tier
from samebits._core.ranks import RANKS, most_ranks, why_no_ranks
from samebits._core.records.cause import Cause, Kind
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Inputs, Schedule
from samebits._core.text import listing

_USUAL = 4  # ranks in the other checks: an all-reduce between two has no order that could vary
_SLOWDOWN = 8  # of a call among ranks that share a few cores


class TPMatmul(Matmul):
    """The whole op, before it is sharded. Terms that cancel mostly lie on different ranks."""

    name = "tp_matmul"
    added_shapes = ()

    @property
    def rank_counts(self) -> list[int]:
        return [ranks for ranks in RANKS if not self.why_not(ranks)]

    def why_not(self, ranks: int) -> str | None:
        """Say why this many ranks cannot be tried, if they cannot."""
        most, limit = most_ranks(self.device)
        if ranks not in RANKS:
            return f"the sizes are {listing(map(str, RANKS))}"
        if self.shape["k"] % ranks:
            return f"they do not divide K = {self.shape['k']}"
        return limit if ranks > most else None

    def unavailable(self) -> str | None:
        return why_no_ranks(self.device.type)

    def signature(self) -> list[Schedule]:
        # One rank goes first, so that it alone compiles what a cache then gives to the others.
        first, *rest = super().signature()
        return [first.but(ranks=1), *rest]

    def batch_phases(self, sweep: Sweep) -> list[Phase]:
        """Leave out the many narrow rows, since this op has one row for each token."""
        return [phase for phase in super().batch_phases(sweep) if phase.tier != Tier.NARROW]

    def caveats(self, check: str | None) -> list[Cause]:
        beyond = [ranks for ranks in RANKS if self.why_not(ranks)]
        if check != "ranks" or not beyond:
            return []
        return [Cause(kind=Kind.RANKS_UNTRIED, amount=beyond[0], detail=self.why_not(beyond[0]))]

    def explicit(self, schedule: Schedule) -> Schedule:
        return schedule.but(ranks=schedule.ranks or min(_USUAL, self.rank_counts[-1]))

    def extents(self, schedule: Schedule) -> dict[str, int]:
        return {"ranks": self.explicit(schedule).ranks} | super().extents(schedule)

    def demands(self, schedule: Schedule) -> tuple[int, int]:
        work, held = super().demands(schedule)
        return _SLOWDOWN * work, held

    def plain(self, x: Tensor, precision: str) -> Tensor:
        """Plain torch all-reduces in the dtype, so in 16 bits it rounds each rank's sum."""
        return super().plain(x, "reduced" if precision in ("fp16", "bf16") else precision)

    def memory(self, sweep: Sweep) -> int:
        processes = self.rank_counts[-1] + 1 if self.device.type == "cpu" else 2
        return processes * super().memory(sweep)


class Shard(Matmul):
    """One rank's share of a TPMatmul."""

    name = TPMatmul.name

    def __init__(self, whole: Matmul, group: "dist.ProcessGroup") -> None:
        super().__init__(whole.shape, whole.dtype_name, whole.device)
        self._whole, self._group = whole, group

    def _share(self, x: Tensor) -> Tensor:
        return x.chunk(self._group.size(), 1)[self._group.rank()]

    def rows(self, inputs: Inputs, count: int) -> Tensor:
        return self._share(self._whole.rows(inputs, count))

    def weights(self, inputs: Inputs, layout: str | None = None) -> tuple[Any, ...]:
        if inputs not in self._weights:
            self._weights[inputs] = self._share(self._whole.weights(inputs)[0].T).contiguous()
        return self._weights[inputs].T, self._group

    def on_any_rank(self, flag: bool) -> bool:
        votes = torch.tensor([int(flag)], device=self.device)
        dist.all_reduce(votes, group=self._group)
        return bool(votes)
