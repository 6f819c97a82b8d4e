"""What a bug report about a model needs to say of the machine and the libraries."""

import sys
from typing import TYPE_CHECKING

import msgspec

from samebits._core.records.record import Env
from samebits._core.text import plural

if TYPE_CHECKING:
    import torch


def model_env(device: "torch.device", model: object = None) -> Env:
    """With the version of transformers, unless `model` is known to owe it nothing."""
    from samebits._core.records.environment import describe_env

    env = describe_env(device)
    parents = (parent.__module__.partition(".")[0] for parent in type(model).__mro__)
    if model is None or "transformers" in parents:
        flags = env.flags | {"transformers": sys.modules["transformers"].__version__}
        return msgspec.structs.replace(env, flags=flags)
    return env


def versions_line(env: Env) -> str:
    versions = {"samebits": env.samebits, "torch": env.torch}
    versions |= {"transformers": env.flags.get("transformers"), "Python": env.python}
    if env.device_type == "cuda":
        versions |= {"Triton": env.triton, "CUDA": env.cuda, "driver": env.driver}
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    machine = f"{env.device_type} ({env.device_name}), {plural(env.threads, 'thread')}"
    return f"{machine}, {env.cpu_capability}; {libraries}."
