"""Where a kernel of one's own would pay: the stretches of a graph that no pass covers."""

from __future__ import annotations

import functools
import math
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.inspection.flops import flops
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.shims import OpOverload, pytree
from fxsurgery.progress import checkpoint
from fxsurgery.timing.profile import ProgramProfile

_GATHERS = ("embedding", "index", "index_select", "gather", "take")
_LONGEST = 24  # Operators. More is no longer one kernel's work.
# Bytes to copy, and the side of a product: large enough to leave the caches and fill the device.
_PROBES = {"cpu": (2**26, 768), "cuda": (2**28, 4096)}


@dataclass(frozen=True)
class Stretch:
    """Nodes that one kernel could compute, at each of some ``places``. Figures are their sums."""

    places: list[list[Node]]
    ms: float
    bytes: int
    flops: int

    @property
    def title(self) -> str:
        tally = Counter(nodes.op_name(node) for node in self.places[0] if not _is_free(node))
        return ", ".join(f"{n} {name}" if n > 1 else name for name, n in tally.items())

    def bounds(self, device: torch.device) -> dict[str, float]:
        """The least milliseconds that its bytes need, and its FLOPs."""
        bounds = {"memory": self.bytes / _bytes_per_ms(device)}
        dtype = _tensors(self.places[0][-1])[0].dtype
        if self.flops and dtype.is_floating_point and dtype.itemsize > 1:
            bounds["arithmetic"] = self.flops / _flops_per_ms(device, dtype)
        return bounds


def uncovered(timed: ProgramProfile, covered: Collection[Node]) -> list[Stretch]:
    """Costliest first. Stretches of the same operators on the same types count as one."""
    program, alike = timed.program, defaultdict(list)
    for group in _groups(
        [node for node in program.names if _is_open(node, covered)], program.names
    ):
        if trimmed := _trimmed(group):
            types = (nodes.type_of(nodes.value_of(node)) for node in (*_inputs(trimmed), *trimmed))
            alike[(*(node.target for node in trimmed), *types)].append(trimmed)
    found = [
        Stretch(
            places,
            sum(timed.node_ms.get(program.names[node], 0.0) for place in places for node in place),
            sum(map(_traffic, places)),
            sum(_number(flops(node), node) for place in places for node in place),
        )
        for places in alike.values()
    ]
    return sorted((each for each in found if each.ms), key=lambda each: -each.ms)


def _is_open(node: Node, covered: Collection[Node]) -> bool:
    if node.target is operator.getitem:
        return _is_open(node.all_input_nodes[0], covered)
    plain = isinstance(nodes.unwrap(node.target), OpOverload) and custom_op_of(node) is None
    return plain and node not in covered and bool(_tensors(node)) and not nodes.is_random(node)


def _groups(open_nodes: Sequence[Node], ordered: Collection[Node]) -> list[list[Node]]:
    """A product stands alone. Other neighbours join unless a path between them leaves the group.

    ``depth`` counts the groups on the longest way to a node, so such a path changes it.
    """
    light = {node for node in open_nodes if not flops(node)}
    depth: dict[Node, int] = {}
    group_of = {node: [node] for node in open_nodes}
    for node in ordered:
        sources = node.all_input_nodes
        steps = (depth[s] + (s not in light or node not in light) for s in sources)
        depth[node] = max(steps, default=0)
        if node not in light:
            continue
        near = [group_of[s] for s in sources if s in light and depth[s] == depth[node]]
        joined = {member for group in (*near, [node]) for member in group}
        if len(joined) > _LONGEST:
            depth[node] += 1
        else:
            group_of.update(dict.fromkeys(joined, sorted(joined)))
    return list({id(group): group for group in group_of.values()}.values())


def _is_free(node: Node) -> bool:
    """A view moves no data. A reshape may have to."""
    return nodes.aliased_input(node) is not None and nodes.op_name(node) not in (
        "reshape",
        "contiguous",
    )


def _trimmed(group: Sequence[Node]) -> list[Node]:
    """Without the views at its ends, so that a slice counts for its own size."""
    kept = list(group)
    for node in group:
        if _is_free(node) and not any(source in kept for source in node.all_input_nodes):
            kept.remove(node)
    for node in kept[::-1]:
        if _is_free(node) and not any(user in kept for user in node.users):
            kept.remove(node)
    return kept


def _inputs(place: Sequence[Node]) -> list[Node]:
    sources = (source for node in place for source in node.all_input_nodes)
    return [source for source in dict.fromkeys(sources) if source not in place]


def _traffic(place: Sequence[Node]) -> int:
    """Each input is read once and each result written once; of a table, only what is looked up."""

    def read(source: Node) -> int:
        users = [user for user in source.users if user in place]
        if all(nodes.op_name(u) in _GATHERS and u.args[0] is source for u in users):
            return min(_size(source), sum(map(_size, users)))
        return _size(source)

    leaving = (
        node
        for node in place
        if any(user not in place and not nodes.is_metadata_check(user) for user in node.users)
    )
    return sum(map(read, _inputs(place))) + sum(map(_size, leaving))


def _tensors(node: Node) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(nodes.value_of(node)) if isinstance(x, torch.Tensor)]


def _size(node: Node) -> int:
    total = 0
    for tensor in _tensors(node):
        strides = tensor.stride() if tensor.layout == torch.strided else tensor.shape
        stored = (n for n, step in zip(tensor.shape, strides, strict=True) if _at_example(step))
        total += math.prod(map(_at_example, stored)) * tensor.element_size()
    return total


def _at_example(size: Any) -> int:
    """A size that depends on values has no example. One keeps the bound a bound."""
    known = shims.example_size(size)
    return known if isinstance(known, int) else 1


def _number(count: Any, node: Node) -> int:
    """A count in terms of dynamic sizes, at the example's."""
    if isinstance(count, int):
        return count
    sizes = (n for each in (node, *node.all_input_nodes) for x in _tensors(each) for n in x.shape)
    examples = {shims.expression(n): _at_example(n) for n in sizes if not isinstance(n, int)}
    known = count.subs(examples)
    return int(known.subs(dict.fromkeys(known.free_symbols, 1)))


@functools.cache
def _bytes_per_ms(device: torch.device) -> float:
    source = torch.ones(_PROBES[device.type][0] // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_ms(lambda: target.copy_(source), device)


@functools.cache
def _flops_per_ms(device: torch.device, dtype: torch.dtype) -> float:
    side = _PROBES[device.type][1]
    square = torch.ones(side, side, dtype=dtype, device=device)
    return 2 * side**3 / _best_ms(lambda: square @ square.T, device)


def _best_ms(work: Callable[[], object], device: torch.device) -> float:
    calls, times = 8 if device.type == "cuda" else 1, []
    for _ in range(4):
        checkpoint()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(1000 * (time.perf_counter() - start) / calls)
    return min(times)
