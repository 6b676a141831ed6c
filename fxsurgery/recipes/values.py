"""Values and places as JSON, and back.

Node names change with a model's depth, so a place is named by its module, its operator or rule,
and its rank among its like there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Node

from fxsurgery.errors import RecipeError, first_line, suggestion
from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, OpOverloadPacket
from fxsurgery.rewrite import Match, Rule, search
from fxsurgery.rewrite.match import counted

T = TypeVar("T")

TAGS = ("$tuple", "$dict", "$float", "$torch", "$device", "$op", "$node", "$given")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_ADVICE = "Edit the recipe, or make the step again on this model."


def tag_of(value: Any) -> str | None:
    """``{"$tag": payload}`` stands for a value that JSON lacks."""
    keys = [key for key in value if key != "comment"] if isinstance(value, dict) else []
    return keys[0] if len(keys) == 1 and keys[0].startswith("$") else None


def encode(value: Any, program: Program, hand_in: Callable[[Any], str]) -> Any:
    """A value as JSON. What has no such form gets a name from ``hand_in``."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in (list, tuple):
        items = [encode(item, program, hand_in) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        fields = {key: encode(item, program, hand_in) for key, item in value.items()}
        return {"$dict": fields} if tag_of(fields) else fields
    if isinstance(value, _CONSTANTS):
        return {"$torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, OpOverload | OpOverloadPacket):
        return {"$op": str(value)}
    if isinstance(value, Node):
        return {"$node": name_node(value, program)}
    return {"$given": hand_in(value)}


def decode(value: Any, program: Program, given: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, program, given) for item in value]
    if not isinstance(value, dict):
        return value
    tag = tag_of(value)
    payload: Any = value if tag is None else value[tag]
    if tag in (None, "$dict"):
        return {key: decode(item, program, given) for key, item in payload.items()}
    if tag == "$tuple":
        return tuple(decode(payload, program, given))
    if tag == "$node":
        return find_node(payload, program)
    if tag == "$given":
        return given[payload]
    readers = {"$float": float, "$device": torch.device, "$torch": _constant, "$op": _operator}
    try:
        return readers[str(tag)](payload)  # type: ignore[operator]
    except (AttributeError, RuntimeError, ValueError) as error:
        raise RecipeError(
            f'{{"{tag}": "{payload:.80}"}} names nothing here ({first_line(error):.200}). '
            "Correct it, or import the code that defines it."
        ) from error


def _constant(name: str) -> Any:
    # getattr would import the submodule of that name.
    value = vars(torch).get(name)
    if not isinstance(value, _CONSTANTS):
        raise ValueError("expected a dtype, a layout or a memory format")
    return value


def _operator(name: str) -> Any:
    op: Any = torch.ops
    for part in name.split(".", 2):
        if not part.isidentifier() or part.endswith("__"):
            raise ValueError("expected namespace.name.overload")
        op = getattr(op, part)
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise ValueError("expected namespace.name.overload")
    return op


def rank(item: T, like: Sequence[T]) -> dict[str, int]:
    return {"index": like.index(item), "of": len(like)} if len(like) > 1 else {}


def pick(place: Mapping[str, Any], like: Sequence[T], one: str, many: str, why: str = "") -> T:
    """The item at a recorded rank. If their number has changed, no rank can be trusted."""
    if len(like) != place.get("of", 1):
        expected, module = counted(place.get("of", 1), one, many), place["module"]
        raise RecipeError(
            f"The recipe expects {expected} in {module or 'the root module'}, "
            f"and this model has {len(like)}{why}. {_ADVICE}"
        )
    return like[place.get("index", 0)]


def matches_in(rules: Sequence[Rule], program: Program, module: str) -> dict[bool, list[Match]]:
    """A module's matches, by whether they end inside a larger one, which hides them from find."""
    found = {m.root: m for rule in rules for m in search.matches_in(rule, program, module)}
    covered = {node for match in found.values() for node in match.nodes if node is not match.root}
    return {
        inner: [match for root, match in found.items() if (root in covered) == inner]
        for inner in (False, True)
    }


def name_node(node: Node, program: Program) -> dict[str, Any]:
    for name, placeholder in _inputs(program).items():
        if placeholder is node:
            return {"input": name}
    op, module = nodes.op_name(node), nodes.module_path(node)
    return {"op": op, "module": module, **rank(node, _calls(op, module, program))}


def find_node(place: Mapping[str, Any], program: Program) -> Node:
    if "input" in place:
        name, inputs = place["input"], _inputs(program)
        if name not in inputs:
            hint = suggestion(name, inputs) or f" {_ADVICE}"
            raise RecipeError(f"This model has no input or weight {name!r}.{hint}")
        return inputs[name]
    op, module = place["op"], place["module"]
    program.check_module(module)
    return pick(place, _calls(op, module, program), f"{op} node", f"{op} nodes")


def _inputs(program: Program) -> dict[str, Node]:
    return {spec.target or name: program.nodes[name] for name, spec in program.input_specs.items()}


def _calls(op: str, module: str, program: Program) -> list[Node]:
    return [n for n in program.names if nodes.op_name(n) == op and nodes.module_path(n) == module]
