"""Executes float arithmetic, comparisons and conversions.

The approximate functions, such as `ex2` and `rcp`, are rounded correctly here. A GPU's last bits
differ from those, but like them depend on nothing but the operand.
"""

from collections.abc import Callable
from functools import partial, reduce

import numba
import numpy as np

from samebits._bench.emulator.formats import DTYPES, FORMATS, UNSIGNED, decode, encode, to_integral
from samebits._bench.emulator.instructions.integers import OPERATIONS, join, split
from samebits._bench.emulator.ptx import vector
from samebits._bench.emulator.tensor_core import elementwise, fma
from samebits._bench.emulator.wave import PRED, Flags, Wave, executes, flags
from samebits._core.errors import NotEmulated

_FLOAT = r"\.(?P<kind>b?f16|f32|f64)(?P<paired>x2)?"
_NUMBER = r"[us](?:8|16|32|64)|b?f16|f32|f64|tf32|e4m3|e5m2"
_MODIFIERS = r"rn rz rm rp ftz sat relu approx full NaN xorsign\.abs"
_DIRECTED = frozenset(("rz", "rm", "rp", "rna"))
_TO_INTEGRAL = frozenset(("rni", "rzi", "rmi", "rpi"))


@numba.njit(cache=True)
def _extreme(a: np.ndarray, b: np.ndarray, out: np.ndarray, sign: int) -> None:
    """Take the larger of two, times `sign`. A number beats a NaN, and +0 is above -0."""
    for i in range(len(out)):
        x, y = a[i], b[i]
        first = (x > y if sign > 0 else x < y) | (y != y)
        out[i] = x if first | ((x == y) & (np.signbit(y) == (sign > 0))) else y


def _extremes(sign: int, *values: np.ndarray) -> np.ndarray:
    return reduce(lambda a, b: elementwise(_extreme, (a, b), sign), values)


def _sum_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Add in fp64, setting the last bit if inexact, so that a second rounding is still right."""
    total = np.asarray(a + b)
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    is_even = total.view(np.int64) & 1 == 0
    return np.where((abs(error) > 0) & is_even, np.nextafter(total, error * np.inf), total)


def _divide_approximately(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Multiply by a reciprocal of 24 bits, as `div.full` and `div.approx` do."""
    fraction, exponent = np.frexp(b)
    return np.ldexp(a * (1 / fraction).astype(np.float32), -exponent)


# These are right in the operands' own precision, when rounding to nearest.
_NATIVE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fma,
    "mad": fma,
    "sqrt": np.sqrt,
    "rcp": lambda x: 1 / x,
    "max": partial(_extremes, 1),
    "min": partial(_extremes, -1),
}
# These work in fp64, on narrower operands.
_WIDE: dict[str, Callable[..., np.ndarray]] = _NATIVE | {
    "add": _sum_to_odd,
    "sub": lambda a, b: _sum_to_odd(a, -b),
    "fma": lambda a, b, c: _sum_to_odd(a * b, c),
    "mad": lambda a, b, c: _sum_to_odd(a * b, c),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def flush(values: np.ndarray, kind: str) -> np.ndarray:
    """Replace the subnormals of a type by zeros of the same sign."""
    smallest = 2.0 ** (-1022 if kind == "f64" else FORMATS[kind].min_exponent)
    is_tiny = abs(values) < smallest
    return np.where(is_tiny, values * 0, values) if np.count_nonzero(is_tiny) else values


def _mode(flags: Flags) -> str:
    return min(flags & _DIRECTED, default="rn")


def _clamp(values: np.ndarray, flags: Flags) -> np.ndarray:
    if "sat" in flags:
        return np.where(values > 0, np.minimum(values, 1), 0)
    return np.where(values <= 0, 0, values) if "relu" in flags else values


def calculate(name: str, kind: str, flags: Flags, *operands: np.ndarray) -> np.ndarray:
    """Apply an operation to the contents of registers, and round once."""
    values, mode = [decode(x, kind) for x in operands], _mode(flags)
    if "ftz" in flags and name != "ex2":  # which gives 1 for a subnormal in any case
        values = [flush(x, kind) for x in values]
    approximate = name == "div" and not flags.isdisjoint(("full", "approx"))
    # fp32 has twice the bits of the 16-bit types, so rounding twice harms only a fused sum.
    is_native = name in _NATIVE and not approximate and (name != "fma" or "16" not in kind)
    if "xorsign" in flags:  # how `tl.clamp` limits a number to a range around 0
        a, b = values
        size = _NATIVE[name](abs(a), abs(b))
        result = np.where(np.signbit(a) ^ np.signbit(b), -size, size)
    elif mode == "rn" and is_native:
        result = _NATIVE[name](*values)
    elif kind == "f64" and mode != "rn":
        raise NotEmulated(f"{name}.{mode}.f64")
    else:
        function = _divide_approximately if approximate else _WIDE[name]
        result = function(*(x.astype(np.float64) for x in values))
        if mode == "rm" and name in ("add", "sub", "fma", "mad"):  # where x - x is -0
            signs = {"add": (-1, -1), "sub": (-1, -1)}.get(name, (-1, 1, -1))
            result = -function(*(s * x.astype(float) for s, x in zip(signs, values, strict=True)))
    if "NaN" in flags:
        result = np.where(reduce(np.logical_or, map(np.isnan, values)), np.nan, result)
    bits = encode(_clamp(result, flags), kind, mode)
    return encode(flush(decode(bits, kind), kind), kind) if "ftz" in flags else bits


def _read(wave: Wave, name: str, kind: str, paired: str | None) -> list[np.ndarray]:
    """Return the one or two numbers in a register."""
    dtype = DTYPES[kind]
    if not paired:
        return [wave.read(name, dtype)]
    return [x.view(dtype) for x in split(wave.read(name, UNSIGNED[2 * dtype.itemsize]), 2)]


@executes(r"(?P<name>add|sub|mul|fma)(?:\.rn)?\.f32")
def _calculate_plainly(wave: Wave, out: str, *operands: str, name: str) -> None:
    """Do what `_calculate` does, but faster, for the instructions that make up most of a kernel."""
    dtype = DTYPES["f32"]
    wave.write(out, encode(_NATIVE[name](*[wave.read(x, dtype) for x in operands]), "f32"))


@executes(f"(?P<name>{'|'.join(_WIDE)}){flags(_MODIFIERS)}{_FLOAT}")
def _calculate(
    wave: Wave, out: str, *operands: str, name: str, flags: Flags, kind: str, paired: str | None
) -> None:
    columns = zip(*[_read(wave, x, kind, paired) for x in operands], strict=True)
    results = [calculate(name, kind, flags, *column) for column in columns]
    wave.write(out, join(results) if paired else results[0])


@executes(rf"(?P<name>add|sub|fma){flags('rn rz rm rp sat')}\.f32\.(?P<narrow>b?f16)")
def _calculate_mixed(
    wave: Wave, out: str, *operands: str, name: str, flags: Flags, narrow: str
) -> None:
    widened = [decode(wave.read(x, DTYPES[narrow]), narrow) for x in operands[:-1]]
    wave.write(out, calculate(name, "f32", flags, *widened, wave.read(operands[-1], DTYPES["f32"])))


@executes(f"(?P<name>neg|abs|copysign){flags('ftz')}{_FLOAT}")
def _set_sign(
    wave: Wave, out: str, *operands: str, name: str, flags: Flags, kind: str, paired: str | None
) -> None:
    results, bits = [], UNSIGNED[DTYPES[kind].itemsize]
    sign = bits.type(1 << 8 * bits.itemsize - 1)
    for *source, x in zip(*[_read(wave, x, kind, paired) for x in operands], strict=True):
        x = (encode(flush(decode(x, kind), kind).copy(), kind) if flags else x).view(bits)
        x = x ^ sign if name == "neg" else x & ~sign
        results.append(x | source[0].view(bits) & sign if source else x)
    wave.write(out, join(results) if paired else results[0])


_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


@executes(
    rf"setp\.(?P<name>{'|'.join(_COMPARISONS)})(?P<or_nan>u)?(?:\.(?P<logic>and|or|xor))?"
    rf"(?P<ftz>\.ftz)?\.(?P<kind>b(?:16|32|64)|{_NUMBER})(?P<paired>x2)?"
)
def _compare(
    wave: Wave,
    out: str | tuple[str, str],
    *operands: str,
    name: str,
    or_nan: str | None,
    logic: str | None,
    ftz: str | None,
    kind: str,
    paired: str | None,
) -> None:
    results, outs = [], vector(out)
    for pair in zip(*[_read(wave, x, kind, paired) for x in operands[:2]], strict=True):
        a, b = (flush(decode(x, kind), kind) if ftz else decode(x, kind) for x in pair)
        result = _COMPARISONS[name](a, b)
        results.append(result | _COMPARISONS["nan"](a, b) if or_nan else result)
    if len(outs) > len(results):
        results.append(~results[0])
    if logic:
        results = [OPERATIONS[logic](x, wave.read(operands[2], PRED)) for x in results]
    for register, result in zip(outs, results, strict=True):
        wave.write(register, result)


@executes(r"testp\.(?P<name>finite|infinite|number|notanumber)\.(?P<kind>f32|f64)")
def _classify(wave: Wave, out: str, a: str, *, name: str, kind: str) -> None:
    test = {"finite": np.isfinite, "infinite": np.isinf}.get(name, np.isnan)
    wave.write(out, test(wave.read(a, DTYPES[kind])) ^ (name == "number"))


@executes(r"cvt\.(?P<to>[us](?:8|16|32|64))\.(?P<source>[us](?:8|16|32|64))")
def _convert_integer(wave: Wave, out: str, a: str, *, to: str, source: str) -> None:
    wave.write(out, wave.read(a, DTYPES[source]).astype(DTYPES[to]))


@executes(
    rf"cvt{flags('rn rna rz rm rp rni rzi rmi rpi ftz sat satfinite relu')}"
    rf"\.(?P<to>{_NUMBER})(?:x2)?\.(?P<source>{_NUMBER})(?P<paired>x2)?"
)
def _convert(
    wave: Wave, out: str, *operands: str, flags: Flags, to: str, source: str, paired: str | None
) -> None:
    # Of two operands, the first goes to the upper half.
    parts = [x for name in reversed(operands) for x in _read(wave, name, source, paired)]
    results = [_converted(decode(x, source), flags, to, source) for x in parts]
    wave.write(out, join(results) if results[1:] else results[0])


def _converted(values: np.ndarray, flags: Flags, to: str, source: str) -> np.ndarray:
    if not flags and to == "f32" and source != "f64":
        return values
    if "ftz" in flags and source == "f32":
        values = flush(values, source)
    for mode in flags & _TO_INTEGRAL:
        values = to_integral(values, mode[:2])
    if to[0] in "us":
        return _saturated(values, DTYPES[to])
    if to == "f64" and _mode(flags) != "rn":
        raise NotEmulated(f"cvt.{_mode(flags)}.f64.{source}")
    if source in ("s64", "u64") and to != "f64":
        values = _sum_to_odd((values >> 32) * 2.0**32, (values & 0xFFFF_FFFF).astype(np.float64))
    # This makes a copy, which `encode` may overwrite.
    values = values.astype(np.float64 if to == "f64" or source[0] in "us" else values.dtype)
    bits = encode(_clamp(values, flags), to, _mode(flags), "satfinite" in flags)
    return flush(bits, to) if "ftz" in flags and to == "f32" else bits


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    if values.dtype.kind != "f":
        held = np.iinfo(values.dtype)
        return np.clip(values, max(limits.min, held.min), min(limits.max, held.max)).astype(dtype)
    if float(values.min()) > limits.min - 1 and float(values.max()) < limits.max:
        return values.astype(dtype)
    # A NaN gives 0, or the top bit alone where either type has 64 bits.
    for_nan = np.asarray(2**63 >> 64 - limits.bits if 8 in (dtype.itemsize, values.itemsize) else 0)
    values = values.astype(np.float64)
    result = np.where(values >= limits.max, limits.max, np.fmax(values, limits.min).astype(dtype))
    return np.where(np.isnan(values), for_nan.astype(dtype), result)
