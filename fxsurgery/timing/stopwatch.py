"""Time the modules of programs in turn, so that drifting clocks affect all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import graphs
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import Program
from fxsurgery.progress import checkpoint, progress
from fxsurgery.runtime import running
from fxsurgery.runtime.compiler import CompileError
from fxsurgery.runtime.cuda_graph import RecordingError, check_recordable
from fxsurgery.runtime.module import ProgramModule

_WARM_UPS = 2
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 31
_MS_PER_PROGRAM = 700.0
_SMALLEST_CHANGE = 1.02
_DEVIATIONS = 1.96


@dataclass(frozen=True, repr=False)
class Timing:
    """Milliseconds for one call: each round's, their median, and the quartiles around it."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def low(self) -> float:
        return statistics.quantiles(self.samples, method="inclusive")[0]

    @property
    def high(self) -> float:
        return statistics.quantiles(self.samples, method="inclusive")[2]

    @property
    def spread(self) -> float:
        return self.high - self.low

    def slower_than(self, other: Timing) -> bool:
        """By more than 2%, and in more pairs of samples than chance explains (Mann-Whitney)."""
        mine, theirs = len(self.samples), len(other.samples)
        lead = sum((a > b) - (a < b) for a in self.samples for b in other.samples) / 2
        deviation = (mine * theirs * (mine + theirs + 1) / 12) ** 0.5
        return lead > _DEVIATIONS * deviation and self.median > _SMALLEST_CHANGE * other.median

    def faster_than(self, other: Timing) -> bool:
        return other.slower_than(self)

    def __repr__(self) -> str:
        return f"{self.median:.4g} ms ± {self.spread / 2:.2g}"


class Form(NamedTuple):
    """How a module runs, as ``module()`` takes it."""

    compile: bool | frozenset[str] = False  # All entries, or some.
    cuda_graph: bool = False

    def check(self, bundle: Bundle, device: torch.device) -> None:
        if self.cuda_graph and device.type != "cuda":
            raise SurgeryError(f"cuda_graph=True needs a CUDA GPU, not {device}. Leave it off.")
        for program in bundle.values() if self.cuda_graph else ():
            check_recordable(program, device)

    def __str__(self) -> str:
        """What follows the name of a device."""
        return ", compiled" * bool(self.compile) + ", replayed as a CUDA graph" * self.cuda_graph


PLAIN = Form()


class Call:
    """One entry of the module that ships, on its inputs. ``reset`` undoes what a call wrote."""

    def __init__(self, module: ProgramModule, program: Program, inputs: Inputs) -> None:
        self.entry = module._entries[program.entry]
        self.args, self.kwargs = running.copied_inputs(inputs, self.entry.device)
        self.values = self.entry.values(program.calling.flatten(self.args, self.kwargs))
        places = {node.name: i for i, node in enumerate(graphs.placeholders(program.graph))}
        written = [self.values[places[name]] for name in program.written.values()]
        self._saved = [(tensor, tensor.detach().clone()) for tensor in written]

    def __call__(self) -> Any:
        return self.entry.call(*self.args, **self.kwargs)

    def reset(self) -> None:
        for tensor, value in self._saved:
            tensor.detach().copy_(value)


@dataclass
class Stateless:
    """Any other call to time, which leaves nothing to reset."""

    function: Callable[[], Any]

    def __call__(self) -> Any:
        return self.function()

    def reset(self) -> None:
        pass


def module_on(
    bundle: Bundle, form: Form, device: torch.device, placed: dict[Any, Tensor], **options: Any
) -> ProgramModule:
    """The module on a device. Modules share their weights there through ``placed``."""
    module = ProgramModule(bundle, **form._asdict(), **options)
    if all(program.device == device for program in bundle.values()):
        return module
    constants = (weight for program in bundle.values() for weight in program.constants.values())
    shared = set(map(_memory, constants)) - {None}

    def move(tensor: Tensor) -> Tensor:
        if (key := _memory(tensor)) not in shared:
            return tensor.to(device)
        if key not in placed:
            placed[key] = tensor.detach().to(device)
        return placed[key]

    return module._apply(move)


def _memory(weight: Any) -> Any:
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided
    return (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype) if plain else None


def time_programs(
    variants: Sequence[tuple[Bundle, Form]], inputs: Mapping[str, Inputs], device: torch.device
) -> list[Timing]:
    """A call of each entry of each module, the host's time included."""
    with running.measuring_on(device):
        placed: dict[Any, Tensor] = {}
        rounds = []
        for bundle, form in variants:
            module = module_on(bundle, form, device, placed)
            rounds.append([Call(module, bundle[name], call) for name, call in inputs.items()])
        return time_calls(rounds, device)


def one_input_set(program: Program, inputs: Any) -> Inputs:
    first, *others = running.input_sets(program, inputs)
    if others:
        raise SurgeryError("Timing takes one set of inputs. Pass a tuple, not a list of several.")
    return first


def time_calls(groups: Sequence[Sequence[Call | Stateless]], device: torch.device) -> list[Timing]:
    """The time of each group, whose calls are made one after another."""
    with progress("warm up", len(groups)) as advance:
        slowest = 0.0
        for group in groups:
            slowest = max(slowest, warmed_up(group, device))
            advance()
    rounds = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_MS_PER_PROGRAM / (slowest + 1e-6))))
    samples: list[list[float]] = [[] for _ in groups]
    with progress("time", rounds) as advance:
        for start in range(rounds):
            for offset in range(len(groups)):
                index = (start + offset) % len(groups)
                samples[index].append(_total(groups[index], device))
            advance()
    return [Timing(tuple(each)) for each in samples]


def _total(group: Sequence[Call | Stateless], device: torch.device) -> float:
    total = 0.0
    for call in group:
        checkpoint()
        total += _milliseconds(call, device)
        call.reset()  # A position that advances would run off the end of its cache.
    return total


def warmed_up(group: Sequence[Call | Stateless], device: torch.device) -> float:
    try:
        return min(_total(group, device) for _ in range(_WARM_UPS))
    except (torch.OutOfMemoryError, CompileError, RecordingError):
        raise
    except Exception as error:
        raise SurgeryError(
            f"A program does not run on {device} ({first_line(error)}). verify() says where."
        ) from error


def _milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - started)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
