"""A line of steps, with undo and redo. Only the current step holds on to the weights it made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import Program
from fxsurgery.optimize.plans import Plans
from fxsurgery.optimize.sensitivity import Sensitivity
from fxsurgery.rewrite import Step
from fxsurgery.rewrite.step import keep_weights_of
from fxsurgery.timing.profile import Profile
from fxsurgery.verify.report import Report


class _State(NamedTuple):
    steps: tuple[Step, ...]
    bundles: tuple[Bundle, ...]
    applied: int


class History:
    def __init__(self, entries: Bundle) -> None:
        self.original = entries.first
        # One assignment changes all, so that an interrupt cannot leave half a step.
        self._history: _State = _State((), (entries,), 0)
        self.last_report: Report | None = None
        self.last_profile: Profile | None = None
        self.last_sensitivity: Sensitivity | None = None
        self.last_comparison: Any = None  # From a layer above this one.
        self._last_plans: Plans | None = None
        self._resident = keep_weights_of(entries, ())
        self._observers: list[Callable[[], None]] = []

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps that led to the current program."""
        steps, _, applied = self._history
        return steps[:applied]

    @property
    def undone(self) -> tuple[Step, ...]:
        """The steps that ``redo`` would apply again, next first."""
        steps, _, applied = self._history
        return steps[applied:]

    @property
    def entries(self) -> Bundle:
        """The current program of each entry point, by name."""
        _, bundles, applied = self._history
        return bundles[applied]

    @property
    def program(self) -> Program:
        """The current program of the first entry."""
        return self.entries.first

    @property
    def _bundles(self) -> tuple[Bundle, ...]:
        """The entries at the start and after each step, undone ones included."""
        return self._history.bundles

    def undo(self) -> Step:
        """Take back the last step, and return it."""
        steps, _, applied = self._history
        if not applied:
            raise SurgeryError("There is no step to undo.")
        self._move(applied - 1)
        return steps[applied - 1]

    def redo(self) -> Step:
        """Apply the last undone step again, and return it."""
        steps, _, applied = self._history
        if applied == len(steps):
            raise SurgeryError("There is no step to redo: only undo leaves one.")
        self._move(applied + 1)
        return steps[applied]

    def jump(self, count: int) -> None:
        """Undo or redo until ``count`` steps are applied. 0 is the original."""
        steps = self._history.steps
        if not isinstance(count, int) or not 0 <= count <= len(steps):
            raise SurgeryError(f"Cannot jump to step {count!r:.50}: choose from 0 to {len(steps)}.")
        self._move(count)

    def _record(self, step: Step) -> Step:
        self._extend([step])
        return step

    def _extend(self, made: Sequence[Step]) -> None:
        if made:
            steps, bundles = self.steps, list(self._bundles[: len(self.steps) + 1])
            for step in made:
                bundles.append(step.applied_to(bundles[-1]))
            self._history = _State((*steps, *made), tuple(bundles), len(bundles) - 1)
            self._notify()

    def _move(self, applied: int) -> None:
        self._history = self._history._replace(applied=applied)
        self._notify()

    def _notify(self) -> None:
        # Another history may share a program with this one, and release its weights.
        self._resident = keep_weights_of(self.entries, self._history.steps)
        for observer in list(self._observers):
            observer()
