"""Time the program after each step, and say where the time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import torch
from torch import Tensor

from fxsurgery.display import charts, reports
from fxsurgery.display.charts import Chart
from fxsurgery.display.reports import figure, table
from fxsurgery.display.table import Table
from fxsurgery.ir import collectives, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.custom_op import is_built_in_call
from fxsurgery.ir.program import Program
from fxsurgery.ir.public import public
from fxsurgery.progress import progress
from fxsurgery.rewrite.step import Step
from fxsurgery.runtime import running
from fxsurgery.runtime.running import Device
from fxsurgery.timing import node_times, stopwatch
from fxsurgery.timing.stopwatch import PLAIN, Call, Form, Timing
from fxsurgery.timing.token_rate import TokenRate, token_rate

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


@public("device programs entries slower speedup summary plot")
@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """``programs[0]`` is the original, and ``programs[i + 1]`` the program after step ``i``."""

    device: str
    programs: tuple[ProgramProfile, ...]
    form: Form

    @property
    def entries(self) -> Mapping[str, Profile]:
        """The profile of each entry, by name."""
        return {self.programs[0].program.entry: self}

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
        talks = any(map(collectives.kind_of, self.programs[-1].program.names))
        alone = ", for one rank and without its communication" * talks
        return f"{last} on {self.device}{self.form}{alone}{against}"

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
        remarks = []
        if self.device == "cpu" and any(map(is_built_in_call, self.programs[-1].program.names)):
            remarks.append(
                "On the CPU, custom ops run their references: these are not the kernels' times."
            )
        if self.form.compile:
            remarks.append("A call is timed compiled. Nodes are timed one by one, without that.")
        return remarks

    def __repr__(self) -> str:
        return reports.as_text(self.summary, self._findings(), self._tables(), self._remarks())

    def _repr_html_(self) -> str:
        alarm = self.programs[-1].time.slower_than(self.programs[0].time)
        parts = self._findings(), self._tables(), self._remarks(), [self.plot()]
        return reports.as_html(self.summary, *parts, alarm=alarm)


def _change(old: Timing, new: Timing) -> str:
    if new.slower_than(old):
        return f"{new.median / old.median:.2f}x slower"
    return f"{old.median / new.median:.2f}x faster" if new.faster_than(old) else "no clear change"


@dataclass(frozen=True, eq=False, repr=False)
class EntriesProfile(Profile):
    """The profiles of several entries together. ``programs`` are those of the first."""

    _entries: Mapping[str, Profile]
    generation: TokenRate | None = None

    @property
    def entries(self) -> Mapping[str, Profile]:
        return self._entries

    def of(self, program: Program) -> ProgramProfile | None:
        own = self._entries.get(program.entry)
        return own.of(program) if own else None

    @property
    def speedup(self) -> float:
        first, last = (
            sum(each.programs[end].time.median for each in self._entries.values())
            for end in (0, -1)
        )
        return first / last

    @property
    def slower(self) -> list[int]:
        return sorted({step for each in self._entries.values() for step in each.slower})

    @property
    def summary(self) -> str:
        own = (f"{name}: {each.summary}" for name, each in self._entries.items())
        return ". ".join([*self._rate(), *own])

    def _rate(self) -> list[str]:
        return [str(self.generation)] if self.generation else []

    def __repr__(self) -> str:
        own = (f"{name}: {each!r}" for name, each in self._entries.items())
        return "\n\n".join([*self._rate(), *own])

    def _repr_html_(self) -> str:
        own = (f"<h4>{escape(n)}</h4>{each._repr_html_()}" for n, each in self._entries.items())
        return "".join([*(f"<p>{escape(line)}.</p>" for line in self._rate()), *own])


def profile(
    original: Program | Bundle,
    steps: Sequence[Step],
    *,
    device: Device = None,
    inputs: Any = None,
    form: Form = PLAIN,
) -> Profile:
    """Time the original and the program after each step in turn, on the GPU when there is one."""
    bundle = Bundle.of(original)
    chosen = running.choose_device(bundle.first, device)
    form.check(bundle, chosen)
    calls = {
        name: stopwatch.one_input_set(bundle[name], given)
        for name, given in bundle.by_entry(inputs).items()
    }
    entries = {name: _profile(bundle[name], steps, calls[name], form, chosen) for name in bundle}
    first, *others = entries.values()
    if not others:
        return first
    last = {name: each.programs[-1] for name, each in entries.items()}
    current, times = Bundle(p.program for p in last.values()), {n: p.time for n, p in last.items()}
    rate = token_rate(current, times, chosen) if bundle.generates else None
    return EntriesProfile(first.device, first.programs, first.form, entries, rate)


def _profile(
    original: Program, steps: Sequence[Step], inputs: Inputs, form: Form, device: torch.device
) -> Profile:
    named = [("original", original)]
    for step in steps:
        named.append((step.name, step.ends[1].get(original.entry, named[-1][1])))
    distinct = list(dict.fromkeys(program for _, program in named))
    with running.measuring_on(device), collectives.alone():
        placed: dict[Any, Tensor] = {}
        calls = {
            each: Call(stopwatch.module_on(Bundle([each]), form, device, placed), each, inputs)
            for each in distinct
        }
        timed = stopwatch.time_calls([[call] for call in calls.values()], device)
        times, costs = dict(zip(distinct, timed, strict=True)), {}
        with progress("time each node", len(distinct)) as advance:
            for each in distinct:
                costs[each] = node_times.costs(each, calls[each], device)
                advance()
    profiles = (ProgramProfile(name, each, times[each], *costs[each]) for name, each in named)
    return Profile(running.device_name(device), tuple(profiles), form)
