"""``conv_epilogue``: a convolution over channels-last images and the pointwise work after it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.epilogue import EpilogueError, parse
from fxsurgery.ir.calling import in_order
from fxsurgery.kernels.conv import conv_launch
from fxsurgery.kernels.conv.conv_launch import Axis, is_depthwise
from fxsurgery.kernels.launch import Launcher, Passing, Sizes, do_nothing, is_aligned, rearranging
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.epilogue import check_inputs, finished, flat, source_of
from fxsurgery.ops.operands import EpilogueText
from fxsurgery.ops.preconditions import check_device, check_floats, known

_MOST_POSITIONS = 2**31 - 2**16  # The kernels count them in int32.


def _reference(
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    epilogue: EpilogueText,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
) -> list[Tensor]:
    wide, (top, bottom, left, right) = torch.promote_types(x.dtype, torch.float32), padding
    image = F.pad(x.to(wide).movedim(-1, 1), (left, right, top, bottom))
    sums = F.conv2d(image, weight.to(wide).movedim(-1, 1), None, stride, 0, dilation, groups)
    return finished(sums.movedim(1, -1).contiguous(), inputs, epilogue)


def _check(
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    epilogue: str,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> str | None:
    try:
        parsed = parse(epilogue)
    except EpilogueError as error:
        return str(error).removesuffix(".")
    if parsed.gated:
        return "the epilogue reads acc2, which a convolution does not have"
    if x.dtype != weight.dtype:
        return f"x is {x.dtype} but the weight is {weight.dtype}"
    for name, numbers, count, least in (
        ("stride", stride, 2, 1),
        ("padding", padding, 4, 0),
        ("dilation", dilation, 2, 1),
        ("the weight's shape", weight.shape, 4, 1),
    ):
        if len(numbers) != count or not all(isinstance(n, int) and n >= least for n in numbers):
            return f"{name} is {list(numbers)}, not {count} fixed numbers of {least} or more"
    if not (isinstance(groups, int) and groups > 0 and weight.shape[0] % groups == 0):
        return f"the {weight.shape[0]} filters do not fall into {groups} groups"
    if x.dim() != 4 or not known(x.shape[3] == groups * weight.shape[3]):
        return f"x {list(x.shape)} is not [N, H, W, {groups * weight.shape[3]}]"
    shape = _result_shape(x.shape, weight.shape, stride, padding, dilation)
    if any(known(size < 1) for size in shape[1:3]):
        return f"the window is larger than the padded image of {list(x.shape[1:3])}"
    counts = math.prod(shape[:3]), weight.numel(), *x.shape[1:3]
    if any(known(count > _MOST_POSITIONS) for count in counts):
        return "the convolution has 2^31 positions or weights, or nearly"
    return (
        check_floats(x=x) or check_inputs(inputs, parsed, shape) or check_device(x, weight, *inputs)
    )


def _axes(
    weight: Sizes, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> tuple[Axis, Axis]:
    down, across = map(Axis, weight[1:3], stride, padding[::2], dilation)
    return down, across


def _result_shape(
    x: Sizes, weight: Sizes, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> tuple[Any, ...]:
    each = zip(x[1:3], _axes(weight, stride, padding, dilation), padding[1::2], strict=True)
    sizes = ((size + a.before + after - a.reach) // a.stride + 1 for size, a, after in each)
    return (x[0], *sizes, weight[0])


def _outputs(
    x: Tensor,
    weight: Tensor,
    epilogue: str,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Tensor]:
    shape = _result_shape(x.shape, weight.shape, stride, padding, dilation)
    return [x.new_empty(shape, dtype=output.dtype) for output in parse(epilogue).outputs]


def weight_order(
    weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int
) -> tuple[int, ...]:
    """The order in memory of the weight's axes in which it needs no copy."""
    _, across = _axes(weight.shape, stride, [0] * 4, dilation)
    return (1, 2, 3, 0) if is_depthwise(weight, groups, across) else (0, 1, 2, 3)


def _prepare(
    *outputs: Tensor,
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    epilogue: str,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Launcher:
    if known(outputs[0].numel() == 0):
        return do_nothing
    kinds, axes = parse(epilogue).kinds, _axes(weight.shape, stride, padding, dilation)
    shape, count, source = outputs[0].shape, len(outputs), source_of(epilogue, "triton")
    order = weight_order(weight, stride, dilation, groups)

    def arrange(x: Tensor, weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        # Few channels are gathered one by one in any layout.
        in_place = x.shape[3] < 8 or (x.stride(3) == 1 and is_aligned(x))
        return (
            x if in_place else x.new_empty(x.shape).copy_(x),
            in_order(weight, order),
            *others[:count],
            *(flat(each, kind, shape) for each, kind in zip(others[count:], kinds, strict=True)),
        )

    def prepare_arranged(x: Tensor, weight: Tensor, *others: Tensor) -> Launcher:
        given = others[:count], x, weight, others[count:]
        return conv_launch.prepare(*given, kinds, source, axes, groups)

    def factors_first(*tensors: Tensor) -> tuple[Tensor, ...]:
        return *tensors[count : count + 2], *tensors[:count], *tensors[count + 2 :]

    launcher = rearranging(arrange, prepare_arranged, x, weight, *outputs, *inputs)
    return Passing(factors_first, launcher)


def _flops(x: Sizes, weight: Sizes, stride: Any, padding: Any, dilation: Any) -> Any:
    return (
        2 * math.prod(_result_shape(x, weight, stride, padding, dilation)) * math.prod(weight[1:])
    )


conv_epilogue = define_op(
    "conv_epilogue",
    _reference,
    check=_check,
    outputs=_outputs,
    prepare=_prepare,
    flops=_flops,
    kernel_file="conv/implicit_gemm.py",
)
