"""Our Triton kernels on the stand-in device.

The launchers run, and Triton binds and specialises their arguments for an H100. Nothing is
compiled: the portable kernels give the answers.
"""

import sys
from dataclasses import fields, replace
from functools import wraps

import torch
import triton
from stand_in_tensors import context, on_host
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget

from samebits_kernels import portable
from samebits_kernels.triton import _attention, _fp8, _matmul, _ops


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def _bind(kernel, *args, grid, warmup, **options):
    for tensor in (getattr(arg, "base", arg) for arg in args):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    binder = kernel.device_caches[0][-1]
    binder(*args, **options)


def _product(out, a, b, config, scales=(None, None)):
    """Keeps the configuration's splits of K, so that the control and the tuner see an order."""
    splits = zip(a.float().split(config.split, 1), b.float().split(config.split), strict=True)
    total = sum(portable.matmul(*pair) for pair in splits)
    return total if scales[0] is None else total * scales[0][:, None] * scales[1]


def _attend(q, k, v, batch, config, split_kv, sizes=None, **options):
    tables = {field.name: on_host(getattr(batch, field.name)) for field in fields(batch)}
    return portable.attention(q, k, v, replace(batch, **tables), **options)


def _quantize(x, amax):
    values, scales = portable.quantize_fp8(x if amax is None else x.reshape(1, -1))
    return values.view(x.shape), scales


def _softmax(x, log):
    return portable.log_softmax(x) if log else portable.softmax(x)


def _answer_with(twin, launcher):
    @wraps(launcher)
    def launch(*args, **options):
        returned = launcher(*args, **options)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        outputs = on_host(args[:1] if returned is None else outputs)

        def compute():
            with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
                answers = twin(*on_host(args), **options)
                answers = answers if isinstance(answers, tuple) else (answers,)
                for out, answer in zip(outputs, answers, strict=True):
                    out.copy_(answer)

        context.enqueue(compute)
        return returned

    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("samebits_kernels.triton._"):
            vars(module).update({name: launch for name, x in vars(module).items() if x is launcher})


def install():
    triton.runtime.driver._active = Driver()
    triton.JITFunction.run = _bind
    _answer_with(_product, _matmul.multiply_into)
    _answer_with(_attend, _attention.attend)
    _answer_with(_quantize, _fp8._quantize)
    _answer_with(_softmax, _ops.softmax)
    _answer_with(portable.rmsnorm, _ops.rmsnorm)
