"""A small Llama with random bf16 weights, as a GGUF file for llama.cpp."""

import string

import gguf
import numpy as np

WIDTH, HEADS, HIDDEN, LAYERS = 128, 2, 256, 2


def write_tiny_gguf(path):
    special = ["<unk>", "<s>", "</s>"]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    letters = ["▁", *string.ascii_letters]
    pieces = letters + [a + b for a in letters[:27] for b in string.ascii_lowercase]
    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, gguf.TokenType.CONTROL]
    kinds += [gguf.TokenType.BYTE] * len(fallback) + [gguf.TokenType.NORMAL] * len(pieces)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_rope_dimension_count(WIDTH // HEADS)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + fallback + pieces)
    writer.add_token_types(kinds)
    # With no ties among the scores, llama.cpp and transformers merge letters in the same order.
    writer.add_token_scores([-float(rank) for rank in range(len(kinds))])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)

    random = np.random.default_rng(0)

    def weights(rows, columns):
        return random.standard_normal((rows, columns), np.float32) / columns**0.5

    def add(name, values):
        bf16 = gguf.GGMLQuantizationType.BF16
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, bf16), raw_dtype=bf16)

    head = 3 * weights(len(kinds), WIDTH)
    head[: len(special + fallback)] = 0  # so that it never stops early, or inside a character
    add("output", head)
    add("token_embd", weights(len(kinds), WIDTH))
    norms = ["output_norm"]
    for layer in range(LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            add(f"blk.{layer}.{name}", weights(WIDTH, WIDTH))
        for name in ("ffn_gate", "ffn_up"):
            add(f"blk.{layer}.{name}", weights(HIDDEN, WIDTH))
        add(f"blk.{layer}.ffn_down", weights(WIDTH, HIDDEN))
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
