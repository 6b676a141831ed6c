"""``.onnx`` files, through ``torch.onnx``."""

from __future__ import annotations

import importlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.errors import ExportError, first_line
from fxsurgery.export import portable
from fxsurgery.export.preparing import isolated, require_plain_weights
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.calling import skeleton
from fxsurgery.ir.paths import leaves_with_path
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree

_MOST_BYTES_INSIDE = 1 << 30  # A protobuf holds 2 GiB at most.


def require_writable(program: Program, *, check: bool) -> None:
    for package in ("onnxscript", "onnxruntime") if check else ("onnxscript",):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ExportError(
                f"An .onnx file needs {package} ({first_line(error)}). "
                'In a checkout run: pip install ".[onnx]"'
            ) from error
    # PyTorch's exporter would drop these writes without a word.
    if written := sorted({*program.state, *program.written.values()}):
        target = program.input_specs[written[0]].target or written[0]
        raise ExportError(
            f"ONNX has no state, but the model writes to {target}. "
            "Capture a wrapper that takes that tensor and returns its new value, or save a .pt2."
        )
    if foreign := portable.foreign_operators(program):
        raise ExportError(
            f"ONNX does not know {', '.join(foreign)}, and there is no reference to put in its "
            "place. Rewrite those calls with a rule, or save a .pt2."
        )
    require_plain_weights(program, "An .onnx file")
    for node in (*program.user_inputs, *program.graph.output_node().all_input_nodes):
        if isinstance(nodes.value_of(node), shims.SYMBOLIC):
            raise ExportError(
                f"An .onnx file takes and returns tensors, but {node.name} is a dynamic number. "
                "Make it a tensor, or static."
            )
        if nodes.is_tensor(node) and nodes.value_of(node).is_complex():
            raise ExportError(
                f"ONNX has no complex arithmetic, but {node.name} is "
                f"{nodes.describe(nodes.value_of(node))}. Pass it as torch.view_as_real gives it."
            )
    for name, node in program.nodes.items() if check else ():
        if getattr(nodes.value_of(node), "dtype", None) == torch.bfloat16:
            raise ExportError(
                f"ONNX Runtime does not compute in bfloat16 on the CPU, and {name} is in it. "
                "Capture the model in float32 or float16, or turn the check off."
            )


def with_named_tensors(program: Program) -> Program:
    """The program returning one flat dictionary. Constants, such as None, are left out."""
    graph_module = graphs.copy_graph_module(program.graph_module)
    output: Any = graph_module.graph.output_node()
    paths = [path for path, _ in leaves_with_path(skeleton(program.calling.out_spec))]
    kept = [index for index, result in enumerate(output.args[0]) if isinstance(result, Node)]
    if not kept:
        raise ExportError(f"{program.name} returns no tensor, and an .onnx file needs one.")
    names: list[str] = []
    for index in kept:
        name = re.sub(r"\W+", "_", pytree.keystr(paths[index])).strip("_")
        name = name if name[:1].isalpha() else f"output_{name}".rstrip("_")
        names.append(graphs.unused_name(name, {*names, *map(str, program.user_inputs)}))
    output.args = (tuple(output.args[0][index] for index in kept),)
    return replace(
        program,
        graph_module=graph_module,
        output_specs=tuple(program.output_specs[index] for index in kept),
        calling=replace(program.calling, out_spec=pytree.tree_structure(dict.fromkeys(names, 0))),
        exposed=(),
    )


def weights_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write(program: Program, path: Path) -> None:
    """``program`` is from ``with_named_tensors``. Large weights go to ``weights_beside``."""
    from onnxscript import optimizer

    exported = isolated(portable.made_portable(program))
    try:
        with _without_warnings_of_torchvision():
            # Its optimiser takes x + 1e-9 for x.
            result = torch.onnx.export(exported, optimize=False, verbose=False)
    except torch.onnx.errors.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ExportError(
            f"PyTorch cannot translate {program.name} to ONNX ({first_line(cause):.300}). "
            "Rewrite that call with a rule, or save a .pt2."
        ) from error
    assert result is not None
    optimizer.fold_constants(result.model)
    optimizer.remove_unused_nodes(result.model)
    _name_outputs(result.model, list(skeleton(program.calling.out_spec)))
    _name_sizes(result.model.graph, program)
    size = sum(weight.nbytes for weight in program.weights.values())
    result.save(path, external_data=size > _MOST_BYTES_INSIDE)


def _name_outputs(model: Any, names: list[str]) -> None:
    """PyTorch's ``output_names`` would also rename an input that is returned."""
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass

    graph = model.graph
    for index, (name, value) in enumerate(zip(names, list(graph.outputs), strict=True)):
        named = onnx_ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(onnx_ir.node("Identity", [value], outputs=[named]))
        graph.outputs[index] = named
    NameFixPass()(model)


def _name_sizes(graph: Any, program: Program) -> None:
    """By the user's ``Dim``s, in place of PyTorch's symbols."""
    env = shims.fake_mode_of(program.graph).shape_env
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.shape is not None and not value.shape.is_static():
            sizes = (getattr(size, "value", size) for size in value.shape)
            named = [shims.with_dim_names(n, env) if isinstance(n, str) else n for n in sizes]
            value.shape = type(value.shape)(named)


@contextmanager
def _without_warnings_of_torchvision() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger = logging.getLogger(shims.ONNX_REGISTRY_LOGGER)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
