"""Run a program in its own dtypes and with its kernels, for the faults that float64 cannot show."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_for
from fxsurgery.ir.shims import pytree
from fxsurgery.runtime.running import Runner
from fxsurgery.verify.compare import HUGE, Truth, as_real, largest
from fxsurgery.verify.float64 import Float64
from fxsurgery.verify.other_runtime import deviation


class AsRun(Runner):
    """Afterwards ``kept`` has the ``wanted`` values, and ``bad_kernels`` how each such call errs.

    ``overflows`` leads from each value with NaN or infinity that ``truth`` lacks to the first node
    on its way that had one, and to what that gave.
    """

    def __init__(
        self, device: torch.device, truth: Mapping[Node, Any], wanted: Container[Node]
    ) -> None:
        super().__init__(device)
        self._truth, self._wanted = truth, wanted
        self.kept: dict[Node, Any] = {}
        self.bad_kernels: dict[Node, str] = {}
        self.overflows: dict[Node, tuple[Node, str]] = {}

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().compute(node, args, kwargs)
        op = custom_op_for(nodes.unwrap(node.target))
        if op is not None and node in self._truth:
            problem = deviation(
                _floats(result),
                _floats(op.reference(*args, **kwargs)),
                lambda: _floats(Float64(self.device).compute(node, args, kwargs)),
            )
            if problem:
                self.bad_kernels[node] = problem
        return result

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        value, exact = values[node], self._truth.get(node)
        if node in self._wanted:
            self.kept[node] = value
        for own, true in zip(pytree.tree_leaves(value), pytree.tree_leaves(exact), strict=False):
            if node.op == "call_function" and (misplaced := _overflow(own, true)):
                earlier = [self.overflows[n] for n in node.all_input_nodes if n in self.overflows]
                self.overflows[node] = min(earlier, default=(node, misplaced))


def _floats(results: Any) -> dict[str, Any]:
    """Codes are left out: a tie may fall either way."""
    leaves = enumerate(pytree.tree_leaves(results))
    return {f"result {i}": x for i, x in leaves if isinstance(x, Tensor) and x.itemsize > 1}


def _overflow(own: Any, true: Any) -> str:
    if not (isinstance(own, Tensor) and isinstance(true, Tensor)) or own.shape != true.shape:
        return ""
    if largest(as_real(own)) < HUGE:
        return ""
    own, true = as_real(own), as_real(true).to(own.device)
    return Truth(true).misplaced(own.where(~own.isfinite() & (true.abs() < HUGE), true))
