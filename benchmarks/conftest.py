"""Turns a suite into pytest parameters, and tells pytest-benchmark about the device."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec
import pytest

from samebits._bench.adapters.registry import find_kernel, kernel_names
from samebits._bench.harness.case import Run, make_subject, measure, why_refused
from samebits._bench.harness.child import Child
from samebits._core.errors import KernelError, UsageError
from samebits._core.records.environment import describe_env, machine_name, pick_device
from samebits._core.suites.suite import Selection, check_matched, list_cases, load_suite
from samebits._report.record import worded


@cache
def _suite_and_device():
    suite = load_suite(
        os.environ.get("SAMEBITS_SUITE") or str(Path(__file__).parent / "suite.toml")
    )
    return suite, pick_device(suite.device)


def _cases_and_kernels():
    suite, device = _suite_and_device()
    cases = list_cases(suite, Selection(), device.type == "cuda", kernel_names)
    check_matched(suite, Selection(), cases)
    return [(case, find_kernel(case.op, case.kernel, case.dtype, suite.folder)) for case in cases]


def pytest_generate_tests(metafunc):
    try:
        planned, device = _cases_and_kernels(), _suite_and_device()[1]
    except UsageError as error:
        pytest.fail(str(error), pytrace=False)
    parameters = []
    for case, kernel in planned:
        if reason := why_refused(case, kernel, device):
            skip = pytest.mark.skip(reason=reason)
            parameters.append(pytest.param(case.id, None, id=case.id, marks=skip))
            continue
        try:
            workloads = make_subject(case, kernel, device).op.workloads(case.sweep, kernel.serving)
        except (KernelError, UsageError, NotImplementedError):  # a function's record will say why
            parameters.append(pytest.param(case.id, None, id=case.id))
            continue
        for workload in workloads:
            name = f"{case.id}/{workload.label.replace(' ', '-')}"  # -k cannot match a space
            parameters.append(pytest.param(case.id, workload.label, id=name))
    # Plain ids, since pytest-benchmark saves the parameters as JSON.
    metafunc.parametrize(("case_id", "label"), parameters)


@pytest.fixture(scope="session")
def device():
    return _suite_and_device()[1]


@pytest.fixture(scope="session")
def measured(device):
    """Gives a case, its kernel and its record. The checks run once for all the case's workloads."""
    planned = {case.id: (case, k) for case, k in _cases_and_kernels()}
    with Child() as child:
        run = Run(device, child)

        @cache
        def measure_once(case_id):
            case, kernel = planned[case_id]
            untimed = msgspec.structs.replace(case.sweep, timed_seconds=0)
            return case, kernel, worded(measure(replace(case, sweep=untimed), kernel, run))

        yield measure_once


def pytest_benchmark_update_machine_info(config, machine_info):
    device = _suite_and_device()[1]
    env = describe_env(device)
    machine_info["gpu"] = env.device_name if device.type == "cuda" else None
    fields = ("device_type", "torch", "triton", "cuda", "driver", "threads", "flags")
    machine_info["samebits"] = {name: getattr(env, name) for name in fields}
    machine_info["samebits"]["machine"] = machine_name(device)
    # The clock of the moment would make every comparison warn of another machine.
    for key in [key for key in machine_info.get("cpu", {}) if key.startswith("hz_")]:
        del machine_info["cpu"][key]
