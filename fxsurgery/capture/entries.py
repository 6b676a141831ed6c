"""Capture a model's entry points as one bundle."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from fxsurgery.capture import pt2
from fxsurgery.capture.modules import capture, from_exported, opened_with
from fxsurgery.errors import CaptureError, suggestion
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs, as_inputs
from fxsurgery.ir.program import FORWARD, Program


def capture_bundle(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    entries: Mapping[str, Any] | None = None,
) -> Bundle:
    """``entries`` has example inputs by method name, and ``dynamic_shapes`` then goes by it too."""
    if entries is not None:
        _check_entries(entries, has_inputs=args is not None or kwargs is not None)
    if isinstance(model, str | os.PathLike):
        model = _opened(model)
    if isinstance(model, Bundle):
        if entries is None and len(model) == 1:
            return Bundle([capture(model.first, args, kwargs, dynamic_shapes)])
        if args is not None or kwargs is not None:
            raise CaptureError(
                f"{model.first.name} has several entries. Give their example inputs by name: "
                f"entries={{{model.first.entry!r}: (x, ...)}}."
            )
        calls = {name: _call(given) for name, given in (entries or {}).items()}
        programs = (opened_with(model[n], calls.get(n), dynamic_shapes) for n in entries or model)
        return Bundle(programs)
    if entries is None:
        return Bundle([capture(model, args, kwargs, dynamic_shapes)])
    sizes = _sizes_by_entry(dynamic_shapes, entries)
    methods = {name: _method(model, name) for name in entries}
    programs_made = []
    for name, method in methods.items():
        with _refusing_attributes_as_state(name):
            program = capture(method, *_call(entries[name]), sizes.get(name))
        programs_made.append(dataclasses.replace(program, name=type(model).__name__, entry=name))
    return bundled(programs_made)


def bundled(programs: Sequence[Program]) -> Bundle:
    """Programs that were captured apart, over one store. Each keeps the weights that it reads."""
    if len(programs) == 1:
        return Bundle(programs)
    state: dict[str, Any] = {}
    for program in programs:
        written = {id(program.weights[name]) for name in program.state}
        for name, weight in program.weights.items():
            if id(weight) in written:
                state.setdefault(str(program.input_specs[name].target), weight)
    bundle = Bundle([])
    for program in programs:
        weights = {
            name: state.get(str(program.input_specs[name].target), weight)
            for name, weight in program.weights.items()
        }
        program = dataclasses.replace(program, weights=weights, shared_state=frozenset(state))
        bundle = bundle.with_programs([bundle.admitting(program)])
    needed = {entry: _needed(program) for entry, program in bundle.items()}
    # What no entry reads stays with the first, so that the state dict is whole.
    needed[bundle.first.entry] |= {
        id(weight)
        for weight in bundle.first.weights.values()
        if not any(id(weight) in each for each in needed.values())
    }
    return Bundle(
        program.without_weights({n for n, w in program.weights.items() if id(w) not in needed[key]})
        for key, program in bundle.items()
    )


def _needed(program: Program) -> set[int]:
    return {
        id(weight)
        for name, weight in program.weights.items()
        if program.nodes[name].users or name in program.written.values()
    }


def _opened(path: str | os.PathLike[str]) -> Bundle:
    name = os.path.basename(path)
    programs, generation = pt2.load(path)
    return bundled(
        [
            dataclasses.replace(
                from_exported(exported, name=name), entry=entry, generation=generation
            )
            for entry, exported in programs.items()
        ]
    )


def _check_entries(entries: Any, *, has_inputs: bool) -> None:
    if not isinstance(entries, Mapping) or not entries:
        raise CaptureError(
            f"entries={entries!r:.60} must give example inputs for each method, as in "
            '{"encode": (x,), "decode": (z,)}.'
        )
    if has_inputs:
        raise CaptureError(
            'Pass example inputs or entries=, not both. The plain call is entries={"forward": ...}.'
        )


def _call(given: Any) -> Inputs:
    """Arguments, keywords, or the pair of both."""
    is_pair = isinstance(given, tuple) and len(given) == 2
    if is_pair and isinstance(given[0], tuple) and isinstance(given[1], Mapping):
        return as_inputs(*given)
    return as_inputs(given)


def _sizes_by_entry(dynamic_shapes: Any, entries: Mapping[str, Any]) -> Mapping[str, Any]:
    if dynamic_shapes is None:
        return {}
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= entries.keys():
        raise CaptureError(
            f"With entries=, dynamic_shapes goes by entry too: {{{next(iter(entries))!r}: ...}}. "
            f"The entries are {', '.join(entries)}."
        )
    return dynamic_shapes


def _method(model: Any, name: Any) -> Any:
    if not isinstance(model, nn.Module):
        raise CaptureError(
            f"entries= names methods of an nn.Module, and this is a {type(model).__name__}. "
            "Leave it out, or pass the model itself."
        )
    if name == FORWARD:
        return model
    method = getattr(model, name, None) if isinstance(name, str) else None
    if isinstance(method, nn.Module):
        raise CaptureError(
            f"{name} is a submodule, not a method. Capture it alone, or add a method that calls it."
        )
    if not callable(method) or hasattr(nn.Module, name):
        own = [each for each in dir(type(model)) if not hasattr(nn.Module, each)]
        raise CaptureError(
            f"{type(model).__name__} has no method {name!r:.50} of its own."
            + (suggestion(str(name), own) or " Name the methods that compute its results.")
        )
    return method


@contextmanager
def _refusing_attributes_as_state(entry: str) -> Iterator[None]:
    """Export only warns of this. The next entry would read the value from before the capture."""

    def refusal(names: str) -> CaptureError:
        return CaptureError(
            f"{entry} keeps {names} as a plain attribute, which the other entries would not see. "
            "Register it as a buffer, and write it with copy_."
        )

    text = r"The tensor attributes? (.*) (?:was|were) assigned during export"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", text)
            yield
    except CaptureError as error:
        if assigned := re.match(text, str(error.__cause__)):
            raise refusal(assigned[1]) from error.__cause__
        raise
