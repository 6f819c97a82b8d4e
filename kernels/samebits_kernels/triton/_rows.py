"""How the row-wise kernels divide a row between programs and warps. Only its width matters."""

from samebits_kernels.triton._device import cdiv, next_power_of_2

CHUNK = 16384  # the widest row that one program holds in registers
MAX_CHUNKS = 256


def plan_row(width: int) -> tuple[int, int, int]:
    """Returns the number of chunks, the block that holds one, and the warps that work on it."""
    if width > CHUNK * MAX_CHUNKS:
        raise ValueError(f"rows may be at most {CHUNK * MAX_CHUNKS} wide, not {width}")
    block = min(max(next_power_of_2(width), 256), CHUNK)
    return cdiv(width, CHUNK), block, min(max(block // 1024, 1), 16)
