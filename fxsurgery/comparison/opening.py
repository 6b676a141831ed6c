"""Turn what ``compare`` was given into two programs, and one call for both."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from fxsurgery.capture import siblings
from fxsurgery.capture.entries import capture_bundle
from fxsurgery.capture.modules import from_exported
from fxsurgery.errors import CaptureError, SurgeryError, first_line
from fxsurgery.history import History
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs, as_inputs
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree


def opened(a: Any, b: Any, inputs: Any, entry: str | None) -> tuple[Program, Program, Inputs]:
    """Without ``inputs``, the call is the example of a side that has one."""
    given = {"a": a, "b": b}
    programs = {side: _stored(x, side, entry) for side, x in given.items() if not _needs_tracing(x)}
    call = _call(inputs, programs.values())
    dtypes = {side: _float_dtypes(programs.get(side, x)) for side, x in given.items()}
    for side, other in ("ab", "ba"):
        if side not in programs:
            own = _in_dtype_of(call, dtypes[side], dtypes[other])
            programs[side] = _traced(given[side], side, own, entry)
        if random := next(filter(nodes.is_used_draw, programs[side].names), None):
            raise SurgeryError(
                f"{side} draws random numbers at {random.name}, so its values cannot be compared. "
                "Call model.eval(), or make the random numbers an input."
            )
    return _unwrapped(programs["a"], "a"), _unwrapped(programs["b"], "b"), call


def arguments(program: Program, call: Inputs, side: str) -> tuple[list[Any], dict[Node, Any]]:
    """Each placeholder's value in the program's own dtypes, and the float inputs as given."""
    try:
        flat = dict(zip(program.user_inputs, program.calling.flatten(*call), strict=True))
        floats = {n: x for n, x in flat.items() if _is_float(x) and _is_float(nodes.value_of(n))}
        own = flat | {node: x.to(nodes.value_of(node).dtype) for node, x in floats.items()}
        cast = pytree.tree_unflatten(list(own.values()), program.calling.in_spec)
        return program.flat_inputs(cast), floats
    except SurgeryError as error:
        raise SurgeryError(f"{side} cannot take these inputs. {error}") from error


def _needs_tracing(given: Any) -> bool:
    return callable(given) and not isinstance(given, ExportedProgram)


def _traced(given: Any, side: str, call: Inputs, entry: str | None) -> Program:
    try:
        if entry is None:
            return capture_bundle(given, *call).first
        if isinstance(given, nn.Module) and entry in dict(given.named_modules()):
            part = given.get_submodule(entry)
            return siblings.placed(capture_bundle(part, *call).first, part, entry)
        return capture_bundle(given, entries={entry: call}).first
    except CaptureError as error:
        if "parts=" not in str(error):
            raise
        raise CaptureError(
            f"{error}\nTo compare a part, pass Surgery(model, inputs, parts='auto') as {side}, "
            "and the part's path as entry=."
        ) from error


def _unwrapped(program: Program, side: str) -> Program:
    """A quantised weight that is a tensor subclass becomes its codes, scales and arithmetic."""
    if not any(hasattr(weight, "__tensor_flatten__") for weight in program.weights.values()):
        return program
    try:
        return from_exported(program.exported().run_decompositions({}), name=program.name)
    except Exception as error:
        raise SurgeryError(
            f"{side} has weights of a tensor subclass that PyTorch cannot take apart "
            f"({first_line(error)}). Dequantise them first."
        ) from error


def _stored(given: Any, side: str, entry: str | None) -> Program:
    if isinstance(given, str | os.PathLike) and Path(given).suffix in (".onnx", ".pte"):
        raise SurgeryError(
            f"compare reads .pt2 files, and {side} is {given}. To check a file for another "
            "runtime against its program, write it with s.save(path, check=True)."
        )
    if isinstance(given, History):
        given = given.entries
    bundle = Bundle.of(given) if isinstance(given, Program | Bundle) else capture_bundle(given)
    if len(bundle) > 1 and entry is None:
        raise SurgeryError(
            f"{side} has several entries: {', '.join(bundle)}. "
            f"Choose one with entry={bundle.first.entry!r}."
        )
    return bundle.only(entry).first


def _call(inputs: Any, programs: Iterable[Program]) -> Inputs:
    programs = list(programs)
    if inputs is None:
        for program in programs:
            if program.example_inputs is not None:
                return program.example_inputs
        raise SurgeryError("Neither side carries example inputs. Pass them: inputs=(x, ...).")
    if isinstance(inputs, list) and any(isinstance(x, tuple | Mapping) for x in inputs):
        raise SurgeryError(
            "compare takes the inputs of one call. Call it once for each in the list."
        )
    args, kwargs = as_inputs(inputs)
    is_pair = len(args) == 2 and isinstance(args[0], tuple) and isinstance(args[1], Mapping)
    return as_inputs(*args) if is_pair else (args, kwargs)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def _float_dtypes(side: Any) -> list[torch.dtype]:
    """Of the weights, the largest one's first."""
    weights: Iterable[Any] = ()
    if isinstance(side, Program):
        weights = (w for w in side.weights.values() if isinstance(w, nn.Parameter))
    elif isinstance(side, nn.Module):
        weights = side.parameters()
    return [weight.dtype for weight in sorted(filter(_is_float, weights), key=lambda w: -w.numel())]


def _in_dtype_of(call: Inputs, own: list[torch.dtype], other: list[torch.dtype]) -> Inputs:
    """Inputs in the other side's dtype were meant for that side."""
    if not own or not other:
        return call
    cast: Inputs = pytree.tree_map_only(
        Tensor, lambda x: x.to(own[0]) if x.dtype == other[0] else x, call
    )
    return cast
