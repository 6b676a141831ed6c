"""``find``, ``why_not`` and ``apply`` for a pass that takes the whole model at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.rewrite.match import Found, Match
from fxsurgery.rewrite.passes import Pass, WholeModelPass
from fxsurgery.rewrite.refusal import MATCHES, Refusal
from fxsurgery.rewrite.step import Step


def is_involved(action: Pass) -> bool:
    return any(isinstance(each, WholeModelPass) for each in (action, *action.parts))


def find(action: WholeModelPass, bundle: Bundle, within: str | None, entry: str | None) -> Found:
    def is_inside(each: Match | Refusal) -> bool:
        return each.root is None or nodes.is_within(nodes.module_path(each.root), within or "")

    chosen = bundle.only(entry)
    searches = [
        found for name, found in zip(bundle, action.search(bundle), strict=True) if name in chosen
    ]
    matches = [match for found in searches for match in found if is_inside(match)]
    refusals = (each for found in searches for each in found.refusals if is_inside(each))
    return Found(action.name, matches, _listed(refusals, bool(matches)))


def why_not(action: WholeModelPass, bundle: Bundle, at: Node | str | None) -> Refusal:
    node = None if at is None else bundle.holding(at).node(at)
    searches = action.search(bundle)
    refusals = [each for found in searches for each in found.refusals]
    matches = [m for found in searches for m in found if node is None or node in m.nodes]
    refusals = [each for each in refusals if node in (None, *each.nodes) or each.root is None]
    for refusal in _listed(refusals, bool(matches)):
        return refusal
    for match in matches:
        reason = f"{MATCHES}: it matches, ending at {match.root.name}"
        return Refusal(action.name, reason, match.nodes[::-1], match.root, entry=match.entry)
    assert node is not None
    return Refusal(
        action.name, f"it finds nothing to do at {node.name}", (node,), node, closeness=0
    )


def applied(action: Pass, bundle: Bundle, **restrictions: Any) -> Step:
    if not isinstance(action, WholeModelPass) or any(r is not None for r in restrictions.values()):
        whole = next(each for each in (action, *action.parts) if isinstance(each, WholeModelPass))
        raise SurgeryError(
            f"{whole.name} takes the whole model at once. Apply it on its own, and leave out "
            "within=, at= and entry=."
        )
    parts = action.parts_for(bundle)
    refusals = (each for part in parts for each in part.refusals)
    listed = _listed(refusals, any(part.matches for part in parts))
    rules = tuple(rule.name for rule in action.rules)
    return Step.of(parts, action=action, refusals=listed, rules=rules)


def _listed(refusals: Iterable[Refusal], has_matches: bool) -> tuple[Refusal, ...]:
    """Distant misses are listed only if there is nothing else."""
    ranked = tuple(sorted(refusals, key=lambda each: -each.closeness))
    near = tuple(each for each in ranked if each.closeness == 1)
    return near if near or has_matches else ranked
