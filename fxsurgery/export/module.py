"""A program as an ``nn.Module`` that is called like the original model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import graphs
from fxsurgery.ir.calling import in_order
from fxsurgery.ir.interpreter import runnable
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree

_SHAPES_REMEMBERED = 256


class ProgramModule(nn.Module):
    """Holds the weights under their original names, sharing memory with the model.

    Buffers that the program writes are its own copies. ``.to(device)`` moves the graph too.
    """

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.training = False
        self._program = program
        self._calling, self._orders = program.calling, program.input_orders
        self._accepted: set[Any] = set()
        self._lifted, self._lifted_on = runnable(program.graph_module), program.device

        weights = program.private_weights()
        names = [node.name for node in graphs.placeholders(program.graph)]
        self._slots = [
            self._hold(name, weights[name]) if name in weights else None for name in names
        ]
        self._writes = [(index, names.index(name)) for index, name in program.written.items()]
        self._written_inputs = [
            index
            for index, node in enumerate(program.user_inputs)
            if node.name in program.written.values()
        ]
        self._returned = [
            index
            for index, spec in enumerate(program.output_specs)
            if spec.kind == OutputKind.USER_OUTPUT
        ]

    def _hold(self, placeholder: str, weight: Any) -> tuple[dict[str, Any], str]:
        """Register a weight, and say where to find it again quickly: getattr is slow."""
        spec = self._program.input_specs[placeholder]
        *path, name = str(spec.target).split(".")
        owner: nn.Module = self
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, nn.Module().eval())
            owner = owner.get_submodule(part)
        if isinstance(weight, torch.Tensor) and spec.kind != InputKind.PARAMETER:
            owner.register_buffer(name, weight, persistent=bool(spec.persistent))
        else:
            setattr(owner, name, weight)
        tables: list[Any] = [owner._parameters, owner._buffers, vars(owner)]
        return next(table for table in tables if name in table), name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._calling.flatten(args, kwargs)
        if not torch.compiler.is_compiling():
            self._check(given)
        results = self._run([in_order(*pair) for pair in zip(given, self._orders, strict=True)])
        if self._writes:
            inputs = self._with_weights(given)
            with torch.no_grad():
                for result, target in self._writes:
                    inputs[target].copy_(results[result])
        return pytree.tree_unflatten([results[i] for i in self._returned], self._calling.out_spec)

    def _run(self, given: list[Any]) -> Sequence[Any]:
        return self._lifted(*self._with_weights(given))

    def _with_weights(self, given: list[Any]) -> list[Any]:
        remaining = iter(given)
        return [next(remaining) if slot is None else slot[0][slot[1]] for slot in self._slots]

    def _check(self, given: list[Any]) -> None:
        key = tuple((v.shape, v.dtype) if isinstance(v, torch.Tensor) else repr(v) for v in given)
        if key not in self._accepted:
            self._program.check_inputs(given)
            if len(self._accepted) < _SHAPES_REMEMBERED:
                self._accepted.add(key)
        for index in self._written_inputs:
            for other, value in enumerate(given):
                if other != index and _same_memory(given[index], value):
                    names = [node.name for node in self._program.user_inputs]
                    raise SurgeryError(
                        f"The program writes to {names[index]!r}, and {names[other]!r} is the same "
                        "memory, which it was not captured for. Pass a clone for one of them."
                    )

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        for dtype in {tensor.dtype for tensor in (*self.parameters(), *self.buffers())}:
            if fn(torch.empty(0, dtype=dtype, device=self._lifted_on)).dtype != dtype:
                raise SurgeryError(
                    "A captured graph has its dtypes built in, so its module cannot be cast. "
                    "Cast the model, then capture it."
                )
        device = fn(torch.empty(0, device=self._lifted_on)).device
        super()._apply(fn, recurse)
        held = next(iter([*self.parameters(), *self.buffers()]), None)
        device = device if held is None else held.device
        if device != self._lifted_on:
            self._lifted, self._lifted_on = runnable(self._program.graph_module, device), device
        return self


def _same_memory(tensor: torch.Tensor, other: Any) -> bool:
    """Other overlaps are not looked for: slices of one cache may interleave and share nothing."""
    plain = type(tensor) is type(other) is torch.Tensor and other.layout == torch.strided
    return plain and tensor.numel() > 0 and tensor.data_ptr() == other.data_ptr() != 0
