"""AOTInductor packages, which hold our Triton kernels compiled and need no Python of ours."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fxsurgery.errors import ExportError, first_line
from fxsurgery.export import portable
from fxsurgery.export.preparing import (
    example_call,
    isolated,
    require_no_fp8,
    require_plain_weights,
    with_plain_outputs,
)
from fxsurgery.ir import compiler_shims, graphs, nodes, shims
from fxsurgery.ir.custom_op import CustomOp, custom_op_of
from fxsurgery.ir.program import Program

# Precompiling the headers takes longer than the one compilation that they would serve.
_OPTIONS = {"aot_inductor.package": True, "aot_inductor.precompile_headers": False}


def write(program: Program, path: Path) -> None:
    require_plain_weights(program, "An AOTInductor package")
    args, kwargs = example_call(program)
    if program.device.type != "cuda":
        require_no_fp8(program, "AOTInductor on the CPU")
        program = portable.with_references(program)
    module: Any = isolated(with_plain_outputs(program)).module(check_guards=False)
    expose_kernels(module, shims.fake_mode_of(module.graph))
    # Folding takes state whose elements are all equal, such as a position, for a constant.
    options = _OPTIONS | ({"joint_graph_constant_folding": False} if program.written else {})
    with torch.no_grad():
        compiler_shims.compile_to_package(module, args, kwargs, options, path)


def expose_kernels(module: GraphModule, mode: shims.FakeTensorMode) -> None:
    """Swap each custom op for its launcher, so that the compiler's tracing meets the launches."""
    for _, nested in graphs.nested_graphs(module):
        for node in nested.graph.nodes:
            op = custom_op_of(node)
            if op is not None:
                writes = nodes.is_functionalised(node)
                named = node.kwargs if writes else nodes.arguments(node)
                node.target, node.args, node.kwargs = _launcher(op, mode, writes), (), named
        nested.recompile()


def _launcher(op: CustomOp, mode: shims.FakeTensorMode, writes: bool) -> Callable[..., Any]:
    from fxsurgery.kernels.launch import traceable

    call = portable.call_on_copies if writes else portable.call_by_schema

    def launch(**named: Any) -> Any:
        known = len(shims.assumptions(mode))
        try:
            with traceable():
                results = call(op, op.kernel, named)
        except Exception as error:
            raise ExportError(
                f"AOTInductor cannot trace the kernel of {op.name} ({first_line(error)}). "
                "It must be a Triton kernel, launched through torch.library.wrap_triton. "
                "With portable=True the reference is compiled instead."
            ) from error
        if assumed := shims.assumptions(mode)[known:]:
            raise ExportError(
                f"The compiled kernel of {op.name} would hold only while {' and '.join(assumed)}. "
                "Capture the model with that size static, or pass portable=True."
            )
        return results

    return launch
