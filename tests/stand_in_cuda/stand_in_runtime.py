"""torch.cuda for the stand-in device: an H100 by its properties, whose graphs really replay."""

import ctypes
import os
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # these two look for a GPU as they are imported
import torch.nn.attention.bias
from stand_in_tensors import GPU, Dispatcher, context, keep_attention_whole
from torch.utils._python_dispatch import _disable_current_modes

PROPERTIES = SimpleNamespace(
    name="Stand-in H100", major=9, minor=0, multi_processor_count=132, total_memory=80 * 2**30
)
_HostGenerator = torch.Generator


class Graph:
    def capture_begin(self, *_, **__):
        context.capture = self._steps = []

    def capture_end(self):
        context.capture = None

    def replay(self):
        for step in self._steps:
            step()


class Event:
    def __init__(self, **_):
        self._time = None

    def record(self):
        self._time = time.perf_counter()

    def synchronize(self):
        context.wait()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1e3


class Stream:
    def wait_stream(self, other):
        pass


class DeviceGenerator(_HostGenerator):
    device = GPU


class _GeneratorOnEitherDevice(type):
    def __call__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        generator = DeviceGenerator()
        return context.generators.setdefault(generator._cdata, generator)

    def __instancecheck__(cls, thing):
        return isinstance(thing, _HostGenerator)


def _returning(value):
    return lambda *_, **__: value


def _register_device_guard():
    here, root = Path(__file__).parent, Path(torch.__file__).parent
    library = here / "__pycache__" / f"device_guard-{torch.__version__}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10"]
        subprocess.run(["c++", here / "device_guard.cpp", *options, "-o", unfinished], check=True)
        unfinished.replace(library)
    ctypes.CDLL(library)


def install():
    _register_device_guard()
    keep_attention_whole()
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor() is dispatched
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.Generator = _GeneratorOnEitherDevice("Generator", (), {})
    bias = torch.nn.attention.bias
    bias.causal_lower_right = _disable_current_modes()(bias.causal_lower_right)
    idle = ("_lazy_init", "set_device", "empty_cache", "manual_seed_all")
    vars(torch.cuda).update(
        dict.fromkeys(idle, _returning(None)),
        is_available=_returning(True),
        device_count=_returning(1),
        current_device=_returning(0),
        device=type("device", (nullcontext,), {}),
        get_device_properties=_returning(PROPERTIES),
        memory_allocated=_returning(0),
        mem_get_info=_returning((PROPERTIES.total_memory, PROPERTIES.total_memory)),
        synchronize=lambda *_: context.wait(),
        get_sync_debug_mode=lambda: context.sync_mode,
        set_sync_debug_mode=lambda mode: setattr(context, "sync_mode", mode),
        is_current_stream_capturing=lambda: context.capture is not None,
        current_stream=_returning(Stream()),
        stream=nullcontext,
        Stream=Stream,
        Event=Event,
        CUDAGraph=Graph,
    )
    Dispatcher().__enter__()
