"""``packed_linear`` and ``packed_epilogue``: products of floating rows with packed weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery.epilogue import parse
from fxsurgery.kernels.launch import (
    Launcher,
    Passing,
    allocator,
    do_nothing,
    is_tracing,
    rearranging,
)
from fxsurgery.ops import epilogue as with_epilogue
from fxsurgery.ops import few_rows
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.few_rows import Norm
from fxsurgery.ops.operands import Bias, EpilogueText, PackedMatrix, PackedScales, Weight
from fxsurgery.ops.packing import check_packed, prepare_dequantize, unpacked
from fxsurgery.ops.preconditions import check_device, check_rows, known, same_shape

# Each tile of rows unpacks the weight anew. Past this, unpacking it once into memory is less work.
_MOST_ROWS_ON_CODES, _MOST_ROWS_ON_CODES_ON_HOPPER = 128, 4096


def _epilogue_reference(
    x: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    inputs: Sequence[Tensor],
    epilogue: EpilogueText,
    norm: Norm = "none",
    gain: Weight | None = None,
    shift: Bias | None = None,
    eps: float = 0.0,
) -> list[Tensor]:
    weights = [unpacked(*each, x.shape[-1]) for each in zip(codes, scales, strict=True)]
    results: list[Tensor] = few_rows.decode_linear.reference(
        x, weights, inputs, epilogue, norm, gain, shift, eps
    )
    return results


def _stand_ins(x: Tensor, codes: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty(()).expand(each.shape[0], x.shape[-1]) for each in codes]


def _check_epilogue(
    x: Tensor, codes: Sequence[Tensor], scales: Sequence[Tensor], norm: str, **others: Any
) -> str | None:
    if reason := check_rows(x=x):
        return reason
    if len(codes) != len(scales):
        return f"there are {len(codes)} tensors of codes, and {len(scales)} of scales"
    for own_codes, own_scales in zip(codes, scales, strict=True):
        if reason := check_packed(own_codes, own_scales, x.shape[-1], rank=2):
            return reason
        if own_scales.dtype != x.dtype:
            return f"x is {x.dtype}, but the scales are {own_scales.dtype}"
        if own_codes.dtype != codes[0].dtype or not same_shape(
            (own_codes.shape[1], own_scales.shape[1]), (codes[0].shape[1], scales[0].shape[1])
        ):
            return "the weights are packed in different ways"
    return (
        (None if norm == "none" else few_rows.check_few(x))
        or few_rows.check_products(x, _stand_ins(x, codes), norm=norm, **others)
        or check_device(x, *codes)
    )


def _reads_codes(x: Tensor) -> bool:
    from fxsurgery.kernels.gemm import mixed_launch

    is_mixed = mixed_launch.suits(x) and x.shape[-1] % 8 == 0
    most = _MOST_ROWS_ON_CODES_ON_HOPPER if is_mixed else _MOST_ROWS_ON_CODES
    return bool(known(math.prod(x.shape[:-1]) <= most))


def _prepare_epilogue(
    *outputs: Tensor,
    x: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    inputs: Sequence[Tensor],
    epilogue: str,
    norm: str = "none",
    gain: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 0.0,
) -> Launcher:
    from fxsurgery.kernels.decode import packed_launch

    if outputs[0].numel() == 0:
        return do_nothing
    parsed, shape, count, many = parse(epilogue), outputs[0].shape, len(outputs), len(codes)

    def parts(tensors: Sequence[Any]) -> tuple[Any, Tensor, Any, Any, Any]:
        rest = tensors[count + 1 :]
        return (
            tensors[:count],
            tensors[count],
            rest[:many],
            rest[many : 2 * many],
            rest[2 * many : -2],
        )

    if not _reads_codes(x):
        weight, new, unpack = _unpacking(x, codes, scales)
        multiply = with_epilogue.prepare(
            *outputs, x=x, weight=weight, inputs=inputs, epilogue=epilogue
        )

        def launch(*tensors: Any) -> None:
            outputs, x, codes, scales, inputs = parts(tensors)
            unpack(weight := new(), codes, scales)
            multiply(*outputs, x, weight, *inputs)

        return launch

    def arrange(*tensors: Any) -> tuple[Any, ...]:
        outputs, x, codes, scales, inputs = parts(tensors)
        packed = (each.contiguous() for each in (*codes, *scales))
        return few_rows.arranged(outputs, x, packed, inputs, tensors[-2:], parsed.kinds, shape)

    def prepare(*tensors: Any) -> Launcher:
        outputs, x, codes, scales, _ = parts(tensors)
        source = with_epilogue.source_of(epilogue, "triton")
        return packed_launch.prepare(
            outputs, x, codes, scales, parsed.kinds, parsed.gated, source, norm, eps
        )

    return rearranging(arrange, prepare, *outputs, x, *codes, *scales, *inputs, gain, shift)


def _unpacking(x: Tensor, codes: Sequence[Tensor], scales: Sequence[Tensor]) -> tuple[Any, ...]:
    """A matrix for the weights one under another, an allocator of such, and what fills one."""
    heights = [each.shape[0] for each in codes]
    example = x.new_empty(sum(heights), x.shape[-1])
    fills = [
        prepare_dequantize(*tensors)
        for tensors in zip(example.split(heights), codes, scales, strict=True)
    ]

    def unpack(weight: Tensor, codes: Sequence[Tensor], scales: Sequence[Tensor]) -> None:
        for fill, *tensors in zip(fills, weight.split(heights), codes, scales, strict=True):
            fill(*tensors)

    return example, allocator(example), unpack


packed_epilogue = define_op(
    "packed_epilogue",
    _epilogue_reference,
    check=_check_epilogue,
    outputs=lambda x, codes, epilogue: few_rows.outputs_of(x, _stand_ins(x, codes), epilogue),
    prepare=_prepare_epilogue,
    flops=lambda x, codes: 2 * math.prod(x) * sum(each[0] for each in codes),
    kernel_file="decode/packed.py",
)


def _linear_reference(
    x: Tensor, codes: PackedMatrix, scales: PackedScales, bias: Bias | None = None
) -> Tensor:
    weight = unpacked(codes, scales, x.shape[-1])
    product = x.to(weight.dtype) @ weight.t()
    return (product if bias is None else product + bias).to(x.dtype)


def _as_epilogue(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> dict[str, Any]:
    inputs = [] if bias is None else [bias]
    epilogue = few_rows.plain_epilogue(x.dtype, bool(inputs))
    return {"x": x, "codes": [codes], "scales": [scales], "inputs": inputs, "epilogue": epilogue}


def _check_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> str | None:
    if bias is not None and (bias.dtype != x.dtype or not same_shape(bias.shape, codes.shape[:1])):
        return f"the bias is {bias.dtype} {list(bias.shape)}, not {x.dtype} {list(codes.shape[:1])}"
    return packed_epilogue.unfit(**_as_epilogue(x, codes, scales, bias))


def _prepare_linear(
    out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None
) -> Launcher:
    if _reads_codes(x) or out.numel() == 0 or is_tracing():
        launcher, count = _prepare_epilogue(out, **_as_epilogue(x, codes, scales, bias)), 4
        count += bias is not None
        return Passing(lambda *given: (*given[:count], None, None), launcher)
    _, new, unpack = _unpacking(x, [codes], [scales])

    def launch(out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        unpack(weight := new(), [codes], [scales])
        multiply = torch.mm if bias is None else functools.partial(torch.addmm, bias)
        multiply(x.reshape(-1, x.shape[-1]), weight.t(), out=out.view(-1, out.shape[-1]))

    return launch


packed_linear = define_op(
    "packed_linear",
    _linear_reference,
    check=_check_linear,
    outputs=lambda x, codes: x.new_empty((*x.shape[:-1], codes.shape[0])),
    prepare=_prepare_linear,
    flops=lambda x, codes: 2 * math.prod(x) * codes[0],
    kernel_file="decode/packed.py",
)
