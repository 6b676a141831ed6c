"""Search and apply a pass over the entries of a bundle, and over the pass's sets of rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fxsurgery.errors import RewriteError, SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import search, whole_model
from fxsurgery.rewrite.match import Found, Match
from fxsurgery.rewrite.new_weights import Computed, check_options, fit
from fxsurgery.rewrite.passes import Pass, WholeModelPass
from fxsurgery.rewrite.refusal import MATCHES, Refusal
from fxsurgery.rewrite.rewriting import rewrite, rewrite_where_possible
from fxsurgery.rewrite.step import Step

Place = Match | Node | str

_MOST_ROUNDS = 200
_MOST_GROWTH, _SMALL_GRAPH = 20, 100


def find(
    action: Pass, bundle: Bundle, within: str | None = None, entry: str | None = None
) -> Found:
    """In each entry, the matches of the first set of rules that has any."""
    if isinstance(action, WholeModelPass):
        return whole_model.find(action, bundle, within, entry)
    check_options(action.rules, bundle)
    searches = []
    for program in _having(bundle.only(entry), within):
        tried = []
        for stage in action.stages:
            tried.append(search.search_program(action.stage(stage), program, within))
            if tried[-1]:
                break
        searches += [_in_entry(found, program) for found in tried]
    return together(searches)


def why_not(action: Pass, bundle: Bundle, at: Node | str | None) -> Refusal:
    if isinstance(action, WholeModelPass):
        return whole_model.why_not(action, bundle, at)
    answers = []
    for program in bundle.values() if at is None else [bundle.holding(at)]:
        node = None if at is None else program.node(at)
        answer = search.why_not(action, search.program_scopes(program), node)
        answers.append(replace(answer, entry=program.entry))
    return max(answers, key=lambda each: (each.closeness, not each.reason.startswith(MATCHES)))


def applied(
    action: Pass,
    bundle: Bundle,
    entry: str | None = None,
    within: str | None = None,
    at: Any = None,
) -> Step:
    """The step that applies a pass to one entry, or to all of them."""
    if at is not None and within is not None:
        raise SurgeryError("Pass within= or at=, not both.")
    if whole_model.is_involved(action):
        return whole_model.applied(action, bundle, entry=entry, within=within, at=at)
    check_options(action.rules, bundle)
    chosen, parts, computed = bundle.only(entry), list[Step](), Computed()
    arguments: dict[str, Any] = {"within": within} if within else {}
    if at is None:
        for program in _having(chosen, within):
            parts += _everywhere(action, program, within, computed, bundle)
            bundle = parts[-1].applied_to(bundle)
    else:
        for name, places in _places(chosen, at).items():
            program = chosen[name]
            found = search.search_at(action, program, places)
            fit(found.matches, bundle, computed)
            after, sites = rewrite(program, found.matches, computed)
            after = bundle.admitting(after)
            parts.append(Step(action.name, program, after, matches=found.matches, sites=sites))
            bundle = parts[-1].applied_to(bundle)
        names = {part.before.entry: _root_names(part) for part in parts}
        arguments["at"] = names if len(names) > 1 else names[name]
        entry = name if len(names) == 1 and len(bundle) > 1 else entry
    arguments |= {} if entry is None else {"entry": entry}
    details = {"action": action, "arguments": arguments}
    searches = [Found(action.name, part.matches, part.refusals) for part in parts]
    rules = tuple(rule.name for rule in action.rules)
    return Step.of(parts, refusals=together(searches).refusals, rules=rules, **details)


def in_stages(action: Pass, apply_once: Callable[[Pass], tuple[Found, int]]) -> None:
    """Have each set of rules applied. ``apply_once`` also says how many nodes there then are."""
    for stage in action.stages:
        rules, first_size = action.stage(stage), None
        for _ in range(_MOST_ROUNDS):
            found, size = apply_once(rules)
            first_size = first_size or max(size, _SMALL_GRAPH)
            if not (found and stage.repeat) or size > _MOST_GROWTH * first_size:
                break
        if found and stage.repeat:
            raise RewriteError(
                f"{action.name} reaches no fixed point: {found[0].rule.name} goes on matching, now "
                f"at {found[0].root.name}. Its result must not match again; or leave repeat= off."
            )


def _everywhere(
    action: Pass, program: Program, within: str | None, computed: Computed, bundle: Bundle
) -> list[Step]:
    parts: list[Step] = []

    def apply_once(rules: Pass) -> tuple[Found, int]:
        before = parts[-1].after if parts else program
        found = search.search(rules, search.program_scopes(before), within=within)
        fit(found.matches, bundle.with_programs([before]), computed)
        (after, sites), found = rewrite_where_possible(before, found, computed)
        after = bundle.admitting(after)
        found = _in_entry(found, before)
        if parts and parts[-1].action is rules:  # What was refused may have matched since.
            parts[-1] = replace(parts[-1], refusals=())
        details: dict[str, Any] = {"matches": found.matches, "refusals": found.refusals}
        parts.append(Step(action.name, before, after, sites=sites, action=rules, **details))
        return found, len(after.nodes)

    in_stages(action, apply_once)
    return parts


def _having(bundle: Bundle, within: str | None) -> list[Program]:
    """The entries that run a module. It is an error if none does."""
    if not isinstance(within, str) or not within:
        bundle.first.check_module("" if within is None else within)
        return list(bundle.values())
    found = [p for p in bundle.values() if any(nodes.is_within(m, within) for m in p.modules)]
    if not found:
        bundle.first.check_module(within)
    return found


def _in_entry(found: Found, program: Program) -> Found:
    return Found(found.name, found, (replace(each, entry=program.entry) for each in found.refusals))


def together(searches: Sequence[Found]) -> Found:
    """Several searches as one. Distant misses are listed only if there is nothing else."""
    if len(searches) == 1:
        return searches[0]
    matches = [match for found in searches for match in found]
    refusals = [refusal for found in searches for refusal in found.refusals]
    near = [refusal for refusal in refusals if search.is_near(refusal)]
    listed = sorted(near if near or matches else refusals, key=lambda each: -each.closeness)
    return Found(searches[0].name, matches, listed)


def several(places: Any) -> list[Any]:
    if not isinstance(places, Match | Node | Iterable):
        raise SurgeryError(
            f"{places!r:.50} names no place. Pass a match (found[0]), a node or its name."
        )
    return [places] if isinstance(places, Match | Node | str) else list(places)


def _places(bundle: Bundle, at: Any) -> Mapping[str, list[Place]]:
    if isinstance(at, Mapping) and at:
        return {entry: several(places) for entry, places in at.items()}
    grouped: dict[str, list[Place]] = defaultdict(list)
    for place in several(at):
        found = isinstance(place, Match) and place.entry in bundle
        node = place.root if isinstance(place, Match) else place
        grouped[place.entry if found else bundle.holding(node).entry].append(place)
    return grouped or {bundle.first.entry: []}


def _root_names(part: Step) -> str | list[str]:
    names = [part.before.names[match.root] for match in part.matches]
    return names[0] if len(names) == 1 else names
