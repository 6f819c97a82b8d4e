"""The decorator by which a user's kernel declares its claims, precision and form."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from samebits._core.errors import known
from samebits._core.suites.checks import CHECKS
from samebits._core.suites.dtypes import PRECISIONS

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ATTRIBUTE = "_samebits_declaration"


@dataclass(frozen=True)
class Declaration:
    claims: tuple[str, ...] = ()
    precision: str | None = None
    serving: bool = False


def declare(
    *, claims: Iterable[str] = (), precision: str | None = None, serving: bool = False
) -> Callable[[_Function], _Function]:
    """Describe a kernel. Optional: a plain function can be measured as it is.

    `claims` names the checks that it must pass, or is `"all"`. `precision` is `"tf32"`,
    `"reduced"` or `"fp8"` for a matmul or attention that is less precise than its dtype on purpose.
    `serving` marks an attention kernel that takes packed queries, a paged cache and a `PagedBatch`.
    """
    if isinstance(claims, str):
        claims = CHECKS if claims == "all" else [claims]
    declaration = Declaration(
        tuple(known("check", name, CHECKS) for name in claims),
        precision and known("precision", precision, PRECISIONS),
        serving,
    )

    def mark(function: _Function) -> _Function:
        setattr(function, _ATTRIBUTE, declaration)
        return function

    return mark


def declaration_of(function: object) -> Declaration:
    return getattr(function, _ATTRIBUTE, Declaration())
