"""A program's module that replays its kernels as a CUDA graph."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from fxsurgery.errors import SurgeryError
from fxsurgery.export.module import ProgramModule
from fxsurgery.ir.program import Program
from fxsurgery.measure import replay

_SHAPES_KEPT = 8


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    results: Sequence[Any]


class CudaGraphModule(ProgramModule):
    """Records once for each size of input, and keeps the last few recordings.

    Outputs are copies, so a later call does not overwrite them. They carry no gradient.
    """

    def __init__(self, program: Program) -> None:
        if not torch.cuda.is_available():
            raise SurgeryError("cuda_graph=True needs a CUDA GPU, and there is none. Leave it off.")
        replay.check_recordable(program)
        super().__init__(program)
        self._recordings: OrderedDict[Any, _Recording] = OrderedDict()
        self._given = [index for index, slot in enumerate(self._slots) if slot is None]
        self._held = [index for index, slot in enumerate(self._slots) if slot is not None]
        self._recorded_weights: list[Any] = []

    def _run(self, inputs: list[Any]) -> Sequence[Any]:
        given = self._given
        key = tuple(
            (value.shape, value.device) if isinstance(value, torch.Tensor) else repr(value)
            for value in map(inputs.__getitem__, given)
        )
        # A recording holds the weights' addresses, so a weight that was swapped needs a new one.
        weights = list(map(inputs.__getitem__, self._held))
        if not all(map(operator.is_, weights, self._recorded_weights)):
            self._recordings.clear()
        self._recorded_weights = weights
        if key not in self._recordings:
            self._recordings[key] = self._record(inputs, given)
            if len(self._recordings) > _SHAPES_KEPT:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recording = self._recordings[key]
        with torch.no_grad():
            for index in given:
                if isinstance(inputs[index], torch.Tensor):
                    recording.inputs[index].copy_(inputs[index])
            recording.graph.replay()
            return [_copied(result) for result in recording.results]

    def _record(self, inputs: list[Any], given: Sequence[int]) -> _Recording:
        devices = {
            value.device for value in inputs if isinstance(value, torch.Tensor) and value.dim()
        }
        if len(devices) != 1 or next(iter(devices)).type != "cuda":
            raise SurgeryError(
                "A CUDA graph needs the weights and the inputs on one GPU, but they are on "
                f"{' and '.join(sorted(map(str, devices)))}. Move the module and the inputs there."
            )
        (device,) = devices
        static = list(inputs)
        for index in given:
            if isinstance(inputs[index], torch.Tensor):
                static[index] = inputs[index].detach().to(device, copy=True)
        # The graph is functional, so warming up changes no buffer.
        graph, results = replay.recorded(lambda: self._lifted(*static), device)
        return _Recording(graph, static, results)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._recordings.clear()
        return super()._apply(fn, recurse)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
