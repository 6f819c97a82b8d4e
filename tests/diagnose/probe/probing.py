"""Probing a stand-in, in the test's own folder."""

import shlex
from pathlib import Path
from typing import NamedTuple

from command_line import Ran, samebits
from samebits._core.records.files import read_records
from samebits._core.records.record import Record
from stand_in_server import StandIn

WORK = 0.03  # seconds a request, for those that must overlap


class Result(NamedTuple):
    ran: Ran
    record: Record | None
    server: StandIn | None = None

    @property
    def verdicts(self):
        return tuple(self.record.checks[name].verdict for name in ("rerun", "batch", "prefix"))

    @property
    def message(self):
        """The one line of a probe that could not start."""
        assert (self.ran.status, self.ran.out) == (2, "")
        return self.ran.err.splitlines()[-1]

    @property
    def advice(self):
        """The arguments of the `diagnose` command that the probe printed."""
        words = shlex.split(self.ran.out.splitlines()[-1])
        return words[words.index("diagnose") :]

    def trace(self, name):
        return Path(self.record.server.traces, f"{name}.jsonl")


def probe_url(url, *options, out="results.jsonl", small=True):
    """Small is 2 prompts and 4 requests at once. Later options win."""
    Path("two.txt").write_text(
        "Once upon a time there was a king who had no\nTwice a day the tide came in and went out\n"
    )
    size = ["--prompts", "two.txt", "--concurrency", 4] if small else []
    ran = samebits("probe", url, "--tokens", 4, "--out", out, *size, *options)
    saved = ran.status != 2 and Path(out).exists() and list(read_records(Path(out), print))
    return Result(ran, saved[-1] if saved else None)


def probe(*options, url="{}", small=True, **manners):
    with StandIn(**manners) as server:
        address = url.format(server.url, host=server.url.removeprefix("http://"))
        return probe_url(address, *options, small=small)._replace(server=server)
