"""One thread traces at a time, and an interrupt leaves no tracing mode switched on.

PyTorch keeps much of a trace's state in globals. The lock is the one of ``torch.compile``, which
calls our passes and is called by ``torch.export``: with a second lock, two threads could deadlock.
"""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from fxsurgery.ir import mode_shims

# Raised inside these, an interrupt can be lost in a finaliser or abort Python in a destructor.
_LIBRARIES = frozenset({"torch", "sympy", "mpmath", "", *sys.stdlib_module_names})
# Raised inside these, it would leave a mode half switched, or abort PyTorch's archive writer.
_UNINTERRUPTED = ("__enter__", "__exit__", "_Patient.write")


@contextmanager
def tracing_lock() -> Iterator[None]:
    """Hold this, as a block or a decorator, to trace or to use a fake mode. It is re-entrant."""
    with mode_shims.compile_lock(), _CTRL_C.put_off():
        modes, handled = mode_shims.Modes(), sys.exception()
        try:
            interruption_point()
            yield
        except (Exception, KeyboardInterrupt) as error:
            # A mode that was left half way makes the ones around it fail as they are left.
            chain = list(_chain(error, until=handled))
            interrupt = next((e for e in chain if isinstance(e, KeyboardInterrupt)), None)
            if interrupt is None:
                raise
            for each in chain:  # Or a suspended `finally` would run later, on the restored modes.
                traceback.clear_frames(each.__traceback__)
            modes.restore()
            raise interrupt from None


def interruption_point() -> None:
    """With the lock held: act on a Ctrl-C that came while PyTorch's own code ran."""
    _CTRL_C.deliver()


def _chain(error: BaseException | None, until: BaseException | None) -> Iterator[BaseException]:
    while error is not None and error is not until:
        yield error
        error = error.__context__


class _CtrlC:
    """Inside a library, the first press waits for an interruption point. A second does not."""

    def __init__(self) -> None:
        self._usual: Callable[..., Any] | None = None
        self._pending = False

    @contextmanager
    def put_off(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()
        usual = signal.getsignal(signal.SIGINT) if on_main and self._usual is None else None
        if not callable(usual):
            yield
            return
        try:
            self._usual = usual
            signal.signal(signal.SIGINT, self._handle)
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
            self._usual, pending, self._pending = None, self._pending, False
            if pending:
                usual(signal.SIGINT, None)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._pending and self._usual is not None:
            self._pending = False
            self._usual(signal.SIGINT, frame)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        again, self._pending = self._pending, True
        module = frame.f_globals.get("__name__", "") if frame else ""
        callers = (each.f_code.co_qualname for each, _ in traceback.walk_stack(frame))
        if any(name.endswith(_UNINTERRUPTED) for name in callers):
            return
        if again or module.partition(".")[0] not in _LIBRARIES:
            self.deliver(frame)


_CTRL_C = _CtrlC()
