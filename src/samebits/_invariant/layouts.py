"""How tokens lie in a transformers model's call: padded, packed or cached.

No op gives away arithmetic that follows a cache slot or the call's length. So a self-test tries
each layout on a few tokens, and a call in a layout that changed the bits is refused.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from samebits._core.bits import same_bits
from samebits._invariant import Coverage, NotInvariantError
from samebits._invariant.gradients import Func
from samebits._invariant.lineage import tensors_in
from samebits._invariant.state import Block, assign, callers, innermost, report, running, setting


class Layout(Enum):
    BATCH = "a batch"
    LONGER = "a longer call"
    CACHED = "a call that continues a cache"
    RIGHT = "a call with padding on the right"
    LEFT = "a call with padding on the left"
    HOLES = "a call with padding between tokens"
    POSITIONS = "a call packed by position_ids"
    LENGTHS = "a call packed by cu_seq_lens"


_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_LAYOUT_ARGUMENTS = ("attention_mask", "position_ids", "cu_seq_lens_q")
_DISPLACED = {Layout.LEFT, Layout.HOLES, Layout.POSITIONS, Layout.LENGTHS}  # slots ≠ positions
_FARTHEST = 2**17  # slots of padding that the self-test imitates
_AVOID = "Give this model each sequence whole, in a row of its own that has no such padding."
_OWN_TOKENS = "Make it depend on nothing but a token's position and the tokens that it can see."


@dataclass
class _Findings:
    fingerprint: Any = None
    counts_from_zero: bool = True  # so that we may fill in position_ids
    safe_slots: float = torch.inf  # beyond them, displaced tokens get other bits
    always: list[NotInvariantError] = field(default_factory=list)
    by_layout: dict[Layout, NotInvariantError] = field(default_factory=dict)


_tested: WeakKeyDictionary[Module, _Findings] = WeakKeyDictionary()
_testing = threading.RLock()


def is_model(module: object) -> bool:
    """There is no transformers model if transformers was never imported."""
    return isinstance(
        module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    )


def _signature_names(kind: type[Module]) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


_parameters: Func = cache(_signature_names)


def _takes_tokens(module: Any) -> bool:
    return is_model(module) and "input_ids" in _parameters(type(module))


def _is_stack(module: Any) -> bool:
    """A stack is the innermost model that takes token ids: the one that counts positions."""
    return _takes_tokens(module) and sum(map(_takes_tokens, module.modules())) == 1


def adapter_for(module: Module) -> Func | None:
    """Return the function that prepares and checks this module's calls, if it needs one."""
    kinds = getattr(module, "rope_type", None)
    if {"dynamic", "longrope"} & {*(kinds.values() if isinstance(kinds, dict) else [str(kinds)])}:
        return _call_rotary
    if _takes_tokens(module):
        return _call_stack if _is_stack(module) else _call_head
    return None


def _call_head(model: Any, stock: Func, args: Any, kwargs: Any) -> Any:
    """Some models drop these arguments on the way to their stack."""
    names = () if getattr(model.config, "is_encoder_decoder", False) else _LAYOUT_ARGUMENTS
    packing = {name: kwargs[name] for name in names if name in kwargs}
    with setting(packing=running.packing or packing):
        return stock(*args, **kwargs)


def _refuse(module: Module, what: str, remedy: str = _AVOID) -> None:
    assert running.block is not None
    report(NotInvariantError(what, running.block.address(module), remedy))


def _call_rotary(module: Any, stock: Func, args: Any, kwargs: Any) -> Any:
    """These frequencies change for the whole call once any token passes the original length."""
    positions = (dict(zip(_parameters(type(module)), args, strict=False)) | kwargs)["position_ids"]
    config, limit = module.config, module.config.max_position_embeddings
    for rope in (config.rope_parameters, *config.rope_parameters.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            limit = min(limit, rope["original_max_position_embeddings"])
    if positions.max() >= limit:
        remedy = "Keep sequences within that length, or use a static scaling such as yarn."
        _refuse(module, f"dynamic rotary scaling beyond {limit} tokens", remedy)
    return stock(*args, **kwargs)


def check_unprepared(padding: Tensor | None) -> None:
    """A stack's `forward` that was bound before the block cannot be given its positions."""
    owner = next((x for x in callers() if isinstance(x, Module)), None)
    block = innermost(owner) if running.block is None and _is_stack(owner) else None
    if block and padding is not None and padding.ndim == 2 and not padding[:, 0].all():
        what = "left padding in a `forward` that was bound before the block"
        block.report(NotInvariantError(what, block.address(owner), "Call the module itself."))


def _call_stack(stack: Any, stock: Func, args: Any, kwargs: Any) -> Any:
    """Count positions from each sequence's first token, and find the documents of a packed call."""
    names, findings = _parameters(type(stack)), _tested.get(stack) or _Findings()
    call = (running.packing or {}) | dict(zip(names, args, strict=False)) | kwargs
    tokens = next(iter(tensors_in([call.get("input_ids"), call.get("inputs_embeds")])), None)
    if tokens is None or tokens.ndim < 2 or len(args) > len(names):
        return stock(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        layouts, positions, documents, slots = _read_layouts(stack, call, *tokens.shape[:2])
    for layout in layouts & findings.by_layout.keys():
        report(findings.by_layout[layout])
    if layouts & _DISPLACED and slots > findings.safe_slots:
        _refuse(stack, f"arithmetic that follows cache slots beyond {findings.safe_slots}")
    # These are counted in slots, and may be too long for the self-test to reach.
    spans = {"sliding_window": {Layout.HOLES}, "attention_chunk_size": _DISPLACED - {Layout.LEFT}}
    for name, affected in spans.items():
        if layouts & affected and slots > (getattr(stack.config, name, None) or slots):
            _refuse(stack, f"a {name} that spans padding or other documents")
    if positions is not None and "position_ids" in names and findings.counts_from_zero:
        positions = positions.to(tokens.device)
        if (place := names.index("position_ids")) < len(args):
            args = *args[:place], positions, *args[place + 1 :]
        else:
            kwargs = kwargs | {"position_ids": positions}
    with setting(documents=None if documents is None else documents.to(tokens.device)):
        return stock(*args, **kwargs)


def _read_layouts(
    stack: Module, call: dict[str, Any], size: int, length: int
) -> tuple[set[Layout], Tensor | None, Tensor | None, int]:
    """Return the layouts, any positions to fill in, any documents, and the number of slots."""
    mask, given, lengths = map(call.get, _LAYOUT_ARGUMENTS)
    cached = next((call[name] for name in _CACHE_NAMES if call.get(name) is not None), None)
    flat = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= length
    past = mask.shape[1] - length if flat else 0  # type: ignore[union-attr]
    continues = cached is not None
    with suppress(AttributeError, ValueError):  # a recurrent state may not know its length
        continues = (past := int(cached.get_seq_length())) > 0  # type: ignore[union-attr]
    layouts, slots = {Layout.CACHED} if continues else set(), past + length
    if mask is not None and not flat:  # it is taken as it stands, and may move any token
        return layouts | {Layout.LEFT}, None, None, slots
    real, positions = torch.ones(size, length, dtype=torch.bool), None
    if flat and not (seen := mask.cpu()[:, :slots] != 0).all():  # type: ignore[union-attr]
        counts, real = seen.cumsum(1), seen[:, -length:]
        resumes = seen[:, 1:] & ~seen[:, :-1]
        facts = {
            Layout.RIGHT: not seen[:, -1].all(),
            Layout.LEFT: not seen[:, 0].all(),
            # A recurrent layer takes a call of one token for a real one.
            Layout.HOLES: (resumes & (counts[:, :-1] > 0)).any()
            or (length == 1 and not counts[:, -1].all()),
        }
        layouts |= {layout for layout, present in facts.items() if present}
        if resumes.any() and given is None:
            positions = (counts - 1).clamp_min(0)[:, -length:]
    if past and given is None and positions is None:  # a few models would start again from 0
        positions = torch.arange(past, slots).expand(size, -1)
    starts = torch.zeros_like(real)
    if lengths is not None:
        starts.view(-1)[[at for at in lengths.tolist() if at < starts.numel()]] = True
    elif given is not None and length > 1 and not past and given.shape[-1] == length:
        given = (
            given[0] if given.ndim == 3 and len(given) == 4 else given
        )  # text, then 3 for images
        starts |= given.ndim == 2 and given.cpu() == 0
    starts &= real & (real.cumsum(1) > 1)
    if not starts.any():
        return layouts, positions, None, slots
    if past or call.get("encoder_hidden_states") is not None:
        _refuse(stack, "a packed call that continues a cache or attends to an encoder")
        return layouts, positions, None, slots
    if given is None:
        counts = real.cumsum(1) - 1
        positions = (counts - (counts * starts).cummax(1).values).clamp_min(0)
    layouts.add(Layout.POSITIONS if lengths is None else Layout.LENGTHS)
    return layouts, positions, starts.cumsum(1), slots


def self_test(block: Block, calling: Callable[[Block], AbstractContextManager[None]]) -> None:
    """Test each stack, once for each state of its settings, and report what no call can avoid."""
    for stack in filter(_is_stack, block.names):
        with _testing, ExitStack() as undo, torch.no_grad():
            fingerprint = _fingerprint(stack)
            if stack not in _tested or _tested[stack].fingerprint != fingerprint:
                findings = _tested[stack] = _Findings()
                trial = replace(block, strict=False, coverage=Coverage(), reported=set())
                for module in stack.modules():
                    assign(module, "training", False, undo)
                    undo.callback(module._buffers.update, dict(module._buffers))  # tables may grow
                _SelfTest(stack, trial, partial(calling, trial), findings).run()
                findings.fingerprint = fingerprint
        for error in _tested[stack].always:
            block.report(error)


def _fingerprint(stack: Any) -> Any:
    def settings(module: Module) -> Iterator[Any]:
        for name, value in vars(module).items():
            if isinstance(value, int | float | str) and name != "training":
                yield name, value
        yield id(module), type(module), id(vars(module).get("forward"))
        yield *module._forward_hooks, *module._forward_pre_hooks
        yield [(type(x), x.dtype, x.device) for x in tensors_in(module._parameters.values())]

    with torch._C.DisableTorchFunction():
        return repr(vars(stack.config)), [[*settings(module)] for module in stack.modules()]


class _SelfTest:
    """Each trial feeds the same 12 tokens, and yields for each call where they lie in it."""

    def __init__(self, stack: Any, block: Block, calling: Func, findings: _Findings) -> None:
        self.stack, self.block, self.calling, self.findings = stack, block, calling, findings
        self.names = _parameters(type(stack))
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.names), None)
        self.pad = getattr(stack.config, "pad_token_id", None) or 0
        ids = [token for token in range(3, 31) if token != self.pad]
        self.text, self.other = ids[:12], ids[:11:-1][:15]
        self.output: Any = None

    def run(self) -> None:
        findings, text, other, pad = self.findings, self.text, self.other, [self.pad] * 3
        # Gaps on rarer paths are left for the calls that take them.
        self.block.on_gap = findings.always.append
        self.expected = self._attempt(self._single([text], range(12)))
        self.block.on_gap = None
        if findings.always:
            return
        counted = self._single([text], range(12), position_ids=[[*range(12)]])
        findings.counts_from_zero = "position_ids" in self.names and bool(self._agrees(counted))
        packed = partial(self._single, [other + text], range(15, 27))
        padded = partial(self._single, masked=True)
        trials = {
            Layout.BATCH: self._single([other[:12], text], range(12)),
            Layout.RIGHT: padded([other, text + pad], range(12)),
            Layout.LEFT: padded([other, pad + text], range(3, 15)),
            Layout.HOLES: padded([text[:2] + pad + text[2:]], [0, 1, *range(5, 15)]),
            Layout.POSITIONS: packed(position_ids=[[*range(15), *range(12)]]),
            Layout.LENGTHS: packed(cu_seq_lens_q=[0, 15, 27], cu_seq_lens_k=[0, 15, 27]),
            Layout.CACHED: self._cached,
        }
        # The cached trial begins with a shorter call, so if it agrees, length does not matter.
        if cached := self._agrees(self._cached):
            del trials[Layout.CACHED]
        elif self._is_causal(keeps_cache=cached is not None):
            trials[Layout.LONGER] = self._single([text + other], range(12))
        for layout, trial in trials.items():
            # If the stack cannot be tested at all, only what moves tokens is refused.
            untested = self.expected is None and layout not in _DISPLACED
            if untested or (agrees := self._agrees(trial)):
                continue
            where = self.block.address(self.stack) if agrees is None else self._culprit(trial)
            what = f"arithmetic that gives a token other bits in {layout.value}"
            if agrees is None:
                what = f"{layout.value}, which the self-test could not make"
            if layout in (Layout.BATCH, Layout.LONGER) and agrees is False:
                findings.always.append(NotInvariantError(what, where, _OWN_TOKENS))
            else:
                findings.by_layout[layout] = NotInvariantError(what, where, _AVOID)
        # If a little real padding is harmless, so must be its imitation.
        longest = getattr(self.stack.config, "max_position_embeddings", None) or _FARTHEST
        slots = min(_FARTHEST, longest) - 16 if self._agrees(partial(self._far, len(pad))) else 0
        while slots > 0 and self._agrees(partial(self._far, slots)) is False:
            slots //= 2
            findings.safe_slots = slots + len(text)

    def _is_causal(self, keeps_cache: bool) -> bool:
        flags = [vars(m)["is_causal"] for m in self.stack.modules() if "is_causal" in vars(m)]
        return getattr(self.stack.config, "is_causal", True) and (
            any(flags) if flags else keeps_cache
        )

    def _single(self, ids: Any, columns: Any, masked: bool = False, **inputs: Any) -> Func:
        if masked:
            inputs["attention_mask"] = [[int(token != self.pad) for token in row] for row in ids]
        return lambda: iter([(ids, [*columns], inputs)])

    def _cached(self) -> Iterator[Any]:
        yield [self.text[:7]], [*range(7)], {"use_cache": True}
        for start, stop in ((7, 8), (8, 12)):
            name = next(name for name in _CACHE_NAMES if self.output.get(name) is not None)
            inputs = {"use_cache": True, self.cache_name: self.output[name]}
            yield [self.text[start:stop]], [*range(stop - start)], inputs

    def _far(self, slots: int) -> Iterator[Any]:
        """Imitate long left padding with a cache that claims to have dropped that many slots."""
        from transformers import DynamicCache

        class FarCache(DynamicCache):
            def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
                return super().get_seq_length(*args, **kwargs) + slots

            def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
                keys, offset = super().get_mask_sizes(*args, **kwargs)
                return keys, offset + slots

        mask = torch.arange(slots + 12, device=self.stack.device)[None] >= slots
        inputs = {
            self.cache_name: FarCache(config=self.stack.config),
            "attention_mask": mask.long(),
        }
        yield [self.text], [*range(12)], inputs | {"use_cache": True}

    def _attempt(self, trial: Func, on_call: Func = lambda *_: None) -> Tensor | None:
        """Return the tokens' outputs, or None if the model cannot be called in this way."""
        pieces = []
        with suppress(Exception):
            for ids, columns, inputs in trial():
                inputs = {"use_cache": False} | inputs if self.cache_name else inputs
                inputs = {
                    name: torch.tensor(x, device=self.stack.device) if isinstance(x, list) else x
                    for name, x in (inputs | {"input_ids": ids}).items()
                }
                on_call(inputs["input_ids"].shape, columns)
                with self.calling():
                    self.output = self.stack(**inputs, return_dict=True)
                    pieces.append(self.output[0][-1, columns])
            return torch.cat(pieces)
        return None

    def _agrees(self, trial: Func) -> bool | None:
        if self.expected is None or (outputs := self._attempt(trial)) is None:
            return None
        with torch._C.DisableTorchFunction():
            return same_bits(outputs, self.expected)

    def _culprit(self, trial: Func) -> str:
        """Return the first module to finish with other values for the tokens."""
        runs: list[dict[Module, list[Tensor]]] = []
        current: list[Any] = []

        def record(module: Module, _: Any, output: Any) -> None:
            for x in tensors_in([output])[:1]:
                if x.ndim == 3 and x.shape[:2] == current[0]:
                    runs[-1].setdefault(module, []).append(x[-1, current[1]])

        with ExitStack() as undo:
            for module in self.stack.modules():
                undo.enter_context(module.register_forward_hook(record))
            for attempt in (self._single([self.text], range(12)), trial):
                runs.append({})
                self._attempt(attempt, lambda *place: current.__setitem__(slice(None), place))
        with torch._C.DisableTorchFunction():
            for module, pieces in runs[0].items():
                alone, placed = torch.cat(pieces), torch.cat(runs[1].get(module, pieces))
                if alone.shape == placed.shape and not same_bits(alone, placed):
                    return self.block.address(module)
        return self.block.address(self.stack)
