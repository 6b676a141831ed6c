"""What several formats need done to a program, or need to be true of it."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from fxsurgery.errors import ExportError
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.calling import Inputs, skeleton
from fxsurgery.ir.paths import leaves_with_path
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree


def children(container: Any) -> list[tuple[Any, Any]]:
    """One level of a nested structure, as pairs of pytree key and value."""
    found = leaves_with_path(container, is_leaf=lambda value: value is not container)
    return [(key, value) for (key,), value in found]


def with_plain_outputs(program: Program, mapping: type = dict) -> Program:
    """Swap output classes for tuples and ``mapping``, so that loading needs no other library."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value
        items = [(key, plain(item)) for key, item in children(value)]
        named = not any(isinstance(key, pytree.SequenceKey) for key, _ in items)
        if isinstance(value, Mapping) or (named and not isinstance(value, tuple | list)):
            kind = dict if type(value) is dict else mapping
            return kind((key.key if hasattr(key, "key") else key.name, v) for key, v in items)
        return (list if isinstance(value, list) else tuple)(item for _, item in items)

    out_spec = pytree.tree_structure(plain(skeleton(program.calling.out_spec)))
    calling = dataclasses.replace(program.calling, out_spec=out_spec)
    return dataclasses.replace(program, calling=calling)


def require_plain_inputs(program: Program) -> None:
    pending = [skeleton(program.calling.in_spec)]
    while pending:
        value = pending.pop()
        if type(value) in (tuple, list, dict, OrderedDict):
            pending += [item for _, item in children(value)]
        elif not isinstance(value, torch.Tensor):
            raise ExportError(
                f"{program.name} takes a {type(value).__name__}, which PyTorch alone does not "
                "know. Capture a wrapper that takes tensors, tuples, lists or dictionaries."
            )


def require_plain_weights(program: Program, purpose: str) -> None:
    for name, weight in program.weights.items():
        target = program.input_specs[name].target
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            raise ExportError(
                f"{purpose} holds plain tensors only, but {target} is a {type(weight).__name__}. "
                "Capture s.exported().run_decompositions({}), which unwraps tensor subclasses, "
                "or save an ordinary .pt2."
            )
        if weight.is_meta:
            raise ExportError(
                f"{purpose} needs values, but {target} is on the meta device. "
                "Replay the steps on the model with its real weights."
            )


def require_resolved_weights(program: Program) -> None:
    """Files hold a tensor's memory, and forget that it is to be conjugated or negated."""
    for name, weight in program.weights.items():
        if isinstance(weight, torch.Tensor) and (weight.is_conj() or weight.is_neg()):
            raise ExportError(
                f"{program.input_specs[name].target} is a lazy view: a file would lose its signs. "
                "Give the model its .resolve_conj().resolve_neg(), and capture it again."
            )


def require_no_fp8(program: Program, target: str) -> None:
    for name, node in program.nodes.items():
        value = nodes.value_of(node)
        if isinstance(value, torch.Tensor) and "float8" in str(value.dtype):
            raise ExportError(
                f"{target} has no FP8, but {name} is {nodes.describe(value)}. "
                "Undo the quantising step, or save an ordinary .pt2 instead."
            )


def example_call(program: Program) -> Inputs:
    """The example inputs, passed as the program's structure has them, however they were given."""
    given = dict(zip(graphs.placeholders(program.graph), program.flat_inputs(), strict=True))
    return pytree.tree_unflatten([given[n] for n in program.user_inputs], program.calling.in_spec)


def isolated(program: Program) -> ExportedProgram:
    """An export with dynamic sizes of its own, so that a compiler cannot narrow the history's."""
    exported = program.exported()
    if program.range_constraints:
        mode = shims.scratch_mode(shims.fake_mode_of(program.graph))
        graphs.rebuild_values(exported.graph_module, mode)
    return exported
