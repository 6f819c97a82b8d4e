"""Single instructions, in PTX written here, against twins in Python's integers and fractions."""

import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from samebits._bench.emulator.machine import Kernel
from samebits._bench.emulator.memory import GlobalMemory
from samebits._core.errors import NotEmulated

THREADS = 128
FLOATS = {"f64": (11, 52), "f32": (8, 23), "f16": (5, 10), "bf16": (8, 7), "e5m2": (5, 2)}


def run(body, *columns, outputs=1, programs=1, repeat=0):
    """Run `body` with a row of the columns in %rd1, %rd2, ..., and return %rd11, %rd12, ...

    %rd0 points to the thread's row, and %rd9 to the first row.
    """
    table = np.zeros((programs * THREADS, 8), np.uint64)
    for index, column in enumerate(columns):
        table[:, index] = [value % 2**64 for value in column]
    loads = "".join(f"ld.global.b64 %rd{i + 1}, [%rd0+{8 * i}];" for i in range(len(columns)))
    stores = "".join(f"st.global.b64 [%rd0+{32 + 8 * i}], %rd{11 + i};" for i in range(outputs))
    ptx = f""".entry k(.param .u64 k_param_0) {{
        ld.param.b64 %rd9, [k_param_0];
        mad.lo.s32 %r0, %ctaid.x, {THREADS}, %tid.x;
        mad.wide.u32 %rd0, %r0, 64, %rd9;
        {loads} {body}; {stores} ret; }}"""
    memory = GlobalMemory([torch.from_numpy(table.view(np.int64))], [], repeat)
    pointer = np.asarray(table.ctypes.data)
    Kernel("k", ptx, THREADS, 1024, 0).run("h100", (programs, 1, 1), [pointer], memory, repeat)
    results = table[:, 4 : 4 + outputs].T.tolist()
    return results if outputs > 1 else results[0]


def apply(opcode, bits, *columns):
    operands = ", ".join(f"%rd{i + 1}" for i in range(len(columns)))
    return [word % 2**bits for word in run(f"{opcode} %rd11, {operands}", *columns)]


def integers(kind, seed):
    bits, chance = int(kind[1:]), random.Random(seed)
    edges = [1, 2, 31, 32, 33, 2**bits - 1, 2 ** (bits - 1), 2 ** (bits - 1) - 1]
    words = [chance.choice([*edges, *[chance.getrandbits(bits) | 1] * 8]) for _ in range(THREADS)]
    return [word - (word >> bits - 1 << bits) * (kind[0] == "s") for word in words]


def quotient(a, b):
    return math.trunc(Fraction(a, b))


INTEGER_TWINS = {
    "add.s32": operator.add,
    "sub.s64": operator.sub,
    "mad.lo.s16": lambda a, b, c: a * b + c,
    "mul.hi.u32": lambda a, b: a * b >> 32,
    "mul.hi.s64": lambda a, b: a * b >> 64,
    "mul.wide.s32": operator.mul,
    "mul.wide.u16": operator.mul,
    "div.s32": quotient,
    "div.u64": quotient,
    "rem.s32": lambda a, b: a - b * quotient(a, b),
    "min.s32": lambda a, b: min(a, b),
    "max.u32": lambda a, b: max(a, b),
    "min.relu.s32": lambda a, b: max(0, min(a, b)),
    "abs.s16": lambda a: abs(a),
    "xor.b64": operator.xor,
    "shl.b32": lambda a, b: a << min(b, 32),
    "shr.s32": lambda a, b: a >> b % 2**32,
    "shr.u64": lambda a, b: a >> b % 2**32,
    "shf.l.wrap.b32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "popc.b64": lambda a: a.bit_count(),
    "clz.b64": lambda a: 64 - a.bit_length(),
    "bfind.u32": lambda a: a.bit_length() - 1,
    "brev.b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "bfe.u32": lambda a, b, c: a >> b % 256 & 2 ** (c % 256) - 1,
    "bfi.b32": lambda a, b, c, d: b ^ (b ^ a << c % 256) & (2 ** (d % 256) - 1) << c % 256,
    "cvt.s64.s16": lambda a: a,
    "dp4a.u32.u32": lambda a, b, c: c + sum(map(operator.mul, a.to_bytes(4), b.to_bytes(4))),
}


@pytest.mark.parametrize("opcode", INTEGER_TWINS)
def test_integer_arithmetic(opcode):
    twin, kind = INTEGER_TWINS[opcode], opcode.split(".")[-1]
    count = twin.__code__.co_argcount if hasattr(twin, "__code__") else 2
    columns = [integers(kind, seed) for seed in range(count)]
    bits = int(kind[1:]) * (1 + ("wide" in opcode))
    assert apply(opcode, bits, *columns) == [x % 2**bits for x in map(twin, *columns)]


def test_bytes_fields_and_carries():
    a, b, picks = (integers("u32", seed) for seed in range(3))

    def permuted(a, b, picks):
        chosen = [
            ((b << 32 | a) >> 8 * (picks >> 4 * i & 7) & 255, picks >> 4 * i & 8) for i in range(4)
        ]
        return sum(
            (byte // 128 * 255 if sign else byte) << 8 * i for i, (byte, sign) in enumerate(chosen)
        )

    assert apply("prmt.b32", 32, a, b, picks) == list(map(permuted, a, b, picks))
    fixed, majority, field, total = run(
        """prmt.b32 %rd11, %rd1, %rd2, 0x7b40U; lop3.b32 %rd12, %rd1, %rd2, %rd3, 0xe8;
        bfe.s32 %r5, %rd1, 4, 8; cvt.u64.u32 %rd13, %r5;
        mad.lo.cc.u32 %r1, %rd1, %rd2, %rd3; madc.hi.u32 %r2, %rd1, %rd2, 0;
        mov.b64 %rd14, {%r1, %r2}""",
        *(a, b, picks),
        outputs=4,
    )
    assert fixed == [permuted(x, y, 0x7B40) for x, y in zip(a, b, strict=True)]
    assert majority == [x & y | x & z | y & z for x, y, z in zip(a, b, picks, strict=True)]
    assert field == [((x >> 4 & 255 ^ 128) - 128) % 2**32 for x in a]
    assert total == [x * y + z for x, y, z in zip(a, b, picks, strict=True)]


def value_of(word, kind):
    exponent_bits, bits = FLOATS[kind]
    field, bias = word >> bits & 2**exponent_bits - 1, 2 ** (exponent_bits - 1) - 1
    size = (word % 2**bits + bool(field) * 2**bits) * Fraction(2) ** (max(field, 1) - bias - bits)
    size = math.inf if field == 2**exponent_bits - 1 else size
    return -size if word >> bits + exponent_bits & 1 else size


def rounded(exact, kind, mode):
    exponent_bits, bits = FLOATS[kind]
    bias, exact = 2 ** (exponent_bits - 1) - 1, Fraction(exact)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, 1 - bias) - bits)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / unit)
    largest = (2 - Fraction(1, 2**bits)) * 2**bias
    if abs(result * unit) <= largest:
        return result * unit
    outward = mode == "rn" or mode == ("rp" if exact > 0 else "rm")
    return (math.inf if outward else largest) * (1 if exact > 0 else -1)


def floats(kind, seed):
    """Return finite numbers: many near 1 with few bits, which tie, and some of any size."""
    (exponent_bits, bits), chance, words = FLOATS[kind], random.Random(seed), []
    for index in range(THREADS):
        near = 2 ** (exponent_bits - 1) + chance.randint(-2, 2) - (index % 8 == 1) * min(bits, 12)
        field = near if index % 4 else chance.choice([0, 1, 2**exponent_bits - 2])
        fraction = chance.getrandbits(bits) >> (shift := index % 3 * bits // 3) << shift
        words.append((chance.getrandbits(1) << exponent_bits | field) << bits | fraction or 1)
    return words


FLOAT_TWINS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
FLOAT_TWINS |= {"div": operator.truediv, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize("name", FLOAT_TWINS)
@pytest.mark.parametrize(
    "form", ["rn.f32", "rz.f32", "rm.f32", "rp.f32", "rn.f64", "rn.f16", "rn.bf16"]
)
def test_float_arithmetic_rounds_once(name, form):
    mode, kind = form.split(".")
    columns = [floats(kind, seed) for seed in range(3 if name == "fma" else 2)]
    exact = map(FLOAT_TWINS[name], *([value_of(x, kind) for x in column] for column in columns))
    results = [value_of(word, kind) for word in apply(f"{name}.{form}", 64, *columns)]
    assert results == [rounded(x, kind, mode) for x in exact]


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("to", "source"), [("f16", "f32"), ("bf16", "f32"), ("f32", "f64"), ("f32", "s64")]
)
def test_conversions_round_once(to, source, mode):
    words = floats(source, 0) if source in FLOATS else integers(source, 0)
    exact = [value_of(word, source) if source in FLOATS else word for word in words]
    results = [value_of(word, to) for word in apply(f"cvt.{mode}.{to}.{source}", 64, words)]
    assert results == [rounded(x, to, mode) for x in exact]


def test_conversions_to_integers_saturate():
    words = floats("f32", 0)
    expected = [max(-(2**31), min(round(value_of(x, "f32")), 2**31 - 1)) % 2**32 for x in words]
    assert apply("cvt.rni.s32.f32", 32, words) == expected


def test_pairs_keep_their_halves_apart():
    a, b = floats("f32", 0), floats("f32", 1)
    pairs = apply("cvt.rn.bf16x2.f32", 32, a, b)
    high, low = (apply("cvt.rn.bf16.f32", 16, x) for x in (a, b))
    assert pairs == [x << 16 | y for x, y in zip(high, low, strict=True)]
    high, low = (apply("mul.rn.bf16", 16, x, x) for x in (high, low))
    assert apply("mul.rn.bf16x2", 32, pairs, pairs) == [
        x << 16 | y for x, y in zip(high, low, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "twin"),
    [("ex2", np.exp2), ("lg2", np.log2), ("rsqrt", lambda x: x**-0.5), ("tanh", np.tanh)],
)
def test_approximate_functions_are_within_an_ulp(name, twin):
    x = np.linspace(0.01, 9, THREADS, dtype=np.float32)
    words = apply(f"{name}.approx.ftz.f32", 32, x.view(np.uint32).tolist())
    results = np.array(words, np.uint32).view(np.float32)
    np.testing.assert_allclose(results, twin(x.astype(float)), rtol=2**-23)


ONE, INF, NAN, MINUS_ZERO = 0x3F80_0000, 0x7F80_0000, 0x7FFF_FFFF, 0x8000_0000


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("sub.f32", (INF, INF), NAN),
        ("add.f32", (0xFFC0_0001, ONE), NAN),
        ("sub.rm.f32", (ONE, ONE), MINUS_ZERO),
        ("mul.ftz.f32", (MINUS_ZERO | 5, ONE), MINUS_ZERO),
        ("max.f32", (NAN, ONE), ONE),
        ("max.NaN.f32", (NAN, ONE), NAN),
        ("max.f32", (MINUS_ZERO, 0), 0),
        ("min.f32", (0, MINUS_ZERO), MINUS_ZERO),
        ("min.xorsign.abs.f32", (MINUS_ZERO | INF, ONE), MINUS_ZERO | ONE),
        ("min.xorsign.abs.f32", (MINUS_ZERO | 5, MINUS_ZERO | ONE), 5),
        ("min.NaN.xorsign.abs.f32", (NAN, ONE), NAN),
        ("div.full.f32", (ONE, 0), INF),
        ("div.full.f32", (ONE, INF), 0),
        ("copysign.f32", (MINUS_ZERO, ONE), MINUS_ZERO | ONE),
        ("cvt.sat.f32.f32", (NAN,), 0),
        ("cvt.rzi.s32.f32", (NAN,), 0),
        ("cvt.rzi.s32.f32", (0xC020_0000,), 2**32 - 2),
        ("cvt.rzi.u32.f32", (MINUS_ZERO | ONE,), 0),
        ("cvt.rzi.s32.f32", (0x4F00_0000,), 2**31 - 1),
        ("cvt.rn.bf16.f32", (0xFF80_0001,), 0x7FFF),
        ("cvt.rna.tf32.f32", (ONE | 0x1000,), ONE | 0x2000),
        ("cvt.rn.satfinite.e4m3x2.f32", (INF, NAN), 0x7E7F),
        ("setp.ne.f32", (NAN, ONE), 0),
        ("setp.ltu.f32", (NAN, ONE), 1),
        ("setp.lt.u32", (MINUS_ZERO, 1), 0),
    ],
)
def test_zeros_infinities_and_nan(opcode, operands, expected):
    assert set(apply(opcode, 32, *([x] * THREADS for x in operands))) == {expected}


def test_a_literal_in_fp64_is_rounded_to_an_fp32_operand():
    assert set(run("mov.f32 %rd11, 0d3FF0000000000001")) == {ONE}


def test_values_pass_within_a_warp():
    values = integers("u32", 0)
    butterfly, up, largest, ballot = run(
        """shfl.sync.bfly.b32 %rd11, %rd1, 4, 31, -1; shfl.sync.up.b32 %rd12, %rd1, 2, 0, -1;
        redux.sync.max.u32 %rd13, %rd1, -1;
        setp.lt.u32 %p1, %rd1, 40; vote.sync.ballot.b32 %rd14, %p1, -1""",
        values,
        outputs=4,
    )
    warps = [values[t - t % 32 :][:32] for t in range(THREADS)]
    assert butterfly == [values[t ^ 4] for t in range(THREADS)]
    assert up == [values[t - 2 * (t % 32 >= 2)] for t in range(THREADS)]
    assert largest == list(map(max, warps))
    assert ballot == [sum((x < 40) << lane for lane, x in enumerate(warp)) for warp in warps]


def test_threads_that_diverge_meet_again_at_a_barrier():
    """The loop lies after the barrier in the text, as LLVM places a block that it thinks rare."""
    counts = [t * 7 % 5 for t in range(3 * THREADS)]
    neighbours = run(
        """mov.b32 %r1, 0; shl.b32 %r2, %tid.x, 2; st.shared.b32 [%r2], 0;
        setp.ne.b32 %p1, %rd1, 0; @%p1 bra $L_loop;
        $L_join: bar.sync 0; xor.b32 %r3, %r2, 256; ld.shared.b32 %rd11, [%r3]; bra $L_end;
        $L_loop: add.s32 %r1, %r1, %rd1; sub.s32 %rd1, %rd1, 1; st.shared.b32 [%r2], %r1;
        setp.ne.b32 %p1, %rd1, 0; @%p1 bra $L_loop; bra $L_join;
        $L_end: bar.sync 0""",
        counts,
        programs=3,
    )
    assert neighbours == [sum(range(counts[t ^ 64] + 1)) for t in range(3 * THREADS)]


def test_atomics_all_land_in_an_order_that_changes_and_repeats():
    body = "atom.global.gpu.relaxed.add.u32 %rd11, [%rd9+24], 1"
    first, second, again = (run(body, programs=4, repeat=repeat) for repeat in (0, 1, 0))
    assert sorted(first) == sorted(second) == list(range(4 * THREADS))
    assert first == again != second


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("mov.u64 %rd11, %clock64", "%clock64"),
        ("add.sat.s32 %rd11, %r0, 1", "add.sat.s32"),
        ("fma.rz.f64 %rd11, %rd0, %rd0, %rd0", "fma.rz.f64"),
        ("setmaxnreg.inc.sync.aligned.u32 240", "warp specialisation"),
        ("shl.b32 %r1, %r0", "shl.b32 with these operands"),
        ("bar.sync 1, 64", "bar.sync"),
        (
            "setp.lt.u32 %p1, %r0, 32; @%p1 bra $L_a; bar.sync 0; ret; $L_a: bar.sync 1",
            "different barriers",
        ),
        (
            "$L_a: ld.volatile.global.b32 %r1, [%rd9]; setp.eq.b32 %p1, %r1, 0; @%p1 bra $L_a",
            "wait",
        ),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused_by_name(body, name):
    with pytest.raises(NotEmulated, match=name):
        run(body)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("st.global.b32 [%rd0+64], 0", "a store outside every tensor"),
        ("red.global.add.u32 [%rd0+-4], 1", "a store outside every tensor"),
        ("ld.global.b32 %rd11, [%rd0+2]", "misaligned"),
        ("st.shared.b32 [global_smem+1024], 0", "a store outside its shared memory"),
    ],
)
def test_an_illegal_access_is_an_error(body, fault):
    with pytest.raises(IndexError, match=fault):
        run(body)
