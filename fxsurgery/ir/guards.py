"""What tracing assumed about the inputs' sizes besides their ranges, such as an even length.

A guard is Python text over the flat user inputs: ``inputs[0].size()[1] % 2 == 0``. PyTorch spells
it with the model's parameter names instead, as ``L['x'].size()[1] % 2 == 0``.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from fxsurgery.errors import SurgeryWarning
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.calling import Calling, skeleton
from fxsurgery.ir.paths import leaves_with_path
from fxsurgery.ir.shims import pytree


def of_exported(exported: ExportedProgram, calling: Calling) -> tuple[str, ...]:
    """A loaded program has only the text of its guards, and no record of its tracing."""
    guards = shims.guards_of(exported)
    if not guards:
        return ()
    paths = _paths(calling)
    spellings = [(re.escape(f"L[{name!r}]{rest}"), i) for i, (name, rest) in enumerate(paths)]
    for index, (name, rest) in enumerate(paths):
        spellings.append((re.escape(f"L['flat_args'][{index}]"), index))
        stem, _, number = name.rpartition("_")
        spellings.append((re.escape(f"L[{stem!r}][{number}]{rest}"), index))  # *args
    for spelling, index in spellings:
        guards = tuple(re.sub(rf"{spelling}(?!\w)", f"inputs[{index}]", each) for each in guards)
    unknown = [guard for guard in guards if "L[" in guard]
    if not unknown:
        return guards
    given = set(exported.graph_signature.user_inputs)
    inputs = exported.graph.find_nodes(op="placeholder")
    traced = of_traced([n for n in inputs if n.name in given or not nodes.is_tensor(n)])
    if not traced:
        warnings.warn(
            f"The program holds only while {unknown[0]}, which names none of its inputs, so calls "
            "are not checked against that. Capture the model itself to have them checked.",
            SurgeryWarning,
            stacklevel=9,
        )
    return traced or tuple(guard for guard in guards if guard not in unknown)


def of_traced(inputs: Sequence[Node]) -> tuple[str, ...]:
    """The guards that the fake values of a graph's inputs remember."""
    return shims.recorded_guards(_sizes(inputs))


def without_gaps(guards: tuple[str, ...], traced: ExportedProgram) -> tuple[str, ...]:
    """Drop those that ask for the gaps of a sliced example. ``traced`` still has its writes.

    That path copies where another takes a view, which only a write could tell apart.
    """
    given = traced.graph_signature.user_inputs
    inputs = [node for node in traced.graph.find_nodes(op="placeholder") if node.name in given]
    readers = (user for node in inputs for view in nodes.views_of(node) for user in view.users)
    if any(nodes.writes(user) or any(nodes.nested_nodes(user)) for user in readers):
        return guards
    return tuple(
        guard
        for guard in guards
        if ".stride()" not in guard or re.findall(r"[=!<>]=|[<>]|\bnot\b", guard) != ["!="]
    )


def of_declared(inputs: Sequence[Node], ranges: Mapping[Any, Any]) -> list[str]:
    """As guards, what the dynamic sizes were declared to be: in range, and tied to each other."""
    sizes = {name: shims.expression(size) for name, size in _sizes(inputs).items()}
    dynamic = [(name, size) for name, size in sizes.items() if hasattr(size, "free_symbols")]
    spelled: dict[str, str] = {}
    found = []
    for name, size in sorted(dynamic, key=lambda pair: not pair[1].is_Symbol):
        offset, term = size.as_coeff_Add()
        factor, root = term.as_coeff_Mul()
        if all(str(symbol) in spelled for symbol in size.free_symbols):
            found.append(f"{name} == {shims.as_python(size, spelled)}")
            continue
        if root.is_Symbol:
            spelled[str(root)] = name if size == root else f"(({name} - {offset}) // {factor})"
            if factor != 1:
                found.append(f"{name} % {factor} == {offset % factor}")
        limits = ranges.get(size)
        if limits is not None and limits.lower > 2:  # Export lets 0 and 1 through a minimum of 2.
            found.append(f"{name} >= {limits.lower}")
        if limits is not None and limits.upper.is_Integer:
            found.append(f"{name} <= {limits.upper}")
    return found


def _sizes(inputs: Sequence[Node]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for index, value in enumerate(map(nodes.value_of, inputs)):
        if isinstance(value, torch.Tensor):
            sizes |= {f"inputs[{index}].size()[{axis}]": n for axis, n in enumerate(value.shape)}
        else:
            sizes[f"inputs[{index}]"] = value
    return sizes


def for_export(guards: Sequence[str], calling: Calling) -> list[str]:
    paths = _paths(calling) if guards else []
    names = [f"L[{name!r}]{rest}" for name, rest in paths]
    return [with_names(guard, names) for guard in guards]


def with_names(guard: str, names: Sequence[object]) -> str:
    return re.sub(r"\binputs\[(\d+)\]", lambda found: str(names[int(found[1])]), guard)


def first_broken(guards: Iterable[str], inputs: Sequence[Any]) -> str | None:
    """The text is PyTorch's own, or was vetted as arithmetic when its file was opened."""
    for guard in guards:
        try:
            holds = eval(guard, {**shims.GUARD_NAMES, "inputs": inputs})
        except ZeroDivisionError:  # An empty input, for which the traced path has no meaning.
            holds = False
        if not holds:
            return guard
    return None


def _paths(calling: Calling) -> list[tuple[str, str]]:
    """For each flat input: the name of its argument, and the way to it from there."""
    args, kwargs = skeleton(calling.in_spec)
    return [
        (name, pytree.keystr(path))
        for name, argument in zip(calling.names, (*args, *kwargs.values()), strict=True)
        for path, _ in leaves_with_path(argument)
    ]
