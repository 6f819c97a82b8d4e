"""Choosing the device, and describing the machine that a run is on."""

import os
import platform
import re
import subprocess
import sys
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil
import torch

from samebits._core import cuda
from samebits._core.errors import UsageError
from samebits._core.flags import current_flags
from samebits._core.gpus import emulated_gpu
from samebits._core.records.record import Env

_ISA_VARIABLES = ("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
_GPU_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")


def pick_device(wanted: object | None) -> torch.device:
    """Return the device asked for, or else the GPU if there is one, which is made current."""
    name = str(wanted or _default_device()).lower()
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise UsageError(f"unknown device {name!r}. Choose from: cpu, cuda, cuda:N.")
    if name == "cpu":
        return torch.device(name)
    if emulated_gpu():
        raise UsageError(f"emulation runs on the CPU, not on {name}")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        problem = cuda.why_unusable() or f"torch {torch.__version__} {cause}"
        raise UsageError(
            f"CUDA was asked for, but {problem}. Choose the device cpu to measure on the CPU."
        )
    index = int(name.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise UsageError(f"there is no {name}: torch finds {torch.cuda.device_count()} GPU(s)")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _default_device() -> str:
    if emulated_gpu():
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if problem := cuda.why_unusable():
        print(f"Measuring the CPU, not the GPU: {problem}.", file=sys.stderr)
    return "cpu"


def memory_limit(device: torch.device) -> int:
    if device.type == "cuda":
        return cuda.free_memory() + torch.cuda.memory_allocated()
    total = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def machine_name(device: torch.device) -> str:
    """Name the machine by its hardware, since CI and containers get a new host name every time."""
    name = os.environ.get("SAMEBITS_MACHINE")
    if gpu := emulated_gpu():  # so that no real machine's records are ever taken for these
        return f"{name}-emulated-{gpu}" if name else f"emulated-{gpu}"
    if name:
        return name
    threads = f" {torch.get_num_threads()}t" if device.type == "cpu" else ""
    hardware = re.sub(r"\((r|tm)\)", "", _device_name(device).lower()) + threads
    return re.sub(r"[^a-z0-9.]+", "-", hardware).strip("-")


def describe_env(device: torch.device) -> Env:
    flags = {name: str(value) for name, value in current_flags().items() if name != "threads"}
    variables = (*_ISA_VARIABLES, *_GPU_VARIABLES)
    gpu = device.type == "cuda"
    if gpu:
        flags["tuning_table"] = cuda.tuning_table()
    return Env(
        device_type=device.type,
        device_name=_device_name(device),
        torch=str(torch.__version__),
        triton=_cached_version("triton"),
        cuda=torch.version.cuda if gpu else None,
        driver=cuda.driver_version() if gpu else None,
        cpu=_cpu_name(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        threads=torch.get_num_threads(),
        flags=flags | {name: os.environ[name] for name in variables if name in os.environ},
        python=platform.python_version(),
        samebits=_cached_version("samebits"),
        commit=_commit(),
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
    )


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name()


@cache
def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


_cached_version = cache(installed_version)  # asked for every record, and slow to find


@cache
def _commit() -> str | None:
    """Return the commit of the current folder, where the kernels under test usually live."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=20
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return None
