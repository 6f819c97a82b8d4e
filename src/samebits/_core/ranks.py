"""How many tensor-parallel ranks there can be here."""

import os

import torch
import torch.distributed as dist

from samebits._core.cuda import why_no_second_process

RANKS = (1, 2, 4, 8)
AGENTS = "SAMEBITS_TORCHRUN"  # set while torchrun's other processes wait to start ranks for us


def in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def most_ranks(device: torch.device) -> tuple[int, str]:
    """Return the largest number of ranks, and what sets that limit."""
    limits = [(RANKS[-1], "")]
    if in_a_group():
        size = dist.get_world_size()
        return min(limits[0], (size, f"the process group has {size} ranks"))
    on_this_host = RANKS[-1]
    if AGENTS in os.environ:
        size, on_this_host = (int(os.environ[f"{local}WORLD_SIZE"]) for local in ("", "LOCAL_"))
        limits.append((size, f"torchrun started {size} processes"))
    # NCCL refuses two ranks on one GPU.
    if device.type == "cuda" and (gpus := torch.cuda.device_count()) < on_this_host:
        limits.append((gpus, f"each needs a GPU of its own, and this machine has {gpus}"))
    return min(limits)


def why_no_ranks(device_type: str) -> str | None:
    backend = backend_for(device_type)
    if not (dist.is_available() and dist.is_backend_available(backend)):
        return f"torch {torch.__version__} was built without {backend}"
    # Outside a user's own group, rank 0 shares its GPU with the process that measures.
    return None if in_a_group() else why_no_second_process(torch.device(device_type))


def backend_for(device_type: str) -> str:
    return "nccl" if device_type == "cuda" else "gloo"
