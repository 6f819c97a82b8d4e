"""The statistics, on made-up errors whose truth is known."""

import numpy as np
import pytest
import torch

from samebits._diagnose.judge.judge import Quotient, judge, quotient
from samebits._diagnose.judge.oracle import Block
from samebits._diagnose.judge.scoring import Rows, score
from samebits._hf.paths import Text


def rows_with(factor=lambda rows: 1.0, sequences=8, steps=48, seed=0):
    """Errors as of five candidates, in rows and sequences of unequal sensitivity."""
    draw = np.random.default_rng(seed)
    sequence, step = np.divmod(np.arange(sequences * steps), steps)
    scale = 0.05 * draw.lognormal(0, 0.3, sequences)[sequence] * draw.lognormal(0, 0.4, len(step))
    noise = np.sqrt(draw.chisquare(4, (len(step), 3)) / 4) * scale[:, None]
    zero = np.zeros(len(step))
    position = step + 5 + 3 * sequence
    errors, gaps = (noise[:, 0], noise[:, 1:], zero, scale), (zero.copy(), zero)
    rows = Rows(sequence, step, position, *errors, *gaps, np.zeros((len(step), 4, 4)))
    rows.error[:] *= factor(rows)
    return rows


@pytest.mark.parametrize(("sequences", "steps"), [(1, 2), (1, 24), (2, 9), (1, 64), (8, 48)])
def test_honest_error_is_never_a_fault(sequences, steps):
    for seed in range(100):
        rows = rows_with(lambda rows: 1.3, sequences, steps, seed)
        assert judge(rows, "bf16").verdict != "fault", seed


def test_the_interval_covers_the_truth():
    judged = [judge(rows_with(lambda rows: 3, seed=seed), "bf16").ratio for seed in range(200)]
    assert 0.88 <= np.mean([ratio.low < 3 < ratio.high for ratio in judged]) < 1


def test_student_quantiles_match_the_table():
    for confidence, freedom, value in ((0.95, 7, 2.365), (0.999, 7, 5.408), (0.95, 100, 1.984)):
        assert Quotient(0, 1, freedom + 1).margin(confidence) == pytest.approx(value, rel=1e-3)
    assert quotient(np.ones(2), np.ones(2), np.arange(2)).estimate().low is None


@pytest.mark.parametrize(
    ("factor", "dtype", "verdict"),
    [
        (0.3, "bf16", "rounding"),
        (1.0, "bf16", "rounding"),
        (1.7, "bf16", "inconclusive"),
        (2.6, "bf16", "fault"),
        (2.6, "fp32", "rounding"),
        (100, "fp32", "fault"),
    ],
)
def test_verdicts_by_ratio(factor, dtype, verdict):
    assert judge(rows_with(lambda rows: factor), dtype).verdict == verdict


def test_thin_evidence_is_inconclusive():
    assert judge(rows_with(sequences=1, steps=31), "fp32").verdict == "inconclusive"
    assert judge(rows_with().tokens_only(), "fp32").verdict == "inconclusive"
    mostly_missing = rows_with(lambda rows: np.where(rows.step < 20, 1, np.nan))
    assert judge(mostly_missing, "fp32").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("where", "step", "position", "kind"),
    [
        (lambda rows: rows.step >= 0, 0, None, "every_step"),
        (lambda rows: rows.step >= 1, 1, None, "decoding_only"),
        (lambda rows: rows.step >= 20, 20, None, "along_the_way"),
        (lambda rows: rows.position >= 40, 14, 40, "one_length"),
        (lambda rows: rows.sequence == 3, 0, None, "some_requests"),
        (lambda rows: (rows.sequence == 3) & (rows.step == 9), 9, None, "single_steps"),
    ],
)
def test_where_a_fault_starts_and_its_kind(where, step, position, kind):
    judged = judge(rows_with(lambda rows: np.where(where(rows), 40, 1)), "bf16")
    assert (judged.verdict, judged.onset.step, judged.onset.position) == ("fault", step, position)
    assert judged.kind.kind == kind


def test_the_prefill_is_called_right_only_if_step_0_shows_that():
    rows = rows_with(lambda rows: np.where(rows.step > 0, 40, np.where(rows.sequence == 2, 7, 0.6)))
    assert judge(rows, "bf16").onset.step == 0


def test_a_mixture_of_experts_is_accused_only_of_an_error_that_is_everywhere():
    rerouted = rows_with(lambda rows: np.where((rows.sequence < 3) & (rows.step > 9), 40, 1))
    rerouted.logit_gap[20] = 3
    assert judge(rerouted, "bf16", is_moe=True).verdict == "inconclusive"
    assert judge(rows_with(lambda rows: 40), "bf16", is_moe=True).verdict == "fault"


def test_a_constant_is_no_error_but_a_nan_is():
    oracle = torch.randn(40, 50, generator=torch.Generator().manual_seed(0)) * 4
    honest = oracle.bfloat16()

    def verdict(logits):
        block = Block(0, Text([1, 2, 3], []), 0, oracle, [honest], {})
        return judge(score(logits, block, 0), "bf16").verdict

    shifted = honest.float() + torch.arange(40.0)[:, None]
    assert verdict(shifted) == "rounding"
    shifted[7, 3] = torch.nan
    assert verdict(shifted) == "fault"
