"""The notebook widget."""

from __future__ import annotations

import base64
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.surgery import Surgery
from fxsurgery.view.controller import Controller
from fxsurgery.view.drawing import Drawing
from fxsurgery.view.panels import Panels
from fxsurgery.view.resources import asset
from fxsurgery.view.scene import Scene, first_opened
from fxsurgery.view.tasks import Tasks
from fxsurgery.view.worker import WANTED, worker_for

# There is no bundler: the scripts share one module's scope, in this order.
_SCRIPTS = "dom canvas stage passes inspector results toolbar timeline main"


def _panel() -> Any:
    return traitlets.Dict().tag(sync=True)


class Workbench(anywidget.AnyWidget):
    """A view of a ``Surgery`` in which every click is one call on it."""

    _esm = asset(*(f"{name}.js" for name in _SCRIPTS.split()))
    _css = asset("theme.css", "graph.css", "stage.css", "workbench.css")

    _pictures, _stage, _history, _passes = _panel(), _panel(), _panel(), _panel()
    _details, _results, _listing, _hits, _status = _panel(), _panel(), _panel(), _panel(), _panel()
    _still_class = traitlets.Unicode().tag(sync=True)

    def __init__(self, surgery: Surgery) -> None:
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
        first = {f"_{name}": panel for name, panel in self._panels.all().items()}
        still_class = f"fxs-still-{uuid.uuid4().hex}"
        super().__init__(**first, _status=self._tasks.status, _still_class=still_class)
        self.on_msg(lambda _widget, message, _buffers: self._receive(message))
        worker.after_each_cell(self._catch_up)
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
        return {**self._still(), **data}, metadata

    def _ipython_display_(self) -> None:
        """JupyterLab shows no fallback for a widget without a kernel, so the still picture is
        an output of its own, which the live widget hides."""
        if not hasattr(get_ipython(), "kernel"):  # A terminal shows neither.
            display({"text/plain": repr(self._controller.surgery)}, raw=True)
            return
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        self._still_of = self._controller.stage.program
        display(self._still(), raw=True, display_id=self._still_class)

    def _still(self) -> dict[str, str]:
        stage = self._controller.stage
        outline = stage.explorer.outline(stage.program)
        try:
            svg = Drawing(Scene(outline, first_opened(outline))).svg
        except SurgeryError as error:
            return {"text/plain": str(error)}
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        image = f'<img class="{self._still_class}" alt="The graph" src="{source}">'
        return {"text/html": image, "image/svg+xml": svg, "text/plain": repr(self)}

    # ----------------------------------------------------------------------------- messages

    def _receive(self, message: dict[str, Any]) -> None:
        arguments = dict(message)
        action = arguments.pop("do", "")
        with self._tasks.lock:
            try:
                self._controller.follow()
                if action == "attach":
                    self._views.add(arguments["view"])
                elif action == "detach":
                    self._views.discard(arguments["view"])
                else:
                    if action not in ("search", "cancel"):
                        self._tasks.notice = None
                    getattr(self._controller, f"on_{action}")(**arguments)
            except Exception as error:
                self._tasks.say(in_words(error), "error")
            self._publish()
            self.send({"answered": action})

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
        if self._still_of not in (None, self._controller.stage.program):
            self._still_of = self._controller.stage.program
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
