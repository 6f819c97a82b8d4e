"""The check that shares the same values among more ranks."""

from samebits._bench.checks.series import Round, Series, Trial
from samebits._bench.ops.tp_matmul import TPMatmul
from samebits._core.suites.case import Sweep
from samebits._core.suites.schedule import Schedule


def ranks(op: TPMatmul, sweep: Sweep) -> list[Series]:
    """Every rank's result is compared: each may add its own share first."""
    (phase,) = op.phases(sweep)
    return [
        more_ranks(op, phase.schedule(rows), rank)
        for rows in sorted(phase.sizes)
        for rank in range(op.rank_counts[-1])
    ]


def more_ranks(op: TPMatmul, schedule: Schedule, rank: int, turn: Round = Round.BASIC) -> Series:
    def trial(count: int) -> Trial:
        where = f"M = {schedule.batch}{f', on rank {rank}' * (rank > 0)}"
        other = schedule.but(ranks=count, rank=rank)
        return Trial(f"from 1 rank to {count} ({where})", schedule.but(ranks=1), other)

    return Series(op.rank_counts, trial, max(2, rank + 1), round=turn)
