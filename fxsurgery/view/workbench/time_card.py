"""What ``profile`` found, as a card and as heat on the picture, and what to do next."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import torch

from fxsurgery import passes
from fxsurgery.display.reports import figure
from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.ir import nodes
from fxsurgery.recipes import script
from fxsurgery.rewrite import Found
from fxsurgery.rewrite.match import counted
from fxsurgery.runtime import running
from fxsurgery.timing.profile import Profile, ProgramProfile
from fxsurgery.view.picture.marks import Marks
from fxsurgery.view.workbench.card import Card, duration, sections
from fxsurgery.view.workbench.stretches import Stretch, uncovered
from fxsurgery.view.workbench.worker import WANTED

if TYPE_CHECKING:
    from fxsurgery.view.workbench.controller import Controller

_OPERATORS_SHOWN = 6
_STRETCHES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class _Advice:
    """``stretches`` are the costliest of ``count``, each with the bounds on its time."""

    stretches: list[tuple[Stretch, dict[str, float]]]
    count: int = 0
    problem: str = ""


class TimeCard(Card):
    name, overlay_label = "time", "Time"
    hint = "Profile times each step, shows where the time goes, and says what to do next."

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._advice: dict[ProgramProfile, _Advice] = {}

    def on_profile(self, compile: bool = False, cuda_graph: bool = False) -> None:
        form = {name: True for name, on in (("compile", compile), ("cuda_graph", cuda_graph)) if on}

        def work() -> None:
            self.surgery.profile(compile=compile, cuda_graph=cuda_graph)

        self.controller.measure("Profiling", script.call("profile", **form), work, self)

    def on_stretch(self, index: int) -> None:
        advice = self._advice.get(self._timed) if self._timed else None
        if advice is None:
            raise SurgeryError("The program has changed since. Run Profile again.")
        self.controller.on_overlay(self.name)
        self.controller.select(advice.stretches[index][0].places[0])

    @property
    def _profile(self) -> Profile | None:
        whole = self.surgery.last_profile
        return None if whole is None else whole.entries.get(self.controller.entry)

    @property
    def _timed(self) -> ProgramProfile | None:
        """Of the program on show."""
        return None if self._profile is None else self._profile.of(self.controller.stage.program)

    @property
    def has_overlay(self) -> bool:
        return self._timed is not None

    def overlay(self) -> TimeOverlay | None:
        return None if self._timed is None else TimeOverlay(self._timed)

    def work_ahead(self) -> None:
        profile, timed = self._profile, self._timed
        if profile and timed and timed not in self._advice and not self.tasks.is_running("advice"):
            self.tasks.run_quietly("advice", lambda: self._advise(profile, timed), WANTED)

    def _advise(self, profile: Profile, timed: ProgramProfile) -> None:
        if timed.program is not self.surgery.entries[timed.program.entry]:
            return
        searches = map(self.controller.catalogue.search, passes.BUILTIN.values())
        matches = (match for found in searches if isinstance(found, Found) for match in found)
        covered = {n for match in matches if match.rule.accuracy != "lossy" for n in match.nodes}
        try:
            device = running.choose_device(
                timed.program, "cpu" if profile.device == "cpu" else None
            )
            found = uncovered(timed, covered)
            shown = [(each, each.bounds(device)) for each in found[:_STRETCHES_SHOWN]]
            advice = _Advice(shown, len(found))
        except Exception as error:
            advice = _Advice([], problem=in_words(error))
        with self.tasks.lock:
            self._advice = {timed: advice}

    def content(self) -> dict[str, Any] | None:
        if (profile := self._profile) is None:
            return None
        timed, programs = self._timed, profile.programs
        here = len(programs) - 1 if timed is None else programs.index(timed)
        # The headline is of the program on show, which an undo may have made an earlier one.
        shown = Profile(profile.device, programs[: here + 1], profile.form)
        longest = max(each.time.median for each in programs)
        return {
            "headline": shown.summary,
            "tone": "bad" if programs[here].time.slower_than(programs[0].time) else "plain",
            "stale": "" if timed else "The program has changed since. Run Profile again.",
            "bars": [
                {
                    "label": each.name,
                    "text": str(each.time),
                    "to": each.time.median / longest,
                    "kind": "later" if index > here else "",
                    "warning": "This step made it slower." if index - 1 in profile.slower else "",
                }
                for index, each in enumerate(programs)
            ],
            "advice": None if timed is None else self._next(timed),
            "sections": _sections(programs[here]),
            "notes": shown._remarks(),
            "buttons": _other_forms(profile),
        }

    def _next(self, timed: ProgramProfile) -> dict[str, Any]:
        advice, title = self._advice.get(timed), "What to do next"
        if advice is None or not advice.stretches:
            done = advice and (advice.problem or "The passes cover everything that takes time.")
            return {"title": title, "rows": [], "note": done or "Looking for what no pass covers…"}
        rest = advice.count - len(advice.stretches)
        note = (
            "No lossless pass covers these. A bound is what the bytes or FLOPs need on the example "
            "input, at the rate of a large copy or product on this device."
        )
        return {
            "title": title,
            "rows": [self._row(timed, index, *each) for index, each in enumerate(advice.stretches)],
            "note": f"And {rest} more. {note}" if rest else note,
        }

    def _row(
        self, timed: ProgramProfile, index: int, stretch: Stretch, bounds: dict[str, float]
    ) -> dict[str, Any]:
        limit, first = max(bounds, key=bounds.__getitem__), stretch.places[0]
        share = stretch.ms / sum(timed.node_ms.values())
        others = len(stretch.places) - 1
        place = nodes.module_path(first[-1]) or first[-1].name
        bound = f"{limit} bound {duration(bounds[limit])}"
        # Data that fits in a cache moves faster than the large copy that the bound comes from.
        bound += ", reached already" if bounds[limit] >= stretch.ms else ""
        is_selected = self.controller.stage.selection() == first
        kernel = {"label": "Make a kernel", "message": {"do": "kernel"}, "side": "inspect"}
        return {
            "title": stretch.title,
            "text": f"{duration(stretch.ms)} ({_percent(share)}); {bound}",
            "share": min(bounds[limit] / stretch.ms, 1.0),
            "place": place + (f" and {counted(others, 'other', 'others')}" if others else ""),
            "message": {"do": "stretch", "index": index},
            "buttons": [kernel] if is_selected else [],
        }


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def _sections(timed: ProgramProfile) -> list[dict[str, Any]]:
    total, times = sum(timed.node_ms.values()) or 1.0, list(timed.operator_ms.items())
    if len(rest := times[_OPERATORS_SHOWN:]) > 1:
        times[_OPERATORS_SHOWN:] = [(f"{len(rest)} more", sum(ms for _, ms in rest))]
    operators = [
        [name.removeprefix("fxsurgery."), f"{duration(ms)}, {_percent(ms / total)}"]
        for name, ms in times
    ]
    call = [["Peak memory", f"{timed.peak_bytes / 2**20:,.1f} MiB"]]
    call.append(["Kernels", figure(timed.kernels, "d")])
    return sections({"By operator": operators, "One call": call})


def _other_forms(profile: Profile) -> list[dict[str, Any]]:
    form = profile.form._asdict()
    names = {
        "compile": "compile",
        **({"cuda_graph": "CUDA graph"} if torch.cuda.is_available() else {}),
    }
    return [
        {
            "label": f"Again {'without' if form[option] else 'with'} {name}",
            "message": {"do": "profile", **form, option: not form[option]},
        }
        for option, name in names.items()
    ]


class TimeOverlay:
    """A box shows the sum of its nodes' times."""

    def __init__(self, profile: ProgramProfile) -> None:
        self._times = {profile.program.nodes[name]: ms for name, ms in profile.node_ms.items()}
        self.scale = {"low": "0", "high": "most", "label": "time in each box, and its share"}

    def mark(self, marks: Marks) -> None:
        scene, sums = marks.scene, dict[str, float]()
        for node, ms in self._times.items():
            shown = scene.outline.flow.shown_as(node) if node.op != "placeholder" else None
            if shown in scene.box_of:
                key = scene.box_of[shown].key
                sums[key] = sums.get(key, 0.0) + ms
        total, most = sum(self._times.values()) or 1.0, max(sums.values(), default=0.0) or 1.0
        marks.add("cold", scene.boxes.keys() - sums.keys())
        marks.add("heated", sums)
        for key, ms in sums.items():
            marks.at(key)["heat"] = round(math.sqrt(ms / most), 2)
            if ms >= most / 200:
                share = f" · {ms / total:.0%}" if ms >= total / 100 else ""
                marks.at(key)["badge"] = duration(ms) + share
