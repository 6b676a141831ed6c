"""Verify the steps that led from one program to another."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import Program
from fxsurgery.measure import outputs, probes, running
from fxsurgery.measure.checking import StepCheck
from fxsurgery.measure.float64 import Float64
from fxsurgery.measure.nonfinite import NonFinite, first_nonfinite
from fxsurgery.measure.outputs import OutputComparison, Outputs
from fxsurgery.measure.report import Report
from fxsurgery.measure.running import Device, NodeError, Runner
from fxsurgery.measure.verdict import Verdict
from fxsurgery.measure.whole import is_foreign, whole_step_verdict
from fxsurgery.ops.custom_op import record_implementations
from fxsurgery.progress import progress
from fxsurgery.rewrite.step import Step


def verify(
    original: Program, steps: Sequence[Step], *, device: Device = None, inputs: Any = None
) -> Report:
    """Check every site of every step against float64, and compare the outputs end to end.

    ``device`` defaults to the GPU when there is one. ``inputs`` stands in for the example inputs:
    a tuple of arguments, a dictionary of keywords, or a list of several of those.
    """
    started = time.perf_counter()
    chosen = running.choose_device(original, device)
    given = running.input_sets(original, inputs)
    names = [f"input set {index}" for index in range(len(given))]
    sets = dict(zip(["real activations"] if len(given) == 1 else names, given, strict=True))
    with running.measuring_on(chosen), record_implementations() as ran:
        run = _Verification(original, steps, chosen)
        sets.update(run.second_size(given[0]))
        work = sum(len(step.sites) + 1 for step in steps) + 2
        with progress("verify", work * len(sets)) as advance:
            for label, call in sets.items():
                run.on(label, call, advance)
        run.at_size_one(given[0])
    return Report(
        device=running.device_name(chosen),
        steps=tuple(steps),
        verdicts=tuple(run.verdicts()),
        outputs=tuple(run.compared),
        implementations={name: " and ".join(sorted(ran[name])) for name in sorted(ran)},
        first_nonfinite=run.nonfinite,
        notes=tuple(dict.fromkeys(run.notes)),
        seconds=time.perf_counter() - started,
    )


class _Verification:
    def __init__(self, original: Program, steps: Sequence[Step], device: torch.device) -> None:
        self._original, self._steps, self._device = original, steps, device
        self._checks = [StepCheck(index, step, device) for index, step in enumerate(steps)]
        self._whole: dict[int, Verdict] = {}
        self.compared: list[OutputComparison] = []
        self.nonfinite: NonFinite | None = None
        self.notes: list[str] = []
        if any(map(nodes.is_random, original.names)):
            self.notes.append(
                "The model draws random numbers. All runs start from one state, but another "
                "operator or dtype may draw differently, so end-to-end figures may mean little."
            )

    def verdicts(self) -> list[Verdict]:
        by_site = [verdict for check in self._checks for verdict in check.verdicts.values()]
        return sorted([*by_site, *self._whole.values()], key=lambda verdict: verdict.step)

    def second_size(self, inputs: Inputs) -> dict[str, Inputs]:
        """Inputs of other dynamic sizes, if the original runs on any."""
        refused = None
        for label, resized in probes.at_other_sizes(self._original, inputs):
            try:
                self._outputs(self._original, Runner(self._device), resized)
            except SurgeryError as error:
                refused = error
            else:
                return {label: resized}
        if refused:
            self.notes.append(f"No second size was tried, as the original ran on none: {refused}")
        return {}

    def on(self, label: str, inputs: Inputs, advance: Callable[[], object]) -> None:
        """Run each program once: the old one of each step, checking its sites, then the last."""
        programs = [self._original, *(step.after for step in self._steps)]
        original: Outputs = {}
        current: Outputs | None = None
        broken: tuple[int, str] | None = None  # The step since which the outputs are amiss.
        truth = self._truth(inputs)
        advance()
        for index, program in enumerate(programs):
            step = self._steps[index] if index < len(self._steps) else None
            if index and step and step.after is program:
                advance()
                continue
            runner = Runner(self._device)
            if step:
                failed = self._failed_by(index - 1)
                runner = self._checks[index].visitor(label, inputs, advance, after_failure=failed)
            try:
                current = self._outputs(program, runner, inputs)
            except NodeError as error:
                if not index:
                    raise SurgeryError(
                        f"{program.name} does not run on {self._device} before any step: {error}. "
                        "Check the inputs, or pass another device=."
                    ) from error
                current, problem = None, f"the program fails: {error}"
            else:
                original = original if index else current
                problem = outputs.mismatch(original, current, truth) if index else ""
            broken = (broken or (max(programs.index(program) - 1, 0), problem)) if problem else None
            if step and is_foreign(step) and not self._failed_by(index, only=True):
                before = self._whole.get(index)
                self._whole[index] = whole_step_verdict(
                    index, step, label, inputs, self._device, before
                )
            advance()
        if current is not None:
            self.compared += outputs.comparisons(original, current, truth, label)
            if self.nonfinite is None and not outputs.all_finite(current):
                self.nonfinite = first_nonfinite(programs[-1], device=self._device, inputs=inputs)
        if broken:
            index, problem = broken
            where = f"; {self.nonfinite}" if self.nonfinite else ""
            self._fail_end_to_end(index, label, f"{problem}{where}")

    def at_size_one(self, inputs: Inputs) -> None:
        """Compare the ends alone. Sites would have too few elements to judge their errors by."""
        for label, call in probes.at_size_one(self._original, inputs) if self._steps else ():
            try:
                original = self._outputs(self._original, Runner(self._device), call)
            except SurgeryError:
                continue  # The original does not take this size either.
            if self._mismatch(original, self._steps[-1].after, call):
                problems = (self._mismatch(original, step.after, call) for step in self._steps)
                index, problem = next(found for found in enumerate(problems) if found[1])
                self._fail_end_to_end(index, label, problem)

    def _mismatch(self, original: Outputs, program: Program, inputs: Inputs) -> str:
        try:
            return outputs.mismatch(original, self._outputs(program, Runner(self._device), inputs))
        except NodeError as error:
            return f"the program fails: {error}"

    def _fail_end_to_end(self, index: int, label: str, problem: str) -> None:
        if not self._failed_by(index):
            reason = f"end to end, on {label}: {problem}"
            self._whole[index] = Verdict(index, self._steps[index].name, None, "failed", reason)

    def _failed_by(self, index: int, *, only: bool = False) -> bool:
        return any(
            verdict.status == "failed"
            and (verdict.step == index if only else verdict.step <= index)
            for verdict in self.verdicts()
        )

    def _truth(self, inputs: Inputs) -> Outputs | None:
        wide = Float64(self._device)
        try:
            truth = self._outputs(self._original, wide, inputs)
        except NodeError as error:
            self.notes.append(f"There is no noise floor, as the original fails in float64: {error}")
            return None
        if wide.narrow:
            self.notes.append(f"The noise floor leaves out that of {', '.join(wide.narrow)}.")
        return truth

    def _outputs(self, program: Program, runner: Runner, inputs: Inputs) -> Outputs:
        arguments = running.arguments_for(program, inputs, self._device)
        with running.same_random_state(self._device):
            results = runner.run(program.graph_module, arguments)
        return outputs.named_outputs(program, running.on_device(results, self._device))
