"""The serving engines' form of SwiGLU and FP8: operators that write into a given result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery import ops
from fxsurgery.errors import RuleError
from fxsurgery.ir import shims
from fxsurgery.ops.preconditions import known
from fxsurgery.passes.recognize.reading import OUTLINE_MATCHED, call_if_fit, dtype_of, results
from fxsurgery.rewrite import Binding, Cursor, Proposal, Refusal, Rule, require, rule

OUR_OPS = (ops.silu_and_mul.name, ops.static_scaled_fp8_quant.name, ops.silu_and_mul_quant.name)
_PARAMETERS = ("result, input", "result, input, scale", "result, input, scale")


def serving_rules(given: Sequence[Any]) -> list[Rule]:
    """The fusion for three operators, or their names: the gate, the quantiser, and both in one."""
    if not isinstance(given, list | tuple) or len(given) != len(OUR_OPS):
        raise RuleError(f"serving_ops must name three operators, as in {OUR_OPS}.")
    overloads = tuple(map(_overload, given, _PARAMETERS))
    return [_rule(*overloads, per_tensor) for per_tensor in (False, True)]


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
    if not (
        len(arguments) >= count
        and arguments[0].is_write
        and all(argument.has_default_value() for argument in arguments[count:])
    ):
        raise RuleError(f"{op} must be an operator that takes ({parameters}) and writes to result.")
    return op


@functools.cache
def _rule(gate: Any, quantize: Any, fused: Any, per_tensor: bool) -> Rule:
    """Further arguments must keep their defaults, but for vLLM's spelling of ``per_tensor``."""
    further = {"group_shape": [-1, -1]} if per_tensor else {}
    takes_them = further.keys() <= {argument.name for argument in shims.schema(quantize).arguments}
    ours = [op.name() == name for op, name in zip((gate, quantize, fused), OUR_OPS, strict=True)]

    def gate_then_quantize(result: Tensor, product: Tensor, input: Tensor, scale: Tensor) -> Tensor:
        gate(product, input)
        quantize(result, product, scale, **further)
        return result

    def in_one(result: Tensor, input: Tensor, scale: Tensor) -> Tensor:
        # Our kernel takes whatever its two parts do, a dynamic width included.
        if ours[2] and not all(ours):
            call_if_fit(ops.silu_and_mul_quant, result, input, scale)
        else:
            fused(result, input, scale)
        return result

    @rule(root=quantize, name="silu_and_mul_quant" + "_per_tensor" * per_tensor)
    def silu_and_mul_quant(at: Cursor) -> Proposal | Refusal | None:
        """Operators that write into a given result."""
        # Once functionalised, such a call gives the tensor that it wrote as its second result.
        written = results(at.node, 1)
        found = at.match(gate_then_quantize, written[0]) if written and takes_them else None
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
