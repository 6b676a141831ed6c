"""Check a foreign pass's step as one site, since a diff may not pair all that it changed."""

from __future__ import annotations

import dataclasses

from fxsurgery.ir import graphs
from fxsurgery.ir.stored import fetched
from fxsurgery.rewrite.step import Step
from fxsurgery.verify import calls
from fxsurgery.verify.judge import Trial
from fxsurgery.verify.reproduce import Origin
from fxsurgery.verify.sides import Sides, whole_site
from fxsurgery.verify.verdict import Verdict, updated


def is_foreign(step: Step) -> bool:
    """Whether the step changed the program by other means than rules."""
    return step.after is not step.before and not step.matches and step.action != "expose"


def whole_step_verdict(index: int, label: str, origin: Origin, so_far: Verdict | None) -> Verdict:
    step, device = origin.step, origin.device
    verdict = so_far or Verdict(index, step.name, None, "unchecked", "it gives no tensor")
    if any(site.accuracy == "lossy" for site in step.sites):
        reason = "it is lossy, so changes outside its sites cannot be told from the loss"
        return dataclasses.replace(verdict, reason=reason)
    site = whole_site(step)
    if site is None:
        return verdict
    sides = Sides(step, site)
    arguments = calls.arguments_for(step.before, origin.inputs, origin.state, device)
    given = dict(zip(graphs.placeholders(step.before.graph), arguments, strict=True))
    values = [fetched(given[node]) for node in sides.needs]
    finding = Trial(sides, values, device, origin.probe).judge()
    if finding.fault and sides.old.random and sides.new.random:
        reason = "not comparable: from one random state the two programs give different results"
        return dataclasses.replace(verdict, status="unchecked", reason=reason)
    return updated(verdict, finding, label, origin)
