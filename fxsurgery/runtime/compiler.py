"""Hand what our passes left to Inductor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import compiler_shims, graphs, nodes, shims
from fxsurgery.ir.program import Program

# Inductor's attention patterns fuse a softmax over any axis, and have no switch of their own.
_SETTINGS = {"pattern_matcher": False}
_MOST_VARIANTS = 256


class CompileError(SurgeryError):
    """The compiler failed on a program that may well run without it."""


class Compiled:
    """Compiles at the first call, and again where sizes or the grad mode need other code."""

    def __init__(self, function: Callable[..., Any], program: Program) -> None:
        self._title = program.title
        self._function = torch.compile(function, backend=_inductor, fullgraph=True)
        self._dynamic = {
            place: axes
            for place, node in enumerate(graphs.placeholders(program.graph))
            if nodes.is_tensor(node) and (axes := _dynamic_axes(nodes.value_of(node)))
        }
        places = enumerate(graphs.placeholders(program.graph))
        self._written = [place for place, node in places if node.name in program.written.values()]
        self._too_often, self._failure = compiler_shims.compiler_errors()

    def __call__(self, *values: Any) -> Any:
        results = self._call(values)
        if not self._written:
            return results
        # Inductor drops the copy of a tensor that it updates in place, and returns that tensor.
        memory = {_memory(values[place]) for place in self._written} - {None}
        return tuple(each.clone() if _memory(each) in memory else each for each in results)

    def _call(self, values: Sequence[Any]) -> Any:
        given = list(values)
        for place, axes in self._dynamic.items():
            # The mark is an attribute, so it goes on an alias and not on the caller's tensor.
            tensor = given[place]
            given[place] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
            compiler_shims.mark_dynamic(given[place], axes)
        try:
            try:
                return self._function(*given)
            except self._too_often:
                with compiler_shims.recompile_limit(_MOST_VARIANTS):
                    return self._function(*given)
        except (self._failure, self._too_often) as error:
            cause = getattr(error, "inner_exception", error)
            raise CompileError(
                f"Inductor could not compile {self._title} ({first_line(cause)}). Leave "
                "compile=True off: the module runs without it, with cuda_graph=True too."
            ) from error


def _memory(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else None


def _dynamic_axes(value: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(nodes.shape_of(value)) if not isinstance(size, int)]


def _inductor(graph_module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    compiled = compiler_shims.compile_with_inductor(graph_module, inputs, _SETTINGS)

    def run(*values: Any) -> Any:
        if torch.is_grad_enabled():
            return compiled(*values)
        with shims.below_autograd():  # Or each of our operators would enter Python twice.
            return compiled(*values)

    return run
