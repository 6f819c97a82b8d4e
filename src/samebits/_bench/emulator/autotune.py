"""Stands in for the timing that `triton.autotune` does.

On a GPU the fastest configuration is a matter of chance for each key and each process. Here each
key takes one by a hash, and a child process takes another than its parent. Both repeat from run to
run, so that a witness replays.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from unittest.mock import patch

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources

from samebits._core.bits import digest

_RANK_VARIABLE = "SAMEBITS_AUTOTUNE_RANK"
_RANK = int(os.environ.get(_RANK_VARIABLE) == "1")  # 0 takes a key's first choice, 1 its second
_stock_run, _stock_prune = Autotuner.run, Autotuner.prune_configs


@contextmanager
def untimed_autotuning(*, compiling: bool) -> Iterator[None]:
    """Choose configurations without timing them, and keep the choices out of Triton's caches.

    Without `compiling`, a configuration may be chosen that would not build.
    """
    choices: dict[Any, dict[Any, Any]] = defaultdict(dict)

    def run(tuner: Any, *args: Any, **options: Any) -> Any:
        saved = tuner.cache, tuner.cache_results
        tuner.cache, tuner.cache_results = choices[tuner], False
        try:
            return _stock_run(tuner, *args, **options)
        finally:
            tuner.cache, tuner.cache_results = saved

    def choose(tuner: Any, options: dict[str, Any]) -> list[Any]:
        arguments = tuner.nargs | options
        key = [arguments.get(name) for name in tuner.keys]
        key = [getattr(value, "dtype", value) for value in key]
        ranked = sorted(_stock_prune(tuner, options), key=lambda c: digest([f"{key} {c}"]))
        usable = (config for config in ranked if not compiling or _builds(tuner, config, options))
        # If none builds, the launch of the first raises the reason.
        return list(islice(usable, _RANK + 1))[-1:] or ranked[:1]

    with patch.multiple(Autotuner, run=run, prune_configs=choose, _bench=lambda *_, **__: [0] * 3):
        yield


@contextmanager
def children_tuning_otherwise() -> Iterator[None]:
    before = os.environ.get(_RANK_VARIABLE)
    os.environ[_RANK_VARIABLE] = str(1 - _RANK)
    try:
        yield
    finally:
        os.environ.pop(_RANK_VARIABLE, None)
        os.environ.update({_RANK_VARIABLE: before} if before else {})


def _builds(tuner: Any, config: Any, options: dict[str, Any]) -> bool:
    options = options | config.all_kwargs() | {"warmup": True}
    if config.pre_hook:
        config.pre_hook(tuner.nargs | options)
    try:
        tuner.fn.run(*tuner.nargs.values(), **options)._init_handles()
    except (OutOfResources, CompileTimeAssertionFailure):
        return False
    return True
