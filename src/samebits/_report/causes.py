"""Gives the sentence for each reason why a case or a check was skipped, cut or failed."""

from collections.abc import Iterable

from samebits._core.records.cause import Cause, Kind
from samebits._core.text import listing

_SENTENCES = {
    Kind.UNAVAILABLE: "{detail}",
    Kind.NOT_APPLICABLE: "{detail}",
    Kind.TOO_LARGE: "too large: it needs an estimated {amount_gib:,.1f} GiB of memory, "
    "and a case may take {limit_gib:,.1f} GiB here",
    Kind.DECLINED: "declined: {detail}",
    Kind.NOT_EMULATED: "the emulator cannot run {detail}",
    Kind.NOT_FINITE: "no output was finite in most trials",
    Kind.OUTPUT_NOT_FINITE: "no value of {detail} is finite on the example",
    Kind.RANKS_UNTRIED: "{ranks} ranks were not tried: {detail}",
    Kind.NOT_WIDENED: "tried in {dtype} only, whose rounding can hide a change of order ({detail})",
    Kind.SMALLEST_BATCH: "it takes no batch below {amount}, so batches are set against that",
    Kind.OWN_ROWS_ONLY: "only the example's own rows were tried",
    Kind.NOT_COMPARED: "what it writes to {detail}, which is not batched, was not compared",
    Kind.ALL_ZERO: "its outputs are all zero, which hides any order",
    Kind.NOT_JUDGED: "the reference does not give {detail}, so that was not judged",
    Kind.NO_SIZES: "the sweep and the example give this check nothing to compare",
    Kind.TIME_LIMIT: "cut at its limit of {limit:.3g} s",
    Kind.SAFETY_LIMIT: "stopped by the safety limit of {limit:,.0f} s",
    Kind.MEMORY: "cut for lack of memory",
    Kind.RAISED: "{detail}",
    Kind.CRASHED: "the worker crashed: {detail}",
    Kind.EXITED: "the worker exited with status {amount}",
    Kind.KILLED: "the worker was killed from outside by {detail}, as a job scheduler does, or "
    "the system when memory runs out",
    Kind.HUNG: "the worker hung: no progress within --hang-limit {limit:g} s",
    Kind.MISDESCRIBED: "cannot check it: {detail}",
    Kind.INTERNAL: "samebits itself failed, outside the kernel: {detail}",
    Kind.NO_LAUNCH: "no Triton kernel ran, so these are the CPU's own bits",
    Kind.MAY_FUSE: "{detail} compiles to several binaries, in which ptxas may still fuse a "
    "multiply and an add differently",
    Kind.LOAD_OUTSIDE: "a load outside every tensor gave garbage, at {detail}",
    Kind.UNCONFIRMED: "no real GPU's results have confirmed the arithmetic of {detail}",
}


def cause_text(cause: Cause, dtype: str = "16 bits") -> str:
    amount, limit = cause.amount or 0, cause.limit or 0
    sentence = _SENTENCES[cause.kind].format(
        detail=cause.detail,
        dtype=dtype,
        ranks=listing(str(ranks) for ranks in (2, 4, 8) if ranks >= min(amount, 8)),
        amount=f"{amount:.0f}",
        limit=limit,
        amount_gib=amount / 2**30,
        limit_gib=limit / 2**30,
    )
    return f"{sentence} [during {cause.stage}]" if cause.stage else sentence


def causes_text(causes: Iterable[Cause], dtype: str = "16 bits") -> str | None:
    return "; ".join(cause_text(cause, dtype) for cause in causes) or None
