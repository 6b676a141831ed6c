"""Make a graph operator by operator. The calls are those of ExecuTorch's test builder."""

from __future__ import annotations

import keyword
import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings, free_symbols

from fxsurgery.capture import lifting
from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.shims import FakeTensor, FakeTensorMode, OpOverloadPacket, pytree

_RESERVED = frozenset(
    {*dir(GraphModule), *dir(nn.Module()), *keyword.kwlist, "self", "meta", "_graph", "_code"}
)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node under construction. Pass it as an argument; ``data`` is its fake value."""

    node: Node

    @property
    def data(self) -> Any:
        return nodes.value_of(self.node)

    def is_tensor(self) -> bool:
        return nodes.is_tensor(self.node)

    def to_tensor(self) -> torch.Tensor:
        if not self.is_tensor():
            raise SurgeryError(f"{self!r} is not a tensor. Take one out with call_getitem.")
        tensor: torch.Tensor = self.data
        return tensor

    def __repr__(self) -> str:
        return f"<{self.node.name}: {nodes.describe(self.data)}>"


class GraphBuilder:
    """Builds a graph from ATen, edge or custom operators, with a fake value on every node.

    Nothing is computed. A call that fails leaves the graph as it was.
    """

    def __init__(self, fake_tensor_mode: FakeTensorMode | None = None) -> None:
        self.fake_tensor_mode = fake_tensor_mode or shims.scratch_mode()
        self._graph = fx.Graph()
        self._weights: dict[str, torch.Tensor] = {}
        self._finished = False

    def placeholder(self, target: str, fake_tensor: torch.Tensor) -> Value:
        """A new input like a real or fake tensor. A name that Python would reject is adjusted."""
        self._check_open()
        value = self._fake(fake_tensor, f"Input {target!r}")
        body = next((node for node in self._graph.nodes if node.op != "placeholder"), None)
        node = self._graph.placeholder(_identifier(target))
        if body is not None:
            body.prepend(node)
        node.target, node.meta["val"] = node.name, value
        if not isinstance(fake_tensor, FakeTensor):
            node.meta[lifting.EXAMPLE] = lifting.copy_with_layout(fake_tensor)
        return Value(node)

    def parameter(self, name: str, tensor: torch.Tensor) -> Value:
        """A parameter with real values, under a state-dict key such as ``fc.weight``."""
        if isinstance(tensor, torch.Tensor) and not isinstance(tensor, nn.Parameter | FakeTensor):
            tensor = nn.Parameter(tensor.detach(), requires_grad=False)
        return self._weight(name, tensor)

    def buffer(self, name: str, tensor: torch.Tensor) -> Value:
        """A buffer with real values."""
        return self._weight(name, tensor.detach() if isinstance(tensor, nn.Parameter) else tensor)

    def call_operator(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        meta: Any = None,
    ) -> Value:
        """Call an operator on values and literals. A real tensor becomes a buffer."""
        self._check_open()
        if not isinstance(args, tuple | list):
            raise SurgeryError("An operator's arguments come as a tuple. For one, write (x,).")
        op = nodes.as_operator(op)
        given = (tuple(args), dict(kwargs or {}))
        fake_args, fake_kwargs = pytree.tree_map(self._fake_argument, given)
        try:
            op = _overload(op, fake_args, fake_kwargs)
            with (
                shims.quietly(),
                torch.no_grad(),
                self.fake_tensor_mode,
                shims.enable_python_dispatcher(),
            ):
                result = op(*fake_args, **fake_kwargs)
        except SurgeryError:
            raise
        except Exception as error:
            raise SurgeryError(
                f"{nodes.operator_name(op)} cannot take {nodes.describe(fake_args)} "
                f"({first_line(error)}). Correct the arguments; the graph is unchanged."
            ) from error
        node = self._graph.call_function(op, *pytree.tree_map(self._node_argument, given))
        node.meta.update(meta if isinstance(meta, Mapping) else getattr(meta, "data", {}))
        node.meta["val"] = result
        if bindings := compute_unbacked_bindings(self.fake_tensor_mode.shape_env, result):
            node.meta["unbacked_bindings"] = bindings
        return Value(node)

    def call_getitem(self, value: Value, key: int, meta: Any = None) -> Value:
        """One result of an operator that has several."""
        results = self._fake_argument(value)
        if not isinstance(results, tuple | list):
            raise SurgeryError(f"{value!r} has one result. To index a tensor, call aten.select.")
        if not isinstance(key, int) or not -len(results) <= key < len(results):
            raise SurgeryError(f"{value!r} has results 0 to {len(results) - 1}, and no {key!r}.")
        return self.call_operator(operator.getitem, (value, key % len(results)), meta=meta)

    def output(self, results: Any) -> Value:
        """End the graph. It returns ``results``: a list of values, as a rule."""
        self._check_open()
        values = pytree.tree_map(self._fake_argument, results)
        node = self._graph.output(pytree.tree_map(self._node_argument, results))
        node.meta["val"], self._finished = values, True
        return Value(node)

    def get_graph_module(self) -> GraphModule:
        """A callable copy of the graph, which ``Surgery`` opens as it is."""
        if not self._finished:
            raise SurgeryError("The graph returns nothing yet. Call builder.output([...]) first.")
        return graphs.copy_graph_module(
            shims.lazy_graph_module(self._weights, self._graph), lazy=False
        )

    def _check_open(self) -> None:
        if self._finished:
            raise SurgeryError("The graph already has its output. Start a new GraphBuilder.")

    def _fake(self, tensor: Any, role: str) -> torch.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise SurgeryError(
                f"{role} needs a tensor, not {tensor!r:.40}. Give numbers to call_operator."
            )
        if isinstance(tensor, FakeTensor) and free_symbols(tensor):
            if not self._graph.nodes:
                self.fake_tensor_mode = tensor.fake_mode
            if tensor.fake_mode.shape_env is not self.fake_tensor_mode.shape_env:
                raise SurgeryError(
                    f"{role} has dynamic sizes from another fake mode. Make all inputs in one, "
                    "and pass it as GraphBuilder(fake_tensor_mode=...)."
                )
        fake: torch.Tensor = shims.rebuilt_in(self.fake_tensor_mode, tensor)
        return fake

    def _weight(self, name: str, tensor: torch.Tensor) -> Value:
        self._check_open()
        if isinstance(tensor, FakeTensor):
            raise SurgeryError(f"Weight {name!r} needs real values. Or make it a placeholder.")
        value = self._fake(tensor, f"Weight {name!r}")
        key = self._free_key(name)
        self._weights[key] = tensor
        node = self._graph.create_node("get_attr", key, name=_identifier(key))
        node.meta["val"] = value
        return Value(node)

    def _free_key(self, name: str) -> str:
        """A key that is no other weight's, lies inside none, and holds none."""
        *path, last = (re.sub(r"\W", "_", part, flags=re.A) or "_" for part in str(name).split("."))
        prefix = ""
        for part in path:
            while part in _RESERVED or prefix + part in self._weights:
                part += "_"
            prefix += f"{part}."
        taken = {*graphs.enclosing(self._weights), *(prefix + word for word in _RESERVED)}
        return graphs.unused_name(prefix + last, taken)

    def _fake_argument(self, argument: Any) -> Any:
        if isinstance(argument, Value | Node):
            node = argument.node if isinstance(argument, Value) else argument
            if node.graph is not self._graph:
                raise SurgeryError(
                    f"{node.name} belongs to another builder. Use this one's values."
                )
            return nodes.value_of(node)
        if isinstance(argument, (FakeTensor, *shims.SYMBOLIC)):
            raise SurgeryError(
                "A fake value cannot be an argument. Pass what placeholder or call_operator "
                "returned; for a dynamic size, call aten.sym_size.int."
            )
        return self._fake(argument, "") if isinstance(argument, torch.Tensor) else argument

    def _node_argument(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            argument = self.buffer("constant", argument)
        return argument.node if isinstance(argument, Value) else argument


def single_op_builder(
    placeholders: Sequence[torch.Tensor],
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
) -> GraphModule:
    """A graph that returns ``[op(*args, **kwargs)]``, with an input for each of ``placeholders``.

    Tensors among the arguments are bound to the inputs by identity. One that is listed twice
    gives two inputs, which its uses take in turn.
    """
    if isinstance(placeholders, torch.Tensor) or isinstance(args, torch.Tensor):
        raise SurgeryError("placeholders and args come as tuples. For one tensor, write (x,).")
    builder = GraphBuilder()
    inputs: dict[int, list[Value]] = defaultdict(list)
    for index, tensor in enumerate(placeholders):
        inputs[id(tensor)].append(builder.placeholder(f"p_{index}", tensor))

    def bound(tensor: torch.Tensor) -> Value:
        if id(tensor) not in inputs:
            raise SurgeryError(
                f"The argument {nodes.describe(tensor)} is not among the placeholders. "
                "List the same tensor object in both."
            )
        waiting = inputs[id(tensor)]
        return waiting.pop(0) if len(waiting) > 1 else waiting[0]

    args, kwargs = pytree.tree_map_only(torch.Tensor, bound, (tuple(args), dict(kwargs or {})))
    builder.output([builder.call_operator(op, args, kwargs)])
    return builder.get_graph_module()


def _identifier(name: str) -> str:
    """fx makes names valid and unique itself, except for this one."""
    return "self_" if name == "self" else str(name)


def _overload(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The overload that the arguments select, given an operator's whole family."""
    family = op if isinstance(op, OpOverloadPacket) else shims.wrapped_operator(op)
    if isinstance(family, OpOverloadPacket):
        return getattr(op, shims.overload_for(family, args, kwargs))
    is_arithmetic = getattr(op, "__module__", None) == "_operator" and (
        isinstance(args[0], tuple | list) or not any(isinstance(a, torch.Tensor) for a in args)
    )
    if not (is_arithmetic or isinstance(nodes.unwrap(op), shims.OpOverload)):
        raise SurgeryError(
            f"{getattr(op, '__name__', op)!r} is not an operator. Name one from torch.ops, such as "
            "torch.ops.aten.add.Tensor; or write a function and pass that to Surgery."
        )
    return op
