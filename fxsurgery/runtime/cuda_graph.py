"""Record a lowered program's kernels as a CUDA graph, and replay them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.program import Program
from fxsurgery.runtime import uploads

_SHAPES_KEPT = 8
_WARM_UPS = 2


class RecordingError(SurgeryError):
    """A program that may well run cannot be a CUDA graph."""


def check_recordable(program: Program, device: torch.device) -> None:
    """Refuse a program with work on the host, which a recording would freeze."""
    for name, node in program.nodes.items():
        if nodes.op_name(node) in ("cond", "while_loop") or node.meta.get("unbacked_bindings"):
            raise SurgeryError(
                f"{name} makes the host wait for a value on the GPU, so the program cannot be a "
                "CUDA graph. Leave cuda_graph off."
            )
        stays_on_the_cpu = device == program.device and device.type == "cuda"
        on_the_cpu = stays_on_the_cpu and nodes.is_tensor(node) and nodes.value_of(node).is_cpu
        if on_the_cpu and (nodes.is_used_draw(node) or name in program.state):
            raise SurgeryError(
                f"{name} changes on the CPU from call to call, which a CUDA graph would freeze. "
                "Make it on the GPU in the model, or leave cuda_graph off."
            )


def recorded(
    call: Callable[[], Any], device: torch.device, written: Sequence[Tensor] = ()
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of the call's kernels, and the outputs that each replay overwrites.

    The tensors that the call writes are afterwards as they were.
    """
    with torch.cuda.device(device), torch.no_grad():
        side, saved = torch.cuda.Stream(), [tensor.clone() for tensor in written]
        side.wait_stream(torch.cuda.current_stream())
        # Compiling kernels and creating library handles cannot happen while recording.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                try:
                    call()
                finally:
                    for tensor, value in zip(written, saved, strict=True):
                        tensor.copy_(value)
                    side.synchronize()
            del saved
            torch.cuda.empty_cache()
            return _captured(call, device)


def _captured(call: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        outputs = call()
    except BaseException as error:
        _abandon(graph, pool, device)
        if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
            raise
        raise RecordingError(
            f"The program cannot be recorded as a CUDA graph ({first_line(error)}). "
            "Leave cuda_graph off."
        ) from error
    graph.capture_end()
    return graph, outputs


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:  # It repeats the error that is being reported, and cleans nothing up.
        with suppress(RuntimeError):  # Some releases have done this much.
            shims.end_failed_capture(device.index, pool)
        # The generator believes that it is being recorded until a recording ends well.
        other = torch.cuda.CUDAGraph()
        other.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        other.capture_end()


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[int, Tensor]
    results: Sequence[Any]
    addresses: list[Any]
    kept: list[Any]  # What lies at those addresses, whatever becomes of the module's weights.


class Replayed:
    """Called like the lowered program. Records once for each size of input, and keeps a few.

    Outputs are copies, so a later call does not overwrite them. They carry no gradient.
    """

    def __init__(self, run: Callable[..., Sequence[Any]], program: Program) -> None:
        self._run, self._program = run, program
        names = [node.name for node in graphs.placeholders(program.graph)]
        self._given = [place for place, name in enumerate(names) if name not in program.weights]
        self._weights = [place for place, name in enumerate(names) if name in program.weights]
        self._on_the_cpu = {
            place
            for place in (self._weights if program.device.type == "cuda" else ())
            if getattr(nodes.value_of(program.nodes[names[place]]), "is_cpu", False)
        }
        self._written = [names.index(name) for name in program.written.values()]
        self._written_inputs = [place for place in self._written if place in self._given]
        self._recordings: OrderedDict[Any, Recording] = OrderedDict()

    def __deepcopy__(self, memo: Any) -> Replayed:
        return Replayed(self._run, self._program)

    def __call__(self, *values: Any) -> Sequence[Any]:
        given = [values[place] for place in self._given]
        key = tuple([(v.shape, v.device) if isinstance(v, Tensor) else repr(v) for v in given])
        if key not in self._recordings:
            self._recordings[key] = self._record(values)
            if len(self._recordings) > _SHAPES_KEPT:
                self._recordings.popitem(last=False)
        recording = self._recordings[key]
        # Without writes, a replay on old weights harms nothing. Looking for them only afterwards
        # hides the time that takes behind the GPU's work.
        if not self._written:
            self._replay(recording, values)
        if self._addresses(values) != recording.addresses:
            self._recordings.clear()
            return self(*values)
        if self._written:
            self._replay(recording, values)
        self._recordings.move_to_end(key)
        return [v.clone() if isinstance(v, Tensor) else v for v in recording.results]

    def latest(self) -> Recording:
        """That of the last call, to replay without copies while no weight moves."""
        return next(reversed(self._recordings.values()))

    def _replay(self, recording: Recording, values: Sequence[Any]) -> None:
        with torch.no_grad():
            for place, static in recording.inputs.items():
                static.copy_(values[place])
            recording.graph.replay()
            for place in self._written_inputs:
                values[place].copy_(recording.inputs[place])

    def _addresses(self, values: Sequence[Any]) -> list[Any]:
        """Assigning to ``.data`` moves a weight. Of one on the CPU, the value is recorded."""
        return [
            ((each.data_ptr(), each.stride()) if each.is_cuda else repr(each.tolist()))
            if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
            else id(each)
            for each in map(values.__getitem__, self._weights)
        ]

    # Tensors made in inference mode could not be written by a later call outside it.
    @torch.inference_mode(False)
    def _record(self, values: Sequence[Any]) -> Recording:
        placed = (value for place, value in enumerate(values) if place not in self._on_the_cpu)
        devices = {v.device for v in placed if isinstance(v, Tensor) and (v.dim() or v.is_cuda)}
        if len(devices) != 1 or next(iter(devices)).type != "cuda":
            raise SurgeryError(
                "A CUDA graph needs the weights and the inputs on one GPU, but they are on "
                f"{' and '.join(sorted(map(str, devices)))}. Move the module and the inputs there."
            )
        (device,) = devices
        check_recordable(self._program, device)
        inputs = {
            place: values[place].detach().to(device, copy=True)
            for place in self._given
            if isinstance(values[place], Tensor)
        }
        static = [inputs.get(place, value) for place, value in enumerate(values)]
        written = [static[place] for place in self._written]
        uploaded: list[Tensor] = []

        def call() -> Any:
            if not torch.cuda.is_current_stream_capturing():
                uploaded.clear()
            with uploads.kept_in(uploaded):
                return self._run(*static)

        graph, outputs = recorded(call, device, written)
        results = [v.detach() if isinstance(v, Tensor) else v for v in outputs]
        weights = [values[place] for place in self._weights]
        aliases = [weight.detach() for weight in weights if isinstance(weight, Tensor)]
        kept = [*weights, *aliases, *uploaded]
        return Recording(graph, inputs, results, self._addresses(values), kept)
