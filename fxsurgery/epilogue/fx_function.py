"""Read how one node follows from some others, element by element, as an epilogue of those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import MOST_DEPTH, Epilogue, EpilogueError
from fxsurgery.epilogue.fx_operators import translate
from fxsurgery.epilogue.idioms import shortened
from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.rewrite import GraphReader


def read_function(
    graph: GraphReader, result: Node, accumulator_of: Callable[[Node], int | None]
) -> Epilogue:
    """The epilogue has no inputs, and returns float32. Raises ``EpilogueError``.

    ``accumulator_of`` gives the number of the accumulator that a node is, if it is one.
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
        value = nodes.value_of(node)
        if (index := accumulator_of(node)) is not None:
            return builder.accumulators[index]
        if depth > MOST_DEPTH:
            raise EpilogueError(f"it is more than {MOST_DEPTH} operations deep")
        if not value.is_floating_point():  # A comparison would need eager's very bits.
            raise EpilogueError(f"{node.name} is {value.dtype}")
        roles = custom.roles if (custom := custom_op_of(node)) else {}
        term = translate(
            builder, graph.call(node), roles, value.dtype, lambda each: read(each, depth + 1)
        )
        if term is None:
            raise EpilogueError(f"{node.name} is no pointwise function of the product")
        return shortened(builder, term)

    return builder.finish([(read(result, 0), torch.float32, result.name)])
