"""Capture submodules of a model as entries, on the inputs that one run gives them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from fxsurgery.capture import siblings
from fxsurgery.capture.copying import copy_modules
from fxsurgery.capture.entries import bundled
from fxsurgery.capture.modules import capture
from fxsurgery.capture.recording import Recording, record, tensors_by_key, warn_if_cache_matters
from fxsurgery.errors import CaptureError, suggestion
from fxsurgery.ir import shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import FORWARD, Program

_DID_NOT_RUN = "It is not called on the example inputs."


@dataclass(frozen=True)
class Parts:
    """A model, its parts as they were captured, and the reason for each module that was not."""

    model: nn.Module
    captured: Bundle
    left: Mapping[str, str]


def path_of(entry: str) -> str:
    return "" if entry == FORWARD else entry


def capture_parts(model: Any, inputs: Inputs, parts: Any, dynamic_shapes: Any = None) -> Parts:
    """``parts`` is ``"auto"``, a glob or several. ``dynamic_shapes`` goes by glob too."""
    globs = _checked_globs(model, parts)
    _check_sizes(model, dynamic_shapes)
    auto = parts == "auto"

    def wanted(path: str) -> bool:
        return auto or any(fnmatchcase(path, glob) for glob in globs)

    programs, left, written = dict[str, Program](), dict[str, str](), set[str]()
    has_forward = _is_callable(model)
    pending = [""] if auto and has_forward else list(_outermost(model, "", wanted))
    while pending:
        recording = record(model, inputs, pending)
        written |= recording.written
        outcomes = _capture_each(model, recording, dynamic_shapes or {})
        failed = [path for path in pending if not isinstance(outcomes.get(path), Program)]
        for path, outcome in outcomes.items():
            if isinstance(outcome, Program):
                programs[path] = outcome
            elif not auto:
                raise CaptureError(
                    f"{path} cannot be a part. {outcome}\nName smaller parts, or pass parts='auto'."
                ) from outcome
        left |= {path: str(outcomes.get(path, _DID_NOT_RUN)) for path in failed}
        below = (path for parent in failed for path in _outermost(model, parent, wanted))
        pending = [path for path in dict.fromkeys(below) if path not in {*programs, *left}]
    idle = tuple(f"{path}." for path, why in left.items() if why == _DID_NOT_RUN)
    left = {p: why for p, why in left.items() if why != _DID_NOT_RUN or not p.startswith(idle)}
    kept = [
        dataclasses.replace(programs[path], name=type(model).__name__, entry=path or FORWARD)
        for path, _ in model.named_modules()
        if path in programs and not (auto and path and _is_empty(programs[path]))
    ]
    if not kept:
        reasons = [f"{path or 'The model'}: {why}" for path, why in list(left.items())[:3]]
        advice = "Name the submodules that it calls, or move tensor code into one."
        raise CaptureError("\n".join([f"parts={parts!r} gives no part. {advice}", *reasons]))
    if "" not in programs:  # Capture has compared a whole model already.
        warn_if_cache_matters(model, inputs)
    return Parts(model, _with_state(bundled(kept), model, written), left)


def _checked_globs(model: Any, parts: Any) -> Sequence[str]:
    if not isinstance(model, nn.Module):
        raise CaptureError(
            f"parts= names submodules of an nn.Module, and this is a {type(model).__name__}. "
            "Leave it out, or pass the model itself."
        )
    globs = [parts] if isinstance(parts, str) else parts
    if not (isinstance(globs, list | tuple) and globs and all(isinstance(g, str) for g in globs)):
        raise CaptureError(
            f"parts={parts!r:.60} must be 'auto', a glob such as 'layers.*', or a list of globs."
        )
    paths = [path for path, module in model.named_modules() if path and _is_callable(module)]
    for glob in () if parts == "auto" else globs:
        if not any(fnmatchcase(path, glob) for path in paths):
            holds = any(path.startswith(f"{glob}.") for path in paths)
            hint = f" For its members write '{glob}.*'." if holds else suggestion(glob, paths)
            raise CaptureError(f"No submodule with a forward matches {glob!r}.{hint}")
    return globs


def _check_sizes(model: nn.Module, sizes: Any) -> None:
    paths = [path or FORWARD for path, _ in model.named_modules()]
    if sizes is not None and not (
        isinstance(sizes, Mapping)
        and all(any(fnmatchcase(path, str(glob)) for path in paths) for glob in sizes)
    ):
        raise CaptureError(
            "With parts=, dynamic_shapes goes by part, and describes that part's arguments: "
            "{'layers.*': ({0: Dim('rows')},)}."
        )


def _is_callable(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def _is_empty(program: Program) -> bool:
    return not any(node.op == "call_function" for node in program.graph.nodes)


def _outermost(model: nn.Module, parent: str, wanted: Callable[[str], bool]) -> Iterator[str]:
    """A module that has several paths goes by its first."""
    paths = {id(module): path for path, module in model.named_modules()}
    for child in model.get_submodule(parent).children():
        path = paths[id(child)]
        if wanted(path) and _is_callable(child):
            yield path
        elif len(path) > len(parent):
            yield from _outermost(model, path, wanted)


def _capture_each(
    model: nn.Module, recording: Recording, sizes: Mapping[str, Any]
) -> dict[str, Program | CaptureError]:
    outcomes: dict[str, Program | CaptureError] = {}
    groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for path, calls in recording.calls.items():
        if path in recording.obstacles:
            outcomes[path] = CaptureError(recording.obstacles[path])
        else:
            glob = next((glob for glob in sizes if fnmatchcase(path or FORWARD, glob)), "")
            layouts = tuple(map(_strides, calls.values()))
            groups[glob, siblings.structure(model.get_submodule(path))[0], layouts, *calls].append(
                path
            )
    for (glob, *_), paths in groups.items():
        outcomes |= _capture_siblings(model, paths, recording, sizes.get(glob))
    return outcomes


def _strides(call: Inputs) -> Hashable:
    return tuple(each.stride() for each in shims.pytree.tree_leaves(call) if torch.is_tensor(each))


def _capture_siblings(
    model: nn.Module, paths: Sequence[str], recording: Recording, sizes: Any
) -> Iterator[tuple[str, Program | CaptureError]]:
    held = {path: siblings.structure(model.get_submodule(path))[1] for path in paths}
    varying = {key for own in held.values() for key in own if own[key] != held[paths[0]][key]}
    traced: list[tuple[siblings.Attributes, Program | CaptureError]] = []
    for path in paths:
        module, own = model.get_submodule(path), held[path]
        calls = list(recording.calls[path].values())
        outcome = next((done for read, done in traced if read.items() <= own.items()), None)
        if outcome is None:
            twin = _without_own_hooks(module)
            read = siblings.watch(twin, {key: own[key] for key in varying})
            try:
                outcome = capture(twin, *calls[0], _covering(calls) if sizes is None else sizes)
            except CaptureError as error:
                outcome = error
            traced.append((read, outcome))
        if isinstance(outcome, Program):
            program = siblings.placed(outcome, module, path)
            yield path, dataclasses.replace(program, example_inputs=calls[0])
        else:
            yield path, outcome


def _without_own_hooks(module: nn.Module) -> nn.Module:
    """Those go on running in Python, around the part."""
    twin = copy_modules(module)
    twin._forward_hooks.clear()
    twin._forward_pre_hooks.clear()
    return twin


def _covering(calls: Sequence[Inputs]) -> Any:
    """``dynamic_shapes`` for the sizes in which the calls differ."""
    if len(calls) == 1:
        return None
    examples = torch.export.AdditionalInputs()
    for args, kwargs in calls:
        examples.add(args, kwargs)
    return examples


def _with_state(bundle: Bundle, model: nn.Module, written: set[str]) -> Bundle:
    """What Python or another part writes, under any of its keys, is no constant."""
    tensors = tensors_by_key(model)
    written = written | {str(p.input_specs[n].target) for p in bundle.values() for n in p.state}
    changing = {id(tensors[key]) for key in written if key in tensors}
    keys = frozenset(key for key, tensor in tensors.items() if id(tensor) in changing)
    return Bundle(
        dataclasses.replace(program, shared_state=program.shared_state | keys)
        for program in bundle.values()
    )
