"""Holds what a diagnosis found, as data. `_report.diagnose.sentences` words each kind."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["identical", "rounding", "inconclusive", "fault"]
GRAVITY: tuple[Verdict, ...] = ("identical", "rounding", "inconclusive", "fault")

Kind = (
    # Of reading a trace.
    Literal["id_column", "placeholders", "clamped", "gaps", "broken_off", "reordered", "no_id"]
    | Literal["echoed_prompt", "padding", "untrained_length", "not_finite", "unused_fields"]
    # These name the parts of a trace that cannot be judged.
    | Literal["unlisted", "uncounted", "after_gap", "split_characters", "first_prompt_token"]
    | Literal["second_echo", "second_copy", "table_words", "spare_logits", "without_id"]
    | Literal["after_end", "clamped_values", "text", "scored_tokens", "unmasked_padding"]
    # Of an engine's error against the oracle.
    | Literal["ratio", "stretch", "signature", "signature_hint", "near_limit", "non_argmax"]
    | Literal["distant_token", "tokens_alone", "few_steps", "few_logprobs", "coarse_values"]
    | Literal["scattered", "borderline"]
    # Of what else could have caused that error.
    | Literal["experts", "penalty", "avoids_repeats", "ignored_settings", "lenient_acceptance"]
    | Literal["maybe_sampled", "maybe_cut", "steered", "unlisted_tokens", "masked_logits"]
    | Literal["quantised_weights", "rope_switch", "dated_template"]
    # Of the oracle itself.
    | Literal["oracle_neighbours", "oracle_length", "oracle_backends", "shared_departure"]
    # Of where an error starts.
    | Literal["planted", "wrong_choice", "wrong_logits_or_choice", "one_length", "single_steps"]
    | Literal["some_requests", "every_step", "decoding_only", "along_the_way"]
    # Of what was allowed for.
    | Literal["stated_settings", "shown_settings", "raw_logits", "not_chosen", "repeats"]
    | Literal["passed_over_end", "narrower_dtype", "printed_values", "wider_dtype"]
    | Literal["decimals", "digits", "probability_decimals"]
    # Of two traces.
    | Literal["identical", "lone_trace", "parted", "aligned", "shuffled"]
    | Literal["fp32_drift", "unread_differs", "no_values", "one_sided_values", "printed_drift"]
    | Literal["no_baseline", "no_shared_step", "both_rounding", "near_ties", "distant_flip"]
    | Literal["prompts_differ", "settings_differ", "one_sided", "logprobs_differ", "renormalised"]
    | Literal["sampled_apart", "given_apart", "stops_early", "texts_differ", "not_its_best"]
    | Literal["prompt_lengths_differ", "penalised_apart", "end_ignored", "cut_short", "not_greedy"]
    # Of a check of `samebits model`.
    | Literal["same_bits", "nonfinite_rows", "logic_differs", "no_oracle", "growing_error"]
    | Literal["does_not_shrink", "rerouted", "padding_leak", "neighbour_leak", "draft_leak"]
    | Literal["lost_state", "padded_positions", "size_one", "from_size", "padded", "unpadded"]
    | Literal["router"]
    # Of `locate`.
    | Literal["unsteady", "hidden_by_hooks", "offset", "positions_differ", "unpaired_tokens"]
    | Literal["unpaired_modules", "no_output", "masked_outputs"]
    # These hold other findings.
    | Literal["but", "also", "in_trace", "in_both", "in_prompts", "between", "in_plain_decoding"]
    | Literal["and", "at_context", "in_fp32", "only_in", "likely", "after_rerouting"]
)


@dataclass(init=False)
class Finding:
    """A finding has a kind, and the figures, names and other findings that its sentence needs."""

    kind: Kind
    facts: dict[str, Any]

    def __init__(self, kind: Kind, /, **facts: Any) -> None:
        self.kind, self.facts = kind, facts

    def __hash__(self) -> int:
        return hash(self.kind)

    def includes(self, *kinds: Kind) -> bool:
        """Tell whether this finding, or one inside it, is of one of these kinds."""
        inner = (fact for fact in self.facts.values() if isinstance(fact, Finding))
        return self.kind in kinds or any(finding.includes(*kinds) for finding in inner)

    def but(self, doubt: "Finding") -> "Finding":
        return Finding("but", claim=self, doubt=doubt)
