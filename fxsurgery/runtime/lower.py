"""``lower``: what runs for a functional program. Modules, ``profile`` and ``optimize`` use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from fxsurgery.ir import shims
from fxsurgery.ir.interpreter import runnable
from fxsurgery.ir.program import Program
from fxsurgery.kernels.launch import is_profiled
from fxsurgery.ops.registration import is_recording
from fxsurgery.runtime import launches, ranks, uploads, writes
from fxsurgery.runtime.compiler import Compiled

Run = Callable[..., Sequence[Any]]

# A lowered program holds no weight and no state, so modules share it and what it has compiled.
_LOWERED: WeakKeyDictionary[GraphModule, dict[Any, Lowered]] = WeakKeyDictionary()


def lower(
    program: Program, device: torch.device, *, compile: bool = False, group: str | None = None
) -> Lowered:
    """``group`` names the process group of a rank's collectives."""
    made = _LOWERED.setdefault(program.graph_module, {})
    if (key := (device, compile, program.state, group)) not in made:
        made[key] = Lowered(program, device, compile, group)
    return made[key]


class Lowered:
    """Takes a value for each placeholder, writes to those that change, and gives the user outputs.

    ``traceable`` computes new values and then copies them back, and calls each operator through
    the dispatcher. It runs wherever a tracer or autograd must see the work.
    """

    def __init__(
        self, program: Program, device: torch.device, compile: bool, group: str | None
    ) -> None:
        self._device, self._outputs = device, writes.Outputs.of(program)
        self._functional = runnable(program.graph_module, device, unless_on=program.device)
        if group is not None:
            ranks.bind(self._functional, group, device)
        self.traceable: Run = writes.copying_back(self._functional, self._outputs).forward
        self._recordable, forward = self._functional, self.traceable
        if device == program.device and device.type == "cuda":
            self._recordable = uploads.with_uploads(self._functional)
        if self._recordable is not self._functional:
            forward = writes.copying_back(self._recordable, self._outputs).forward
        self._compiled = Compiled(forward, program) if compile else None

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @cached_property
    def in_place(self) -> GraphModule:
        """The graph with its writes made in place, and its nodes under their own names."""
        return writes.in_place(self._recordable, self._outputs)

    @cached_property
    def _direct(self) -> Run:
        return launches.without_dispatcher(self.in_place, self._device)

    def __call__(self, *values: Any) -> Sequence[Any]:
        if shims.is_intercepted():
            return self.traceable(*values)
        if self._compiled is not None:
            return self._compiled(*values)
        is_watched = is_profiled() or is_recording()
        if is_watched or (torch.is_grad_enabled() and shims.any_requires_grad(*values)):
            return self.traceable(*values)
        if self._device.type == "cuda" and self._device.index != shims.current_gpu():
            with torch.cuda.device(self._device):
                return self._direct(*values)
        return self._direct(*values)
