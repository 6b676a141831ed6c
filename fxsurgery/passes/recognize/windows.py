"""Read a convolution in any spelling, with the zeros that are padded on before it."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.rewrite import Cursor

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
Form = Literal["point", "patch", "window"]


class Convolution(NamedTuple):
    """Each list has the axes of the image in order. ``padding`` is before and after each."""

    x: Node
    weight: Node
    bias: Node | None
    sizes: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def form(self, may_gather: bool) -> Form:
        """A point or a patch shares no position with the next, so it is a row of a matmul.

        If the kernel for windows ``may_gather`` strided points, that spares a copy of them.
        """
        is_plain = not any(self.padding) and {*self.dilation, self.groups} == {1}
        if not is_plain or any(map(int.__gt__, self.sizes, self.stride)):
            return "window"
        if set(self.sizes) == {1}:
            is_gathered = may_gather and len(self.sizes) < 3 and set(self.stride) != {1}
            return "window" if is_gathered else "point"
        # A matmul is slow on rows that are no multiple of 16 bytes, such as 3 x 14 x 14.
        terms = math.prod(nodes.shape_of(Cursor.value(self.weight))[1:])
        return "patch" if len(self.sizes) > 2 or terms % 8 == 0 else "window"


def read_convolution(at: Cursor, node: Node) -> Convolution | None:
    """None for one that is transposed, has no batch, or whose window is not fixed."""
    if at.graph.call(node).name not in CONVOLUTIONS:
        return None
    args = nodes.arguments(node)
    x, shape = args["input"], nodes.shape_of(at.value(args["weight"]))
    sizes, padding = list(shape[2:]), args["padding"]

    def each_axis(given: Any) -> list[Any]:
        return list(given) * (len(sizes) if len(given) == 1 else 1)

    stride, dilation = each_axis(args["stride"]), each_axis(args["dilation"])
    numbers = (
        *shape,
        *stride,
        *dilation,
        args["groups"],
        *(() if isinstance(padding, str) else padding),
    )
    if args.get("transposed") or at.value(x).dim() != len(shape) or not _are_fixed(numbers):
        return None
    if isinstance(padding, str):
        totals = [(n - 1) * d * (padding == "same") for n, d in zip(sizes, dilation, strict=True)]
        padding = [each for total in totals for each in (total // 2, total - total // 2)]
    else:
        padding = [each for each in each_axis(padding) for _ in range(2)]
    if zeros := _zeros_around(at, pad := at.graph.source(x), len(sizes)):
        x, padding = pad.all_input_nodes[0], list(map(int.__add__, padding, zeros))
    return Convolution(
        x, args["weight"], args["bias"], sizes, stride, padding, dilation, args["groups"]
    )


def _zeros_around(at: Cursor, node: Node, axes: int) -> list[int] | None:
    """The padding, if the node does nothing but put zeros around an image."""
    call = at.graph.call(node)
    if (
        call.name not in ("pad", "constant_pad_nd")
        or call.args.get("mode", "constant") != "constant"
    ):
        return None
    amounts = list(call.args["pad"])
    if call.args["value"] != 0 or not _are_fixed(amounts) or min(amounts, default=0) < 0:
        return None
    amounts += [0] * (2 * axes - len(amounts))
    if any(amounts[2 * axes :]):
        return None
    return [each for axis in reversed(range(axes)) for each in amounts[2 * axis : 2 * axis + 2]]


def _are_fixed(numbers: Any) -> bool:
    return all(isinstance(each, int) for each in numbers)
