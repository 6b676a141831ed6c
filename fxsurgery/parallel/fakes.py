"""Work out nodes' fake values, once for all layers that are alike."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.fx import Node

from fxsurgery.ir import nodes, shims


class Fakes:
    def __init__(self, mode: shims.FakeTensorMode) -> None:
        self.mode, self._known = mode, dict[Any, Any]()

    def compute(self, node: Node) -> None:
        """From the values of its operands, as they are now."""
        described = fx.map_arg((node.args, node.kwargs), _described)
        key = node.target, repr(described)
        if key in self._known:
            return set_value(node, shims.rebuilt_in(self.mode, self._known[key]))
        args, kwargs = fx.map_arg((node.args, node.kwargs), nodes.value_of)
        with shims.quietly(), shims.computing_metadata(self.mode):
            set_value(node, node.target(*args, **kwargs))  # type: ignore[operator]
        # A view's value must share its operand's storage.
        if nodes.is_tensor(node) and nodes.aliased_input(node) is None:
            self._known[key] = nodes.value_of(node)


def _described(node: Node) -> Any:
    value = nodes.value_of(node)
    return nodes.type_of(value), nodes.layout_of(value)


def set_value(node: Node, value: Any) -> None:
    node.meta["val"] = value
    node.meta.pop("tensor_meta", None)
