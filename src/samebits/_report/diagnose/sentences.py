"""Holds the sentence for each kind of finding.

A sentence is a template or a function of the finding's facts. In a template, `{x}` puts a finding,
a figure or a list into words, and `{x:step}` gives a count with its noun, such as "3 steps".
"""

import math
from collections.abc import Callable
from string import Formatter
from typing import Any

from samebits._core.text import figure, listing, plural
from samebits._diagnose.findings import Finding, Kind
from samebits._diagnose.judge.diagnosis import Settings

FAULTS = {
    "position_off_by_one": "a position off by one",
    "low_precision_rope": "low-precision RoPE",
    "wrong_scale": "a wrong attention scale",
    "wrong_eps": "a wrong norm eps",
}
_PLACE = "step {step} of sequence {sequence}"
_CHECK_PROMPTS = "That is not rounding: check the BOS token, the chat template and any truncation"
_NO_ORACLE = "That is not rounding, and it leaves no exact logits to judge an engine by"


def _identical(bare: bool) -> str:
    caveat = "; that is tokens alone, which never clear an engine" if bare else ""
    return f"the two traces agree in everything that they record{caveat}"


def _parted(count: int, total: int, first: list[int]) -> str:
    text = f"{count:,} of {plural(total, 'sequence')} {'diverges' if count == 1 else 'diverge'}"
    return f"{text}, first at step {first[0]:,}" if first else text


def _one_sided(side: str, settings: Settings, other: Settings, guessed: bool) -> str:
    text = f"{side} has {words(settings)}"
    text = f"{text} and B has {words(other)}" if other else f"only {text}"
    basis = ", to judge by the chosen tokens" if guessed else ""
    return f"{text}{basis}, so it is not rounding that makes the two part"


def _logprobs_differ(side: str, settings: Settings, other: Settings) -> str:
    text = f"{side} has logprobs from after {words(settings)}"
    text = f"{text}, and B from after {words(other)}" if other else f"only {text}"
    return f"the drift is not rounding: {text}"


def _renormalised(trace: str, cut: Settings, ratio: float | None) -> str:
    effect = f", so the mean importance ratio is {near_one(ratio)}" if ratio else ""
    return (
        f"the drift is not rounding. {trace} has logprobs that were renormalised after "
        f"{words(cut) or 'top-p or top-k'}, and the other trace does not{effect}"
    )


def _not_compared(modules: list[str], kinds: list[str], run: str | None) -> str:
    more = f" and {len(modules) - 1:,} more" if modules[1:] else ""
    why = f"it was seen only in {run}" if run else "no rows of it could be paired by token"
    return f"the output of {modules[0] or 'the model'}{more} ({words(kinds)}): {why}"


SENTENCES: dict[Kind, str | Callable[..., str]] = {
    "id_column": "its one id a line is read as one sequence",
    "placeholders": "treated as missing: {count:step} with a placeholder logprob of 0.0 and no "
    "alternatives",
    "clamped": "treated as missing: {count:clamped or null logprob}",
    "gaps": "the server left out tokens that end inside a character, so only the steps before the "
    "first such gap are used in {count:sequence}",
    "broken_off": "aborted or broken off: {count:sequence}",
    "reordered": "paired by {keys}; its sequences are numbered as those of {other}",
    "no_id": "sequence {sequence} is cut at step {step}, whose text gives no id",
    "echoed_prompt": "each sequence starts with its prompt, which is left out",
    "padding": "left out: {count:token} of padding after end-of-text",
    "untrained_length": "its longest sequence needs {length} positions, past the {trained} that "
    "the model was trained on",
    "not_finite": "{trace} has no finite logprob for the very token of {count:step}, as when a "
    "server writes null or -9999 in its place",
    "unused_fields": "{names} could not be applied, and may change what the other fields mean",
    "unlisted": "tokens that the reply does not list",
    "uncounted": "tokens that the reply does not count",
    "after_gap": "steps after a gap",
    "split_characters": "logprobs of characters that span tokens",
    "first_prompt_token": "the logprob of the prompt's first token",
    "second_echo": "echoed logprobs",
    "second_copy": "a second, different logprob for the chosen token",
    "table_words": "the words around the ids",
    "spare_logits": "logits after the last token",
    "without_id": "tokens whose text gives no id",
    "after_end": "logprobs after end-of-text",
    "clamped_values": "clamped or null logprobs",
    "text": "the generated text",
    "scored_tokens": "which prompt tokens have logprobs",
    "unmasked_padding": "padding with no attention_mask",
    "ratio": "the error is {ratio}× that of baseline {dtype} paths",
    "stretch": "over {length:step} from "
    + _PLACE
    + ", the error is {ratio}× that of baseline paths",
    "signature": lambda size, fault: f"{words(size)}, with the signature of {FAULTS[fault]}",
    "signature_hint": lambda size, fault: f"{words(size)}, but there is a sign of {FAULTS[fault]}",
    "near_limit": "{finding}, near rounding's limit",
    "non_argmax": "at {count} of {total:step} the chosen token is up to {gap} nats below the "
    "best, where rounding explains about {allowed}",
    "distant_token": "a chosen token is {gap} nats below the best",
    "tokens_alone": "tokens alone never clear an engine",
    "few_steps": "{count:step} with logprobs cannot clear an engine",
    "few_logprobs": "only {count} of {total} steps have logprobs",
    "coarse_values": "the values were stored too coarsely to show rounding in {dtype}",
    "scattered": "{size}, but it varies too much between steps to be sure",
    "borderline": "{size}: more than most honest kernels show, too little to prove a fault",
    "experts": "in a mixture of experts, rounding can send a token to another expert",
    "penalty": "{settings}, such as a server's default, explains every choice",
    "avoids_repeats": "each avoids a repeat, as a repetition penalty would",
    "ignored_settings": "the server seems to have ignored the request, and applied {settings}",
    "lenient_acceptance": "a lenient acceptance of drafts could have chosen these tokens",
    "maybe_sampled": "sampling at a temperature of {temperature} could do that too",
    "maybe_cut": "top-k or top-p would change a sampled token's logprob too",
    "steered": "the request's {names} may change logprobs too",
    "unlisted_tokens": "tokens that the reply does not list would do that too",
    "masked_logits": "{count:step} have no finite logit for tokens that the model ranks above "
    "others which have one",
    "quantised_weights": "the reply names quantised weights, {name}, so give that file as --model",
    "oracle_neighbours": "even in {dtype}, {module} makes a row depend on the other rows' values, "
    f"by up to {{drift}} in a logit. {_NO_ORACLE}. Invariant kernels cannot cure it",
    "oracle_length": "even in {dtype}, a row's logits move by {drift} between passes of {low} and "
    f"{{high}} tokens. {_NO_ORACLE}",
    "oracle_backends": "even in {dtype}, the model's {name} and eager attention differ by up to "
    f"{{drift}} in a logit. {_NO_ORACLE}",
    "shared_departure": f"both sides chose such a token at {_PLACE}, so the engines may have had "
    "another prompt or other weights than the oracle",
    "rope_switch": "an engine may use longrope's long factors from the first token on, and the "
    "oracle does so only past {length} tokens",
    "dated_template": "the chat template writes today's date into the prompt, and the engine's "
    "prompt may hold another",
    "planted": lambda fault: FAULTS[fault],
    "wrong_choice": "a wrong acceptance or another fault in choosing the token, since the logprobs "
    "do not account for it",
    "wrong_logits_or_choice": "wrong logits or a wrong acceptance; logprobs at those steps would "
    "tell which",
    "one_length": "a limit reached at one length: a sliding window, a page boundary or a "
    "table's end",
    "single_steps": "single steps go wrong: a mask in draft or tree verification, or a "
    "window's edge",
    "some_requests": "only some requests go wrong: padding, batching, a reused prefix or "
    "their prompts",
    "every_step": "something that every step shares, which fits almost any cause, from other "
    "weights or prompt tokens to positions under padding",
    "decoding_only": "the prefill is right and decoding is not: positions, the KV cache or "
    "its mask",
    "along_the_way": "the KV cache or a mask goes wrong along the way, as when a rejected "
    "draft is kept",
    "stated_settings": "the request or the server's default has {settings}; that is allowed for",
    "shown_settings": "the logprobs show {settings}; what remains is judged. If you did not set "
    "that, it is the server's default, or the logits are wrongly scaled",
    "raw_logits": "the values are raw logits, not logprobs; that is allowed for",
    "not_chosen": "chosen tokens were not judged, since the request states {names}",
    "repeats": "left out: {count:exact repeat} of other sequences",
    "passed_over_end": "end-of-text was passed over at {count:step}, as a minimum length or "
    "ignore_eos would do; that is allowed for",
    "narrower_dtype": lambda dtype, stored: (
        f"the values lie on a grid too coarse for {dtype}. "
        f"If the engine computes in {' or '.join(stored)}, say so with --dtype"
    ),
    "printed_values": "the values were rounded to {storage}; that alone is never called a fault",
    "decimals": "{count:decimal}",
    "digits": "{count:digit}",
    "probability_decimals": "{count:decimal} of probability",
    "wider_dtype": "this is far more exact than {dtype}. If the engine computes in a wider dtype, "
    "give that as --dtype: the test is then much stricter",
    "identical": _identical,
    "lone_trace": "one trace without its model leaves nothing to compare it with",
    "parted": _parted,
    "aligned": "the tokens all agree",
    "shuffled": "they seem to be in another order or to answer other requests, and no ids or "
    "prompts pair them",
    "fp32_drift": "a typical step drifts by {drift}, far beyond rounding in fp32, so at least one "
    "side has a fault, a lossy step or other sampling settings",
    "unread_differs": "the traces differ in what is not judged: {names}",
    "no_values": "tokens alone cannot tell rounding from a fault",
    "one_sided_values": "some values are in only one trace",
    "printed_drift": "the values differ by no more than printing them to {storage} explains",
    "no_baseline": "without the model there is no baseline error to measure the drift against, "
    "which is up to {drift}",
    "no_shared_step": "the traces share no step",
    "both_rounding": "the traces' errors are {first}× and {second}× that of baseline paths",
    "near_ties": "rounding explains where the two part, in {count:sequence}. At "
    f"{_PLACE} the two tokens are {{margin}} nats apart, and rounding allows {{allowed}}",
    "distant_flip": f"rounding does not explain the flip at {_PLACE}: the two tokens are "
    "{margin} nats apart, and rounding allows {allowed}",
    "not_its_best": f"rounding does not explain the flip at {_PLACE}: {{side}} passed over a token "
    "that its own logprobs put {margin} nats higher",
    "prompts_differ": "the prompts of sequence {sequence} differ, from {unit} {at} on. "
    + _CHECK_PROMPTS,
    "prompt_lengths_differ": "the prompts of sequence {sequence} differ in length. "
    + _CHECK_PROMPTS,
    "settings_differ": "the traces state different values of {names}, which is not rounding",
    "one_sided": _one_sided,
    "penalised_apart": f"rounding does not explain the flip at {_PLACE}: the two sides apply "
    "{settings} differently, as when only one counts the prompt's tokens as repeats",
    "logprobs_differ": _logprobs_differ,
    "renormalised": _renormalised,
    "sampled_apart": f"the tokens of {{sides}} were sampled, so it is chance that they part "
    f"at {_PLACE}",
    "given_apart": f"the two sides were given different tokens at {_PLACE}",
    "stops_early": f"{{side}} stops at {_PLACE} and the other goes on. Look at token limits, stop "
    "strings and end-of-text tokens",
    "texts_differ": "sequence {sequence} has other text in each trace, beyond the tokens compared",
    "end_ignored": f"at {_PLACE}, one side ends its text and the other is not allowed to. Look at "
    "ignore_eos, minimum lengths and end-of-text tokens",
    "cut_short": f"{{side}} has no token ids from {_PLACE} on, and the two may part after that",
    "not_greedy": "a side does not keep to its own best token, so a sampler or a penalty may be "
    "why they part",
    "same_bits": "every row has the same bits",
    "nonfinite_rows": "{path} gives NaN or infinite logits in {count:row}, where plain decoding's "
    "are finite",
    "logic_differs": "rows differ though every op is invariant, so logic differs",
    "no_oracle": "the model does not fit in memory in a wider dtype",
    "growing_error": "plain decoding's error grows {growth}× by position {position}, as when "
    "rotary angles are held in too little precision",
    "does_not_shrink": "the drift is {narrow}, and still {wide} in fp32, where rounding would be "
    "thousands of times smaller",
    "rerouted": "{tokens} of {total} tokens were rerouted to other experts, first in {module}",
    "router": "rerouted experts: {rerouted}, though that router's input was right",
    "padding_leak": "padding that is not masked: the logits change with the tokens in it",
    "neighbour_leak": "a leak between sequences: the logits change with the other rows of "
    "the batch",
    "draft_leak": "rejected drafts that stay visible: the logits change with their tokens",
    "lost_state": "a lost recurrent state: the first wrong logits stay as they are when the state "
    "in the cache is wiped",
    "padded_positions": "wrong positions under padding: the logits are right without padding, and "
    "do not depend on what it holds",
    "size_one": "at batch size 1",
    "from_size": "from batch size {size}",
    "padded": "with padding",
    "unpadded": "without padding",
    "unsteady": "no op was blamed, since {run} gives other bits when it is run again. Look for "
    "dropout, a cache that is not emptied, or a kernel that is not deterministic",
    "hidden_by_hooks": "the runs agree once submodules have hooks, so suspect fused or "
    "compiled code",
    "offset": "in {run}, a sequence follows {count:token} that the other run does not feed before "
    "it. If it can see them, that alone changes it",
    "positions_differ": "one token has the position {ours} in run_a, but {theirs} in run_b",
    "unpaired_tokens": "{count} of the {total:token} of {run}, not in the other run",
    "unpaired_modules": _not_compared,
    "no_output": "the model's output, which has no floats that both runs give for one token",
    "masked_outputs": "outputs that are -inf in both runs, as for masked tokens",
    "but": "{claim}; but {doubt}",
    "and": "{first}; {second}",
    "also": "also: {finding} ({verdict})",
    "in_trace": "in {trace}, {finding}",
    "in_both": "both traces have one; {finding}",
    "in_prompts": "in the prompts' logprobs, {finding}",
    "between": "between the two traces, {finding}",
    "in_plain_decoding": "plain decoding: {finding}",
    "at_context": "at a context of {length} tokens, {finding}",
    "in_fp32": "re-run in fp32, {finding}",
    "only_in": lambda finding, common: f"{words(finding)}, only {' '.join(map(words, common))}",
    "likely": "{finding}. Likely kind: {cause}",
    "after_rerouting": "{finding}. In the text that drifted most, {rerouted}",
}


class _Words(Formatter):
    def format_field(self, value: Any, spec: str) -> str:
        return plural(value, spec) if spec else words(value)


def words(value: Any) -> str:
    """Put a finding, a figure, a list of names or a sampler's settings in words."""
    match value:
        case Finding(kind, facts):
            template = SENTENCES[kind]
            return template(**facts) if callable(template) else _Words().format(template, **facts)
        case int():
            return f"{value:,}"
        case float():
            return figure(value)
        case dict() | list():
            items = map(_setting, value, value.values()) if isinstance(value, dict) else value
            return listing(map(words, items))[:400] if value else ""
    return str(value)


def sentence(finding: Finding) -> str:
    text = words(finding)
    return f"{text[0].upper()}{text[1:]}."


def near_one(ratio: float) -> str:
    """Write a ratio with two digits of its distance from 1."""
    if not 0.1 < ratio < 10:
        return f"{ratio:.2g}"
    return f"{ratio:.{max(2, 1 - math.floor(math.log10(abs(ratio - 1) or 1)))}f}"


def _setting(key: str, size: float) -> str:
    if key.startswith(("top", "min")):
        return f"{key.replace('_', '-')} {size:.3g}"
    return f"a {key.replace('_', ' ')} of {size:.3g}"
