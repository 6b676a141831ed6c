"""Offer rules every place in a graph. ``find``, ``why_not`` and the workbench all come here."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule, Node

from fxsurgery.errors import RewriteError, RuleError, SurgeryError, first_line
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.dialect import Dialect
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.program import FORWARD, Program
from fxsurgery.progress import progress
from fxsurgery.rewrite.match import Found, Match
from fxsurgery.rewrite.passes import Pass
from fxsurgery.rewrite.planning import plan, settle
from fxsurgery.rewrite.reader import GraphReader
from fxsurgery.rewrite.refusal import MATCHES, Refusal, Refused
from fxsurgery.rewrite.rules import Proposal, Rule, Scope

# Every `mul` is a distant miss of a pattern that ends in one: those are listed as a last resort.
_WHOLE = 0.9
_NEAR = 0.5
_DISTANT_MISSES = 5
_SECONDS_PER_TURN = 0.05  # Progress is told, and a cancel heard, only between turns.


def scopes(
    graph_module: GraphModule,
    dialect: Dialect,
    weights: Mapping[str, Any] | None = None,
    program: Program | None = None,
) -> list[Scope]:
    """A scope for the graph and for each one nested in it."""
    entry = FORWARD if program is None else program.entry
    found = [Scope(GraphReader(graph_module, dialect, weights=weights, entry=entry), program)]
    nested_graphs = list(graphs.nested_graphs(graph_module))[1:]
    closed = _closed(graph_module) if nested_graphs else {}
    for path, nested in nested_graphs:
        why = f"weights cannot be read or added inside the nested graph {path}"
        reader = GraphReader(nested, dialect, path=path, no_weights=why, entry=entry)
        found.append(Scope(reader, program, closed.get(nested, "")))
    return found


def _closed(graph_module: GraphModule) -> dict[GraphModule, str]:
    """The nested graphs that take no rewrite, each with the reason."""
    found = {}
    for node in graphs.all_nodes(graph_module):
        if nodes.op_name(node) == "wrap_with_autocast" and node.args[2]:
            why = "autocast would change the replacement's dtypes: cast the model instead"
        elif nodes.op_name(node) == "flex_attention":
            why = "flex_attention runs this function for each score, inside its own kernel"
        else:
            continue
        held = (graphs.attribute(n) for n in node.all_input_nodes if n.op == "get_attr")
        for body in (each for each in held if isinstance(each, GraphModule)):
            found.update({nested: why for _, nested in graphs.nested_graphs(body)})
    return found


def program_scopes(program: Program) -> list[Scope]:
    return scopes(program.graph_module, program.dialect, program.constants, program)


def search(action: Pass, searched: Sequence[Scope], *, within: str | None = None) -> Found:
    """The matches that can be applied together, and why the rest cannot."""

    def wanted(_: Rule, root: Node) -> bool:
        return not within or nodes.is_within(nodes.module_path(root), within)

    matches, refusals = _examine(action, searched, wanted)
    nearest: dict[Node | None, Refusal] = {}
    for refusal in refusals:
        nearest.setdefault(refusal.root, refusal)
    listed = list(filter(is_near, nearest.values()))
    if not matches and not listed:
        distant = list(nearest.values())[:_DISTANT_MISSES]
        listed = distant or [_nothing_to_try(action, searched, within)]
    return Found(action.name, matches, listed)


def search_program(action: Pass, program: Program, within: str | None = None) -> Found:
    program.check_module("" if within is None else within)
    return search(action, program_scopes(program), within=within)


def search_at(action: Pass, program: Program, places: Sequence[Match | Node | str]) -> Found:
    """The matches at the given places, all of them, or an error that says why not."""
    wanted: dict[Node, str | None] = {}
    for place in places:
        if not isinstance(place, Match):
            wanted[program.node(place)] = None
        elif place.root not in program.names:
            raise RewriteError(
                f"{place} is stale: the program has changed since it was found. Call find again."
            )
        elif place.rule.name not in [rule.name for rule in action.rules]:
            raise RewriteError(f"{place} is not a match of {action.name}. Apply its own rule.")
        else:
            wanted[place.root] = place.rule.name
    if not wanted:
        raise RewriteError("at= names no place. Leave it out to apply everywhere.")
    searched = program_scopes(program)
    matches, refusals = _examine(
        action, searched, lambda rule, root: wanted.get(root, "") in (None, rule.name)
    )
    matched = {match.root for match in matches}
    for node in (node for node in wanted if node not in matched):
        # One of the places may be in another's way, which a search of the whole graph need not see.
        own = (refusal for refusal in refusals if refusal.root is node and refusal.closeness == 1)
        reason = (next(own, None) or why_not(action, searched, node)).reason
        raise RewriteError(f"{action.name} cannot be applied at {node.name}: {reason}.")
    return Found(action.name, matches, ())


@tracing_lock()
def matches_in(rule: Rule, program: Program, module: str) -> list[Match]:
    """Every match of a rule that belongs to one module, in graph order, overlaps included."""
    outcomes = (
        _at(rule, scope, root)
        for scope in program_scopes(program)
        for root in rule.roots(scope)
        if nodes.is_within(nodes.module_path(root), module)
    )
    return [each for each in outcomes if isinstance(each, Match) and each.module == module]


def why_not(action: Pass, searched: Sequence[Scope], at: Node | None) -> Refusal:
    """The nearest miss that involves ``at``, or the nearest of all."""
    matches, refusals = _examine(action, searched, lambda *_: True)
    covered = {node: match for match in matches for node in (match.root, *match.nodes)}
    if at is None and refusals and (refusals[0].closeness or not matches):
        return refusals[0]
    match = next(iter(matches), None) if at is None else covered.get(at)
    if match is not None:
        reason = f"{MATCHES}: it matches, ending at {match.root.name}"
        return Refusal(match.rule.name, reason, match.nodes[::-1], match.root)
    if at is None:
        return _nothing_to_try(action, searched, None)
    involving = [refusal for refusal in refusals if at is refusal.root or at in refusal.nodes]
    if involving:
        return involving[0]
    scope = next(scope for scope in searched if scope.reader.graph is at.graph)
    if any(at in rule.roots(scope) for rule in action.rules):
        return Refusal(action.name, f"it finds nothing to do at {at.name}", (at,), at, closeness=0)
    expected, found = _root_operators(action, scope), nodes.op_name(at)
    reason = f"at {at.name}: expected {expected}, where a match ends, found {found}"
    return Refusal(action.name, reason, (at,), at, expected, found, closeness=0)


def _examine(
    action: Pass, searched: Sequence[Scope], wanted: Callable[[Rule, Node], bool]
) -> tuple[list[Match], list[Refusal]]:
    """The matches, and the misses outside them, nearest first."""
    rules = action.rules
    with tracing_lock():
        work = [
            [(rule, [root for root in rule.roots(scope) if wanted(rule, root)]) for rule in rules]
            for scope in searched
        ]
    total = sum(len(roots) for per_rule in work for _, roots in per_rule)
    matches, refusals = list[Match](), list[Refusal]()
    with progress(f"Searching for {action.name}", total) as advance:
        for scope, per_rule in zip(searched, work, strict=True):
            candidates: list[Match] = []
            for rule, roots in per_rule:
                own = []
                for outcome in _at_each(rule, scope, roots):
                    if isinstance(outcome, Match):
                        own.append(outcome)
                    elif outcome is not None:
                        refusals.append(outcome)
                    advance()
                # Earlier rules win an overlap; within a rule, the larger match does.
                candidates += sorted(own, key=lambda match: -_size(match))
            accepted, declined = settle(candidates)
            matches += accepted
            refusals += declined
    return matches, _ranked(refusals, matches)


def _ranked(refusals: Sequence[Refusal], matches: Sequence[Match]) -> list[Refusal]:
    ends = {match.root for match in matches}
    covered = ends.union(*(match.nodes for match in matches))
    misses = (
        # What follows a match is no near miss of it.
        each if each.closeness == 1 or ends.isdisjoint(each.nodes) else replace(each, closeness=0)
        for each in refusals
        if each.root not in covered
    )
    return sorted(misses, key=lambda miss: (not is_near(miss), -miss.closeness))


def is_near(miss: Refusal) -> bool:
    return miss.closeness > _WHOLE or (miss.closeness >= _NEAR and len(miss.nodes) > 2)


def _size(match: Match) -> int:
    return sum(match._reader.identity_input(node) is None for node in match.nodes)


def _at_each(rule: Rule, scope: Scope, roots: Sequence[Node]) -> Iterator[Match | Refusal | None]:
    """Between turns the lock is free: for other threads, and for a listener that waits for one."""
    pending = deque(roots)
    while pending:
        with tracing_lock():
            end = time.monotonic() + _SECONDS_PER_TURN
            outcomes = [_at(rule, scope, pending.popleft())]
            while pending and time.monotonic() < end:
                outcomes.append(_at(rule, scope, pending.popleft()))
        yield from outcomes


def _at(rule: Rule, scope: Scope, root: Node) -> Match | Refusal | None:
    refusals = []
    for outcome in _outcomes(rule, scope, root):
        if isinstance(outcome, Match):
            return outcome
        refusals.append(replace(outcome, rule=rule.name, root=root))
    return max(refusals, key=lambda refusal: refusal.closeness, default=None)


def _outcomes(rule: Rule, scope: Scope, root: Node) -> Iterator[Match | Refusal]:
    try:
        for proposal in rule.propose(scope, root):
            if isinstance(proposal, Refusal):
                yield proposal
                continue
            try:
                yield _planned(rule, scope, root, proposal)
            except Refused as no:
                between = (
                    graphs.Region(proposal.inputs, proposal.outputs).nodes
                    if proposal.inputs
                    else []
                )
                involved = dict.fromkeys([root, *proposal.outputs, *between])
                yield Refusal(rule.name, no.reason, tuple(involved), root, error=no.error)
    except Refused as no:
        yield Refusal(rule.name, no.reason, (root,), root, error=no.error)
    except SurgeryError:
        raise
    except Exception as error:
        raise RuleError(
            f"Rule {rule.name} raised {first_line(error)} at {root.name}. Nothing has changed. "
            "To decline a node, return None or call fxs.refuse(reason)."
        ) from error


def _planned(rule: Rule, scope: Scope, root: Node, proposal: Proposal) -> Match:
    try:
        return plan(rule, scope, root, proposal)
    except SurgeryError:
        raise
    except Exception as error:
        raise Refused(f"it cannot be spliced in ({first_line(error)})", error) from error


def _root_operators(action: Pass, scope: Scope) -> str:
    names = dict.fromkeys(name for rule in action.rules for name in rule.root_operators(scope))
    return " or ".join(names)


def _nothing_to_try(action: Pass, searched: Sequence[Scope], within: str | None) -> Refusal:
    place = within or "the graph"
    expected = _root_operators(action, searched[0])
    tried = any(
        nodes.is_within(nodes.module_path(root), within or "")
        for scope in searched
        for rule in action.rules
        for root in rule.roots(scope)
    )
    reason = (
        f"it finds nothing to do in {place}" if tried else f"{place} has no {expected} to rewrite"
    )
    return Refusal(action.name, reason, expected=expected, closeness=0)
