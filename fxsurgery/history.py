"""A line of steps, with undo and redo. Every move takes constant time and copies nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Step


class History:
    def __init__(self, original: Program) -> None:
        self.original = original
        # One assignment changes both, so that an interrupt cannot leave half a step.
        self._history: tuple[tuple[Step, ...], int] = ((), 0)
        self._observers: list[Callable[[], None]] = []

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps that led to the current program."""
        steps, applied = self._history
        return steps[:applied]

    @property
    def undone(self) -> tuple[Step, ...]:
        """The steps that ``redo`` would apply again, next first."""
        steps, applied = self._history
        return steps[applied:]

    @property
    def program(self) -> Program:
        steps, applied = self._history
        return steps[applied - 1].after if applied else self.original

    def undo(self) -> Step:
        """Take back the last step, and return it."""
        steps, applied = self._history
        if not applied:
            raise SurgeryError("There is no step to undo.")
        self._move(steps, applied - 1)
        return steps[applied - 1]

    def redo(self) -> Step:
        """Apply the last undone step again, and return it."""
        steps, applied = self._history
        if applied == len(steps):
            raise SurgeryError("There is no step to redo: only undo leaves one.")
        self._move(steps, applied + 1)
        return steps[applied]

    def jump(self, count: int) -> None:
        """Undo or redo until ``count`` steps are applied. 0 is the original."""
        steps, _ = self._history
        if not isinstance(count, int) or not 0 <= count <= len(steps):
            raise SurgeryError(f"Cannot jump to step {count!r:.50}: choose from 0 to {len(steps)}.")
        self._move(steps, count)

    def _record(self, step: Step) -> Step:
        self._extend([step])
        return step

    def _extend(self, made: Sequence[Step]) -> None:
        if made:
            steps = (*self.steps, *made)
            self._move(steps, len(steps))

    def _move(self, steps: tuple[Step, ...], applied: int) -> None:
        self._history = (steps, applied)
        self._notify()

    def _notify(self) -> None:
        for observer in list(self._observers):
            observer()
