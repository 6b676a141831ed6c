"""A program's module that replays its kernels as a CUDA graph."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fxsurgery.errors import SurgeryError
from fxsurgery.export.module import ProgramModule
from fxsurgery.ir.program import Program
from fxsurgery.measure import replay

_SHAPES_KEPT = 8


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    given: list[Any]
    results: Sequence[Any]
    addresses: list[Any]
    kept: list[Any]  # What lies at those addresses, whatever becomes of the module's weights.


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

    def _run(self, given: list[Any]) -> Sequence[Any]:
        key = tuple([(v.shape, v.device) if isinstance(v, Tensor) else repr(v) for v in given])
        if key not in self._recordings:
            self._recordings[key] = self._record(given)
            if len(self._recordings) > _SHAPES_KEPT:
                self._recordings.popitem(last=False)
        recording = self._recordings[key]
        for static, value in zip(recording.given, given, strict=True):
            if isinstance(value, Tensor):
                static.copy_(value.detach() if value.requires_grad else value)
        recording.graph.replay()
        # The graph is functional, so a replay on old weights harms nothing. Looking for them only
        # now hides the time that takes behind the GPU's work.
        if _addresses(self._weights()) != recording.addresses:
            self._recordings.clear()
            return self._run(given)
        self._recordings.move_to_end(key)
        return [v.detach().clone() if isinstance(v, Tensor) else v for v in recording.results]

    def _weights(self) -> list[Any]:
        return [slot[0][slot[1]] for slot in self._slots if slot is not None]

    # Tensors made in inference mode could not be written by a later call outside it.
    @torch.inference_mode(False)
    def _record(self, given: list[Any]) -> _Recording:
        weights = self._weights()
        devices = {v.device for v in (*weights, *given) if isinstance(v, Tensor) and v.dim()}
        if len(devices) != 1 or next(iter(devices)).type != "cuda":
            raise SurgeryError(
                "A CUDA graph needs the weights and the inputs on one GPU, but they are on "
                f"{' and '.join(sorted(map(str, devices)))}. Move the module and the inputs there."
            )
        (device,) = devices
        static = [v.detach().to(device, copy=True) if isinstance(v, Tensor) else v for v in given]
        graph, results = replay.recorded(partial(super()._run, static), device)
        aliases = [weight.detach() for weight in weights if isinstance(weight, Tensor)]
        return _Recording(graph, static, results, _addresses(weights), [*weights, *aliases])

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._recordings.clear()
        return super()._apply(fn, recurse)


def _addresses(weights: Sequence[Any]) -> list[Any]:
    """Assigning to ``.data`` moves a weight's memory, and leaves it the same object."""
    return [
        (each.data_ptr(), each.stride())
        if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
        else id(each)
        for each in weights
    ]
