"""Take the dispatcher out of a graph that nothing traces or differentiates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.canonical import identity_input
from fxsurgery.ir.custom_op import CustomOp, custom_op_of
from fxsurgery.kernels.launch import STALE, Bound, bind
from fxsurgery.ops.launching import Kernel, Prepared

aten = torch.ops.aten
_ADDRESSES_KEPT = 64
# The same calls through PyTorch's Python bindings, which parse arguments in half the time.
_METHODS = {
    aten.view.default: "view",
    aten.reshape.default: "reshape",
    aten.transpose.int: "transpose",
    aten.permute.default: "permute",
    aten.t.default: "t",
    aten.unsqueeze.default: "unsqueeze",
    aten.select.int: "select",
    aten.expand.default: "expand",
    aten.contiguous.default: "contiguous",
    aten.split_with_sizes.default: "split_with_sizes",
    aten.add.Tensor: "add",
    aten.mul.Tensor: "mul",
    aten.addmm.default: "addmm",
    aten.matmul.default: "matmul",
    aten.copy_.default: "copy_",
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {aten.linear.default: F.linear}

# The steady state of a call site, written out for its number of tensors: loops would double its
# cost. The allocator hands out the same addresses call after call, so the launch is found ready.
_SITE = """
def make(fits, first_time, ready, stream, device, {allocators}):
    def call({operands}):
        if fits({operands}):
            {allocate}
            launch = ready.get((stream(device), {addresses}))
            if launch is not None and launch() is not STALE:
                return {results}
            {free}
        return first_time({operands})
    return call
"""


def without_dispatcher(source: GraphModule, device: torch.device) -> Callable[..., Any]:
    graph_module = graphs.copy_graph_module(source, lazy=False)
    graph, sites = graph_module.graph, dict[str, _Site]()
    returned = graphs.returned(graph)
    for node in list(graph.nodes):
        op = custom_op_of(node)
        if op is not None and device.type == "cuda" and not nodes.is_functionalised(node):
            site = sites[name := f"site_{len(sites)}"] = _Site(op, node, device)
            with graph.inserting_before(node):
                holder = graph.create_node("get_attr", name)
                # Autograd must learn of a write to a tensor that it has saved.
                arguments = shims.schema(op.overload).arguments
                if written := [nodes.arguments(node)[a.name] for a in arguments if a.is_write]:
                    graph.call_function(torch.autograd.graph.increment_version, (written,))
            _call_method(node, "call", (holder, *site.sources), {})
        elif node not in returned and (same := _unchanged_operand(node)):
            node.replace_all_uses_with(same)
            graph.erase_node(node)
        elif node.target in _FUNCTIONS:
            node.target = _FUNCTIONS[node.target]
        elif node.target in _METHODS and nodes.is_tensor(node.args[0]):
            _call_method(node, _METHODS[node.target], node.args, node.kwargs)
    vars(graph_module).update(sites)
    graph_module.recompile()
    return graph_module.forward


def _call_method(node: Node, name: str, args: Sequence[Any], kwargs: Any) -> None:
    with node.graph.inserting_before(node):
        call = node.graph.call_method(name, tuple(args), dict(kwargs))
    call.meta = node.meta
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)


def _unchanged_operand(node: Node) -> Node | None:
    """The operand, if the call gives that very tensor or an equal view of it."""
    if nodes.op_name(node) not in ("dropout", "alias", "to", "view", "reshape", "expand", "slice"):
        return None
    named = nodes.arguments(node)
    if named.get("copy") or named.get("memory_format") or named.get("device"):
        return None
    return identity_input(node)


class _Site:
    """One call of a custom op. ``call`` takes the values of ``sources``."""

    def __init__(self, op: CustomOp, node: Node, device: torch.device) -> None:
        self._op, self._device = op, device.index
        self.sources = node.all_input_nodes
        places: dict[Node, Any] = {
            source: _Operand(index) for index, source in enumerate(self.sources)
        }
        call = nodes.as_call(op.overload, nodes.arguments(node))
        self._arguments: Any = fx.map_arg(call, places.__getitem__)
        self._only_tensors = all(map(nodes.is_tensor, self.sources))
        self._latest: tuple[Prepared | None, dict[Any, Bound]] = (None, {})
        self._last: Prepared | None = None
        self.call = self._first_time

    def _first_time(self, *values: Any) -> Any:
        op, kernel = self._op, self._op.kernel
        args, kwargs = fx.node.map_aggregate(
            self._arguments, lambda each: values[each.index] if type(each) is _Operand else each
        )
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not all(map(self._is_plain, tensors)):
            return op.overload(*args, **kwargs)
        if not isinstance(kernel, Kernel):  # A user's own launcher.
            return kernel(*args, **kwargs)
        prepared, operands = kernel.prepared(args), kernel.operands(args)
        results = [new() for new in prepared.allocators]
        prepared.launcher(*results, *operands)
        # Binding costs more than a launch, and a prompt's length seldom comes twice in a row.
        repeats, self._last = self._only_tensors and prepared is self._last, prepared
        if repeats and (launch := bind(prepared.launcher, *results, *operands)):
            self._remember(prepared, launch, results, values)
        return prepared.packed(results)

    def _is_plain(self, tensor: Tensor) -> bool:
        kind = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
        return kind and tensor.get_device() == self._device and not tensor.is_neg()

    def _remember(
        self, prepared: Prepared, launch: Bound, results: list[Tensor], values: Sequence[Tensor]
    ) -> None:
        latest, ready = self._latest
        if latest is not prepared or len(ready) >= _ADDRESSES_KEPT:
            ready = {}
            self._latest = prepared, ready
        ready[(shims.raw_stream(self._device), *map(Tensor.data_ptr, (*results, *values)))] = launch
        make = _site_factory(len(values), len(results), prepared.container)
        fits = shims.layout_guard(values)
        self.call = make(
            fits, self._first_time, ready, shims.raw_stream, self._device, *prepared.allocators
        )


class _Operand:
    def __init__(self, index: int) -> None:
        self.index = index


@functools.cache
def _site_factory(operand_count: int, result_count: int, container: type | None) -> Any:
    operands = [f"x{index}" for index in range(operand_count)]
    results = [f"y{index}" for index in range(result_count)]
    listed = ", ".join(results)
    source = _SITE.format(
        operands=", ".join(operands),
        allocators=", ".join(f"new_{name}" for name in results),
        allocate="; ".join(f"{name} = new_{name}()" for name in results) or "pass",
        addresses=", ".join(f"{name}.data_ptr()" for name in (*results, *operands)),
        results=f"[{listed}]" if container is list else f"({listed},)" if container else listed,
        free=f"del {listed}" if results else "",
    )
    namespace: dict[str, Any] = {"STALE": STALE}
    exec(source, namespace)
    return namespace["make"]
