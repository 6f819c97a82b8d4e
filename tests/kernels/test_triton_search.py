"""The tuner's decisions and its table, on a made-up GPU whose bits and times are given."""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from samebits_kernels import triton as kernels
from samebits_kernels.triton import _table
from samebits_kernels.triton._configs import MatmulConfig, default_matmul_config
from samebits_kernels.triton._device import Device
from samebits_kernels.triton._tuning.search import TuningError, tune, tune_into

SCRIPT = Path(__file__).parents[2] / "scripts" / "tune"
DEFAULT = MatmulConfig(512, False, 128, 128, 64, 8, 3)
SHORT, TALL, OTHER = (replace(DEFAULT, block_m=rows) for rows in (16, 256, 32))


@dataclass
class Behaviour:
    bits: tuple[float, ...]  # one for each way of probing
    seconds: dict[int, float]
    answer: float = 1.0
    error: Exception | None = None


@dataclass
class MadeUp:
    others: dict[MatmulConfig, Behaviour]
    usual: Behaviour = field(default_factory=lambda: Behaviour((1,), {1: 10, 512: 10}))
    key: str = "matmul made-up"
    sizes = (1, 512)

    def of(self, config):
        return self.others.get(config, self.usual)

    def default(self, size):
        return DEFAULT

    def candidates(self):
        return {config: list(behaviour.seconds) for config, behaviour in self.others.items()}

    def probe(self, config):
        if self.of(config).error:
            raise self.of(config).error
        return [torch.tensor([bits], dtype=torch.bfloat16) for bits in self.of(config).bits]

    def sample(self, config):
        return torch.tensor([self.of(config).answer], dtype=torch.bfloat16)

    def workloads(self, config, size):
        return [lambda: self.of(config).seconds[size]]


def timer(run):
    return run()


def chosen(problem):
    return [choice.config for choice in tune(problem, timer).choices]


def test_tiles_with_the_same_bits_share_the_sizes():
    others = {SHORT: Behaviour((1,), {1: 2}), TALL: Behaviour((1,), {1: 30, 512: 8})}
    assert chosen(MadeUp(others)) == [SHORT, TALL]


@pytest.mark.parametrize("bits", [2.0, -0.0])
def test_a_faster_tile_with_other_bits_is_not_mixed_in(bits):
    usual = Behaviour((0.0,), {1: 10, 512: 10})
    others = {SHORT: Behaviour((bits,), {1: 1}), OTHER: Behaviour((bits,), {1: 5, 512: 200})}
    assert chosen(MadeUp(others, usual)) == [DEFAULT, DEFAULT]


def test_another_group_wins_as_a_whole():
    others = {SHORT: Behaviour((2,), {1: 1}), OTHER: Behaviour((2,), {1: 5, 512: 20})}
    assert chosen(MadeUp(others)) == [SHORT, OTHER]


def test_a_group_must_serve_every_size():
    assert chosen(MadeUp({SHORT: Behaviour((2,), {1: 0.001})})) == [DEFAULT, DEFAULT]


@pytest.mark.parametrize(
    ("flaw", "why"),
    [
        ({"bits": (2, 3)}, "disagreed with itself"),
        ({"bits": (torch.nan,)}, "disagreed with itself"),
        ({"answer": 0.9}, "gave a wrong answer"),
        ({"answer": torch.nan}, "gave a wrong answer"),
        ({"error": OutOfResources(2, 1, "shared memory")}, "did not build or fit"),
        ({"error": RuntimeError("PassManager::run failed")}, "did not build or fit"),
    ],
)
def test_a_flawed_configuration_is_rejected_however_fast(flaw, why):
    flawed = replace(Behaviour((2,), {1: 1, 512: 1}), **flaw)
    outcome = tune(MadeUp({SHORT: flawed}), timer)
    assert [choice.config for choice in outcome.choices] == [DEFAULT, DEFAULT]
    assert outcome.rejected == {why: 1}


@pytest.mark.parametrize("threads", [1, 2])
def test_out_of_time_the_defaults_stay_and_the_rest_is_counted(threads):
    slow = Behaviour((1,), {1: 99})
    problem = MadeUp({OTHER: slow, TALL: slow, SHORT: Behaviour((1,), {1: 2})})
    cut, whole = (tune(problem, timer, deadline=end, threads=threads) for end in (0, 1e99))
    assert [choice.config for choice in cut.choices] == [DEFAULT, DEFAULT]
    assert cut.rejected == {"not tried for lack of time": 4 - threads}
    assert (whole.choices[0].config, whole.rejected) == (SHORT, {})


def test_a_cuda_fault_ends_the_sweep():
    fault = Behaviour((1,), {1: 1}, error=RuntimeError("an illegal memory access"))
    with pytest.raises(RuntimeError, match="illegal"):
        chosen(MadeUp({SHORT: fault}))


def test_a_probe_that_cannot_tell_two_orders_apart_is_not_trusted():
    with pytest.raises(TuningError, match="blind"):
        chosen(MadeUp({replace(DEFAULT, split=1024): Behaviour((1,), {1: 1})}))


def test_defaults_that_disagree_are_reported():
    problem = MadeUp({SHORT: Behaviour((2,), {1: 1})})
    problem.default = {1: SHORT, 512: DEFAULT}.get
    with pytest.raises(TuningError, match="defaults for two sizes"):
        chosen(problem)


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    monkeypatch.setenv(_table.DIRECTORY_VARIABLE, str(tmp_path))
    _table._installed.cache_clear()
    yield tmp_path / _table.file_name("Made-up GPU")
    _table._installed.cache_clear()


def test_entries_accumulate_and_one_failure_costs_only_its_own(table_path, capsys):
    first = partial(MadeUp, {SHORT: Behaviour((1,), {1: 2.5})}, key="matmul first")
    broken = partial(MadeUp, {}, Behaviour((1, 2), {}), key="matmul broken")
    assert tune_into(table_path, [first], timer) == 0
    assert tune_into(table_path, [broken, partial(MadeUp, {}, key="matmul last")], timer) == 1
    assert list(_table.read(table_path)) == ["matmul first", "matmul last"]
    report = capsys.readouterr().out
    assert "matmul first: 2.00× the default's speed" in report
    assert "Not tuned. matmul broken" in report

    served = [_table.tuned_config("Made-up GPU", "matmul first", m) for m in (1, 2, 512, 10**6)]
    assert served == [SHORT, DEFAULT, DEFAULT, DEFAULT]
    assert _table.tuned_config("Made-up GPU", "matmul broken", 1) is None
    assert _table.tuned_config("Another GPU", "matmul first", 1) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda table: table.update(format=2),
        lambda table: table.update(entries=[]),
        lambda table: table["entries"]["matmul x"].clear(),
        lambda table: table["entries"]["matmul x"][0]["config"].update(split=1024),
        lambda table: table["entries"]["matmul x"][0]["config"].update(block_k=1024),
        lambda table: table["entries"]["matmul x"][0]["config"].pop("warps"),
    ],
)
def test_a_damaged_table_is_refused(table_path, damage):
    choices = [_table.Choice(1, SHORT, 1.0), _table.Choice(2, TALL, 1.0)]
    _table.write(table_path, {"matmul x": choices})
    document = json.loads(table_path.read_text())
    damage(document)
    table_path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="not a valid tuning table"):
        _table.tuned_config("Made-up GPU", "matmul x", 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("n", "k"), [(192, 576), (4096, 14336), (14336, 4096), (128256, 4096)])
def test_no_batch_size_changes_a_defaults_order_or_instruction(n, k, dtype):
    orders = set()
    for device in (Device("a", 80, 108), Device("h", 90, 132), Device("b", 100, 148)):
        configs = {default_matmul_config(m, n, k, dtype, device) for m in (*range(1, 600), 2**20)}
        assert len({(c.block_n, c.block_k) for c in configs}) == 1
        assert device.has_short_mma or len({c.block_m // c.warps for c in configs}) == 1
        assert device.capability != 100 or len({c.block_m for c in configs}) == 1
        orders |= {config.order for config in configs}
    assert len(orders) == 1


def test_hopper_takes_shorter_tiles_where_they_fill_its_waves():
    hopper = Device("h", 90, 132)
    qkv = {
        m: default_matmul_config(m, 6144, 4096, torch.bfloat16, hopper) for m in (256, 320, 8192)
    }
    assert [config.block_m for config in qkv.values()] == [128, 64, 128]


def test_tensors_on_a_cpu_are_refused():
    with pytest.raises(ValueError, match="NVIDIA GPU"):
        kernels.softmax(torch.zeros(1, 4))


def test_the_script_tunes_each_of_a_models_shapes():
    list_problems = runpy.run_path(str(SCRIPT))["list_problems"]
    shapes = [problem.args[:-2] for problem in list_problems("llama-3-8b", "bf16", None)]
    weights = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
    assert shapes == [*weights, (32, 8, 128)]
    assert [problem.args[:-2] for problem in list_problems("llama-3-8b", "fp8", None)] == weights


def test_the_script_needs_a_gpu(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPT, "--out", tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("scripts/tune: tuning needs a CUDA GPU")
    assert not list(tmp_path.iterdir())
