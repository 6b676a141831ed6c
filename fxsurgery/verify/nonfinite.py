"""Find the node at which NaN or infinity first appears."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.runtime import running
from fxsurgery.runtime.running import Device
from fxsurgery.verify.bounds import Guarded


@dataclass(frozen=True, repr=False)
class NonFinite:
    """``count`` of the values of ``node`` are ``kind``: ``"NaN"`` or ``"infinity"``."""

    node: Node
    kind: str
    count: int

    def __repr__(self) -> str:
        module, source = nodes.module_path(self.node), nodes.source_line(self.node)
        return (
            f"{self.kind} first appears at {self.node.name} ({nodes.op_name(self.node)})"
            + (f" in {module}" if module else "")
            + (f", {source}" if source else "")
        )


def first_nonfinite(
    program: Program, *, device: Device = None, inputs: Any = None
) -> NonFinite | None:
    """The first node that yields NaN, or an infinity that is not written out as in a mask."""
    if not isinstance(program, Program):
        raise SurgeryError(f"Pass a program, such as s.program, not a {type(program).__name__}.")
    chosen = running.choose_device(program, device)
    with running.measuring_on(chosen):
        for call in running.input_sets(program, inputs):
            watcher = _Watcher(chosen)
            with running.same_random_state(chosen):
                watcher.run(program.graph_module, running.arguments_for(program, call, chosen))
            if watcher.found:
                return watcher.found
    return None


class _Watcher(Guarded):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.found: NonFinite | None = None
        self._infinite: set[Node] = set()
        self._unwritten: set[Node] = set()

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        if "empty" in nodes.op_name(node) or nodes.aliased_input(node) in self._unwritten:
            self._unwritten.add(node)
        if self.found or node in self._unwritten:
            return
        tensors = [
            leaf.float() if leaf.dtype.itemsize == 1 else leaf
            for leaf in pytree.tree_leaves(values[node])
            if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        ]
        if all(tensor.isfinite().all() for tensor in tensors):
            return
        if count := sum(int(tensor.isnan().sum()) for tensor in tensors):
            self.found = NonFinite(node, "NaN", count)
            return
        self._infinite.add(node)
        literals = pytree.tree_leaves((node.args, node.kwargs))
        intended = any(isinstance(literal, float) and math.isinf(literal) for literal in literals)
        inherited = not self._infinite.isdisjoint(node.all_input_nodes)
        if node.op == "call_function" and not (intended or inherited):
            self.found = NonFinite(node, "infinity", sum(int(x.isinf().sum()) for x in tensors))
