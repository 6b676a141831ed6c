"""Print an epilogue as a Triton function of one piece of a tile."""

from __future__ import annotations

import ctypes
import math
import re

from fxsurgery.epilogue.expression import Epilogue, Generated, Operand, result_names

_HELPERS = ("gelu", "gelu_tanh", "maximum", "minimum", "sigmoid", "silu")
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TEMPLATES = {
    **{name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()},
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "sqrt", "rsqrt")},
    **{name: f"tl.{name}({{}})" for name in ("sin", "cos", "erf")},
    **{name: f"{name}({{}})" for name in ("gelu", "gelu_tanh", "sigmoid", "silu")},
    "neg": "{} * -1.0",  # Triton's own is 0 - x, which loses the sign of zero.
    "not": "~{}",
    "tanh": "libdevice.tanh({})",
    "pow": "libdevice.pow({}, {})",
    "relu": "maximum({}, 0.0)",
    "min": "minimum({}, {})",
    "max": "maximum({}, {})",
    "clamp": "minimum(maximum({}, {}), {})",
    "where": "tl.where({}, {}, {})",
    "to_bf16": "{}.to(tl.bfloat16).to(tl.float32)",
    "to_f16": "{}.to(tl.float16).to(tl.float32)",
    "to_f32": "{}.to(tl.float32)",
}
_LEAST_NORMAL, _GREATEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127


def print_triton(epilogue: Epilogue) -> Generated:
    """A module that defines ``epilogue(acc, [acc2,] *inputs)``. The kernel rounds the results."""
    parameters = ["acc", *["acc2"] * epilogue.gated, *(each.name for each in epilogue.inputs)]
    results = result_names(epilogue)
    lines = [
        f"{step.name} = {_TEMPLATES[step.operation].format(*map(_spelled, step.operands))}"
        for step in epilogue.steps
    ]
    for name, output in zip(results, epilogue.outputs, strict=True):
        lines.append(f"{name} = {output.value}  # stored as {output.dtype}")
    lines.append(f"return ({', '.join(results)}{',' * (len(results) == 1)})")
    body = "".join(f"    {line}\n" for line in lines)

    head = "import triton\nimport triton.language as tl\n"
    if "libdevice." in body:
        head += "from triton.language.extra import libdevice\n"
    if helpers := [name for name in _HELPERS if re.search(rf"\b{name}\(", body)]:
        head += f"\nfrom fxsurgery.kernels.pointwise import {', '.join(helpers)}\n"
    source = f"{head}\n\n@triton.jit\ndef epilogue({', '.join(parameters)}):\n{body}"
    return Generated.of(epilogue, "epilogue", source)


def _spelled(operand: Operand) -> str:
    if isinstance(operand, str):
        return operand
    if not math.isfinite(operand):
        return f'float("{operand}")'
    # Triton makes every zero constant positive, and one outside float32's range a float64.
    if str(operand) == "-0.0" or (operand and not _LEAST_NORMAL <= abs(operand) <= _GREATEST):
        bits = ctypes.c_int32.from_buffer(ctypes.c_float(operand)).value
        return f"tl.cast({bits}, tl.int32).to(tl.float32, bitcast=True)"
    return str(operand)
