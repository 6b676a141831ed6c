"""Read how one node follows from some others, element by element, as an epilogue of those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import DTYPES, MOST_DEPTH, Epilogue, EpilogueError
from fxsurgery.epilogue.fx_operators import translate
from fxsurgery.epilogue.idioms import shortened
from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.rewrite import GraphReader


def read_function(
    graph: GraphReader,
    result: Node,
    leaf: Callable[[Node, Builder], Term | Node | None],
    dtype: torch.dtype = torch.float32,
) -> Epilogue:
    """``leaf`` gives the value of each node at which reading stops, or a node to read in its place.

    Raises ``EpilogueError``.
    """
    builder, terms = Builder(), dict[Node, Term]()

    def read(argument: Any, depth: int) -> Term:
        if isinstance(literal := graph.literal(argument), int | float):
            return float(literal)
        if not nodes.is_tensor(argument):
            raise EpilogueError(f"{argument} is neither a tensor nor a fixed number")
        if (node := graph.source(argument)) not in terms:
            terms[node] = term_of(node, depth)
        return terms[node]

    def term_of(node: Node, depth: int) -> Term:
        if (term := leaf(node, builder)) is not None:
            return read(term, depth) if isinstance(term, Node) else term
        if depth > MOST_DEPTH:
            raise EpilogueError(f"it is more than {MOST_DEPTH} operations deep")
        return _translated(graph, node, builder, lambda each: read(each, depth + 1))

    return builder.finish([(read(result, 0), dtype, result.name)])


def is_pointwise(graph: GraphReader, node: Node) -> bool:
    """Whether ``read_function`` reads through the node."""
    builder = Builder()
    try:
        _translated(graph, node, builder, lambda _: builder.accumulators[0])
    except EpilogueError:
        return False
    return True


def _translated(
    graph: GraphReader, node: Node, builder: Builder, read: Callable[[Any], Term]
) -> Term:
    dtype = nodes.value_of(node).dtype
    # A comparison would need the very bits that eager has.
    if dtype == torch.bool or dtype not in DTYPES.values():
        raise EpilogueError(f"{node.name} is {dtype}")
    roles = custom.roles if (custom := custom_op_of(node)) else {}
    term = None if nodes.writes(node) else translate(builder, graph.call(node), roles, dtype, read)
    if term is None:
        raise EpilogueError(f"{node.name} is no pointwise function of the product")
    return shortened(builder, term)
