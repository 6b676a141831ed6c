"""``experts`` and ``packed_experts``: each token through its chosen MLPs, weighted."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, get_args

import torch
from torch import Tensor

from fxsurgery.epilogue import Epilogue, EpilogueError, parse
from fxsurgery.epilogue.reference import evaluate
from fxsurgery.ir import shims
from fxsurgery.kernels.launch import Launcher, Passing, do_nothing, rearranging
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.epilogue import dense, source_of
from fxsurgery.ops.gating import Activation
from fxsurgery.ops.packing import check_packed, dequantize
from fxsurgery.ops.preconditions import check_device, check_floats, known, same_shape

MOST_EXPERTS, MOST_CHOSEN = 1024, 32
_GATED = {
    name: f"v1; t0 = {name}(acc); t1 = mul(t0, acc2); return f32 t1"
    for name in get_args(get_args(Activation)[0])
}


def _parsed(activation: str) -> Epilogue:
    return parse(_GATED.get(activation, activation))


def _inner(gate_up: Any, activation: str) -> Any:
    return gate_up.shape[1] // (1 + _parsed(activation).gated)


def _affine(rows: Tensor, stack: Tensor, bias: Tensor | None, expert: Any) -> Tensor:
    product = rows @ stack[expert].mT
    return product if bias is None else product + bias[expert].unsqueeze(-2)


def hidden_of(
    rows: Tensor,
    gate_up: Tensor,
    bias: Tensor | None,
    activation: str,
    interleaved: bool,
    expert: Any,
) -> Tensor:
    """What one expert, or a slice of them, makes of the rows before its last product."""
    parsed, product = _parsed(activation), _affine(rows, gate_up, bias, expert)
    wide = product.to(torch.promote_types(product.dtype, torch.float32))
    parts = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, -1)
    output = dataclasses.replace(parsed.outputs[0], dtype=product.dtype)
    parsed = dataclasses.replace(parsed, outputs=(output,))
    return evaluate(parsed, parts if parsed.gated else [wide], ())[0]


def _reference(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    choices: Tensor,
    weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    def through(rows: Tensor, expert: Any) -> Tensor:
        hidden = hidden_of(rows, gate_up, gate_up_bias, activation, interleaved, expert)
        return _affine(hidden, down, down_bias, expert)

    if type(choices) is Tensor and not (choices.is_meta or shims.is_intercepted()):
        results = x.new_full((*choices.shape, x.shape[1]), torch.nan)
        for expert in range(len(down)):
            token, place = (choices == expert).nonzero(as_tuple=True)
            results[token, place] = through(x[token], expert)
    else:  # A trace has no sizes that depend on values, so every expert takes every token.
        tokens = torch.arange(x.shape[0], device=x.device)[:, None]
        results = through(x, slice(None))[choices, tokens]
    wide = torch.promote_types(x.dtype, torch.float32)
    return (results.to(wide) * weights.to(wide)[..., None]).sum(1).to(x.dtype)


def _check_activation(activation: str, interleaved: bool) -> str | None:
    try:
        parsed = _parsed(activation)
    except EpilogueError as error:
        reason = str(error).removesuffix(".")
        return f"the activation is neither one of {', '.join(_GATED)} nor an epilogue: {reason}"
    if parsed.inputs or [each.dtype for each in parsed.outputs] != [torch.float32]:
        return "the activation's epilogue must read no input, and return one f32"
    return "only gate and up can be interleaved" if interleaved and not parsed.gated else None


def _check(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    choices: Tensor,
    weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    interleaved: bool,
) -> str | None:
    if not x.dtype == gate_up.dtype == down.dtype or choices.dtype != torch.int64:
        return f"the operands are {x.dtype}, {gate_up.dtype}, {down.dtype} and {choices.dtype}"
    if (x.dim(), down.dim(), choices.dim()) != (2, 3, 2):
        return "it takes [tokens, width], [experts, width, inner] and [tokens, chosen]"
    if reason := _check_activation(activation, interleaved):
        return reason
    (experts, width, inner), parts = down.shape, 1 + _parsed(activation).gated
    if not same_shape((*gate_up.shape, x.shape[1]), (experts, parts * inner, width, width)):
        return f"gate and up are {list(gate_up.shape)}, and down is {list(down.shape)}"
    for bias, stack in ((gate_up_bias, gate_up), (down_bias, down)):
        if bias is not None and not same_shape(bias.shape, stack.shape[:2]):
            return f"a bias is {list(bias.shape)}, where its stack is {list(stack.shape)}"
    if not (same_shape(choices.shape, weights.shape) and known(choices.shape[0] == x.shape[0])):
        return f"the choices are {list(choices.shape)}, and their weights {list(weights.shape)}"
    limits = (
        (experts, MOST_EXPERTS),
        (choices.shape[1], MOST_CHOSEN),
        (inner, 2**19),
        (width, 2**19),
    )
    if not all(known(size >= 1) and known(size <= most) for size, most in limits):
        return f"it takes 1 to {MOST_CHOSEN} of up to {MOST_EXPERTS} experts, none of them empty"
    reason = check_floats(x=x, weights=weights, gate_up_bias=gate_up_bias, down_bias=down_bias)
    return reason or check_device(x, gate_up, down, choices, weights, gate_up_bias, down_bias)


def _prepare_packed(out: Tensor, activation: str, interleaved: bool, **operands: Any) -> Launcher:
    from fxsurgery.kernels.gemm import experts

    def arrange(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *others: Any) -> Any:
        stacks = (each.contiguous() if each.itemsize == 1 else each for each in (gate_up, down))
        return out, dense(x), *stacks, *(t if t is None else t.contiguous() for t in others)

    if out.numel() == 0:
        return do_nothing
    source = source_of(_GATED.get(activation, activation), "triton")
    prepare = functools.partial(experts.prepare, source, interleaved)
    return rearranging(arrange, prepare, out, *operands.values())


def _prepare(out: Tensor, gate_up_bias: Any, down_bias: Any, **others: Any) -> Launcher:
    others |= {"gate_up_scales": None, "down_scales": None}
    launcher = _prepare_packed(out, **others, gate_up_bias=gate_up_bias, down_bias=down_bias)
    return Passing(lambda *given: (*given[:-2], None, None, *given[-2:]), launcher)


experts = define_op(
    "experts",
    _reference,
    check=_check,
    outputs=lambda x: x.new_empty(x.shape),
    prepare=_prepare,
    flops=lambda choices, gate_up, down: 2 * math.prod(choices) * down[1] * (gate_up[1] + down[2]),
    kernel_file="gemm/experts.py",
)


def _packed_reference(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    choices: Tensor,
    weights: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    first = dequantize.reference(gate_up, gate_up_scales, x.shape[1])
    second = dequantize.reference(down, down_scales, _inner(gate_up, activation))
    biases = gate_up_bias, down_bias
    return _reference(x, first, second, choices, weights, activation, *biases, interleaved)


def _check_packed(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    **others: Any,
) -> str | None:
    if (x.dim(), gate_up.dim()) != (2, 3):
        return "it takes [tokens, width], and stacks of codes"
    if reason := _check_activation(others["activation"], others["interleaved"]):
        return reason
    inner = _inner(gate_up, others["activation"])
    packed = (gate_up, gate_up_scales, x.shape[1]), (down, down_scales, inner)
    if reason := check_packed(*packed[0], rank=3) or check_packed(*packed[1], rank=3):
        return reason
    first, second = (like.new_empty(()).expand(*codes.shape[:2], n) for codes, like, n in packed)
    return _check(x, first, second, **others)


def _packed_flops(x: Any, gate_up: Any, choices: Any, activation: str) -> Any:
    inner = gate_up[1] // (1 + _parsed(activation).gated)
    return 2 * math.prod(choices) * x[1] * (gate_up[1] + inner)


packed_experts = define_op(
    "packed_experts",
    _packed_reference,
    check=_check_packed,
    outputs=lambda x: x.new_empty(x.shape),
    prepare=_prepare_packed,
    flops=_packed_flops,
    kernel_file="gemm/experts.py",
)
