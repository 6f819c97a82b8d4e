"""What keeps a first run on a GPU from being wasted, as far as it shows without one."""

import sysconfig
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from samebits._bench.adapters.registry import find_kernel, kernel_names
from samebits._core import cuda, ranks
from samebits._core.cuda import used_by_others  # before the tests' fixture replaces it
from samebits._core.errors import Unsupported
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
    assert sorted(case.op for case in cases[:7]) == sorted({case.op for case in cases})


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


GPU = torch.device("cuda", 0)


@pytest.fixture
def gpu(monkeypatch):
    """An H100, as torch and nvidia-smi would tell of it. Tests change its `fields`."""
    card = SimpleNamespace(uuid="7", capability=(9, 0), fields={"driver_version": ["580.65"]})

    def nvidia_smi(command, **_):
        field = command[1].removeprefix("--query-gpu=")
        assert field == "driver_version" or command[-1] == "--id=GPU-7"
        answers = card.fields[field]
        return answers.pop(0) if answers[1:] else answers[0]

    monkeypatch.setattr(cuda.subprocess, "check_output", nvidia_smi)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: card.capability)
    for name in ("driver_version", "why_no_second_process"):
        monkeypatch.setattr(cuda, name, getattr(cuda, name).__wrapped__)
    return card


@pytest.mark.parametrize("name", ["triton", "flash-attn", "flash-attn-4", "flashinfer"])
def test_a_t4_and_rocm_skip_what_cannot_run(gpu, monkeypatch, name):
    pytest.importorskip("triton")
    kernel, gpu.capability = find_kernel("attention", name, "bf16"), (7, 5)
    assert "capability 8.0" in kernel.unavailable(GPU)
    gpu.capability = (9, 4)
    assert "needs" not in (kernel.unavailable(GPU) or "")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in kernel.unavailable(GPU)


@pytest.mark.parametrize(("mode", "refused"), [("Default", False), ("Exclusive_Process", True)])
def test_an_exclusive_gpu_gets_no_second_process(gpu, monkeypatch, mode, refused):
    gpu.fields["compute_mode"] = [mode]
    monkeypatch.setattr(ranks.dist, "is_backend_available", lambda _: True)
    monkeypatch.setattr(ranks, "why_no_second_process", cuda.why_no_second_process)
    assert ("exclusive" in (ranks.why_no_ranks("cuda") or "")) == refused


@pytest.mark.parametrize(
    ("percents", "used"), [(["0"], False), (["97", "2"], False), (["60"], True), (["[N/A]"], False)]
)
def test_a_gpu_that_works_while_we_wait_is_used_by_others(gpu, monkeypatch, percents, used):
    gpu.fields["utilization.gpu"] = percents
    monkeypatch.setattr(cuda, "_SETTLING", 0 if used else 600)
    assert used_by_others(GPU) == used


def test_what_triton_needs_for_its_first_launch_is_named(gpu, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "a C compiler (no-such-compiler)" in cuda.needs_triton()
    monkeypatch.setattr(cuda.shutil, "which", str)
    assert "Python.h" in cuda.needs_triton()
    (tmp_path / "Python.h").touch()
    assert cuda.needs_triton() is None


def test_captures_share_a_stream_free_the_cache_and_a_failure_spoils_the_process(monkeypatch):
    fake = mock.Mock(stream=nullcontext, **{"current_device.return_value": object()})
    monkeypatch.setattr(cuda.torch, "cuda", fake)
    monkeypatch.setattr(cuda, "_failed_captures", [])
    monkeypatch.setattr(cuda, "_context_is_lost", lambda: False)
    for _ in range(2):
        cuda.capture(list, trusted=True)
    steps = [name.rpartition(".")[2] for name, *_ in fake.mock_calls]
    watched = ("Stream", "empty_cache", "capture_begin")
    assert [step for step in steps if step in watched] == [*watched, *watched[1:]]

    with pytest.raises(Unsupported):  # found to synchronise before any capture began
        cuda.capture(mock.Mock(side_effect=[None, RuntimeError()]), trusted=False)
    assert not cuda.is_broken()
    with pytest.raises(Unsupported):
        cuda.capture(mock.Mock(side_effect=[None, None, RuntimeError()]), trusted=False)
    assert cuda.is_broken()
