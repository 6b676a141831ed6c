"""Time the program after each step, and say where the time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.public import public
from fxsurgery.ir.table import Table
from fxsurgery.measure import charts, display, node_times, running, timing
from fxsurgery.measure.charts import Chart
from fxsurgery.measure.display import figure, table
from fxsurgery.measure.running import Device
from fxsurgery.measure.timing import Timing
from fxsurgery.progress import progress
from fxsurgery.rewrite.step import Step

_SHOWN = 6


@dataclass(frozen=True, eq=False, repr=False)
class ProgramProfile:
    """``time`` is for a whole call. ``node_ms`` is each node's own time on the device, by name.

    ``peak_bytes`` is what a call needs beyond weights and inputs. ``kernels`` counts launches on a
    GPU, and on the CPU the operators that compute something.
    """

    name: str
    program: Program
    time: Timing
    node_ms: Mapping[str, float]
    peak_bytes: int
    kernels: int | None

    @cached_property
    def module_ms(self) -> Mapping[str, float]:
        """Time by module path, that of submodules included, most first."""
        return _summed(
            (path, ms)
            for name, ms in self.node_ms.items()
            for path in dict(nodes.module_stack(self.program.nodes[name]))
        )

    @cached_property
    def operator_ms(self) -> Mapping[str, float]:
        """Time by operator, most first."""
        found = self.program.nodes
        return _summed((nodes.op_name(found[name]), ms) for name, ms in self.node_ms.items())

    def __repr__(self) -> str:
        return f"<Profile of {self.name}: {self.time}>"


def _summed(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: Any = Counter()
    for key, ms in times:
        totals[key] += ms
    return dict(totals.most_common())


@public("device programs slower speedup summary plot")
@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """``programs[0]`` is the original, and ``programs[i + 1]`` the program after step ``i``."""

    device: str
    programs: tuple[ProgramProfile, ...]

    def of(self, program: Program) -> ProgramProfile | None:
        return next((each for each in self.programs if each.program is program), None)

    @property
    def speedup(self) -> float:
        """The original's median time over the current program's."""
        return self.programs[0].time.median / self.programs[-1].time.median

    @property
    def slower(self) -> list[int]:
        """The steps that made the model slower, by more than the spread of the timings."""
        times = [each.time for each in self.programs]
        return [step for step in range(len(times) - 1) if times[step + 1].slower_than(times[step])]

    @property
    def summary(self) -> str:
        first, last = self.programs[0].time, self.programs[-1].time
        against = f"; against the original, {_change(first, last)}" if self.programs[1:] else ""
        return f"{last} on {self.device}{against}"

    def plot(self) -> Chart:
        """The time of a call after each step."""
        rows = [
            (label, each.time.median, str(each.time), index - 1 in self.slower)
            for index, (label, each) in enumerate(zip(self._labels(), self.programs, strict=True))
        ]
        return charts.bars("Time for one call, after each step", rows)

    def _labels(self) -> list[str]:
        return ["original", *(f"{i} {each.name}" for i, each in enumerate(self.programs[1:]))]

    def _findings(self) -> list[str]:
        pairs = ((step, self.programs[step], self.programs[step + 1]) for step in self.slower)
        return [
            f"Step {step} ({new.name}) made the model {_change(old.time, new.time)}."
            for step, old, new in pairs
        ]

    def _tables(self) -> list[Table]:
        steps = [
            [
                label,
                str(each.time),
                _change(self.programs[index - 1].time, each.time) if index else "",
                f"{sum(each.node_ms.values()):.4g} ms",
                f"{each.peak_bytes / 2**20:,.1f} MiB",
                figure(each.kernels, "d"),
            ]
            for index, (label, each) in enumerate(zip(self._labels(), self.programs, strict=True))
        ]
        last = self.programs[-1]
        total = sum(last.node_ms.values()) or 1.0
        # One row for a module of every layer.
        modules = _summed(
            (".".join("*" if part.isdigit() else part for part in path.split(".")) or "(root)", ms)
            for name, ms in last.node_ms.items()
            for path in [nodes.module_path(last.program.nodes[name])]
        )
        shares = [
            table(
                f"The current program, by {kind}",
                (kind, "time", "share"),
                [
                    [k, f"{ms:.3g} ms", f"{ms / total:.0%}"]
                    for k, ms in list(times.items())[:_SHOWN]
                ],
            )
            for kind, times in (("operator", last.operator_ms), ("module", modules))
        ]
        header = ("step", "one call", "change", "in nodes", "peak memory", "kernels")
        return [table("Steps", header, steps), *shares]

    def _remarks(self) -> list[str]:
        names = (nodes.op_name(node) for node in self.programs[-1].program.names)
        if self.device == "cpu" and any(name.startswith("fxsurgery.") for name in names):
            return [
                "On the CPU, custom ops run their references: these are not the kernels' times."
            ]
        return []

    def __repr__(self) -> str:
        return display.as_text(self.summary, self._findings(), self._tables(), self._remarks())

    def _repr_html_(self) -> str:
        alarm = self.programs[-1].time.slower_than(self.programs[0].time)
        parts = self._findings(), self._tables(), self._remarks(), [self.plot()]
        return display.as_html(self.summary, *parts, alarm=alarm)


def _change(old: Timing, new: Timing) -> str:
    if new.slower_than(old):
        return f"{new.median / old.median:.2f}x slower"
    return f"{old.median / new.median:.2f}x faster" if new.faster_than(old) else "no clear change"


def profile(
    original: Program, steps: Sequence[Step], *, device: Device = None, inputs: Any = None
) -> Profile:
    """Time the original and the program after each step in turn, on the GPU when there is one."""
    chosen = running.choose_device(original, device)
    call = timing.one_input_set(original, inputs)
    named = [("original", original), *((step.name, step.after) for step in steps)]
    distinct = list(dict.fromkeys(program for _, program in named))
    with running.measuring_on(chosen):
        placed: dict[int, Tensor] = {}
        given = {each: timing.arguments(each, call, chosen, placed) for each in distinct}
        calls = {each: timing.as_call(each, given[each], chosen) for each in distinct}
        times = dict(zip(distinct, timing.time_calls(list(calls.values()), chosen), strict=True))
        costs = {}
        with progress("time each node", len(distinct)) as advance:
            for each in distinct:
                costs[each] = node_times.costs(each, given[each], calls[each], chosen)
                advance()
    profiles = (ProgramProfile(name, each, times[each], *costs[each]) for name, each in named)
    return Profile(running.device_name(chosen), tuple(profiles))
