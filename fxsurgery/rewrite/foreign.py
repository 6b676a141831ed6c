"""Apply another library's pass as a step. It works on a copy, and its result is not trusted."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxsurgery.errors import RewriteError, RuleError, SurgeryError, first_line
from fxsurgery.inspection.diff import Diff, diff
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.interpreter import Interpreter
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import Program
from fxsurgery.rewrite.adoption import adopt
from fxsurgery.rewrite.passes import Pass
from fxsurgery.rewrite.patterns.parameters import name_of
from fxsurgery.rewrite.rules import UNFINISHED, Accuracy, Rule, check_accuracy
from fxsurgery.rewrite.step import Site, Step

_PROGRAM_NAMES = ("exported_program", "edge_program", "program", "ep")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_SAMPLED = 512
# Two values this far apart are different quantities, not one quantity rounded differently.
_UNRELATED = 0.1


def is_foreign(action: Any) -> bool:
    """Whether ``action`` is a callable that is neither one of our passes nor a rule."""
    if getattr(action, "__name__", "") == UNFINISHED:
        raise RuleError("This rule has no replacement yet. Use fxs.rule(...) to decorate one.")
    return callable(action) and not isinstance(action, Pass | Rule)


def applied(bundle: Bundle, action: Any, accuracy: Accuracy, entry: str | None) -> Step:
    """The step that applies it to one entry, or to each in turn."""
    parts = []
    for program in bundle.only(entry).values():
        part = apply(program, action, accuracy=accuracy)
        parts.append(dataclasses.replace(part, after=bundle.admitting(part.after)))
        bundle = parts[-1].applied_to(bundle)
    arguments = {**parts[0].arguments, **({} if entry is None else {"entry": entry})}
    name = parts[0].name
    spelled = name if hasattr(action, "__name__") else f"{name}()"
    given = [spelled.replace("<lambda>", "..."), *(f"{k}={v!r}" for k, v in arguments.items())]
    return Step.of(parts, arguments=arguments, code=f"s.apply({', '.join(given)})")


@tracing_lock()
def apply(program: Program, action: Any, *, accuracy: Accuracy = "rounding") -> Step:
    """The step that a pass, its class, or a function of a graph or exported program makes."""
    check_accuracy(accuracy)
    name = name_of(action)
    mode = shims.scratch_mode(shims.fake_mode_of(program.graph))
    marks = _marks(program)
    try:
        result = _run(action, name, program, mode)
    finally:
        _check_untouched(program, marks, name)
    after = adopt(result, program, mode, name)
    compared = diff(program, after)
    sites = [
        Site(name, c.root, c.module, c.before, c.after, c.graph, accuracy, entry=program.entry)
        for c in _by_value(compared, name).changes
        if c.before.outputs
    ]
    arguments = {} if accuracy == "rounding" else {"accuracy": accuracy}
    after = after if compared else program
    return Step(name, program, after, sites=sites, action=action, arguments=arguments)


def _run(action: Any, name: str, program: Program, mode: Any) -> GraphModule | ExportedProgram:
    kind, required = _takes(action)
    if required > 1 or (required == 0 and not isinstance(action, type) and kind is None):
        raise RuleError(
            f"{name} is not a pass: a pass takes one graph or exported program. Bind its other "
            "arguments with a lambda; or, if it is a replacement, decorate it with @fxs.rule."
        )
    whole = kind is ExportedProgram or _is_program_pass(action)
    given: Any = _exported_copy(program, mode) if whole else _graph_copy(program, mode)
    try:
        if isinstance(action, type):
            action, kind = action(given) if required else action(), None
        graph_module = given.graph_module if whole else given
        if kind is ExportedProgram or _is_program_pass(action):
            result = action(given)
        else:
            result = action(graph_module.graph if kind is fx.Graph else graph_module)
    except SurgeryError:
        raise
    except Exception as error:
        raise RewriteError(
            f"{name} raised {first_line(error)}. Nothing has changed. Check that it is meant for "
            f"a lifted graph in the {program.dialect.name} dialect."
        ) from error
    # A pass that reports no change may have made one, so `modified` is not read.
    result = getattr(result, "exported_program", result)
    if isinstance(result, ExportedProgram):
        return result
    result = getattr(result, "graph_module", result)
    if isinstance(result, fx.Graph):
        result = GraphModule(result.owning_module or graph_module, result)
    if result is None or isinstance(result, int | list):
        result = graph_module  # It worked in place, and returned at most a count or its matches.
    if isinstance(result, tuple) and any(isinstance(r, GraphModule | fx.Graph) for r in result):
        raise RewriteError(
            f"{name} returned a tuple. Return the graph alone, or PassResult(graph_module, "
            "modified) from torch.fx.passes.infra.pass_base. Nothing has changed."
        )
    if not isinstance(result, GraphModule):
        raise RewriteError(
            f"{name} returned {result!r:.60}. Return a PassResult, a graph or an exported "
            "program, or None after editing in place. Nothing has changed."
        )
    if not whole:
        return result
    shims.set_graph_module(given, result)
    return given


def _takes(action: Callable[..., Any]) -> tuple[type | None, int]:
    """What the first parameter asks for, by annotation or name, and how many are required."""
    try:
        parameters = list(inspect.signature(action).parameters.values())
    except ValueError:
        return GraphModule, 1
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = sum(p.default is p.empty and p.kind not in variadic for p in parameters)
    if not parameters or (isinstance(action, type) and not required):
        return None, 0
    first = parameters[0]
    annotation = getattr(first.annotation, "__name__", str(first.annotation)).rpartition(".")[2]
    for kind in (ExportedProgram, fx.Graph, GraphModule):
        if annotation == kind.__name__:
            return kind, required
    if first.name in _PROGRAM_NAMES:
        return ExportedProgram, required
    return (fx.Graph if first.name == "graph" else GraphModule), required


def _is_program_pass(action: Any) -> bool:
    base = getattr(sys.modules.get("executorch.exir.pass_base"), "ExportedProgramPassBase", ())
    return issubclass(action if isinstance(action, type) else type(action), base)


def _graph_copy(program: Program, mode: shims.FakeTensorMode) -> GraphModule:
    """A copy with fake values and size symbols of its own, which the pass is free to spoil."""
    graph_module = graphs.copy_graph_module(program.graph_module, lazy=False)
    for node in graphs.all_nodes(graph_module):
        node.meta = {
            key: copy.copy(value) if isinstance(value, dict | list) else value
            for key, value in node.meta.items()
        }
    graphs.rebuild_values(graph_module, mode)
    return graph_module


def _exported_copy(program: Program, mode: shims.FakeTensorMode) -> ExportedProgram:
    """The weights are copied for the length of the pass; those it leaves alone are shared again."""
    return dataclasses.replace(
        program,
        graph_module=_graph_copy(program, mode),
        weights=copy.deepcopy(dict(program.weights)),
        example_inputs=copy.deepcopy(program.example_inputs),
    ).exported()


def _marks(program: Program) -> dict[str, Any]:
    """Enough of each weight to notice a write, even one through ``.data``."""

    def mark(weight: torch.Tensor) -> Any:
        if weight.is_meta or type(weight.data) is not torch.Tensor or weight.is_sparse:
            return nodes.type_of(weight)
        kind = _INTEGERS.get(weight.element_size(), torch.int64)
        total = weight.detach().contiguous().flatten().view(kind).sum(dtype=kind).item()
        return nodes.type_of(weight), total, shims.write_count(weight)

    return {name: mark(w) for name, w in program.weights.items() if isinstance(w, torch.Tensor)}


def _check_untouched(program: Program, marks: Mapping[str, Any], name: str) -> None:
    for weight, mark in _marks(program).items():
        if mark != marks[weight]:
            raise RewriteError(
                f"{name} wrote to the weight {program.input_specs[weight].target}, which the model "
                "and every step share, and undo cannot restore it. Load the model again. Then pass "
                "a function that takes `exported_program`: it gets weights of its own."
            )


class _Sampler(Interpreter):
    """Keeps a few evenly spread elements of each value."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[Node, torch.Tensor] = {}

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        value = values[node]
        if node.op == "call_function" and isinstance(value, torch.Tensor):
            stride = value.numel() // _SAMPLED | 1
            sample = value.flatten()[::stride].to("cpu", torch.complex128, copy=True)
            self.samples[node] = sample.nan_to_num(0.0, 0.0, 0.0)


def _by_value(compared: Diff, name: str) -> Diff:
    """Join changes that are right only together, such as a scale moved across a product.

    The nodes between them look unchanged but hold other values. If the outputs differ as well,
    the pass is wrong, and the changes stay apart so that verification can say which one is.
    """
    before = compared.before
    several = sum(bool(change.before.outputs) for change in compared.changes) > 1
    if not several or before.example_inputs is None:
        return compared
    if any(getattr(value, "is_meta", False) for value in before.flat_inputs()):
        return compared
    if any(map(nodes.is_collective, (*before.names, *compared.after.names))):
        return compared  # The other ranks are not waiting for this run.
    sampler = _Sampler()
    for program in (before, compared.after):
        devices = [program.device] if program.device.type == "cuda" else []
        try:
            with torch.no_grad(), torch.random.fork_rng(devices):
                sampler.run(program.graph_module, program.flat_inputs())
        except Exception as error:
            when = "before" if program is before else "after"
            raise RewriteError(
                f"The program does not run on its example inputs {when} {name} "
                f"({first_line(error)}), so the step cannot be recorded. Nothing has changed."
            ) from error

    def differ(old: Node, new: Node) -> bool:
        a, b = sampler.samples.get(old), sampler.samples.get(new)
        if a is None or b is None:
            return False
        return a.shape != b.shape or bool((a - b).norm() > _UNRELATED * a.norm())

    outputs = (program.graph.output_node().all_input_nodes for program in (before, compared.after))
    if any(map(differ, *outputs)):
        return compared
    paired: dict[Node, Node] = {}
    for old in before.names:
        new = compared.paired.get(old)
        # What comes out of a call with several results is only as good as what went in.
        if new is not None and not any(
            differ(reader, compared.paired.get(reader, reader))
            for reader in (old.users if isinstance(nodes.value_of(old), tuple | list) else [old])
        ):
            paired[old] = new
    return Diff(before, compared.after, paired)
