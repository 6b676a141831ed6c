"""Read ``matmul``, ``bmm`` and ``einsum`` alike, as a batched product of permuted operands."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from fxsurgery.rewrite import Cursor, require

MATMULS = ("matmul", "bmm", "mm", "einsum")


class Operand(NamedTuple):
    """``node.permute(order)``."""

    node: Node
    order: list[int]

    @property
    def transposed(self) -> Operand:
        return Operand(self.node, [*self.order[:-2], self.order[-1], self.order[-2]])


def factors(
    at: Cursor, matmul: Node, first: Node | None = None
) -> tuple[Operand, Operand, list[int]]:
    """``(a, b, order)`` such that the node is ``(a @ b).permute(order)``.

    Of ``baddbmm`` it is the matmul alone. With ``first``, ``a`` is that node as it stands. Without,
    the result stands as it is.
    """
    call = at.graph.call(matmul)
    pair = list(call.args["tensors"] if call.name == "einsum" else call.args.values())
    pair = pair[1:3] if call.name == "baddbmm" else pair
    ranks = [at.value(node).dim() for node in (*pair, matmul)]
    require(len(pair) == 2 and min(ranks) >= 2, f"{matmul.name} is no product of two matrices")
    if call.name != "einsum":
        require(
            first is None or at.graph.source(pair[0]) is first,
            f"the weights are the right-hand factor of {matmul.name}",
        )
        a, b, order = (list(range(rank)) for rank in ranks)
        return Operand(pair[0], a), Operand(pair[1], b), order

    equation = call.args["equation"].replace(" ", "")
    not_a_matmul = f"{matmul.name} ({equation!r}) is no batched matrix product"
    require("->" in equation and len(set(ranks)) == 1, not_a_matmul)
    *terms, result = (
        term.replace("...", "0123456789"[: ranks[0] - len(term) + 3])
        for term in equation.replace("->", ",").split(",")
    )
    if first is None:
        batch, row = result[:-2], result[-2]
        swap = row not in terms[0]
    else:
        swap = at.graph.source(pair[0]) is not first
        batch, row = terms[swap][:-2], terms[swap][-2]
    (left, right), (a_node, b_node) = (terms[::-1], pair[::-1]) if swap else (terms, pair)
    inner, column = set(left) - set(result), set(result) - set(left)
    require(len(inner) == len(column) == 1, not_a_matmul)
    (k,), (n,) = inner, column
    wanted = (batch + row + k, batch + k + n, batch + row + n)
    given = (left, right, result)
    require(all(sorted(w) == sorted(g) for w, g in zip(wanted, given, strict=True)), not_a_matmul)
    require(len(set(batch + row + k + n)) == ranks[0] + 1, not_a_matmul)
    require(left == wanted[0] if first is not None else result == wanted[2], not_a_matmul)
    return (
        Operand(a_node, [left.index(axis) for axis in wanted[0]]),
        Operand(b_node, [right.index(axis) for axis in wanted[1]]),
        [wanted[2].index(axis) for axis in result],
    )
