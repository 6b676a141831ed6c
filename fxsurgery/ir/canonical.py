"""One spelling for each call, so that equal computations compare equal."""

from __future__ import annotations

import functools
import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fxsurgery.ir import nodes
from fxsurgery.ir.shims import OpOverload, bounds, expression, overload_name

_FAMILIES = {
    "cast": "to _to_copy type_as dim_order_ops._to_dim_order_copy prims.convert_element_type",
    "copy": "clone contiguous alias lift_fresh lift_fresh_copy dim_order_ops._clone_dim_order",
    "assign": "copy",  # It returns its second argument's values, so it is no clone of the first.
    "reshape": "view _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze",
    "permute": "transpose t mT numpy_T swapaxes swapdims",
    "expand": "expand_as broadcast_to",
    "pow": "square",
    "mul": "multiply",
    "div": "divide true_divide",
    "sub": "subtract",
    "neg": "negative",
    "abs": "absolute",
    "cat": "concat concatenate",
    "clamp": "clip clamp_min clamp_max",
    "softmax": "_softmax special_softmax",
    "bitwise_and": "__and__",
    "bitwise_or": "__or__",
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}
_COMMUTATIVE = frozenset(
    {"mul", "maximum", "minimum", "eq", "ne", "logical_and", "logical_or", "logical_xor"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor"}
)
_ORDERLESS_AXES = frozenset({"mean", "sum", "amax", "amin", "var", "std", "var_mean", "logsumexp"})
# What these say is already in the result's metadata, which is compared separately.
_SAID_BY_RESULT = frozenset(
    {"device", "layout", "pin_memory", "memory_format", "non_blocking", "half_to_float"}
    | {"cudnn_enable", "cudnn_enabled"}
)
_GIVEN_A_SHAPE = ("view", "view_copy", "_unsafe_view", "reshape", "expand", "expand_copy")
_FAR_END = 2**63 - 1


@dataclass(frozen=True)
class Call:
    """An operator family and its arguments by name, with axes counted from the front."""

    name: str
    args: dict[str, Any]

    @property
    def commutes(self) -> bool:
        return self.name in _COMMUTATIVE or (self.name == "add" and self.args.get("alpha") == 1)


@functools.cache
def family(op: Any) -> str:
    """The name that all spellings of an operator share, such as ``reshape`` for ``view``."""
    op = nodes.unwrap(op)
    name = nodes.operator_name(op)
    if inspect.isroutine(op) and name != "getitem":
        return f"python.{name}"  # Arithmetic on sizes is not its namesake on tensors.
    if isinstance(op, OpOverload):
        if torch.Tag.view_copy in op.tags:
            name = name.removesuffix("_copy")
        if name == "view" and overload_name(op) == "dtype":
            return "bitcast"
    return _FAMILY_OF.get(name, name)


def canonical(node: Node) -> Call:
    op = nodes.operator_of(node)
    if op is None:
        return Call(node.op, {})
    name, args = family(op), nodes.arguments(node)
    if not isinstance(op, OpOverload):
        return Call(name, args)
    first = next(iter(args.values()), None)
    if nodes.op_name(node) == "square":
        return Call("pow", {"self": first, "exponent": 2})
    if name == "reshape" and _may_lose_an_axis(node):
        return Call("squeeze", args)
    if name in ("cast", "copy", "reshape", "expand"):
        return Call(name, {"self": first})
    args = {key: value for key, value in args.items() if key not in _SAID_BY_RESULT}
    operand = first[-1] if isinstance(first, list | tuple) and first else first
    if not nodes.is_tensor(operand) or op.namespace != "aten":
        return Call(name, args)
    # Where operands broadcast, axes are those of the largest.
    ranks = (nodes.value_of(n).dim() for n in node.all_input_nodes if nodes.is_tensor(n))
    rank = max(max(ranks) + (name == "stack"), 1)
    if name == "permute":
        return Call(name, {"self": first, "dims": _permutation(node, args, rank)})
    if isinstance(args.get("dim"), int):
        args["dim"] %= rank
    elif isinstance(args.get("dim"), list | tuple):
        axes = [axis % rank for axis in args["dim"]]
        args["dim"] = sorted(axes) if name in _ORDERLESS_AXES else axes
    if name == "slice":
        args["start"], args["end"] = _bounds(args, nodes.value_of(first).shape[args["dim"]])
    if args.get("dtype") == nodes.value_of(operand).dtype:
        args["dtype"] = None
    return Call(name, _with_plain_defaults(name, args))


def _may_lose_an_axis(node: Node) -> bool:
    """Tracing takes a dynamic size for 2 or more, so it records a squeeze of one as idle."""
    if nodes.op_name(node) not in ("squeeze", "squeeze_copy"):
        return False
    args = nodes.arguments(node)
    value, axes = nodes.value_of(args["self"]), args.get("dim")
    sizes = nodes.shape_of(value)
    if sizes and axes is not None:
        sizes = tuple(sizes[axis] for axis in ([axes] if isinstance(axes, int) else axes))
    return any(not isinstance(n, int) and bounds(n, value.fake_mode, {})[0] <= 1 for n in sizes)


def of_uncertain_rank(graph: Graph) -> set[Node]:
    """The values that have fewer axes than their metadata says when a dynamic size is 1."""
    found = set(filter(_may_lose_an_axis, graph.nodes))
    pending = list(found)
    while pending:
        for user in pending.pop().users:
            if user not in found and nodes.op_name(user) not in _GIVEN_A_SHAPE:
                found.add(user)
                pending.append(user)
    return found


def _with_plain_defaults(name: str, args: dict[str, Any]) -> dict[str, Any]:
    if "pool" in name and args.get("stride") == []:
        args["stride"] = args["kernel_size"]
    if name == "batch_norm" and not args["training"]:
        args["momentum"] = None
    if name == "pad" and args["mode"] == "constant" and args["value"] is None:
        args["value"] = 0
    if name in ("var", "std", "var_mean", "std_mean") and args.get("correction") is None:
        args["correction"] = int(args.pop("unbiased", True))
    return args


def _permutation(node: Node, args: dict[str, Any], rank: int) -> list[int]:
    if "dims" in args:
        return [axis % rank for axis in args["dims"]]
    order = list(range(rank))
    if nodes.op_name(node) in ("t", "t_copy", "numpy_T"):
        return order[::-1]
    a, b = (axis % rank for axis in list(args.values())[1:] or (-2, -1))
    order[a], order[b] = order[b], order[a]
    return order


def _bounds(args: dict[str, Any], length: Any) -> tuple[Any, Any]:
    start, end = args["start"] or 0, _FAR_END if args["end"] is None else args["end"]
    length = expression(length)
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int):
        start, end, _ = slice(start, end).indices(length)
    return start, _FAR_END if expression(nodes.value_of(end)) == length else end


def identity_input(node: Node, call: Call | None = None) -> Node | None:
    """The input that the node provably returns unchanged, perhaps in another layout."""
    call = call or canonical(node)
    source: Any = call.args.get("self", call.args.get("input"))
    if not nodes.is_tensor(source) or not nodes.is_tensor(node):
        return None
    if call.name == "permute":
        unchanged = call.args["dims"] == sorted(call.args["dims"])
    elif call.name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
        unchanged = not nodes.is_random(node)
    else:
        unchanged = call.name in ("cast", "copy", "reshape", "expand", "slice")
    same_type = unchanged and nodes.type_of(node.meta["val"]) == nodes.type_of(source.meta["val"])
    return source if same_type else None


def same_literal(a: Any, b: Any) -> bool:
    """Equality that tells 0.0 from -0.0 and lets NaN equal itself."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_literal, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        if a != a or b != b:
            return a != a and b != b
        return a == b and math.copysign(1, a) == math.copysign(1, b)
    return bool(expression(a) == expression(b))
