import json

import pytest
import torch
import transformers
from model_commands import commands, diagnoses  # noqa: F401
from transformers.models.llama import modeling_llama

from samebits._core.bits import same_bits
from samebits._core.suites.model_checks import MODEL_CHECKS as CHECKS
from samebits._diagnose.model import library_paths
from samebits._diagnose.model.tally import Departure, Tally
from samebits._hf import paths
from tiny_models import TEXTS, VOCABULARY, generated, random_ids, tiny_model

# ruff: noqa: F811


def test_stock_differs_by_rounding_and_invariant_does_not(commands):
    path = commands.save("llama")
    status, text, stock = commands.model(path, "--dtype", "bf16")
    assert status == 0
    assert (stock.op, stock.kernel, stock.dtype, stock.claims) == ("model", "torch", "bf16", ())
    assert list(stock.checks) == list(CHECKS)
    assert set(diagnoses(stock).values()) <= {"rounding", "identical"}
    assert diagnoses(stock)["backend"] == "rounding"
    assert "by rounding alone" in text
    # The prefill that `chain` shares with plain decoding is not counted.
    cache, chain = (stock.checks[name].decoding for name in ("cache", "chain"))
    assert [schedule.rows for schedule in chain.schedules] == [14, 8, 8, 8, 8, 8]
    grid = [(size, padding) for size in (1, 2, 5) for padding in (0, 5)]
    assert [(schedule.batch, schedule.padding) for schedule in cache.schedules] == grid
    assert (cache.rows, stock.checks["cache"].compared) == (56, 56 * VOCABULARY)
    assert f"{stock.env.cpu_capability}; samebits" in text
    assert f"transformers {transformers.__version__}" in text

    status, text, record = commands.model(path, "--dtype", "bf16", "--invariant")
    assert (status, record.claims, record.accurate) == (0, tuple(CHECKS), True)
    assert set(diagnoses(record).values()) == {"identical"}
    assert record.max_logit_drift == 0
    assert "drafts accepted; p/q is exactly 1" in text
    assert commands.run("show", commands.out)[0] == 0


@pytest.mark.parametrize(
    ("kind", "dtype", "checks", "skipped"),
    [
        ("mixtral", "bf16", "cache,batch,tree", []),
        ("gemma2", "fp16", "chunk,tree", []),
        ("bloom", "fp32", "batch,tree,backend", ["tree", "backend"]),
        ("mamba", "fp32", "cache,batch,chain,draft", ["chain", "draft"]),
    ],
)
def test_no_honest_path_is_a_fault(commands, kind, dtype, checks, skipped):
    status, _, record = commands.model(commands.save(kind), "--dtype", dtype, "--check", checks)
    result = diagnoses(record)
    assert [name for name in result if result[name] not in ("rounding", "identical")] == skipped
    assert status == 0


def test_invariant_fails_on_what_it_cannot_cover(commands):
    status, text, record = commands.model(commands.save("mamba"), "--invariant", "--check", "cache")
    assert (status, record.claims, bool(record.uncovered)) == (1, (), True)
    assert text.startswith("Not invariant: samebits.invariant refuses this model")
    _, text = commands.run("locate", commands.folder / "mamba", "--tokens", 3)
    assert "samebits.invariant is no cure" in text and "use samebits.invariant" not in text


def test_a_drift_that_fp32_does_not_shrink_is_not_rounding(commands, monkeypatch):
    stock = modeling_llama.LlamaMLP.forward

    def forward(self, x):  # rounds to bf16 in one of two ways, whatever the model's dtype
        y = stock(self, x)
        return (y * 3).bfloat16().to(y.dtype) / 3 if x.shape[1] == 1 else y.bfloat16().to(y.dtype)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    status, _, record = commands.model(
        commands.save("llama"), "--dtype", "bf16", "--check", "cache"
    )
    assert (status, diagnoses(record)) == (1, {"cache": "fault"})


def plant(monkeypatch, change):
    """`change` rewrites the positions from which rotary angles are computed."""
    stock = modeling_llama.LlamaRotaryEmbedding.forward

    def forward(self, x, position_ids):
        return stock(self, x, change(position_ids, x.dtype))

    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", forward)


def when_verifying(shift, beyond=0):
    def change(positions, _):
        return positions + shift * (positions.shape[1] > 1 and int(positions[0, 0]) > beyond)

    return change


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (when_verifying(1), []),
        (when_verifying(0.002), []),  # lost in bf16's rounding, so the re-run must find it
        (when_verifying(1, beyond=200), []),  # only the long context reaches it
        (when_verifying(1, beyond=200), ["--invariant"]),
    ],
    ids=["gross", "faint", "late", "late-invariant"],
)
def test_a_fault_is_pinned_on_its_check(commands, monkeypatch, change, flags):
    plant(monkeypatch, change)
    words = ["--dtype", "bf16", "--check", "cache,chain", *flags]
    status, text, record = commands.model(commands.save("llama"), *words)
    assert (status, diagnoses(record)["chain"]) == (1, "fault")
    assert diagnoses(record)["cache"] in ("rounding", "identical")
    assert text.startswith("Fault in chain")


def test_quick_skips_the_long_runs_and_says_so(commands, monkeypatch):
    plant(monkeypatch, when_verifying(1, beyond=200))
    path = commands.save("llama")
    status, text, record = commands.model(path, "--check", "chain", "--quick", tokens=16)
    assert (status, record.sweep) == (0, {"quick": True})
    assert "--quick skipped the re-run in fp32 and the long context" in text


def test_a_fault_in_plain_decoding_shows_against_one_pass(commands, monkeypatch):
    plant(monkeypatch, lambda positions, _: positions + (positions.shape[1] == 1))
    status, _, record = commands.model(commands.save("llama"), "--check", "cache")
    assert (status, record.accurate, diagnoses(record)) == (1, False, {"cache": "fault"})
    assert record.checks["cache"].evidence.startswith("plain decoding: ")


def test_positions_held_in_the_models_dtype_are_a_fault(commands, monkeypatch):
    plant(monkeypatch, lambda positions, dtype: positions.to(dtype))
    path = commands.save("llama", max_position_embeddings=1024)
    status, _, record = commands.model(path, "--dtype", "bf16", "--check", "cache")
    assert status == 1
    assert "too little precision" in record.checks["cache"].evidence


def test_logits_that_are_not_finite_are_an_error(commands, monkeypatch):
    plant(monkeypatch, lambda positions, _: positions * torch.nan)
    status, _, record = commands.model(commands.save("llama"))
    assert (status, record.status) == (1, "error")
    assert "NaN" in record.reason


def test_a_run_that_compares_nothing_is_inconclusive(commands):
    status, text, _ = commands.model(commands.save("llama"), "--check", "chain", tokens=1)
    assert (status, text.split(".")[0]) == (3, "Inconclusive: no check could be made")


def test_the_figures_of_a_flip_and_a_tie():
    tally, row = Tally(), torch.tensor([1.0, 1.0, 0.0])
    tally.compare(row, row.clone(), text=0, step=0, position=5)
    assert not tally.differs
    tally.compare(row, torch.tensor([1.0, 1.5, 0.0]), text=0, step=1, position=6)
    assert tally.differs
    tally.compare(torch.tensor([2.0, 1.75, 0.0]), torch.tensor([2.0, 2.25, 0.0]), 0, 2, 7)
    assert (tally.rows, tally.identical_rows, tally.difference.max_abs) == (3, 1, 0.5)
    assert [(flip.position, flip.margin) for flip in tally.flips] == [(6, 0.0), (7, 0.25)]
    assert tally.departures == {0: Departure(step=1, token=1, margin=0.0)}

    tally = Tally()
    q, p = torch.tensor([0.6, 0.4]).log(), torch.tensor([0.45, 0.55]).log()
    tally.compare(q, p, 0, 0, 0)
    tally.verify(q, p)
    result = tally.drafting()
    assert tally.max_kl == pytest.approx(0.045228, abs=1e-6)
    assert (result.drafted, result.accepted) == (1, 0)
    assert (result.max_ratio_error, result.acceptance_lost) == pytest.approx((0.25, 0.15))


@pytest.mark.parametrize("busy", [False, True])
def test_a_busy_machine_gives_no_speeds(commands, monkeypatch, busy):
    monkeypatch.setattr("samebits._core.busy.Watch.read", lambda _: (0.0, busy))
    _, text, record = commands.model(commands.save("llama"), "--check", "cache", "--quick")
    assert [timing.disturbed for timing in record.timings] == [busy, busy]
    assert ("machine was busy" in text, "plain decoding gives" in text) == (busy, not busy)


def test_held_to_its_own_text_generate_is_unchanged():
    model, prompt = tiny_model("llama"), random_ids(5) * 3
    free = generated(model, prompt, 12, prompt_lookup_num_tokens=4, max_matching_ngram_size=3)
    text = paths.Text(prompt, free.argmax(1).tolist())
    assert same_bits(torch.stack([row.logits for row in library_paths.ngram(model, [text])]), free)
    plain = torch.stack([logits for _, logits in paths.greedy(model, prompt, 12)])
    assert same_bits(plain, generated(model, prompt, 12))
    assert not same_bits(plain, free)


@pytest.mark.parametrize("check", ["chunk", "batch", "chain", "tree", "ngram", "draft"])
def test_a_learned_position_table_may_be_filled_to_its_end(check):
    text = TEXTS[0]
    model = tiny_model("gpt2", n_positions=len(text.fed))
    rows = [row.logits for row in library_paths.paths_of(check)[0](model, [text])]
    expected = [row.logits for row in paths.no_cache(model, [text])]
    torch.testing.assert_close(rows, expected, atol=3e-5, rtol=0)


def test_positions_past_a_table_are_refused_and_past_rotary_training_warned_of(commands):
    commands.prompts.write_text(json.dumps({"prompt_token_ids": random_ids(30)}))
    words = ["--prompts", commands.prompts, "--tokens", 4, "--check", "cache"]
    status, text = commands.run("model", commands.save("gpt2", n_positions=32), *words)
    assert status == 2
    assert "needs 33 positions, but the position table" in text
    status, text = commands.run("model", commands.save("llama", max_position_embeddings=32), *words)
    assert status == 0
    assert "warning: prompt 1, with 30 tokens and 4 new ones, needs 33 positions" in text
