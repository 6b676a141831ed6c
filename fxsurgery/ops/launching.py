"""An operator checks and plans once for each layout of its operands, and then only launches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsurgery.ir import shims
from fxsurgery.ir.shims import pytree
from fxsurgery.kernels.launch import Launcher, allocator, is_tracing
from fxsurgery.ops.preconditions import OperandError
from fxsurgery.rewrite.patterns.parameters import parameters_of

_MOST_PREPARED = 4096
_PREPARED: dict[tuple[Any, ...], Prepared] = {}


class Prepared(NamedTuple):
    """``container`` is the type that holds the results; None for a single tensor, or for none."""

    allocators: list[Callable[[], Tensor]]
    launcher: Launcher
    container: type | None

    def packed(self, results: list[Tensor]) -> Any:
        return self.container(results) if self.container else next(iter(results), None)


class Kernel:
    """An operator's implementation on CUDA. Calling it takes the operator's arguments."""

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        unfit: Callable[..., str | None],
        outputs: Callable[..., Any],
        prepare: Callable[..., Launcher],
    ) -> None:
        self._name, self._unfit, self._outputs, self._prepare = name, unfit, outputs, prepare
        self._defaults = [p.default for p in inspect.signature(reference).parameters.values()]
        self._places = [i for i, p in enumerate(parameters_of(reference)) if not p.literal]

    def __call__(self, *args: Any) -> Any:
        operands = self.operands(args)
        device = -1 if is_tracing() else operands[0].get_device()
        if device >= 0 and device != shims.current_gpu():
            with torch.cuda.device(device):
                return self(*args)
        prepared = self.prepared(args)
        results = [new() for new in prepared.allocators]
        prepared.launcher(*results, *operands)
        return prepared.packed(results)

    def operands(self, args: Sequence[Any]) -> list[Any]:
        """The tensors among the arguments, with None for one that is absent."""
        given, found = (*args, *self._defaults[len(args) :]), list[Any]()
        for place in self._places:
            each = given[place]
            found += each if isinstance(each, list | tuple) else (each,)
        return found

    def prepared(self, args: Sequence[Any]) -> Prepared:
        if is_tracing():  # Symbolic sizes cannot be keys.
            return self._prepared_anew(args)
        key = (self, *_layouts(args))
        prepared = _PREPARED.get(key)
        if prepared is None:
            if len(_PREPARED) >= _MOST_PREPARED:
                forget_prepared()
            prepared = _PREPARED[key] = self._prepared_anew(args)
        return prepared

    def _prepared_anew(self, args: Sequence[Any]) -> Prepared:
        if reason := self._unfit(*args):
            raise OperandError(f"{self._name} cannot run: {reason}.")
        results = self._outputs(*args)
        tensors = [] if results is None else pytree.tree_leaves(results)
        try:
            launcher = self._prepare(tensors, *args)
        except ImportError as error:
            raise OperandError(
                f"{self._name} cannot run: its kernel does not import ({error}). Install the "
                "Triton that your torch asks for, or undo the step that brought it in."
            ) from error
        container = type(results) if isinstance(results, list | tuple) else None
        return Prepared(list(map(allocator, tensors)), launcher, container)


def forget_prepared() -> None:
    _PREPARED.clear()


def _layouts(args: Sequence[Any]) -> list[Any]:
    """All that checks and launches depend on."""
    return [
        (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 16)
        if isinstance(each, Tensor)
        else (*_layouts(each),)
        if isinstance(each, list | tuple)
        else each
        for each in args
    ]
