"""``compare``: open both sides, walk them in float64, run them as they are, and make the rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.comparison import opening
from fxsurgery.comparison.as_run import AsRun
from fxsurgery.comparison.landmarks import paired_outputs
from fxsurgery.comparison.report import Comparison, Row
from fxsurgery.comparison.values import Values, distance
from fxsurgery.comparison.walk import Meeting, Walk
from fxsurgery.comparison.weights import Weights
from fxsurgery.errors import SurgeryError
from fxsurgery.history import History
from fxsurgery.ir import graphs, nodes
from fxsurgery.runtime import running


def compare(
    a: Any, b: Any, inputs: Any = None, *, device: running.Device = None, entry: str | None = None
) -> Comparison:
    """Find the first place where ``b`` differs from ``a`` by more than rounding.

    Each is a module, a function, a ``Surgery``, an exported or edge program, or a ``.pt2`` file.
    ``inputs`` are one call's, and may be left out where a side carries its own.
    """
    *programs, call = opening.opened(a, b, inputs, entry)
    chosen = running.choose_device(programs[1], running.choose_device(programs[0], device))
    with running.measuring_on(chosen):
        weights, sides, arguments = Weights(*programs), [], []
        for name, program in zip("ab", programs, strict=True):
            own, floats = opening.arguments(program, running.copied_inputs(call, chosen), name)
            given = dict(zip(graphs.placeholders(program.graph), own, strict=True))
            sides.append(Values(program, given | floats, weights, chosen))
            arguments.append(own)
        rows = _rows(sides[0], sides[1], weights, arguments, chosen)
    result = Comparison(programs[0], programs[1], tuple(rows), tuple(_notes(*sides)))
    for side in (a, b):
        if isinstance(side, History):
            side.last_comparison = result
            side._notify()
    return result


def _rows(
    a: Values, b: Values, weights: Weights, arguments: list[list[Any]], device: torch.device
) -> list[Row]:
    names = paired_outputs(a.outputs, b.outputs)
    if not names:
        raise SurgeryError("One side returns nothing, so there is nothing to compare.")
    results = [(a.outputs[ours], b.outputs[theirs]) for ours, theirs in names.items()]
    outputs = [(x, y) for x, y in results if isinstance(x, Node) and isinstance(y, Node)]
    walk = Walk(a, b, weights)
    walk.run(outputs)

    meetings = _worth_a_row(walk, outputs)
    runs = [
        AsRun(device, a.of, {m.a for m in meetings}),
        AsRun(device, b.of, {m.b for m in meetings}),
    ]
    for run, side, own in zip(runs, (a, b), arguments, strict=True):
        run.run(side.program.graph_module, own)
    rows = [
        Row(m.module, m.reason, m.a, m.b, m.error, distance(runs[0].kept[m.a], runs[1].kept[m.b]))
        for m in meetings
    ]
    for node, reason in _faults(a, runs[0], "a"):
        after = next((i for i, row in enumerate(rows) if row.a and row.a >= node), len(rows))
        rows.insert(after, Row(nodes.module_path(node), reason, node, None))
    for node, reason in _faults(b, runs[1], "b"):
        after = next((i for i, row in enumerate(rows) if row.b and row.b >= node), len(rows))
        path = nodes.module_path(node)
        rows.insert(after, Row(weights.modules.get(path, path), reason, None, node))
    return rows + [Row("", reason, None, None) for reason in _unlike_outputs(a, b, names)]


def _worth_a_row(walk: Walk, outputs: list[tuple[Node, Node]]) -> list[Meeting]:
    """The first difference in each module, and the landmarks and outputs that agree."""
    shown = {*walk.landmarks, *(y for _, y in outputs)}
    agreeing = {y: m for y, m in walk.matches.items() if y in shown or not walk.landmarks}
    differing: dict[Any, Meeting] = {}
    for meeting in walk.differences:
        first = differing.setdefault(meeting.module or meeting.b, meeting)
        differing[meeting.module or meeting.b] = min(first, meeting, key=lambda m: m.b)
    return sorted([*agreeing.values(), *differing.values()], key=lambda m: m.b)


def _faults(side: Values, run: AsRun, name: str) -> Iterator[tuple[Node, str]]:
    for node, problem in run.bad_kernels.items():
        yield node, f"{name}'s kernel for {nodes.op_name(node)} is not its reference: {problem}"
    spoilt = (run.overflows.get(x) for x in side.outputs.values() if isinstance(x, Node))
    for node, misplaced in sorted(set(filter(None, spoilt))):
        kind = nodes.describe(nodes.value_of(node))
        yield node, f"as {name} runs, {nodes.op_name(node)} ({kind}) gives {misplaced}"


def _unlike_outputs(a: Values, b: Values, names: dict[str, str]) -> Iterator[str]:
    for side, label, paired in ((a, "a", names.keys()), (b, "b", names.values())):
        yield from (f"only {label} has {name}" for name in side.outputs if name not in paired)
    for name, other in names.items():
        results = a.outputs[name], b.outputs[other]
        x, y = (s.of[r] if isinstance(r, Node) else r for s, r in zip((a, b), results, strict=True))
        if all(isinstance(result, Node) for result in results):
            tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
            unlike = tensors and x.shape != y.shape and x.numel() == y.numel()
        else:
            unlike = bool(distance(x, y))
        if unlike:
            ours, theirs = (nodes.describe(nodes.value_of(result)) for result in results)
            yield f"{name} is {ours} in a, {theirs} in b"


def _notes(*sides: Values) -> Iterator[str]:
    for name, why in {k: v for side in sides for k, v in side.runner.narrow.items()}.items():
        yield f"{name} did not run in float64 ({why}), so its rounding hides smaller errors."
