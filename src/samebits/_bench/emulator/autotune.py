"""Stands in for the timing that `triton.autotune` does.

On a GPU the fastest configuration is a matter of chance for each key and each process. Here each
key takes one by a hash, and a child process takes one that gives other bits than its parent's, if
any does. Both repeat from run to run, so that a witness replays.
"""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from samebits._bench.emulator.memory import storage_bytes
from samebits._core.bits import digest

_CONTRARY_VARIABLE = "SAMEBITS_AUTOTUNE_CONTRARY"
_IS_CONTRARY = os.environ.get(_CONTRARY_VARIABLE) == "1"  # this process avoids the usual bits
_stock_run, _stock_prune = Autotuner.run, Autotuner.prune_configs


@contextmanager
def untimed_autotuning(*, launching: bool) -> Iterator[None]:
    """Choose configurations without timing them, and keep the choices out of Triton's caches.

    Without `launching`, a configuration may be chosen that would not build.
    """
    choices: dict[Any, dict[Any, Any]] = defaultdict(dict)

    def run(tuner: Any, *args: Any, **options: Any) -> Any:
        saved = tuner.cache, tuner.cache_results
        tuner.cache, tuner.cache_results = choices[tuner], False
        try:
            return _stock_run(tuner, *args, **options)
        finally:
            tuner.cache, tuner.cache_results = saved

    def prune(tuner: Any, options: dict[str, Any]) -> list[Any]:
        arguments = tuner.nargs | options
        key = [arguments.get(name) for name in tuner.keys]
        key = [getattr(value, "dtype", value) for value in key]
        ranked = sorted(_stock_prune(tuner, options), key=lambda c: digest([f"{key} {c}"]))
        if launching and len(ranked) > 1 and not options.get("warmup", True):
            return [_choose_by_trial(tuner, ranked, options)]
        return ranked[:1]

    with patch.multiple(Autotuner, run=run, prune_configs=prune, _bench=lambda *_, **__: [0] * 3):
        yield


@contextmanager
def children_tuning_otherwise() -> Iterator[None]:
    before = os.environ.get(_CONTRARY_VARIABLE)
    os.environ[_CONTRARY_VARIABLE] = str(int(not _IS_CONTRARY))
    try:
        yield
    finally:
        os.environ.pop(_CONTRARY_VARIABLE, None)
        os.environ.update({_CONTRARY_VARIABLE: before} if before else {})


def _choose_by_trial(tuner: Any, ranked: list[Any], options: dict[str, Any]) -> Any:
    """Return the first configuration that launches, or in a contrary process the first to differ.

    As on a GPU, a trial's stores remain unless `reset_to_zero` or `restore_value` undoes them.
    """
    leaves = tree_leaves(tuner.nargs | options)
    bases = (x if isinstance(x, torch.Tensor) else getattr(x, "base", None) for x in leaves)
    storages = [storage_bytes(x) for x in bases if isinstance(x, torch.Tensor)]
    contents = [storage.copy() for storage in storages]
    by_bits: dict[tuple[int, ...], Any] = {}
    for config in ranked:
        for storage, content in zip(storages, contents, strict=True):
            storage[:] = content
        arguments = tuner.nargs | options | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(arguments)
        tuner.pre_hook(arguments)
        try:
            tuner.fn.run(*tuner.nargs.values(), **options, **config.all_kwargs())
        except (OutOfResources, CompileTimeAssertionFailure):
            continue
        by_bits.setdefault(tuple(zlib.crc32(storage.data) for storage in storages), config)
        tuner.post_hook(arguments, exception=None)
        if len(by_bits) > _IS_CONTRARY:
            break
    tuner.pre_hook(arguments, reset_only=True)
    return [ranked[0], *by_bits.values()][-1]  # if none builds, its launch raises the reason
