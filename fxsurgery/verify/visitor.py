"""Run a step's old program, and hand over the values that enter each site."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.stored import fetched
from fxsurgery.rewrite.step import Site
from fxsurgery.runtime.running import NodeError, on_device
from fxsurgery.verify.bounds import Guarded
from fxsurgery.verify.float64 import Float64
from fxsurgery.verify.sides import Sides

Visit = Callable[[Sides, list[Any], bool], None]
_VISITS = 2  # of a site in the body of a loop


class _Reached(Exception):
    """The run has come past its last site."""


class Visitor(Guarded):
    """Runs a step's old program, and calls ``visit`` once all that a site reads is there.

    Its last argument says whether the run really came that way: the branch of a ``cond`` that is
    not taken is run too. ``advance`` is called for each site, outside any operator.
    """

    def __init__(
        self,
        sites: Sequence[Sides],
        device: torch.device,
        visit: Visit,
        advance: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(device)
        self._visit, self._advance, self._stops = visit, advance, False
        self._needed_by: dict[Node, list[Site]] = defaultdict(list)
        self._ready_at: dict[Node, list[Site]] = defaultdict(list)
        self._sides = {sides.site: sides for sides in sites}
        self._program = sites[0].step.before if sites else None
        self._held: dict[Site, dict[Node, Any]] = defaultdict(dict)
        self._visits: dict[Site, int] = defaultdict(int)
        self._taken, self._unreported = True, 0
        for site, sides in self._sides.items():
            for node in sides.needs:
                self._needed_by[node].append(site)
            self._ready_at[sides.ready_at].append(site)

    def reach(self, arguments: Sequence[Any]) -> None:
        """Run only as far as the last site, on arguments that may be made up."""
        assert self._program is not None
        self._stops, self._rehearsal = True, Float64(self.device)
        with contextlib.suppress(_Reached):
            self.run(self._program.graph_module, arguments)

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        for site in self._needed_by.get(node, ()):
            self._held[site][node] = values[node]
        for site in self._ready_at.get(node, ()):
            held = self._held.pop(site, {})
            self._visits[site] += 1
            if self._visits[site] <= _VISITS:
                sides = self._sides[site]
                given = [on_device(fetched(held[need]), self.device) for need in sides.needs]
                self._visit(sides, given, self._taken)
                self._unreported += self._visits[site] == 1
            self._report(node)
        self._report(node)

    def _report(self, node: Node) -> None:
        # In a nested graph, a listener's cancellation would pass for the operator's error.
        if self._program is None or node.graph is not self._program.graph:
            return
        while self._unreported:
            self._unreported -= 1
            self._advance()
        if self._stops and len(self._visits) == len(self._sides):
            raise _Reached

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super().compute(node, args, kwargs)
        if nodes.op_name(node) == "cond" and any(site.graph for site in self._sides):
            taken, self._taken = self._taken, False
            try:
                (args[2] if args[0] else args[1])(*args[3])
            except NodeError:
                pass  # The predicate guards against just this; its sites stay "not reached".
            finally:
                self._taken = taken
        return result
