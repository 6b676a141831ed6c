"""Check each site of a step as a run of the old program reaches it."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.measure import probes
from fxsurgery.measure.activations import Activations
from fxsurgery.measure.compare import Distance
from fxsurgery.measure.judge import SAME_FUNCTION, Fault, Finding, Trial
from fxsurgery.measure.running import NodeError, Runner, on_device
from fxsurgery.measure.sides import Side, Sides
from fxsurgery.measure.verdict import Origin, Verdict, updated
from fxsurgery.rewrite.step import Site, Step

Visit = Callable[[Site, Sides, list[Any], bool], None]
_VISITS = 2  # of a site in the body of a loop


class Visitor(Runner):
    """Runs a step's old program, and calls ``visit`` once all that a site reads is there.

    Its last argument says whether the run really came that way: the branch of a ``cond`` that is
    not taken is run too. ``advance`` is called for each site, outside any operator.
    """

    def __init__(
        self,
        step: Step,
        sites: Sequence[Site],
        device: torch.device,
        visit: Visit,
        advance: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(device)
        self._step, self._visit, self._advance = step, visit, advance
        self._needed_by: dict[Node, list[Site]] = defaultdict(list)
        self._ready_at: dict[Node, list[Site]] = defaultdict(list)
        self._sides = {site: Sides(step, site) for site in sites}
        self._held: dict[Site, dict[Node, Any]] = defaultdict(dict)
        self._visits: dict[Site, int] = defaultdict(int)
        self._taken, self._unreported = True, 0
        for site, sides in self._sides.items():
            for node in sides.needs:
                self._needed_by[node].append(site)
            self._ready_at[max(sides.needs, default=min(site.before.outputs))].append(site)

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        for site in self._needed_by.get(node, ()):
            self._held[site][node] = values[node]
        for site in self._ready_at.get(node, ()):
            held = self._held.pop(site, {})
            self._visits[site] += 1
            if self._visits[site] <= _VISITS:
                sides = self._sides[site]
                given = list(on_device([held[need] for need in sides.needs], self.device))
                self._visit(site, sides, given, self._taken)
                self._unreported += self._visits[site] == 1
            self._report(node)
        self._report(node)

    def _report(self, node: Node) -> None:
        # In a nested graph, a listener's cancellation would pass for the operator's error.
        while self._unreported and node.graph is self._step.before.graph:
            self._unreported -= 1
            self._advance()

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


class StepCheck:
    """Gathers a verdict for each site of one step, over any number of runs."""

    def __init__(self, index: int, step: Step, device: torch.device) -> None:
        self._index, self._step, self._device = index, step, device
        self._forms_probed: set[Hashable] = set()
        self._probed: set[Site] = set()
        self.verdicts = {
            site: Verdict(index, step.name, site, "unchecked", "the run did not reach it")
            for site in step.sites
        }

    @cached_property
    def _activations(self) -> Activations:
        return Activations(self._step.before)

    def visitor(
        self, label: str, inputs: Inputs, advance: Callable[[], object], *, after_failure: bool
    ) -> Visitor:
        """``after_failure``: an earlier step is wrong, and NaN that it made is not this one's."""

        def visit(site: Site, sides: Sides, values: list[Any], taken: bool) -> None:
            if self.verdicts[site].status != "failed":
                where = label if taken else f"{label}, in the branch not taken"
                origin = Origin(self._step, inputs, self._device)
                self._check(sides, values, where, origin, after_failure or not taken)

        return Visitor(self._step, self._step.sites, self._device, visit, advance)

    def _check(
        self, sides: Sides, values: list[Any], label: str, origin: Origin, lenient: bool
    ) -> None:
        site = sides.site
        finding = Trial(sides, values, self._device, lenient=lenient).judge()
        if finding.fault and sides.old.random and sides.new.random:
            self._check_without_dropout(sides, values, label, origin)
            return
        self._record(site, finding, label, origin)
        if finding.fault or site in self._probed:
            return
        free = self._activations.free(sides, values)
        form = (sides.form, *free.items())
        if not free or (finding.evidence and form in self._forms_probed):
            return
        sizes: tuple[float, ...] = ()
        for probe in probes.chosen(sides, values, free):
            drawn = probes.probed(probe, values, free)
            found = Trial(sides, drawn, self._device, probe, usual_sizes=sizes).judge()
            sizes = sizes or found.sizes
            found.evidence &= "rounding" in probe.asks
            again = dataclasses.replace(origin, probe=probe, free=free)
            self._record(site, found, probe.name, again)
            if found.fault:
                return
        self._probed.add(site)
        self._forms_probed.add(form)

    def _check_without_dropout(
        self, sides: Sides, values: list[Any], label: str, origin: Origin
    ) -> None:
        site = sides.site
        reason = "not comparable: from one random state the two sides draw different numbers"
        calm = Sides(self._step, site)
        calm.old, calm.new, calm.meant = map(_without_dropout, (sides.old, sides.new, sides.meant))
        if not (calm.old.random or calm.new.random):
            finding = Trial(calm, values, self._device).judge()
            was, now = (sorted(map(_dropout_rate, side.random)) for side in (sides.old, sides.new))
            if was != now:
                problem = f"its dropout rates are {now} in place of {was}"
                limit = Distance(SAME_FUNCTION, math.inf)
                finding.fault = finding.fault or Fault("function", problem, limit=limit)
            if finding.fault:
                self._record(site, finding, f"{label}, without dropout", origin)
                return
            reason += "; without dropout they agree"
        self.verdicts[site] = Verdict(self._index, self._step.name, site, "unchecked", reason)

    def _record(self, site: Site, finding: Finding, label: str, origin: Origin) -> None:
        self.verdicts[site] = updated(self.verdicts[site], finding, label, origin)


def _rate_name(node: Node) -> str:
    return "p" if "dropout" in nodes.op_name(node) else "dropout_p"


def _dropout_rate(node: Node) -> float:
    return float(nodes.arguments(node)[_rate_name(node)])


def _without_dropout(side: Side) -> Side:
    copy = dataclasses.replace(side, graph_module=graphs.copy_graph_module(side.graph_module))
    for node in copy.nodes:
        rate = _rate_name(node)
        if nodes.is_random(node) and rate in (named := nodes.arguments(node)):
            position = list(named).index(rate)
            if position < len(node.args):
                node.update_arg(position, 0.0)
            else:
                node.update_kwarg(rate, 0.0)
    return copy
