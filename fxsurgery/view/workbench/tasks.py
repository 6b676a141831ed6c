"""One workbench's jobs, and what it says of them: progress, then a result or an error."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from fxsurgery.errors import SurgeryError, SurgeryWarning, in_words
from fxsurgery.view.workbench.worker import ASKED, Cancelled, Job, Worker

_PROGRESS_EVERY = 0.1
_PATIENCE = 1.0  # Seconds after a cancel at which it says what it waits for.


class Tasks:
    """``lock`` guards the workbench's state. Both callbacks are run with it held."""

    def __init__(
        self, worker: Worker, on_status: Callable[[], None], on_finish: Callable[[], None]
    ) -> None:
        self.lock = threading.RLock()
        self.code = ""
        self.notice: dict[str, Any] | None = None
        self._worker, self._on_status, self._on_finish = worker, on_status, on_finish
        self._asked: dict[Job, str] = {}  # With the label of each that is not quick.
        self._quiet: dict[str, Job] = {}
        self._progress: dict[str, Any] = {}
        self._reported = 0.0

    @property
    def status(self) -> dict[str, Any]:
        busy = self._progress if self._asked else None
        return {"busy": busy, "code": self.code, "notice": self.notice}

    def say(self, text: str, tone: str = "info", **more: Any) -> None:
        self.notice = {"tone": tone, "text": text, **more}

    def run(self, label: str, code: str, work: Callable[[], object], quick: bool = False) -> None:
        """Do what the user asked for. ``code`` is the call that it stands for.

        Only ``quick`` work may have more queued behind it: a click that waited for long would act
        on another program than the one that it was meant for.
        """
        if running := next(filter(None, self._asked.values()), None):
            raise SurgeryError(f"{running} is still under way. Wait for it, or cancel it.")

        def watched() -> None:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SurgeryWarning)
                work()
            for warning in caught:
                if issubclass(warning.category, SurgeryWarning):
                    self.say(str(warning.message), "warning")

        def finished(error: BaseException | None) -> None:
            with self.lock:
                del self._asked[job]
                if isinstance(error, Cancelled):
                    self.say(f"{label} was cancelled.")
                elif error is not None:
                    self.say(in_words(error), "error")
                self._on_finish()

        job = Job(watched, finished, ASKED, self._progressed)
        self._asked[job] = "" if quick else label
        self.code = code or self.code
        self._progress = {"label": label, "done": 0, "total": 0}
        self._on_status()
        self._worker.submit(job)

    def run_quietly(self, purpose: str, work: Callable[[], object], urgency: int) -> None:
        """Do work that nobody waits for, in place of any earlier work for the same purpose."""

        def finished(error: BaseException | None) -> None:
            with self.lock:
                if self._quiet.get(purpose) is job:
                    del self._quiet[purpose]
                if error is not None and not isinstance(error, Cancelled):
                    self.say(in_words(error), "error")
                    self._on_status()
                elif error is None:
                    self._on_finish()

        self.drop(purpose)
        job = self._quiet[purpose] = Job(work, finished, urgency, self._let_clicks_pass)
        self._worker.submit(job)

    def is_running(self, purpose: str) -> bool:
        return purpose in self._quiet

    def drop(self, purpose: str) -> None:
        if (job := self._quiet.pop(purpose, None)) is not None:
            job.cancelled = True

    def cancel(self, everything: bool = False) -> None:
        """Any thread may call it."""
        with self.lock:
            for job in [job for job in self._asked if not job.cancelled]:
                job.cancelled = True
                self._progress = {**self._progress, "label": "Cancelling"}
                self._on_status()
                threading.Thread(target=self._watch, args=[job], daemon=True).start()
            for purpose in list(self._quiet) if everything else ():
                self.drop(purpose)

    def _watch(self, job: Job) -> None:
        while True:
            time.sleep(_PATIENCE)
            with self.lock:
                if job not in self._asked:
                    return
                label = f"Cancelling: waiting for {self._worker.hindrance(job)}"
                self._progress = {**self._progress, "label": label}
                self._on_status()

    def _progressed(self, label: str, done: int, total: int) -> None:
        if done in (0, total) or time.monotonic() - self._reported > _PROGRESS_EVERY:
            with self.lock:
                self._reported = time.monotonic()
                self._progress = {"label": label, "done": done, "total": total}
                self._on_status()

    def _let_clicks_pass(self, label: str, done: int, total: int) -> None:
        """Wait while a click is being answered, so as not to halve its share of the GIL."""
        with self.lock:
            pass
