"""Verify the steps that led from one program to another."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import Program
from fxsurgery.ir.stored import streaming
from fxsurgery.ops.registration import record_implementations
from fxsurgery.progress import progress
from fxsurgery.rewrite.step import Step, spares_of
from fxsurgery.runtime import running
from fxsurgery.runtime.running import Device, NodeError
from fxsurgery.verify import calls, outputs
from fxsurgery.verify.bounds import Guarded
from fxsurgery.verify.budget import NO_BUDGET, Budget, loss_text
from fxsurgery.verify.checking import StepCheck
from fxsurgery.verify.float64 import Float64, rehearsing
from fxsurgery.verify.nonfinite import NonFinite, first_nonfinite
from fxsurgery.verify.outputs import OutputComparison, Outputs
from fxsurgery.verify.report import Report
from fxsurgery.verify.reproduce import Origin
from fxsurgery.verify.sizes import Sizes
from fxsurgery.verify.verdict import Verdict


def verify(
    original: Program | Bundle,
    steps: Sequence[Step],
    *,
    device: Device = None,
    inputs: Any = None,
    budget: Budget = NO_BUDGET,
) -> Report:
    """Check every site of every step against float64, and compare the outputs end to end.

    ``device`` defaults to the GPU when there is one. ``inputs`` stands in for the example inputs:
    a tuple of arguments, a dictionary of keywords, or a list of several of those. For several
    entries it has that by entry.
    """
    started, bundle = time.perf_counter(), Bundle.of(original)
    chosen = running.choose_device(bundle.first, device)
    budget.check_applies_to(bundle)
    given = {
        entry: running.input_sets(bundle[entry], each)
        for entry, each in bundle.by_entry(inputs).items()
    }
    own = {
        entry: [
            (i, p) for i, step in enumerate(steps) for p in step.parts if p.before.entry == entry
        ]
        for entry in bundle
    }
    runs = {
        entry: _Verification(program, [part for _, part in own[entry]], chosen, len(bundle) > 1)
        for entry, program in bundle.items()
    }
    spares = bundle.spares | spares_of(steps)
    with running.measuring_on(chosen), streaming(spares), record_implementations() as ran:
        for entry, run in runs.items():
            run.on_all(given[entry])
        notes = _over_a_run_of_calls(bundle, given, runs, chosen) if steps else []
    verdicts = [
        replace(verdict, step=own[entry][verdict.step][0], entry=entry)
        for entry, run in runs.items()
        for verdict in run.verdicts()
    ]
    deciding = [each for run in runs.values() for each in run.deciding]
    if steps and (overdraft := budget.overdraft(deciding)):
        reason = f"end to end, {overdraft}"
        verdicts.append(Verdict(len(steps) - 1, steps[-1].name, None, "failed", reason))
    return Report(
        device=running.device_name(chosen),
        steps=tuple(steps),
        verdicts=tuple(sorted(verdicts, key=lambda verdict: verdict.step)),
        outputs=tuple(each for run in runs.values() for each in run.compared),
        implementations={name: " and ".join(sorted(ran[name])) for name in sorted(ran)},
        first_nonfinite=next((run.nonfinite for run in runs.values() if run.nonfinite), None),
        notes=tuple(
            dict.fromkeys([*(note for run in runs.values() for note in run.notes), *notes])
        ),
        seconds=time.perf_counter() - started,
        _loss=loss_text(deciding) if steps else "",
    )


def _over_a_run_of_calls(
    bundle: Bundle,
    given: Mapping[str, Sequence[Inputs]],
    runs: Mapping[str, _Verification],
    device: torch.device,
) -> list[str]:
    """Check a stateful model on later calls too. Returns notes.

    Sites get the original's state. The last programs keep their own, in which losses pile up.
    """
    if not any(program.written for program in bundle.values()):
        return []
    run = calls.Run(bundle, {entry: sets[0] for entry, sets in given.items()}, device)
    state: calls.State | None = {}
    with progress("verify over a run of calls", calls.EARLY_ROUNDS * len(bundle) + 1) as advance:
        for call in run.calls():
            if call.state:
                runs[call.entry].check_sites(call)
            if call.early and state is not None:
                state = runs[call.entry].follow(call, state)
                advance()
        advance()
    return [f"The run of calls was cut short, as the original stops: {run.stopped}"] * bool(
        run.stopped
    )


class _Verification:
    """One entry, and the parts of the steps that concern it."""

    def __init__(
        self, original: Program, steps: Sequence[Step], device: torch.device, several: bool
    ) -> None:
        self._original, self._steps, self._device = original, steps, device
        self._final = steps[-1].after if steps else original
        self._checks = [StepCheck(index, step, device) for index, step in enumerate(steps)]
        self._prefix = f"{original.entry}: " if several else ""
        self._compared: dict[str, list[OutputComparison]] = {}
        self._resized: set[str] = set()
        self.nonfinite: NonFinite | None = None
        self.notes: list[str] = []
        if any(map(nodes.is_used_draw, original.names)):
            self.notes.append(
                "The model draws random numbers. All runs start from one state, but another "
                "operator or dtype may draw differently, so end-to-end figures may mean little."
            )

    @property
    def compared(self) -> list[OutputComparison]:
        return [each for group in self._compared.values() for each in group]

    @property
    def deciding(self) -> list[OutputComparison]:
        """The figures that state the loss. A second size is no input that the user chose."""
        return [each for each in self.compared if each.inputs not in self._resized]

    def verdicts(self) -> list[Verdict]:
        return [
            each
            for check in self._checks
            for each in (*check.verdicts.values(), check.whole)
            if each
        ]

    def on_all(self, given: Sequence[Inputs]) -> None:
        names = [f"input set {index}" for index in range(len(given))]
        sets = dict(zip(["real activations"] if len(given) == 1 else names, given, strict=True))
        sizes = Sizes(self._original, given[0])
        sets.update(second := self.second_size(sizes))
        self._resized.update(second)
        work = sum(len(step.sites) + 1 for step in self._steps) + 2
        with progress("verify", work * len(sets)) as advance:
            for order, (label, call) in enumerate(sets.items(), 1):
                self.on(label, call, advance, sizes if order == len(sets) else None)
        self.at_size_one(sizes)

    def second_size(self, sizes: Sizes) -> dict[str, Inputs]:
        """Inputs of other dynamic sizes, if the original runs on any."""
        refused = None
        for label, resized in sizes.nearby():
            try:
                calls.called(self._original, resized, {}, rehearsing(self._device))
            except SurgeryError as error:
                refused = error
            else:
                return {label: resized}
        if refused:
            self.notes.append(f"No second size was tried, as the original ran on none: {refused}")
        return {}

    def on(
        self, label: str, inputs: Inputs, advance: Callable[[], object], far: Sizes | None
    ) -> None:
        """Run each program once: the old one of each step, checking its sites, then the last.

        With ``far``, each step is then checked far from those sizes too.
        """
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
            runner = Guarded(self._device)
            if step:
                failed = self._failed_by(index - 1)
                runner = self._checks[index].visitor(label, inputs, advance, after_failure=failed)
            try:
                current = outputs.of(program, runner, inputs)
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
            if step:
                self._checks[index].as_a_whole(label, Origin(step, inputs, self._device))
                if far:
                    self._checks[index].at_far_sizes(far)
            advance()
        if current is not None:
            self._compare(label, outputs.comparisons(original, current, truth, label))
            if self.nonfinite is None and not outputs.all_finite(current):
                self.nonfinite = first_nonfinite(programs[-1], device=self._device, inputs=inputs)
        if broken:
            index, problem = broken
            where = f"; {self.nonfinite}" if self.nonfinite else ""
            self._fail_end_to_end(index, label, f"{problem}{where}")

    def at_size_one(self, sizes: Sizes) -> None:
        """Compare the ends alone. Sites would have too few elements to judge their errors by."""
        for label, call in sizes.ones() if self._final is not self._original else ():
            try:
                original, _ = calls.called(self._original, call, {}, rehearsing(self._device))
            except SurgeryError:
                continue  # The original does not take this size either.
            if last := self._mismatch(original, self._final, call):
                problems = (self._mismatch(original, step.after, call) for step in self._steps)
                found = (each for each in enumerate(problems) if each[1])
                index, problem = next(found, (len(self._steps) - 1, last))
                self._fail_end_to_end(index, label, problem)

    def check_sites(self, call: calls.Call) -> None:
        for check in self._checks:
            check.on_call(call)

    def follow(self, call: calls.Call, state: calls.State) -> calls.State | None:
        """Make the original's call with the last program. Returns its state, if it could."""
        try:
            current, after = calls.called(self._final, call.inputs, state, Guarded(self._device))
        except NodeError as error:
            if self._steps:
                problem = f"the program fails: {error}"
                self._fail_end_to_end(len(self._steps) - 1, call.label, problem)
            return None
        if call.state:  # Only the latest call's figures stay.
            self._compare("run", outputs.comparisons(call.outputs, current, None, call.label))
        return after

    def _compare(self, key: str, figures: Sequence[OutputComparison]) -> None:
        self._compared[key] = [replace(each, name=self._prefix + each.name) for each in figures]

    def _mismatch(self, original: Outputs, program: Program, inputs: Inputs) -> str:
        try:
            return outputs.mismatch(original, outputs.of(program, Guarded(self._device), inputs))
        except NodeError as error:
            return f"the program fails: {error}"

    def _fail_end_to_end(self, index: int, label: str, problem: str) -> None:
        if not self._failed_by(index):
            self._checks[index].fail_as_a_whole(f"end to end, on {label}: {problem}")

    def _failed_by(self, index: int) -> bool:
        return any(check.failed for check in self._checks[: index + 1])

    def _truth(self, inputs: Inputs) -> Outputs | None:
        wide = Float64(self._device)
        try:
            truth = outputs.of(self._original, wide, inputs)
        except NodeError as error:
            self.notes.append(f"There is no noise floor, as the original fails in float64: {error}")
            return None
        if wide.narrow:
            self.notes.append(f"The noise floor leaves out that of {', '.join(wide.narrow)}.")
        return truth
