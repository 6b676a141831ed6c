"""One program's values in float64, how far rounding could move them, and a search among them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from fxsurgery.comparison.weights import Weights
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.program import Program
from fxsurgery.runtime.running import on_device
from fxsurgery.verify.compare import HUGE, Truth, as_real
from fxsurgery.verify.float64 import WIDER, Float64
from fxsurgery.verify.noise import perturbed
from fxsurgery.verify.outputs import named_outputs

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_SKETCH = 16


def distance(x: Any, y: Any) -> float:
    """The relative L2 error of ``y``, in ``x``'s shape. Neither fills nor NaN can hide one."""
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        if x.numel() != y.numel() or x.is_complex() != y.is_complex():
            return math.inf
        y = y.to(x.device).reshape(x.shape)
        if x.dtype == y.dtype and x.itemsize > 1 and torch.equal(x, y):
            return 0.0
    elif not all(isinstance(each, int | float) for each in (x, y)):
        return 0.0 if type(x) is type(y) and x == y else math.inf
    truth, other = Truth(x), as_real(y)
    if not truth.all_ordinary:  # The least number of one dtype is minus infinity for another.
        truth = Truth(_infinite_if_huge(truth.values))
        other = _infinite_if_huge(other)
    if truth.misplaced(other):
        return math.inf
    rest = truth.without_fills()
    return max(truth.distance(other).l2, rest.distance(other).l2 if rest is not truth else 0.0)


def _infinite_if_huge(x: Tensor) -> Tensor:
    return x.where(x.abs() < HUGE, x * math.inf)


class Rounded(NamedTuple):
    """A value as it is when what it is computed from is rounded once more."""

    value: Any
    reads_own: bool = False  # A weight whose numbers the other side lacks.
    reads_codes: bool = False  # Such a weight in 8 bits or in integers.


class Values:
    """``settled`` are the nodes whose value the other program has too."""

    def __init__(
        self, program: Program, given: Mapping[Node, Any], weights: Weights, device: torch.device
    ) -> None:
        self.program, self.runner, self._weights = program, Float64(device), weights
        results: Any = program.graph.output_node().args[0]
        named = named_outputs(program, results)
        self.outputs = {name: result for name, result in named.items() if result is not None}
        live = graphs.ancestors(x for x in self.outputs.values() if isinstance(x, Node))
        self.calls = [node for node in live if node.op == "call_function"]
        self.of = {node: weights.values.get(node, value) for node, value in given.items()}
        self.of |= {n: self.runner._attribute(n) for n in live if n.op == "get_attr"}
        self.of |= {n: on_device(given[n], device) for n in program.user_inputs}
        self.settled: set[Node] = set()
        self._rounded: dict[Node, Rounded] = {}

    def compute(self, node: Node) -> Any:
        self.of[node] = self._call(node, self.of.__getitem__)
        return self.of[node]

    def _call(self, node: Node, lookup: Callable[[Node], Any]) -> Any:
        return self.runner.call(node, *fx.map_arg((node.args, node.kwargs), lookup))

    def is_constant(self, node: Node) -> bool:
        return set(graphs.ancestors([node])).isdisjoint(self.program.user_inputs)

    def settle(self, node: Node) -> None:
        self.settled.add(node)
        for stale in (node, *self.downstream(node, self._rounded)):
            self._rounded.pop(stale, None)

    def downstream(self, node: Node, among: Container[Node]) -> set[Node]:
        """What is computed from the node, up to the next settled values."""
        return self._reached(node, lambda n: n.users, among.__contains__)

    def upstream(self, node: Node) -> list[Node]:
        """The node and the calls that it is computed by, since the last settled values."""
        return sorted({node} | self._reached(node, lambda n: n.all_input_nodes, _is_call))

    def _reached(
        self, start: Node, step: Callable[[Node], Iterable[Node]], admits: Callable[[Node], bool]
    ) -> set[Node]:
        found, pending = set[Node](), [start]
        while pending:
            new = {n for n in step(pending.pop()) if n not in self.settled and admits(n)} - found
            found |= new
            pending += new
        return found

    def rounded(self, node: Node) -> Rounded:
        """Settled values are rounded to float32, and computed weights to their own dtype."""

        def is_missing(each: Node) -> bool:
            return _is_call(each) and each not in self._rounded and each not in self.settled

        missing = self._reached(node, lambda n: n.all_input_nodes, is_missing)
        for each in sorted({node} | missing) if is_missing(node) else ():
            read = {source: self._known(source) for source in each.all_input_nodes}
            value = self._call(each, {n: known.value for n, known in read.items()}.__getitem__)
            if nodes.op_name(each) in self.runner.narrow and nodes.is_tensor(each):
                value = perturbed(value.to(nodes.value_of(each).dtype), 0)
            own, codes = (any(known[flag] for known in read.values()) for flag in (1, 2))
            self._rounded[each] = Rounded(value, own, codes)
        return self._known(node)

    def _known(self, node: Node) -> Rounded:
        if node in self._rounded:
            return self._rounded[node]
        value = self.of[node]
        if node in self._weights.computed:
            return Rounded(perturbed(value, len(node.name)), True)
        if node in self._weights.own:
            return Rounded(value, True, value.dtype not in WIDER and value.dtype not in _NARROWER)
        if isinstance(value, Tensor) and value.dtype in _NARROWER:
            value = value.to(_NARROWER[value.dtype]).to(value.dtype)
        return Rounded(value)


def _is_call(node: Node) -> bool:
    return node.op == "call_function"


class Index:
    """Finds the tensors that lie near a given one, by a few random sums of each."""

    def __init__(self, values: Mapping[Node, Any]) -> None:
        self._factors = torch.empty(0)
        groups: dict[int, dict[Node, Tensor]] = defaultdict(dict)
        for node, value in values.items():
            if isinstance(value, Tensor) and value.numel():
                groups[value.numel()][node] = self._sketch(value)
        self._groups = {n: (list(of), torch.stack(list(of.values()))) for n, of in groups.items()}

    def nearest(self, value: Any) -> dict[Node, float]:
        """Each node with as many elements, and about its relative distance. Nearest first."""
        if not isinstance(value, Tensor) or value.numel() not in self._groups:
            return {}
        members, sketches = self._groups[value.numel()]
        gaps = (sketches - self._sketch(value)).norm(dim=1) / sketches.norm(dim=1)
        gaps, order = gaps.nan_to_num(0.0, math.inf).sort(stable=True)
        return {members[i]: gap for i, gap in zip(order.tolist(), gaps.tolist(), strict=True)}

    def _sketch(self, value: Tensor) -> Tensor:
        flat = as_real(value).flatten().nan_to_num(1.0)
        flat = flat.where(flat.abs() < HUGE, flat.sign())
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH))
        while len(self._factors) < len(flat):  # Those drawn so far must stay.
            generator = torch.Generator().manual_seed(len(self._factors))
            more = torch.randn(max(len(self._factors), 1 << 12), generator=generator)
            self._factors = torch.cat([self._factors.to(flat.device), more.to(flat.device)])
        return (flat * self._factors[: len(flat)]).view(-1, _SKETCH).sum(0).cpu()
