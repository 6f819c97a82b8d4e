"""The CPU kernels follow their written order, on any CPU, and survive bad input and odd hosts."""

import json
import math
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cpu_digests
import cpu_twins
import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_testing import cancelling, draw, dtypes, indices, quick, same, seeds, with_threads
from numba import config, int64
from torch.nn import functional

from samebits_kernels import PagedBatch, cpu
from samebits_kernels._tensor_parallel import add_pairwise
from samebits_kernels.cpu import _threads
from samebits_kernels.cpu._activations import FORMULAS, activation
from samebits_kernels.cpu._cache import load_or_compile
from samebits_kernels.cpu._matmul import linear

HERE = Path(__file__).parent
GOLDEN = json.loads((HERE / "cpu_digests.json").read_text())


def python(*arguments, kernels=HERE.parents[1] / "kernels", **variables):
    paths = os.pathsep.join(map(str, (kernels, HERE.parents[1] / "src", HERE)))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done


@quick
@given(seeds, dtypes, st.integers(1, 20), st.integers(1, 150), st.integers(1, 90))
@example(0, torch.bfloat16, 1, 64, 72)
@example(0, torch.float32, 4, 32, 64)
@example(0, torch.float16, 140, 1100, 3)
def test_matmul_has_its_twins_bits(seed, dtype, m, k, n):
    a, b = cancelling(seed, dtype, m, k, n)
    twin = cpu_twins.matmul(a, b)
    assert same(cpu.matmul(a, b), twin) and same(cpu.matmul(a, b.contiguous()), twin)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (1, 1),
        (2.0**-40, 2.0**-40),
        (2.0**-64, 2.0**-64),  # subnormal sums
        (2.0**-130, 2.0**30),  # subnormal factors
        (2.0**30, 2.0**-130),
        (2.0**63, 2.0**63),  # some sums overflow
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the twin overflows too
@pytest.mark.parametrize(("m", "k", "n"), [(9, 16, 5), (40, 576, 70), (140, 4160, 8)])
def test_bf16_keeps_its_order_where_a_cpu_may_multiply_pairs(left, right, m, k, n):
    a, weight = left * draw(0, torch.bfloat16, m, k), right * draw(1, torch.bfloat16, n, k)
    a[:, ::5] = 0
    # In fp32, which shows every bit of the sum.
    result = linear(a, weight, out_dtype=torch.float32)
    assert result.any() and same(result, cpu_twins.matmul(a.float(), weight.float().T))


def test_the_twin_tells_one_order_from_another():
    a, b = cancelling(0, torch.bfloat16, 3, 100, 8)
    one_chain = cpu_twins.chain(cpu_twins.wide(a), cpu_twins.wide(b))
    assert not same(cpu.matmul(a, b), cpu_twins.rounded(one_chain, a))


@quick
@given(seeds, dtypes, st.integers(1, 5), st.integers(1, 3000), st.sampled_from([0.01, 3, 40]))
def test_row_ops_have_their_twins_bits(seed, dtype, m, width, spread):
    x, weight = spread * draw(seed, dtype, m, width), draw(seed + 1, dtype, width)
    assert same(cpu.softmax(x), cpu_twins.softmax(x))
    assert same(cpu.log_softmax(x), cpu_twins.log_softmax(x))
    assert same(cpu.rmsnorm(x, weight, 1e-5), cpu_twins.rmsnorm(x, weight, 1e-5))


@pytest.mark.parametrize("dtype", GOLDEN)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_this_cpu_gives_the_golden_digests(dtype, threads):
    assert with_threads(threads, cpu_digests.digests, dtype) == GOLDEN[dtype]


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86-64 CPU")
def test_plain_x86_64_gives_the_golden_digests():
    """With no FMA and no fp16 instructions, so fp16 takes code of its own."""
    plain = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "ATEN_CPU_CAPABILITY": "default"}
    digests = json.loads(python(HERE / "cpu_digests.py", "fp32", "fp16", **plain).stdout)
    assert digests == {dtype: GOLDEN[dtype] for dtype in digests}


@pytest.mark.slow
def test_the_other_vector_width_gives_the_golden_digests(tmp_path):
    """AVX-512's tiles on a CPU without it, or AVX2's on one with it."""
    code = """if True:
        from samebits_kernels.cpu import _vector
        _vector.LANES = 24 - _vector.LANES
        import cpu_digests, json
        print(json.dumps(cpu_digests.digests("bf16")))
    """
    assert json.loads(python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)).stdout) == GOLDEN["bf16"]


def test_flushing_subnormals_changes_nothing():
    a, b = torch.full((3, 8), 2.0**-70), torch.full((8, 2), 2.0**-70)
    expected = torch.full((3, 2), 2.0**-137)
    try:
        torch.set_flush_denormal(True)
        result, still_flushing = cpu.matmul(a, b), not (a * a).any()
    finally:
        was_set = torch.set_flush_denormal(False)
    assert same(result, expected) and still_flushing == was_set


EXACT = {
    "gelu": lambda x: x / 2 * torch.erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "softplus": lambda x: functional.softplus(x, threshold=700),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_an_activation_is_within_one_rounding(name):
    special = torch.tensor([0.0, -0.0, torch.nan, torch.inf, 1e-40, -1e-40, 131071.0])
    x = torch.cat([special, *(draw(0, torch.float32, 2000) * size for size in (1e-4, 1, 8, 60))])
    formula = EXACT.get(name) or getattr(torch, name, None) or getattr(functional, name)
    exact = formula(x.double())
    exact = torch.where(exact.float().isinf(), exact.float(), exact)
    half_a_step = {"rtol": 1.01 * 2.0**-24, "atol": 2.0**-149}
    result = activation(x, name)
    torch.testing.assert_close(result.double(), exact, equal_nan=True, **half_a_step)
    assert result[result.isnan()].view(torch.int32).unique().tolist() == [0x7FC00000]


def test_an_angle_too_large_to_reduce_is_refused():
    with pytest.raises(ValueError, match="angle"):
        activation(torch.tensor([1.0, 2.0**28]), "sin")


BATCH = PagedBatch(
    block_table=indices([[0, 1], [2, 3]]),
    query_start=indices([0, 1, 3]),
    kv_len=indices([5, 8]),
    max_query_len=2,
    max_kv_len=8,
)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("block_table", [[0, 4], [2, 3]], "names a page"),
        ("block_table", [[0, 1], [-1, 3]], "names a page"),
        ("block_table", [[0], [2]], "can hold"),
        ("query_start", [1, 1, 3], "must rise"),
        ("query_start", [0, 4, 3], "must rise"),
        ("query_start", [0, -1, 3], "must rise"),
        ("query_start", [0, 1, 2], "must rise"),
        ("kv_len", [5, 1], "own queries"),
        ("kv_len", [-5, 8], "own queries"),
        ("kv_len", [5, 2**31 - 1], "can hold"),
        ("parents", [-1, 0, 0], "earlier query"),
        ("parents", [-2, -1, 0], "earlier query"),
        ("parents", [-1, -1], "one entry"),
        ("max_query_len", 1, "upper bounds"),
        ("max_kv_len", 7, "upper bounds"),
    ],
)
def test_a_batch_that_would_read_out_of_bounds_is_refused(field, value, cause):
    q, cache = torch.ones(3, 2, 8), torch.ones(4, 4, 1, 8)
    assert cpu.attention(q, cache, cache, BATCH).eq(1).all()
    batch = replace(BATCH, **{field: indices(value) if isinstance(value, list) else value})
    with pytest.raises(ValueError, match=cause):
        cpu.attention(q, cache, cache, batch)


def test_empty_and_broadcast_operands():
    x = torch.ones(0, 8)
    assert cpu.matmul(x, torch.ones(8, 3)).shape == (0, 3)
    assert cpu.softmax(x).shape == cpu.rmsnorm(x, torch.ones(8), 1e-5).shape == (0, 8)
    one = torch.ones(1, 1)
    assert cpu.matmul(one.expand(3, 64), one.expand(64, 40)).eq(64).all()


def test_python_threads_may_call_at_once():
    a, b = cancelling(0, torch.float32, 64, 256, 300)
    expected = cpu.matmul(a, b)
    with ThreadPoolExecutor(4) as pool:
        matches = pool.map(
            lambda rows: same(cpu.matmul(a[:rows], b), expected[:rows]), range(1, 65)
        )
        assert all(matches)


def test_short_calls_stop_waiting_for_threads_that_have_no_core(monkeypatch):
    clock, regions = [0.0], []

    def late(entry, address, *_):
        regions.append(clock[0])
        clock[0] += 0.008
        entry(address)

    for name, value in {"_parallel": late, "_was_late": False, "_busy_until": 0.0}.items():
        monkeypatch.setattr(_threads, name, value)
    monkeypatch.setattr(_threads, "perf_counter", lambda: clock[0])
    a, b = cancelling(0, torch.float32, 1, 256, 512)
    assert all(same(with_threads(2, cpu.matmul, a, b), cpu.matmul(a, b)) for _ in range(10))
    assert len(regions) == 2
    clock[0] += 1
    with_threads(2, cpu.matmul, a, b)
    assert len(regions) == 3


def test_without_openmp_the_work_is_still_shared_among_threads(monkeypatch):
    monkeypatch.setattr(_threads, "_parallel", None)
    meeting = threading.Barrier(3, timeout=60)
    _threads.run_on(3, 0, lambda _: meeting.wait(), 0)  # returns only if three threads run at once
    assert with_threads(3, cpu_digests.digests, "bf16") == GOLDEN["bf16"]


def test_ranks_sums_are_added_as_matmul_adds_them(monkeypatch):
    """Flushed subnormals, the CPU's own NaN and the sign of a zero would each show here."""
    a, b = torch.full((4, 8), 1e-20), torch.full((8, 1), 1e-20)
    a[1, 0], a[1, 7], a[2], a[3] = torch.inf, -torch.inf, -1e-30, 1e20 * draw(0, a.dtype, 8)
    monkeypatch.setattr(dist, "get_world_size", lambda _: len(sums))
    monkeypatch.setattr(dist, "all_to_all_single", lambda out, _, group: out.copy_(sums))
    for size in (1, 2, 4, 8):
        shards = zip(a.split(size, 1), b.split(size), strict=True)
        sums = torch.stack([linear(left, right.T, parts=size) for left, right in shards])
        try:
            torch.set_flush_denormal(True)
            shared, by_torch = cpu.tp_matmul(a[:, :size], b[:size]), add_pairwise(sums, a.dtype)
        finally:
            can_flush = torch.set_flush_denormal(False)
        assert same(shared, cpu.matmul(a, b))
        assert size == 8 or not can_flush or not same(by_torch, shared)


def _overwrite_the_middle(data):
    middle = len(data) // 2
    return data[:middle] + b"\0\1" * 32 + data[middle + 64 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda _: b""),
        ("nbi", lambda data: data[:-9]),
        ("nbc", lambda data: data[:99]),
        ("nbc", _overwrite_the_middle),
    ],
)
def test_a_damaged_cache_is_rebuilt(suffix, damage, tmp_path, monkeypatch, capsys):
    def double(x):
        return 2 * x

    def compiles():
        assert load_or_compile(double, int64(int64), "double").ctypes(21) == 42
        return "compiling" in capsys.readouterr().err

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    assert compiles() and not compiles()
    (file,) = tmp_path.glob(f"*/*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert compiles() and not compiles()


def test_a_forked_child_goes_on_after_the_parent_used_threads():
    code = """if True:
        import os, signal, torch
        from samebits_kernels import cpu
        torch.set_num_threads(2)
        x = torch.randn(150, 150)
        before = cpu.matmul(x, x).numpy().tobytes()
        if not os.fork():
            signal.alarm(60)
            os._exit(cpu.matmul(x, x).numpy().tobytes() != before)
        raise SystemExit(os.wait()[1] != 0)
    """
    python("-c", code)


@pytest.mark.slow
def test_an_install_that_cannot_be_written_to_still_caches(tmp_path):
    package = tmp_path / "install/samebits_kernels"
    source = Path(cpu.__file__).parents[1]
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "cpu/__pycache__").touch()  # unlike a permission, this stops root too
    code = "import torch; from samebits_kernels import cpu; cpu.softmax(torch.ones(2, 2))"

    def compiles(home):
        where = {"kernels": package.parent, "XDG_CACHE_HOME": str(home), "HOME": str(home)}
        return "compiling the CPU kernel softmax" in python("-c", code, **where).stderr

    assert compiles(tmp_path) and not compiles(tmp_path)
    assert compiles(package / "cpu/__pycache__")  # with nowhere to write, it works all the same


@pytest.mark.slow
def test_the_rest_of_invariants_arithmetic_keeps_its_claims(tmp_path):
    out = tmp_path / "records.jsonl"
    python("-m", "samebits", "run", "invariant", "--dtype", "fp32", "--out", out)
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert [record["checks"]["batch"]["verdict"] for record in records] == ["same"] * 4


def test_importing_the_kernels_does_not_import_numba():
    python("-c", "import sys; from samebits_kernels import cpu; sys.exit('numba' in sys.modules)")
