"""Progress of long work: a tqdm bar, unless a listener such as the workbench has taken over."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape
from typing import Any

Listener = Callable[[str, int, int], None]

_LISTENING: ContextVar[tuple[Listener, Callable[[], None]] | None] = ContextVar(
    "progress_listening", default=None
)


@contextmanager
def listening(listener: Listener, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Send ``(label, done, total)`` to ``listener``, and call ``check`` at each checkpoint.

    Either may raise to cancel the work.
    """
    token = _LISTENING.set((listener, check))
    try:
        yield
    finally:
        _LISTENING.reset(token)


def checkpoint() -> None:
    """A place where work can stop without harm, such as just before it replaces a file."""
    if (listening := _LISTENING.get()) is not None:
        listening[1]()


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each unit of work. Short work shows nothing."""
    listening = _LISTENING.get()
    if listening is None:
        with _bar(desc=label, total=total, delay=1.0, leave=False) as bar:
            yield lambda: bar.update(int(bar.n < total))
        return

    done, (listener, _) = 0, listening

    def advance() -> None:
        nonlocal done
        done = min(done + 1, total)
        listener(label, done, total)

    listener(label, done, total)
    yield advance


def _bar(**options: Any) -> Any:
    from tqdm import tqdm

    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if hasattr(shell, "kernel"):
        return _notebook_bar()(**options)
    return tqdm(**options, disable=None)


@functools.cache
def _notebook_bar() -> Any:
    """tqdm's own is a widget, which a saved notebook shows as stuck for ever."""
    from IPython.display import display
    from tqdm import tqdm

    class NotebookBar(tqdm):
        handle = None

        def display(self, *_: Any, **__: Any) -> None:
            counts = f"{escape(self.desc)} {self.n}/{self.total}"
            html = f'<progress value="{self.n}" max="{self.total}"></progress> {counts}'
            if self.handle is None:
                self.handle = display({"text/html": html}, raw=True, display_id=True)
            else:
                self.handle.update({"text/html": html}, raw=True)

        def close(self) -> None:
            if self.handle is not None:
                self.handle.update({"text/html": "", "text/plain": ""}, raw=True)
            self.handle, self.disable = None, True
            self._decr_instances(self)

    return NotebookBar
