"""An epilogue as a CuTeDSL function of float32 fragments."""

from __future__ import annotations

import math

import torch

from fxsurgery.epilogue.expression import (
    ACCUMULATORS,
    Epilogue,
    Generated,
    Operand,
    Output,
    Step,
    result_names,
)

NAME = "epilogue"
_ARGUMENTS = dict(zip(ACCUMULATORS, ("accum", "accum2"), strict=True))
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# The rest are functions of kernels/cutedsl_math.py, by their own names unless listed here.
_RENAMED = {
    "abs": "absolute",
    "div": "divide",
    "pow": "power",
    "min": "minimum",
    "max": "maximum",
    "not": "logical_not",
}
# Operations that take dozens of instructions each, and the most steps that count as few.
_LONG, _FEW_STEPS = ("pow", "log", "sin", "cos", "erf"), 16
_TYPES = {torch.bfloat16: "BFloat16", torch.float16: "Float16", torch.float32: "Float32"}


def print_cutedsl(epilogue: Epilogue) -> Generated:
    """The function takes ``accum`` (and ``accum2`` if gated), then the inputs as first read."""
    arguments = list(_ARGUMENTS.values())[: 2 if epilogue.gated else 1]
    arguments += [each.name for each in epilogue.inputs]
    results = result_names(epilogue)
    body = [f"{step.name} = {_step(step)}" for step in epilogue.steps]
    for name, output in zip(results, epilogue.outputs, strict=True):
        body.append(f"{name} = {_output(output)}")
    body.append(f"return {', '.join(results)}")
    head = ["import cutlass", "", "from fxsurgery.kernels import cutedsl_math as fn", ""]
    head.append(f"SMALL = {_is_small(epilogue)}  # whether the kernel may unroll it over a tile")
    head += ["", "", f"def {NAME}({', '.join(arguments)}):"]
    return Generated.of(epilogue, NAME, "\n".join([*head, *(f"    {line}" for line in body), ""]))


def _is_small(epilogue: Epilogue) -> bool:
    steps = epilogue.steps
    return len(steps) <= _FEW_STEPS and not any(step.operation in _LONG for step in steps)


def _operand(operand: Operand) -> str:
    if isinstance(operand, str):
        return _ARGUMENTS.get(operand, operand)
    if not math.isfinite(operand):
        return f'float("{operand}")'
    return "fn.negative_zero(accum)" if repr(operand) == "-0.0" else repr(operand)


def _step(step: Step) -> str:
    operands = [_operand(operand) for operand in step.operands]
    if step.operation in _INFIX:
        return f" {_INFIX[step.operation]} ".join(operands)
    return f"fn.{_RENAMED.get(step.operation, step.operation)}({', '.join(operands)})"


def _output(output: Output) -> str:
    value = _operand(output.value)
    return value if output.dtype == torch.bool else f"{value}.to(cutlass.{_TYPES[output.dtype]})"
