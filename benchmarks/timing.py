"""Time several callables in turn on the GPU, and print the figures with their hardware."""

from __future__ import annotations

import importlib.metadata
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_FLUSH_BYTES = 256 << 20
_HEAD_START_CYCLES = 600_000  # about 0.3 ms, in which the host queues the timed launches


def hardware() -> str:
    if not torch.cuda.is_available():
        return f"CPU, torch {torch.__version__}"
    triton = importlib.metadata.version("triton")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton}"


def time_in_turn(
    calls: Mapping[str, Callable[[], object]], rounds: int = 30, *, with_host: bool = False
) -> dict[str, float]:
    """Median microseconds of each call, from a cold L2 cache.

    Every round runs each call once, so drifting clocks affect all alike. The order is shuffled,
    since a call that draws much power slows the next. ``with_host`` counts the time that the GPU
    waits for Python, as a whole model would; otherwise the host runs ahead.
    """
    for call in (*calls.values(), *calls.values()):
        call()
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in calls}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.sum()  # a read: written lines would be evicted at the timed call's expense
            if with_host:
                torch.cuda.synchronize()
            else:
                torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            calls[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in events.items()
    }


def host_milliseconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The median time in which a call returns, with the GPU idle at the start."""
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        samples.append(time.perf_counter() - started)
    return 1000 * statistics.median(samples) / repeats


def _kernels_of(call: Callable[[], object]) -> list[Any]:
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with profiler:
        call()
        torch.cuda.synchronize()
    return list(profiler.key_averages())


def busy_microseconds(call: Callable[[], object]) -> float:
    """The time of a call's kernels alone, which no CUDA graph of it could beat."""
    return statistics.median(sum(k.device_time_total for k in _kernels_of(call)) for _ in range(3))


def kernel_times(name: str, call: Callable[[], object]) -> None:
    events = sorted(_kernels_of(call), key=lambda event: -event.device_time_total)
    events = [event for event in events if event.device_time_total >= 50]
    rows = [
        {
            "kernel": event.key[:60],
            "calls": event.count,
            "ms": f"{event.device_time_total / 1000:.2f}",
        }
        for event in events
    ]
    print_table(f"The kernels of {name}", rows)


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    """A Markdown table with one column for each key that any row has."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n{title} ({hardware()})\n")
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(figure(row.get(column, '')) for column in columns)} |", flush=True)


def ratio(ours: float, theirs: float, target: float = 0.0) -> str:
    """How many times as fast ours is, and the target if that falls short of it."""
    return f"{theirs / ours:.2f}x" + (f", misses {target}x" if theirs / ours < target else "")


def figure(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
