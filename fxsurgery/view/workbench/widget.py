"""The notebook widget."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from fxsurgery.comparison.report import Comparison
from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.surgery import Surgery
from fxsurgery.view.picture.still import still
from fxsurgery.view.resources import asset
from fxsurgery.view.workbench import control_channel
from fxsurgery.view.workbench.controller import Controller
from fxsurgery.view.workbench.panels import Panels
from fxsurgery.view.workbench.tasks import Tasks
from fxsurgery.view.workbench.worker import WANTED, worker_for

# There is no bundler: the scripts share one module's scope, in this order.
_SCRIPTS = "dom link keys canvas stage passes inspector results toolbar timeline main"


def _panel() -> Any:
    return traitlets.Dict().tag(sync=True)


class Workbench(anywidget.AnyWidget):
    """A view of a ``Surgery`` in which every click is one call on it.

    Given what ``compare`` returned, it opens on the two programs side by side.
    """

    _esm = asset(*(f"{name}.js" for name in _SCRIPTS.split()))
    _css = asset("theme.css", "graph.css", "stage.css", "workbench.css")

    _pictures, _stage, _history, _passes = _panel(), _panel(), _panel(), _panel()
    _details, _results, _listing, _hits, _status = _panel(), _panel(), _panel(), _panel(), _panel()
    _link = _panel()

    def __init__(self, surgery: Surgery | Comparison) -> None:
        compared = surgery if isinstance(surgery, Comparison) else None
        if compared is not None:
            surgery = Surgery(compared.b)
            surgery.last_comparison = compared
        if not isinstance(surgery, Surgery):
            raise SurgeryError(
                f"Workbench takes a Surgery, not {type(surgery).__name__}. "
                "Make one: fxs.Surgery(model, inputs)."
            )
        shell = get_ipython()
        worker = worker_for(shell if hasattr(shell, "kernel") else None)
        self._tasks = Tasks(worker, self._publish_status, self._publish)
        self._controller = Controller(surgery, self._tasks, shell.user_ns if shell else {})
        self._panels = Panels(self._controller)
        self._views: set[str] = set()
        self._still_of: Any = None
        self._controller.follow()
        if compared is not None:
            self._controller.handle("difference", {})
        first = {f"_{name}": panel for name, panel in self._panels.all().items()}
        uid = uuid.uuid4().hex
        self._still_class = f"fxs-still-{uid}"
        has_control = control_channel.listen(getattr(shell, "kernel", None), uid, self._tasks)
        link = {"id": uid, "still": self._still_class, "control": has_control}
        super().__init__(**first, _status=self._tasks.status, _link=link, model_id=uid)
        self.on_msg(lambda _widget, message, _buffers: self._receive(message))
        worker.after_each_cell(self._after_cell)
        observer = _weakly(self._catch_up)
        surgery._observers.append(observer)
        self._stop_observing = weakref.finalize(self, surgery._observers.remove, observer)

    def __repr__(self) -> str:
        return f"<Workbench on {self._controller.surgery.original.name}>"

    def close(self) -> None:
        """Remove the widget from the page, and stop following the surgery."""
        if hasattr(self, "_stop_observing"):
            self._stop_observing()
            self._views.clear()
            self._still_of = None
            self._tasks.cancel(everything=True)
        super().close()

    # ------------------------------------------------------------------------------ display

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**self._still(after_widget=False), **data}, metadata

    def _ipython_display_(self) -> None:
        """JupyterLab shows no fallback for a widget without a kernel, so the still picture is
        an output of its own, which the live widget hides."""
        if not hasattr(get_ipython(), "kernel"):  # A terminal shows neither.
            display({"text/plain": repr(self._controller.surgery)}, raw=True)
            return
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        self._still_of = self._controller.surgery.entries
        display(self._still(), raw=True, display_id=self._still_class)

    def _still(self, after_widget: bool = True) -> dict[str, str]:
        explorer, entries = self._controller.stage.explorer, self._controller.surgery.entries
        outlines = {name: explorer.outline(program) for name, program in entries.items()}
        return still(outlines, self._still_class, after_widget)

    # ----------------------------------------------------------------------------- messages

    def _receive(self, message: dict[str, Any]) -> None:
        arguments = dict(message)
        action, ticket = arguments.pop("do", ""), arguments.pop("ticket", None)
        with self._tasks.lock:
            try:
                self._controller.follow()
                if action == "attach":
                    self._views.add(arguments["view"])
                elif action == "resend":
                    self.send_state([f"_{name}" for name in (*self._panels.all(), "status")])
                elif action == "detach":
                    self._views.discard(arguments["view"])
                else:
                    if action not in ("search", "cancel"):
                        self._tasks.notice = None
                    self._controller.handle(action, arguments)
            except Exception as error:
                self._tasks.say(in_words(error), "error")
            self._publish()
            self.send({"answered": ticket})

    def _after_cell(self) -> None:
        with self._tasks.lock:
            self._controller.after_cell()
            self._panels.after_cell()
            self._catch_up()

    def _catch_up(self) -> None:
        """Once the running cell is over, so that a loop of steps is not slowed by drawing."""
        with self._tasks.lock:
            if self._views and not self._tasks.is_running("catch up"):
                self._tasks.run_quietly("catch up", lambda: None, WANTED)

    def _publish(self) -> None:
        if self.comm is None:
            return
        try:
            self._controller.follow()
            panels = self._panels.all()
        except Exception as error:
            self._tasks.say(f"The view could not be updated. {in_words(error)}", "error")
            self._publish_status()
            return
        with self.hold_sync():
            for name, panel in panels.items():
                setattr(self, f"_{name}", panel)
            self._publish_status()
        if self._still_of not in (None, self._controller.surgery.entries):
            self._still_of = self._controller.surgery.entries
            update_display(self._still(), raw=True, display_id=self._still_class)
        if self._views:
            self._controller.work_ahead()

    def _publish_status(self) -> None:
        self._status = self._tasks.status


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call
