"""Recognise a quantisation, and say as a ``QuantScheme`` exactly how it rounds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops import QuantScheme
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize.reading import (
    before_cast,
    before_reshapes,
    before_widening,
    call_of,
    dtype_of,
    factors,
    family_of,
    is_tensor,
    number,
    results,
)
from fxsurgery.rewrite import Cursor, refuse, require

OURS = family_of(ops.quantize)
PT2E = "quantized_decomposed.quantize_per_tensor"
QUANTIZERS = (OURS, PT2E, "cast")

_CODES: dict[tuple[torch.dtype, float, float], Any] = {
    (scheme.dtype, scheme.lowest, scheme.highest): scheme.codes
    for scheme in (QuantScheme("fp8_e4m3"), QuantScheme("int8"), QuantScheme("int8_symmetric"))
}
_GROUP = 128
_FLOAT32 = torch.finfo(torch.float32)


@dataclass(frozen=True)
class Quantization:
    """``scale`` is a static one. ``outputs`` says which nodes hold the codes, scale or zero.

    ``by_max`` is for a scale from ``max(dim)``, which the rules in older recipes did not read.
    """

    scheme: QuantScheme
    scale: Node | float | None
    outputs: dict[Node, str]
    by_max: bool = False


@dataclass(frozen=True)
class _Quotient:
    """``values / scale``, and what happens to it before the cast. An unread scale is None."""

    node: Node
    values: Node
    scale: Any
    reciprocal: Node | None
    lowest: float
    highest: float
    rounded: bool
    dtypes: frozenset[torch.dtype]


def quantized_value(at: Cursor, node: Node) -> Node | None:
    """What ``node`` quantises, behind reshapes and a widening; None if it is no quantisation."""
    call = at.graph.call(node)
    if call.name == OURS:
        return before_reshapes(at, call.args["x"], same_rows=True)
    if call.name == PT2E:
        return _origin(at, call.args["input"])
    quotient = _quotient(at, node) if call.name == "cast" else None
    return None if quotient is None else _origin(at, quotient.values)


def read_quantization(at: Cursor, node: Node, x: Node) -> Quantization:
    """How ``node`` quantises ``x``. Refuses a way that no scheme describes."""
    call = at.graph.call(node)
    if call.name == OURS:
        roles = enumerate(("codes", "scale"))
        outputs = {result: role for index, role in roles for result in results(node, index)}
        return Quantization(QuantScheme.parse(call.args["scheme"]), call.args["scale"], outputs)
    return _pt2e(at, node, x) if call.name == PT2E else _spelled_out(at, node, x)


def _origin(at: Cursor, node: Node) -> Node:
    return before_reshapes(at, before_widening(at, before_reshapes(at, node)))


def _codes(dtype: torch.dtype, lowest: float, highest: float) -> Any:
    require(
        dtype in (torch.float8_e4m3fn, torch.int8),
        f"the codes are {dtype}, and the kernel makes float8_e4m3fn or int8",
    )
    require(
        math.isfinite(lowest) and math.isfinite(highest),
        "no clamp precedes the cast, so what a large value becomes depends on the device",
    )
    require(
        (dtype, lowest, highest) in _CODES,
        f"the clamp to [{lowest}, {highest}] is not the range of {dtype}",
    )
    return _CODES[dtype, lowest, highest]


def _quotient(at: Cursor, cast: Node) -> _Quotient | None:
    if dtype_of(cast).itemsize != 1 or dtype_of(cast) == torch.bool:
        return None
    node = at.graph.call(cast).args["self"]
    lowest, highest, rounded, dtypes = -math.inf, math.inf, False, set()
    # A compiler splits one clamp into clamp_min and clamp_max, and does them in float32.
    while args := call_of(at, step := before_cast(at, node), "clamp", "round", "reshape"):
        low, high = (at.graph.literal(args.get(name)) for name in ("min", "max"))
        if isinstance(low, Node) or isinstance(high, Node) or args.get("decimals"):
            return None
        lowest = lowest if low is None else max(lowest, low)
        highest = highest if high is None else min(highest, high)
        rounded = rounded or bool(call_of(at, step, "round"))
        dtypes |= {dtype_of(node), dtype_of(step)}
        node = args["self"]
    node = before_widening(at, node)
    return _Quotient(node, *_operands(at, node), lowest, highest, rounded, frozenset(dtypes))


def _operands(at: Cursor, node: Node) -> tuple[Node, Any, Node | None]:
    """The values, their scale, and the node that takes its reciprocal if one does."""
    division = call_of(at, node, "div")
    if division and division.get("rounding_mode") is None and is_tensor(division["self"]):
        return division["self"], division["other"], None
    for values, other in factors(at, node):
        # Python's `1 / scale` is traced as reciprocal(scale) * 1.
        inverse = next((f for f, one in factors(at, other) if number(at, one) == 1), other)
        if args := call_of(at, inverse, "reciprocal"):
            return values, args["self"], inverse
        if multiplier := number(at, other):
            return values, 1 / multiplier, None
        if is_tensor(other) and _is_scale_for(at.value(other), at.value(values)):
            return values, None, None
    return node, 1.0, None


def _is_scale_for(factor: torch.Tensor, values: torch.Tensor) -> bool:
    one_for_a_row = all(known(size == 1) for size in factor.shape[-1:])
    return one_for_a_row and not same_shape(factor.shape, values.shape)


def _spelled_out(at: Cursor, cast: Node, x: Node) -> Quantization:
    quotient = _quotient(at, cast)
    assert quotient is not None
    codes = _codes(dtype_of(cast), quotient.lowest, quotient.highest)
    require(
        quotient.rounded == (codes != "fp8_e4m3"),
        "the kernel rounds to the nearest code, but here "
        + ("FP8 values are rounded to integers" if quotient.rounded else "the cast truncates"),
    )
    working = dtype_of(quotient.node)
    for dtype in quotient.dtypes - {working, torch.float32}:
        refuse(f"the quotient passes through {dtype} on its way to the codes")
    narrow = _is_narrow({working, dtype_of(quotient.reciprocal or quotient.node)}, x, "quotient")
    how: dict[str, Any] = {"narrow_quotient": narrow, "reciprocal": bool(quotient.reciprocal)}
    if (fixed := number(at, quotient.scale)) is not None:
        require(_FLOAT32.tiny <= fixed <= _FLOAT32.max, f"the scale {fixed} is out of range")
        exact = not narrow or math.frexp(fixed)[0] == 0.5
        require(exact, f"the kernel would round the scale {fixed} to {working}")
        return Quantization(QuantScheme(codes, "static", **how), fixed, {cast: "codes"})
    require(
        is_tensor(quotient.scale),
        "the values are neither divided by a scale nor multiplied by its reciprocal()",
    )
    dynamic = _dynamic_scale(at, quotient, x)
    if dynamic is None:
        return Quantization(QuantScheme(codes, "static", **how), quotient.scale, {cast: "codes"})
    scaling, scale = dynamic
    by_max, outputs = scaling.pop("by_max", False), {cast: "codes", scale: "scale"}
    return Quantization(QuantScheme(codes, **scaling, **how), None, outputs, by_max)


def _is_narrow(dtypes: set[torch.dtype], x: Node, what: str) -> bool:
    require(
        dtypes in ({torch.float32}, {dtype_of(x)}),
        f"the {what} is computed in {' and '.join(sorted(map(str, dtypes)))}; the kernel "
        f"computes all of it in float32, or all in the input's {dtype_of(x)}",
    )
    return dtypes != {torch.float32}


def _dynamic_scale(at: Cursor, quotient: _Quotient, x: Node) -> tuple[dict[str, Any], Node] | None:
    """``max(max(amax(|x|), floor) / divisor, floor)``, and the node that holds it."""
    last = _origin(at, quotient.scale)
    if args := call_of(at, last, "torchao.choose_scale_float8"):
        found = _torchao_scale(at, args, x)
    else:
        found = _plain_scale(at, last, x)
    if found is None:
        return None
    row, how = found
    scaling = "tensor"
    if row is not None:
        values, scale = at.value(quotient.values), at.value(quotient.scale)
        require(
            known(values.shape[-1] == row) and same_shape(scale.shape, [*values.shape[:-1], 1]),
            f"the scales {list(scale.shape)} do not line up with the rows that they were taken of",
        )
        scaling = "token" if known(row == at.value(x).shape[-1]) else "group128"
        require(
            scaling == "token" or known(row == _GROUP),
            f"one scale covers {row} values; the kernel's covers a row, {_GROUP} or the tensor",
        )
    users = at.graph.users(last)
    if len(users) == 1 and is_tensor(users[0]) and before_widening(at, users[0]) is last:
        last = users[0]  # The kernel gives float32 already.
    return {"scaling": scaling, **how}, last


def _plain_scale(at: Cursor, node: Node, x: Node) -> tuple[Any, dict[str, Any]] | None:
    """The length of the rows that one scale covers (None for all), and the scheme's numbers."""
    how: dict[str, Any] = {"divisor": 1.0}
    dtypes = set()
    for name in ("scale_floor", "divisor", "amax_floor"):
        args = call_of(at, node, "div" if name == "divisor" else "clamp")
        if args and args.get("max") is None and args.get("rounding_mode") is None:
            given = number(at, args.get("other", args.get("min")))
            if given is None or not 0 < given < math.inf or not is_tensor(args["self"]):
                return None
            how[name] = given
            dtypes.add(dtype_of(node))
            node = _origin(at, args["self"])
    picked = call_of(at, node, "getitem")
    if picked and picked["arg1"] == 0 and (reduction := call_of(at, picked["arg0"], "max")):
        reduction, how["by_max"] = {**reduction, "dim": [reduction["dim"]]}, True
    else:
        reduction = call_of(at, node, "amax", "max")
    if not reduction or "other" in reduction:
        return None
    magnitudes = call_of(at, _origin(at, reduction["self"]), "abs")
    if not magnitudes or _origin(at, magnitudes["self"]) is not x:
        return None
    how["narrow_scale"] = _is_narrow(dtypes or {torch.float32}, x, "scale")
    shape = at.value(reduction["self"]).shape
    axes = list(reduction.get("dim") or range(len(shape)))
    if axes == [len(shape) - 1] and len(shape) > 1:
        return shape[-1], how
    require(len(axes) == len(shape), f"the scale is taken over axes {axes}, not along the last")
    return None, how


def _torchao_scale(at: Cursor, args: dict[str, Any], x: Node) -> tuple[Any, dict[str, Any]] | None:
    if _origin(at, args["tensor"]) is not x:
        return None
    require(args["hp_value_ub"] is None, "the kernel has no upper bound on the scale")
    require(args["scale_dtype"] in (None, torch.float32), "the scale is rounded to a power of two")
    how = {
        "amax_floor": args["hp_value_lb"] or 0.0,
        "divisor": torch.finfo(args["float8_dtype"] or torch.float8_e4m3fn).max,
        "narrow_scale": _is_narrow({dtype_of(args["tensor"])}, x, "scale"),
    }
    block = [at.value(size) for size in args["block_size"]]
    if same_shape(block, at.value(args["tensor"]).shape):
        return None, how
    require(all(known(size == 1) for size in block[:-1]), f"one scale covers a block of {block}")
    return block[-1], how


def _pt2e(at: Cursor, node: Node, x: Node) -> Quantization:
    args = at.graph.call(node).args
    require(
        not args["dtype"].is_floating_point,
        f"PT2E rounds to an integer before it casts to {args['dtype']}, and the kernel does not",
    )
    require(not isinstance(args["quant_min"], Node), "the range of the codes is a tensor")
    codes = _codes(args["dtype"], args["quant_min"], args["quant_max"])
    scale, zero = args["scale"], args["zero_point"]
    if not isinstance(scale, Node):
        in_range = args["quant_min"] <= zero <= args["quant_max"]
        require(in_range, f"the zero point {zero} is not one of the codes")
        scheme = QuantScheme(codes, "static", reciprocal=True, zero_point=zero)
        return Quantization(scheme, scale, {node: "codes"})
    result = call_of(at, scale, "getitem")
    chosen = result and call_of(at, result["arg0"], "quantized_decomposed.choose_qparams_symmetric")
    if not (result and chosen and zero in results(result["arg0"], 1)):
        refuse("the zero point is computed as the model runs, and the kernel takes a fixed one")
    tensor, lowest, highest, floor, dtype = chosen.values()
    require(
        _origin(at, tensor) is x and dtype == torch.int8 and dtype_of(tensor) == torch.float32,
        "the scale is not chosen for int8 from the same values in float32",
    )
    scheme = QuantScheme(
        codes, "tensor", divisor=(highest - lowest) / 2, scale_floor=floor, reciprocal=True
    )
    return Quantization(scheme, None, {node: "codes", scale: "scale", zero: "zero"})
