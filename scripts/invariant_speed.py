"""Times a model inside samebits.invariant and outside it, in alternation.

python scripts/invariant_speed.py [MODEL] [--dtype bf16] [--context 256] [--device cpu] [--train]

MODEL may also be a key of HYBRIDS: a few layers of that hybrid, with random weights.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import samebits
from samebits._core.records.environment import describe_env
from samebits._hf.loading import load_model, open_model
from samebits._hf.session import Session
from samebits._report.terminal import say, table

STEPS = 12
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
VOCABULARY = 4096  # of the prompt, and of a model with random weights
HYBRIDS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "mamba2": {"num_hidden_layers": 6, "hidden_size": 768, "num_heads": 24, "n_groups": 1},
    "qwen3_next": {"num_hidden_layers": 4, "num_experts": 16},
    "granitemoehybrid": {
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "mamba", "mamba", "attention"],
        "hidden_size": 1536,
        "intermediate_size": 512,
        "num_attention_heads": 12,
        "num_local_experts": 16,
        "num_experts_per_tok": 6,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "mamba", "attention"],
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "mamba_num_heads": 64,
    },
}


def build(name: str, dtype: str, device: str | None) -> Any:
    if name not in HYBRIDS:
        return load_model(open_model(name), dtype, device)
    config = AutoConfig.for_model(name, vocab_size=VOCABULARY, **HYBRIDS[name])
    model = AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype])
    return model.to(device or "cpu").eval().requires_grad_(False)


def seconds_per_call(session: Session, ids: list[int], calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        session.feed([ids], [], 1).argmax().item()  # reading the token waits for a GPU
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tokens_per_second(model: torch.nn.Module, prompt: list[int]) -> dict[str, float]:
    long, short = Session(model), Session(model)
    short.feed([prompt[:16]], [], 1)
    return {
        f"prefill of {len(prompt)}": len(prompt) / seconds_per_call(long, prompt, 1),
        "decode after 16": 1 / seconds_per_call(short, prompt[:1], STEPS),
        f"decode after {len(prompt)}": 1 / seconds_per_call(long, prompt[:1], STEPS),
    }


def training(model: torch.nn.Module, prompt: list[int]) -> dict[str, float]:
    ids, start = torch.tensor([prompt], device=model.device), time.perf_counter()
    model.requires_grad_().train()(ids, labels=ids, use_cache=False).loss.backward()
    model.get_input_embeddings().weight.grad.max().item()  # waits for a GPU
    model.zero_grad()
    return {f"training on {len(prompt)}": len(prompt) / (time.perf_counter() - start)}


def peak_gib(name: str, dtype: str, prompt: list[int], invariant: bool) -> float:
    """Return the peak memory of a fresh process that takes one training step on the CPU."""
    model = build(name, dtype, "cpu")
    with samebits.invariant(model) if invariant else nullcontext():
        training(model, prompt)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device")
    parser.add_argument("--train", action="store_true", help="a forward and a backward pass")
    options = parser.parse_args()

    rows = []
    draw = torch.Generator().manual_seed(0)
    prompt = torch.randint(VOCABULARY, (options.context,), generator=draw).tolist()
    for dtype in options.dtype or ["bf16", "fp32"]:
        model = build(options.model, dtype, options.device)
        rounds = []
        for _ in range(1 + options.rounds):
            pair = []
            for block in (nullcontext(), samebits.invariant(model)):
                with block:
                    pair.append((training if options.train else tokens_per_second)(model, prompt))
            rounds.append(pair)
        del rounds[0]  # it warmed up
        for phase in rounds[0][0]:
            speeds = (statistics.median(pair[side][phase] for pair in rounds) for side in (0, 1))
            ratios = sorted(ours[phase] / stock[phase] for stock, ours in rounds)
            ratio = f"{statistics.median(ratios):.2f}×", f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
            rows.append([dtype, phase, *(f"{speed:,.1f}" for speed in speeds), *ratio])
    env = describe_env(model.device)
    say(f"{options.model} on {env.device_name}, {env.threads} threads, torch {env.torch}")
    table(["dtype", "phase", ">stock tokens/s", ">invariant tokens/s", ">ratio", ">range"], rows)
    if options.train and model.device.type == "cpu":
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            for dtype in options.dtype or ["bf16", "fp32"]:
                measure = partial(peak_gib, options.model, dtype, prompt)
                stock, ours = pool.map(measure, (False, True))
                say(f"{dtype} peak memory: {ours:.2f} GiB against stock's {stock:.2f}")


if __name__ == "__main__":
    main()
