"""Progress of long work: a tqdm bar, unless a listener such as the workbench has taken over."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]

_LISTENER: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send ``(label, done, total)`` to ``listener``, which may raise to cancel the work."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each unit of work. Short work shows nothing."""
    listener = _LISTENER.get()
    if listener is None:
        from tqdm.auto import tqdm

        with tqdm(desc=label, total=total, delay=1.0, leave=False, disable=None) as bar:
            yield lambda: bar.update(int(bar.n < total))
        return

    done = 0

    def advance() -> None:
        nonlocal done
        done = min(done + 1, total)
        listener(label, done, total)

    listener(label, done, total)
    yield advance
