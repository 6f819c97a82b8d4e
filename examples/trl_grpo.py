"""Trains with TRL's own GRPOTrainer inside `invariant`, and compares the trainer with the sampler.

    pip install trl peft datasets
    python examples/trl_grpo.py [MODEL] [--lora] [--exact-head] [--stock]

All that `invariant` needs is the `with` statement in `train`. The rest measures the result.
"""

import argparse
import tempfile
from contextlib import nullcontext

import pyarrow
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import samebits

PROMPTS = ["The capital of France is", "Write one short sentence about the sea, and then another:"]


class ExactHeadTrainer(GRPOTrainer):
    """Scores tokens by the log-softmax of the model's logits, as a sampler does.

    TRL's own head computes the same number by another formula, so its last bit may differ.
    """

    def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, *args, **kwargs):
        logits = model(input_ids=ids, attention_mask=mask, logits_to_keep=keep + 1).logits
        logprobs = (logits[:, :-1].float() / self.temperature).log_softmax(-1)
        entropies = -(logprobs.exp() * logprobs).sum(-1)
        return logprobs.gather(-1, ids[:, -keep:, None])[..., 0], entropies, None


class Comparison:
    """Watches a trainer, and pairs each sampled token with the same token in the loss."""

    def __init__(self, trainer):
        self.ratios, self.same_states, self.states, self.logits = [], [], [], []
        self.score = trainer._get_per_token_logps_and_entropies
        self.generate = trainer._generate_single_turn
        trainer._get_per_token_logps_and_entropies = self.scored
        trainer._generate_single_turn = self.generated
        trainer.model.get_decoder().norm.register_forward_hook(
            lambda _, __, states: self.states.append(states.detach())
        )
        trainer.model.get_output_embeddings().register_forward_hook(
            lambda _, __, logits: self.logits.append(logits[:, -1].detach())
        )

    def generated(self, prompts, *args, **kwargs):
        self.states, self.logits = [], []
        result = self.generate(prompts, *args, **kwargs)
        states = torch.stack([step[:, -1] for step in self.states], 1)
        logprobs = torch.stack(self.logits, 1).float().log_softmax(-1)
        self.sampled = {
            (*prompt, *tokens): (
                states[row, : len(tokens)],
                logprobs[row, range(len(tokens)), tokens],
            )
            for row, (prompt, tokens) in enumerate(zip(prompts, result[0], strict=True))
        }
        return result

    def scored(self, model, ids, mask, keep, *args, **kwargs):
        result = self.score(model, ids, mask, keep, *args, **kwargs)
        for row in range(len(ids) if torch.is_grad_enabled() else 0):
            states, logprobs = self.sampled[tuple(ids[row][mask[row].bool()].tolist())]
            self.ratios += (result[0][row, : len(states)] - logprobs).exp().tolist()
            same = self.states[-1][row, -keep - 1 :][: len(states)] == states
            self.same_states += same.all(-1).tolist()
        return result


def reward(completions, **_):
    return [float(len(text)) for text in completions]


def train(model, lora=False, exact_head=False, stock=False):
    """Take two steps. Return the comparison, and the first step's KL from the reference."""
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            beta=0.04,  # which brings in a reference model
            max_steps=2,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=12,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = (ExactHeadTrainer if exact_head else GRPOTrainer)(
            model,
            reward,
            config,
            # With a fingerprint, datasets need not hash the table, which fails with pyarrow 27.
            Dataset(pyarrow.table({"prompt": PROMPTS * 2}), fingerprint="prompts"),
            peft_config=LoraConfig(target_modules="all-linear") if lora else None,
        )
        trainer.remove_callback(PrinterCallback)
        comparison = Comparison(trainer)
        # With LoRA, the reference is the same model with its adapters turned off.
        models = [trainer.model] if lora else [trainer.model, trainer.ref_model]
        with nullcontext() if stock else samebits.invariant(*models):
            trainer.train()
    return comparison, trainer.state.log_history[0]["kl"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--exact-head", action="store_true", help="make the ratio exactly 1")
    parser.add_argument("--stock", action="store_true", help="train without samebits")
    comparison, kl = train(**vars(parser.parse_args()))
    ratios, count = comparison.ratios, len(comparison.ratios)
    print(f"hidden states equal the sampler's for {sum(comparison.same_states)} of {count} tokens")
    print(
        f"the ratio is exactly 1 for {ratios.count(1)}, "
        f"and lies in [{min(ratios):.7f}, {max(ratios):.7f}]"
    )
    print(f"the first step's KL is {kl:.2g}")


if __name__ == "__main__":
    main()
