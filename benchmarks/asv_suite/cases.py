"""asv's view of one `samebits run`. To asv, higher is always worse, and NaN means skipped."""

import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

from samebits._core.records.files import read_records
from samebits._core.records.record import METHOD, with_verdict
from samebits._report.export import differing_share

from . import BUILT, ROOT, SOURCES
from .definition import CASES, SUITE, version


def _run(out, *options):
    """Whether the measured commit took the suite. Exit 1 is a failed case, which is a result."""
    command = [sys.executable, "-m", "samebits", "run", SUITE, "--out", out, *options]
    environment = os.environ | {"PYTHONPATH": "" if BUILT else os.pathsep.join(SOURCES)}
    status = subprocess.run(command, cwd=ROOT, env=environment).returncode
    if status not in ((0, 1, 2) if BUILT else (0, 1)):
        raise RuntimeError(f"samebits run ended with status {status}")
    return status != 2


class _Measured:
    params = ([case.id for case in CASES],)
    param_names = ("case",)
    version = version(METHOD.bits)
    timeout = 4 * 3600  # for the one run that measures every case

    def setup_cache(self):
        """Runs once, in a temporary folder, for all the subclasses."""
        out = Path("records.jsonl").resolve()
        if not _run(out):  # an older commit may lack one of the suite's kernels
            for kernel in dict.fromkeys(case.kernel for case in CASES):
                _run(out, "--kernel", kernel)
        return {record.case: record for record in read_records(out, print)}

    def setup(self, records, case):
        self.record = records.get(case)
        if self.record is None or self.record.status == "skipped":
            absent = "not on this device, or not in this commit"
            raise NotImplementedError(self.record.reason if self.record else absent)
        if self.record.status == "error":
            raise RuntimeError(self.record.reason)
        # asv takes `version` from this checkout alone, whichever commit it measures.
        if self.method(self.record.method) != self.method(METHOD):
            raise NotImplementedError("this commit measures by another method")

    def method(self, method):
        return method.bits


def _or_skipped(value):
    return math.nan if value is None else value


class Bits(_Measured):
    def track_differing_checks(self, records, case):
        return len(with_verdict(self.record, "differs"))

    def track_differing_share(self, records, case):
        return _or_skipped(differing_share(self.record))

    def track_max_logit_drift(self, records, case):
        return _or_skipped(self.record.max_logit_drift)

    track_differing_checks.unit = "checks"
    track_differing_share.unit = "share of elements"
    track_max_logit_drift.unit = "logits"


class Accuracy(_Measured):
    unit = "relative error"

    def track_fp64_error(self, records, case):
        if self.record.accurate is False and self.record.error is None:
            raise RuntimeError("some outputs are not finite")
        return _or_skipped(self.record.error)  # a function need have no reference


class Time(_Measured):
    """Each figure is the geometric mean of the medians at that phase's sizes."""

    version = version(METHOD.cpu_time, METHOD.gpu_time)
    unit = "seconds"

    def method(self, method):
        return method.cpu_time if self.record.env.device_type == "cpu" else method.gpu_time

    def _seconds(self, phase):
        times = [timing.seconds for timing in self.record.timings if timing.phase == phase]
        return statistics.geometric_mean(times) if times else math.nan

    def track_decode(self, records, case):
        return self._seconds("decode")

    def track_verify(self, records, case):
        return self._seconds("verify")

    def track_prefill(self, records, case):
        return self._seconds("prefill")
