"""Prints which planted faults a calibration caught, and the tolerances that follow."""

import json
from dataclasses import asdict

from rich.text import Text

from samebits._core.text import figure, listing, plural
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.calibrate import EVIDENCE, Calibration, EngineResult
from samebits._report import terminal
from samebits._report.diagnose.sentences import words

_HONEST = {"rounding": "cleared", "inconclusive": "unsure", "fault": "ACCUSED"}
_PLANTED = {"rounding": "missed", "inconclusive": "unsure", "fault": "caught"}
_STYLES = {"cleared": "green", "caught": "green", "missed": "yellow", "ACCUSED": "red"}
_COLUMNS = ("tokens", "top-5 logprobs", "full logits", ">error ratio", ">max drift")

_LEGEND = (
    "The first three columns give the verdict with each kind of evidence. Error ratio: the error "
    "against the model in a wider dtype, over that of a correct run. Max drift: the largest change "
    "of a logit from cached decoding."
)


def tell_calibration(calibration: Calibration, in_json: bool) -> None:
    if in_json:
        print(json.dumps(asdict(calibration), indent=2, allow_nan=False))
        return
    ran = [result for result in calibration.outcomes if not result.skipped]
    honest = [result for result in ran if result.honest]
    planted = [result for result in ran if not result.honest]
    caught = [sum(result.verdicts[name] == "fault" for result in planted) for name in EVIDENCE]
    accused = listing(calibration.accused or [f"none of {len(honest)} correct paths"])
    terminal.say(
        f"Of {plural(len(planted), 'planted fault')}, tokens catch {caught[0]}, top-5 logprobs "
        f"{caught[1]} and full logits {caught[2]}. Falsely accused: {accused}.",
        style="bold red" if calibration.accused else "bold",
    )
    terminal.say(
        f"{calibration.model} in {calibration.dtype} against {calibration.oracle_dtype}, "
        f"{plural(calibration.prompts, 'prompt')} × {calibration.tokens} tokens"
    )
    width = max(len(result.name) for result in ran)
    for title, outcomes in (("correct path", honest), ("planted fault", planted)):
        terminal.say()
        terminal.table((title.ljust(width), *_COLUMNS), map(_row, outcomes))
    terminal.say()
    terminal.say(_LEGEND, style="dim")
    if any(result.by_signature for result in ran):
        terminal.say("* only by its signature: an unknown fault of this size would not be caught.")
    for result in calibration.outcomes:
        if result.skipped:
            terminal.say(f"Not run: {result.name}, since {result.skipped}.")
    _tell_tolerances(calibration, planted)


def tell_flaw(flaw: Finding) -> None:
    terminal.warn(f"nothing can be calibrated on this model: {words(flaw)}")


def _row(result: EngineResult) -> list[terminal.Cell]:
    cells: list[terminal.Cell] = [result.name]
    for name in EVIDENCE:
        word = (_HONEST if result.honest else _PLANTED)[result.verdicts[name]]
        if name == "tokens" and word == "unsure":  # tokens never clear, so this is all they say
            word = "passed" if result.honest else "missed"
        cells.append(Text(word + "*" * (name in result.by_signature), _STYLES.get(word, "")))
    return [*cells, figure(result.ratio), figure(result.drift)]


def _tell_tolerances(calibration: Calibration, planted: list[EngineResult]) -> None:
    limits = calibration.tolerances

    def passing(names: list[str]) -> str:
        return f"Lets through: {listing(names)}." if names else "Lets no planted fault through."

    tests = (
        f"Two paths' logits: atol={limits.atol:.2g}, rtol=0. "
        + passing([result.name for result in planted if (result.drift or 0) <= limits.atol]),
        f"Against {calibration.oracle_dtype} logits, (logits - oracle).std(-1).mean() <= "
        f"{limits.mean_error:.2g}. "
        + passing([result.name for result in planted if (result.error or 0) <= limits.mean_error]),
        f"Tokens: allow one that is within {limits.margin:.2g} of the oracle's best logit.",
    )
    terminal.say()
    terminal.say("Tolerances for your own tests, feeding both sides the same tokens:", style="bold")
    for test in tests:
        terminal.say(test, indent=2)
