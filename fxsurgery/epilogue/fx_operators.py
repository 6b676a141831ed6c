"""PyTorch's pointwise operators, as operations of an epilogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import ROUNDINGS, EpilogueError
from fxsurgery.ir.canonical import Call
from fxsurgery.ir.nodes import common_dtype, value_of

_UNARY = {"neg", "abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf", "tanh", "sigmoid"}
_UNARY |= {"relu", "silu"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BINARY = {name: name for name in ("mul", "div", "min", "max", *_COMPARISONS)}
_BINARY |= {"minimum": "min", "maximum": "max"}
_LOGIC = {
    f"{family}_{name}": name
    for family in ("logical", "bitwise")
    for name in ("and", "or", "xor", "not")
} | {"__xor__": "xor"}
_FILLED = {"zeros_like": 0.0, "ones_like": 1.0}


def translate(
    builder: Builder,
    call: Call,
    roles: Mapping[str, str],
    dtype: torch.dtype,
    read: Callable[[Any], Term],
) -> Term | None:
    """The value of a call that gives ``dtype``, or None if it is no pointwise operator we know.

    ``read`` gives the value of one argument, and ``roles`` are those of a custom op.
    Only a cast rounds, explicit or that of a comparison's operand.
    """
    name, args, apply = call.name, call.args, builder.apply

    def number(key: str) -> Term:
        return builder.number(read(args[key]))

    if name in _UNARY:
        return apply(name, number("self"))
    if name in _BINARY and "other" in args:
        if args.get("rounding_mode") is not None:
            raise EpilogueError("it rounds its quotient")
        operands = [number("self"), number("other")]
        if name in _COMPARISONS:
            common = common_dtype(args["self"], args["other"])
            for index, key in enumerate(("self", "other")):
                # In bfloat16, x == 0.1 asks for 0.10009765625.
                if common in ROUNDINGS and getattr(value_of(args[key]), "dtype", None) != common:
                    operands[index] = builder.cast(operands[index], common)
        return apply(_BINARY[name], *operands)
    if name in _LOGIC:
        given = (args[key] for key in ("self", "other") if key in args)
        return apply(_LOGIC[name], *(builder.truth(read(operand)) for operand in given))
    if name in ("add", "sub", "rsub"):
        first, second = map(number, ("other", "self") if name == "rsub" else ("self", "other"))
        second = second if args["alpha"] == 1 else apply("mul", second, number("alpha"))
        return apply(name.removeprefix("r"), first, second)
    if name == "cast":
        return builder.cast(read(args["self"]), dtype)
    if name == "gelu":
        return apply("gelu_tanh" if args["approximate"] == "tanh" else "gelu", number("self"))
    if roles.keys() == {"gate", "up", "nonlinearity"}:
        gate, up = number(roles["gate"]), number(roles["up"])
        return apply("mul", apply(args[roles["nonlinearity"]], gate), up)
    if name == "pow":
        return builder.power(number("self"), number("exponent"))
    if name in ("square", "reciprocal"):
        return builder.power(number("self"), 2.0 if name == "square" else -1.0)
    if name == "clamp":
        bounds = [key for key in ("min", "max") if args.get(key) is not None]
        operation = "clamp" if len(bounds) == 2 else "max" if bounds == ["min"] else "min"
        return apply(operation, number("self"), *map(number, bounds))
    if name == "hardtanh":
        return apply("clamp", number("self"), number("min_val"), number("max_val"))
    if name == "relu6":
        return apply("clamp", number("self"), 0.0, 6.0)
    if name in ("hardsigmoid", "hardswish"):
        gate = apply("div", apply("clamp", apply("add", number("self"), 3.0), 0.0, 6.0), 6.0)
        return gate if name == "hardsigmoid" else apply("mul", number("self"), gate)
    if name == "leaky_relu":
        x = number("self")
        return apply("where", apply("gt", x, 0.0), x, apply("mul", x, number("negative_slope")))
    if name == "where" and "other" in args:
        return apply(
            "where", builder.truth(read(args["condition"])), *map(number, ("self", "other"))
        )
    if name == "masked_fill":
        return apply("where", builder.truth(read(args["mask"])), number("value"), number("self"))
    if name in (*_FILLED, "full_like"):
        return _FILLED[name] if name in _FILLED else number("fill_value")
    return None
