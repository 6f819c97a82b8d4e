"""Gives a title and a sentence for each change that the gate finds."""

from samebits._core.records.record import CheckResult, Record
from samebits._core.text import duration, figure, listing, plural
from samebits._gate.cover import Narrowing, narrowing
from samebits._gate.review import EnvChange
from samebits._gate.rules import DRIFT_GROWTH, Change, Topic
from samebits._report.cover import gaps, left_out
from samebits._report.record import accuracy_problem
from samebits._report.witness import replay_command

# Each follows a kernel's name.
_TITLES = {
    Topic.WRONG: "gives a wrong answer",
    Topic.CRASH: "crashes",
    Topic.FAULT: "has a fault",
    Topic.BROKEN_CLAIM: "breaks a claim",
    Topic.BEGAN_TO_DIFFER: "began to differ",
    Topic.VANISHED: "vanished",
    Topic.SKIPPED: "is now skipped",
    Topic.CHECKS_LOST: "is checked less",
    Topic.CHECK_NARROWED: "is checked less",
    Topic.WEAKER_EVIDENCE: "is checked less",
    Topic.DRIFT: "drifts more",
    Topic.SPEED: "got slower",
    Topic.OTHER_BITS: "has other output bits",
}
_GOOD_TITLES = {Topic.SPEED: "got faster", Topic.NEW: "is new"}
_EXCUSES = {
    "control": "it is a control",
    "hardware": "the earlier record is from other hardware",
    "unsteady": "it already differed between reruns",
}
_ENV_NAMES = {"triton": "Triton", "cuda": "CUDA", "cpu": "CPU", "python": "Python"}
_ENV_NAMES |= {"device_name": "device", "cpu_capability": "CPU instructions", "kernel_version": ""}
_ABOUT_BITS = (Topic.BROKEN_CLAIM, Topic.BEGAN_TO_DIFFER, Topic.DRIFT, Topic.OTHER_BITS)


def title(change: Change) -> str:
    if change.kind == "improvement":
        return _GOOD_TITLES.get(change.topic, "improved")
    return "still " * (change.kind == "failing") + _TITLES.get(change.topic, "changed")


def command(change: Change) -> str | None:
    return replay_command(change.record, change.checks[0]) if change.checks else None


def env_text(change: EnvChange, brief: bool = False) -> str:
    """Word a change of environment, as in "torch 2.11.0 → 2.13.0", or in brief "torch 2.13.0"."""
    name = _ENV_NAMES.get(change.name, change.name)
    before, after = str(change.before or "none"), str(change.after or "none")
    if not (name or brief):  # a package's version starts with its name, which is given once
        after = after.removeprefix(before.rpartition(" ")[0] + " ")
    return f"{name} {after if brief else f'{before} → {after}'}".lstrip()


def sentence(change: Change) -> str:
    old, new = change.old or change.record, change.record
    text = _finding(change, old, new)
    if change.topic in _ABOUT_BITS and old.kernel_version != new.kernel_version:
        text += f" ({env_text(EnvChange('', old.kernel_version, new.kernel_version))})"
    return f"{text} (not gated: {_EXCUSES[change.excuse]})" if change.excuse else text


def _finding(change: Change, old: Record, new: Record) -> str:
    checks = listing(change.checks) if change.checks else ""
    first = change.checks[0] if change.checks else ""
    before, after = old.checks.get(first), new.checks.get(first)
    match change.topic, change.kind:
        case Topic.WRONG, "improvement":
            return "accurate again"
        case Topic.WRONG, kind:
            lead = "still gives" if kind == "failing" else "gives"
            lead = "lost its accuracy, with" if old.accurate else lead
            return f"{lead} a {accuracy_problem(new)}"
        case Topic.CRASH, kind:
            return f"{'still ' * (kind == 'failing')}errors: {new.reason}"
        case Topic.FAULT, "improvement":
            return f"no longer has a fault in {checks}"
        case Topic.FAULT, kind if after:
            evidence = after.evidence or "more error than rounding explains"
            return f"{checks} is {'still' if kind == 'failing' else 'now'} a fault: {evidence}"
        case Topic.BROKEN_CLAIM, "failing":
            return f"still breaks its claim to {checks}"
        case Topic.BROKEN_CLAIM | Topic.BEGAN_TO_DIFFER, _ if after:
            text = f"breaks its claim to {checks}"
            if before and before.verdict == "same":
                text = f"{checks} went from same to differs{_conditions(old, new)}"
            detail = after.witness.text if after.witness else after.evidence
            return f"{text}: {detail}" if detail else text
        case Topic.VANISHED, _:
            return "vanished from the new run"
        case Topic.SKIPPED, _:
            return f"now skipped: {new.reason}"
        case Topic.CHECKS_LOST, _:
            return f"no longer checked for {checks}" + (f": {after.reason}" if after else "")
        case Topic.CHECK_NARROWED, _ if before and after:
            return f"{checks} says less: {_narrowing(first, before, after)}"
        case Topic.WEAKER_EVIDENCE, _ if old.server and new.server:
            return (
                f"its replies now hold only {new.server.evidence}, and held {old.server.evidence}"
            )
        case Topic.DRIFT, _:
            was, now = old.max_logit_drift or 0, new.max_logit_drift or 0
            span = f"from {figure(was)} to {figure(now)}"
            if now < was:
                return f"logit drift fell {span}"
            bound = f"past the bound of {DRIFT_GROWTH}×"
            return f"logit drift grew {span}, {bound}{_conditions(old, new)}"
        case Topic.SPEED, _:
            label, was, now = max(change.times, key=lambda time: max(time[1:]) / min(time[1:]))
            factor = f"{now / was:.2f}× slower" if now > was else f"{was / now:.2f}× faster"
            others = f", with {plural(len(change.times) - 1, 'other timing')}"
            text = f"{label} is {factor} ({duration(was)} → {duration(now)})"
            return text + others * (len(change.times) > 1)
        case Topic.OTHER_BITS, _:
            digests = f"output digest {old.output_digest} → {new.output_digest}"
            return f"other bits in the schedules of {checks}" if checks else digests
        case Topic.FIRST_CHECKED, _:
            return f"differs in {checks}, not checked before"
        case Topic.DRIFT_LOST, _:
            return f"no longer has a logit drift; it was {figure(old.max_logit_drift)}"
        case Topic.OTHER_INPUTS, _:
            return "other inputs, so the output digests cannot be compared"
        case Topic.RUNS_AGAIN, _:
            return "no longer errors" if old.status == "error" else "no longer skipped"
        case Topic.SAME_AGAIN, _:
            lost = gaps(new.checks[name] for name in change.checks)
            return f"now gives the same bits in {checks}" + (f" ({lost})" if lost else "")
    return "newly measured"


def _narrowing(check: str, old: CheckResult, new: CheckResult) -> str:
    match narrowing(check, old, new):
        case Narrowing.FEWER_SIZES:
            text = f"its sizes went from {len(old.sizes):,} to {len(new.sizes):,}"
        case Narrowing.SMALLER_SIZES:
            text = f"its largest size went from {max(old.sizes):,} to {max(new.sizes):,}"
        case Narrowing.NOT_FINITE:
            text = "most outputs are no longer finite"
        case _:
            text = "most trials no longer run"
    return f"{text} ({lost})" if (lost := left_out([new])) else text


def _conditions(old: Record, new: Record) -> str:
    if old.input_digest != new.input_digest:
        return ", on other inputs"
    return ", on a different sweep" if old.sweep != new.sweep else ""
