from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diagnose_testing import PROMPTS, STEPS, Engine, generated, tiny_tokenizer, write
from engine_replies import text_maps
from samebits._diagnose.judge import faults
from samebits._diagnose.judge.vocabulary import Vocabulary
from samebits._hf.loading import open_model
from samebits._hf.paths import Text


def test_honest_decoding_is_rounding_and_says_what_it_could_have_missed(bf16, tmp_path):
    result = bf16.diagnose(write(tmp_path / "trace", bf16.lines()))
    assert result.status == 0 and result.out.startswith("Rounding: ")
    for part in ("95% interval", "Log-likelihood", "Could have missed", "Next: "):
        assert part in result.words
    assert max(map(len, result.out.splitlines())) <= 100


@pytest.mark.parametrize(
    ("fault", "step", "kind"),
    [
        (faults.position_off_by_one, 1, "a position off by one"),
        (faults.rejected_token_kept, 8, "rejected draft"),
        (faults.top_left_causal_mask, 8, "mask"),
        (faults.tree_sibling_leak, 8, "mask"),
        (faults.window_off_by_one, STEPS - 1, "window"),
        (faults.low_precision_rope, 0, "low-precision RoPE"),
        (faults.wrong_scale, 0, "scale"),
        (faults.wrong_eps, 0, "eps"),
    ],
)
def test_each_fault_is_placed_and_named_in_fp32(fp32, tmp_path, fault, step, kind):
    result = fp32.judged(tmp_path, fp32.broken(fault))
    assert (result["verdict"], result["onset"]["step"]) == ("fault", step)
    assert kind in result["kind"]


def test_two_traces_name_the_faulty_one(bf16, tmp_path):
    good = write(tmp_path / "good", bf16.lines())
    bad = write(tmp_path / "bad", bf16.broken(faults.top_left_causal_mask))
    result = bf16.diagnose(good, bad, "--json")
    assert result.status == 1 and str(bad) in result.json["summary"]
    assert [trace["verdict"] for trace in result.json["traces"]] == ["rounding", "fault"]
    assert bf16.diagnose(good, good, "--json").json["verdict"] == "identical"
    assert bf16.diagnose(bad, bad, "--json").json["verdict"] == "fault"


def test_a_wrong_acceptance_is_a_fault_although_the_logprobs_are_clean(bf16, tmp_path):
    run = generated(bf16, lambda step, row, ids: row.topk(40).indices[39 * (step == 11)])
    result = bf16.judged(tmp_path, bf16.lines(*run))
    assert (result["verdict"], result["onset"]["step"], result["non_argmax"]) == ("fault", 11, 6)
    assert "wrong acceptance" in result["kind"] and result["ratio"]["high"] < 1.5
    assert result["gap"]["high"] < 0
    assert bf16.judged(tmp_path, bf16.lines(*run, top=0))["verdict"] == "fault"


def test_sampling_is_recognised_and_not_accused(bf16, tmp_path):
    draw = torch.Generator().manual_seed(0)
    run = generated(bf16, lambda _, row, ids: (row / 0.8).softmax(0).multinomial(1, generator=draw))
    result = bf16.judged(tmp_path, bf16.lines(*run))
    assert result["verdict"] == "rounding" and 0.6 <= result["sampled_at"] <= 1
    tokens = bf16.lines(*run, top=0)
    assert bf16.judged(tmp_path, tokens)["verdict"] == "inconclusive"
    assert "look sampled" in bf16.diagnose(tmp_path / "trace.jsonl").words
    assert bf16.judged(tmp_path, tokens, "--greedy")["verdict"] == "fault"


def test_tokens_that_a_grammar_chose_are_not_accused(fp32, tmp_path):
    lines = fp32.lines(*generated(fp32, lambda _, row, ids: row[:9].argmax()))
    assert fp32.judged(tmp_path, lines, "--greedy")["verdict"] == "fault"
    result = fp32.judged(tmp_path, [line | {"grammar": "digits"} for line in lines], "--greedy")
    assert result["verdict"] == "rounding" and "request states grammar" in result["notes"][0]


def test_a_repetition_penalty_is_not_accused(fp32, tmp_path):
    run = generated(fp32, lambda _, row, ids: row.index_fill(0, torch.tensor(ids), -99).argmax())
    result = fp32.judged(tmp_path, fp32.lines(*run))
    assert result["verdict"] == "inconclusive" and "repetition penalty" in result["reason"]


@pytest.mark.parametrize(("temperature", "top"), [(0.7, 5), (1.337, 5), (0.5, 1)])
def test_one_temperature_is_reported_and_allowed_for(fp32, tmp_path, temperature, top):
    lines = fp32.lines(top=top, values=lambda x: (x / temperature).log_softmax(-1))
    result = fp32.judged(tmp_path, lines)
    assert result["verdict"] == "rounding"
    assert result["logprob_temperature"] == pytest.approx(temperature, rel=1e-4)


def test_a_fault_shows_through_a_temperature(fp32, tmp_path):
    logits = [faults.wrong_scale(fp32.model, text) / 0.7 for text in fp32.texts]
    result = fp32.judged(tmp_path, fp32.lines(logits))
    assert result["verdict"] == "fault"
    assert result["logprob_temperature"] == pytest.approx(0.7, rel=0.02)


@pytest.mark.parametrize(
    ("top", "values", "verdict"),
    [
        (5, lambda x: x, "rounding"),
        (1, lambda x: x, "rounding"),
        (1, lambda x: x.log_softmax(-1), "rounding"),
        (3, lambda x: x - x.topk(3).values.logsumexp(-1, keepdim=True), "rounding"),
        (0, None, "inconclusive"),
        (5, lambda x: x.log_softmax(-1).double().round(decimals=2), "inconclusive"),
        (5, lambda x: x.log_softmax(-1).half().float(), "inconclusive"),
    ],
    ids=["raw", "one raw", "one", "renormalised", "tokens", "two decimals", "stored in fp16"],
)
def test_ways_of_recording_an_honest_engine(fp32, tmp_path, top, values, verdict):
    assert fp32.judged(tmp_path, fp32.lines(top=top, values=values))["verdict"] == verdict


def test_repeating_a_short_trace_does_not_clear_it(bf16, tmp_path):
    result = bf16.diagnose(write(tmp_path / "trace", bf16.lines()[:1] * 10), "--json").json
    assert (result["verdict"], len(result["sequences"])) == ("inconclusive", 10)


def test_a_narrower_dtype_than_stated_is_pointed_out(bf16, tmp_path):
    result = bf16.diagnose(write(tmp_path / "trace", bf16.lines()), dtype="fp32")
    assert result.status == 1 and "too coarse for fp32" in result.words


def test_full_logits_with_prompts_from_a_file(bf16, tmp_path):
    logits = torch.stack(bf16.logits).float()
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    def status(values):
        np.save(tmp_path / "logits.npy", values.numpy())
        return bf16.diagnose(tmp_path / "logits.npy", "--prompts", tmp_path / "prompts.txt").status

    assert status(logits) == 0
    assert status(torch.nn.functional.pad(logits, (0, 13), value=-torch.inf)) == 0
    assert status(logits[..., :100]) == 2
    logits[..., -8:] -= 5  # a wrong last tile, which no leading token need show
    assert status(logits) == 1


def test_one_forward_pass_over_given_tokens(fp32, tmp_path):
    ids = torch.randint(211, (1, 150), generator=torch.Generator().manual_seed(0))
    torch.save({"input_ids": ids, "logits": fp32.model(ids).logits}, tmp_path / "pass.pt")
    assert fp32.diagnose(tmp_path / "pass.pt", "--json").json["verdict"] == "rounding"


def test_prompt_logprobs_are_judged_too(fp32, tmp_path):
    def scored(fault):
        lines = []
        for text in fp32.texts:
            ids = [*text.prompt, *text.tokens]
            rows = fault(fp32.model, Text(ids[:1], ids[1:])).log_softmax(1)
            values = [{n: {"logprob": row[n].item()}} for n, row in zip(ids[1:], rows, strict=True)]
            new = fp32.lines(*fp32.decode([ids], steps=2)[::-1])[0]
            lines.append(new | {"prompt_logprobs": [None, *values]})
        return fp32.judged(tmp_path, lines)

    assert scored(faults.unbroken)["verdict"] == "rounding"
    result = scored(faults.wrong_scale)
    assert result["verdict"] == "fault" and "prompts' logprobs" in result["reason"]


@pytest.mark.parametrize("value", [None, -9999.0, -float("inf")])
def test_a_logprob_that_is_not_finite_is_never_rounding(fp32, tmp_path, value):
    lines = fp32.lines()
    lines[2]["top_logprobs"][5][lines[2]["token_ids"][5]] = value
    path = write(tmp_path / "trace", lines)
    for result in (fp32.diagnose(path), fp32.diagnose(path, path)):
        assert result.status == 3 and "no finite logprob" in result.words


SPELLINGS = {
    "sglang": lambda piece: piece.decode("latin-1"),
    "vllm": lambda piece: "\ufffd",
    "openai": lambda piece: "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece),
}


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    """Half of its tokens are parts of characters."""
    engine = Engine(tmp_path_factory.mktemp("bytes"), "llama", "fp32", vocab_size=262)
    tiny_tokenizer(["é è à ü ñ ç"] * 9, all_bytes=True).save_pretrained(engine.folder)
    return engine, Vocabulary(open_model(str(engine.folder)), None).texts


@pytest.mark.parametrize("ids", [True, False], ids=["ids", "text"])
@pytest.mark.parametrize("server", SPELLINGS)
def test_parts_of_characters_are_no_fault(bytewise, tmp_path, server, ids):
    engine, pieces = bytewise

    def spell(token):
        try:
            return pieces[token].decode()
        except UnicodeError:
            return SPELLINGS[server](pieces[token])

    def replies(lines):
        for line in lines:
            steps = zip(line["token_ids"], line.pop("top_logprobs"), strict=True)
            maps = text_maps(spell, [(t, {t: -9.0} | top) for t, top in steps])
            yield {"choices": [line | {"logprobs": maps} | ({} if ids else {"token_ids": None})]}

    result = engine.diagnose(write(tmp_path / "trace", replies(engine.lines())))
    assert result.status == 0 if ids else result.status != 1, result.out + result.err
    assert "another tokenizer" not in result.err
    if ids:
        assert (
            engine.judged(tmp_path, replies(engine.broken(faults.wrong_scale)))["verdict"]
            == "fault"
        )


def chat_replies(engine, name):
    asked = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = engine.tokenizer.apply_chat_template(asked)["input_ids"]
    texts, logits = engine.decode(prompts)
    for line in engine.lines(logits, texts):
        steps = [[name(n) | {"logprob": v} for n, v in top.items()] for top in line["top_logprobs"]]
        content = [step[0] | {"top_logprobs": step} for step in steps]
        yield {
            "choices": [{"message": {}, "logprobs": {"content": content}}],
            "usage": {"prompt_tokens": len(line["prompt_token_ids"])},
        }


def test_a_chat_reply_without_ids_or_prompt(fp32, tmp_path):
    replies = chat_replies(fp32, lambda n: {"token": fp32.tokenizer.decode(n)})
    trace, prompts = write(tmp_path / "chat", replies), tmp_path / "prompts.txt"
    assert "--prompts" in fp32.diagnose(trace).err
    for given, status, cause in (
        (PROMPTS, 0, ""),
        (PROMPTS[:2], 2, "has 2 prompts"),
        (PROMPTS[::-1], 2, "the engine counted"),
    ):
        prompts.write_text("\n".join(given))
        result = fp32.diagnose(trace, "--prompts", prompts)
        assert result.status == status and cause in result.err


def test_a_wrong_tokenizer_is_named(fp32, tmp_path):
    other = tiny_tokenizer([prompt[::-1] for prompt in PROMPTS] + ["quick brown fox jumps"] * 2)
    spell = lambda n: other.decode(n % len(other))  # noqa: E731
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    for name in (lambda n: {"id": n, "token": spell(n)}, lambda n: {"token": f"zq{n}"}):
        trace = write(tmp_path / "chat", chat_replies(fp32, name))
        result = fp32.diagnose(trace, "--prompts", tmp_path / "prompts.txt")
        assert result.status == 2 and "another tokenizer" in result.err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"prompt_token_ids": [1], "token_ids": [2, 211]}, "step 1 has the token id 211"),
        ({"prompt_token_ids": [500], "token_ids": [2]}, "token id 500"),
        ({"prompt": "a", "token_ids": [2], "top_logprobs": [{2: -1, 999: -2}]}, "token id 999"),
    ],
)
def test_ids_beyond_the_vocabulary(fp32, tmp_path, line, cause):
    result = fp32.diagnose(write(tmp_path / "trace", [line]))
    assert result.status == 2 and cause in result.err


def test_output_that_starts_with_its_prompt_and_ends_in_padding(tmp_path):
    engine = Engine(tmp_path, "gpt2", "fp32", steps=6, eos_token_id=210)
    text = engine.texts[0]
    end = int(faults.unbroken(engine.model, Text(text.prompt, [*text.tokens, 0]))[-1].argmax())
    engine.source.config.eos_token_id = end
    engine.source.config.save_pretrained(tmp_path)
    ids = [*text.prompt, *text.tokens, end, 0, 0, 0]
    result = engine.judged(tmp_path, [{"prompt_token_ids": text.prompt, "token_ids": ids}])
    assert (result["verdict"], result["non_argmax"]) == ("inconclusive", 0)
    long = write(tmp_path / "long", [{"prompt_token_ids": [1] * 250, "token_ids": [2] * 9}])
    assert "position table" in engine.diagnose(long).err


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("gemma2", "fp32"),
        ("mistral", "fp16"),
        ("gpt2", "bf16"),
        ("bloom", "fp32"),
        ("mamba", "fp32"),
        ("mixtral", "fp32"),
        ("mixtral", "bf16"),
    ],
)
def test_honest_decoding_of_other_architectures(tmp_path, kind, dtype):
    engine = Engine(tmp_path, kind, dtype, steps=12)
    verdict = engine.judged(tmp_path, engine.lines())["verdict"]
    assert verdict == "rounding" if dtype == "fp32" else verdict != "fault"


def test_a_long_text_is_rescored_in_chunks(fp32, tmp_path):
    texts, logits = fp32.decode([list(range(200)) * 10], steps=70)
    result = fp32.diagnose(write(tmp_path / "trace", fp32.lines(logits, texts)), "--json")
    assert result.json["verdict"] == "rounding" and result.json["traces"][0]["rows"] == 70
    assert "trained on" in result.err


def test_frequent_runners_up_are_a_fault_but_top_2_sampling_is_not(fp32, tmp_path):
    draw = torch.Generator().manual_seed(0)

    def top_2(_, row, ids):
        best = row.topk(2)
        return best.indices[best.values.softmax(0).multinomial(1, generator=draw)]

    assert fp32.judged(tmp_path, fp32.lines(*generated(fp32, top_2)))["verdict"] != "fault"
    run = generated(fp32, lambda step, row, ids: row.topk(2).indices[int(step % 8 == 3)])
    assert fp32.judged(tmp_path, fp32.lines(*run))["verdict"] == "fault"


def test_an_absurd_but_finite_value_is_named(fp32, tmp_path):
    lines = fp32.lines()
    lines[2]["top_logprobs"][5][lines[2]["token_ids"][5]] = 1e25
    assert "step 5 has a NaN or overflowing" in fp32.diagnose(write(tmp_path / "t", lines)).err


def test_sentencepiece_text_becomes_ids():
    pieces = {"<0x41>": 0, "<0xE2>": 1, "A": 2, "▁the": 3, "the": 4, "</s>": 5}
    source = SimpleNamespace(tokenizer=SimpleNamespace(get_vocab=lambda: pieces))
    texts = b" the", "▁the".encode(), b"the", b"A", b"\xe2", b"</s>", "\ufffd".encode()
    assert list(map(Vocabulary(source, None).readings, texts)) == [[3], [3], [4], [2], [1], [5], []]
