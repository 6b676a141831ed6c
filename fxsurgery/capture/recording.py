"""Run a model once, and note how some of its submodules are called."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxsurgery.capture.agreement import between_calls
from fxsurgery.capture.copying import copy_modules
from fxsurgery.capture.decoders import drop_caches
from fxsurgery.capture.modules import separate_copies
from fxsurgery.capture.state import Irreversible, undone_afterwards
from fxsurgery.errors import CaptureError, SurgeryWarning, first_line
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.shims import pytree

LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass
class Recording:
    """By path: a call of each kind, and why no graph can stand for the module.

    ``written`` has the state-dict keys that the run changed.
    """

    calls: dict[str, dict[Hashable, Inputs]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


def record(model: nn.Module, inputs: Inputs, paths: Collection[str]) -> Recording:
    """Runs a copy, and undoes what that does to the tensors."""
    twin, found = copy_modules(model), Recording()
    drop_caches(twin, of_root="" not in paths)
    for path in paths:
        _listen(twin.get_submodule(path), path, found)
    before = tensors_by_key(twin)
    counts = {key: shims.write_count(tensor) for key, tensor in before.items()}
    args, kwargs = separate_copies(inputs)
    try:
        with undone_afterwards(twin, _device(twin)), torch.no_grad():
            twin(*args, **kwargs)
            after = tensors_by_key(twin)
            written = {
                key
                for key, tensor in before.items()
                if after.get(key) is not tensor or shims.write_count(tensor) != counts[key]
            }
            # What the listeners hold is about to be put back too.
            calls = {path: dict(kinds) for path, kinds in found.calls.items()}
            return Recording(calls, dict(found.obstacles), written)
    except Irreversible as error:
        raise CaptureError(
            "parts= runs the model once, and this one does what cannot be undone, such as a "
            "collective. Capture its submodules one by one, each with its own inputs."
        ) from error
    except Exception as error:
        raise CaptureError(
            f"parts= runs the model once, and it raised {first_line(error)}. "
            "Pass inputs that it runs on."
        ) from error


def warn_if_cache_matters(model: nn.Module, inputs: Inputs) -> None:
    """Some decoders mask otherwise without a cache, and that is in Python, outside any part."""

    def results(twin: nn.Module) -> Any:
        args, kwargs = separate_copies(inputs)
        with undone_afterwards(twin, _device(twin)), torch.no_grad():
            return pytree.tree_map_only(Tensor, Tensor.clone, twin(*args, **kwargs))

    plain, without = copy_modules(model), copy_modules(model)
    if not drop_caches(without):
        return
    narrow = any(weight.itemsize < 4 for weight in model.parameters())
    if difference := between_calls(lambda: results(without), lambda: results(plain), narrow):
        warnings.warn(
            f"The parts run {type(model).__name__} with use_cache=False, and then {difference} "
            "on the example inputs. Pass use_cache=False if that is meant.",
            SurgeryWarning,
            stacklevel=4,
        )


def _device(model: nn.Module) -> torch.device:
    return next((t.device for t in model.parameters() if t.is_cuda), torch.device("cpu"))


def tensors_by_key(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, the tied ones under each of their keys."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _listen(module: nn.Module, path: str, found: Recording) -> None:
    forward: Callable[..., Any] = module.forward
    ambient = _autocast()

    @functools.wraps(forward)
    def listening(*args: Any, **kwargs: Any) -> Any:
        leaves, spec = pytree.tree_flatten((args, kwargs))
        calls = found.calls.setdefault(path, {})
        if odd := [each for each in leaves if not isinstance(each, (Tensor, *LITERALS))]:
            found.obstacles[path] = f"It is given a {type(odd[0]).__name__}, which no graph takes."
        elif _autocast() != ambient:
            found.obstacles[path] = "It is called inside an autocast block of the model's."
        elif (kind := (str(spec), *map(_kind, leaves))) not in calls:
            calls[kind] = separate_copies((args, kwargs))
        compare_attributes()
        results = forward(*args, **kwargs)
        compare_attributes()
        return results

    def compare_attributes() -> None:
        now = _attributes(module)
        for name in sorted(now.keys() | start.keys()):
            if not _same(start.get(name, []), now.get(name, [])):
                reason = f"The run changes its attribute {name}, which a graph would freeze."
                found.obstacles.setdefault(path, reason)

    module.forward = listening
    start = _attributes(module)


def _autocast() -> list[Any]:
    return [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]


def _kind(leaf: Any) -> Hashable:
    return nodes.type_of(leaf) if isinstance(leaf, Tensor) else repr(leaf)


def _attributes(module: nn.Module) -> dict[str, list[Any]]:
    return {
        f"{path}.{name}".lstrip("."): pytree.tree_leaves(value)
        for path, inner in module.named_modules()
        for name, value in vars(inner).items()
        if name not in OF_EVERY_MODULE
    }


def _same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) and isinstance(a, LITERALS) and a == b)
        for a, b in zip(old, new, strict=True)
    )
