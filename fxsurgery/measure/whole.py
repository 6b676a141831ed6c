"""Check a foreign pass's step as one site, since a diff may not pair all that it changed."""

from __future__ import annotations

import dataclasses

import torch
from torch.fx import Node

from fxsurgery.ir import graphs
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import Program
from fxsurgery.measure import outputs, running
from fxsurgery.measure.judge import Trial
from fxsurgery.measure.sides import Sides
from fxsurgery.measure.verdict import Origin, Verdict, updated
from fxsurgery.rewrite.step import Site, Step


def is_foreign(step: Step) -> bool:
    """Whether the step changed the program by other means than rules."""
    return step.after is not step.before and not step.matches and step.action != "expose"


def whole_site(step: Step) -> Site | None:
    """Both programs from their inputs to the tensors that both give."""
    old, new = _results(step.before), _results(step.after)
    shared = [name for name in old if name in new]
    if not shared:
        return None
    return Site(
        step.name,
        old[shared[0]],
        "",
        Region(tuple(step.before.user_inputs), tuple(old[name] for name in shared)),
        Region(tuple(step.after.user_inputs), tuple(new[name] for name in shared)),
    )


def _results(program: Program) -> dict[str, Node]:
    results = program.graph.output_node().args[0]
    assert isinstance(results, tuple | list)
    named = outputs.named_outputs(program, results)
    return {name: result for name, result in named.items() if isinstance(result, Node)}


def whole_step_verdict(
    index: int,
    step: Step,
    label: str,
    inputs: Inputs,
    device: torch.device,
    so_far: Verdict | None,
) -> Verdict:
    verdict = so_far or Verdict(index, step.name, None, "unchecked", "it gives no tensor")
    if any(site.accuracy == "lossy" for site in step.sites):
        reason = "it is lossy, so changes outside its sites cannot be told from the loss"
        return dataclasses.replace(verdict, reason=reason)
    site = whole_site(step)
    if site is None:
        return verdict
    sides = Sides(step, site)
    arguments = running.arguments_for(step.before, inputs, device)
    given = dict(zip(graphs.placeholders(step.before.graph), arguments, strict=True))
    finding = Trial(sides, [given[node] for node in sides.needs], device).judge()
    if finding.fault and sides.old.random and sides.new.random:
        reason = "not comparable: from one random state the two programs give different results"
        return dataclasses.replace(verdict, status="unchecked", reason=reason)
    return updated(verdict, finding, label, Origin(step, inputs, device))
