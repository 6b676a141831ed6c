"""What each node of a program costs, and the memory and kernels that a call needs."""

from __future__ import annotations

import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.calling import in_order
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, pytree
from fxsurgery.runtime.running import Runner
from fxsurgery.timing.stopwatch import Call

_RUNS = 3
_CYCLES_PER_SECOND = 2e9
_LONGEST_HEAD_START = 2e-3  # In seconds. A node that takes the host longer waits for the GPU.


class Costs(NamedTuple):
    node_ms: dict[str, float]
    peak_bytes: int
    kernels: int | None


def costs(program: Program, call: Call, device: torch.device) -> Costs:
    node_ms, stopwatch = _timed(program, call, device)
    if device.type != "cuda":
        return Costs(node_ms, stopwatch.peak_bytes, len(stopwatch.laps))
    peak_bytes = _peak_on_gpu(call, device)
    call.reset()
    return Costs(node_ms, peak_bytes, _kernels_launched(call, device))


def milliseconds(program: Program, call: Call, device: torch.device) -> dict[str, float]:
    return _timed(program, call, device)[0]


def _timed(
    program: Program, call: Call, device: torch.device
) -> tuple[dict[str, float], _Stopwatch]:
    """``call`` is warmed up. Nodes are timed as the module runs them when it is not compiled."""
    lowered, runs = call.entry.lowered.in_place, []
    ordered = map(in_order, program.calling.flatten(call.args, call.kwargs), program.input_orders)
    given = call.entry.values(list(ordered))
    names = {
        node: f"{path}/{node.name}" if path else node.name
        for path, nested in graphs.nested_graphs(lowered)
        for node in nested.graph.nodes
    }
    host_seconds: dict[Node, float] = {}
    for _ in range(_RUNS + (device.type == "cuda")):  # There the first run measures the host.
        stopwatch = _Stopwatch(device, given, host_seconds)
        stopwatch.run(lowered, given)
        runs.append({names[node]: ms for node, ms in stopwatch.milliseconds().items()})
        call.reset()
    node_ms = {
        name: statistics.median(run.get(name, 0.0) for run in runs[-_RUNS:])
        for name, node in program.nodes.items()
        if node.op == "call_function"
    }
    return node_ms, stopwatch


class _Stopwatch(Runner):
    """Times each operator that computes something. A view costs the device nothing."""

    def __init__(
        self, device: torch.device, given: Sequence[Any], host_seconds: dict[Node, float]
    ) -> None:
        super().__init__(device)
        self._host_seconds = host_seconds
        self.laps: list[tuple[Node, Any, Any]] = []
        self.peak_bytes = 0
        self._given = _storages(given)
        self._live: dict[Node, dict[int, int]] = {}

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(nodes.operator_of(node), OpOverload):
            return super().compute(node, args, kwargs)
        if self.device.type == "cuda" and node in self._host_seconds:
            # The GPU is kept busy until the node is queued, or the events would time Python.
            head_start = min(2 * self._host_seconds[node], _LONGEST_HEAD_START)
            shims.stall_gpu(int(head_start * _CYCLES_PER_SECOND))
        started, start = time.perf_counter(), self._now()
        result = super().compute(node, args, kwargs)
        end, took = self._now(), time.perf_counter() - started
        if nodes.writes(node) or _storages(result).keys() - _storages((args, kwargs)).keys():
            self.laps.append((node, start, end))
            self._host_seconds[node] = took
        return result

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        if self.device.type == "cuda" or node.op != "call_function":
            return
        self._live = {
            n: held for n, held in self._live.items() if n in values or n.graph is not node.graph
        }
        self._live[node] = _storages(values[node])
        held = {key: size for each in self._live.values() for key, size in each.items()}
        live = sum(size for key, size in held.items() if key not in self._given)
        self.peak_bytes = max(self.peak_bytes, live)

    def _now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def milliseconds(self) -> dict[Node, float]:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize(self.device)
        totals: dict[Node, float] = defaultdict(float)
        for node, start, end in self.laps:
            totals[node] += start.elapsed_time(end) if on_gpu else 1000 * (end - start)
        return totals


def _storages(values: Any) -> dict[int, int]:
    tensors = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
    storages = (x.untyped_storage() for x in tensors if x.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def _peak_on_gpu(call: Callable[[], Any], device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _kernels_launched(call: Callable[[], Any], device: torch.device) -> int | None:
    """None where the machine does not let PyTorch's profiler see the GPU."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            call()
            torch.cuda.synchronize(device)
    on_gpu = torch.autograd.DeviceType.CUDA
    return sum(event.device_type == on_gpu for event in profiler.events() or ()) or None
