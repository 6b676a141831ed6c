"""ExecuTorch's edge dialect. ExecuTorch is imported only when it is needed."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.dialect import Dialect


def exir() -> ModuleType:
    """``executorch.exir``, or an error that says how to get it."""
    try:
        return importlib.import_module("executorch.exir")
    except (ImportError, AttributeError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in (
            "executorch",
            "executorch.exir",
        ):
            raise SurgeryError(
                'The edge dialect needs ExecuTorch. In a checkout run: pip install ".[edge]"'
            ) from error
        raise SurgeryError(
            f"ExecuTorch does not import beside torch {torch.__version__} ({first_line(error)}). "
            "Each of its releases fits one torch: 1.2 fits 2.11, and 1.4 fits 2.13."
        ) from error


def is_manager(value: object) -> bool:
    return "executorch.exir" in sys.modules and isinstance(value, exir().EdgeProgramManager)


def holds_edge_ops(graph_module: GraphModule) -> bool:
    return any(nodes.is_edge_op(node.target) for node in graphs.all_nodes(graph_module))


def dialect(config: Any = None) -> Dialect:
    """The edge dialect under an ``EdgeCompileConfig``."""
    skip_dim_order = config is not None and config._skip_dim_order
    return Dialect(
        "edge",
        lowered=True,
        preserved=frozenset(() if config is None else config.preserve_ops),
        convert=functools.partial(_convert, skip_dim_order=skip_dim_order),
        config=config,
    )


def _convert(graph_module: GraphModule, *, skip_dim_order: bool) -> GraphModule:
    """The operator-by-operator part of ``to_edge``, which needs no whole program."""
    from executorch.exir import passes
    from executorch.exir.passes import remove_mixed_type_operators, replace_aten_with_edge_pass

    steps = [
        passes.ReplaceBrokenOpsWithFunctionalOpsPass(),
        passes.ScalarToTensorPass(),
        passes.SymToTensorPass(),
        remove_mixed_type_operators.RemoveMixedTypeOperators(),
        replace_aten_with_edge_pass.OpReplacePass(),
        *([] if skip_dim_order else [passes.MemoryFormatOpsPass()]),
    ]
    for node in graph_module.graph.find_nodes(
        op="call_function", target=torch.ops.aten._unsafe_view.default
    ):
        node.target = torch.ops.aten.view.default
    for step in steps:
        graph_module = step(graph_module).graph_module
    return graph_module
