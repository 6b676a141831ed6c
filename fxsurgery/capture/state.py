"""Run or trace a model, and leave it as it was: its tensors, its attributes and the generators."""

from __future__ import annotations

import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CellType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.shims import pytree

# From a module to a cache, its layers, one of them and a tensor. Further lies the whole process.
_DEPTH = 5
_CONTAINERS = (dict, list, set, deque)
_EMPTY_CELL = CellType()


class Irreversible(BaseException):
    """The model was about to do what cannot be undone. None of its own handlers may catch this."""


@contextmanager
def undone_afterwards(model: Callable[..., Any], device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        journal = _Journal()
        undo.callback(journal.restore)
        with attributes_restored(model), journal:
            yield


@contextmanager
def attributes_restored(model: Callable[..., Any]) -> Iterator[None]:
    attributes = _Attributes(model)
    try:
        yield
    finally:
        attributes.restore()


def through_buffers(model: nn.Module) -> Callable[[Any], Any] | None:
    """A decorator for ``forward``, if a plain object holds a buffer too, as a static cache does.

    Export would take that second name for a constant. During a call it is the buffer's stand-in.
    """
    tables = [module._buffers for module in model.modules()]
    buffers = {id(value): (table, name) for table in tables for name, value in table.items()}
    own = {id(None), *map(id, tables)}
    aliases = [
        (container, key, value)
        for container, held in _Attributes(model).containers
        if isinstance(held, dict | list) and id(container) not in own
        for key, value in (held.items() if isinstance(held, dict) else enumerate(held))
        if id(value) in buffers and id(value) not in own
    ]

    @contextmanager
    def redirected() -> Iterator[None]:
        try:
            for container, key, value in aliases:
                table, name = buffers[id(value)]
                container[key] = table[name]
            yield
        finally:
            for container, key, value in aliases:
                container[key] = value

    return redirected() if aliases else None


class _Attributes:
    """Shallow copies of what the model holds, such as a counter or a list that it appends to."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool]] = []
        self._cells: list[tuple[Any, Any]] = []
        pending, seen = deque([(model, _DEPTH)]), set()
        while pending:
            value, depth = pending.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                depth = _DEPTH if isinstance(value, nn.Module) else depth - 1
                pending.extend((each, depth) for each in self._note(value) if depth >= 0)

    def _note(self, value: Any) -> Any:
        """Remember one object, and return those that it holds."""
        if isinstance(value, Tensor):
            self._tensors += [(value, value.data, value.is_leaf)] if is_plain(value) else []
        elif isinstance(value, _CONTAINERS):
            kind: Any = next(kind for kind in _CONTAINERS if isinstance(value, kind))
            self.containers.append((value, held := kind(value)))
            return held.values() if kind is dict else held
        elif isinstance(value, tuple):
            return value
        elif inspect.ismethod(value):
            return [value.__self__]
        elif inspect.isfunction(value):
            cells = [cell for cell in value.__closure__ or () if cell != _EMPTY_CELL]
            self._cells += [(cell, cell.cell_contents) for cell in cells]
            named = [value.__globals__.get(name) for name in value.__code__.co_names]
            models = [each for each in named if isinstance(each, nn.Module)]
            return [*(cell.cell_contents for cell in cells), *models]
        elif isinstance(value, nn.Module) or _is_users_object(value):
            return self._note(vars(value))
        return ()

    def restore(self) -> None:
        for container, held in self.containers:
            now, then = (c.items() if isinstance(c, dict) else zip(c) for c in (container, held))
            if len(container) != len(held) or not all(map(_same_objects, now, then)):
                container.clear()
                (container.update if isinstance(held, dict | set) else container.extend)(held)
        for cell, held in self._cells:
            cell.cell_contents = held
        for tensor, data, was_leaf in self._tensors:
            if was_leaf and not tensor.is_leaf and not shims.is_view(tensor):
                tensor.detach_()
            if not tensor.is_set_to(data):
                tensor.data = data


def _same_objects(now: tuple[Any, ...], then: tuple[Any, ...]) -> bool:
    return all(a is b for a, b in zip(now, then, strict=True))


def _is_users_object(value: Any) -> bool:
    library = type(value).__module__.partition(".")[0]
    own = library == "__main__" or library not in (*sys.stdlib_module_names, "torch")
    return own and not isinstance(value, type) and hasattr(value, "__dict__")


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is its own memory, on a real device."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (Tensor, nn.Parameter) and dense and not tensor.is_meta


class _Journal(shims.TorchDispatchMode):
    """Copies memory that existed before the run, just before the first write to it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # ``cond`` and ``flex_attention`` compile their functions, also in eager.

    def __init__(self) -> None:
        super().__init__()
        self._known: set[int] = set()
        self._saved: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, shims.HigherOrderOperator):  # Its functions may write to no operand.
            return op(*args, **kwargs)
        if nodes.reaches_outside(op):
            raise Irreversible
        if nodes.may_write(op) or "batch_norm" in nodes.operator_name(op):
            self._save_written(op, nodes.by_schema(op, args, kwargs))
        result = op(*args, **kwargs)
        if "empty" in nodes.operator_name(op) and is_plain(result):
            result.zero_()  # What is never written must not look like a difference.
        if isinstance(result, Tensor) and is_plain(result):
            given = (each for each in args if isinstance(each, Tensor) and is_plain(each))
            self._known.update({_address(result)} - set(map(_address, given)))
        return result

    def _save_written(self, op: shims.OpOverload, named: dict[str, Any]) -> None:
        for argument in shims.schema(op).arguments:
            if argument.is_write or argument.name.startswith("running_"):
                for tensor in filter(torch.is_tensor, pytree.tree_leaves(named[argument.name])):
                    if tensor.is_meta or shims.is_fake(tensor):  # It has no values to put back.
                        continue
                    if not is_plain(tensor):
                        raise Irreversible
                    if _address(tensor) not in self._known:
                        self._known.add(_address(tensor))
                        storage = tensor.untyped_storage()
                        self._saved.append((storage, storage.clone()))

    def restore(self) -> None:
        for storage, held in self._saved:
            storage[: held.nbytes()].copy_(held)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
