"""Keep channels-last tensors at the borders of a program.

Most of ExecuTorch's kernels fail on one, and some read it as if it were contiguous.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import ExportError
from fxsurgery.ir import functional, graphs, nodes, shims
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Proposal, Rule, edits, precomputed
from fxsurgery.rewrite.planning import plan, settle
from fxsurgery.rewrite.rewriting import rewrite
from fxsurgery.rewrite.search import program_scopes


@tracing_lock()
def contiguous_inside(program: Program) -> Program:
    """The same program, with the same layouts of inputs and outputs."""
    matches = []
    for scope in program_scopes(program):
        proposals = _proposals(scope.reader.graph, program)
        planned = (plan(_RULE, scope, each.outputs[0], each) for each in proposals)
        accepted, refused = settle(planned)
        if refused:
            raise ExportError(
                f"ExecuTorch needs contiguous tensors, but {refused[0].reason}. "
                "Capture the model without channels-last tensors."
            )
        matches += accepted
    return _writing_in_layout(rewrite(program, matches)[0])


def _writing_in_layout(program: Program) -> Program:
    """ExecuTorch writes back byte for byte, and its permutes give contiguous tensors."""
    written = [i for i, name in program.written.items() if _is_channels_last(program.nodes[name])]
    if not written:
        return program
    graph_module = graphs.copy_graph_module(program.graph_module)
    output: Any = graph_module.graph.output_node()
    results = list(output.args[0])
    for index in written:
        results[index] = functional.cloned(
            results[index], output, program.dialect, torch.channels_last
        )
    output.args = (tuple(results),)
    return program.with_graph(graph_module, {})


def _proposals(graph: torch.fx.Graph, program: Program) -> Iterator[Proposal]:
    returned = graphs.returned(graph)
    for node in graph.nodes:
        if not _is_channels_last(node):
            continue
        if node.op == "placeholder" and graph is program.graph and node.users:
            stored = node.name in program.constants and node not in returned
            yield edits.inserting_after(node, _stored if stored else _contiguous)
        elif node.op == "call_function" and node not in graph.output_node().all_input_nodes:
            named = nodes.arguments(node)
            if named.get("memory_format") == torch.channels_last:
                yield edits.setting_argument(node, "memory_format", torch.contiguous_format)
            elif named.get("dim_order") is not None:
                yield edits.setting_argument(node, "dim_order", [0, 1, 2, 3])


def _is_channels_last(node: Node) -> bool:
    value: Any = nodes.value_of(node)
    if not isinstance(value, Tensor) or value.dim() != 4:
        return False
    long = [axis for axis, size in enumerate(nodes.shape_of(value)) if size != 1]
    strides = [shims.example_size(stride) or 0 for stride in value.stride()]
    order = sorted(long, key=lambda axis: -strides[axis])
    return order != long and order == [axis for axis in (0, 2, 3, 1) if axis in long]


def _contiguous(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _stored(weight: Tensor) -> Tensor:
    return precomputed(weight, "contiguous")


_RULE = Rule("contiguous_inside", _contiguous, "exact")
