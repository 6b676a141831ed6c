"""A convolution takes its bias and the pointwise work after it as an epilogue."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError
from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import Kind
from fxsurgery.epilogue.fx_function import is_pointwise, read_function
from fxsurgery.ir import nodes
from fxsurgery.ops.convolution import weight_order
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize.packed import is_dequantised
from fxsurgery.passes.recognize.reading import call_if_fit, dtype_of, is_tensor, same_sizes
from fxsurgery.passes.recognize.windows import CONVOLUTIONS, Convolution, Form, read_convolution
from fxsurgery.rewrite import Cursor, Proposal, Rule, precomputed, refuse, require, rule

aten = torch.ops.aten
Inputs = Sequence[tuple[Tensor, Kind]]

_RULE_NAMES: dict[Form, str] = {
    "point": "convolution_epilogue",
    "patch": "patch_epilogue",
    "window": "window_epilogue",
}
# What an activation may stand behind, and how each is taken again of the activated result.
_VIEWS = {
    op: op
    for op in (
        aten.permute.default,
        aten.transpose.int,
        aten.mT.default,
        aten.slice.Tensor,
        aten.flatten.using_ints,
        aten.reshape.default,
    )
} | {aten.view.default: aten.reshape.default}
_MOST_NODES = 24
_NARROWEST_GROUP = 16  # Of fewer channels, a load takes half a sector, and cuDNN is faster.


def convolution_rules(backend: str, all_of_them: bool) -> list[Rule]:
    """Without ``all_of_them``, only those of size 1 for which nothing is copied."""
    forms = list(_RULE_NAMES)[: None if all_of_them else 1]
    return [_rule(form, backend, any_layout=all_of_them) for form in forms]


def _rule(form: Form, backend: str, any_layout: bool) -> Rule:
    @rule(root=CONVOLUTIONS, name=_RULE_NAMES[form])
    def convolution_epilogue(at: Cursor) -> Proposal | None:
        """A convolution, and the pointwise work after it with one result."""
        conv = read_convolution(at, at.node)
        if conv is None or conv.form(any_layout and backend != "cutedsl") != form:
            return None
        region, (x, weight, bias) = _region(at, any_layout), conv[:3]
        if len(region) == 1 and bias is None and not any_layout:
            return None
        if form == "window":
            _require_a_kernel(at, conv, backend)
        in_place = any_layout or _is_channels_last(at, x)
        require(in_place, f"{x.name} is not channels-last. Pass convolutions=True to make it so")
        captured, views = {"bias": bias}, list(filter(_is_view, region))

        def leaf(node: Node, builder: Builder) -> Term | Node | None:
            if node is at.node:
                acc = builder.accumulators[0]
                return builder.apply("add", acc, builder.input("bias", "row")) if bias else acc
            if node in region:
                return node.all_input_nodes[0] if node in views else None
            captured[f"%{node.name}"] = node
            return builder.input(f"%{node.name}", _kind(at, node, any_layout) or "tile")

        try:
            epilogue = read_function(at.graph, region[-1], leaf, dtype_of(region[-1]))
        except EpilogueError as error:
            refuse(str(error).removesuffix("."))
        inputs = [(captured[each.buffer], each.kind) for each in epilogue.inputs]
        call: tuple[Any, ...] = _product, x, weight, inputs, conv.stride, str(epilogue), backend
        if form == "window":
            may_store = at.graph.weights is not None and at.graph.is_constant(weight)
            may_store = may_store and not is_dequantised(at, weight)
            call = _convolved, x, weight, inputs, str(epilogue), *conv[4:], may_store
        again = [(_VIEWS[nodes.operator_of(node)], node.args[1:]) for node in views]
        return at.replace(_viewed, again, *call, outputs=region[-1:])

    return convolution_epilogue


def _require_a_kernel(at: Cursor, conv: Convolution, backend: str) -> None:
    require(len(conv.sizes) < 3, "its windows overlap in three dimensions, and the kernel has two")
    require(backend != "cutedsl", "its windows overlap, which only the Triton kernel takes")
    filters, channels = at.value(conv.weight).shape[:2]
    require(
        conv.groups == 1 or channels >= _NARROWEST_GROUP or (channels, filters) == (1, conv.groups),
        f"its groups have {channels} channels, and cuDNN is faster below {_NARROWEST_GROUP}",
    )


def _viewed(views: Sequence[Any], compute: Callable[..., Tensor], *args: Any) -> Tensor:
    return functools.reduce(lambda x, view: view[0](x, *view[1]), views, compute(*args))


def _is_view(node: Node) -> bool:
    return nodes.operator_of(node) in _VIEWS and len(node.all_input_nodes) == 1 and not node.kwargs


def _channels_last(inputs: Inputs) -> list[Tensor]:
    return [each.movedim(1, -1) if kind == "tile" else each.reshape(-1) for each, kind in inputs]


def _convolved(
    x: Tensor,
    weight: Tensor,
    inputs: Inputs,
    epilogue: str,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    may_store: bool,
) -> Any:
    is_line = x.dim() == 3
    x, weight, given = x.movedim(1, -1), weight.movedim(1, -1), _channels_last(inputs)
    if is_line:
        x, weight, *given = (
            each[:, None] if each.dim() == 3 else each for each in (x, weight, *given)
        )
        stride, padding, dilation = [1, *stride], [0, 0, *padding], [1, *dilation]
    order = weight_order(weight, stride, dilation, groups)
    if may_store and not weight.permute(order).is_contiguous():
        weight = precomputed(weight.permute(order), "filters").movedim((0, 1, 2, 3), order)
    window = stride, padding, dilation, groups
    (out,) = call_if_fit(ops.conv_epilogue, x, weight, given, epilogue, *window)
    return (out.squeeze(1) if is_line else out).movedim(-1, 1)


def _product(
    x: Tensor, weight: Tensor, inputs: Inputs, strides: Sequence[int], *options: str
) -> Any:
    factors = _factors(x, weight, strides)
    (out,) = call_if_fit(ops.linear_epilogue, *factors, _channels_last(inputs), *options)
    return out.movedim(-1, 1)


def _factors(x: Tensor, weight: Tensor, strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each patch as a row, with its terms in the order in which the weight lies in memory."""
    sizes, rank = weight.shape[2:], x.dim()
    if set(sizes) == {1}:
        x = x[(slice(None),) * 2 + tuple(slice(None, None, stride) for stride in strides)]
        return x.movedim(1, -1), weight.flatten(1)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True), 2):
        x = x.unfold(axis, size, stride)
    if known(weight.stride(1) == 1):
        return x.movedim(1, -1).flatten(rank - 1), weight.movedim(1, -1).flatten(1)
    return x.movedim(1, rank - 1).flatten(rank - 1), weight.flatten(1)


def _is_channels_last(at: Cursor, node: Node) -> bool:
    return known(at.value(node).stride(1) == 1)


def _kind(at: Cursor, node: Node, any_layout: bool) -> Kind | None:
    """How an epilogue reads a tensor from outside, if it can."""
    shape, whole = at.value(node).shape, at.value(at.node).shape
    padded = (1,) * (len(whole) - len(shape)) + tuple(shape)
    if at.value(node).device != at.value(at.node).device:
        return None
    if same_shape(padded, [1] * len(whole)):
        return "scalar"
    if same_shape(padded, [1, whole[1], *[1] * (len(whole) - 2)]):
        return "row"
    in_place = same_shape(shape, whole) and (any_layout or _is_channels_last(at, node))
    return "tile" if in_place else None


def _region(at: Cursor, any_layout: bool) -> list[Node]:
    """The convolution and the most that follows it, such that others read only the last."""

    def is_anothers(node: Node) -> bool:
        """Whether the epilogue of a later convolution can reach the node."""
        pending = [node]
        for _ in range(_MOST_NODES):
            if not pending:
                break
            node = graph.source(pending.pop())
            if node > at.node and node not in region and is_tensor(node):
                if (other := read_convolution(at, node)) and (
                    any_layout or other.form(False) == "point"
                ):
                    return True
                pending += node.all_input_nodes if is_pointwise(graph, node) else ()
        return False

    def can_read(node: Node) -> bool:
        """Behind a view, the region's own values are all that lies as the result does."""
        if node in region:
            return node >= shaped
        return shaped is at.node and is_tensor(node) and bool(_kind(at, node, any_layout))

    graph, region, longest, shaped = at.graph, [at.node], 1, at.node
    pending = sorted(graph.users(at.node))
    while pending and len(region) < _MOST_NODES:
        node = heapq.heappop(pending)
        sources = [graph.source(n) for n in node.all_input_nodes if graph.literal(n) is n]
        if _is_view(node) and not pending and sources == region[-1:]:
            shaped = node
        elif not (is_tensor(node) and same_sizes(node, shaped) and is_pointwise(graph, node)):
            break
        elif any(map(is_anothers, sources)) or not all(map(can_read, sources)):
            break  # Where two meet, the later takes the node.
        region.append(node)
        longest = longest if pending or node is shaped else len(region)
        for user in set(graph.users(node)).difference(pending):
            heapq.heappush(pending, user)
    return region[:longest]
