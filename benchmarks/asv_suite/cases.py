"""asv's view of one `samebits run`. To asv, higher is always worse, and NaN means skipped."""

import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

from samebits._core.records.files import read_records
from samebits._core.records.record import METHOD, inconclusive, with_verdict
from samebits._report.export import differing_share

from . import BUILT, ROOT, SOURCES
from .definition import CASES, SUITE, version


def _run(out, *options):
    """Return whether the commit took the suite. A failed or inconclusive case is still a result."""
    command = [sys.executable, "-m", "samebits", "run", SUITE, "--out", out, *options]
    environment = os.environ | {"PYTHONPATH": "" if BUILT else os.pathsep.join(SOURCES)}
    status = subprocess.run(command, cwd=ROOT, env=environment).returncode
    if status not in ((0, 1, 2, 3) if BUILT else (0, 1, 3)):
        raise RuntimeError(f"samebits run ended with status {status}")
    return status != 2


class _Measured:
    params = ([case.id for case in CASES],)
    param_names = ("case",)
    version = version(METHOD.bits)
    timeout = 4 * 3600  # for the one run that measures every case

    def setup_cache(self):
        """Measure every case. asv calls this once for all the subclasses, in a temporary folder."""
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
    def setup(self, records, case):
        super().setup(records, case)
        if inconclusive(self.record) and not with_verdict(self.record, "differs"):
            raise NotImplementedError("too little was tried for a verdict")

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
        timings = [timing for timing in self.record.timings if timing.phase == phase]
        if not timings or any(timing.disturbed for timing in timings):
            return math.nan
        return statistics.geometric_mean(timing.seconds for timing in timings)

    def track_decode(self, records, case):
        return self._seconds("decode")

    def track_verify(self, records, case):
        return self._seconds("verify")

    def track_prefill(self, records, case):
        return self._seconds("prefill")
