"""A flat graph of operators becomes a program as it stands: nothing is traced or renamed."""

from __future__ import annotations

import dataclasses
import importlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import (
    ConstantArgument,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from fxsurgery.errors import CaptureError, first_line
from fxsurgery.ir import edge, functional, graphs, guards, nodes, shims
from fxsurgery.ir.calling import Calling
from fxsurgery.ir.dialect import ATEN, Dialect
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import FakeTensor, FakeTensorMode, HigherOrderOperator, OpOverload, pytree

EXAMPLE = "real_example"  # The key, in a placeholder's metadata, of the tensor it was made from.

Weight = tuple[str, torch.Tensor]


def is_operator_call(node: Node) -> bool:
    """Whether the node calls something that an exported program may call."""
    if node.op != "call_function":
        return False
    if isinstance(nodes.unwrap(node.target), OpOverload | HigherOrderOperator):
        return True
    if node.target is operator.getitem:
        return not nodes.is_tensor(node.args[0])
    values = (nodes.value_of(n) for n in (node, *node.all_input_nodes))
    return all(isinstance(value, (*shims.SYMBOLIC, int, float)) for value in values)


def is_flat(model: object) -> bool:
    """Whether ``model`` is a graph of operators over plain inputs whose types it records."""
    if not isinstance(model, GraphModule) or not shims.has_plain_inputs(model.graph):
        return False
    return all(
        isinstance(nodes.value_of(node), (torch.Tensor, *shims.SYMBOLIC))
        if node.op == "placeholder"
        else node.op in ("get_attr", "output") or is_operator_call(node)
        for node in model.graph.nodes
    )


def example_inputs(graph_module: GraphModule) -> tuple[Any, ...]:
    """The tensors that a flat graph was built from, or else made-up ones of the right types."""
    generator = torch.Generator().manual_seed(0)
    return tuple(
        copy_with_layout(node.meta[EXAMPLE])
        if EXAMPLE in node.meta
        else _made_up(nodes.value_of(node), generator)
        for node in graphs.placeholders(graph_module.graph)
    )


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, even those of a slice or a broadcast."""
    span = _span(tensor.shape, tensor.stride())
    return tensor.detach().as_strided([span], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return last + 1 if all(sizes) else 0


def _made_up(value: Any, generator: torch.Generator) -> Any:
    if not isinstance(value, torch.Tensor):
        return shims.example_size(value)
    sizes, strides = (list(map(shims.example_size, v)) for v in (value.shape, value.stride()))
    if None in sizes:
        raise CaptureError("An input's size depends on data. Pass example inputs with the graph.")
    if value.is_meta:
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device="meta")
    noise = torch.randn(_span(sizes, strides), generator=generator)
    if value.dtype == torch.bool:
        noise = noise > 0
    elif not (value.is_floating_point() or value.is_complex() or value.dtype.itemsize == 1):
        noise = noise * 0  # Wide integers are mostly indices, and zero is always in range.
    elif not value.dtype.is_signed:
        noise = noise.abs()
    return noise.to(value.device, value.dtype).as_strided(sizes, strides)


def lift(source: GraphModule, name: str = "graph") -> Program | None:
    """The program of a flat graph; None if it writes in place, which only export can undo."""
    graph_module = graphs.copy_graph_module(source)
    graph = graph_module.graph
    inputs = graphs.placeholders(graph)
    examples = example_inputs(graph_module)
    for node in inputs:
        node.meta.pop(EXAMPLE, None)
    weights = lift_attributes(graph_module, before=next(iter(graph.nodes)))
    try:
        refresh_metadata(graph_module)
    except Exception as error:
        raise CaptureError(
            f"The graph does not run on the types of its own inputs ({first_line(error)}). "
            "Correct the node, or the placeholders' meta['val']."
        ) from error
    if not functional.remove_private_writes(graph_module):
        return None

    specs = {
        node.name: weight_spec(node, *weights[node])
        if node in weights
        else InputSpec(InputKind.USER_INPUT, _argument(node), None)
        for node in graphs.placeholders(graph)
    }
    results, out_spec = _flatten_outputs(graph)
    in_spec = pytree.tree_flatten((examples, {}))[1]
    dialect, verifiers = dialect_of(graph_module)
    return Program(
        name=name,
        graph_module=graph_module,
        input_specs=specs,
        output_specs=tuple(OutputSpec(OutputKind.USER_OUTPUT, _argument(r), None) for r in results),
        weights={node.name: tensor for node, (_, tensor) in weights.items()},
        calling=Calling.of(in_spec, out_spec, [node.name for node in inputs]),
        example_inputs=(examples, {}),
        range_constraints=size_ranges(graph),
        dialect=dialect,
        verifiers=verifiers,
        guards=guards.of_traced(graphs.placeholders(source.graph)),
    )


def dialect_of(graph_module: GraphModule, config: Any = None) -> tuple[Dialect, tuple[Any, ...]]:
    """The dialect that a bare graph is written in, and its verifiers."""
    if not edge.holds_edge_ops(graph_module):
        return ATEN, ()
    # A graph made by hand may hold any edge operator, not only the Core ATen ones.
    config = dataclasses.replace(
        config or edge.exir().EdgeCompileConfig(), _check_ir_validity=False
    )
    verification = importlib.import_module("executorch.exir.verification.verifier")
    verifier = verification.EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)
    return edge.dialect(config), (verifier,)


def lift_attributes(graph_module: GraphModule, before: Node) -> dict[Node, Weight]:
    """Turn the tensors that the graph reads as attributes into placeholders of the same names."""
    graph = graph_module.graph
    with graph.inserting_before(before):  # `before` may be a node that is about to go.
        marker = graph.placeholder("marker")
    lifted: dict[str, Node] = {}
    weights: dict[Node, Weight] = {}
    for node in list(graph.find_nodes(op="get_attr")):
        key, held = str(node.target), graphs.attribute(node)
        if not isinstance(held, torch.Tensor):
            continue
        if isinstance(held, FakeTensor):
            raise CaptureError(f"The weight {key} is a fake tensor. Give the graph a real one.")
        if key not in lifted:
            with graph.inserting_before(marker):
                lifted[key] = placeholder = graph.placeholder(node.name)
            placeholder.name = placeholder.target = node.name
            placeholder.meta["val"] = held
            weights[placeholder] = (key, held)
        node.replace_all_uses_with(lifted[key])
        graph.erase_node(node)
    graph.erase_node(marker)
    for key in lifted:
        owner, _, attribute = key.rpartition(".")
        delattr(graph_module.get_submodule(owner), attribute)
    for path, child in list(graph_module.named_children()):
        if not any(isinstance(inner, GraphModule) for inner in child.modules()):
            delattr(graph_module, path)
    return weights


def end_of_state(graph: fx.Graph, specs: Mapping[str, InputSpec]) -> Node:
    """Where a new weight goes: export expects parameters and buffers before all other inputs."""
    state = (InputKind.PARAMETER, InputKind.BUFFER)
    return next(n for n in graph.nodes if n.name not in specs or specs[n.name].kind not in state)


def weight_spec(node: Node, key: str, tensor: torch.Tensor) -> InputSpec:
    if isinstance(tensor, torch.nn.Parameter):
        return InputSpec(InputKind.PARAMETER, TensorArgument(node.name), key)
    return InputSpec(InputKind.BUFFER, TensorArgument(node.name), key, persistent=True)


@tracing_lock()
def refresh_metadata(graph_module: GraphModule, mode: FakeTensorMode | None = None) -> None:
    """Compute every node's fake value from the placeholders', in a fake mode of the graph's own."""
    if mode is None:
        mode = shims.scratch_mode(_symbolic_mode(graph_module.graph))
    assert mode.shape_env is not None
    with shims.outside_any_trace(), shims.quietly():
        for _, nested in graphs.nested_graphs(graph_module):
            given = graphs.placeholders(nested.graph)
            values = [shims.rebuilt_in(mode, nodes.value_of(node)) for node in given]
            with shims.enable_python_dispatcher():
                FakeTensorProp(nested, mode).propagate_dont_convert_inputs(*values)
            for node in nested.graph.nodes:
                node.meta.pop("tensor_meta", None)
                if node.op == "call_function":
                    node.meta.setdefault("val", None)


def _symbolic_mode(graph: fx.Graph) -> FakeTensorMode | None:
    values = [nodes.value_of(node) for node in graph.nodes]
    fakes = [value for value in values if isinstance(value, FakeTensor)]
    return next((fake.fake_mode for fake in fakes if free_symbols(fake)), None)


def size_ranges(graph: fx.Graph) -> dict[Any, Any]:
    """The range of each symbol in the graph's sizes."""
    env = shims.fake_mode_of(graph).shape_env
    values = pytree.tree_leaves([nodes.value_of(node) for node in graph.nodes])
    symbols = free_symbols([v for v in values if isinstance(v, (torch.Tensor, *shims.SYMBOLIC))])
    return {symbol: env.var_to_range[symbol] for symbol in symbols} if env else {}


def _flatten_outputs(graph: fx.Graph) -> tuple[Sequence[Any], pytree.TreeSpec]:
    """Make the graph return a flat tuple, and say how its results were nested."""
    output = graph.output_node()

    def unpacked(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(unpacked, result))
        if isinstance(result, dict):
            return {key: unpacked(item) for key, item in result.items()}
        value = nodes.value_of(result)
        if not isinstance(value, list | tuple):
            return None if value is None else result
        with graph.inserting_before(output):
            items = [graph.call_function(operator.getitem, (result, i)) for i in range(len(value))]
        for item, part in zip(items, value, strict=True):
            item.meta["val"] = part
        return unpacked(items if isinstance(value, list) else tuple(items))

    results, spec = pytree.tree_flatten(unpacked(output.args[0]))
    output.args = (tuple(results),)
    return results, spec


def _argument(result: Any) -> Any:
    if not isinstance(result, Node):
        return ConstantArgument("", result)
    value = nodes.value_of(result)
    if isinstance(value, torch.Tensor):
        return TensorArgument(result.name)
    if isinstance(value, bool | torch.SymBool):
        return SymBoolArgument(result.name)
    is_float = isinstance(value, float | torch.SymFloat)
    return (SymFloatArgument if is_float else SymIntArgument)(result.name)
