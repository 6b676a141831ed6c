"""Run the parts of a benchmark as processes that compile side by side and time in turn."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fxsurgery.timing import node_times, stopwatch

_ROSTER = "FXSURGERY_BENCHMARK_ROSTER"  # A file with the process groups, which is also the lock.
_SECONDS_TO_DRAIN = 0.1  # What a paused process has queued on the GPU still runs.


def run(module: str, jobs: Sequence[Sequence[str]], timeout: float) -> None:
    """``python -m module *job`` for each job. Output is printed whole, in the order of the jobs."""
    with ExitStack() as stack:
        roster = stack.enter_context(tempfile.NamedTemporaryFile("w"))
        threads = str(max(1, (os.cpu_count() or 1) // len(jobs)))
        env = {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_NUM_THREADS": threads, **os.environ}
        running = []
        for job in jobs:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, *job],
                stdout=log,
                stderr=log,
                env={**env, _ROSTER: roster.name},
                process_group=0,
            )
            stack.callback(_signal, [process.pid], signal.SIGKILL)
            print(process.pid, file=roster, flush=True)
            running.append((process, log))
        deadline, failed = time.monotonic() + timeout, []
        for job, (process, log) in zip(jobs, running, strict=True):
            with suppress(subprocess.TimeoutExpired):  # It is reported as failed below.
                process.wait(max(0.0, deadline - time.monotonic()))
            log.seek(0)
            print(log.read(), end="", flush=True)
            failed += [" ".join(job)] * (process.returncode != 0)
    if failed:
        raise SystemExit(f"Failed, or not done in {timeout:.0f} s: {'; '.join(failed)}")


@contextmanager
def alone() -> Iterator[None]:
    """Pause the other parts, so that neither the GPU nor the host is shared."""
    if _ROSTER not in os.environ:
        yield
        return
    with Path(os.environ[_ROSTER]).open() as roster:
        fcntl.flock(roster, fcntl.LOCK_EX)
        others = [group for group in map(int, roster) if group != os.getpgrp()]
        _signal(others, signal.SIGSTOP)
        try:
            time.sleep(_SECONDS_TO_DRAIN)
            yield
        finally:
            _signal(others, signal.SIGCONT)


def let_optimize_time_alone() -> None:
    time_calls = stopwatch.time_calls
    node_times.milliseconds = alone()(node_times.milliseconds)

    def timed_alone(groups: Any, device: torch.device) -> Any:
        for group in groups:  # Compile first: a paused process may hold the lock of a cache.
            stopwatch.warmed_up(group, device)
        torch.cuda.empty_cache()
        with alone():
            return time_calls(groups, device)

    stopwatch.time_calls = timed_alone


def _signal(groups: Sequence[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError):  # That part has ended.
            os.killpg(group, number)
