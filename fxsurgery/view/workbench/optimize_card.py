"""What ``optimize`` did, as a waterfall: each decision, with its reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fxsurgery.ir.bundle import Bundle
from fxsurgery.optimize import Decision, Optimization
from fxsurgery.recipes import script
from fxsurgery.rewrite import Step
from fxsurgery.runtime import running
from fxsurgery.runtime.compiler import CompileError
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Form
from fxsurgery.view.workbench.card import Card, duration

if TYPE_CHECKING:
    from fxsurgery.view.workbench.controller import Controller


@dataclass(frozen=True)
class _Run:
    """``baseline`` is the milliseconds of Inductor alone, why there are none, or None unasked."""

    result: Optimization
    form: Form
    baseline: float | str | None
    history: tuple[Step, ...]


class OptimizeCard(Card):
    name = "optimize"
    hint = "Optimize tries the passes, and says what became of each."

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._run: _Run | None = None

    def on_optimize(
        self, lossy: bool = False, compile: bool = False, cuda_graph: bool = False
    ) -> None:
        options = {"lossy": lossy, "compile": compile, "cuda_graph": cuda_graph}
        s, form = self.surgery, Form(compile, cuda_graph)

        def work() -> None:
            # First, so that a cancel here finds no step recorded.
            baseline = _compiled_alone(s.entries, form) if compile else None
            result = s.optimize(lossy=lossy, compile=compile, cuda_graph=cuda_graph)
            self._run = _Run(result, form, baseline, s.steps)
            self.tasks.say(result.summary, "done")

        code = script.call("optimize", **{name: True for name, on in options.items() if on})
        self.controller.measure("Optimizing", code, work, self)

    def on_decision(self, index: int) -> None:
        assert self._run is not None
        decision = self._run.result.decisions[index]
        s, steps = self.surgery, decision.steps
        history = (*s.steps, *s.undone)
        if steps[0] in history and steps[-1] in history:
            self.controller.on_compare(history.index(steps[0]), history.index(steps[-1]) + 1)
            return
        before = after = s.entries
        for step in reversed(steps):
            before = before.with_programs(step.ends[0].values())
        for step in steps:
            after = step.applied_to(after)
        title = _title(decision, [decision]) + ("" if decision.kept else " (dropped)")
        self.controller.compare((before, after), ("without", f"with {title}"))

    def content(self) -> dict[str, Any] | None:
        if (run := self._run) is None:
            return None
        result, is_stale = run.result, run.history != self.surgery.steps
        return {
            "headline": result.summary,
            "tone": "good" if any(each.kept for each in result.decisions) else "plain",
            "stale": "The history has changed since." if is_stale else "",
            "bars": _waterfall(run),
            "notes": _notes(run),
        }


def _compiled_alone(bundle: Bundle, form: Form) -> float | str:
    device = running.choose_device(bundle.first, None)
    form.check(bundle, device)
    inputs = {entry: stopwatch.one_input_set(program, None) for entry, program in bundle.items()}
    try:
        return stopwatch.time_programs([(bundle, form)], inputs, device)[0].median
    except CompileError as error:
        return str(error).partition(". Leave")[0]


def _title(decision: Decision, among: Sequence[Decision]) -> str:
    """A pass that is tried twice is told apart by the rules that matched."""
    tried = Counter(
        step.name for each in among if each.entry == decision.entry for step in each.steps
    )

    def named(step: Step) -> str:
        rules = ", ".join(dict.fromkeys(match.rule.name for match in step.matches))
        return f"{step.name} ({rules})" if tried[step.name] > 1 else step.name

    passes = " + ".join(map(named, decision.steps)) or "compile"
    return passes if decision.entry is None else f"{decision.entry}: {passes}"


def _waterfall(run: _Run) -> list[dict[str, Any]]:
    """Bars span milliseconds. A decision's goes from the time without it to the time with it."""
    decisions = run.result.decisions
    start = sum(first.median for first, _ in run.result._times.values()) if decisions else None
    bars: list[dict[str, Any]] = []
    if start is not None:
        bars.append(_level("eager, as a CUDA graph" if run.form.cuda_graph else "eager", start))
    if isinstance(run.baseline, float):
        bars.append(_level("torch.compile", run.baseline))
    for index, each in enumerate(decisions):
        times = [time.median for time in (each.before, each.after) if time]
        bars.append(
            {
                "label": _title(each, decisions),
                "tooltip": each.name,
                "text": " → ".join(map(duration, times)),
                "from": min(times, default=0.0),
                "to": max(times, default=0.0),
                "kind": "kept" if each.kept else "dropped",
                "note": f"{'Kept' if each.kept else 'Dropped'}: {each.reason}.",
                "message": {"do": "decision", "index": index} if each.steps else None,
            }
        )
    if start is not None:
        bars.append(_level("optimized", start / run.result.speedup) | {"kind": ""})
    longest = max((bar["to"] for bar in bars), default=0.0) or 1.0
    return [bar | {"from": bar["from"] / longest, "to": bar["to"] / longest} for bar in bars]


def _level(label: str, ms: float) -> dict[str, Any]:
    return {"label": label, "text": duration(ms), "from": 0.0, "to": ms, "kind": "baseline"}


def _notes(run: _Run) -> list[str]:
    if not run.result.decisions:
        return ["No pass matches this program."]
    notes = ["Each change is timed against the program before it. Click one for its diff."]
    if run.baseline is None:
        notes.append("Tick Compile to set torch.compile beside it.")
    elif isinstance(run.baseline, str):
        notes.append(f"There is no time for torch.compile: {run.baseline}.")
    else:
        notes.append("torch.compile is Inductor without these steps or its own pattern rewrites.")
    return notes
