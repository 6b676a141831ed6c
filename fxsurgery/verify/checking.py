"""Check each site of a step as a run of the old program reaches it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.rewrite.step import Site, Step
from fxsurgery.runtime import running
from fxsurgery.runtime.running import NodeError
from fxsurgery.verify import calls, probes
from fxsurgery.verify.activations import Activations
from fxsurgery.verify.compare import Distance
from fxsurgery.verify.finding import Fault, Finding
from fxsurgery.verify.judge import SAME_FUNCTION, Trial
from fxsurgery.verify.probing import Prober
from fxsurgery.verify.reproduce import Origin
from fxsurgery.verify.sides import Side, Sides
from fxsurgery.verify.sizes import Sizes
from fxsurgery.verify.verdict import Verdict, updated
from fxsurgery.verify.visitor import Visitor
from fxsurgery.verify.whole import is_foreign, whole_step_verdict


class StepCheck:
    """Gathers a verdict for each site of one step, over any number of runs.

    ``whole`` is the verdict on the step as a whole, if it has one.
    """

    def __init__(self, index: int, step: Step, device: torch.device) -> None:
        self._index, self._step, self._device = index, step, device
        self._probed: set[Site] = set()
        self.whole: Verdict | None = None
        self.verdicts = {
            site: Verdict(index, step.name, site, "unchecked", "the run did not reach it")
            for site in step.sites
        }

    @cached_property
    def _activations(self) -> Activations:
        return Activations(self._step.before)

    @cached_property
    def _prober(self) -> Prober:
        return Prober(self._activations, self._device)

    @cached_property
    def _sides(self) -> list[Sides]:
        return [Sides(self._step, site) for site in self._step.sites]

    @property
    def failed(self) -> bool:
        return any(
            each and each.status == "failed" for each in (*self.verdicts.values(), self.whole)
        )

    def visitor(
        self, label: str, inputs: Inputs, advance: Callable[[], object], *, after_failure: bool
    ) -> Visitor:
        """``after_failure``: an earlier step is wrong, and NaN that it made is not this one's."""

        def visit(sides: Sides, values: list[Any], taken: bool) -> None:
            if self.verdicts[sides.site].status != "failed":
                where = label if taken else f"{label}, in the branch not taken"
                origin = Origin(self._step, inputs, self._device)
                self._check(sides, values, where, origin, after_failure or not taken)

        return Visitor(self._sides, self._device, visit, advance)

    def as_a_whole(self, label: str, origin: Origin) -> None:
        if is_foreign(self._step) and not self.failed:
            self.whole = whole_step_verdict(self._index, label, origin, self.whole)

    def fail_as_a_whole(self, reason: str) -> None:
        self.whole = Verdict(self._index, self._step.name, None, "failed", reason)

    def at_far_sizes(self, sizes: Sizes) -> None:
        """One site of each form, as far out as the way to it fits the bounds on memory."""
        everything = list(self._step.before.names)
        main = self._step.before.graph.nodes
        computed: dict[Sides | None, list[Node]] = {None: everything * 2} if self.whole else {}
        for sides in self._one_of_each_form():
            way = everything if sides.site.graph else [n for n in main if n <= sides.ready_at]
            computed[sides] = [*way, *sides.old.nodes, *sides.new.nodes]
        for label, inputs, keys in sizes.far(computed):
            origin = Origin(self._step, inputs, self._device, probes.MADE_UP)
            self._spot_check([key for key in keys if key], label, origin, as_given=False)
            if None in keys:
                self.as_a_whole(label, origin)

    def on_call(self, call: calls.Call) -> None:
        origin = Origin(self._step, call.inputs, self._device, probes.MADE_UP, state=call.state)
        self._spot_check(self._one_of_each_form(), call.label, origin, as_given=True)
        self.as_a_whole(call.label, origin)

    def _one_of_each_form(self) -> list[Sides]:
        first: dict[Hashable, Sides] = {}
        for sides in self._sides:
            if self.verdicts[sides.site].ok and sides.site.before.outputs:
                first.setdefault(sides.form, sides)
        return list(first.values())

    def _spot_check(self, sites: list[Sides], label: str, origin: Origin, as_given: bool) -> None:
        """Check sites on inputs that we made up.

        Those repeat the example's values, so the sites' own are drawn anew. ``as_given`` tries
        them as they come too, as a lossy site always does: its budget is for real values.
        """

        def visit(sides: Sides, values: list[Any], taken: bool) -> None:
            free = {} if sides.site.accuracy == "lossy" else self._activations.free(sides, values)
            draws: list[probes.Draw] = [list] if as_given or not free else []
            draws += [partial(probes.probed, probes.FRESH, free=free)] if free else []
            for draw in draws:
                if self.verdicts[sides.site].ok:
                    found = Trial(sides, draw(values), self._device, origin.probe).judge()
                    self._record(sides.site, found, label, dataclasses.replace(origin, draw=draw))

        if not sites:
            return
        arguments = calls.arguments_for(
            self._step.before, origin.inputs, origin.state, self._device
        )
        # Where the old program does not take the inputs, the sites further on are free.
        with running.same_random_state(self._device), contextlib.suppress(NodeError):
            Visitor(sites, self._device, visit).reach(arguments)

    def _check(
        self, sides: Sides, values: list[Any], label: str, origin: Origin, lenient: bool
    ) -> None:
        site = sides.site
        trial = Trial(sides, values, self._device, lenient=lenient)
        finding, survey = trial.judge(), trial.survey
        del trial  # Its float64 results would stay in memory through the probes.
        if finding.fault and sides.old.random and sides.new.random:
            self._check_without_dropout(sides, values, label, origin)
            return
        self._record(site, finding, label, origin)
        if finding.fault or site in self._probed:
            return
        self._probed.add(site)
        for probe, draw, found in self._prober.findings(sides, values, finding, survey):
            self._record(
                site, found, probe.name, dataclasses.replace(origin, probe=probe, draw=draw)
            )

    def _check_without_dropout(
        self, sides: Sides, values: list[Any], label: str, origin: Origin
    ) -> None:
        site = sides.site
        reason = "not comparable: from one random state the two sides draw different numbers"
        calm = Sides(self._step, site)
        calm.old, calm.new, calm.unfolded = map(
            _without_dropout, (sides.old, sides.new, sides.unfolded)
        )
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
