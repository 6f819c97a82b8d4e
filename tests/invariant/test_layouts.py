"""Padding, packing and long masks, hybrids, and models that are not plain decoders."""

import pytest
import torch
import transformers
from torch.nn import functional

import samebits
from samebits._core.bits import same_bits
from samebits._invariant.attention import LazyMask
from samebits_kernels import _dense
from tiny_models import (
    HYBRIDS,
    differing_checks,
    generated,
    random_ids,
    tiny_model,
    tiny_vision_model,
)

SHORT, LONG = random_ids(9, 1), random_ids(14, 2)
PAD = [0] * 5
# Before this function existed, transformers had no seam at which to replace the recurrence.
needs_recent_hybrids = pytest.mark.skipif(
    not hasattr(transformers.models.mamba2.modeling_mamba2, "mamba2_chunk_scan"),
    reason="this transformers has its hybrids refused",
)


def alone(model):
    return model(torch.tensor([SHORT])).logits[0]


def padded(model, row):
    ids = torch.tensor([LONG, row])
    return model(ids, attention_mask=(ids != 0).long()).logits[1, ids[1] != 0]


def packed(model, *names):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": LONG}, {"input_ids": SHORT}])
    return model(inputs["input_ids"], **{name: inputs[name] for name in names}).logits[0, 14:]


LAYOUTS = {
    "left": lambda model: padded(model, PAD + SHORT),
    "right": lambda model: padded(model, SHORT + PAD),
    "positions": lambda model: packed(model, "position_ids"),
    "lengths": lambda model: packed(model, "cu_seq_lens_q", "cu_seq_lens_k"),
}


def differing_layouts(model):
    expected = alone(model)
    return [name for name, run in LAYOUTS.items() if not same_bits(run(model), expected)]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "opt"])
def test_padding_and_packing_need_no_other_argument(kind):
    model = tiny_model(kind)
    assert {"positions", "lengths"} <= {*differing_layouts(model)}
    with samebits.invariant(model):
        assert differing_layouts(model) == []


def test_a_back_end_that_someone_registered_decides_what_a_token_sees():
    def last_three(module, q, k, v, mask, scaling=None, **_):
        band = torch.ones(q.shape[2], k.shape[2]).tril().triu(-2).bool()
        out = functional.scaled_dot_product_attention(q, k, v, band, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("last_three", last_three)
    model = tiny_model("llama", attention="last_three")
    stock = alone(model)
    with samebits.invariant(model):
        torch.testing.assert_close(alone(model), stock, atol=3e-5, rtol=0)
        with pytest.raises(samebits.NotInvariantError, match="padding on the left"):
            LAYOUTS["left"](model)  # it ignores the mask


def test_flash_attention_keeps_its_documents_apart():
    model = tiny_model("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    with samebits.invariant(model):
        assert differing_layouts(model) == []
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "bloom"])
def test_a_long_mask_is_made_a_few_queries_at_a_time(kind, monkeypatch):
    model, masks = tiny_model(kind), []
    with samebits.invariant(model):
        expected = alone(model)
        monkeypatch.setattr(_dense, "MASK_BLOCK", 100)
        real = LazyMask.__new__
        monkeypatch.setattr(LazyMask, "__new__", lambda *args: masks.append(args) or real(*args))
        logits = LAYOUTS["left"](model)
        assert masks and same_bits(logits, expected)
    gradients = (torch.autograd.grad(x.sum(), model.lm_head.weight)[0] for x in (logits, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_padding_between_tokens_is_exact_unless_a_window_counts_it():
    gap = SHORT[:4] + PAD + SHORT[4:]
    with samebits.invariant(model := tiny_model("llama")):
        assert same_bits(padded(model, gap), alone(model))
    with samebits.invariant(model := tiny_model("mistral", sliding_window=13)):
        assert same_bits(LAYOUTS["left"](model), alone(model))
        with pytest.raises(samebits.NotInvariantError):
            padded(model, gap)


def test_a_model_that_counts_cache_slots_is_refused_only_where_that_shows():
    sizes = {"intermediate_size": 24, "intermediate_size_mlp": 24, "num_local_experts": 2}
    heads = {"head_dim": 18, "num_key_value_heads": 2}
    model = tiny_model("llama4_text", **sizes, **heads, no_rope_layer_interval=2, floor_scale=64)
    with samebits.invariant(model):
        assert same_bits(LAYOUTS["left"](model), alone(model))
        with pytest.raises(samebits.NotInvariantError, match="cache slots"):
            generated(model, SHORT, 1, beside=random_ids(70))


def test_dynamic_rotary_scaling_is_refused_once_it_sets_in():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=40)
    with samebits.invariant(model):
        assert differing_layouts(model) == []
        with pytest.raises(samebits.NotInvariantError, match=r"beyond 40 tokens in model\.rotary"):
            model(torch.tensor([random_ids(41)]))


def test_a_model_that_drops_its_mask_is_refused_under_left_padding():
    model = tiny_model("rwkv", attention_hidden_size=72, intermediate_size=40)
    with samebits.invariant(model), pytest.raises(samebits.NotInvariantError, match="on the left"):
        LAYOUTS["left"](model)


def test_a_forward_bound_earlier_cannot_take_left_padding():
    stack, ids = tiny_model("llama").model, torch.tensor([PAD + SHORT])
    forward = stack.forward
    with samebits.invariant(stack), pytest.raises(samebits.NotInvariantError, match="bound before"):
        forward(ids, attention_mask=ids != 0)


@needs_recent_hybrids
@pytest.mark.parametrize("kind", HYBRIDS)
def test_hybrids_are_exact_and_have_stocks_gradients(kind):
    model = tiny_model(kind)
    ids = torch.tensor([random_ids(70)])  # more than one chunk of the backward pass

    def logits_and_gradients():
        out = model(ids, labels=ids, use_cache=False)
        return out.logits, torch.autograd.grad(
            out.loss, [*model.parameters()], materialize_grads=True
        )

    assert differing_checks(model, ["cache"]) == ["cache"]
    stock = logits_and_gradients()
    with samebits.invariant(model):
        assert differing_checks(model, ["cache", "chunk", "batch"]) == []
        assert differing_layouts(model) == []
        torch.testing.assert_close(logits_and_gradients(), stock, atol=2e-4, rtol=1e-3)


@needs_recent_hybrids
@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_hybrids_in_bf16_and_packed_under_checkpointing(kind):
    model = tiny_model(kind, torch.bfloat16)
    with samebits.invariant(model):
        assert differing_checks(model, ["cache", "chunk", "batch"]) == []
        plain = torch.autograd.grad(LAYOUTS["lengths"](model).sum(), [*model.parameters()])
        model.train().gradient_checkpointing_enable()
        logits = LAYOUTS["lengths"](model)
    assert all(map(same_bits, torch.autograd.grad(logits.sum(), [*model.parameters()]), plain))


def test_a_recurrence_that_is_not_ours_cannot_continue_a_cache():
    model = tiny_model("mamba")
    with pytest.raises(samebits.NotInvariantError), samebits.invariant(model):
        generated(model, SHORT)


_BART = {"d_model": 40, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 211}
_BART |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
_BART |= {f"{side}_ffn_dim": 53 for side in ("encoder", "decoder")}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
ENCODER_DECODERS = {
    "t5": {
        "d_model": 40,
        "d_kv": 10,
        "d_ff": 53,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 211,
    },
    "bart": _BART,
    "whisper": _BART | {"num_mel_bins": 9, "max_source_positions": 10},
}


@pytest.mark.parametrize("kind", ENCODER_DECODERS)
@torch.no_grad()
def test_an_encoder_decoder_is_exact_in_a_padded_batch_and_with_a_cache(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ENCODER_DECODERS[kind], **_IDS)
    model, target = transformers.AutoModel.from_config(config).eval(), torch.tensor([SHORT])
    ids, audio = torch.tensor([LONG, SHORT + PAD]), torch.randn(2, 9, 20)
    single, batch = {"input_ids": ids[1:, :9]}, {"input_ids": ids, "attention_mask": ids != 0}
    if kind == "whisper":
        single, batch = {"input_features": audio[1:]}, {"input_features": audio}

    def both():
        cache, steps = None, []
        for token in target.expand(2, -1).split(1, 1):
            out = model(**batch, decoder_input_ids=token, past_key_values=cache, use_cache=True)
            cache = out.past_key_values
            steps.append(out[0][1])
        return model(**single, decoder_input_ids=target)[0][0], torch.cat(steps)

    stock = both()
    with samebits.invariant(model):
        whole, stepped = both()
    assert same_bits(whole, stepped) and not same_bits(*stock)
    torch.testing.assert_close(whole, stock[0], atol=3e-5, rtol=0)


@torch.no_grad()
def test_a_vision_language_model_is_exact_beside_another_image():
    model = tiny_vision_model()
    ids = torch.tensor([[0] * 7 + [5, *[1] * 4, *SHORT], [5, *[1] * 6, *LONG]])
    pixels, grids = torch.randn(16 + 24, 96), torch.tensor([[1, 4, 4], [1, 4, 6]])

    def logits(ids, pixels, grids):
        images = {"pixel_values": pixels, "image_grid_thw": grids}
        mask, kinds = (ids != 0).long(), (ids == 1).long()
        return model(ids, attention_mask=mask, mm_token_type_ids=kinds, **images).logits[0, -14:]

    calls = (ids[:1, 7:], pixels[:16], grids[:1]), (ids, pixels, grids)
    stock = [logits(*call) for call in calls]
    with samebits.invariant(model):
        single, batched = (logits(*call) for call in calls)
    assert same_bits(single, batched) and not same_bits(*stock)
    torch.testing.assert_close(single, stock[0], atol=3e-5, rtol=0)


@pytest.mark.parametrize("through_config", [False, True])
def test_attention_maps_are_returned_and_change_no_logit(through_config):
    model, ids = tiny_model("llama", attention="eager"), torch.tensor([SHORT])
    stock = model(ids, output_attentions=True).attentions
    with samebits.invariant(model):
        plain = model(ids).logits
        model.config.output_attentions = through_config
        out = model(ids) if through_config else model(ids, output_attentions=True)
    assert same_bits(out.logits, plain)
    torch.testing.assert_close(out.attentions, stock)
