"""A few steps of on-policy RL, in which the trainer's logprobs are the sampler's, bit for bit.

    python examples/on_policy_rl.py [MODEL] [--dtype bfloat16] [--steps 3]

The sampler decodes with a KV cache and no gradients. The trainer scores the same tokens in one
pass. Their importance ratio should be exactly 1, since both hold the same weights.
"""

import argparse
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM

import samebits

ROLLOUTS, PROMPT, NEW = 4, 8, 24


def logprobs(logits, tokens):
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


@torch.no_grad()
def roll_out(model, ids, seeds):
    cache, fed, chosen = None, ids, []
    for _ in range(NEW):
        out = model.eval()(fed, past_key_values=cache, use_cache=True)
        logits, cache = out.logits[:, -1], out.past_key_values
        tokens = samebits.sample(logits, seeds, ids.shape[1])
        chosen.append(logprobs(logits, tokens))
        fed = tokens[:, None]
        ids = torch.cat([ids, fed], 1)
    return ids, torch.stack(chosen, 1)


def train(model, steps):
    """Yields each step's importance ratios. The reward is the share of even token ids."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    prompts = torch.arange(10, 10 + PROMPT, device=model.device).repeat(ROLLOUTS, 1)
    for step in range(steps):
        ids, sampled = roll_out(model, prompts, torch.arange(ROLLOUTS) + step * ROLLOUTS)
        reward = (ids[:, PROMPT:] % 2 == 0).float().mean(1, keepdim=True)
        logits = model.train()(ids[:, :-1], use_cache=False).logits[:, PROMPT - 1 :]
        ratio = (logprobs(logits, ids[:, PROMPT:]) - sampled).exp()
        optimizer.zero_grad()
        (-ratio * (reward - reward.mean())).mean().backward()
        optimizer.step()
        yield ratio.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    for name in ("stock", "invariant"):
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        with samebits.invariant(model) if name == "invariant" else nullcontext():
            for step, ratio in enumerate(train(model, options.steps), start=1):
                print(
                    f"{name:<9}  step {step}: the ratio is exactly 1 for {(ratio == 1).sum()} of "
                    f"{ratio.numel()} tokens, and lies in [{ratio.min():.3f}, {ratio.max():.3f}]"
                )


if __name__ == "__main__":
    main()
