"""The oracle is checked before it accuses or clears anyone, and holds the engine's own weights."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama

from command_line import samebits
from diagnose_testing import PROMPTS, Engine, write
from samebits._diagnose.judge import faults
from samebits._diagnose.judge.oracle import Oracle
from samebits._hf.paths import Text


def test_the_fp64_oracle_never_passes_through_fp32(fp32):
    oracle, text = Oracle(fp32.source, fp32.model), fp32.texts[0]
    before = next(oracle.logits(text))
    oracle.wide.get_input_embeddings().weight[text.prompt[0], 0] *= 1 + 1e-11
    assert 0 < (next(oracle.logits(text)) - before).abs().min(1).values.max() < 1e-11


def test_longrope_accuses_the_engine_that_keeps_stale_keys(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 9, "long_factor": [1.0 + n for n in range(9)], "factor": 16}
    engine = Engine(tmp_path, "llama", "fp32", rope_parameters=rope)
    fresh = [
        torch.cat(
            [
                faults.unbroken(engine.model, Text(t.fed[: len(t.prompt) + n], [0]))
                for n in range(24)
            ]
        )
        for t in engine.texts
    ]
    chosen = [line | {"temperature": 1} for line in engine.lines(fresh)]
    assert engine.judged(tmp_path, chosen)["verdict"] == "rounding"
    stale = engine.judged(tmp_path, engine.lines())
    crossings = [17 - len(text.prompt) for text in engine.texts]
    assert stale["verdict"] == "fault"
    assert min(crossings) <= stale["onset"]["step"] <= max(crossings)
    # One pass over a whole text has the long factors from its first token on, as vLLM does.
    judged = engine.judged(tmp_path, engine.broken(faults.unbroken))
    assert judged["verdict"] == "inconclusive" and "long factors" in judged["reason"]


def test_a_faulty_baseline_path_excuses_nothing(fp32, tmp_path, monkeypatch):
    lines = fp32.broken(faults.wrong_scale)
    stock = torch.nn.functional.scaled_dot_product_attention

    def attention(*tensors, scale, **options):
        return stock(*tensors, scale=1.1 * scale, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    judged = fp32.judged(tmp_path, lines)
    assert judged["verdict"] == "inconclusive" and "sdpa and eager attention" in judged["reason"]
    options = "--check", "cache,backend", "--tokens", 4, "--out", tmp_path / "records.jsonl"
    result = samebits("model", fp32.folder, *options)
    assert result.status == 1 and result.out.startswith("Fault in backend:")


def chat_lines(engine, template):
    """Chat replies that count their prompts, from an engine that uses this template."""
    asked = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = engine.tokenizer.apply_chat_template(asked, chat_template=template)["input_ids"]
    for messages, line in zip(asked, engine.lines(*engine.decode(prompts)[::-1]), strict=True):
        usage = {"prompt_tokens": len(line.pop("prompt_token_ids"))}
        steps = [[{"id": n, "logprob": v} for n, v in top.items()] for top in line["top_logprobs"]]
        content = [step[0] | {"top_logprobs": step} for step in steps]
        choice = {"message": {}, "logprobs": {"content": content}}
        yield {"request": {"messages": messages}, "response": {"choices": [choice], "usage": usage}}


TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        ("{% if messages[0].role != 'system' %}system: Help.\n{% endif %}" + TURNS, TURNS, 0),
        ("{{ '1' if strftime_now('%Y') }}\n" + TURNS, "2\n" + TURNS, 3),
        ("1\n" + TURNS, "2\n" + TURNS, 1),
    ],
    ids=["no default system message", "another date", "another prompt"],
)
def test_a_chat_template_that_the_engine_fills_otherwise(fp32, tmp_path, ours, theirs, status):
    folder = shutil.copytree(fp32.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(ours)
    trace = write(tmp_path / "trace", chat_lines(fp32, theirs))
    result = samebits("diagnose", trace, "--model", folder, "--dtype", "fp32")
    assert result.status == status, result.out + result.err


def test_an_oracle_that_follows_the_length_of_its_pass_judges_nothing(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    engine = Engine(tmp_path, "llama", "fp32", rope_parameters=rope, max_position_embeddings=16)
    judged = engine.judged(tmp_path, engine.lines())
    assert judged["verdict"] == "inconclusive" and "between passes of" in judged["reason"]


def test_a_scale_that_the_whole_batch_shares_is_not_rounding(fp32, tmp_path, monkeypatch):
    stock = modeling_llama.LlamaMLP.forward

    def forward(self, x):
        scale = x.abs().max() / 127
        return stock(self, (x / scale).round() * scale)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    said = "(LlamaMLP) makes a row depend on the other rows' values"
    judged = fp32.judged(tmp_path, fp32.broken(faults.unbroken))
    assert judged["verdict"] == "inconclusive" and said in judged["reason"]
    options = "--check", "batch", "--tokens", 4, "--out", tmp_path / "records.jsonl"
    result = samebits("model", fp32.folder, *options)
    assert result.status == 1 and said in result.words and "--invariant" not in result.out
    assert samebits("calibrate", fp32.folder).status == 3


def write_gguf(engine, path):
    """The engine's Llama in Q4_0, laid out as llama.cpp's converter does."""
    config, writer = engine.model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(engine.tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([gguf.TokenType.NORMAL] * config.vocab_size)
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    names, kind = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 9), gguf.GGMLQuantizationType.Q4_0
    for key, weight in engine.model.state_dict().items():
        name, x = names.get_name(key, try_suffixes=(".weight",)), weight.numpy()
        if "q_proj" in key or "k_proj" in key:
            x = x.reshape(-1, 2, config.head_dim // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        if x.ndim == 2:
            writer.add_tensor(name, gguf.quantize(x, kind), raw_dtype=kind)
            weight.copy_(
                torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
            )
        else:
            writer.add_tensor(name, x)
    writer.add_tensor("rope_freqs.weight", np.full(config.head_dim // 2, 2, np.float32))
    engine.model.model.rotary_emb.inv_freq /= 2
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_quantised_weights_are_judged_against_their_own_gguf(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}
    engine, path = Engine(tmp_path, "llama", "fp32", steps=1, **sizes), tmp_path / "x-Q4_0.gguf"
    write_gguf(engine, path)
    engine.texts, engine.logits = engine.decode([text.prompt for text in engine.texts])
    named = write(tmp_path / "named", [line | {"model": path.name} for line in engine.lines()])
    result = engine.diagnose(named, dtype="bf16")
    assert result.status == 3 and "give that file as --model" in result.words
    assert engine.diagnose(write(tmp_path / "unnamed", engine.lines()), dtype="bf16").status == 1

    broken = [line | {"model": path.name} for line in engine.broken(faults.rejected_token_kept)]
    options = "--model", path, "--dtype", "bf16", "--json"
    result = samebits("diagnose", named, write(tmp_path / "broken", broken), *options)
    assert [trace["verdict"] for trace in result.json["traces"]] == ["rounding", "fault"]
