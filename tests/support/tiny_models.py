"""Tiny random models of many architectures. Widths are odd on purpose: tails expose order."""

from contextlib import suppress

import torch
import transformers

from samebits._core.bits import same_bits
from samebits._core.errors import Unsupported
from samebits._core.suites.model_checks import MODEL_CHECKS
from samebits._diagnose.model.library_paths import paths_of
from samebits._hf.paths import Text, decode

VOCABULARY = 211

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.15,
}
_PLAIN = {"intermediate_size": 109, "max_position_embeddings": 256}
_GROUPED = _PLAIN | {"num_key_value_heads": 2, "head_dim": 18}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": _GROUPED | _MIXED,
    "gpt2": {"n_positions": 256, "n_inner": 109},
    "gpt_neox": _PLAIN | {"hidden_size": 96},
    "phi": _PLAIN | {"hidden_size": 80},
    "phi3": _PLAIN | {"num_key_value_heads": 2},
    "olmo2": _PLAIN,
    "opt": {"ffn_dim": 109, "word_embed_proj_dim": 72, "init_std": 0.15},
    "gptj": {"rotary_dim": 8, "n_positions": 256},
    "falcon": {},
    "bloom": {},
    "mixtral": _GROUPED | {"num_local_experts": 4, "intermediate_size": 104},
    "mamba": {"state_size": 8},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DELTA = _GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "nemotron_h": _GROUPED
    | {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 18,
        "ssm_state_size": 10,
        "n_groups": 2,
        "chunk_size": 8,
        "time_step_min": 0.05,
    },
    "granitemoehybrid": _PLAIN
    | {
        "layer_types": ["mamba", "attention"],
        "intermediate_size": 24,
        "shared_intermediate_size": 40,
        "num_local_experts": 4,
        "mamba_n_heads": 8,
        "mamba_d_state": 10,
        "mamba_chunk_size": 8,
    },
    "mamba2": {"num_heads": 8, "head_dim": 18, "state_size": 10, "n_groups": 2, "chunk_size": 8},
}


def tiny_model(kind, dtype=torch.float32, device="cpu", attention=None, **changes):
    settings = _COMMON | (ARCHITECTURES | HYBRIDS).get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    if "attn_logit_softcapping" in settings:
        attention = "eager"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation=attention
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide mistakes
                parameter += 0.1 * torch.randn_like(parameter)
    return model.to(device).eval()


def tiny_vision_model():
    text = tiny_model("qwen3", head_dim=16).config.to_dict()
    text["rope_parameters"] |= {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    del text["model_type"]
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 40}
    vision |= {"patch_size": 4, "out_hidden_size": 72, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision | {"num_position_embeddings": 9}, image_token_id=1
    )
    return transformers.Qwen3VLForConditionalGeneration(config).eval()


def random_ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (count,), generator=generator).tolist()


# The first repeats itself, so that prompt lookup has drafts accepted and rejected.
TEXTS = [
    Text(random_ids(4) * 2, [5, *random_ids(3), 6, 7, 8]),
    Text(random_ids(11, 2), random_ids(5, 3)),
]


def differing_checks(model, checks=MODEL_CHECKS):
    """Of the checks that the model can take, those that lack plain decoding's bits."""
    plain = {(row.text, row.step): row.logits.cpu() for row in decode(model, TEXTS)}
    differing = []
    for check in checks:
        if check == "backend" and getattr(model.config, "attn_logit_softcapping", None):
            continue  # SDPA has no cap, and not every version of transformers says so
        with suppress(Unsupported):
            rows = list(paths_of(check)[0](model, TEXTS))
            assert sorted((row.text, row.step) for row in rows) == sorted(plain)
            if not all(same_bits(row.logits.cpu(), plain[row.text, row.step]) for row in rows):
                differing.append(check)
    return differing


def generated(model, prompt, count=9, beside=None, **options):
    """The logits of transformers' own generate, alone or left-padded beside another prompt."""
    prompts = [prompt] if beside is None else [prompt, beside]
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=model.device)
    output = model.generate(
        ids,
        attention_mask=(ids != 0).long(),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack([step[0] for step in output.logits])
