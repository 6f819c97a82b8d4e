"""Mends the places where Triton's interpreter does not compute what a GPU would.

Call `apply()` in a process that had TRITON_INTERPRET=1 before it first imported triton.
"""

from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

# The interpreter holds these as unsigned integers.
_TORCH_TYPES = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_Builder = interpreter.InterpreterBuilder
_stock_cast = _Builder.cast_impl
_stock_splat = _Builder.create_splat
_stock_patch_tensor = interpreter._patch_lang_tensor
_stock_launch = interpreter.GridExecutor.__call__
_modules_patched_this_launch = set()


def _to_fp32(handle):
    dtype = _TORCH_TYPES.get(handle.dtype.scalar.name)
    if dtype is None:
        return handle.data.astype(np.float32)
    return torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy()


def _cast(builder, source, target, rounding_mode=None):
    """Rounds to nearest even. The stock casts truncate to bf16 and mishandle carries in fp8."""
    target = target.scalar
    if target.name not in _TORCH_TYPES and source.dtype.scalar.name not in _TORCH_TYPES:
        return _stock_cast(builder, source, target)
    values = interpreter.TensorHandle(_to_fp32(source), tl.float32)
    if target.name not in _TORCH_TYPES:
        return _stock_cast(builder, values, target)
    wide = torch.from_numpy(values.data)
    if target.is_fp8():
        bits = wide.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)  # a GPU saturates
    else:
        bits = wide.bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), target)


def _dot(builder, a, b, acc, input_precision, max_num_imprecise_acc):
    """Adds products to the accumulator in fp32: singly for fp32 operands, otherwise 16 at a time.

    The stock dot multiplies bf16's raw bits, and calls a BLAS whose rows may be summed in
    different orders. This one, like a tensor core, treats rows alike but minds a term's place.
    """
    group = 1 if a.dtype.scalar.is_fp32() else 16
    a_columns = np.ascontiguousarray(_to_fp32(a).T)[:, :, None]
    b_rows = np.ascontiguousarray(_to_fp32(b))[:, None, :]
    total = acc.data.astype(np.float32)
    for k in range(0, len(b_rows), group):
        total += (a_columns[k : k + group] * b_rows[k : k + group]).sum(0)
    return interpreter.TensorHandle(total, tl.float32)


def _splat(builder, block_type, scalar):
    """The stock splat gives a comparison's result its operands' type, which no mask may have."""
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _stock_splat(builder, block_type, scalar)


def _patch_tensor(tensor, scope):
    """Triton 3.6 converts a run-time loop bound in a way that numpy 2.4 rejects."""
    _stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _launch(executor, *args, **kwargs):
    _modules_patched_this_launch.clear()
    return _stock_launch(executor, *args, **kwargs)


def _call_helper(helper, *args, **kwargs):
    """For speed only: the stock call patches the whole language again each time."""
    if helper.fn.__module__ not in _modules_patched_this_launch:
        _modules_patched_this_launch.add(helper.fn.__module__)
        interpreter._patch_lang(helper.fn)
    return helper.rewrite()(*args, **kwargs)


def apply():
    if not triton.knobs.runtime.interpret:
        raise RuntimeError("set TRITON_INTERPRET=1 before importing triton")
    _Builder.cast_impl = _cast
    _Builder.create_fp_to_fp = _cast
    _Builder.create_dot = _dot
    _Builder.create_splat = _splat
    interpreter._patch_lang_tensor = _patch_tensor
    interpreter.GridExecutor.__call__ = _launch
    interpreter.InterpretedFunction.__call__ = _call_helper
    # Also for speed: outside debug mode, overflow checks are computed and then thrown away.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
