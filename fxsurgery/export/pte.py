"""Lowering to ExecuTorch: the edge dialect, and ``.pte`` files."""

from __future__ import annotations

import math
import os
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument

from fxsurgery import passes
from fxsurgery.errors import ExportError, first_line
from fxsurgery.export import portable
from fxsurgery.export.layouts import contiguous_inside
from fxsurgery.export.preparing import isolated, require_no_fp8, require_plain_weights
from fxsurgery.ir import edge, functional, graphs, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Cursor, Proposal, rule, search
from fxsurgery.rewrite.rewriting import rewrite

_WAY_OUT = "Rewrite those calls with a rule, or save a .pt2 instead."


@tracing_lock()
def to_edge(given: Program | Bundle, compile_config: Any = None) -> Any:
    """An ``EdgeProgramManager`` with a method for each entry. Custom ops stay, as edge ops."""
    exir, bundle = edge.exir(), Bundle.of(given)
    if bundle.first.dialect.name == "edge":
        config = compile_config or bundle.first.dialect.config
        config = config or exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.EdgeProgramManager(
            _methods(bundle), compile_config=config, preserve_ops=config.preserve_ops
        )
    for program in bundle.values():
        require_no_fp8(program, "The edge dialect")
    try:
        return exir.to_edge(
            _methods(Bundle(map(_without_views, bundle.values()))), compile_config=compile_config
        )
    except Exception as error:
        raise ExportError(
            f"ExecuTorch could not lower {bundle.first.name} ({first_line(error)}). To skip its "
            "checks pass compile_config=EdgeCompileConfig(_check_ir_validity=False)."
        ) from error


def _without_views(program: Program) -> Program:
    """Attention that is spelled out lays its result out otherwise, which a view cannot follow."""
    aten = torch.ops.aten
    if not any(node.target is aten.scaled_dot_product_attention.default for node in program.names):
        return program
    graph_module = graphs.copy_graph_module(program.graph_module)
    for node in graphs.all_nodes(graph_module):
        if node.target is aten.view.default:
            node.target = aten.reshape.default
    return program.with_graph(graph_module)


def _methods(bundle: Bundle) -> dict[str, Any]:
    return {entry: isolated(program) for entry, program in bundle.items()}


@torch.no_grad()  # Its passes write to state, which may require a gradient.
def write(bundle: Bundle, path: Path, *, xnnpack: bool) -> None:
    exir = edge.exir()
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    for program in bundle.values():
        _require_lowerable(program)
    manager = _lowered(Bundle(map(_prepared, bundle.values())), xnnpack)
    for entry in bundle:
        _require_out_variants(manager.exported_program(entry).graph_module)
    signatures = (manager.exported_program(entry).graph_signature for entry in bundle)
    state = [  # By the names that lowering gave them.
        name
        for signature in signatures
        for name, key in signature.inputs_to_buffers.items()
        if key in signature.buffers_to_mutate.values()
    ]
    # Otherwise a buffer that the program writes would start with arbitrary values.
    options: dict[str, Any] = {"passes": [InitializedMutableBufferPass(state)]}
    if len(bundle) > 1 and any(program.state for program in bundle.values()):
        options["memory_planning_pass"] = MemoryPlanningPass(share_mutable_buffers=True)
    result = manager.to_executorch(exir.ExecutorchBackendConfig(**options))
    for plan in result.executorch_program.execution_plan:
        _require_kernels(plan.operators)
    with open(path, "wb") as file:
        result.write_to_file(file)


def _require_lowerable(program: Program) -> None:
    require_no_fp8(program, "The edge dialect")
    _require_bounded_sizes(program)
    _require_known_layouts(program)
    require_plain_weights(program, "A .pte")
    if program.device.type != "cpu":
        raise ExportError(
            f"A .pte runs on the CPU, but {program.name} was captured on {program.device}. "
            "Capture the model on the CPU and replay the steps there."
        )


def _prepared(program: Program) -> Program:
    plain = _with_buffers_as_state(portable.with_references(_outside_linears(program)))
    return contiguous_inside(_writing_its_state(plain))


def _outside_linears(program: Program) -> Program:
    """XNNPACK takes all that lies in an ``nn.Linear`` for one plain product, and drops the rest."""
    graph_module = graphs.copy_graph_module(program.graph_module)
    for node in filter(custom_op_of, graphs.all_nodes(graph_module)):
        stack = nodes.module_calls(node).items()
        node.meta["nn_module_stack"] = {
            call: (path, kind) for call, (path, kind) in stack if "Linear" not in str(kind)
        }
    return program.with_graph(graph_module)


def _with_buffers_as_state(program: Program) -> Program:
    """ExecuTorch writes back to buffers only. It would return a parameter's new value instead."""
    specs, weights = dict(program.input_specs), dict(program.weights)
    for name in program.state:
        weights[name] = weights[name].detach()
        if specs[name].kind == InputKind.PARAMETER:
            specs[name] = replace(specs[name], kind=InputKind.BUFFER, persistent=True)
    outputs = tuple(
        replace(spec, kind=OutputKind.BUFFER_MUTATION)
        if spec.kind == OutputKind.PARAMETER_MUTATION
        else spec
        for spec in program.output_specs
    )
    return replace(program, input_specs=specs, weights=weights, output_specs=outputs)


def _writing_its_state(program: Program) -> Program:
    """A delegate would take state that only another entry writes for a constant, and keep it."""
    read = [name for name in program.weights if name in program.state - {*program.written.values()}]
    if not read:
        return program
    graph_module = graphs.copy_graph_module(program.graph_module)
    graph = graph_module.graph
    output: Any = graph.output_node()
    output.args = ((*(n for n in graphs.placeholders(graph) if n.name in read), *output.args[0]),)
    specs = [
        OutputSpec(
            OutputKind.BUFFER_MUTATION, TensorArgument(name), program.input_specs[name].target
        )
        for name in read
    ]
    made = replace(program, graph_module=graph_module, output_specs=(*specs, *program.output_specs))
    functional.copy_overwritten_results(graph, made.written, made.dialect)
    return made


def _lowered(bundle: Bundle, xnnpack: bool) -> Any:
    programs = list(bundle.values())
    if not xnnpack:
        return _partitioned(programs, [])
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    _find_flatc()
    programs = [portable.applied_everywhere(_spell_out_tanh_gelu, each) for each in programs]
    programs = list(map(_with_shared_weights_folded, programs))
    try:
        return _partitioned(programs, [XnnpackPartitioner()])
    except RuntimeError as error:
        if "pass through arguments" not in str(error):
            raise
    # The delegate drops clones, and then cannot give one tensor as two. So they stay outside it.
    configs = [each for each in ALL_PARTITIONER_CONFIGS if "clone" not in each.target_name]
    return _partitioned(programs, [XnnpackPartitioner(configs=configs)])


def _partitioned(programs: list[Program], partitioners: list[Any]) -> Any:
    exir = edge.exir()
    if programs[0].dialect.name == "aten":
        # Its verifier rejects operators that the runtime has; we ask the runtime instead.
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.to_edge_transform_and_lower(
            _methods(Bundle(programs)), partitioner=partitioners, compile_config=config
        )
    manager = to_edge(Bundle(map(_without_sdpa, programs)))
    return manager.to_backend(*partitioners) if partitioners else manager


def _with_shared_weights_folded(program: Program) -> Program:
    """The delegate folds a batch norm into a weight once, and uses that under every other norm."""
    shared = {program.nodes[name] for name in program.weights if len(program.nodes[name].users) > 1}
    matches = [
        match
        for match in (
            search.search_program(passes.fold_batch_norm, program).matches if shared else ()
        )
        if any(shared.intersection(node.all_input_nodes) for node in match.nodes)
    ]
    return rewrite(program, matches)[0] if matches else program


def _without_sdpa(program: Program) -> Program:
    if any(nodes.op_name(node) == "scaled_dot_product_attention" for node in program.names):
        return portable.applied_everywhere(passes.decompose_sdpa, program)
    return program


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
