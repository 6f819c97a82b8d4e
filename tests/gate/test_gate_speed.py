import random

import pytest
from msgspec.structs import replace

from made_records import record, timings
from samebits._gate import review
from samebits._report.gate.changes import sentence
from samebits._report.gate.summary import remarks

OPS = ("matmul", "softmax", "log_softmax", "rmsnorm", "attention", "verify")


def made_run(noise=0.0, seed=0, slower=None, env=None, **fields):
    """`noise` changes the machine's speed from case to case. `slower` maps (op, kernel) to ×."""
    draw, slower, records = random.Random(seed).lognormvariate, slower or {}, []
    for op in OPS:
        for kernel in ("torch", "portable"):
            machine, factor = draw(0, noise), slower.get((op, kernel), 1)
            ratio = slower.get((op, "torch"), 1) / factor / 2
            measured = [
                replace(
                    timing,
                    seconds=timing.seconds * draw(0, noise / 3),
                    vs_torch=1.0 if kernel == "torch" else ratio * draw(0, noise / 4),
                )
                for timing in timings(1e-3 * machine * factor, **fields)
            ]
            records.append(record(kernel, op, timings=tuple(measured), env=env))
    return records


def compare(old, new):
    return review.compare([old], [replace(made, run="the-change") for made in new])


def failures(old, new):
    return compare(old, new).of_kind("regression")


def failing(old, new):
    return {(change.record.op, change.record.kernel) for change in failures(old, new)}


def test_a_machine_whose_speed_wanders_passes():
    assert not any(failing(made_run(0.2, seed), made_run(0.2, seed + 1)) for seed in range(100))


@pytest.mark.parametrize("kernel", ["portable", "torch"])
@pytest.mark.parametrize("seed", range(5))
def test_twice_the_time_is_caught_in_noise_and_pinned_on_the_right_kernel(kernel, seed):
    new = made_run(0.1, seed + 1, {("softmax", kernel): 2})
    assert failing(made_run(0.1, seed), new) == {("softmax", kernel)}


@pytest.mark.parametrize("kernel", ["portable", "torch"])
def test_a_kernel_that_got_faster_does_not_make_its_rival_slower(kernel):
    comparison = compare(made_run(0.05), made_run(0.05, 1, {("softmax", kernel): 0.4}))
    assert [(c.kind, c.record.kernel) for c in comparison.changes] == [("improvement", kernel)]
    assert "× faster" in sentence(comparison.changes[0])


def test_everything_slowing_together_is_caught_although_no_ratio_moves():
    slower = {(op, kernel): 2.5 for op in OPS for kernel in ("torch", "portable")}
    assert failing(made_run(0.03), made_run(0.03, 1, slower)) == set(slower)


def test_many_slow_downs_are_not_taken_for_noise():
    slower = {(op, "portable"): 2 for op in OPS}
    assert failing(made_run(0.05), made_run(0.05, 1, slower)) == set(slower)


def test_a_slow_down_is_found_among_more_cases_than_the_noise_is_estimated_from():
    def large(seed, slower=None):
        runs = (made_run(0.1, seed + k, slower if k == 19 else None) for k in range(20))
        return [replace(r, case=f"{r.case},run={k}") for k, run in enumerate(runs) for r in run]

    for kernel in ("torch", "portable"):
        [change] = failures(large(0), large(100, {("softmax", kernel): 2}))
        assert change.record.case == f"softmax/{kernel}/bf16/k=8,n=8,run=19"


def test_one_slow_workload_is_enough():
    *rest, prefill = timings()
    slow = replace(prefill, seconds=prefill.seconds * 2, vs_torch=0.25)
    [change] = failures([record()], [record(timings=(*rest, slow))])
    assert sentence(change) == "prefill M=256 is 2.00× slower (16 ms → 32 ms)"


def test_a_gpu_is_held_to_a_finer_limit_than_a_cpu():
    for env, expected in [({"device_type": "cuda"}, 1), ({}, 0)]:
        new = made_run(0.005, 1, {("matmul", "portable"): 1.2}, env)
        assert len(failing(made_run(0.005, env=env), new)) == expected


def test_graph_replay_is_judged_in_place_of_the_hosts_launches():
    def timed(seconds, graph):
        graphs = timings(seconds, 1e-3 / seconds, graph_seconds=graph, graph_vs_torch=1e-5 / graph)
        return [record(timings=graphs, env={"device_type": "cuda"})]

    assert not failing(timed(1e-3, 1e-5), timed(3e-3, 1e-5))
    assert failing(timed(1e-3, 1e-5), timed(1e-3, 2e-5))


@pytest.mark.parametrize(
    ("times", "fields", "fails"),
    [
        (2, {}, True),
        (2, {"waited": None}, True),
        (1.6, {"waited": 0.19}, False),
        (3, {"waited": 0.19}, True),
        (500, {"disturbed": True}, False),
        (2, {"spread": 2.0, "samples": 5}, False),
    ],
)
def test_waiting_for_a_cpu_and_a_wide_spread_excuse_what_they_can(times, fields, fails):
    new = record(timings=timings(1e-3 * times, 0.5 / times, **fields))
    assert bool(failing([record()], [new])) == fails


def test_a_disturbed_night_is_not_judged_and_hides_no_later_slow_down():
    busy = [record(day=2, timings=timings(9.0, None, disturbed=True))]
    assert "disturbed 4 of 4 timings" in " ".join(remarks(compare([record()], busy)))
    for seconds, kinds in [(1e-3, []), (3e-3, ["regression"])]:
        tonight = [record(day=3, timings=timings(seconds, 5e-4 / seconds))]
        assert [c.kind for c in review.compare([[record()], busy], tonight).changes] == kinds


def test_waiting_excuses_nothing_in_a_call_too_short_to_have_been_interrupted():
    new = record(timings=timings(2e-5, 0.25, waited=0.19))
    assert failing([record(timings=timings(1e-5))], [new])


def test_a_time_that_was_taken_once_has_no_measured_noise_and_is_not_judged():
    assert not failing([record()], [record(timings=timings(9.0, 0.001, samples=1))])


@pytest.mark.parametrize("odd", [0.0, -1.0, 5e-324, 1e308])
@pytest.mark.parametrize("field", ["seconds", "spread", "vs_torch", "graph_seconds", "waited"])
def test_absurd_figures_cause_no_crash(field, odd):
    strange = [record(timings=tuple(replace(timing, **{field: odd}) for timing in timings()))]
    assert compare([record()], strange).cases == compare(strange, [record()]).cases == 1
    assert not failures(strange, strange)
