"""The functions that generated Triton epilogues call. All take and give float32."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x):
    return libdevice.fast_dividef(1.0, 1.0 + tl.exp2(x * -1.44269504))


@triton.jit
def silu(x):
    return libdevice.fast_dividef(x, 1.0 + tl.exp2(x * -1.44269504))


@triton.jit
def gelu_tanh(x):
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2 u)), which does not cancel for negative x.
    return libdevice.fast_dividef(x, 1.0 + tl.exp2(x * (x * x * -0.10294324 - 2.3022082)))


@triton.jit
def gelu(x):
    # log2 of the normal distribution's tail is nearly a parabola. This minimax fit of it is
    # within 4e-8 in the result, falls for ever, and takes a third of the instructions of erf.
    a = tl.abs(x)
    fit = ((a * -1.24968958e-06 + 2.12946548e-05) * a - 0.000105280618) * a - 0.000318042506
    fit = (((fit * a + 0.00727774097) * a - 0.052626007) * a - 0.459172721) * a - 1.15110831
    tail = tl.exp2(fit * a - 1.0)
    return x * tl.where(x < 0.0, tail, 1.0 - tail)
