"""Prints what `samebits replay` found."""

from collections.abc import Sequence

from samebits._bench.harness.replay import Replayed
from samebits._core.suites.schedule import Schedule
from samebits._core.text import figure, plural
from samebits._report.terminal import say
from samebits._report.witness import witness_place


def show_replay(replayed: Replayed, check: str, schedules: Sequence[Schedule]) -> None:
    total, mismatch = replayed.difference, replayed.mismatch
    if mismatch is None:
        say(f"same: all {total.compared:,} elements agree, in {plural(replayed.tries, 'attempt')}.")
        if total.nonfinite:
            say(f"But {total.nonfinite:,} of them are not finite, which shows nothing.")
        return
    say(
        f"differs: {total.differing:,} of {total.compared:,} elements, by up to "
        f"{figure(total.max_abs)} ({total.max_ulp:,} ULP)"
        f"{f'; {total.nonfinite:,} are not finite' if total.nonfinite else ''}."
    )
    say(f"The first is in {witness_place(mismatch)}, column {mismatch.column}:")
    for value, schedule in zip(mismatch.values, schedules, strict=True):
        say(f"{value:<24} with {schedule.text()}", indent=2)
    if replayed.claimed:
        say(f"The kernel claims {check}, so this is a broken claim.", "bold red")
