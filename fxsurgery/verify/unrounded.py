"""A quantised model as it would be if its activations were not rounded to codes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.runtime.running import Runner


def _is_call(node: Any, verb: str) -> bool:
    return isinstance(node, Node) and nodes.op_name(node).startswith(f"quantized_decomposed.{verb}")


def rounds_activations(program: Program) -> bool:
    return any(
        _is_call(n, "quantize") and str(n.args[0]) not in program.constants for n in program.names
    )


class Unrounded(Runner):
    """Each pair of PT2E's quantize and dequantize only clips. Weights stay as they are stored."""

    def __init__(self, device: torch.device, weights: Mapping[str, Any]) -> None:
        super().__init__(device)
        self._weights, self._before = weights, dict[Any, Tensor]()

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().compute(node, args, kwargs)
        if _is_call(node, "quantize") and str(node.args[0]) not in self._weights:
            self._before[node] = args[0]
        elif _is_call(node, "dequantize") and node.args[0] in self._before:
            exact, step = self._before[node.args[0]], torch.as_tensor(args[1]).max()
            return exact.where((exact - result).abs() <= step, result).to(result.dtype)
        return result
