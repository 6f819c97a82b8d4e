"""Executes loads, stores, atomics and asynchronous copies."""

import numpy as np

from samebits._bench.emulator.formats import DTYPES, UNSIGNED
from samebits._bench.emulator.instructions.floats import calculate
from samebits._bench.emulator.instructions.integers import OPERATIONS, join
from samebits._bench.emulator.memory import UNITS
from samebits._bench.emulator.ptx import Address, vector
from samebits._bench.emulator.wave import PRED, U32, U64, WARP, Scope, Wave, executes
from samebits._core.errors import NotEmulated

# Orderings and cache hints change nothing here.
_HINTS = (
    r"(?:\.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|cluster|nc|noftz"
    r"|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+|v[248]))*"
)
_SPACE = rf"{_HINTS}(?:\.(?P<space>global|local|shared(?:::cta|::cluster)?))?{_HINTS}"
_KIND = r"\.(?P<kind>[bus](?:8|16|32|64)|f32|f64)"
_ATOMIC = rf"{_SPACE}\.(?P<name>add|min|max|and|or|xor|exch|cas){_HINTS}"
_ATOMIC_KIND = r"\.(?P<kind>[bus](?:16|32|64)|b?f16|f32|f64)(?P<paired>x2)?"
_MATRICES = r"\.sync\.aligned(?P<form>(?:\.(?:m8n8|x[124]|trans))+)\.shared(?:::cta)?\.b16"


@executes(rf"ld\.param(?:::entry)?{_KIND}")
def _load_parameter(wave: Wave, out: str, address: Address, *, kind: str) -> None:
    if address.offset:
        raise NotEmulated("ld.param of a part of a parameter")
    wave.write(out, wave.read(address.base, DTYPES[kind]))


@executes(r"cvta\.param\.u64")
def _locate_parameter(wave: Wave, out: str, offset: str) -> None:
    wave.write(out, wave.read(offset, U64) + wave.globals.parameters)


@executes(f"ld{_SPACE}{_KIND}")
def _load(
    wave: Wave, out: str | tuple, address: Address, *policy: str, space: str | None, kind: str
) -> None:
    memory, names, dtype = wave.memory(space), vector(out), DTYPES[kind]
    data = memory.load(wave.addresses(memory, address), dtype.itemsize * len(names))
    columns = np.ascontiguousarray(data).view(dtype).reshape(*data.shape, len(names))
    for index, name in enumerate(names):
        wave.write(name, columns[..., index])


@executes(f"st{_SPACE}{_KIND}")
def _store(
    wave: Wave, address: Address, source: str | tuple, *policy: str, space: str | None, kind: str
) -> None:
    memory, dtype = wave.memory(space), DTYPES[kind]
    data = join([wave.read(name, dtype) for name in vector(source)])
    memory.store(wave.addresses(memory, address), data)


@executes(rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global{_HINTS}")
def _copy(wave: Wave, target: Address, source: Address, size_text: str, *rest: str) -> None:
    """Copy to shared memory. A further operand says how many bytes to read, and the rest are 0."""
    size, reads = int(size_text, 0), None
    if rest and not rest[0].startswith("%rd"):  # that would be a cache policy
        if rest[0].startswith("%p"):
            reads = ~wave.read(rest[0], PRED)
        else:
            lengths = wave.read(rest[0], U32)
            reads = lengths != 0
            if np.count_nonzero(lengths & size - 1):
                raise NotEmulated("cp.async of a part of its size")
    data = wave.globals.load(wave.addresses(wave.globals, source, reads), size)
    if reads is not None:
        data = np.where(reads, data, np.zeros((), data.dtype))
    wave.shared.store(wave.addresses(wave.shared, target), data)


def combine(name: str, kind: str, old: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Return what an atomic operation leaves in memory."""
    if name == "cas":
        return np.where(old == operands[0], operands[1], old)
    if name == "exch":
        return operands[0]
    if "f" in kind:
        return calculate(name, kind, frozenset(["ftz"] if kind == "f32" else []), old, *operands)
    return OPERATIONS[name](old, *operands)


@executes(f"atom{_ATOMIC}{_ATOMIC_KIND}")
def _atomic(
    wave: Wave,
    out: str | tuple,
    address: Address,
    *operands: str | tuple,
    space: str | None,
    name: str,
    kind: str,
    paired: str | None,
) -> None:
    """Apply an atomic. Lanes that share an address go by program, and then by `thread_order`."""
    memory, dtype = wave.memory(space), DTYPES[kind]
    word = UNSIGNED[dtype.itemsize * (2 if paired else 1)]
    lanes = (np.arange(wave.shape[0])[:, None] * wave.shape[1] + wave.thread_order).ravel()
    if wave.active is not None:
        lanes = lanes[wave.spread(wave.active).ravel()[lanes]]
    terms = [
        np.ascontiguousarray(wave.stack(names, word).reshape(len(names), -1).T[lanes]).view(dtype)
        for names in map(vector, operands[: 2 if name == "cas" else 1])
    ]
    places = wave.spread(wave.addresses(memory, address))
    memory.require_inside(places, terms[0][0].nbytes)
    first = memory.indices(places, dtype.itemsize).ravel()[lanes]
    cells = (first[:, None] + np.arange(terms[0].shape[1])).ravel()
    by_cell = cells.argsort(kind="stable")
    turns = np.arange(len(cells)) - cells[by_cell].searchsorted(cells[by_cell])
    before = np.empty(len(cells), dtype)
    for now in np.split(by_cell[turns.argsort(kind="stable")], np.bincount(turns).cumsum()[:-1]):
        before[now] = memory.views[dtype.itemsize][cells[now]].view(dtype)
        after = combine(name, kind, before[now], *(term.ravel()[now] for term in terms))
        memory.views[dtype.itemsize][cells[now]] = after.view(UNSIGNED[dtype.itemsize])
    if names := vector(out):
        returned = np.zeros((len(names), places.size), word)
        returned[:, lanes] = before.view(word).reshape(len(lanes), -1).T
        wave.unstack(names, returned)


@executes(f"red{_ATOMIC}{_ATOMIC_KIND}")
def _atomic_without_result(wave: Wave, address: Address, *operands: str, **groups: str) -> None:
    _atomic(wave, (), address, *operands, **groups)


def _matrix_rows(wave: Wave, address: Address, count: int) -> np.ndarray:
    """Return the addresses of the rows of some 8×8 matrices, which a warp's first lanes give."""
    mask = None if count == 4 else wave.lanes < 8 * count
    return wave.spread(wave.addresses(wave.shared, address, mask))


def _transposed(words: np.ndarray) -> np.ndarray:
    """Transpose each 8×8 matrix of 16-bit numbers, held as 32 words."""
    matrices = words.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)
    return np.ascontiguousarray(matrices).view(U32).reshape(words.shape)


@executes(f"ldmatrix{_MATRICES}", Scope.WARP)
def _load_matrices(wave: Wave, out: str | tuple, address: Address, *, form: str) -> None:
    names = vector(out)
    rows = wave.shared.load(_matrix_rows(wave, address, len(names)), 16)
    words = rows.view(U32).reshape(-1, 4, WARP)[:, : len(names)].swapaxes(0, 1).copy()
    wave.unstack(names, _transposed(words) if "trans" in form else words)


@executes(f"stmatrix{_MATRICES}", Scope.WARP)
def _store_matrices(wave: Wave, address: Address, source: str | tuple, *, form: str) -> None:
    names = vector(source)
    words = wave.stack((names * 4)[:4], U32).reshape(4, -1, WARP).swapaxes(0, 1).copy()
    rows = (_transposed(words) if "trans" in form else words).view(UNITS[16]).reshape(wave.shape)
    wave.shared.store(_matrix_rows(wave, address, len(names)), rows)


@executes(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", Scope.WARP)
def _transpose_matrix(wave: Wave, out: str, source: str) -> None:
    wave.write(out, _transposed(wave.stack([source], U32)[0]))
