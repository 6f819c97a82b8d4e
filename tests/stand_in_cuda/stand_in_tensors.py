"""Tensors that say they are on cuda:0, and that refuse what CUDA refuses."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}
# On a CPU their last elements round in another way than the rest. On a GPU all round alike.
_WITH_TAILS = {"silu", "sigmoid", "gelu", "softplus", "mish", "elu"}
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_OVERRIDES = torch.library.Library("aten", "IMPL")


def _tensors_in(value):
    """torch's own pytree would take most of the time of a call."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _each_tensor(change, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_each_tensor(change, x) for x in value)
    return change(value) if isinstance(value, torch.Tensor) else value


@dataclass
class Context:
    capture: list | None = None  # the steps of the graph that is being captured
    sync_mode: object = 0
    faulted: bool = False
    generators: dict = field(default_factory=dict)

    def wait(self):
        if self.faulted:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if self.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode:
            raise RuntimeError("called a synchronizing CUDA operation")

    def enqueue(self, step):
        """Runs `step`, and during a capture has each replay write its results again."""
        results = step()

        def replay():
            for old, new in zip(_tensors_in(results), _tensors_in(step()), strict=True):
                if old is not new:
                    old.copy_(new)

        if self.capture is not None:
            self.capture.append(replay)
        return results


context = Context()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=GPU)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, args, kwargs or {})

    def __repr__(self):
        return f"{self.host!r} on the stand-in device"

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()


class Dispatcher(TorchDispatchMode):
    """Catches the calls that make a first tensor on the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DeviceTensor in types or kwargs.get("device") not in (None, CPU):
            return _dispatch(op, args, kwargs)
        return op(*args, **kwargs)


def keep_attention_whole():
    """To choose a back end, a build of torch for CUDA would call the real cuDNN."""
    _OVERRIDES.impl(_SDPA, lambda *args, **kwargs: _dispatch(_SDPA, args, kwargs), "AutogradCUDA")


def on_host(value):
    return _each_tensor(lambda x: x.host if isinstance(x, DeviceTensor) else x, value)


@cache
def _traits(op):
    aliases = any(result.alias_info for result in op._schema.returns)
    return op._overloadpacket.__name__, op._can_decompose() and op is not _SDPA, aliases


def _dispatch(op, args, kwargs):
    tensors = _tensors_in([*args, *kwargs.values()])
    on_cpu = [x for x in tensors if not isinstance(x, DeviceTensor)]
    (name, composite, aliases), device = _traits(op), kwargs.get("device")
    from_gpu = len(on_cpu) < len(tensors)
    to_gpu = from_gpu if device is None else device.type == "cuda"
    if composite:  # without autograd, a composite op arrives whole
        with Dispatcher():
            return op.decompose(*args, **kwargs)
    if name == "copy_":
        to_gpu = isinstance(args[0], DeviceTensor)
    _refuse_as_cuda_does(name, args, kwargs, on_cpu if from_gpu or name in _COPIES else [], to_gpu)

    host_args = on_host(args)
    host_kwargs = {key: CPU if key == "device" else on_host(x) for key, x in kwargs.items()}
    try:
        if op.is_view or "empty" in name:
            out = op(*host_args, **host_kwargs)
        elif name in _WITH_TAILS:
            x, *rest = host_args
            out = context.enqueue(lambda: op(x.double(), *rest, **host_kwargs).to(x.dtype))
        else:
            out = context.enqueue(lambda: op(*host_args, **host_kwargs))
    except IndexError:
        if name not in _INDEXING:
            raise
        context.faulted = True
        context.wait()
    if not to_gpu:
        return out
    out = _each_tensor(DeviceTensor, out)
    return return_and_correct_aliasing(op, args, kwargs, out) if aliases else out


def _refuse_as_cuda_does(name, args, kwargs, on_cpu, to_gpu):
    if name in _COPIES:
        waits = on_cpu or not to_gpu
    elif name in _INDEXING and isinstance(args[0], DeviceTensor):
        indices = [index for index in args[1] if index is not None]
        waits = any(index.dtype == torch.bool or not index.is_cuda for index in indices)
        on_cpu = [x for x in on_cpu if all(x is not index for index in indices)]
    else:
        waits = name in _READ_BACK
    if name not in _COPIES and "device" not in kwargs and any(x.ndim for x in on_cpu):
        raise RuntimeError(f"{name}: expected all tensors on one device, but found cuda:0 and cpu")
    if kwargs.get("generator") and kwargs["generator"]._cdata not in context.generators:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in ("mm", "bmm", "addmm") and not args[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for integers on CUDA")
    if waits or context.faulted:
        context.wait()
