"""What keeps a first run on a GPU from being wasted, as far as it shows without one."""

from types import SimpleNamespace

import pytest
import torch

from samebits._bench.adapters.registry import kernel_names
from samebits._core import cuda
from samebits._core.records.environment import pick_device
from samebits._core.suites.suite import Selection, list_cases, load_suite
from samebits_kernels import _gpu_timer


@pytest.mark.parametrize(
    ("driver", "built_for", "advice"),
    [
        ("550.54", "13.0", "550.54 is too old .* 580 or later. Install .* torch for CUDA 12,"),
        ("470.1", "12.8", "too old .* Install a newer driver"),
        ("580.65", None, "built without CUDA. Install .* torch for CUDA 13,"),
        ("580.65", "13.0", "cannot start CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named(driver, built_for, advice, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=advice):
        pick_device("cuda")
    assert pick_device(None).type == "cpu"
    assert capsys.readouterr().err.startswith("Measuring the CPU, not the GPU")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the user has hidden it
    assert (pick_device(None).type, capsys.readouterr().err) == ("cpu", "")


def test_the_nightly_suite_opens_with_triton_on_every_op():
    every = list_cases(load_suite("nightly"), Selection(), True, kernel_names)
    cases = [case for case in every if case.op != "tp_matmul"]  # which starts several processes
    ours = sum(case.kernel == "triton" for case in cases)
    assert {case.kernel for case in cases[:ours]} == {"triton"}
    assert sorted(case.op for case in cases[:6]) == sorted({case.op for case in cases})


@pytest.mark.parametrize("with_host", [True, False])
def test_only_an_eager_time_starts_on_an_idle_gpu(with_host, monkeypatch):
    """A flush that is still running would hide the time that the call spends in Python."""
    steps = []

    def step(name):
        return lambda: steps.append(name)

    event = SimpleNamespace(record=step("record"), synchronize=list, elapsed_time=lambda _: 1)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "current_device", int)
    monkeypatch.setattr(torch.cuda, "synchronize", step("wait"))
    monkeypatch.setattr(_gpu_timer, "_flush_buffer", lambda _: SimpleNamespace(zero_=step("flush")))
    _gpu_timer.gpu_seconds(step("call"), with_host=with_host)
    assert steps[0] == "flush"
    assert steps[-4:] == ["wait" if with_host else "flush", "record", "call", "record"]
