"""A replayed layer has the bits of a full pass, and notices whatever its Python would have."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache
from transformers.models.llama import modeling_llama as llama

import samebits
from samebits._core.bits import same_bits
from samebits._hf.session import cache_argument
from samebits._invariant import decoding
from samebits_kernels.cpu._graph import Graph
from tiny_models import ARCHITECTURES, HYBRIDS, random_ids, tiny_model

IDS = torch.tensor([random_ids(12, seed) for seed in range(2)])
TYPES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
# The sum of three experts has an order, where that of two has none.
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
SIZES = {
    "mixtral": EXPERTS,
    "qwen3_moe": ARCHITECTURES["llama"] | EXPERTS | {"num_experts": 5},
    "qwen3_5_moe_text": HYBRIDS["qwen3_next"],
    "nemotron_h": EXPERTS
    | {
        "layers_block_type": ["mamba", "attention", "moe"],
        "n_routed_experts": 5,
        "moe_shared_expert_intermediate_size": 24,
    },
}


@pytest.fixture
def replays(monkeypatch):
    graphs, stock = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: graphs.append(graph) or stock(graph))
    return graphs


def skip_if_unreplaceable(kind):
    if kind in (*HYBRIDS, "qwen3_5_moe_text") and not hasattr(DynamicCache, "get_conv_state"):
        pytest.skip("this transformers does not let the recurrence be replaced")


def decode(model, ids=IDS, mask=None, before_last=lambda: None, cache=None):
    """Return the logits of a prefill of 4 tokens, and of one step for each later token."""
    cache, pieces = DynamicCache(config=model.config) if cache is None else cache, []
    for start, stop in zip([0, *range(4, 12)], range(4, 13), strict=True):
        if stop == 12:
            before_last()
        inputs = {cache_argument(model): cache, "use_cache": True}
        seen = None if mask is None else mask[:, :stop]
        pieces.append(model(ids[:, start:stop], attention_mask=seen, **inputs).logits)
    return torch.cat(pieces, 1)


@pytest.mark.parametrize("kind", [TYPES.get(model, model) for model in decoding.MODELS])
def test_replayed_steps_have_the_bits_of_a_full_pass(kind, replays):
    skip_if_unreplaceable(kind)
    sizes = SIZES.get(kind, {} if kind in ARCHITECTURES | HYBRIDS else ARCHITECTURES["llama"])
    model, padded = tiny_model(kind, torch.bfloat16, **sizes), torch.ones_like(IDS)
    padded[0, :2] = 0
    with samebits.invariant(model):
        for mode, ids, mask in (
            (torch.no_grad, IDS, None),
            (torch.inference_mode, IDS.flip(1), padded),
        ):
            with mode():
                whole = model(ids, attention_mask=mask).logits
                assert same_bits(decode(model, ids, mask)[:, 2:], whole[:, 2:])
            assert len(replays) >= 5 * model.config.num_hidden_layers
            replays.clear()


def twice(_, __, out):
    return out * 2


CHANGES = {
    "a hook": lambda layer, _: layer.mlp.up_proj.register_forward_hook(twice),
    "new values": lambda layer, _: layer.mlp.up_proj.weight.mul_(2),
    "new memory": lambda layer, _: setattr(w := layer.mlp.up_proj.weight, "data", w * 2),
    "new strides": lambda layer, _: layer.self_attn.q_proj.weight.t_(),
    "a new module": lambda layer, _: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "an attribute": lambda layer, _: setattr(layer.self_attn, "scaling", 1.0),
    "a method": lambda _, patch: patch.setattr(llama.LlamaMLP, "forward", lambda _, x: x),
    "a function": lambda _, patch: patch.setattr(llama, "apply_rotary_pos_emb", lambda *x: x[:2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_counts(change, replays):
    def last_logits(models, changed=True):
        model = tiny_model("llama")
        with pytest.MonkeyPatch.context() as patch, pytest.MonkeyPatch.context() as files:
            files.setattr(decoding, "_FILES", models)

            def before_last():
                return changed and CHANGES[change](model.model.layers[1], patch)

            with samebits.invariant(model), torch.no_grad():
                logits = decode(model, before_last=before_last)[:, -1]
                patch.undo()
                return logits

    long_way = last_logits(set())
    assert not replays and not same_bits(long_way, last_logits(set(), changed=False))
    assert same_bits(last_logits(decoding._FILES), long_way) and replays


def test_someone_elses_python_runs_in_every_step(monkeypatch):
    calls, stock = [], llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda *x: calls.append(0) or stock(*x))
    with samebits.invariant(model := tiny_model("llama")), torch.no_grad():
        calls.clear()
        decode(model)
    assert len(calls) == 2 * 9


@pytest.mark.parametrize("kind", ["llama", "mamba2"])
def test_threads_and_caches_do_not_share_their_memory(kind):
    skip_if_unreplaceable(kind)
    model, texts = tiny_model(kind), [IDS.roll(shift, 1) for shift in range(4)]
    with samebits.invariant(model), ThreadPoolExecutor(2) as pool:
        steps = pool.map(torch.no_grad()(lambda ids: decode(model, ids)), texts)
        assert all(same_bits(a, model(ids).logits) for a, ids in zip(steps, texts, strict=True))


@pytest.mark.parametrize("chosen", [[3, 0, 2], [1, 2, 1]], ids=["distinct", "repeated"])
def test_one_token_passes_its_experts_as_it_does_among_many(chosen):
    model = tiny_model("mixtral", torch.bfloat16)
    x, weights = torch.randn(9, 72).bfloat16(), torch.rand(9, 3)
    inputs = x, torch.tensor([chosen] * 9), weights
    with samebits.invariant(model), torch.no_grad():
        experts = model.model.layers[0].mlp.experts
        assert same_bits(experts(*(part[:1] for part in inputs)), experts(*inputs)[:1])


def test_a_hook_among_the_experts_is_called_for_each_expert():
    model, shapes = tiny_model("mixtral"), []
    act = model.model.layers[0].mlp.experts.act_fn
    with samebits.invariant(model), torch.no_grad():
        act.register_forward_hook(lambda _, __, out: shapes.append(out.shape))
        model(IDS[:1, :1])
    assert shapes == [(1, 104)] * 2


def test_a_recording_does_not_keep_the_keys_alive(replays):
    with samebits.invariant(model := tiny_model("llama")), torch.no_grad():
        decode(model, cache=(cache := DynamicCache()))
        reference = weakref.ref(cache)
        del cache
        gc.collect()
        assert replays and reference() is None


@pytest.mark.parametrize(
    "work", [lambda x: x * x.max().item(), lambda x: x[x > 0], lambda x: x.unique()]
)
def test_a_graph_knows_when_values_decide_the_work(work):
    x = torch.ones(4)
    with Graph() as plain:
        out = torch.cat([x * 2, x.abs()]).add_(1)
    with Graph() as decided:
        work(x)
    x.fill_(-2)
    plain.replay()
    assert plain.complete and out.tolist() == [-3] * 4 + [3] * 4 and not decided.complete
