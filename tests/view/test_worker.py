"""Jobs and cells never run at once. Events, not sleeps, set the order."""

import threading
from types import SimpleNamespace

import pytest

from fxsurgery.progress import progress
from fxsurgery.view.workbench.worker import ASKED, IDLE, Cancelled, Job, Worker

SOON = 30


class Kernel:
    def __init__(self):
        self.events, self.log = {}, []
        self.worker = Worker(
            SimpleNamespace(events=SimpleNamespace(register=self.events.__setitem__))
        )

    def submit(self, work, urgency=ASKED):
        done = threading.Event()
        job = Job(work, lambda error: (self.log.append(error), done.set()), urgency)
        self.worker.submit(job)
        return job, done


@pytest.fixture
def kernel():
    return Kernel()


def endless(started, stop):
    def work():
        with progress("searching", 1) as advance:
            started.release()
            while not stop.wait(0.001):
                advance()

    return work


def test_a_job_waits_for_the_running_cell(kernel):
    kernel.events["pre_run_cell"]()
    _, done = kernel.submit(lambda: None)
    assert not done.wait(0.1)
    kernel.events["post_run_cell"]()
    assert done.wait(SOON)


def test_a_cell_waits_for_a_job_that_was_asked_for(kernel):
    started, stop = threading.Semaphore(0), threading.Event()
    kernel.submit(endless(started, stop))
    assert started.acquire(timeout=SOON)
    threading.Timer(0.1, stop.set).start()
    kernel.events["pre_run_cell"]()
    assert kernel.log == [None]


def test_idle_work_gives_way_to_a_cell_and_to_a_click_and_starts_again(kernel):
    started, stop = threading.Semaphore(0), threading.Event()
    _, counted = kernel.submit(endless(started, stop), IDLE)
    assert started.acquire(timeout=SOON)
    kernel.events["pre_run_cell"]()
    kernel.events["post_run_cell"]()
    assert started.acquire(timeout=SOON)
    assert kernel.submit(lambda: None)[1].wait(SOON) and not counted.is_set()
    stop.set()
    assert counted.wait(SOON)


def test_cancelling_and_errors_end_a_job_but_not_the_worker(kernel):
    started = threading.Semaphore(0)
    job, _ = kernel.submit(endless(started, threading.Event()))
    assert started.acquire(timeout=SOON)
    job.cancelled = True
    kernel.submit(lambda: 1 / 0)
    assert kernel.submit(lambda: None)[1].wait(SOON)
    assert list(map(type, kernel.log)) == [Cancelled, ZeroDivisionError, type(None)]
