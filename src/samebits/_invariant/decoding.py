"""Decodes on a CPU by replaying each layer's recorded work.

For one token, a layer's Python takes longer than reading its weights. So when a layer is called
twice running in the same way, the second call is recorded. Later ones replay it, with its bits.
"""

import sys
import threading
from functools import cached_property
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._pytree import tree_map_only

from samebits._invariant import FAMILIES, originals
from samebits._invariant.attention import PLAIN, attend
from samebits._invariant.gradients import Func
from samebits._invariant.lineage import ACTIVATION, mark_result
from samebits._invariant.state import running, setting
from samebits_kernels import _dispatch
from samebits_kernels._guard import is_traced
from samebits_kernels.cpu import _compiled

# A replay skips the layer's Python. In these models, that has no effects and reads no values.
MODELS = """
    llama mistral qwen2 qwen3 smollm3 gemma2 gemma3 granite olmo2 phi3 qwen3_5 qwen3_next mamba2
    nemotron_h granitemoehybrid mixtral qwen3_moe qwen3_5_moe
""".split()  # noqa: SIM905
_FILES = {f"transformers.models.{model}.modeling_{model}" for model in MODELS}
_GROWING_CACHES = ("DynamicLayer", "DynamicSlidingWindowLayer")  # they copy what they are given
_RECURRENT_CACHE = "LinearAttentionLayer"  # its tensors are updated in place
_RECURRENT_METHODS = """
    get_conv_state get_recurrent_state update_recurrent_state increase_count is_recording_past
""".split()  # noqa: SIM905
_SCALARS = {type(None), bool, int, float, str}
_MAX_BATCH = 8  # a graph keeps all its activations, and a taller matmul may launch twice
_layout = attrgetter("shape", "dtype", "is_cpu")


def is_layer(module: Module) -> bool:
    if type(module).__module__ not in _FILES:
        return False
    from transformers.modeling_layers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer)


class Layer(threading.local):
    """Stands in for the calls of one layer. Each thread has its own recording."""

    def __init__(self, module: Module, long_way: Func) -> None:
        self.module, self.long_way = module, long_way
        indices = (vars(part).get("layer_idx") for part in module.modules())
        self.index = next((index for index in indices if index is not None), None)
        self.forget()

    def forget(self) -> None:
        self.snapshot: _Snapshot | None = None
        self.recording: _Recording | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.index is None or not _may_replay():
            return self.long_way(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            call, snapshot = _read_call(self.index, args, kwargs), self.snapshot
            repeats = call and snapshot and snapshot.holds_for(call)
            if call and repeats and self.recording and self.recording.graph.complete:
                return self.recording.replay(call)
            if call and not repeats:
                self.snapshot, self.recording = _Snapshot(self.module, call), None
        if call and snapshot and repeats and not self.recording and snapshot.is_replayable:
            self.recording = _Recording(self.long_way, call, args, kwargs)
            return self.recording.result()
        return self.long_way(*args, **kwargs)


def _may_replay() -> bool:
    """Whether nothing but our own mode is waiting to see the layer's ops."""
    block, c = running.block, torch._C
    if block is None or len(block.families) < len(FAMILIES) or running.pooled:
        return False
    alone = c._len_torch_function_stack() == 1 and not c._len_torch_dispatch_stack()
    watched = _has_any_global_hook() or is_traced() or not c._is_torch_function_mode_enabled()
    return alone and not (watched or torch.is_grad_enabled() or c._is_any_autocast_enabled())


class _Call(NamedTuple):
    inputs: list[Tensor]  # a replay copies these
    signature: list[Any]  # and takes these as they were recorded
    cache: Any
    grows: bool  # whether the cache appends this layer's keys and values in the plain way
    state: Any  # the cache's entry, for a recurrent layer
    mask: Tensor | None  # for attention. It grows with the cache, and so cannot be an input.


def _read_call(index: int, args: Any, kwargs: dict[str, Any]) -> _Call | None:
    """Sort a call's arguments. Return None unless it decodes one token into a plain cache."""
    if (
        len(args) != 1
        or type(x := args[0]) is not Tensor
        or x.ndim != 3
        or not _dispatch.runs_on_cpu(x)
    ):
        return None
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
    plain = (
        type(cache) is sys.modules["transformers.cache_utils"].DynamicCache and not cache.offloading
    )
    if x.shape[1] != 1 or x.shape[0] > _MAX_BATCH or not plain or index >= len(cache.layers):
        return None
    kind = type(cache.layers[index]).__name__
    state = cache.layers[index] if kind == _RECURRENT_CACHE else None
    mask = kwargs.get("attention_mask") if state is None else None
    inputs = [x]
    signature: list[Any] = [running.block, kind, mask is None, *kwargs]
    for value in kwargs.values():
        if type(value) in _SCALARS:
            signature.append(value)
        elif value is not cache and value is not mask:
            inputs += value if type(value) is tuple else [value]
    if {*map(type, inputs), Tensor if mask is None else type(mask)} != {Tensor}:
        return None
    signature += *map(_layout, inputs), torch.get_num_threads(), torch.is_inference_mode_enabled()
    return _Call(inputs, signature, cache, kind in _GROWING_CACHES, state, mask)


class _Snapshot:
    """All that a layer's Python could read in a call, apart from the values of tensors."""

    def __init__(self, layer: Module, call: _Call) -> None:
        self.signature, self.state, self.modules = call.signature, call.state, [*layer.modules()]
        kinds = {kind for m in self.modules for kind in type(m).__mro__} - {*Module.__mro__}
        file = sys.modules[type(layer).__module__]
        self.namespaces = [*map(vars, (file, *kinds, *self.modules))]
        registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
        configs = {id(m.config): m.config for m in self.modules if "config" in vars(m)}
        tables: list[Any] = [*self.namespaces, *map(vars, configs.values())]
        tables += registry._local_mapping, registry._global_mapping
        for m in self.modules:
            tables += m._modules, m._parameters, m._buffers, m._forward_hooks, m._forward_pre_hooks
        if call.state is not None:
            tables += vars(call.state), *(x for x in vars(call.state).values() if type(x) is dict)
        self.views = [table.values() for table in tables]  # which follow any change
        self.entries = [*chain.from_iterable(self.views)]
        tensors = [x for x in self.entries if isinstance(x, Tensor)]
        self.is_dense = all(type(x) in PLAIN and x.layout == torch.strided for x in tensors)
        self.tensors = tensors if self.is_dense else []
        self.places = self._places()

    def _places(self) -> list[Any]:
        return [
            (x.data_ptr(), x.untyped_storage().nbytes(), x.stride(), _layout(x))
            for x in self.tensors
        ]

    @cached_property
    def is_replayable(self) -> bool:
        """Whether the layer has no quantised weight, and no one else's code that must run."""
        untouched = all(map(originals.is_untouched, self.modules))
        return self.is_dense and untouched and all(map(originals.is_unpatched, self.namespaces))

    def holds_for(self, call: _Call) -> bool:
        if call.signature != self.signature or call.state is not self.state:
            return False
        entries = [*chain.from_iterable(self.views)]
        same = len(entries) == len(self.entries) and all(map(is_, entries, self.entries))
        return same and self._places() == self.places


class _Recording:
    """Makes a call on copies of its inputs, which each replay fills anew."""

    def __init__(self, long_way: Func, call: _Call, args: Any, kwargs: dict[str, Any]) -> None:
        self.inputs = [x.clone() for x in call.inputs]
        self.graph = graph = _compiled("_graph").Graph()
        self.cache = _RecordedCache(graph, call)
        copies = dict(zip(map(id, call.inputs), self.inputs, strict=True))
        args, kwargs = tree_map_only(Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
        kwargs = {name: self.cache if x is call.cache else x for name, x in kwargs.items()}
        with setting(attend=self.cache.attend), graph:
            self.output = long_way(*args, **kwargs)
        self.cache.call = None
        graph.complete &= type(self.output) is Tensor and len(copies) == len(self.inputs)
        graph.complete &= not running.pooled and self.cache.updated == self.cache.attended <= 1

    def replay(self, call: _Call) -> Any:
        for buffer, x in zip(self.inputs, call.inputs, strict=True):
            buffer.copy_(x)
        self.cache.call = call
        try:
            self.graph.replay()
        finally:
            self.cache.call = None  # or the keys and values would outlive their cache's owner
        return self.result()

    def result(self) -> Any:
        if not self.graph.complete:
            return self.output
        mark_result(output := self.output.clone(), ACTIVATION)  # the next replay writes to ours
        return output


class _RecordedCache:
    """The cache as a recorded layer sees it. Appending to it and attending become one live step."""

    def __init__(self, graph: Any, call: _Call) -> None:
        self.graph, self.updated, self.attended = graph, 0, 0
        self.call: Any = call
        graph.unstable += [] if call.mask is None else [call.mask]

    def __getattr__(self, name: str) -> Any:
        self.graph.complete &= self.call.state is not None and name in _RECURRENT_METHODS
        return getattr(self.call.cache, name)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        with self.graph.one_step(None):  # `attend` will do it again
            keys_and_values = self.call.cache.update(*args, **kwargs)
        self.graph.unstable += keys_and_values
        self.graph.complete &= self.call.grows
        self.updated += 1
        self.append = lambda: self.call.cache.update(*args, **kwargs)
        return keys_and_values

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, *options: Any) -> Tensor:
        causal, scale, softcap, *_ = options
        kernel = _compiled("_attention").dense.__wrapped__  # what we have just made needs no guard

        def step() -> None:
            k, v = self.append()
            if self.call.mask is None and q.dtype == k.dtype == v.dtype:
                out.copy_(kernel(q, k, v, causal=causal, scale=scale, softcap=softcap))
            else:
                out.copy_(attend(q, k, v, self.call.mask, *options))
            mark_result(k, ACTIVATION)
            mark_result(v, ACTIVATION)

        with self.graph.one_step(step):
            out = attend(q, k, v, mask, *options)
        from_cache = [id(k), id(v)] == [*map(id, self.graph.unstable[-2:])]
        self.graph.complete &= from_cache and mask is self.call.mask
        self.attended += 1
        return out
