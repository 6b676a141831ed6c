"""Run ``b`` in float64 along ``a``'s values.

Wherever ``b`` reaches a value of ``a``, it goes on from ``a``'s, so no error is carried further.
Values between those may be another spelling. So a landmark that differs is only a suspect: it is
cleared if the two meet again, and otherwise ``b`` is put right there and goes on.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fxsurgery.comparison.landmarks import landmarks
from fxsurgery.comparison.origin import Pair, Tracer
from fxsurgery.comparison.values import Index, Values, distance
from fxsurgery.comparison.weights import Weights
from fxsurgery.verify.judge import SAME_FUNCTION

_NEAR = 0.1  # No rounding of a weight explains more.
_UNRELATED = 0.7
_FACTOR = 3.0
_EQUAL = 1e-12
_FAINT = 10 * SAME_FUNCTION
# Once one difference is certain, a suspect is followed only past so many landmarks.
_PATIENCE = 6


@dataclass(frozen=True)
class Meeting:
    """Two nodes that stand for each other. With a ``reason``, they differ."""

    a: Node
    b: Node
    error: float
    module: str
    reason: str = ""


class _Suspicion(NamedTuple):
    """The earliest landmark that differs upstream, and how many do on the way from there."""

    first: Pair
    count_since: int = 0


class Walk:
    def __init__(self, a: Values, b: Values, weights: Weights) -> None:
        self._a, self._b, self._tracer = a, b, Tracer(a, b, weights)
        for node in a.calls:
            a.compute(node)
        self._index = Index({node: a.of[node] for node in (*a.program.user_inputs, *a.calls)})
        self.landmarks = landmarks(a, b, weights)
        self.matches: dict[Node, Meeting] = {}
        self.differences: list[Meeting] = []
        self._suspicions: dict[Node, _Suspicion] = {}

    def run(self, outputs: list[Pair]) -> None:
        pending = list(outputs)
        while suspect := self._advance() or self._first_unresolved(pending):
            if not self._put_right(*suspect) and suspect in pending:
                pending.remove(suspect)

    def _advance(self) -> Pair | None:
        """Compute what is missing of ``b``, until a suspect is past doubt."""
        for node in self._b.calls:
            if node not in self._b.of and (suspect := self._visit(node)):
                return suspect
        return None

    def _first_unresolved(self, outputs: list[Pair]) -> Pair | None:
        open_ = [(x, y) for x, y in outputs if self._error_if_same(x, y) is None]
        suspects = [
            self._suspicions[y].first if y in self._suspicions else (x, y) for x, y in open_
        ]
        return min(suspects, key=lambda pair: pair[1], default=None)

    def _visit(self, node: Node) -> Pair | None:
        a, b = self._a, self._b
        nearest = self._index.nearest(b.compute(node))
        self._suspicions.pop(node, None)
        near = list(itertools.takewhile(lambda x: nearest[x] < _FAINT, nearest))
        if any(nearest[x] for x in near) and (other := self._tracer.with_another_eps(near, node)):
            return other, node
        if self._match(node, nearest):
            return None
        inherited = [self._suspicions[n] for n in node.all_input_nodes if n in self._suspicions]
        partners = [x for x in self.landmarks.get(node, ()) if x in nearest and x not in a.settled]
        partners = [x for x in partners if _fits(b.of[node], a.of[x])]
        partner = min(partners, key=lambda x: min(nearest[x], _UNRELATED), default=None)
        suspects = [each.first for each in inherited] + ([(partner, node)] if partner else [])
        if not suspects:
            return None
        first = min(suspects, key=lambda pair: pair[1])
        count = max((each.count_since for each in inherited), default=0) + (partner is not None)
        self._suspicions[node] = _Suspicion(first, count)
        if self.differences and count > _PATIENCE:
            return first
        # Another spelling is far off. A small error, with the same weights, could only fade.
        if partner and distance(a.of[partner], b.of[node]) < _NEAR:
            return None if a.rounded(partner).reads_own or b.rounded(node).reads_own else first
        return None

    def _match(self, node: Node, nearest: dict[Node, float]) -> bool:
        best, gap = next(iter(nearest.items()), (None, _NEAR))
        if best is None or gap >= _NEAR:
            return False
        # One value under several names, such as its views. A sketch may hide what fills drown.
        tied = list(itertools.takewhile(lambda x: nearest[x] <= gap + _EQUAL, nearest))
        own = [x for x in self.landmarks.get(node, ()) if nearest.get(x, _NEAR) < _NEAR]
        own.sort(key=lambda x: (x not in tied, x in self._a.settled))
        for partner in dict.fromkeys([*(x for x in own[:1] if x in tied), best, *own[:1]]):
            if (error := self._error_if_same(partner, node)) is not None:
                self.matches[node] = Meeting(
                    partner, node, error, self._tracer.module(partner, node)
                )
                self._adopt(partner, node)
                for x in tied:
                    if x not in self._a.settled and not distance(
                        self._a.of[x], self._a.of[partner]
                    ):
                        self._a.settle(x)
                return True
        return False

    def _error_if_same(self, x: Node, y: Node) -> float | None:
        a, b = self._a, self._b
        error = distance(a.of[x], b.of[y])
        if error <= SAME_FUNCTION:
            return error
        if not error < _NEAR:
            return None
        ours, theirs = a.rounded(x), b.rounded(y)
        if ours.reads_codes or theirs.reads_codes:
            return None  # Quantisation is a difference, however fine.
        moved = max(distance(a.of[x], ours.value), distance(b.of[y], theirs.value))
        return error if moved < _NEAR and error <= SAME_FUNCTION + _FACTOR * moved else None

    def _adopt(self, x: Node, y: Node) -> None:
        """``b`` goes on from ``a``'s value."""
        a, b = self._a, self._b
        b.of[y] = _in_place_of(b.of[y], a.of[x])
        self._suspicions.pop(y, None)
        a.settle(x)
        b.settle(y)

    def _put_right(self, x: Node, y: Node) -> bool:
        """Record the difference behind a suspect. False if ``b`` can take no value for it."""
        a, b, tracer = self._a, self._b, self._tracer
        if y not in b.settled:
            x, y = tracer.with_residual(x, y)
        u, v = tracer.origin(x, y)
        error = distance(a.of[u], b.of[v])
        self.differences.append(Meeting(u, v, error, tracer.module(u, v), tracer.reason(u, v)))
        for ours, theirs in ((u, v), (x, y)):
            # Where b lacks a step of a's, it has stopped at an earlier value of a.
            lags = theirs is not y and ours not in a.settled and len(theirs.users) == 1
            is_open = (theirs not in b.settled or lags) and theirs.op == "call_function"
            if is_open and (theirs is y or _fits(b.of[theirs], a.of[ours])):
                stale = b.downstream(theirs, b.of)
                self._adopt(ours, theirs)
                for node in stale:
                    del b.of[node]
                return theirs is not y or _fits(b.of[theirs], a.of[ours])
        return False


def _fits(own: Any, other: Any) -> bool:
    if not (isinstance(own, Tensor) and isinstance(other, Tensor)):
        return False
    return own.numel() == other.numel() and own.dtype == other.dtype


def _in_place_of(own: Any, other: Any) -> Any:
    if not _fits(own, other):
        return own
    other = other.reshape(own.shape)
    if other.stride() == own.stride() or 0 in own.stride():
        return other
    return own.clone().copy_(other)  # Views that follow may rely on its strides.
