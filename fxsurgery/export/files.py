"""Writing programs to ``.pt2`` files, and converting them to the edge dialect."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fxsurgery.errors import ExportError, first_line
from fxsurgery.ir import edge, nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.pt2 import Outputs
from fxsurgery.ir.shims import pytree


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that becomes ``path`` only if the block finishes."""
    path = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".fxsurgery-", dir=path.parent) as folder:
            yield Path(folder, path.name)
            os.replace(Path(folder, path.name), path)
    except OSError as error:
        raise ExportError(
            f"Cannot write {path}: {error.strerror}. Choose a file in a folder that exists "
            "and has room."
        ) from error


def save_pt2(program: Program, path: str | os.PathLike[str], *, portable: bool = False) -> None:
    if program.dialect.name == "edge":
        raise ExportError(
            "torch.export.load cannot read edge operators. "
            "Use executorch.exir.save(s.exported(), path), or operate on the ATen program."
        )
    exported = with_output_class(program, dict if portable else Outputs).exported()
    with replacing(path) as scratch, open(scratch, "wb") as file:
        try:
            torch.export.save(exported, file)
        except (RuntimeError, TypeError, ValueError) as error:
            cause = first_line(error.__cause__ or error)
            raise ExportError(
                f"PyTorch could not serialise {program.name} ({cause}). "
                "s.module() and s.exported() still work in this process."
            ) from error


def with_output_class(program: Program, mapping: type) -> Program:
    """Swap a library's output classes for ``mapping``, so that loading needs no such library."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            kind = dict if type(value) is dict else mapping
            return kind((key, plain(item)) for key, item in value.items())
        return type(value)(map(plain, value)) if type(value) in (tuple, list) else value

    spec = program.calling.out_spec
    outputs = pytree.tree_unflatten([torch.empty(0)] * spec.num_leaves, spec)
    calling = dataclasses.replace(program.calling, out_spec=pytree.tree_structure(plain(outputs)))
    return dataclasses.replace(program, calling=calling)


def to_edge(program: Program, compile_config: Any = None) -> Any:
    """An ``EdgeProgramManager``. Custom ops stay, as edge ops."""
    exir = edge.exir()
    if program.dialect.name == "edge":
        config = compile_config or program.dialect.config
        config = config or exir.EdgeCompileConfig(_check_ir_validity=False)
        return exir.EdgeProgramManager(
            program.exported(), compile_config=config, preserve_ops=config.preserve_ops
        )
    for name, node in program.nodes.items():
        value = nodes.value_of(node)
        if isinstance(value, torch.Tensor) and "float8" in str(value.dtype):
            raise ExportError(
                f"The edge dialect has no FP8, but {name} is {nodes.describe(value)}. "
                "Undo the quantising step, or save a .pt2 instead."
            )
    try:
        return exir.to_edge(program.exported(), compile_config=compile_config)
    except Exception as error:
        raise ExportError(
            f"ExecuTorch could not lower {program.name} ({first_line(error)}). To skip its "
            "checks pass compile_config=EdgeCompileConfig(_check_ir_validity=False)."
        ) from error
