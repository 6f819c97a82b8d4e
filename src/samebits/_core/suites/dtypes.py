"""The dtypes and precisions that users name."""

from samebits._core.errors import known

FLOATS = ("fp32", "fp16", "bf16")
DTYPES = (*FLOATS, "fp8")
PRECISIONS = ("tf32", "reduced", "fp8")

_TORCH_SPELLINGS = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
}


def dtype_name(dtype: object) -> str:
    """Return our name for `dtype`, which may be our name, torch's, or a `torch.dtype`."""
    name = str(dtype).lower().removeprefix("torch.")
    return known("dtype", _TORCH_SPELLINGS.get(name, name), DTYPES)
