"""Every spelling of a matmul as labels on its operands' axes, as einsum has them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import family

SUMMED = "summed"
PACKED_LINEAR = "fxsurgery.packed_linear"
# For each axis of an operand: the result's axis that it becomes, SUMMED, or None if it stays whole.
Labels = tuple[int | str | None, ...]
Slot = str | tuple[str, int]  # An argument's name, with a place if it is a list.

_GROUPED = ("_grouped_mm", "transformers.grouped_mm_fallback")
_TWO_FACTORS = {
    "matmul": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_ONLY_MOVES = ("reshape", "permute", "cast", "copy", "expand", "detach", "index", "select")


class Matmul(NamedTuple):
    """``whole`` are the result's axes that cannot be split."""

    factors: tuple[Slot, Slot]
    labels: Mapping[Slot, Labels]
    bias: str | None = None
    whole: tuple[int, ...] = ()


class Layer(NamedTuple):
    """A matmul of activations with a weight. ``columns`` is the result's axis of features."""

    x: Node
    width: int
    columns: int


def operand(node: Node, slot: Slot) -> Any:
    named = nodes.arguments(node)
    return named[slot] if isinstance(slot, str) else named[slot[0]][slot[1]]


def trailing(count: int, of: int) -> Labels:
    return tuple(range(of - count, of))


def read_matmul(node: Node) -> Matmul | None:
    name = nodes.op_name(node)
    if name not in (
        *_TWO_FACTORS,
        *_GROUPED,
        "linear",
        PACKED_LINEAR,
        "einsum",
    ) or not nodes.is_tensor(node):
        return None
    named, rank = nodes.arguments(node), nodes.value_of(node).dim()
    dims = {key: nodes.value_of(each).dim() for key, each in named.items() if nodes.is_tensor(each)}
    labels: dict[Slot, Labels]
    if name == "einsum":
        return _einsum(named)
    if name in _GROUPED:
        x, weight, offsets = list(named)[:3]
        if (dims[x], dims[weight], len(dims)) != (2, 3, 3) or offsets not in dims:
            return None
        return Matmul((x, weight), {x: (0, SUMMED), weight: (None, SUMMED, 1)}, whole=(0,))
    if name == PACKED_LINEAR:
        x, weight, bias = "x", "codes", "bias" if "bias" in dims else None
        labels = {x: (*range(rank - 1), SUMMED), weight: (rank - 1, SUMMED)}
        labels["scales"] = (rank - 1, None, None)
    elif name == "linear":
        if dims["weight"] != 2:
            return None
        x, weight, bias = "input", "weight", "bias" if "bias" in dims else None
        labels = {x: (*range(rank - 1), SUMMED), weight: (rank - 1, SUMMED)}
    else:
        (x, weight), bias = _TWO_FACTORS[name], "self" if "add" in name else None
        if min(dims[x], dims[weight]) < 2:
            return None
        labels = {
            x: (*trailing(dims[x] - 1, rank - 1), SUMMED),
            weight: (*trailing(dims[weight] - 2, rank - 2), SUMMED, rank - 1),
        }
    if bias:
        labels[bias] = trailing(dims[bias], rank)
    return Matmul((x, weight), labels, bias)


def _einsum(named: Mapping[str, Any]) -> Matmul | None:
    given, arrow, result = named["equation"].replace(" ", "").partition("->")
    terms = given.split(",")
    summed = set(given) - {*result, ","}
    if not arrow or "." in given or len(terms) != 2 or len(summed) != 1:
        return None
    if any(len(set(term)) < len(term) or summed.isdisjoint(term) for term in terms):
        return None
    first, second = (tuple(result.find(c) if c in result else SUMMED for c in t) for t in terms)
    slots = ("tensors", 0), ("tensors", 1)
    return Matmul(slots, {slots[0]: first, slots[1]: second})


def read_layer(node: Node, constants: Container[Node]) -> Layer | None:
    """None for a matmul of two activations, or of two constants."""
    matmul = read_matmul(node)
    if matmul is None or node in constants:
        return None
    for slots in (matmul.factors, matmul.factors[::-1]):
        x, weight = (operand(node, slot) for slot in slots)
        theirs, own = (matmul.labels[slot] for slot in slots)
        columns = [label for label in own if isinstance(label, int) and label not in theirs]
        if columns and _is_stored(weight, constants) and not _is_stored(x, constants):
            width = nodes.value_of(x).shape[theirs.index(SUMMED)]
            count = nodes.value_of(node).shape[columns[-1]]
            if isinstance(width, int) and isinstance(count, int) and width and count:
                return Layer(x, width, columns[-1])
    return None


def _is_stored(node: Node, constants: Container[Node]) -> bool:
    """Whether it is a weight, or experts picked from a stack of them."""
    while node not in constants:
        name = family(node.target) if node.op == "call_function" else ""
        if name not in _ONLY_MOVES:
            return False
        node = node.all_input_nodes[0]
        if name == "index" and nodes.value_of(node).dim() < 3:
            return False  # An embedding.
    return True
