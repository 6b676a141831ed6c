"""Long work on a thread of its own, which takes turns with the notebook's cells.

Tracing is not safe from two threads at once. So one thread serves every workbench; it starts
nothing while a cell runs, and a cell waits for it. Work that nobody asked for, such as counting
matches, gives way at its next checkpoint or report of progress and starts again later.
"""

from __future__ import annotations

import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fxsurgery import progress

ASKED, WANTED, IDLE = range(3)

_COMPILERS = (
    "torch._inductor",
    "torch._dynamo.convert_frame",
    "triton.compiler",
    "triton.runtime.build",
    "cutlass",
)


class Cancelled(BaseException):
    """Like an interrupt, it passes through the handlers that turn errors into refusals."""


@dataclass(eq=False)
class Job:
    """``finished`` gets None, or the exception that ended the work."""

    work: Callable[[], object]
    finished: Callable[[BaseException | None], object]
    urgency: int = ASKED
    progressed: progress.Listener = lambda label, done, total: None
    cancelled: bool = False

    def run(self, gives_way: Callable[[], bool] = lambda: False) -> bool:
        """Do the work. False if it gave way and must be run again."""

        def check() -> None:
            if self.cancelled or gives_way():
                raise Cancelled

        def listener(label: str, done: int, total: int) -> None:
            check()
            self.progressed(label, done, total)

        outcome: BaseException | None = None
        try:
            if self.cancelled:
                raise Cancelled
            with progress.listening(listener, check):
                self.work()
        except Cancelled as stop:
            if not self.cancelled:
                return False
            outcome = stop
        except (Exception, SystemExit) as error:
            outcome = error
        self.finished(outcome)
        return True


class Worker:
    """With no ``shell`` there are no cells to take turns with, so jobs run at once, in place."""

    def __init__(self, shell: Any = None) -> None:
        self._shell = shell
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._running: Job | None = None
        self._after_cell: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._cells = _cells_on_stack()
        self._thread = threading.Thread(target=self._serve, name="fxsurgery", daemon=True)
        if shell is not None:
            shell.events.register("pre_run_cell", self._cell_starts)
            shell.events.register("post_run_cell", self._cell_ends)
            self._thread.start()

    def submit(self, job: Job) -> None:
        if self._shell is None:
            job.run()
            return
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()

    def after_each_cell(self, method: Callable[[], None]) -> None:
        self._after_cell = [each for each in self._after_cell if each() is not None]
        self._after_cell.append(weakref.WeakMethod(method))

    def hindrance(self, job: Job) -> str:
        """What keeps a cancelled job from stopping."""
        if self._running is not job:
            return "the running cell" if self._cells else "other work"
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = traceback.walk_stack(frame) if frame else ()
        modules = (each.f_globals.get("__name__", "") for each, _ in frames)
        return "a compiler" if any(m.startswith(_COMPILERS) for m in modules) else "PyTorch"

    def _serve(self) -> None:
        while True:
            self._serve_one()

    def _serve_one(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting and not self._cells)
            job = self._running = min(self._waiting, key=lambda each: each.urgency)
            self._waiting.remove(job)
        done = True
        try:
            done = job.run(lambda: self._must_give_way(job))
        except Exception:
            # Reporting the outcome failed. The thread must live on for the other workbenches.
            traceback.print_exc()
        finally:
            with self._changed:
                self._running = None
                if not done:
                    self._waiting.insert(0, job)
                self._changed.notify_all()

    def _must_give_way(self, job: Job) -> bool:
        if job.urgency == ASKED:
            return False
        with self._changed:
            return bool(self._cells) or any(each.urgency < job.urgency for each in self._waiting)

    def _cell_starts(self, _info: Any = None) -> None:
        with self._changed:
            self._cells += 1
            while self._running is not None:
                try:
                    self._changed.wait(0.1)
                except KeyboardInterrupt:
                    if self._running is not None:
                        self._running.cancelled = True

    def _cell_ends(self, _result: Any = None) -> None:
        for reference in self._after_cell:
            if (method := reference()) is not None:
                method()
        with self._changed:
            self._cells = _cells_on_stack()  # Not every start has an end, nor every end a start.
            self._changed.notify_all()


def _cells_on_stack() -> int:
    """The cells that this thread is in, less the silent ones of ``%run``, which report no end."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(
        not frame.f_locals.get("silent")
        for frame in frames
        if frame.f_code.co_name == "run_cell_async" and "IPython" in frame.f_code.co_filename
    )


@functools.cache
def worker_for(shell: Any) -> Worker:
    return Worker(shell)
