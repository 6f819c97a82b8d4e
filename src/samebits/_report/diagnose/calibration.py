"""A calibration in words."""

from rich.text import Text

from samebits._core.text import figure, listing, plural
from samebits._diagnose.judge.calibrate.calibration import EVIDENCE, Calibration, EngineResult
from samebits._report import terminal

_HONEST = {"rounding": "cleared", "inconclusive": "unsure", "fault": "ACCUSED"}
_PLANTED = {"rounding": "missed", "inconclusive": "unsure", "fault": "caught"}
_STYLES = {"cleared": "green", "caught": "green", "missed": "yellow", "ACCUSED": "red"}
_COLUMNS = ("tokens", "top-5 logprobs", "full logits", ">error ratio", ">max drift")


def tell(found: Calibration) -> None:
    ran = [one for one in found.outcomes if not one.skipped]
    honest, planted = [one for one in ran if one.honest], [one for one in ran if not one.honest]
    caught = [sum(one.verdicts[name] == "fault" for one in planted) for name in EVIDENCE]
    accused = listing(found.accused) if found.accused else f"none of {len(honest)} baseline paths"
    terminal.say(
        f"Of {plural(len(planted), 'planted fault')}, tokens catch {caught[0]}, top-5 logprobs "
        f"{caught[1]} and full logits {caught[2]}. Falsely accused: {accused}.",
        style="bold red" if found.accused else "bold",
    )
    terminal.say(
        f"{found.model} in {found.dtype} against {found.oracle_dtype}, "
        f"{plural(found.prompts, 'prompt')} × {found.tokens} tokens"
    )
    width = max(len(one.name) for one in ran)
    for title, outcomes in (("baseline path", honest), ("planted fault", planted)):
        terminal.say()
        terminal.table((title.ljust(width), *_COLUMNS), map(_row, outcomes))
    if any(one.by_signature or one.skipped for one in found.outcomes):
        terminal.say()
    if any(one.by_signature for one in ran):
        terminal.say("* only by its signature: an unknown fault of this size would not be caught.")
    for one in found.outcomes:
        if one.skipped:
            terminal.say(f"Not run: {one.name}, since {one.skipped}.")
    _tell_tolerances(found, planted)


def _row(one: EngineResult) -> list[terminal.Cell]:
    cells: list[terminal.Cell] = [one.name]
    for name in EVIDENCE:
        word = (_HONEST if one.honest else _PLANTED)[one.verdicts[name]]
        if name == "tokens" and word == "unsure":  # tokens never clear, so this is all they say
            word = "passed" if one.honest else "missed"
        cells.append(Text(word + "*" * (name in one.by_signature), _STYLES.get(word, "")))
    return [*cells, figure(one.ratio), figure(one.drift)]


def _tell_tolerances(found: Calibration, planted: list[EngineResult]) -> None:
    limits = found.tolerances

    def passing(names: list[str]) -> str:
        return f"Lets through: {listing(names)}." if names else "Lets no planted fault through."

    tests = (
        f"Two paths' logits: atol={limits.atol:.2g}, rtol=0. "
        + passing([one.name for one in planted if (one.drift or 0) <= limits.atol]),
        f"Against {found.oracle_dtype} logits, (logits - oracle).std(-1).mean() <= "
        f"{limits.mean_error:.2g}. "
        + passing([one.name for one in planted if (one.error or 0) <= limits.mean_error]),
        f"Tokens: allow one that is within {limits.margin:.2g} of the oracle's best logit.",
    )
    terminal.say()
    terminal.say("Tolerances for your own tests, feeding both sides the same tokens:", style="bold")
    for test in tests:
        terminal.say(test, indent=2)
