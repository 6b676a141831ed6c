"""Recognise the matrix products that can take an epilogue, and the two halves of a merged one."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from fxsurgery.ir.custom_op import by_role
from fxsurgery.ir.nodes import is_tensor, shape_of, value_of
from fxsurgery.ir.shims import statically_known_true as known
from fxsurgery.rewrite import GraphReader

ATEN_MATMULS = ("linear", "addmm", "mm", "matmul", "bmm")


class Matmul(NamedTuple):
    """``alpha * (x @ weight.T) * x_scale * weight_scale + beta * bias``.

    A ``transposed`` weight is [K, N]. ``x`` may have its rows grouped otherwise than ``node``.
    With ``packed_scales``, the weight is the codes of a packed one.
    """

    node: Node
    x: Node
    weight: Node
    transposed: bool
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    x_scale: Node | None = None
    weight_scale: Node | None = None
    fast_accum: bool = True
    packed_scales: Node | None = None


def read_matmul(graph: GraphReader, node: Node) -> Matmul | None:
    """None unless the node multiplies rows by one matrix."""
    call = graph.call(node)
    args = call.args
    if call.name == "linear":
        matmul = Matmul(node, args["input"], args["weight"], False, args["bias"])
    elif call.name == "addmm":  # GPT-2's Conv1D, and a lowered linear
        terms = args["self"], args["alpha"], args["beta"]
        matmul = Matmul(node, args["mat1"], args["mat2"], True, *terms)
    elif call.name in ("mm", "matmul"):
        matmul = Matmul(node, args["self"], args.get("mat2") or args["other"], True)
    elif call.name == "bmm" and (made := graph.call(graph.source(args["mat2"]))).name == "expand":
        matmul = Matmul(node, args["self"], made.args["self"], True)  # lowered, x strided
        if shape_of(value_of(matmul.weight)) != shape_of(value_of(args["mat2"]))[1:]:
            return None
    elif "codes" in (roles := by_role(node)) and "matrix" in roles:
        scales = roles["scale"], roles["matrix_scale"], roles["fast_accum"]
        matmul = Matmul(node, roles["codes"], roles["matrix"], False, roles["bias"], 1, 1, *scales)
    elif "packed_matrix" in roles:
        weight, packed_scales = roles["packed_matrix"], roles["packed_scales"]
        matmul = Matmul(node, args["x"], weight, False, roles["bias"], packed_scales=packed_scales)
    else:
        return None
    if value_of(matmul.weight).dim() != 2:
        return None
    weight, transposed = graph.source(matmul.weight), matmul.transposed
    while (made := graph.call(weight)).name == "permute":
        weight, transposed = graph.source(made.args["self"]), not transposed
    return matmul._replace(x=_unflattened(graph, matmul), weight=weight, transposed=transposed)


def _unflattened(graph: GraphReader, matmul: Matmul) -> Node:
    """A product of matrices flattens its input first. Its siblings and maker lie behind that."""
    x = graph.source(matmul.x)
    terms = shape_of(value_of(x))[-1:]
    while value_of(x).dim() == 2 and (made := graph.call(x)).name == "reshape":
        if shape_of(value_of(made.args["self"]))[-1:] != terms:
            break
        x = graph.source(made.args["self"])
    return x


def halves(graph: GraphReader, node: Node) -> dict[Node, int]:
    """The nodes that take the first (0) or second (1) half of the columns, if no other reads."""
    width = value_of(node).shape[-1]
    if not isinstance(width, int) or width % 2:
        return {}
    found: dict[Node, int] = {}
    for user in graph.users(node):
        call = graph.call(user)
        along_columns = call.args.get("dim") == value_of(node).dim() - 1
        parts: dict[Node, Any] = {}
        if call.name == "reshape" and shape_of(value_of(user))[-1:] == (width,):
            parts = halves(graph, user)
        elif call.name in ("split", "split_with_sizes", "chunk") and along_columns:
            if len(value_of(user)) == 2:
                parts = {part: part.args[1] for part in user.users}
        elif call.name == "slice" and along_columns and call.args["step"] == 1:
            start = call.args["start"]
            parts = {user: int(start > 0)} if start in (0, width // 2) else {}
        if not parts or not all(
            is_tensor(part) and known(value_of(part).shape[-1] == width // 2) for part in parts
        ):
            return {}
        found.update(parts)
    return found
