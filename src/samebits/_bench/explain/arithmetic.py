"""Finds where a matmul's sum rounds, and computes the product again in that way."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from samebits._bench.emulator.formats import FORMATS
from samebits._bench.emulator.tensor_core import TensorCore, fma, multiply_add
from samebits._bench.explain.findings import Arithmetic, Tree, subtree_sizes
from samebits._bench.explain.tree import Terms

# A sum that keeps none of these bits below its leading one is bf16, and one that keeps all, fp64.
_TELLING_BITS = (10, 23, 38)
_BY_BITS_KEPT = ("bf16", "fp16", "fp32", "fp64")
_LEADING = 2.0**14  # so that fp16 holds the last of those bits
_ALIGNMENTS = (25, 24, 23, 26)  # fraction bits, on tensor cores from the V100 on


def product(how: Arithmetic, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute a[M, K] @ b[K, N] for fp32 arrays in that way, and return it as fp64."""
    if how.tf32:
        half = np.int32(2**12 * (how.tf32 == "rounded"))
        a, b = (((x.view(np.int32) + half) & -(2**13)).view(np.float32) for x in (a, b))
    sums: dict[int, np.ndarray] = {}

    def take(slot: int) -> np.ndarray:
        if slot in sums:
            return sums.pop(slot)
        exact = np.outer(a[:, slot].astype(np.float64), b[slot])
        return rounded_to(exact, how.dtype) if slot in how.rounded else exact

    last = "fp64" if "fp64" in how.formats else "fp32"
    for slots, kept in zip(how.tree, (*how.formats, last), strict=False):
        products = [slot for slot in slots if slot not in sums]
        exact = [slot for slot in products if slot not in how.rounded]
        if how.alignment and products:
            partials = (take(slot) for slot in slots if slot not in products)
            start = sum(partials, np.zeros((len(a), b.shape[1]))).astype(np.float32)
            core = TensorCore(len(products), how.alignment)
            total = multiply_add(core, a[:, products], b[products], start, *[how.dtype] * 2)
        elif len(exact) == 1 and len(slots) == 2 and how.dtype == kept == "fp32":
            # By way of fp64, this one would round twice.
            (k,) = exact
            total = fma(a[:, k, None], b[k], take(sum(slots) - k).astype(np.float32))
        else:
            total = np.sum([take(slot) for slot in slots], 0)
        sums[slots[0]] = rounded_to(total, kept)
    return rounded_to(take(0), how.dtype)


def rounded_to(x: np.ndarray, name: str) -> np.ndarray:
    """Round to the named format, by way of fp32 as a kernel does, and return fp64."""
    if name == "bf16":
        return torch.from_numpy(x).bfloat16().double().numpy()
    if name != "fp64":
        x = x.astype(np.float32).astype(np.float16 if name == "fp16" else np.float32)
    return x.astype(np.float64)


def candidates(
    sums: Callable[[list[Terms], float], np.ndarray], tree: Tree, dtype: str
) -> Iterator[Arithmetic]:
    """Yield the ways in which `tree` may round. `sums` scales each term by its second argument."""
    # A slot is named for a term that it holds, so probes reach a partial sum through that term.
    latest: dict[int, int] = {}
    next_partner: dict[int, int] = {}  # by addition
    first_partner: dict[int, int] = {}  # by term
    for number, slots in enumerate(tree):
        for slot in slots:
            partner = slots[slot == slots[0]]
            if slot in latest:
                next_partner[latest[slot]] = partner
            else:
                first_partner[slot] = partner
        latest[slots[0]] = number

    # (1 + ε) − 1 leaves ε only if the inner sum was wide enough.
    probes: list[Terms] = [
        ((slots[0], _LEADING), (slots[1], _LEADING / 2**bit), (next_partner[number], -_LEADING))
        for number, slots in enumerate(tree[:-1])
        for bit in _TELLING_BITS
    ]
    kept = (sums(probes, 1.0) != 0).reshape(-1, len(_TELLING_BITS)).sum(1)
    # (1 + ε)² − (1 + ε) leaves ε + ε² only if the product was not rounded.
    ulp = 2.0 ** -FORMATS[dtype].fraction_bits
    left = sums([((k, 1 + ulp), (other, -1.0)) for k, other in first_partner.items()], 1 + ulp)
    rounded = frozenset(k for k, rest in zip(first_partner, left, strict=True) if rest == ulp)

    plain = Arithmetic(dtype, tree, tuple(_BY_BITS_KEPT[count] for count in kept), rounded)
    fused = any(len(sizes) > 2 and 1 in sizes for sizes in subtree_sizes(tree))
    for alignment in _ALIGNMENTS if fused else [None]:
        for tf32 in ("cut", "rounded") if dtype == "fp32" and not left.any() else [None]:
            yield replace(plain, alignment=alignment, tf32=tf32)
