"""Lowering to ExecuTorch: the edge dialect, and ``.pte`` files."""

from __future__ import annotations

import math
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch

from fxsurgery import passes
from fxsurgery.errors import ExportError, first_line
from fxsurgery.export import portable
from fxsurgery.export.preparing import isolated, require_no_fp8, require_plain_weights
from fxsurgery.ir import edge, graphs, nodes, shims
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Cursor, Proposal, rule

_WAY_OUT = "Rewrite those calls with a rule, or save a .pt2 instead."


def to_edge(program: Program, compile_config: Any = None) -> Any:
    """An ``EdgeProgramManager``. Custom ops stay, as edge ops."""
    exir = edge.exir()
    if program.dialect.name == "edge":
        config = compile_config or program.dialect.config
        config = config or exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.EdgeProgramManager(
            isolated(program), compile_config=config, preserve_ops=config.preserve_ops
        )
    require_no_fp8(program, "The edge dialect")
    try:
        return exir.to_edge(isolated(program), compile_config=compile_config)
    except Exception as error:
        raise ExportError(
            f"ExecuTorch could not lower {program.name} ({first_line(error)}). To skip its "
            "checks pass compile_config=EdgeCompileConfig(_check_ir_validity=False)."
        ) from error


def write(program: Program, path: Path, *, xnnpack: bool) -> None:
    exir = edge.exir()
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    require_no_fp8(program, "The edge dialect")
    _require_bounded_sizes(program)
    _require_known_layouts(program)
    require_plain_weights(program, "A .pte")
    if program.device.type != "cpu":
        raise ExportError(
            f"A .pte runs on the CPU, but {program.name} was captured on {program.device}. "
            "Capture the model on the CPU and replay the steps there."
        )
    manager = _lowered(portable.with_references(program), xnnpack)
    _require_out_variants(manager.exported_program().graph_module)
    # Otherwise a buffer that the program writes would start with arbitrary values.
    initialised = InitializedMutableBufferPass(list(program.written.values()))
    result = manager.to_executorch(exir.ExecutorchBackendConfig(passes=[initialised]))
    _require_kernels(result.executorch_program.execution_plan[0].operators)
    with open(path, "wb") as file:
        result.write_to_file(file)


def _lowered(program: Program, xnnpack: bool) -> Any:
    exir = edge.exir()
    partitioners = []
    if xnnpack:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        _find_flatc()
        partitioners.append(XnnpackPartitioner())
        program = portable.applied_everywhere(_spell_out_tanh_gelu, program)
    if program.dialect.name == "aten":
        # Its verifier rejects operators that the runtime has; we ask the runtime instead.
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge_transform_and_lower(
            isolated(program), partitioner=partitioners, compile_config=config
        )
    if any(nodes.op_name(node) == "scaled_dot_product_attention" for node in program.names):
        program = portable.applied_everywhere(passes.decompose_sdpa, program)
    manager = to_edge(program)
    return manager.to_backend(*partitioners) if partitioners else manager


def _find_flatc() -> None:
    """ExecuTorch 1.2 looks on PATH for the tool that it installed, so it needs an active venv."""
    installed = shutil.which("flatc", path=sysconfig.get_path("scripts"))
    if installed and not shutil.which("flatc"):
        os.environ.setdefault("FLATC_EXECUTABLE", installed)


@rule(root=torch.ops.aten.gelu.default)
def _spell_out_tanh_gelu(at: Cursor) -> Proposal | None:
    """The XNNPACK delegate ignores ``approximate``, and would compute the exact GELU."""
    return at.replace(_tanh_gelu, at.args["self"]) if at.args["approximate"] == "tanh" else None


def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide)
    return (0.5 * wide * (1.0 + inner.tanh())).to(x.dtype)


def _require_bounded_sizes(program: Program) -> None:
    mode = shims.fake_mode_of(program.graph)
    for node in filter(nodes.is_tensor, program.user_inputs):
        for axis, size in enumerate(nodes.shape_of(nodes.value_of(node))):
            if not shims.bounds(size, mode, {})[1] < 2**62:
                raise ExportError(
                    f"ExecuTorch plans memory ahead, but axis {axis} of {node.name} has no "
                    "greatest size. Capture the model with Dim(name, max=...) for it."
                )


def _require_known_layouts(program: Program) -> None:
    """The runtime's kernels take two orders of axes, and a result inherits its operand's."""
    for node in filter(nodes.is_tensor, graphs.placeholders(program.graph)):
        value = nodes.value_of(node)
        sizes, strides = (list(map(shims.example_size, x)) for x in (value.shape, value.stride()))
        axes = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
        order = sorted(axes, key=lambda axis: -strides[axis])
        channels_last = value.dim() == 4 and order == [a for a in (0, 2, 3, 1) if a in axes]
        if node.users and order != axes and not channels_last:
            raise ExportError(
                "ExecuTorch takes contiguous or channels-last tensors, but "
                f"{program.input_specs[node.name].target or node.name} has strides {strides}. "
                "Make it contiguous, and capture the model again."
            )


def _require_out_variants(graph_module: torch.fx.GraphModule) -> None:
    missing = set()
    for node in graphs.all_nodes(graph_module):
        target: Any = node.target
        if nodes.is_edge_op(target):
            try:
                target.to_out_variant()
            except RuntimeError:
                missing.add(shims.qualified_name(nodes.operator_of(node)))
    if missing:
        raise ExportError(
            f"ExecuTorch needs an out variant of each operator, and there is none of "
            f"{', '.join(sorted(missing))}. Import the library that registers one. {_WAY_OUT}"
        )


def _require_kernels(operators: list[Any]) -> None:
    """Other libraries' kernels are linked by their users; nobody adds ATen's."""
    from executorch.runtime import Runtime

    known = Runtime.get().operator_registry.operator_names
    used = {f"{op.name}.{op.overload}".rstrip(".") for op in operators}
    missing = sorted(name for name in used - known if name.startswith(("aten::", "prims::")))
    if missing:
        raise ExportError(
            f"ExecuTorch's runtime has no kernel for {', '.join(missing)}. {_WAY_OUT}"
        )
