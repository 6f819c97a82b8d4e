"""Tiny models on disk, the traces that they give, and the command line run in this process."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from command_line import samebits
from samebits._hf.loading import load_model, open_model
from samebits._hf.paths import Text, greedy
from samebits._hf.prompts import DEFAULT_PROMPTS
from samebits._hf.session import Session
from tiny_models import tiny_model

PROMPTS = ["The tide", "A train left", "Dear Ms Okafor", "To repot a", "In chess", "The soup was"]
STEPS = 24


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def tiny_tokenizer(texts=DEFAULT_PROMPTS, all_bytes=False):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if all_bytes else []
    texts = texts if all_bytes else [text.encode("ascii", "ignore").decode() for text in texts]
    size = 262 if all_bytes else 211
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    template = "{% for message in messages %}Q: {{ message.content }}{% endfor %} A:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


class Engine:
    """A tiny model saved in `folder`, and its greedy decodes in one dtype."""

    def __init__(self, folder, kind, dtype, steps=STEPS, **changes):
        self.folder, self.dtype, self.tokenizer = folder, dtype, tiny_tokenizer()
        model = tiny_model(kind, **changes)
        model.get_output_embeddings().weight.data *= 3  # margins like a trained model's
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.source = open_model(str(folder))
        self.model = load_model(self.source, dtype, "cpu")
        if kind == "gemma2":
            self.model.set_attn_implementation("eager")
        self.texts, self.logits = self.decode(self.tokenizer(PROMPTS)["input_ids"], steps)

    def decode(self, prompts, steps=STEPS):
        runs = [list(greedy(self.model, prompt, steps)) for prompt in prompts]
        texts = [Text(p, [token for token, _ in run]) for p, run in zip(prompts, runs, strict=True)]
        return texts, [torch.stack([row for _, row in run]) for run in runs]

    def lines(self, logits=None, texts=None, top=5, values=lambda x: x.log_softmax(-1)):
        lines = []
        for text, rows in zip(texts or self.texts, logits or self.logits, strict=True):
            line = {"prompt_token_ids": list(text.prompt), "token_ids": list(text.tokens)}
            if top:
                best, ids = values(rows.float()).topk(top)
                steps = zip(ids.tolist(), best.tolist(), strict=True)
                line["top_logprobs"] = [dict(zip(*step, strict=True)) for step in steps]
            lines.append(line)
        return lines

    def broken(self, fault):
        return self.lines([fault(self.model, text) for text in self.texts])

    def diagnose(self, *arguments, dtype=None):
        options = "--model", self.folder, "--dtype", dtype or self.dtype, "--device", "cpu"
        return samebits("diagnose", *arguments, *options)

    def judged(self, path, lines, *arguments):
        """The JSON for one trace."""
        return self.diagnose(write(path / "trace.jsonl", lines), "--json", *arguments).json[
            "traces"
        ][0]


def generated(engine, choose):
    """Free decoding, with `choose(step, logits, ids so far)` picking each token."""
    texts, logits = [], []
    for text in engine.texts:
        session, ids, rows = Session(engine.model), list(text.prompt), []
        for step in range(STEPS):
            rows.append(session.feed([ids[-1:] if step else ids], [], 1)[0, 0])
            ids.append(int(choose(step, rows[-1].float(), ids)))
        texts.append(Text(text.prompt, ids[len(text.prompt) :]))
        logits.append(torch.stack(rows))
    return logits, texts
