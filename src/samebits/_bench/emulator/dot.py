"""Which instructions Triton's compiler gives a `tl.dot` on each GPU."""

from dataclasses import dataclass, replace
from warnings import warn as note

import numpy as np

from samebits._bench.emulator.formats import FORMATS
from samebits._bench.emulator.tensor_core import TensorCore, fma_chain, multiply_add

# By the operands' width in bits. An A100 widens e5m2 to fp16.
_CORES = {
    "a100": {32: TensorCore(4, 24), 16: TensorCore(8, 24), 8: TensorCore(8, 24)},
    "ada": {32: TensorCore(4, 24), 16: TensorCore(8, 24), 8: TensorCore(16, 13)},
    "h100": {32: TensorCore(8, 25), 16: TensorCore(16, 25), 8: TensorCore(32, 13)},
    "b200": {32: TensorCore(8, 25), 16: TensorCore(16, 25), 8: TensorCore(32, 25)},
}
_CONFIRMED = {(gpu, name) for gpu in _CORES for name in ("bf16", "fp16")}
_CONFIRMED |= {("ada", "fp8e4nv"), ("h100", "fp8e4nv")}
_WARP_GROUP_ROWS = 64
_TF32_SPARE_BITS = 13


@dataclass(frozen=True)
class Product:
    """The operands of one `tl.dot`, decoded. They may have a leading batch axis."""

    gpu: str
    a: np.ndarray
    b: np.ndarray
    formats: tuple[str, str]
    precision: str  # for fp32 operands: IEEE, TF32 or TF32x3
    max_imprecise: int  # fp8 products that Hopper may sum before it moves them into fp32

    def added_to(self, acc: np.ndarray) -> np.ndarray:
        if acc.ndim == 3:
            slices = zip(self.a, self.b, acc, strict=True)
            return np.stack([replace(self, a=a, b=b).added_to(c) for a, b, c in slices])
        name = self.formats[0]
        if name == "int8":
            return acc + self.a.astype(acc.dtype) @ self.b.astype(acc.dtype)
        if name == "fp64" or (name, self.precision) == ("fp32", "IEEE"):
            return fma_chain(*(np.array(x, acc.dtype, order="C") for x in (self.a, self.b, acc)))
        if name == "fp32":
            self._unconfirmed(self.precision.lower())
            return self._tf32x3(acc) if self.precision == "TF32x3" else self._tf32(acc)
        for name in self.formats:
            if name not in FORMATS or (self.gpu, name) == ("a100", "fp8e4nv"):
                raise TypeError(f"{self.gpu} has no tl.dot for {name}")
            if (self.gpu, name) not in _CONFIRMED:
                self._unconfirmed(name)
        if acc.dtype == np.float16:
            self._unconfirmed("an fp16 accumulator")
        if not name.startswith("fp8"):
            return self._on_core(16, acc)
        if self.gpu == "h100" and acc.dtype == np.float32:
            return self._hopper_fp8(acc)
        return self._on_core(8, acc)

    def _unconfirmed(self, what: str) -> None:
        note(f"tl.dot with {what} on {self.gpu} is unconfirmed by a real GPU's results")

    def _on_core(self, width: int, acc: np.ndarray, ks: slice = slice(None)) -> np.ndarray:
        core = _CORES[self.gpu][width]
        return multiply_add(core, self.a[:, ks], self.b[ks], acc, *self.formats)

    def _hopper_fp8(self, acc: np.ndarray) -> np.ndarray:
        (rows, depth), group = self.a.shape, _CORES["h100"][8].group
        if self.max_imprecise < group:  # which no fp8 instruction can promise
            self._unconfirmed("fp8 widened to fp16")
            return replace(self, formats=("fp16", "fp16"))._on_core(16, acc)
        if rows < _WARP_GROUP_ROWS:
            note(
                f"an fp8 tl.dot of under {_WARP_GROUP_ROWS} rows is unconfirmed on h100: it gets "
                "the bits of a taller one here, but Triton widens it to fp16 on the GPU"
            )
        if self.max_imprecise > depth:
            return self._on_core(8, acc)
        run = -(-self.max_imprecise // group) * group
        for first in range(0, depth, run):
            acc = acc + self._on_core(8, np.zeros_like(acc), slice(first, first + run))
        return acc

    def _tf32(self, acc: np.ndarray) -> np.ndarray:
        return replace(self, a=_as_tf32(self.a), b=_as_tf32(self.b))._on_core(32, acc)

    def _tf32x3(self, acc: np.ndarray) -> np.ndarray:
        a, b = (_as_tf32(x, nearest=True) for x in (self.a, self.b))
        small = replace(self, a=self.a - a, b=b)._tf32(np.zeros_like(acc))
        small = replace(self, a=a, b=self.b - b)._tf32(small)
        return replace(self, a=a, b=b)._tf32(np.where(np.isnan(small), 0, small)) + acc


def _as_tf32(x: np.ndarray, *, nearest: bool = False) -> np.ndarray:
    bits = x.view(np.int32) + np.int32(nearest << _TF32_SPARE_BITS - 1)
    return np.where(np.isnan(x), x, (bits & -(2**_TF32_SPARE_BITS)).view(np.float32))
