"""Faults that `model` must not pass, and causes that it names only on evidence."""

import pytest
import torch
from model_commands import commands, diagnoses  # noqa: F401
from transformers.models.llama import modeling_llama
from transformers.models.mamba import modeling_mamba
from transformers.models.mixtral import modeling_mixtral

from samebits._hf.session import Session

# ruff: noqa: F811


def around(monkeypatch, before=lambda inputs: None, after=lambda logits, inputs: None):
    """Both change their first argument in place, at each call of a Llama."""
    stock = modeling_llama.LlamaModel.forward

    def forward(self, **inputs):
        before(inputs)
        output = stock(self, **inputs)
        after(output.last_hidden_state, inputs)
        return output

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", forward)


def padded(inputs):
    return inputs["attention_mask"] is not None and not inputs["attention_mask"].all()


def verifying(inputs):
    return inputs["input_ids"].shape[1] > 1 and int(inputs["position_ids"][-1, 0]) > 0


@pytest.mark.parametrize(
    ("flags", "when", "value"),
    [
        (["--dtype", "fp16", "--quick"], verifying, torch.nan),
        (["--invariant", "--quick"], verifying, torch.inf),
        ([], lambda inputs: verifying(inputs) and inputs["position_ids"].max() > 200, torch.nan),
    ],
    ids=["stock", "invariant", "late"],
)
def test_logits_that_are_not_finite_are_a_fault(commands, monkeypatch, flags, when, value):
    around(monkeypatch, after=lambda x, inputs: when(inputs) and x[:, 1].fill_(value))
    status, text, record = commands.model(commands.save("llama"), "--check", "chain", *flags)
    assert (status, diagnoses(record)) == (1, {"chain": "fault"})
    assert "NaN or infinite logits" in record.checks["chain"].evidence
    assert "Likely kind" not in text
    assert "chain: fault: " in commands.run("show", commands.out)[1]
    assert ("not finite" in text) == bool(flags)


@pytest.mark.parametrize(("masked", "status"), [(torch.float16, 1), (None, 0)])
def test_minus_infinity_passes_only_where_the_oracle_has_it(commands, monkeypatch, masked, status):
    stock = Session.feed

    def feed(self, *args, **kwargs):
        logits = stock(self, *args, **kwargs)
        if masked in (None, logits.dtype):
            logits[..., 0] = -torch.inf
        return logits

    monkeypatch.setattr(Session, "feed", feed)
    words = ["--dtype", "fp16", "--check", "cache", "--quick"]
    result, text, _ = commands.model(commands.save("llama"), *words, tokens=16)
    assert result == status
    assert ("NaN or infinite" if status else "logits that are -inf in a wider dtype too") in text


@pytest.mark.parametrize(("flags", "beyond"), [(["--invariant", "--quick"], 0), ([], 200)])
def test_a_crash_is_no_skip(commands, monkeypatch, flags, beyond):
    def before(inputs):
        if verifying(inputs) and inputs["position_ids"].max() > beyond:
            raise NotImplementedError("no such kernel")

    around(monkeypatch, before)
    status, text, record = commands.model(commands.save("llama"), "--check", "cache,chain", *flags)
    assert (status, record.status, list(record.checks)) == (1, "error", ["cache"])
    assert text.startswith("Crash in chain.")
    assert "no such kernel" in record.reason
    assert "in before" in record.traceback


def ignore_a_lone_mask(inputs):
    if padded(inputs) and len(inputs["input_ids"]) == 1:
        inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])


def count_slots_when_decoding(inputs):
    if padded(inputs) and verifying(inputs):
        slots = torch.arange(inputs["attention_mask"].shape[1])
        inputs["position_ids"] = slots[None, -inputs["input_ids"].shape[1] :]


def mix_rows_without_padding(x, inputs):
    if len(x) > 2 and not padded(inputs):
        x += 0.1 * x[:1]


@pytest.mark.parametrize(
    ("fault", "check", "said", "options"),
    [
        (
            {"before": ignore_a_lone_mask},
            "cache",
            "only at batch size 1 with padding. Likely kind: padding that is not masked",
            "--batch 1 --padding 5",
        ),
        (
            {"before": count_slots_when_decoding},
            "chain",
            "only with padding. Likely kind: wrong positions under padding",
            "--batch 1 --padding 5",
        ),
        (
            {"after": mix_rows_without_padding},
            "chunk",
            "only from batch size 5 without padding. Likely kind: a leak between sequences",
            "--batch 5 --padding 0",
        ),
    ],
    ids=["mask", "positions", "neighbours"],
)
def test_batch_size_and_padding_vary_apart(commands, monkeypatch, fault, check, said, options):
    around(monkeypatch, **fault)
    words = ["--check", check, "--dtype", "bf16", "--quick"]
    status, text, record = commands.model(commands.save("llama"), *words)
    assert (status, record.reason) == (1, None)
    assert said in record.checks[check].evidence
    assert f"--check {check} {options}" in text


def test_rejected_drafts_that_stay_in_the_cache(commands, monkeypatch):
    stock = Session.retain

    def retain(self, slots):
        stock(self, [*slots[:-1], self.length - self.batching.padding - 1])

    monkeypatch.setattr(Session, "retain", retain)
    _, _, record = commands.model(commands.save("llama"), "--check", "chain", "--quick")
    assert "Likely kind: rejected drafts" in record.checks["chain"].evidence


@pytest.mark.parametrize("lost", [True, False])
def test_a_lost_recurrent_state_is_named_only_if_it_is_lost(commands, monkeypatch, lost):
    stock = modeling_mamba.MambaModel.forward

    def forward(self, *args, **inputs):
        cache = next((x for x in (*args, *inputs.values()) if hasattr(x, "layers")), None)
        for layer in cache.layers if cache is not None else ():
            states = layer.recurrent_states
            for state in states.values() if isinstance(states, dict) else [states]:
                state.mul_(0 if lost else 0.5)
        return stock(self, *args, **inputs)

    monkeypatch.setattr(modeling_mamba.MambaModel, "forward", forward)
    status, _, record = commands.model(commands.save("mamba"), "--check", "cache", "--quick")
    assert record.reason is None
    evidence = record.checks["cache"].evidence
    assert (status, evidence.startswith("plain decoding")) == (1, True)
    assert ("Likely kind: a lost recurrent state" in evidence) == ("Likely" in evidence) == lost


def test_rerouted_experts_are_named_when_the_router_is_to_blame(commands, monkeypatch):
    stock = modeling_mixtral.MixtralTopKRouter.forward

    def forward(self, x):
        logits, weights, experts = stock(self, x)
        return logits, weights, (experts + (len(x) in (3, 4, 5))) % 4

    monkeypatch.setattr(modeling_mixtral.MixtralTopKRouter, "forward", forward)
    _, _, record = commands.model(commands.save("mixtral"), "--check", "chain", "--quick")
    assert diagnoses(record) == {"chain": "fault"}
    assert "Likely kind: rerouted experts" in record.checks["chain"].evidence


def test_experts_do_not_excuse_a_fault_that_comes_before_the_router(commands, monkeypatch):
    stock = modeling_mixtral.MixtralModel.forward

    def forward(self, **inputs):
        ignore_a_lone_mask(inputs)
        return stock(self, **inputs)

    monkeypatch.setattr(modeling_mixtral.MixtralModel, "forward", forward)
    status, _, record = commands.model(commands.save("mixtral"), "--check", "cache", "--quick")
    assert status == 1
    assert "Likely kind: padding that is not masked" in record.checks["cache"].evidence
