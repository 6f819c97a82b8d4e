"""What varies under emulation, what is an error, and what is only named."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

import samebits
from samebits._bench.emulator import (
    adopt_caveats,
    caveats,
    forget_caveats,
    switches,
    watching_launches,
)
from samebits._core.errors import NotEmulated
from samebits._core.records.cause import Cause, Kind

X = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def h100():
    with samebits.emulate("h100"):
        yield


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"test_emulate.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


@triton.jit
def _row_sums(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(x_ptr + tl.program_id(0) * N + tl.arange(0, N))
    tl.store(out_ptr + tl.program_id(0), tl.sum(x) * 3)


def row_sums(x, rows=8, outputs=8, **options):
    out = torch.zeros(outputs)
    _row_sums[(rows,)](x, out, 256, **options)
    return out


def test_a_sum_follows_the_layout_that_the_compiler_chose():
    with watching_launches() as launches:
        wide, again, narrow = (row_sums(X, num_warps=warps) for warps in (8, 8, 1))
    torch.testing.assert_close(wide, X.sum(1) * 3)
    assert torch.equal(wide, again) and not torch.equal(wide, narrow)
    assert launches[0] == launches[1] != launches[2] and caveats() == ()


def test_a_launch_says_whether_ptxas_may_fuse():
    with watching_launches() as launches:
        for fusion in (True, False):
            row_sums(X, enable_fp_fusion=fusion)
    assert [launch.may_fuse for launch in launches] == [True, False]


def test_a_store_outside_names_its_line():
    with pytest.raises(IndexError, match=f"{line_of(_row_sums, 'tl.store')}: a store outside"):
        row_sums(X, outputs=7)


def test_a_load_outside_gives_changing_garbage_and_names_its_line():
    with pytest.warns(UserWarning, match=line_of(_row_sums, "tl.load")):
        first, second = (row_sums(X.flatten()[:-1].clone()) for _ in range(2))
    assert torch.equal(first[:7], row_sums(X)[:7]) and first[7] != second[7]
    assert [cause.kind for cause in caveats()] == [Kind.LOAD_OUTSIDE]


def test_caveats_say_when_nothing_was_launched_here_or_in_a_rank():
    idle = caveats()
    adopt_caveats(idle)
    assert caveats() == idle == (Cause(kind=Kind.NO_LAUNCH),)
    adopt_caveats(())
    assert caveats() == ()
    forget_caveats()
    assert caveats() == idle


@triton.jit
def _column_sums(x_ptr, out_ptr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.atomic_add(out_ptr + i, tl.load(x_ptr + tl.program_id(0) * N + i))


def test_each_rerun_of_atomics_differs_and_a_replay_repeats_them():
    def reruns():
        with samebits.emulate("h100"):
            sums = torch.zeros(4, 256)
            for out in sums:
                _column_sums[(8,)](X, out, 256)
        return sums

    sums = reruns()
    torch.testing.assert_close(sums, X.sum(0).expand(4, -1))
    assert sums.diff(dim=0).any(1).all() and torch.equal(sums, reruns())


@triton.jit
def _total_without_a_wait(x_ptr, parts_ptr, out_ptr, RACES: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 256)
    tl.store(parts_ptr + row, tl.sum(tl.load(x_ptr + row * 256 + columns)))
    tl.debug_barrier()
    rows = tl.arange(0, 8)
    tl.store(out_ptr + row, tl.sum(tl.load(parts_ptr + rows, (rows == row) | RACES, other=0.0)))


@pytest.mark.parametrize("races", [False, True])
def test_reading_what_another_program_stores_differs_on_a_rerun(races):
    totals = torch.zeros(2, 8)
    for out in totals:
        _total_without_a_wait[(8,)](X, torch.zeros(8), out, races)
    assert torch.equal(*totals) != races


@triton.jit
def _sum_under_a_lock(x_ptr, out_ptr, lock_ptr):
    tile, split = tl.program_id(0), tl.program_id(1)
    x = tl.load(x_ptr + split * tl.num_programs(0) + tile)
    while tl.atomic_cas(lock_ptr + tile, 0, 1) == 1:
        pass
    tl.store(out_ptr + tile, tl.load(out_ptr + tile, volatile=True) + x)
    tl.atomic_xchg(lock_ptr + tile, 0)


def test_programs_that_lie_far_apart_in_the_grid_race_for_a_lock():
    sums = torch.zeros(2, 256)
    for out in sums:
        _sum_under_a_lock[(256, 3)](X, out, torch.zeros(256, dtype=torch.int32))
    torch.testing.assert_close(sums, X[:3].sum(0).expand(2, -1))
    assert not torch.equal(*sums)


@pytest.mark.parametrize(("resets", "first"), [(["out_ptr"], 1), (None, 2)])
def test_the_autotuners_trial_adds_to_an_output_that_is_not_reset(resets, first):
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    tuned = triton.autotune(configs, ["N"], reset_to_zero=resets)(_column_sums)
    sums = torch.zeros(2, 256)
    for out in sums:
        tuned[(1,)](X, out, 256)
    assert torch.equal(sums, torch.stack([first * X[0], X[0]]))


@triton.autotune([triton.Config({"CHOICE": choice}) for choice in range(5)], key=["key"])
@triton.jit(do_not_specialize=["key"])
def _tuned(out_ptr, key, CHOICE: tl.constexpr):
    """One configuration does not build, and only one of the others has bits of its own."""
    tl.static_assert(CHOICE != 1)
    tl.store(out_ptr + key, 2 * (CHOICE == 0))


def choices():
    out = torch.full((12,), -1, dtype=torch.int32)
    for key in range(len(out)):
        _tuned[(1,)](out, key)
    return out.tolist()


def test_each_key_takes_a_configuration_that_builds_and_keeps_it():
    assert set(choices()) == {0, 2} and choices() == choices() and not _tuned.cache


@pytest.mark.slow
def test_a_child_process_takes_a_configuration_with_other_bits():
    script = "from test_emulate import *\nwith samebits.emulate('h100'): print(choices())"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert child.strip() == str([2 - choice for choice in choices()])


@triton.jit
def _square(x_ptr, K, SPECIALISED: tl.constexpr):
    tile = tl.make_tensor_descriptor(x_ptr, [128, K], [K, 1], [128, 64])
    acc = tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, K, 64, warp_specialize=SPECIALISED):
        acc = tl.dot(tile.load([0, k]), tile.load([0, k + 64]).T, acc)
    tl.store(x_ptr, tl.sum(acc))


@pytest.mark.slow
def test_a_kernel_that_the_card_or_the_emulator_cannot_run():
    x = torch.zeros(128, 128, dtype=torch.bfloat16)
    with samebits.emulate("ada"), pytest.raises(OutOfResources) as raised:
        _square[(1,)](x, 128, False, num_stages=6)
    assert raised.value.limit == 101376 and line_of(_square, "triton.jit") in str(raised.value)
    with samebits.emulate("b200"), pytest.raises(NotEmulated, match="warp specialisation"):
        _square[(1,)](x, 128, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a launcher can use this machine's GPU")
@pytest.mark.parametrize(
    "launcher",
    [
        lambda: torch.empty(1, device="cuda"),
        lambda: triton.testing.do_bench(lambda: None),
        lambda: torch.cuda.get_device_properties(0).L2_cache_size,
    ],
)
def test_a_launcher_that_needs_a_real_gpu_is_not_blamed(launcher):
    with pytest.raises(NotEmulated):
        launcher()
    assert not hasattr(torch.cuda.get_device_properties(0), "gcnArchName")


def test_a_launcher_that_keeps_its_binaries_shows_its_switch_and_still_works_afterwards():
    binaries = {}

    def launch(rows, out):
        warps = 8 if rows <= 4 else 1
        if warps not in binaries:
            binaries[warps] = _row_sums[(rows,)](X, out, 256, num_warps=warps)
        else:
            binaries[warps][(rows, 1, 1)](X, out, 256)

    out = torch.zeros(8)
    assert 5 in switches(lambda rows: launch(rows, out), range(1, 9)) and not out.any()
    assert 5 in switches(lambda rows: launch(rows, out), range(1, 9))
    launch(8, out)
    assert torch.equal(out, row_sums(X, num_warps=1))


def test_the_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match=r"TRITON_INTERPRET is set.*Unset it"):
        samebits.emulate("h100")
