"""Everything that the harness does only on a CUDA GPU."""

import os
import subprocess
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from samebits._core.bits import digest
from samebits._core.errors import Unsupported, describe
from samebits._core.gpus import GPUS, emulated_gpu

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA


@cache
def driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def why_unusable() -> str | None:
    """Why torch finds no GPU where the NVIDIA driver does, and what to install."""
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
    """A digest of the Triton kernels' table for this GPU, since a table can change their bits."""
    if not find_spec("triton"):
        return "none"
    from samebits_kernels.triton import _table

    path = _table.directory() / _table.file_name(torch.cuda.get_device_name())
    return digest([path.read_text()]) if path.exists() else "none"


def free_memory() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def needs_capability(major: int, minor: int) -> str | None:
    gpu = emulated_gpu()
    if (divmod(GPUS[gpu], 10) if gpu else torch.cuda.get_device_capability()) >= (major, minor):
        return None
    return f"needs a GPU of compute capability {major}.{minor} or later"


def is_broken() -> bool:
    """After an illegal access or a device assert, every later call in this process fails."""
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
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        run()  # compiling, planning and cuBLAS's workspace must all come before the capture
        try:
            if not trusted:
                _run_without_syncing(run)
            torch.cuda.synchronize()
            graph.capture_begin()
            try:
                out = run()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            if trusted:
                raise
            raise Unsupported(f"cannot be captured in a CUDA graph: {describe(error)}") from error
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, out


def replayed(run: Callable[[], Tensor], *, trusted: bool) -> Tensor:
    replay, out = capture(run, trusted=trusted)
    out.fill_(torch.nan)  # so that only the replay can have written the result
    replay()
    result = out.clone()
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
