"""Record a call as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program

_WARM_UPS = 2


def recorded(call: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of the call's kernels, and the outputs that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.no_grad():
        # Compiling kernels and creating library handles cannot happen while recording.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                call()
        torch.cuda.current_stream().wait_stream(side)
        try:
            with torch.cuda.graph(graph):
                outputs = call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise SurgeryError(
                f"The program cannot be recorded as a CUDA graph ({first_line(error)}). "
                "Leave cuda_graph off."
            ) from error
    return graph, outputs


def check_recordable(program: Program) -> None:
    """Refuse a program whose host must wait for a value, which a recording would freeze."""
    for name, node in program.nodes.items():
        if nodes.op_name(node) in ("cond", "while_loop") or node.meta.get("unbacked_bindings"):
            raise SurgeryError(
                f"{name} makes the host wait for a value on the GPU, so the program cannot be a "
                "CUDA graph. Leave cuda_graph off."
            )
