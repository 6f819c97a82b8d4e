"""The ops, checks and dtypes that users name."""

from samebits._base.errors import known

OPS = {
    "matmul": "fn(a[M,K], b[K,N])",
    "softmax": "fn(x[M,W])",
    "log_softmax": "fn(x[M,W])",
    "rmsnorm": "fn(x[M,W], weight[W], eps)",
    "attention": "fn(q[B,H,L,D], k[B,Hkv,S,D], v, mask[B,1,L,S])",
    "verify": "a set of kernels, run in a small decoder through to logits",
}

_ALL = tuple(OPS)
_SEQUENCES = ("attention", "verify")

# name: (what changes, the ops that have it)
CHECKS = {
    "rerun": ("nothing: the same call, many times", _ALL),
    "process": ("a fresh process", _ALL),
    "threads": ("the CPU thread count", _ALL),
    "graph": ("eager launch against CUDA graph replay", _ALL),
    "layout": ("strides and pointer alignment", tuple(op for op in OPS if op != "verify")),
    "batch": ("how many rows or requests share the call", _ALL),
    "position": ("where in the batch a row sits", _ALL),
    "neighbours": ("the other rows' values, magnitudes and lengths", _ALL),
    "padding": ("masked entries before or after", ("softmax", "log_softmax", "attention")),
    "cache": ("decoding with a KV cache against one pass", _SEQUENCES),
    "chunk": ("the size of prefill chunks; a reused prefix", _SEQUENCES),
    "page": ("page size and page order", ("attention",)),
    "stale": ("finite garbage in slots that no query sees", ("attention",)),
    "poison": ("NaN in slots that no query sees", ("attention",)),
    "chain": ("k drafts verified at once against k decode steps", _SEQUENCES),
    "tree": ("a tree verified at once against decoding each path", _SEQUENCES),
    "rollback": ("decoding after rejected drafts against never drafting", ("verify",)),
}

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


def checks_of(op: str) -> list[str]:
    return [name for name, (_, ops) in CHECKS.items() if op in ops]


def dtype_name(dtype: object) -> str:
    """Our name for `dtype`, which may be ours, torch's, or a `torch.dtype`."""
    name = str(dtype).lower().removeprefix("torch.")
    return known("dtype", _TORCH_SPELLINGS.get(name, name), DTYPES)
