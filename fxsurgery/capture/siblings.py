"""Submodules of one structure, such as a model's layers, are traced once."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch.export.graph_signature import InputKind

from fxsurgery.capture.recording import LITERALS, OF_EVERY_MODULE, tensors_by_key
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.program import Program

Attributes = dict[tuple[str, str], Hashable]  # By module path and name.


def structure(module: nn.Module) -> tuple[Hashable, Attributes]:
    """All that tracing can read of a module but its weights' values: the tree, and attributes.

    Layers differ in attributes, such as their index, that they seldom read.
    """
    places = {id(inner): path for path, inner in module.named_modules()}
    places |= {id(tensor): key for key, tensor in tensors_by_key(module).items()}

    def described(value: Any) -> Any:
        if id(value) in places and isinstance(value, Tensor):
            layout = nodes.layout_of(value), value.requires_grad
            plain = type(value) in (Tensor, nn.Parameter)
            return places[id(value)], type(value), nodes.type_of(value), layout, plain or id(value)
        if id(value) in places:
            return nn.Module, places[id(value)]
        if isinstance(value, LITERALS):
            return repr(value)
        if isinstance(value, dict):
            return type(value), *((key, described(held)) for key, held in value.items())
        if isinstance(value, list | tuple | set):
            return type(value), *map(described, value)
        if isinstance(value, nn.Module):  # Held outside the tree, as transformers holds kernels.
            places[id(value)] = f"#{len(places)}"
            return type(value), described(vars(value))
        if inspect.ismethod(value):
            return value.__func__, described(value.__self__)
        return id(value)

    tree: list[Any] = []
    attributes: Attributes = {}
    for path, inner in module.named_modules():
        tree.append((type(inner), *vars(inner)))
        for name, value in vars(inner).items():
            if name in OF_EVERY_MODULE:
                tree.append(described(value))
            else:
                attributes[path, name] = described(value)
    return tuple(tree), attributes


def watch(module: nn.Module, watched: Attributes) -> Attributes:
    """From now on, the result gains each watched attribute that is read. ``module`` is a copy."""
    read: Attributes = {}

    def noting(path: str, name: str) -> property:
        def get(owner: nn.Module) -> Any:
            read[path, name] = watched[path, name]
            return vars(owner)[name]

        return property(get, lambda owner, value: vars(owner).__setitem__(name, value))

    for path, inner in module.named_modules():
        if members := {name: noting(path, name) for at, name in watched if at == path}:
            kind = type(inner)
            names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            inner.__class__ = type(kind.__name__, (kind,), {**members, **names})
    return read


def placed(program: Program, module: nn.Module, path: str) -> Program:
    """The program with the weights of ``module``, and with keys and paths as the model has them."""

    def within(inner: str) -> str:
        return f"{path}.{inner}".strip(".")

    def moved(spec: Any) -> Any:
        stored = spec.target is not None and spec.kind.name != "USER_INPUT_MUTATION"
        return dataclasses.replace(spec, target=within(spec.target)) if stored else spec

    own, weights = tensors_by_key(module), dict(program.weights)
    for name, spec in program.input_specs.items():
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            weights[name] = own[str(spec.target)]
    graph_module = graphs.copy_graph_module(program.graph_module)
    for node in graphs.all_nodes(graph_module):
        if calls := nodes.module_calls(node):
            stack = {f"{path}:{key}": (within(at), kind) for key, (at, kind) in calls.items()}
            node.meta["nn_module_stack"] = stack
    program = dataclasses.replace(
        program,
        graph_module=graph_module,
        input_specs={name: moved(spec) for name, spec in program.input_specs.items()},
        output_specs=tuple(map(moved, program.output_specs)),
        weights=weights,
    )
    # Running the model afterwards must not change the state that the program starts from.
    return dataclasses.replace(program, weights={**program.private_weights(), **program.constants})
