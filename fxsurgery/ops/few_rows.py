"""``decode_linear``: a norm, the products of up to 16 rows, and an epilogue, in one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fxsurgery.epilogue import parse
from fxsurgery.epilogue.expression import DTYPES, Kind
from fxsurgery.kernels.launch import Launcher, do_nothing, rearranging
from fxsurgery.ops import epilogue as with_epilogue
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.norms import Gain, layer_norm, rms_norm
from fxsurgery.ops.operands import Bias, EpilogueText, Weight
from fxsurgery.ops.preconditions import check_choice, check_device, check_rows, known, same_shape

MOST_ROWS, MOST_WEIGHTS = 16, 3
Norm = Literal["none", "layer", Gain]


def normed(x: Tensor, norm: Any, gain: Any, shift: Any, eps: Any, fused: bool = False) -> Any:
    if norm == "none":
        return x
    op, last = (layer_norm, (shift, eps)) if norm == "layer" else (rms_norm, (eps, norm))
    return (op if fused else op.reference)(x, gain, *last)


def _reference(
    x: Tensor,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    epilogue: EpilogueText,
    norm: Norm = "none",
    gain: Weight | None = None,
    shift: Bias | None = None,
    eps: float = 0.0,
) -> list[Tensor]:
    x = normed(x, norm, gain, shift, eps)
    wide = torch.promote_types(x.dtype, torch.float32)
    product = torch.cat([x.to(wide) @ weight.to(wide).t() for weight in weights], -1)
    return with_epilogue.finished(product, inputs, epilogue)


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    """Stands for all the weights, one under another, where only sizes are asked for."""
    height = sum(weight.shape[0] for weight in weights)
    return weights[0].new_empty(()).expand(height, weights[0].shape[1])


def outputs_of(x: Tensor, weights: Sequence[Tensor], epilogue: str) -> list[Tensor]:
    return with_epilogue.outputs_of(x, _stacked(weights), epilogue)


def plain_epilogue(dtype: torch.dtype, has_bias: bool) -> str:
    name = next((name for name, each in DTYPES.items() if each == dtype), "f32")
    return f"v1; t0 = add(acc, row0); return {name} t0" if has_bias else f"v1; return {name} acc"


def check_few(x: Tensor) -> str | None:
    if not known(math.prod(x.shape[:-1]) <= MOST_ROWS) or not known(x.shape[-1] > 0):
        return f"x is {list(x.shape)}; the kernel takes up to {MOST_ROWS} rows that are not empty"
    return None


def _check(x: Tensor, **others: Any) -> str | None:
    return check_rows(x=x) or check_few(x) or check_products(x, **others)


def check_products(
    x: Tensor,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    epilogue: str,
    norm: str,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> str | None:
    if reason := check_choice("norm", norm, get_args(Norm)):
        return reason
    if not 1 <= len(weights) <= MOST_WEIGHTS:
        return f"there are {len(weights)} weights; the kernel takes 1 to {MOST_WEIGHTS}"
    for weight in weights:
        if weight.dtype != x.dtype or not same_shape(weight.shape[1:], x.shape[-1:]):
            return f"a weight is {weight.dtype} {list(weight.shape)}, not {x.dtype} [N, K]"
    if reason := with_epilogue.linear_epilogue.unfit(x, _stacked(weights), inputs, epilogue):
        return reason
    halves = len(weights) == 2 and same_shape(weights[0].shape, weights[1].shape)
    if parse(epilogue).gated and not (len(weights) == 1 or halves):
        return "a gated epilogue takes one weight, or two of one size"
    if (shift is not None and norm != "layer") or (gain is not None and norm == "none"):
        return f"norm={norm!r} takes no {'gain' if shift is None else 'shift'}"
    if norm == "layer":
        reason = layer_norm.unfit(x, gain, shift, eps)
    elif norm != "none":
        reason = rms_norm.unfit(x, gain, eps, norm)
    return reason or check_device(x, *weights)


def arranged(
    outputs: Sequence[Tensor],
    x: Tensor,
    weights: Iterable[Tensor],
    inputs: Sequence[Tensor],
    of_norm: Sequence[Tensor | None],
    kinds: Sequence[Kind],
    shape: Sequence[int],
) -> tuple[Any, ...]:
    """The tensors as the kernels take them, for results of that ``shape``."""
    read = zip(inputs, kinds, strict=True)
    return (
        *(output.view(-1, shape[-1]) for output in outputs),
        with_epilogue.dense(x.reshape(-1, x.shape[-1])),
        *weights,
        *(with_epilogue.flat(tensor, kind, shape).contiguous() for tensor, kind in read),
        *(None if vector is None else vector.contiguous() for vector in of_norm),
    )


def _prepare(
    *outputs: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    epilogue: str,
    norm: str,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Launcher:
    from fxsurgery.kernels.decode import linear_launch

    if outputs[0].numel() == 0:
        return do_nothing
    parsed, shape, count, stop = parse(epilogue), outputs[0].shape, len(outputs), len(weights)
    alike = len({weight.stride() for weight in weights}) == 1

    def parts(tensors: Sequence[Any]) -> tuple[Any, Tensor, Any, Any]:
        rest = tensors[count + 1 :]
        return tensors[:count], tensors[count], rest[:stop], rest[stop:-2]

    def arrange(*tensors: Any) -> tuple[Any, ...]:
        outputs, x, weights, inputs = parts(tensors)
        weights = (weight if alike else weight.contiguous() for weight in weights)
        return arranged(outputs, x, weights, inputs, tensors[-2:], parsed.kinds, shape)

    def prepare(*tensors: Any) -> Launcher:
        source = with_epilogue.source_of(epilogue, "triton")
        return linear_launch.prepare(*parts(tensors), parsed.kinds, parsed.gated, source, norm, eps)

    return rearranging(arrange, prepare, *outputs, x, *weights, *inputs, gain, shift)


decode_linear = define_op(
    "decode_linear",
    _reference,
    check=_check,
    outputs=outputs_of,
    prepare=_prepare,
    flops=lambda x, weights: 2 * math.prod(x) * sum(weight[0] for weight in weights),
    kernel_file="decode/linear.py",
)
