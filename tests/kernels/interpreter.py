"""What Triton's interpreter lacks, to compute as a GPU does."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fxsurgery.kernels.attention import attention_plan
from fxsurgery.kernels.decode import attention_launch, linear_launch, packed_launch
from fxsurgery.kernels.gemm import experts, gemm_launch, split_terms

# NumPy has neither, so the interpreter holds their bits as integers, and computes with those.
_AS_BITS = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def mend():
    # It has no CUDA maths library, overlapped launches or split products.
    libdevice.exp = lambda x: tl.exp(x)
    libdevice.fast_dividef = lambda x, y: x / y
    libdevice.tanh, libdevice.pow = _through(np.tanh), _through(np.power)
    instructions = {"tanh.approx.f32 $0, $1;": libdevice.tanh}
    tl.inline_asm_elementwise = lambda text, _, operands, *rest: instructions[text](*operands)
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None
    decoding = attention_launch, linear_launch, packed_launch
    for launcher in (attention_plan, gemm_launch, split_terms, experts, *decoding):
        launcher.FLOAT32_PRECISION = "ieee"

    # Triton 3.6 takes int() of a one-element array for a loop bound, which NumPy 2.4 refuses.
    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
    InterpreterBuilder.create_fma = _rounding_once
    _add_narrow_floats(InterpreterBuilder)
    _skip_idle_work()


def _skip_idle_work():
    # It works out whether each integer overflows, and drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at each call of a helper. Once a launch is enough.
    patch, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch_afresh


def _rounding_once(_, x, y, z):
    exact = x.data.astype(np.float64) * y.data + z.data
    return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _through(function):
    def call(*args):
        tensor = next(arg for arg in args if isinstance(arg, tl.tensor))
        for arg in args:
            tensor = tensor + tl.zeros(getattr(arg, "shape", ()), tl.float32)
        data = function(*(arg.handle.data if hasattr(arg, "handle") else arg for arg in args))
        return tl.tensor(TensorHandle(data.astype("float32"), tl.float32), tensor.type)

    return call


def _add_narrow_floats(builder):
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def converted(self, source, to, rounding=None):
        source, to = _widened(source), to.scalar
        return _rounded(source.data, to) if to in _AS_BITS else cast(self, source, to)

    def computed(self, left, right, op):
        if left.dtype.scalar not in _AS_BITS:
            return binary(self, left, right, op)
        result = op(_widened(left).data, _widened(right).data)
        return (
            TensorHandle(result, tl.int1) if result.dtype == bool else _rounded(result, left.dtype)
        )

    builder.cast_impl = builder.create_fp_to_fp = converted
    builder.binary_op = computed
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    builder.get_bf16 = lambda self, value: _rounded(np.array([value]), tl.bfloat16)


def _widened(handle):
    if handle.dtype.scalar not in _AS_BITS:
        return handle
    values = torch.tensor(np.array(handle.data)).view(_AS_BITS[handle.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _rounded(data, to):
    dtype, bits = _AS_BITS[to.scalar]
    values = torch.tensor(np.array(data, np.float32))
    if to.scalar == tl.float8e4nv:  # The GPU's conversion saturates.
        values = values.clamp(-448, 448)
    return TensorHandle(values.to(dtype).view(bits).numpy(), to.scalar)
