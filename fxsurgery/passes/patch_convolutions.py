"""A convolution whose patches do not overlap is a matrix product, and takes an epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError
from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import Kind
from fxsurgery.epilogue.fx_function import is_pointwise, read_function
from fxsurgery.ir import nodes
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize.reading import call_if_fit, dtype_of, is_tensor, same_sizes
from fxsurgery.rewrite import Cursor, Proposal, Rule, refuse, require, rule

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_MOST_NODES = 24


def convolution_rule(backend: str, of_patches: bool) -> Rule:
    """For patches of several positions, which must be copied into rows, or else of one."""

    @rule(root=_CONVOLUTIONS, name="patch_epilogue" if of_patches else "convolution_epilogue")
    def convolution_epilogue(at: Cursor) -> Proposal | None:
        """A convolution of separate patches, and the pointwise work after it with one result."""
        x, weight, bias = (at.args[name] for name in ("input", "weight", "bias"))
        if not _is_a_product(at, at.node) or of_patches == _has_size_1(at.value(weight)):
            return None
        region = _region(at)
        if len(region) == 1 and bias is None:
            return None
        in_place = of_patches or _is_channels_last(at, x)
        require(in_place, f"{x.name} is not channels-last, so it would be copied")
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
        options = _strides(at.args), str(epilogue), backend
        return at.replace(_product, x, weight, inputs, *options, outputs=region[-1:])

    return convolution_epilogue


def _product(
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[tuple[Tensor, Kind]],
    strides: Sequence[int],
    *options: str,
) -> Any:
    given = [each.movedim(1, -1) if kind == "tile" else each.reshape(-1) for each, kind in inputs]
    (out,) = call_if_fit(ops.linear_epilogue, *_factors(x, weight, strides), given, *options)
    return out.movedim(-1, 1)


def _factors(x: Tensor, weight: Tensor, strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each patch as a row, with its terms in the order in which the weight lies in memory."""
    sizes, rank = weight.shape[2:], x.dim()
    if _has_size_1(weight):
        x = x[(slice(None),) * 2 + tuple(slice(None, None, stride) for stride in strides)]
        return x.movedim(1, -1), weight.flatten(1)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True), 2):
        x = x.unfold(axis, size, stride)
    if known(weight.stride(1) == 1):
        return x.movedim(1, -1).flatten(rank - 1), weight.movedim(1, -1).flatten(1)
    return x.movedim(1, rank - 1).flatten(rank - 1), weight.flatten(1)


def _has_size_1(weight: Tensor) -> bool:
    return all(known(size == 1) for size in weight.shape[2:])


def _strides(args: Mapping[str, Any]) -> list[int]:
    given, count = list(args["stride"]), Cursor.value(args["weight"]).dim() - 2
    return given * count if len(given) == 1 else given


def _is_a_product(at: Cursor, node: Node) -> bool:
    if at.graph.call(node).name not in _CONVOLUTIONS:
        return False
    args = nodes.arguments(node)
    weight = at.value(args["weight"])
    sizes, padding = weight.shape[2:], args["padding"]
    if isinstance(padding, str):
        is_unpadded = padding == "valid" or _has_size_1(weight)
    else:
        is_unpadded = not any(padding)
    is_batched = at.value(args["input"]).dim() == weight.dim()
    is_plain = is_unpadded and is_batched and not args.get("transposed")
    is_dense = all(known(each == 1) for each in (*args["dilation"], args["groups"]))
    apart = (known(size <= stride) for size, stride in zip(sizes, _strides(args), strict=True))
    return is_plain and is_dense and all(apart)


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
        sources = [graph.source(n) for n in node.all_input_nodes if graph.literal(n) is n]
        if any(n > at.node and n not in region and _is_a_product(at, n) for n in sources):
            break  # Where two meet, the later product takes the node.
        if not all(n in region or (is_tensor(n) and _kind(at, n)) for n in sources):
            break
        region.append(node)
        longest = longest if pending else len(region)
        for user in set(graph.users(node)).difference(pending):
            heapq.heappush(pending, user)
    return region[:longest]
