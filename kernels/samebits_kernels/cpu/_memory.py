"""A kernel sees a tensor as an address and strides, indexed as in NumPy but with no bounds check.

Reading a float gives fp32, and writing one rounds it to the view's dtype. A slice has only a start.
"""

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from samebits_kernels.cpu._floats import rounded, widened
from samebits_kernels.cpu._intrinsics import (
    F32,
    I8,
    I16,
    I32,
    I64,
    call,
    intrinsic_op,
    members,
    packed,
)
from samebits_kernels.cpu._pairs import PAIR

# A kernel's tensors, by their number of axes. Its other arguments are `int` or `float`.
Vector = Annotated[Any, 1]
Matrix = Annotated[Any, 2]
Axes3 = Annotated[Any, 3]
Axes4 = Annotated[Any, 4]

OUT_OF_MEMORY = -1  # the status of a kernel whose `allocate` failed
STORED = {"float32": F32, "float16": I16, "bfloat16": I16, "bool": I8, "int32": I32, "int64": I64}
STORED[PAIR] = F32
_BYTES = I8.as_pointer()


class View(types.Type):
    def __init__(self, element: str, axes: int) -> None:
        self.element, self.axes = element, axes
        super().__init__(f"view({element}, {axes})")


def _layout(axes: int) -> Any:
    return ir.LiteralStructType([_BYTES, *[I64] * axes])


@register_model(View)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: View) -> None:
        super().__init__(manager, kind, _layout(kind.axes))


def address(b: Any, view: Any, *indices: Any) -> Any:
    start, *strides = members(b, view)
    start = b.bitcast(start, STORED[view.kind.element].as_pointer())
    for index, step in zip(indices, strides, strict=False):
        start = b.gep(start, [b.mul(I64(index) if isinstance(index, int) else index, step)])
    return start


def _indexed(view: View, index: Any) -> Any:
    kinds = index if isinstance(index, types.BaseTuple) else [index]
    axes = view.axes - sum(isinstance(kind, types.Integer) for kind in kinds)
    number = types.float32 if "float" in view.element else types.int64
    return View(view.element, axes) if axes else number


def _located(b: Any, view: Any, index: Any) -> tuple[Any, list[Any]]:
    """Return the address that `index` starts at, and the strides of the axes that it keeps."""
    indices = members(b, index) if isinstance(index.kind, types.BaseTuple) else [index]
    starts = [i if i.type == I64 else b.extract_value(i, 0) for i in indices]
    strides = enumerate(members(b, view)[1:])
    kept = [step for axis, step in strides if axis >= len(indices) or indices[axis].type != I64]
    return address(b, view, *starts), kept


@intrinsic_op(_indexed, operator.getitem, View)
def _read(b: Any, view: Any, index: int) -> Any:
    start, strides = _located(b, view, index)
    if strides:
        return packed(b, _layout(len(strides)), [b.bitcast(start, _BYTES), *strides])
    stored, element = b.load(start, align=1), view.kind.element
    return widened(b, stored, element) if "float" in element else b.sext(stored, I64)


@intrinsic_op(lambda *_: types.void, operator.setitem, View)
def _write(b: Any, view: Any, index: int, value: Any) -> None:
    element = view.kind.element
    if "float" in element:
        value = rounded(b, value if value.type == F32 else b.fptrunc(value, F32), element)
    b.store(value, _located(b, view, index)[0], align=1)


@intrinsic_op(lambda *_: types.void)
def put(b: Any, row: Any, index: int, value: float) -> None:
    """Set row[index] in fp32 scratch, where a NaN may keep whatever bits it has."""
    b.store(value, address(b, row, index))


@intrinsic_op(lambda view: view)
def transposed(b: Any, matrix: Any) -> Any:
    start, rows, columns = members(b, matrix)
    return packed(b, matrix.type, [start, columns, rows])


@intrinsic_op(lambda view, _: view)
def every(b: Any, matrix: Any, step: int) -> Any:
    """Return matrix[::step]."""
    start, rows, columns = members(b, matrix)
    return packed(b, matrix.type, [start, b.mul(rows, step), columns])


@intrinsic_op(lambda _: types.int64)
def stride(b: Any, view: Any) -> Any:
    """Return the stride of the first axis, in elements."""
    return b.extract_value(view, 1)


@intrinsic_op(lambda _: types.int64)
def per_line(b: Any, floats: Any) -> Any:
    """Return how many elements a cache line holds."""
    return I64(16 if STORED[floats.kind.element] == F32 else 32)


@intrinsic_op(lambda _: types.boolean)
def exists(b: Any, view: Any) -> Any:
    """Return False for an optional tensor that was left out, and for an allocation that failed."""
    return b.icmp_unsigned("!=", b.extract_value(view, 0), _BYTES(None))


@intrinsic_op(lambda _: View("float32", 1))
def allocate(b: Any, count: int) -> Any:
    memory = call(b, "malloc", _BYTES, b.add(b.mul(count, I64(4)), I64(64)))
    return packed(b, _layout(1), [memory, I64(1)])


@intrinsic_op(lambda _: types.void)
def release(b: Any, memory: Any) -> None:
    call(b, "free", ir.VoidType(), b.extract_value(memory, 0))


@intrinsic_op(lambda *_: View("float32", 2))
def carve(b: Any, memory: Any, width: int) -> Any:
    """View allocated memory as rows of `width`, starting at its next cache line."""
    start = b.extract_value(memory, 0)
    start = b.gep(start, [b.and_(b.neg(b.ptrtoint(start, I64)), I64(63))])
    return packed(b, _layout(2), [start, width, I64(1)])


@intrinsic_op(lambda _: types.boolean)
def holds_pairs(b: Any, view: Any) -> Any:
    return ir.IntType(1)(view.kind.element == PAIR)


@intrinsic_op(
    lambda scratch, source: View(PAIR, scratch.axes) if source.element == PAIR else scratch
)
def for_copies_of(b: Any, scratch: Any, source: Any) -> Any:
    """Return the fp32 scratch, marked as holding bf16 pairs if `source` does."""
    return scratch


@intrinsic_op(lambda _: types.void)
def prefetch(b: Any, view: Any) -> None:
    """Start loading the view's first cache line. Any address is safe."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.extract_value(view, 0), I32(0), I32(2), I32(1))


@intrinsic_op(lambda _: types.int64)
def claim(b: Any, counter: Any) -> Any:
    """Take the next task, counted from 0, that no other thread has taken."""
    return b.atomic_rmw("add", address(b, counter), I64(1), "monotonic")
