"""Clicks whose work runs on the worker thread, as in a kernel. No widget or Graphviz is needed."""

import threading
from types import SimpleNamespace

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.view.workbench.controller import Controller
from fxsurgery.view.workbench.tasks import Tasks
from fxsurgery.view.workbench.worker import Worker
from tests.view.support import ignore_the_clock

EVENTUALLY = 500
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Clicks:
    """``cancel_at`` is the label of the report of progress at which Cancel is pressed."""

    def __init__(self, s):
        shell = SimpleNamespace(events=SimpleNamespace(register=lambda *_: None))
        self.tasks = Tasks(Worker(shell), self._status_changed, self._finished)
        self.controller = Controller(s, self.tasks, {})
        self.cancel_at, self.threads = None, set()
        self._changed = threading.Condition(self.tasks.lock)

    def _status_changed(self):
        busy = self.tasks.status["busy"]
        if busy and busy["label"] == self.cancel_at:
            self.cancel_at = None
            self.controller.handle("cancel", {})

    def _finished(self):
        self.threads.add(threading.current_thread().name)
        self.controller.follow()
        self._changed.notify_all()

    def _wait(self, condition):
        assert self._changed.wait_for(condition, EVENTUALLY)
        assert self.threads == {"fxsurgery"}

    def press(self, action, **details):
        """The notice that the click ends in, if any."""
        with self._changed:
            self.tasks.notice = None
            self.controller.handle(action, details)
            self._wait(lambda: not self.tasks.status["busy"])
            notice = self.tasks.notice or {"tone": "", "text": ""}
        assert notice["tone"] != "error", notice["text"]
        return notice["text"]

    def card(self, name):
        card = self.controller.cards[name]
        with self._changed:
            card.work_ahead()
            self._wait(lambda: not self.tasks.is_running("advice"))
            return card.content()


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return request.param


def llama(device):
    model, (ids,) = fxs.demo.tiny_llama(layers=1)
    return fxs.Surgery(model.to(device), (ids.to(device),))


def test_verify_and_profile(device):
    s = llama(device)
    s.apply(passes.replace_with_triton)
    clicks = Clicks(s)
    clicks.press("verify")
    assert clicks.card("error")["tone"] == "good", s.last_report
    assert set(s.last_report.implementations.values()) == {
        "kernel" if device == "cuda" else "reference"
    }

    clicks.press("profile", cuda_graph=device == "cuda")
    card = clicks.card("time")
    assert device in card["headline"]
    assert [bar["label"] for bar in card["bars"]] == ["original", "replace_with_triton"]
    assert card["advice"]["rows"], card["advice"]["note"]
    assert all(0 < row["share"] <= 1 for row in card["advice"]["rows"])


@pytest.mark.parametrize(("action", "label"), [("verify", "verify"), ("optimize", "time")])
def test_cancel_leaves_nothing_behind_and_the_next_click_works(device, action, label):
    s = llama(device)
    step = s.apply(passes.fuse_rms_norm)
    clicks = Clicks(s)
    clicks.cancel_at = label
    assert clicks.press(action).endswith("ing was cancelled.")
    assert s.steps == (step,) and s.last_report is None
    clicks.press("verify")
    assert s.last_report.ok


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("compile", "cuda_graph"), [(False, False), (False, True), (True, True)], ids=str
)
def test_optimize(compile, cuda_graph, monkeypatch):
    ignore_the_clock(monkeypatch)
    s = llama("cuda")
    clicks = Clicks(s)
    summary = clicks.press("optimize", compile=compile, cuda_graph=cuda_graph)
    assert summary.startswith("Kept ") and "cuda" in summary
    assert ("CUDA graph" in summary) == cuda_graph
    bars = clicks.card("optimize")["bars"]
    assert bars[0]["label"].startswith("eager") and bars[-1]["label"] == "optimized"
    assert (bars[1]["label"] == "torch.compile") == compile
    assert s.steps and not [bar for bar in bars if "does not verify" in bar.get("note", "")]
    assert s.verify().ok  # On this thread, with the kernels that the worker compiled.
