"""samebits.invariant on tiny models. In fp32 any change of order shows, as stock twins prove."""

import copy
import subprocess
import sys
import threading

import pytest
import torch

import samebits
from plain_models import cached, gpt_fast, litgpt, token_ids
from samebits._core.bits import same_bits
from samebits._hf.paths import no_cache
from tiny_models import ARCHITECTURES, TEXTS, differing_checks, generated, random_ids, tiny_model

COVERED = [kind for kind in ARCHITECTURES if kind != "mamba"]
PROMPT = random_ids(7) * 2


def logits_of(model):
    return torch.stack([row.logits for row in no_cache(model, TEXTS)])


@pytest.mark.parametrize("kind", COVERED)
def test_every_schedule_gives_the_same_bits(kind):
    model = tiny_model(kind)
    assert differing_checks(model, ["cache", "batch"]) == ["cache", "batch"]
    stock = logits_of(model)
    with samebits.invariant(model) as block:
        assert differing_checks(model) == []
        torch.testing.assert_close(logits_of(model), stock, atol=3e-5, rtol=0)
    assert block.uncovered == ()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "gpt2", "bloom"])
def test_sixteen_bits_are_invariant_and_as_accurate_as_stock(kind, dtype):
    model, wide = tiny_model(kind, dtype), tiny_model(kind)
    wide.load_state_dict(model.state_dict())
    exact = logits_of(wide)
    stock_error = (logits_of(model) - exact).norm()
    with samebits.invariant(model):
        assert differing_checks(model, ["cache", "batch", "chain"]) == []
        assert (logits_of(model) - exact).norm() < 1.2 * stock_error


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
def test_generate_gives_the_same_bits_however_it_is_called(kind):
    model = tiny_model(kind)
    assistant = tiny_model(kind, num_hidden_layers=2, initializer_range=0.1)
    ways = [
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": assistant},
        {"beside": random_ids(19, seed=3)},
        {"cache_implementation": "static", "beside": random_ids(3, seed=4)},
        {"prefill_chunk_size": 13},
    ]
    stock = generated(model, PROMPT)
    assert [way for way in ways if same_bits(generated(model, PROMPT, **way), stock)] == []
    with samebits.invariant(model):
        plain = generated(model, PROMPT)
        assert [way for way in ways if not same_bits(generated(model, PROMPT, **way), plain)] == []


@pytest.mark.parametrize("hidden", [None, -torch.inf, -1e9, -1e4])
def test_a_tree_mask_may_be_boolean_or_additive(hidden):
    model, ids = tiny_model("llama"), torch.tensor([random_ids(6)])
    visible = torch.ones(6, 6, dtype=torch.bool).tril()
    visible[4:, 3] = False  # tokens 3 and 4 are siblings
    mask = visible if hidden is None else torch.where(visible, 0.0, hidden)
    positions = torch.tensor([[0, 1, 2, 3, 3, 4]])
    with samebits.invariant(model):
        tree = model(ids, attention_mask=mask[None, None], position_ids=positions).logits
        assert same_bits(tree[:, 4:], model(ids[:, [0, 1, 2, 4, 5]]).logits[:, 3:])


def test_a_long_prefill_with_windows_matches_decoding():
    model = tiny_model("gemma2", sliding_window=100, max_position_embeddings=600)
    prompt = random_ids(530)
    with samebits.invariant(model):
        assert same_bits(generated(model, prompt, 2), generated(model, prompt, 2, use_cache=False))
        chunked = generated(model, prompt, 2, prefill_chunk_size=97, beside=random_ids(560, 1))
        assert same_bits(generated(model, prompt, 2), chunked)


def test_the_trunk_and_the_head_may_be_called_apart():
    model, ids = tiny_model("llama"), torch.tensor([PROMPT])
    with samebits.invariant(model), torch.inference_mode():
        hidden = model.model(ids).last_hidden_state
        assert same_bits(model.lm_head(hidden[:, -1]), model(ids).logits[:, -1])


def test_forward_may_be_called_directly_and_on_a_shallow_copy():
    model, ids = tiny_model("gemma2"), torch.tensor([PROMPT])  # its own forward caps the logits
    stock = type(model).forward
    with samebits.invariant(model):
        called = model(ids).logits
        assert same_bits(model.forward(ids).logits, called)
        assert same_bits(copy.copy(model)(ids).logits, called)
    assert type(model).forward is stock


def test_hooks_on_a_linear_layer_still_run():
    model, ids = tiny_model("llama"), torch.tensor([PROMPT])
    with samebits.invariant(model):
        plain = model(ids).logits
        with model.lm_head.register_forward_hook(lambda _, __, out: -out):
            assert same_bits(model(ids).logits, -plain)


def test_generate_may_run_in_another_thread():
    model, results = tiny_model("llama"), []
    with samebits.invariant(model):
        thread = threading.Thread(target=lambda: results.append(generated(model, PROMPT)))
        thread.start()
        thread.join()
        assert same_bits(results[0], generated(model, PROMPT, use_cache=False))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_weights_that_are_synced_in_the_block_take_effect(kind):
    model, trained = tiny_model(kind), tiny_model(kind, initializer_range=0.1)
    with samebits.invariant(model, trained):
        assert not same_bits(logits_of(model), logits_of(trained))
        for old, new in zip(model.parameters(), trained.parameters(), strict=True):
            old.data.copy_(new)
        assert same_bits(logits_of(model), logits_of(trained))


def state_of(model):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return (
        [(len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m))) for m in model.modules()],
        model.config._attn_implementation,
        set(vars(ALL_ATTENTION_FUNCTIONS)),
        torch.is_grad_enabled(),
        type(model.model.norm).forward,
        torch.utils.checkpoint._checkpoint_without_reentrant_generator,
        torch.overrides._get_current_function_mode_stack(),
        model(torch.tensor([PROMPT])).logits.requires_grad,
        logits_of(model).tolist(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_everything_is_restored(error):
    model = tiny_model("llama")
    before = state_of(model)

    def fail(*_):
        raise error

    with pytest.raises(error or ZeroDivisionError), samebits.invariant(model):
        with samebits.invariant(model):
            logits_of(model)
        assert differing_checks(model, ["cache"]) == []
        if error is None:
            raise ZeroDivisionError
        with model.model.layers[1].mlp.register_forward_hook(fail):
            logits_of(model)
    assert state_of(model) == before


def test_blocks_may_end_in_any_order():
    model = tiny_model("llama")
    before, first, second = state_of(model), samebits.invariant(model), samebits.invariant(model)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert differing_checks(model, ["cache"]) == []
    assert state_of(model) == before


def test_other_models_and_copies_stay_stock():
    model, other = tiny_model("llama"), tiny_model("llama")
    stock = logits_of(other)
    with samebits.invariant(model):
        assert not same_bits(logits_of(model), stock)
        assert same_bits(logits_of(other), stock)
        twin = copy.deepcopy(model)
    assert same_bits(logits_of(twin), stock)


def test_another_backend_makes_way_and_comes_back():
    model = tiny_model("llama")
    model.config._attn_implementation = "flex_attention"
    with samebits.invariant(model):
        assert differing_checks(model, ["batch"]) == []
    assert model.config._attn_implementation == "flex_attention"


def with_unknown_op():
    model = tiny_model("llama")
    model.model.layers[1].mlp.forward = lambda x: torch.fft.fft(x).real / 10
    return model


def following_the_length():
    model = tiny_model("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out / out.shape[1])
    return model


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: tiny_model("llama", torch.float64), "not torch.float64"),
        (with_unknown_op, "the op fft_fft in model.layers.1"),
        (following_the_length, "a longer call in model.layers.1.mlp (LlamaMLP)"),
        # Its position bias is counted back from the last key, so no kernel can help.
        (lambda: tiny_model("mpt"), "a longer call in transformer.blocks.0.attn"),
    ],
    ids=["fp64", "unknown-op", "length", "slots"],
)
def test_what_no_call_can_avoid_is_named_on_entry_every_time(build, named):
    model = build()
    with pytest.warns(RuntimeWarning), samebits.invariant(model, strict=False) as block:
        assert any(named in gap for gap in block.uncovered), block
        assert logits_of(model).isfinite().all()
    with pytest.raises(samebits.NotInvariantError) as caught, samebits.invariant(model):
        pass
    assert caught.value.gap == block.uncovered[0]


def test_a_refusal_on_entry_leaves_nothing_behind_and_ends_with_its_cause():
    model = with_unknown_op()
    before = state_of(model)
    with pytest.raises(samebits.NotInvariantError, match="fft"), samebits.invariant(model):
        pass
    assert state_of(model) == before
    del model.model.layers[1].mlp.forward
    with samebits.invariant(model):
        logits_of(model)


def test_dropout_is_refused_while_it_is_on():
    model = tiny_model("gpt2").train()
    with samebits.invariant(model):
        with pytest.raises(samebits.NotInvariantError, match=r"transformer\.drop .* model\.eval"):
            logits_of(model)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        assert differing_checks(model, ["cache"]) == []


def test_something_else_is_refused():
    with pytest.raises(ValueError, match="not a function"), samebits.invariant(logits_of):
        pass


def capped_litgpt():
    """With a soft cap, litgpt adds its cache's boolean mask to the scores, which hides nothing."""
    model = litgpt(attention_logit_softcapping=2.0)
    model.set_kv_cache(1)
    model.mask_cache = torch.where(model.mask_cache, 0.0, torch.finfo().min)
    return model


@pytest.mark.parametrize(
    "build",
    [
        gpt_fast,
        pytest.param(litgpt, marks=pytest.mark.slow),
        pytest.param(capped_litgpt, marks=pytest.mark.slow),
    ],
    ids=["gpt-fast", "litgpt", "litgpt-capped"],
)
def test_any_module_with_a_static_cache(build):
    model, ids = build(), token_ids(2, 24)
    with torch.no_grad():
        stock = model(ids)
        assert not same_bits(cached(model, ids), stock)
    with samebits.invariant(model) as block:
        whole = model(ids)
        assert same_bits(cached(model, ids), whole)
        assert same_bits(cached(model, ids[1:], prefill=9, step=5), whole[1:])
    torch.testing.assert_close(whole, stock, atol=3e-5, rtol=0)
    assert block.uncovered == ()


def test_a_plain_module_needs_no_transformers():
    code = (
        "sys.modules['transformers'] = None; import samebits, torch\n"
        "layer, x = torch.nn.Linear(64, 8).eval(), torch.randn(9, 64)\n"
        "with samebits.invariant(layer): assert layer(x)[:1].equal(layer(x[:1]))"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {code}"], check=True)


def test_a_norm_that_differs_from_llamas_is_not_fused():
    model = tiny_model("llama")

    class Clamped(type(model.model.norm)):
        def forward(self, hidden_states):
            return super().forward(hidden_states).clamp(-0.5, 0.5)

    model.model.norm.__class__ = Clamped
    stock = logits_of(model)
    with samebits.invariant(model):
        torch.testing.assert_close(logits_of(model), stock, atol=3e-5, rtol=0)


def test_importing_samebits_imports_no_torch():
    code = (
        "import sys, samebits, samebits._cli; samebits.invariant; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {code}"], check=True)
