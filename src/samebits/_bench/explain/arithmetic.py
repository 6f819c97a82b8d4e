"""Where a sum rounds, and computing it again that way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from samebits._bench.emulator.formats import FORMATS
from samebits._bench.emulator.tensor_core import TensorCore, fma, multiply_add
from samebits._bench.explain.findings import Tree, subtree_sizes
from samebits._bench.explain.tree import Terms

# A sum that keeps none of these bits below its leading one is bf16, and one that keeps all, fp64.
_TELLING_BITS = (10, 23, 38)
_BY_BITS_KEPT = ("bf16", "fp16", "fp32", "fp64")
_LEADING = 2.0**14  # so that fp16 holds the last of those bits
_ALIGNMENTS = (25, 24, 23, 26)  # fraction bits, on tensor cores from the V100 on
# How an fp32 kernel may narrow its operands: the low bits that it drops, and whether it rounds.
_NARROWINGS = {"cut to TF32": (13, False), "rounded to TF32": (13, True)}


@dataclass(frozen=True)
class Arithmetic:
    dtype: str  # of the operands and the result
    tree: Tree
    formats: tuple[str, ...]  # in which each addition but the last hands on its sum
    rounded: frozenset[int]  # products that are rounded to `dtype` before they are added
    alignment: int | None = None  # if it runs on a tensor core
    narrowing: str | None = None

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """a[M, K] @ b[K, N] for fp32 arrays, as fp64."""
        if self.narrowing:
            dropped, nearest = _NARROWINGS[self.narrowing]
            half = np.int32(nearest << dropped - 1)
            a, b = (((x.view(np.int32) + half) & -(2**dropped)).view(np.float32) for x in (a, b))
        sums: dict[int, np.ndarray] = {}

        def take(slot: int) -> np.ndarray:
            if slot in sums:
                return sums.pop(slot)
            exact = np.outer(a[:, slot].astype(np.float64), b[slot])
            return rounded_to(exact, self.dtype) if slot in self.rounded else exact

        last = "fp64" if "fp64" in self.formats else "fp32"
        for slots, kept in zip(self.tree, (*self.formats, last), strict=False):
            products = [slot for slot in slots if slot not in sums]
            exact = [slot for slot in products if slot not in self.rounded]
            if self.alignment and products:
                partials = (take(slot) for slot in slots if slot not in products)
                start = sum(partials, np.zeros((len(a), b.shape[1]))).astype(np.float32)
                core = TensorCore(len(products), self.alignment)
                total = multiply_add(core, a[:, products], b[products], start, *[self.dtype] * 2)
            elif len(exact) == 1 and len(slots) == 2 and self.dtype == kept == "fp32":
                # By way of fp64, this one would round twice.
                (k,) = exact
                total = fma(a[:, k, None], b[k], take(sum(slots) - k).astype(np.float32))
            else:
                total = np.sum([take(slot) for slot in slots], 0)
            sums[slots[0]] = rounded_to(total, kept)
        return rounded_to(take(0), self.dtype)


def rounded_to(x: np.ndarray, name: str) -> np.ndarray:
    """As fp64. Like a kernel, it reaches 16 bits by way of fp32."""
    if name == "bf16":
        return torch.from_numpy(x).bfloat16().double().numpy()
    if name != "fp64":
        x = x.astype(np.float32).astype(np.float16 if name == "fp16" else np.float32)
    return x.astype(np.float64)


def candidates(
    sums: Callable[[list[Terms], float], np.ndarray], tree: Tree, dtype: str
) -> Iterator[Arithmetic]:
    """The ways in which `tree` may round. `sums` multiplies each term by its second argument."""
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

    found = Arithmetic(dtype, tree, tuple(_BY_BITS_KEPT[count] for count in kept), rounded)
    fused = any(len(sizes) > 2 and 1 in sizes for sizes in subtree_sizes(tree))
    for alignment in _ALIGNMENTS if fused else [None]:
        for narrowing in _NARROWINGS if dtype == "fp32" and not left.any() else [None]:
            yield replace(found, alignment=alignment, narrowing=narrowing)
