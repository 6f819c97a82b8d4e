"""Makes launchers into torch custom ops, which torch.compile calls whole instead of rewriting."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Launcher = TypeVar("_Launcher", bound=Callable[..., Any])


def custom_op(fake: Callable[..., Any]) -> Callable[[_Launcher], _Launcher]:
    """Register a launcher, with a `fake` that gives the shapes and dtypes of its results.

    Eager calls skip the dispatcher, which would only add to the cost of a launch.
    """

    def register(launcher: _Launcher) -> _Launcher:
        name = f"samebits_kernels::{launcher.__name__}"
        torch.library.custom_op(name, launcher, mutates_args=()).register_fake(fake)
        op = getattr(torch.ops.samebits_kernels, launcher.__name__).default

        @wraps(launcher)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (op if torch.compiler.is_compiling() else launcher)(*args, **kwargs)

        return cast(_Launcher, call)

    return register


def fake_product(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))
