"""Time whole programs in turn, so that drifting clocks affect all alike."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.interpreter import runnable
from fxsurgery.ir.program import Program
from fxsurgery.measure import replay, running
from fxsurgery.progress import progress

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


def time_programs(
    programs: Sequence[Program], inputs: Inputs, device: torch.device, *, replayed: bool = False
) -> list[Timing]:
    """As ``module()`` runs them, the host's time included; or ``replayed`` as CUDA graphs."""
    with running.measuring_on(device):
        placed: dict[int, Tensor] = {}
        calls = [as_call(p, arguments(p, inputs, device, placed), device) for p in programs]
        if not replayed:
            return time_calls(calls, device)
        recordings = [replay.recorded(call, device) for call in calls]
        return time_calls([graph.replay for graph, _ in recordings], device)


def one_input_set(program: Program, inputs: Any) -> Inputs:
    first, *others = running.input_sets(program, inputs)
    if others:
        raise SurgeryError("Timing takes one set of inputs. Pass a tuple, not a list of several.")
    return first


def arguments(
    program: Program, inputs: Inputs, device: torch.device, placed: dict[int, Tensor]
) -> list[Any]:
    """Everything on the device. Programs share their weights there through ``placed``."""
    for weight in program.weights.values():
        if isinstance(weight, Tensor) and id(weight) not in placed:
            placed[id(weight)] = weight.detach().to(device)
    given = running.arguments_for(program, inputs, device)
    return [placed.get(id(value), value) for value in given]


def as_call(program: Program, given: Sequence[Any], device: torch.device) -> Callable[[], Any]:
    """The program as generated Python, without an interpreter's cost for each node."""
    graph_module = runnable(program.graph_module, None if device == program.device else device)
    return functools.partial(graph_module.forward, *given)


def time_calls(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[Timing]:
    with progress("warm up", len(calls)) as advance:
        slowest = 0.0
        for call in calls:
            slowest = max(slowest, _warmed_up(call, device))
            advance()
    rounds = max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_MS_PER_PROGRAM / (slowest + 1e-6))))
    samples: list[list[float]] = [[] for _ in calls]
    with progress("time", rounds) as advance:
        for start in range(rounds):
            for offset in range(len(calls)):
                index = (start + offset) % len(calls)
                samples[index].append(_milliseconds(calls[index], device))
            advance()
    return [Timing(tuple(each)) for each in samples]


def _warmed_up(call: Callable[[], Any], device: torch.device) -> float:
    try:
        return min(_milliseconds(call, device) for _ in range(_WARM_UPS))
    except torch.OutOfMemoryError:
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
