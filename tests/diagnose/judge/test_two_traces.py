import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from command_line import samebits
from diagnose_testing import write


def line(tokens, top=None, prompt=(1, 2)):
    return {"prompt_token_ids": list(prompt), "token_ids": tokens, "top_logprobs": top}


def diagnose(tmp_path, a, b, *options):
    paths = write(tmp_path / "a.jsonl", a), write(tmp_path / "b.jsonl", b)
    return samebits("diagnose", *paths, *options)


A = line([3, 4, 5], [{3: -0.3, 4: -1.425}, {4: -0.7, 9: -0.825, 2: -2.2}, {5: -0.1, 1: -9.1}])
B = line([3, 9, 5], [{4: -1.55, 3: -0.3}, {9: -0.6, 4: -0.85, 1: -2.225}, {5: -5.1, 1: -0.1}])


def test_first_divergence_margins_and_drift_over_the_common_prefix(tmp_path):
    result = diagnose(tmp_path, [A, A], [B, A], "--json")
    flip, aligned = result.json["sequences"]
    assert (result.status, result.json["verdict"]) == (3, "inconclusive")
    assert (flip["first_divergence"], aligned["first_divergence"]) == (1, None)
    assert (flip["tokens"], flip["ulp"], flip["margins_ulp"]) == ([4, 9], 0.125, [1, 2])
    assert result.json["comparison"]["aligned_share"] == 0.5
    assert result.json["comparison"]["max_drift"] == pytest.approx(0.225)  # not step 2's 9.0


def test_the_answer_comes_first_and_fits_the_screen(tmp_path):
    result = diagnose(tmp_path, [A], [B])
    assert result.out.startswith("Inconclusive: 1 of 1 sequence")
    assert "0.25 = 2 ULP" in result.out and "--model" in result.out
    assert max(map(len, result.out.splitlines())) <= 100


def test_identical_means_everything_recorded(tmp_path):
    nudged = line(A["token_ids"], [*A["top_logprobs"][:2], {5: -0.1, 1: -9.1000001}])
    for other, verdict, status in (
        (A, "identical", 0),
        (nudged, "inconclusive", 3),
        (line(A["token_ids"]), "inconclusive", 3),
    ):
        result = diagnose(tmp_path, [A], [other], "--json")
        assert (result.json["verdict"], result.status) == (verdict, status)


def test_tokens_alone_never_clear_an_engine(tmp_path):
    assert "never clear" in diagnose(tmp_path, [line([3, 4])], [line([3, 4])]).words
    result = diagnose(tmp_path, [line([3, 4])], [line([3, 4, 5])], "--json").json
    assert (result["verdict"], result["sequences"][0]["first_divergence"]) == ("inconclusive", 2)


def test_drift_that_no_fp32_path_has_is_a_fault(tmp_path):
    def trace(shift):
        return [line([1] * 9, [{1: -0.1 - shift, 2: -2.4 - n / 7} for n in range(9)])]

    assert diagnose(tmp_path, trace(0), trace(0.05), "--dtype", "fp32").status == 1
    assert diagnose(tmp_path, trace(0), trace(1e-4), "--dtype", "fp32").status == 3
    assert diagnose(tmp_path, trace(0), trace(0.05), "--dtype", "bf16").status == 3


def many(count=4, steps=9):
    """Answers to different prompts, with logprobs that need all their digits."""
    draw = np.random.default_rng(0)
    return [
        line(
            [n] * steps,
            [{n: -draw.uniform(0.3, 1), 9: -draw.uniform(2, 5)} for _ in range(steps)],
            prompt=(n, 1),
        )
        for n in range(count)
    ]


def changed(lines, change):
    return [
        reply
        | {"top_logprobs": [{t: change(v) for t, v in s.items()} for s in reply["top_logprobs"]]}
        for reply in lines
    ]


@pytest.mark.parametrize("key", ["custom_id", "request_id", "prompt_token_ids"])
def test_replies_in_another_order_are_paired(tmp_path, key):
    a = [reply | {"prompt_token_ids": None, key: reply["prompt_token_ids"]} for reply in many()]
    result = diagnose(tmp_path, a, a[::-1], "--dtype", "fp32")
    assert result.status == 0 and "paired by" in result.err
    assert (
        diagnose(tmp_path, a, changed(a[::-1], lambda v: v - 0.05), "--dtype", "fp32").status == 1
    )


def test_ids_that_only_count_requests_do_not_overrule_prompts(tmp_path):
    a, b = (
        [reply | {"id": n} for n, reply in enumerate(lines)] for lines in (many(), many()[::-1])
    )
    assert diagnose(tmp_path, a, b).status == 0


def test_a_requests_text_pairs_it_although_one_reply_has_ids(tmp_path):
    b = [{"request": {"prompt": f"p{n}"}, "response": reply} for n, reply in enumerate(many())]
    a = [reply | {"response": reply["response"] | {"prompt_token_ids": None}} for reply in b]
    assert diagnose(tmp_path, a, b[::-1]).status == 0
    assert "prompts of sequence 0 differ" in diagnose(tmp_path, a[:1], b[1:2]).err


def test_requests_that_only_one_trace_has_are_no_fault(tmp_path):
    a = [reply | {"prompt_token_ids": None, "custom_id": n} for n, reply in enumerate(many(2, 20))]
    (other,) = changed(a[1:], lambda v: v - 0.3)
    for name, status in ((1, 1), (2, 3)):
        b = [a[0], other | {"custom_id": name}]
        assert diagnose(tmp_path, a, b, "--dtype", "fp32").status == status


def test_probabilities_with_few_decimals_are_no_fault(tmp_path):
    printed = changed(many(), lambda v: np.log(round(np.exp(v), 3)))
    assert (
        "3 decimals of probability" in diagnose(tmp_path, many(), printed, "--dtype", "fp32").words
    )


@pytest.mark.parametrize("opening", [0, 12])
def test_another_order_with_nothing_to_pair_by_is_no_fault(tmp_path, opening):
    a = [
        line([9] * opening + reply["token_ids"][opening:], reply["top_logprobs"], prompt=())
        for reply in many(steps=20)
    ]
    result = diagnose(tmp_path, a, a[::-1], "--dtype", "fp32")
    assert result.status == 3 and "another order" in result.words


@pytest.mark.parametrize(
    ("spec", "name"), [(".1f", "1 decimal"), (".2f", "2 decimals"), (".3g", "3 digits")]
)
def test_few_digits_are_no_fault_and_hide_none(tmp_path, spec, name):
    printed = changed(many(), lambda v: float(format(v, spec)))
    result = diagnose(tmp_path, many(), printed, "--dtype", "fp32")
    assert result.status == 3 and f"printing them to {name} " in result.words
    wrong = changed(many(), lambda v: float(format(v * 1.2, spec)))
    assert diagnose(tmp_path, many(), wrong, "--dtype", "fp32").status == 1


def test_other_stated_settings_are_no_fault(tmp_path):
    a, b = many(), changed(many(), lambda v: v * 1.2)
    for stated, status in ((1.0, 1), (1.2, 3)):
        sides = (
            [reply | {"repetition_penalty": x} for reply in s] for s, x in ((a, 1), (b, stated))
        )
        assert diagnose(tmp_path, *sides, "--dtype", "fp32").status == status


def test_a_logit_bias_on_one_side_is_no_fault(tmp_path):
    biased = [reply | {"logit_bias": {"7": 3}} for reply in changed(many(), lambda v: v * 1.2)]
    assert diagnose(tmp_path, many(), biased, "--dtype", "fp32").status == 3


def test_full_logits_against_logprobs(tmp_path):
    logits = np.array([[20.0, 19.0, 3.0], [17.0, 17.125, 2.0]], dtype=np.float32)
    np.save(tmp_path / "a.npy", logits)
    other = write(tmp_path / "b", [line([0, 0], [{0: -0.3, 1: -1.3}, {0: -0.6, 1: -0.85}])])
    (flip,) = samebits("diagnose", tmp_path / "a.npy", other, "--json").json["sequences"]
    assert (flip["first_divergence"], flip["margins_ulp"]) == (1, [1, 2])
    assert flip["max_drift"] == pytest.approx(0.1875)


@pytest.mark.parametrize(
    ("b", "cause"),
    [
        ([A], "has 2 sequences and"),
        ([A, line([3], prompt=(1, 8))], "sequence 1 differ between"),
        ([{"choices": [{"logprobs": {"tokens": ["a"]}}]}] * 2, "only their text"),
    ],
)
def test_traces_that_cannot_be_paired(tmp_path, b, cause):
    result = diagnose(tmp_path, [A, line([3], prompt=(7,))], b)
    assert result.status == 2 and cause in result.err


def test_options_that_make_no_sense(tmp_path):
    assert "needs --dtype" in diagnose(tmp_path, [A], [B], "--model", "x").err
    assert "activations" in diagnose(tmp_path, [A], [B], "--dtype", "fp8").err


def test_needs_no_torch_transformers_or_scipy(tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, scipy=None); "
        f"sys.path.insert(0, {str(Path(__file__).parents[3] / 'src')!r}); "
        "from samebits._cli import main; main()"
    )
    paths = write(tmp_path / "a", [A]), write(tmp_path / "b", [B])
    done = subprocess.run(
        [sys.executable, "-c", program, "diagnose", *paths], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout[:12]) == (3, "Inconclusive"), done.stderr
