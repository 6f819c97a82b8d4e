"""Asks what a CUDA GPU and its driver can do, and captures calls in CUDA graphs."""

import os
import shutil
import subprocess
import sysconfig
import time
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from samebits._core.bits import as_integers, digest
from samebits._core.errors import KernelError, Unsupported, describe
from samebits._core.gpus import GPUS, emulated_gpu

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA
_IDLE_PERCENT = 10  # a GPU that only drives a display stays under this
_SETTLING = 1.5  # seconds; nvidia-smi averages over a period of up to one

_failed_captures: list[str] = []


def _query(field: str, *options: str) -> str | None:
    """Ask nvidia-smi for one field of the first GPU that `options` choose."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *options]
    try:
        return subprocess.check_output(command, text=True, timeout=20).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def _query_device(field: str, device: torch.device) -> str | None:
    if device.type != "cuda" or driver_version() is None:
        return None
    # By UUID, since nvidia-smi numbers GPUs otherwise than CUDA does.
    return _query(field, f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}")


@cache
def driver_version() -> str | None:
    return _query("driver_version")


def used_by_others(device: torch.device) -> bool:
    """Say whether the GPU keeps working while this process leaves it idle."""
    deadline = time.monotonic() + _SETTLING
    while (percent := _query_device("utilization.gpu", device) or "").isdigit():
        if int(percent) <= _IDLE_PERCENT:
            break
        if time.monotonic() > deadline:
            return True
        time.sleep(0.1)
    return False


@cache
def why_no_second_process(device: torch.device) -> str | None:
    if _query_device("compute_mode", device) == "Exclusive_Process":
        return "the GPU is in exclusive-process mode, so no second process can use it"
    return None


def why_triton_cannot_launch() -> str | None:
    """Say what is lacking for the C launcher that Triton builds at its first launch on a GPU."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    # Debian's own scheme names a folder under /usr/local, and Triton looks past that too.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not any(map(shutil.which, compilers)):
        lack = f"a C compiler ({' or '.join(compilers)}): install gcc, or set CC"
    elif not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        lack = "Python.h: install Python's headers, such as the package python3-dev"
    else:
        return None
    return f"no Triton kernel can launch without {lack}" if find_spec("triton") else None


def needs_triton() -> str | None:
    """Say why the project's Triton kernels cannot run on this GPU, or on the emulated one."""
    if not find_spec("triton"):
        return "triton is not installed: pip install triton"
    launches = torch.cuda.is_available() and not emulated_gpu()
    return needs_capability(8, 0) or (why_triton_cannot_launch() if launches else None)


def why_unusable() -> str | None:
    """Say why torch finds no GPU where the NVIDIA driver does, and what to install."""
    driver = driver_version()
    if driver is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    built_for = torch.version.cuda
    served = [
        cuda for cuda, oldest in _OLDEST_DRIVERS.items() if int(driver.split(".")[0]) >= oldest
    ]
    if built_for is None:
        problem = f"torch {torch.__version__} was built without CUDA"
    elif (oldest := _OLDEST_DRIVERS.get(built_for.split(".")[0])) and built_for[:2] not in served:
        problem = (
            f"the NVIDIA driver {driver} is too old for torch {torch.__version__}, "
            f"whose CUDA {built_for} needs {oldest} or later"
        )
    else:
        return f"torch {torch.__version__} cannot start CUDA with the NVIDIA driver {driver}"
    if not served:
        return f"{problem}. Install a newer driver"
    return f"{problem}. Install a build of torch for CUDA {served[-1]}, as pytorch.org shows"


def tuning_table() -> str:
    """Digest the Triton kernels' table for this GPU, since a table can change their bits."""
    if not find_spec("triton"):
        return "none"
    from samebits_kernels.triton import _table

    path = _table.directory() / _table.file_name(torch.cuda.get_device_name())
    return digest([path.read_text()]) if path.exists() else "none"


def free_memory() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def needs_capability(major: int, minor: int) -> str | None:
    """Say why the GPU, real or emulated, is too old. Without either, there is nothing to say."""
    if gpu := emulated_gpu():
        capability = divmod(GPUS[gpu], 10)
    elif not torch.cuda.is_available():
        return None
    elif torch.version.hip:  # ROCm reports a capability too, which means something else
        return "needs an NVIDIA GPU, and this torch is for ROCm"
    else:
        capability = torch.cuda.get_device_capability()
    if capability >= (major, minor):
        return None
    return f"needs a GPU of compute capability {major}.{minor} or later"


def is_broken() -> bool:
    """Say whether an illegal access, a device assert or a failed capture spoilt this process."""
    return bool(_failed_captures) or _context_is_lost()


def _context_is_lost() -> bool:
    try:
        torch.cuda.synchronize()
        torch.ones(1, device="cuda").item()
    except torch.OutOfMemoryError:
        return False
    except RuntimeError:
        return True
    return False


def capture(run: Callable[[], Tensor], *, trusted: bool) -> tuple[Callable[[], None], Tensor]:
    """Record `run` in a CUDA graph. Returns a function that replays it, and the graph's output.

    A capture that fails can leave torch's allocator and generator in capture mode. So unless the
    kernel is `trusted` to be capturable, it is first run with synchronising made an error.
    """
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        run()  # compiling, planning and cuBLAS's workspace must all come before the capture
        try:
            if not trusted:
                _run_without_syncing(run)
            torch.cuda.synchronize()
            # A capture allocates from a pool of its own, and cannot free what torch has cached.
            # This also releases the pools of earlier graphs.
            torch.cuda.empty_cache()
            out = _record(graph, run)
        except (RuntimeError, KernelError) as error:  # it has just run without the capture
            if trusted:
                raise
            raise Unsupported(f"cannot be captured in a CUDA graph: {describe(error)}") from error
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, out


@cache
def _capture_stream(device: int) -> "torch.cuda.Stream":
    """Keep one stream for each GPU, since every stream holds a cuBLAS workspace for good."""
    return torch.cuda.Stream()


def _record(graph: "torch.cuda.CUDAGraph", run: Callable[[], Tensor]) -> Tensor:
    try:
        graph.capture_begin()
        try:
            return run()
        finally:
            graph.capture_end()
    except Exception as error:
        _failed_captures.append(describe(error))
        raise


def replayed(run: Callable[[], Any], *, trusted: bool) -> Any:
    """Return what `run` gives when it is captured in a CUDA graph and replayed."""
    replay, out = capture(run, trusted=trusted)
    # All ones is a NaN, so that only the replay can have written the result.
    tree_map_only(Tensor, lambda x: as_integers(x).fill_(-1), out)
    replay()
    result = tree_map_only(Tensor, Tensor.clone, out)
    torch.cuda.synchronize()  # the graph is freed on return
    return result


def _run_without_syncing(run: Callable[[], Tensor]) -> None:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
