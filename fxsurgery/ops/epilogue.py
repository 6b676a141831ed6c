"""``linear_epilogue``: a matrix product and the pointwise work after it, in one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery.epilogue import Epilogue, EpilogueError, generate, parse
from fxsurgery.epilogue.expression import DTYPES, Kind
from fxsurgery.epilogue.reference import evaluate
from fxsurgery.kernels.gemm.cutedsl.cutedsl_plan import fastest_columns
from fxsurgery.kernels.launch import (
    Launcher,
    Passing,
    ceil_div,
    do_nothing,
    is_aligned,
    is_tracing,
    multiprocessors,
    rearranging,
)
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.operands import EpilogueText, FastAccum, Matrix
from fxsurgery.ops.preconditions import (
    ADA,
    AMPERE,
    FLOATS,
    broadcasts_to,
    check_choice,
    check_device,
    known,
    same_shape,
)

BACKENDS = ("auto", "triton", "cutedsl")
_FP8 = torch.float8_e4m3fn
_TIME_OF_A_COLUMN_IN_TRITON = 1.045  # On the scale of fastest_columns.
_MOST_ELEMENTS_ALONG_AN_AXIS = 2**31 - 2**16  # The kernels count rows and columns in int32.


def _reference(
    x: Tensor,
    weight: Matrix,
    inputs: Sequence[Tensor],
    epilogue: EpilogueText,
    backend: str = "auto",
    fast_accum: FastAccum = True,
) -> list[Tensor]:
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    return finished(x.to(wide) @ weight.to(wide).t(), inputs, epilogue)


def finished(product: Tensor, inputs: Sequence[Tensor], epilogue: str) -> list[Tensor]:
    parsed, half = parse(epilogue), product.shape[-1] // 2
    accumulators = [product[..., :half], product[..., half:]] if parsed.gated else [product]
    return evaluate(parsed, accumulators, inputs)


def _check(
    x: Tensor, weight: Tensor, inputs: Sequence[Tensor], epilogue: str, backend: str
) -> str | None:
    try:
        parsed = parse(epilogue)
    except EpilogueError as error:
        return str(error).removesuffix(".")
    if x.dtype != weight.dtype or x.dtype not in (*FLOATS, _FP8):
        return (
            f"the factors are {x.dtype} and {weight.dtype}, "
            "not both bfloat16, float16, float32 or FP8 e4m3"
        )
    return (
        check_choice("backend", backend, BACKENDS)
        or _check_shapes(x, weight, inputs, parsed)
        or check_device(x, weight, *inputs, needs=ADA if x.dtype == _FP8 else AMPERE)
        or (_check_cutedsl(x, weight, inputs, parsed) if backend == "cutedsl" else None)
    )


def _check_shapes(
    x: Tensor, weight: Tensor, inputs: Sequence[Tensor], epilogue: Epilogue
) -> str | None:
    if x.dim() == 0 or not same_shape(weight.shape[1:], x.shape[-1:]):
        return f"the weight {list(weight.shape)} is not [N, K] for an input of {list(x.shape)}"
    if epilogue.gated and not known(weight.shape[0] % 2 == 0):
        return f"the epilogue reads two halves of the product, which is {weight.shape[0]} wide"
    if known(math.prod(x.shape[:-1]) > _MOST_ELEMENTS_ALONG_AN_AXIS) or any(
        known(size > _MOST_ELEMENTS_ALONG_AN_AXIS) for size in weight.shape
    ):
        return "the product has 2^31 rows, columns or terms, or nearly"
    return check_inputs(inputs, epilogue, _result_shape(x, weight, epilogue))


def check_inputs(inputs: Sequence[Tensor], epilogue: Epilogue, shape: Sequence[Any]) -> str | None:
    """``shape`` is that of the results."""
    if len(inputs) != len(epilogue.inputs):
        return f"the epilogue reads {len(epilogue.inputs)} tensors, but {len(inputs)} are given"
    for each, tensor in zip(epilogue.inputs, inputs, strict=True):
        if tensor.dtype not in DTYPES.values():
            return f"{each.name} is {tensor.dtype}, not bfloat16, float16, float32 or bool"
        if not broadcasts_to(tensor.shape, wanted := _shape_of(each.kind, shape)):
            return f"{each.name} has shape {list(tensor.shape)}, which is not {list(wanted)}"
    return None


def _check_cutedsl(
    x: Tensor, weight: Tensor, inputs: Sequence[Tensor], epilogue: Epilogue
) -> str | None:
    dtypes = tuple(output.dtype for output in epilogue.outputs)
    from fxsurgery.kernels.gemm.cutedsl import cutedsl_launch

    return cutedsl_launch.check_operands(x, weight, inputs, epilogue.kinds, dtypes, epilogue.gated)


def _result_shape(x: Tensor, weight: Tensor, epilogue: Epilogue) -> tuple[Any, ...]:
    return (*x.shape[:-1], weight.shape[0] // 2 if epilogue.gated else weight.shape[0])


def _shape_of(kind: Kind, result: Sequence[Any]) -> tuple[Any, ...]:
    leading = result[:-1] if kind in ("column", "tile") else (1,) * (len(result) - 1)
    return (*leading, result[-1] if kind in ("row", "tile") else 1)


def outputs_of(x: Tensor, weight: Tensor, epilogue: str) -> list[Tensor]:
    parsed = parse(epilogue)
    shape = _result_shape(x, weight, parsed)
    return [x.new_empty(shape, dtype=output.dtype) for output in parsed.outputs]


def prepare(
    *outputs: Tensor,
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    epilogue: str,
    backend: str = "auto",
    fast_accum: bool = True,
) -> Launcher:
    if outputs[0].numel() == 0:
        return do_nothing
    parsed = parse(epilogue)
    if is_tracing() or x.shape[-1] == 0:  # AOTInductor can hold Triton kernels only.
        backend = "triton"
    elif backend == "auto":
        backend = "cutedsl" if _cutedsl_is_faster(x, weight, inputs, parsed) else "triton"
    shape, count = outputs[0].shape, len(outputs)
    rows = math.prod(shape[:-1])

    def arrange(x: Tensor, weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        read = zip(others[count:], parsed.kinds, strict=True)
        return (
            dense(x.reshape(rows, x.shape[-1])),
            dense(weight) if backend == "cutedsl" else weight,
            *(output.view(rows, shape[-1]) for output in others[:count]),
            *(flat(tensor, kind, shape) for tensor, kind in read),
        )

    def prepare_arranged(x: Tensor, weight: Tensor, *others: Tensor) -> Launcher:
        source = source_of(epilogue, backend)
        given = others[:count], x, weight, others[count:], parsed.kinds, parsed.gated, source
        if backend == "cutedsl":
            from fxsurgery.kernels.gemm.cutedsl import cutedsl_launch

            return cutedsl_launch.prepare(*given)
        from fxsurgery.kernels.gemm import gemm_launch

        return gemm_launch.prepare(*given, fast_accum)

    def factors_first(*tensors: Tensor) -> tuple[Tensor, ...]:
        return *tensors[count : count + 2], *tensors[:count], *tensors[count + 2 :]

    launcher = rearranging(arrange, prepare_arranged, x, weight, *outputs, *inputs)
    return Passing(factors_first, launcher)


def _cutedsl_is_faster(
    x: Tensor, weight: Tensor, inputs: Sequence[Tensor], epilogue: Epilogue
) -> bool:
    """CuTeDSL hides its epilogue. In a deep product, Triton's wider tiles may fill waves better."""
    rows, (channels, terms) = math.prod(x.shape[:-1]), weight.shape
    dtypes = [output.dtype for output in epilogue.outputs]
    dtypes += [t.dtype for t, kind in zip(inputs, epilogue.kinds, strict=True) if kind == "tile"]
    if not (
        x.is_cuda
        and (rows >= 1024 and rows * channels >= 2**21)
        and all(dtype.itemsize == 2 for dtype in dtypes)
        and weight.stride(1) == 1
        and _check_cutedsl(x, weight, inputs, epilogue) is None
    ):
        return False
    processors = multiprocessors(x.device)
    waves = ceil_div(ceil_div(rows, 128) * ceil_div(channels, 256), processors)
    time, _ = fastest_columns(rows, channels, not epilogue.gated, processors)
    return terms <= 4096 or time <= waves * 256 * _TIME_OF_A_COLUMN_IN_TRITON


@functools.cache
def source_of(epilogue: str, backend: str) -> str:
    return generate(epilogue, backend).source


def flat(tensor: Tensor, kind: Kind, result: Sequence[int]) -> Tensor:
    """A tile as a matrix; any other input as a vector."""
    shape = _shape_of(kind, result)
    if tensor.numel() != math.prod(shape):
        tensor = tensor.expand(shape)
    return dense(tensor.reshape(-1, result[-1]) if kind == "tile" else tensor.reshape(-1))


def dense(tensor: Tensor) -> Tensor:
    """The tensor if 16-byte loads suit it as well as they would suit a copy; otherwise a copy."""
    width = tensor.shape[-1]
    suits = tensor.stride(-1) == 1 and is_aligned(tensor)
    if suits and tensor.dim() == 2 and (step := tensor.stride(0)) != width:
        suits = step > width and step * tensor.itemsize % 16 == 0
    return tensor if suits else tensor.new_empty(tensor.shape).copy_(tensor)


linear_epilogue = define_op(
    "linear_epilogue",
    _reference,
    check=_check,
    outputs=outputs_of,
    prepare=prepare,
    flops=lambda x, weight: 2 * math.prod(x) * weight[0],
    kernel_file="gemm/matmul.py",
)
