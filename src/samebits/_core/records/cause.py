"""Why a case or a check was skipped, cut short or failed, and what limits its verdict.

Code branches on a cause's kind. `_report.causes` puts causes into words, which nothing reads back.
"""

from collections.abc import Iterable
from enum import StrEnum, auto

from msgspec import Struct

from samebits._core.errors import KernelError, NotEmulated, Unsupported, UsageError, describe


class Kind(StrEnum):
    # It was skipped, in whole or in part.
    UNAVAILABLE = auto()  # this machine cannot run the kernel
    NOT_APPLICABLE = auto()  # the check has no meaning for this kernel or device
    TOO_LARGE = auto()  # `amount` bytes are needed, and `limit` are there
    DECLINED = auto()  # the kernel raised NotImplementedError, or a server refused
    NOT_EMULATED = auto()  # the emulator lacks an instruction
    NOT_FINITE = auto()
    OUTPUT_NOT_FINITE = auto()  # a function's output `detail` has no finite value on the example
    NO_SIZES = auto()
    RANKS_UNTRIED = auto()  # `amount` ranks, and any more, for the reason in `detail`
    # It was cut short.
    TIME_LIMIT = auto()  # at a `limit` in seconds that the caller set
    SAFETY_LIMIT = auto()  # at a `limit` in seconds that the caller did not set
    MEMORY = auto()
    # It failed.
    RAISED = auto()  # the kernel raised, or broke its op's contract
    CRASHED = auto()  # its process died of the fault or exception in `detail`
    EXITED = auto()  # its process exited with the status in `amount`
    KILLED = auto()  # its process was killed from outside
    HUNG = auto()  # no progress for `limit` seconds
    MISDESCRIBED = auto()  # the caller's arguments do not fit the function
    INTERNAL = auto()  # samebits failed, outside the kernel
    # What the verdicts of a user's function leave out.
    NOT_WIDENED = auto()  # it was tried only in 16 bits
    SMALLEST_BATCH = auto()  # it takes no batch below `amount`
    OWN_ROWS_ONLY = auto()
    NOT_COMPARED = auto()  # what it writes to the shared arguments in `detail`
    ALL_ZERO = auto()
    NOT_JUDGED = auto()  # the reference does not give the output `detail`
    # The emulator cannot vouch for all that a GPU would do.
    NO_LAUNCH = auto()
    MAY_FUSE = auto()  # the two sides are different binaries, in which ptxas may still fuse
    LOAD_OUTSIDE = auto()
    UNCONFIRMED = auto()  # arithmetic that no real GPU's results have confirmed


class Cause(Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: Kind
    detail: str | None = None  # a name, or an exception's message: shown, never parsed
    stage: str | None = None  # what was being done, or the schedule that was running
    amount: float | None = None
    limit: float | None = None


def find_cause(causes: Iterable[Cause], *kinds: Kind) -> Cause | None:
    """Return the first cause that is of one of these kinds."""
    return next((cause for cause in causes if cause.kind in kinds), None)


def cause_of(error: BaseException) -> Cause:
    """Return why a measurement stopped. An exception in the chain may bring its own `cause`."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(cause := getattr(link, "cause", None), Cause):
            return cause
        link = link.__cause__
    kinds = {
        NotEmulated: Kind.NOT_EMULATED,
        Unsupported: Kind.UNAVAILABLE,
        NotImplementedError: Kind.DECLINED,
        UsageError: Kind.MISDESCRIBED,
        KernelError: Kind.RAISED,
    }
    kind = next((kinds[base] for base in kinds if isinstance(error, base)), Kind.INTERNAL)
    return Cause(kind=kind, detail=describe(error))
