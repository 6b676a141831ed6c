"""What generated CuTeDSL epilogues call. Operands are float32 fragments or Python numbers.

Approximate instructions are used only where they keep their relative accuracy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32
from cutlass.cute import TensorSSA

from .gemm.cutedsl import cutedsl_ptx as ptx

Operand = Any  # a fragment or a number
LOG2_E = math.log2(math.e)
# log2 of the normal distribution's tail beyond a >= 0, highest power first: a minimax fit that
# gives the tail within 4e-7, and within 4e-4 of its own size up to a = 5.5. It falls to -inf.
LOG2_TAIL = (
    -8.98558912e-07,
    4.34021237e-05,
    -0.000799604829,
    0.00807320126,
    -0.053276401,
    -0.458939497,
    -1.15113448,
    -1.0,
)


def _spread(operand: Operand, like: TensorSSA) -> TensorSSA:
    return operand if isinstance(operand, TensorSSA) else cute.full_like(like, operand, Float32)


def _each(opcode: str, *operands: Operand) -> TensorSSA:
    like = next(operand for operand in operands if isinstance(operand, TensorSSA))
    count = cute.size(like.shape)
    columns = [
        [each[at] for at in range(count)]
        if isinstance(each, TensorSSA)
        else [Float32(each)] * count
        for each in operands
    ]
    text = f"{opcode}.f32 {', '.join(f'${index}' for index in range(len(operands) + 1))};"
    return ptx.fragment(
        ptx.instruction(text, [Float32], *row, pure=True)[0] for row in zip(*columns, strict=True)
    )


def _opcode(opcode: str) -> Callable[..., TensorSSA]:
    return functools.partial(_each, opcode)


neg, absolute, divide = _opcode("neg"), _opcode("abs"), _opcode("div.full")
minimum, maximum = _opcode("min.NaN"), _opcode("max.NaN")
sqrt, rsqrt = _opcode("sqrt.approx"), _opcode("rsqrt.approx")
log, sin, cos = cute.math.log, cute.math.sin, cute.math.cos
erf, tanh = cute.math.erf, cute.math.tanh


def negative_zero(like: TensorSSA) -> TensorSSA:
    """CuTeDSL caches constants by value, and so takes the literal for 0.0."""
    return neg(_spread(0.0, like))


def where(truth: TensorSSA, then: Operand, otherwise: Operand) -> TensorSSA:
    return cute.where(truth, _spread(then, truth), _spread(otherwise, truth))


def logical_not(truth: TensorSSA) -> TensorSSA:
    return truth ^ cute.full_like(truth, True)


def to_f32(truth: TensorSSA) -> TensorSSA:
    return where(truth, 1.0, 0.0)


def to_bf16(x: TensorSSA) -> TensorSSA:
    return x.to(BFloat16).to(Float32)


def to_f16(x: TensorSSA) -> TensorSSA:
    return x.to(Float16).to(Float32)


def clamp(x: Operand, low: Operand, high: Operand) -> TensorSSA:
    like = next(each for each in (x, low, high) if isinstance(each, TensorSSA))
    return minimum(maximum(_spread(x, like), low), high)


def relu(x: TensorSSA) -> TensorSSA:
    return maximum(x, 0.0)


def power(base: Operand, exponent: Operand) -> TensorSSA:
    return base**exponent


def exp(x: TensorSSA) -> TensorSSA:
    return _each("ex2.approx", x * LOG2_E)


def _logistic(exponent: TensorSSA) -> TensorSSA:
    """``1 / (1 + 2 ** exponent)``"""
    return _each("rcp.approx.ftz", _each("ex2.approx.ftz", exponent) + 1.0)


def sigmoid(x: TensorSSA) -> TensorSSA:
    return _logistic(x * -LOG2_E)


def silu(x: TensorSSA) -> TensorSSA:
    return x * sigmoid(x)


def gelu_tanh(x: TensorSSA) -> TensorSSA:
    scale = -2 * math.sqrt(2 / math.pi) * LOG2_E  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
    return x * _logistic(x * (x * x * (0.044715 * scale) + scale))


def gelu(x: TensorSSA) -> TensorSSA:
    """Eleven instructions and no branch; by way of ``erf`` it takes about twice as many."""
    size = absolute(x)
    exponent = functools.reduce(lambda total, term: total * size + term, LOG2_TAIL)
    tail = _each("ex2.approx.ftz", exponent)
    return x * where(x < 0.0, tail, 1.0 - tail)
