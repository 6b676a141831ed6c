"""How a call to the model becomes the flat inputs of its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir.shims import pytree

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def as_inputs(args: Any, kwargs: Mapping[str, Any] | None = None) -> Inputs:
    """Take a bare tensor or a tokenizer's output where a tuple of arguments is expected."""
    if isinstance(args, Mapping):
        return (), {**args, **(kwargs or {})}
    if isinstance(args, torch.Tensor):
        args = (args,)
    if args is not None and not isinstance(args, tuple | list):
        raise SurgeryError(
            f"Inputs must be a tuple of the model's arguments, not {type(args).__name__}. "
            "For a single argument write (value,)."
        )
    return tuple(args or ()), dict(kwargs or {})


def in_order(value: Any, order: tuple[int, ...] | None) -> Any:
    """The tensor with its axes in that order in memory. It is copied only if they are not."""
    if order is None:
        return value
    axes = tuple(range(len(order)))
    if order == axes:
        return value.contiguous()
    permuted = value.permute(order)
    return value if permuted.is_contiguous() else permuted.contiguous().movedim(axes, order)


def skeleton(spec: pytree.TreeSpec) -> Any:
    """The structure, with tensors as leaves: some libraries' classes take nothing else."""
    return pytree.tree_unflatten([torch.empty(0)] * spec.num_leaves, spec)


@dataclass(frozen=True)
class Calling:
    """The structure of a program's inputs and outputs.

    ``parameters`` are the model's positional parameters, so that an input captured by position
    can be passed by name and the reverse. ``fixed`` holds the values of those not captured.
    """

    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    positional: int
    keywords: tuple[str, ...]
    parameters: tuple[str, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    is_flat: bool = False  # No argument is a container.

    @classmethod
    def of(
        cls,
        in_spec: pytree.TreeSpec,
        out_spec: pytree.TreeSpec,
        parameters: Sequence[str] = (),
        fixed: Mapping[str, Any] | None = None,
    ) -> Calling:
        args, kwargs = in_spec.children()
        is_flat = all(each.is_leaf() for each in (*args.children(), *kwargs.children()))
        names = args.num_children, tuple(kwargs.context), tuple(parameters)
        return cls(in_spec, out_spec, *names, fixed or {}, is_flat)

    @property
    def names(self) -> list[str]:
        """The names of the captured arguments."""
        known = self.parameters[: self.positional]
        unnamed = (f"args_{index}" for index in range(len(known), self.positional))
        return [*known, *unnamed, *self.keywords]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if self.is_flat and len(args) == self.positional and tuple(kwargs) == self.keywords:
            return [*args, *kwargs.values()]  # The GPU waits for this, so the usual call is quick.
        names = self.names
        positions = [*names[: self.positional], *self.parameters[self.positional :]]
        if len(args) > len(positions):
            raise self._mismatch(f"{len(args)} positional arguments are too many")
        given = {positions[index]: value for index, value in enumerate(args)}
        for name, value in kwargs.items():
            if name in given:
                raise self._mismatch(f"{name!r} was given twice")
            given[name] = value
        for name in names:
            if name not in given:
                raise self._mismatch(f"{name!r} is missing")
        for name, value in given.items():
            if name not in names and not self._is_fixed_to(name, value):
                raise self._mismatch(f"{name!r} was not among the example inputs")
        ordered = tuple(given[name] for name in names[: self.positional])
        try:
            return self.in_spec.flatten_up_to((ordered, {k: given[k] for k in self.keywords}))
        except ValueError as error:
            raise self._mismatch(f"their nesting differs ({first_line(error)})") from error

    def _is_fixed_to(self, name: str, value: Any) -> bool:
        plain = value is None or isinstance(value, bool | int | float | str)
        return plain and name in self.fixed and self.fixed[name] == value

    def _mismatch(self, problem: str) -> SurgeryError:
        return SurgeryError(
            f"The inputs do not fit the program: {problem}. It takes ({', '.join(self.names)}); "
            "to call it another way, capture the model again with such example inputs."
        )
