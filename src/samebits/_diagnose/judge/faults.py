"""Plants faults that real engines have had in a transformers model.

Each is `fault(model, text)` and returns the logits [steps, V] that an engine with that fault
would compute when fed the text's tokens. One pass does it: positions and a mask reproduce what
the broken cache or verifier would have let each token see. `Unsupported` means that the model
has no such part to break.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samebits._core.errors import Unsupported
from samebits._hf.paths import DRAFTS, Text
from samebits._hf.session import Session, additive_masks, arguments_of, attention_windows

FIRST_DRAFT_STEP = 8
SCALE_ERROR = 1.02
_BETWEEN_USUAL_EPS = 5e-6

Fault = Callable[[Any, Text], Tensor]


def unbroken(model: Any, text: Text) -> Tensor:
    return Session(model).feed([text.fed], [], len(text.tokens), cached=False)[0]


def position_off_by_one(model: Any, text: Text) -> Tensor:
    """Decoding starts one position late."""
    _require_positions(model)
    positions = [at + (at >= len(text.prompt)) for at in range(len(text.fed))]
    # Without a mask, transformers takes a jump in the positions for the start of a new sequence.
    mask = torch.ones(1, len(positions), dtype=torch.long, device=model.device)
    return Session(model).feed(
        [text.fed], [], len(text.tokens), positions=[positions], mask=mask, cached=False
    )[0]


def rejected_token_kept(model: Any, text: Text) -> Tensor:
    """One rejected draft is not rolled back, and every later token attends to it."""
    ids, positions, visible, _ = _with_drafts(text, [_first_draft(text)])
    return _masked(model, text, ids, positions, visible, drafts=[_first_draft(text)])


def tree_sibling_leak(model: Any, text: Text) -> Tensor:
    """In each verified tree, one accepted node also sees its rejected sibling."""
    drafts = range(_first_draft(text), len(text.fed), DRAFTS)
    ids, positions, visible, slots = _with_drafts(text, drafts)
    for slot in slots:
        visible[slot + 2 :, slot] = False
    return _masked(model, text, ids, positions, visible, drafts)


def top_left_causal_mask(model: Any, text: Text) -> Tensor:
    """Verifying drafts, query i sees keys 0 to i, as if there were no cache before it."""
    visible, first = _causal(len(text.fed)), _first_draft(text)
    for at in range(first, len(text.fed)):
        visible[at, (at - first) % DRAFTS + 1 :] = False
    return _masked(model, text, text.fed, range(len(text.fed)), visible)


def window_off_by_one(model: Any, text: Text) -> Tensor:
    """The window is one too short. If the text does not fill the model's, its length is used."""
    length = len(text.fed)
    return _masked(model, text, text.fed, range(length), _causal(length), shrink_window=True)


def low_precision_rope(model: Any, text: Text) -> Tensor:
    """Rotary angles are rounded to bf16 before their sine and cosine are taken."""
    with _RoundedAngles() as mode:
        logits = unbroken(model, text)
    if not mode.used:
        raise Unsupported("the model computes no rotary angles as it runs")
    return logits


def wrong_scale(model: Any, text: Text) -> Tensor:
    """Attention scores are 2% too large."""
    with _changed(model, ("scaling",), lambda scale: scale * SCALE_ERROR, "attention scale"):
        return unbroken(model, text)


def wrong_eps(model: Any, text: Text) -> Tensor:
    """The norms take 1e-6 for 1e-5, or the other way round."""

    def other(eps: float) -> float:
        return eps * 10 if eps < _BETWEEN_USUAL_EPS else eps / 10

    with _changed(model, ("variance_epsilon", "eps"), other, "norm eps"):
        return unbroken(model, text)


# The faults whose signatures the judge looks for.
KNOWN_FAULTS = {
    f.__name__: f for f in (position_off_by_one, low_precision_rope, wrong_scale, wrong_eps)
}


def _first_draft(text: Text) -> int:
    """Return the place, among the tokens fed, of the one that yields the first faulty step."""
    return len(text.prompt) + min(FIRST_DRAFT_STEP, len(text.tokens) // 2) - 1


def _causal(length: int) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool).tril()


def _with_drafts(
    text: Text, drafts: Sequence[int]
) -> tuple[list[int], list[int], Tensor, list[int]]:
    """Put a wrong token before each of `drafts`. Return ids, positions, a mask and its slots."""
    ids: list[int] = []
    positions, slots = [], []
    for at, token in enumerate(text.fed):
        if at in drafts:
            slots.append(len(ids))
            # As in prompt lookup, the draft comes from earlier in the text.
            ids.append(next((old for old in text.fed[at // 2 :] if old != token), 0))
            positions.append(at)
        ids.append(token)
        positions.append(at)
    return ids, positions, _causal(len(ids)), slots


def _masked(
    model: Any,
    text: Text,
    ids: Sequence[int],
    positions: Sequence[int],
    visible: Tensor,
    drafts: Sequence[int] = (),
    shrink_window: bool = False,
) -> Tensor:
    """Run under a 4D mask, which must hold the model's windows since transformers adds none."""
    _require_positions(model)
    places = torch.tensor(positions)
    distance, length = places[:, None] - places, len(text.fed)
    windows = attention_windows(model)
    reach = {window: min(window or length, length) for window in windows}
    reach = {w: n - (shrink_window and n == min(reach.values())) for w, n in reach.items()}
    mask = additive_masks(model, {w: visible & (distance < n) for w, n in reach.items()})
    keep = len(ids) - len(text.prompt) + 1
    rows = Session(model).feed([ids], [], keep, positions=[positions], mask=mask, cached=False)[0]
    slots = {at + earlier - len(text.prompt) + 1 for earlier, at in enumerate(drafts)}
    return rows[[row for row in range(len(rows)) if row not in slots]]


def _require_positions(model: Any) -> None:
    if "position_ids" not in arguments_of(model) or getattr(model.config, "alibi", False):
        raise Unsupported("the model takes no positions")


class _RoundedAngles(TorchFunctionMode):
    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cos, Tensor.sin, torch.cos, torch.sin):
            self.used, args = True, (args[0].bfloat16().to(args[0].dtype),)
        return func(*args, **(kwargs or {}))


@contextmanager
def _changed(
    model: Any, names: Sequence[str], change: Callable[[float], float], what: str
) -> Iterator[None]:
    settings = [
        (module, name, value)
        for module in model.modules()
        for name in names
        if isinstance(value := vars(module).get(name), float)
    ]
    if not settings:
        raise Unsupported(f"the model has no {what} that can be set")
    try:
        for module, name, value in settings:
            setattr(module, name, change(value))
        yield
    finally:
        for module, name, value in settings:
            setattr(module, name, value)
