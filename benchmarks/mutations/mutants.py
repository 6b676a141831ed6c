"""All the ways to make one small change to a piece of source text."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import Any

KINDS = ("literal", "comparison", "axis", "cast", "operand order", "index")
_COMPARISONS = {
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq, ast.GtE, ast.LtE),
}
_CASTS = {"F32": ("BF16", "F16", "I32"), "I64": ("I32", "I16", "F32"), "FP8": ("BF16",)}
_TAKE_AXES = ("transpose", "flatten", "unflatten")


def _changes(node: ast.AST, role: str) -> Iterator[tuple[str, Any]]:
    """What may stand in the place of one node, with the kind of the change."""
    if (number := _number(node)) is not None:
        if role != "literal":
            others = [number + 1, number - 1]
        elif isinstance(number, int):
            others = [number + 1, number - 1, -number]
        else:
            others = [number * 2, number * 1.001, -number, 0.0] if number else [1.0, 1e-3]
        yield from ((role, ast.parse(repr(n), mode="eval").body) for n in others if n != number)
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield "literal", ast.Constant(not node.value)
    elif isinstance(node, ast.Name):
        yield from (("cast", ast.Name(other)) for other in _CASTS.get(node.id, ()))
    elif isinstance(node, ast.Compare):
        for other in _COMPARISONS[type(node.ops[0])]:
            yield "comparison", ast.Compare(node.left, [other()], node.comparators)
    elif isinstance(node, ast.BinOp):
        yield "operand order", ast.BinOp(node.right, node.op, node.left)
    elif isinstance(node, ast.Tuple) and len(node.elts) > 1:
        kind = "index" if role == "index" else "operand order"
        yield kind, ast.Tuple([*node.elts[:-2], *node.elts[:-3:-1]])
    elif isinstance(node, ast.Slice) and (node.lower or node.upper):
        yield "index", ast.Slice(node.upper, node.lower, node.step)
        if node.lower and node.upper:
            ends = (ast.BinOp(end, ast.Add(), ast.Constant(1)) for end in (node.lower, node.upper))
            yield "index", ast.Slice(*ends, node.step)
    elif isinstance(node, ast.Call):
        if len(node.args) > 1:
            swapped = [*node.args[:-2], *node.args[:-3:-1]]
            yield "operand order", ast.Call(node.func, swapped, node.keywords)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            yield "cast", node.func.value


def _number(node: ast.AST) -> Any:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return None if (number := _number(node.operand)) is None else -number
    is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
    return node.value if is_number else None


def _mutated(node: ast.AST, role: str = "literal") -> Iterator[tuple[str, Any]]:
    """Copies of a tree with one change each."""
    yield from _changes(node, role)
    for field, value in ast.iter_fields(node) if _number(node) is None else ():
        inner = role
        if isinstance(node, ast.Subscript) and field == "slice":
            inner = "index"
        elif getattr(node, "arg", "") == "dim":
            inner = "axis"
        elif isinstance(node, ast.Call) and field == "args":
            inner = "axis" if getattr(node.func, "attr", "") in _TAKE_AXES else "literal"
        for position, child in enumerate(value if isinstance(value, list) else [value]):
            for kind, changed in _mutated(child, inner) if isinstance(child, ast.AST) else ():
                if isinstance(value, list):
                    changed = [*value[:position], changed, *value[position + 1 :]]
                setattr(twin := copy.copy(node), field, changed)
                yield kind, twin


def mutants(source: str) -> dict[str, str]:
    """The kind of each mutant, by its source."""
    tree = ast.parse(source)
    found = {ast.unparse(changed): kind for kind, changed in _mutated(tree)}
    found.pop(ast.unparse(tree), None)
    return found
