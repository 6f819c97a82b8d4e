"""Executes integer arithmetic, logic, moves and bit fields."""

from collections.abc import Callable

import numpy as np

from samebits._bench.emulator.formats import DTYPES, UNSIGNED
from samebits._bench.emulator.ptx import vector
from samebits._bench.emulator.wave import PRED, S64, U32, U64, Flags, Wave, executes, flags

_INTEGER = r"\.(?P<kind>[bus](?:16|32|64))"
_ANY = r"\.(?P<kind>[busf](?:16|32|64)|pred)"
_CARRY = "%carry"


def _bit_length(x: np.ndarray) -> np.ndarray:
    high, low = (np.frexp(half.astype(U32))[1] for half in (x.astype(U64) >> 32, x))
    return np.where(high > 0, high + 32, low).astype(U32)


def _bits(x: np.ndarray) -> np.ndarray:
    """Return x's bits along a new last axis, lowest first."""
    return x[..., None] >> np.arange(8 * x.itemsize, dtype=x.dtype) & 1


OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    "popc": lambda x: _bits(x).sum(-1, dtype=U32),
    "clz": lambda x: 8 * x.itemsize - _bit_length(x),
    "brev": lambda x: (_bits(x)[..., ::-1] << np.arange(8 * x.itemsize, dtype=x.dtype)).sum(
        -1, dtype=x.dtype
    ),
}


@executes(rf"(?P<name>{'|'.join(OPERATIONS)})\.(?P<kind>[bus](?:16|32|64)|pred)")
def _operate(wave: Wave, out: str, *operands: str, name: str, kind: str) -> None:
    dtype = DTYPES[kind]
    wave.write(out, OPERATIONS[name](*[wave.read(x, dtype) for x in operands]))


@executes(r"(?P<name>add|min|max)\.(?P<kind>[us]16)x2")
def _operate_on_pairs(wave: Wave, out: str, a: str, b: str, *, name: str, kind: str) -> None:
    pairs = zip(*(split(wave.read(x, U32), 2) for x in (a, b)), strict=True)
    halves = [OPERATIONS[name](*(x.view(DTYPES[kind]) for x in pair)) for pair in pairs]
    wave.write(out, join(halves))


def split(value: np.ndarray, parts: int) -> list[np.ndarray]:
    """Cut each number into equal parts, lowest first."""
    dtype = UNSIGNED[value.itemsize // parts]
    pieces = np.ascontiguousarray(value).view(dtype).reshape(*value.shape, parts)
    return [pieces[..., index] for index in range(parts)]


def join(parts: list[np.ndarray]) -> np.ndarray:
    """Undo `split`. The result has no dtype of numpy's numbers if it is wider than 8 bytes."""
    shape = np.broadcast(*parts).shape if len(parts) > 1 else parts[0].shape
    joined = np.empty((*shape, len(parts)), parts[0].dtype)
    for index, part in enumerate(parts):
        joined[..., index] = part
    size = joined.itemsize * len(parts)
    return joined.view(UNSIGNED.get(size) or f"V{size}")[..., 0]


@executes(rf"mov{_ANY}")
@executes(r"cvta(?:\.to)?\.global\.(?P<kind>u64)")
def _move(wave: Wave, out: str | tuple, source: str | tuple, *, kind: str) -> None:
    dtype, outs, sources = DTYPES[kind], vector(out), vector(source)
    if len(sources) > 1:
        part = UNSIGNED[dtype.itemsize // len(sources)]
        value = join([wave.read(name, part) for name in sources])
    else:
        value = wave.read(sources[0], dtype)
    for name, piece in zip(outs, split(value, len(outs)) if outs[1:] else [value], strict=True):
        wave.write(name, piece)


@executes(rf"selp{_ANY}")
def _select(wave: Wave, out: str, a: str, b: str, which: str, *, kind: str) -> None:
    first, dtype = wave.read(which, PRED), DTYPES[kind]
    chosen = np.count_nonzero(first)
    if chosen in (0, first.size):
        wave.write(out, wave.read(a if chosen else b, dtype))
    else:
        wave.write(out, np.where(first, wave.read(a, dtype), wave.read(b, dtype)))


def _high_half(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)


@executes(rf"(?:mul|mad)\.(?P<part>wide|hi){_INTEGER}")
def _multiply(wave: Wave, out: str, a: str, b: str, *addend: str, part: str, kind: str) -> None:
    x, y = wave.read(a, DTYPES[kind]), wave.read(b, DTYPES[kind])
    if part == "hi":
        product = _high_half(x, y)
    else:
        product = np.multiply(x, y, dtype=DTYPES[f"{kind[0]}{16 * x.itemsize}"])
    wave.write(out, product + wave.read(addend[0], product.dtype) if addend else product)


@executes(rf"(?P<name>add|sub|mad)(?P<carry_in>c)?{flags('lo hi cc')}\.(?P<kind>[us](?:32|64))")
def _add_with_carry(
    wave: Wave, out: str, *operands: str, name: str, carry_in: str | None, flags: Flags, kind: str
) -> None:
    *factors, y = (wave.read(x, DTYPES[kind]) for x in operands)
    multiply = _high_half if "hi" in flags else np.multiply
    x = multiply(*factors) if name == "mad" else factors[0]
    x, y = (term.view(UNSIGNED[y.itemsize]) for term in (x, y))
    carry = wave.read(_CARRY if carry_in else "0", PRED)
    if name == "sub":
        total, carry = x - y - carry, (x < y) | ((x == y) & carry)
    else:
        total = x + y + carry
        carry = (total < x) | ((total == x) & carry)
    wave.write(out, total)
    if "cc" in flags:
        wave.write(_CARRY, carry)


@executes(rf"sh(?P<direction>[lr]){_INTEGER}")
def _shift(wave: Wave, out: str, a: str, b: str, *, direction: str, kind: str) -> None:
    x, amount = wave.read(a, DTYPES[kind]), wave.read(b, U32)
    if x.dtype is not U32:
        amount = np.minimum(amount, 64).astype(x.dtype)
    wave.write(out, x << amount if direction == "l" else x >> amount)


@executes(r"shf\.(?P<direction>[lr])\.(?P<mode>wrap|clamp)\.b32")
def _funnel_shift(
    wave: Wave, out: str, low: str, high: str, by: str, *, direction: str, mode: str
) -> None:
    both, amount = join([wave.read(low, U32), wave.read(high, U32)]), wave.read(by, U32)
    amount = (amount & 31 if mode == "wrap" else np.minimum(amount, 32)).astype(U64)
    wave.write(out, (both << amount >> 32 if direction == "l" else both >> amount).astype(U32))


def _field(wave: Wave, start: str, length: str, dtype: np.dtype) -> list[np.ndarray]:
    """Return a bit field's position, and a mask of its length."""
    position, size = ((wave.read(x, U32) & 0xFF).astype(dtype) for x in (start, length))
    return [position, ~(~dtype.type(0) << size)]


@executes(rf"bfe{_INTEGER}")
def _extract(wave: Wave, out: str, a: str, start: str, length: str, *, kind: str) -> None:
    x = wave.read(a, DTYPES[kind])
    position, mask = _field(wave, start, length, UNSIGNED[x.itemsize])
    field = (x >> position.view(x.dtype)).view(mask.dtype) & mask
    wave.write(out, np.where(field > mask >> 1, field | ~mask, field) if kind[0] == "s" else field)


@executes(rf"bfi{_INTEGER}")
def _insert(wave: Wave, out: str, a: str, b: str, start: str, length: str, *, kind: str) -> None:
    field, base = wave.read(a, DTYPES[kind]), wave.read(b, DTYPES[kind])
    position, mask = _field(wave, start, length, base.dtype)
    wave.write(out, base & ~(mask << position) | (field & mask) << position)


@executes(rf"bfind(?P<as_shift>\.shiftamt)?{_INTEGER}")
def _find_top_bit(wave: Wave, out: str, a: str, *, as_shift: str | None, kind: str) -> None:
    x = wave.read(a, DTYPES[kind])
    length = _bit_length(np.where(x < 0, ~x, x))
    place = np.where(length > 0, 8 * x.itemsize - length, length - 1) if as_shift else length - 1
    wave.write(out, place)


@executes(r"prmt\.b32")
def _permute_bytes(wave: Wave, out: str, a: str, b: str, selector: str) -> None:
    both, picks = join([wave.read(a, U32), wave.read(b, U32)]), wave.read(selector, U32)
    source, chosen = split(both, 8), []
    for pick in (picks >> shift & 15 for shift in (0, 4, 8, 12)):
        if pick.ndim:
            byte = (both >> (8 * (pick & 7)).astype(U64)).astype(np.uint8)
        else:
            byte = source[int(pick) & 7]
        chosen.append(np.where(pick > 7, (byte >> 7) * 0xFF, byte) if (pick > 7).any() else byte)
    wave.write(out, join(chosen))


@executes(r"lop3\.b32")
def _three_way_logic(wave: Wave, out: str, a: str, b: str, c: str, table: str) -> None:
    x, y, z, truth = (wave.read(name, U32) for name in (a, b, c, table))
    result = np.zeros((), U32)
    for row in range(8):
        if truth >> row & 1:
            minterm = (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
            result = result | minterm
    wave.write(out, result)


@executes(r"dp(?P<parts>4a|2a\.lo|2a\.hi)\.(?P<a_sign>[us])32\.(?P<b_sign>[us])32")
def _dot_bytes(
    wave: Wave, out: str, a: str, b: str, c: str, *, parts: str, a_sign: str, b_sign: str
) -> None:
    count, first = int(parts[0]), 2 * parts.endswith("hi")
    xs = [x.view(DTYPES[f"{a_sign}{32 // count}"]) for x in split(wave.read(a, U32), count)]
    ys = [y.view(DTYPES[f"{b_sign}8"]) for y in split(wave.read(b, U32), 4)][first : first + count]
    products = (x.astype(S64) * y for x, y in zip(xs, ys, strict=True))
    wave.write(out, sum(products, wave.read(c, U32).astype(S64)).astype(U32))
