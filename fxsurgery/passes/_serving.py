"""The serving engines' form of SwiGLU and FP8: operators that write into a given result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery import ops
from fxsurgery.errors import RuleError
from fxsurgery.rewrite import Rule, refuse, rule

OUR_OPS = (
    "fxsurgery::silu_and_mul",
    "fxsurgery::static_scaled_fp8_quant",
    "fxsurgery::silu_and_mul_quant",
)
_PARAMETERS = ("result, input", "result, input, scale", "result, input, scale")


def serving_rule(given: Sequence[Any]) -> Rule:
    """The fusion for three operators, or their names: the gate, the quantiser, and both in one."""
    if not isinstance(given, list | tuple) or len(given) != len(OUR_OPS):
        raise RuleError(f"serving_ops must name three operators, as in {OUR_OPS}.")
    return _rule(*map(_overload, given, _PARAMETERS))


def _overload(op: Any, parameters: str) -> Any:
    if isinstance(op, str):
        namespace, _, name = op.replace("::", ".").partition(".")
        found = getattr(getattr(torch.ops, namespace), name, None) if name else None
        if found is None:
            raise RuleError(f"There is no operator {op!r}. Import the package that defines it.")
        op = found
    op = getattr(op, "overload", None) or getattr(op, "_opoverload", op)
    op = getattr(op, "default", op)
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    count = len(parameters.split(","))
    # Further arguments, such as vLLM's group_shape, match only where they keep their defaults.
    if not (
        len(arguments) >= count
        and arguments[0].is_write
        and all(argument.has_default_value() for argument in arguments[count:])
    ):
        raise RuleError(f"{op} must be an operator that takes ({parameters}) and writes to result.")
    return op


@functools.cache
def _rule(gate: Any, quantize: Any, fused: Any) -> Rule:
    def gate_then_quantize(result: Tensor, product: Tensor, input: Tensor, scale: Tensor) -> Tensor:
        gate(product, input)
        quantize(result, product, scale)
        return result

    def fits(result: Tensor, product: Tensor, input: Tensor, scale: Tensor) -> bool:
        if product.dtype != input.dtype:
            refuse(f"the product is rounded to {product.dtype}, not to the input's {input.dtype}")
        if scale.numel() != 1:
            refuse(f"the scale has shape {list(scale.shape)}, and the fusion takes one number")
        ours = fused is ops.silu_and_mul_quant.overload
        if ours and (reason := ops.silu_and_mul_quant_unfit(result, input, scale)):
            refuse(reason)
        return True

    @rule(pattern=gate_then_quantize, where=fits)
    def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> Tensor:
        """Operators that write into a given result."""
        fused(result, input, scale)
        return result

    return silu_and_mul_quant
