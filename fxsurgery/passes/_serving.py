"""The serving engines' form of SwiGLU and FP8: operators that write into a given result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery import ops
from fxsurgery.errors import RuleError
from fxsurgery.ops.preconditions import known
from fxsurgery.passes._reading import OUTLINE_MATCHED, call_if_fit, dtype_of, results
from fxsurgery.rewrite import Binding, Cursor, Proposal, Refusal, Rule, require, rule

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
    ours = [op.name() == name for op, name in zip((gate, quantize, fused), OUR_OPS, strict=True)]

    def gate_then_quantize(result: Tensor, product: Tensor, input: Tensor, scale: Tensor) -> Tensor:
        gate(product, input)
        quantize(result, product, scale)
        return result

    def in_one(result: Tensor, input: Tensor, scale: Tensor) -> Tensor:
        # Our kernel takes whatever its two parts do, a dynamic width included.
        if ours[2] and not all(ours):
            call_if_fit(ops.silu_and_mul_quant, result, input, scale)
        else:
            fused(result, input, scale)
        return result

    @rule(root=quantize)
    def silu_and_mul_quant(at: Cursor) -> Proposal | Refusal | None:
        """Operators that write into a given result."""
        # Once functionalised, such a call gives the tensor that it wrote as its second result.
        written = results(at.node, 1)
        found = at.match(gate_then_quantize, written[0]) if written else None
        if not isinstance(found, Binding):
            return found if found and found.closeness > OUTLINE_MATCHED else None
        result, product, input, scale = found.values.values()
        require(
            dtype_of(product) == dtype_of(input),
            f"the product is rounded to {dtype_of(product)}, not to the input's {dtype_of(input)}",
        )
        require(known(at.value(scale).numel() == 1), "the fusion takes one number as its scale")
        inputs, operands = (result, product, input, scale), (result, input, scale)
        return Proposal(
            in_one, operands, {}, found.outputs, inputs, writable=(result,), exclusive=True
        )

    return silu_and_mul_quant
