"""Cancel by way of the kernel's control channel, which is read even while a cell waits or runs."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from fxsurgery.view.workbench.tasks import Tasks

_MESSAGE = "fxsurgery_cancel"  # As link.js sends it.
_TASKS: WeakValueDictionary[str, Tasks] = WeakValueDictionary()


def listen(kernel: Any, workbench: str, tasks: Tasks) -> bool:
    """Whether the kernel has such a channel."""
    if not hasattr(kernel, "control_handlers"):
        return False
    kernel.control_handlers[_MESSAGE] = _cancel
    _TASKS[workbench] = tasks
    return True


def _cancel(_stream: Any, _identity: Any, message: dict[str, Any]) -> None:
    if (tasks := _TASKS.get(message["content"].get("workbench"))) is not None:
        tasks.cancel()
