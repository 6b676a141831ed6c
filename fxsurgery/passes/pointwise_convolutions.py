"""A convolution of size 1 over channels-last data is a matrix product, and takes an epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError
from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import Kind
from fxsurgery.epilogue.fx_function import is_pointwise, read_function
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize.reading import call_if_fit, dtype_of, is_tensor, same_sizes
from fxsurgery.rewrite import Cursor, Proposal, Rule, refuse, require, rule

_MOST_NODES = 24


def convolution_rule(backend: str) -> Rule:
    @rule(root=["conv1d", "conv2d", "conv3d", "convolution"])
    def convolution_epilogue(at: Cursor) -> Proposal | None:
        """A convolution of size 1, and the pointwise work after it that has one result."""
        x, weight, bias = (at.args[name] for name in ("input", "weight", "bias"))
        if not _is_a_product(at):
            return None
        region = _region(at)
        if len(region) == 1 and bias is None:
            return None
        require(_is_channels_last(at, x), f"{x.name} is not channels-last, so it would be copied")
        captured = {"bias": bias}

        def leaf(node: Node, builder: Builder) -> Term | None:
            if node is at.node:
                acc = builder.accumulators[0]
                return builder.apply("add", acc, builder.input("bias", "row")) if bias else acc
            if node in region:
                return None
            captured[f"%{node.name}"] = node
            return builder.input(f"%{node.name}", _kind(at, node) or "tile")

        try:
            epilogue = read_function(at.graph, region[-1], leaf, dtype_of(region[-1]))
        except EpilogueError as error:
            refuse(str(error).removesuffix("."))
        inputs = [(captured[each.buffer], each.kind) for each in epilogue.inputs]
        return at.replace(_product, x, weight, inputs, str(epilogue), backend, outputs=region[-1:])

    return convolution_epilogue


def _product(
    x: Tensor, weight: Tensor, inputs: Sequence[tuple[Tensor, Kind]], *options: str
) -> Any:
    given = [each.movedim(1, -1) if kind == "tile" else each.reshape(-1) for each, kind in inputs]
    (out,) = call_if_fit(ops.linear_epilogue, x.movedim(1, -1), weight.flatten(1), given, *options)
    return out.movedim(-1, 1)


def _is_a_product(at: Cursor) -> bool:
    args, weight = at.args, at.value(at.args["weight"])
    ones = [*weight.shape[2:], *args["stride"], args["groups"]]
    is_unpadded = isinstance(args["padding"], str) or not any(args["padding"])
    is_batched = at.value(args["input"]).dim() == weight.dim()
    is_plain = is_unpadded and is_batched and not args.get("transposed")
    return is_plain and all(known(each == 1) for each in ones)


def _is_channels_last(at: Cursor, node: Node) -> bool:
    return known(at.value(node).stride(1) == 1)


def _kind(at: Cursor, node: Node) -> Kind | None:
    """How an epilogue reads a tensor from outside, if it can do so without a copy."""
    shape, whole = at.value(node).shape, at.value(at.node).shape
    padded = (1,) * (len(whole) - len(shape)) + tuple(shape)
    if at.value(node).device != at.value(at.node).device:
        return None
    if same_shape(padded, [1] * len(whole)):
        return "scalar"
    if same_shape(padded, [1, whole[1], *[1] * (len(whole) - 2)]):
        return "row"
    return "tile" if same_shape(shape, whole) and _is_channels_last(at, node) else None


def _region(at: Cursor) -> list[Node]:
    """The convolution and the most that follows it, such that others read only the last."""
    graph, region, longest = at.graph, [at.node], 1
    pending = sorted(graph.users(at.node))
    while pending and len(region) < _MOST_NODES:
        node = heapq.heappop(pending)
        if not (is_tensor(node) and same_sizes(node, at.node) and is_pointwise(graph, node)):
            break
        sources = (graph.source(n) for n in node.all_input_nodes if graph.literal(n) is n)
        if not all(n in region or (is_tensor(n) and _kind(at, n)) for n in sources):
            break
        region.append(node)
        longest = longest if pending else len(region)
        for user in set(graph.users(node)).difference(pending):
            heapq.heappush(pending, user)
    return region[:longest]
