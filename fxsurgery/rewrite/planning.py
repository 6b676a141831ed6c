"""Decide which proposals are safe, alone and together. What passes here can be spliced."""

from __future__ import annotations

import operator
import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.rewrite.match import Match, close
from fxsurgery.rewrite.patterns.sketch import SOFT
from fxsurgery.rewrite.reader import GraphReader, is_idle
from fxsurgery.rewrite.refusal import Refusal, Refused, refuse, require
from fxsurgery.rewrite.rules import PatternRule, Proposal, Rule, Scope
from fxsurgery.rewrite.tracing import Fragment

_READS_NO_VALUES = re.compile(r"new_\w+|\w+_like")
_SHARING_ADVICE = " (a rule can return it from its pattern too, or set exclusive=False)"


def plan(rule: Rule, scope: Scope, root: Node, proposal: Proposal) -> Match:
    """Trace and check one proposal. Raises ``Refused``."""
    reader = scope.reader
    require(not scope.closed, scope.closed)
    operands = tuple(nodes.operands(proposal.args, proposal.kwargs))
    inputs = tuple(dict.fromkeys([*proposal.inputs, *operands]))
    for node in (*inputs, *proposal.outputs):
        require(node.graph is reader.graph, f"{node.name} belongs to another graph")
    if proposal.function is None:
        require(all(map(is_idle, root.users)), f"{root.name} cannot be removed: it is still used")
        require(not nodes.writes(root), f"{root.name} cannot be removed: it writes in place")
        return Match(rule, root, _dying([root], ()), (), (), (), reader, None, (), ())

    inside = close(proposal.outputs, inputs)[0]
    effects = _replaced_effects(inside, proposal.outputs, inputs)
    dying = _dying((*proposal.outputs, *proposal.unused), inputs, effects)
    if not proposal.exclusive:
        for node in filter(nodes.is_random, inside):
            require(node in dying, f"{node.name} is also used outside, and would be drawn twice")
        for node in effects:
            require(node in dying, f"{node.name} is also used outside, and would run twice")
    else:
        advice = _SHARING_ADVICE if isinstance(rule, PatternRule) else ""
        _check_exclusive(reader, proposal.outputs, inputs, inside, dying, advice)
    fragment = scope.tracer.trace(
        proposal.function,
        proposal.args,
        proposal.kwargs,
        lower=reader.dialect.lowered,
        role="replacement",
    )
    _check_fragment(reader, fragment, operands, proposal.writable)
    pairs = _paired(proposal.outputs, fragment)
    read_outside = {
        old: new
        for old, new in pairs.items()
        if not all(user in dying or is_idle(user) for user in old.users)
    }
    pairs = read_outside or pairs
    outputs, results = tuple(pairs), tuple(pairs.values())
    private = (reader, fragment, operands, results, proposal.share, proposal.unused)
    match = Match(rule, root, dying, inputs, outputs, proposal.fixed, *private)
    _check_memory(match)
    return match


def _replaced_effects(
    inside: Sequence[Node], outputs: Sequence[Node], inputs: Sequence[Node]
) -> list[Node]:
    """The effects, such as collectives, through which values flow from the inputs to the outputs.

    The replacement stands for those. Any other stays, even if nothing reads it afterwards.
    """
    effects = [node for node in inside if nodes.has_effect(node) and not nodes.writes(node)]
    after, before = set(inputs), set(outputs)
    for node in inside if effects else ():
        if not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    for node in reversed(inside if effects else ()):
        if node in before and not _READS_NO_VALUES.fullmatch(nodes.op_name(node)):
            before.update(node.all_input_nodes)
    return [node for node in effects if node in after and node in before]


def _dying(
    outputs: Sequence[Node], inputs: Sequence[Node], effects: Sequence[Node] = ()
) -> tuple[Node, ...]:
    """The outputs, and the nodes that serve nothing else. Of those with an effect, ``effects``."""
    dying = {node for node in outputs if node not in inputs}
    pending = list(dying)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in dying or source in inputs:
                continue
            if nodes.has_effect(source) and source not in effects:
                continue
            if all(user in dying or is_idle(user) for user in source.users):
                dying.add(source)
                pending.append(source)
    return tuple(sorted(dying))


def _check_exclusive(
    reader: GraphReader,
    outputs: Sequence[Node],
    inputs: Sequence[Node],
    inside: Sequence[Node],
    dying: Sequence[Node],
    advice: str,
) -> None:
    cheap = set(inputs)
    for node in inside:
        sources = [
            s for s in node.all_input_nodes if not isinstance(nodes.value_of(s), shims.SYMBOLIC)
        ]
        light = reader.call(node).name in SOFT or not sources or reader.literal(node) is not node
        if (
            light
            and not nodes.is_random(node)
            and all(s in cheap or s.op == "placeholder" for s in sources)
        ):
            cheap.add(node)  # A view or cast of an input, or a constant: others may keep it.
        elif node not in dying and reader.source(node) not in outputs:
            for user in reader.users(node):
                if user not in inside and nodes.op_name(user) != "sym_size":
                    use = (
                        "an output of the graph" if user.op == "output" else f"used by {user.name}"
                    )
                    refuse(f"{node.name} is also {use}, so it would be computed twice{advice}")


def _check_fragment(
    reader: GraphReader, fragment: Fragment, operands: Sequence[Node], writable: Sequence[Node]
) -> None:
    if fragment.assumptions:
        refuse(
            f"the replacement holds only while {' and '.join(fragment.assumptions)}, but that "
            "size is dynamic. Use sizes as they come, without int() or a branch on them"
        )
    if fragment.effects:
        refuse(f"the replacement calls {fragment.effects[0]}, but only values can be spliced in")
    for index in fragment.written:
        require(
            operands[index] in writable,
            f"the replacement changes its input {operands[index].name} in place. Clone it first",
        )
    if fragment.new_weights:
        require(reader.weights is not None, f"it makes new weights, but {reader.no_weights}")
        needed = graphs.ancestors(fragment.new_weights)
        for placeholder, operand in zip(fragment.inputs, operands, strict=True):
            require(
                placeholder not in needed or reader.is_constant(operand),
                f"a new weight would be computed from {operand.name}, which is not a constant",
            )
        require(not any(map(nodes.is_random, needed)), "a new weight would be random")
        for node in needed:
            effect = node.op == "call_function" and nodes.has_effect(node)
            require(
                not effect, f"a new weight would need {nodes.op_name(node)}, which has an effect"
            )


def _paired(outputs: Sequence[Node], fragment: Fragment) -> dict[Node, Any]:
    """Each old tensor with its new value. A call with several results stands for them all."""
    slots: list[list[Node]] = []
    for output in outputs:
        value = nodes.value_of(output)
        if isinstance(value, tuple | list):
            readers = [user for user in output.users if user.target is operator.getitem]
            slots += [[r for r in readers if r.args[1] == index] for index in range(len(value))]
        else:
            slots.append([output])
    require(
        len(slots) == len(fragment.results),
        f"the replacement returns {len(fragment.results)} values where {len(slots)} are needed",
    )
    pairs = {old: new for olds, new in zip(slots, fragment.results, strict=True) for old in olds}
    require(pairs, "nothing reads the results")
    for old, new in pairs.items():
        was, now = nodes.value_of(old), nodes.value_of(new)
        if not isinstance(new, Node) or nodes.type_of(was) != nodes.type_of(now):
            given, needed = nodes.describe(now), nodes.describe(was)
            if given == needed and nodes.is_tensor(new):
                given, needed = f"a tensor on {now.device}", f"on {was.device}"
            refuse(f"the replacement returns {given}, but {old.name} is {needed}")
    return pairs


def _new_owner(match: Match, result: Node) -> Node:
    """Whose memory a new value lives in: an input's in the graph, or a node's of the fragment."""
    assert match._fragment is not None
    owner = nodes.storage_owner(result)
    inputs = match._fragment.inputs
    return match._operands[inputs.index(owner)] if owner in inputs else owner


def _check_memory(match: Match) -> None:
    reader = match._reader
    if reader.writes:
        inside = close(match.outputs, match.inputs)[0] or list(match.outputs)
        start, end = inside[0], max([*match.outputs, *match.inputs])
        for write in reader.writes:
            require(not start <= write <= end, f"{write.name} writes in place inside the match")
    if not reader.writes and not reader.calls_of("as_strided"):
        return
    for old, new in zip(match.outputs, match._results, strict=True):
        owner = _new_owner(match, new)
        if nodes.aliased_input(old) is None and owner.graph is not reader.graph:
            continue
        shared = {nodes.storage_owner(old), nodes.storage_owner(owner)}
        for node in (*reader.writes, *reader.calls_of("as_strided")):
            touched = node.all_input_nodes[:1] if nodes.is_aten(node) else node.all_input_nodes
            require(
                shared.isdisjoint(map(nodes.storage_owner, touched)),
                f"{node.name} depends on which memory {old.name} shares, and that could change",
            )


def settle(candidates: Iterable[Match]) -> tuple[list[Match], list[Refusal]]:
    """Choose, from one graph's matches in order of preference, those that can apply together."""
    claimed: dict[Node, Match] = {}
    accepted: list[Match] = []
    refusals: list[Refusal] = []

    def decline(match: Match, reason: str) -> None:
        refusals.append(Refusal(match.rule.name, reason, match.nodes[::-1], match.root))

    late: list[Match] = []
    for match in candidates:
        # Removing a node or passing a value on repeats no work, so it needs only its own root.
        computes = match._fragment is not None and match._fragment.run_time_nodes
        needs = (*match.outputs, *match.nodes) if computes else (match.root, *match.outputs)
        rival = next((claimed[node] for node in needs if node in claimed), None)
        if rival is not None:
            if match.root not in claimed:
                decline(match, f"it overlaps the match at {rival.root.name}. Apply again after it")
            continue
        claimed.update(dict.fromkeys(needs, match))
        (late if reorders(match) else accepted).append(match)

    producers = {output: match for match in accepted for output in match.outputs}
    floors = _floors(late)
    for match in late:
        try:
            _check_order(match, producers, floors[match])
        except Refused as no:
            decline(match, no.reason)
        else:
            accepted.append(match)
            producers.update(dict.fromkeys(match.outputs, match))

    accepted.sort(key=lambda match: match.root)
    aliases = _Aliases()
    for match in list(accepted):
        try:
            aliases.admit(match)
        except Refused as no:
            decline(match, no.reason)
            accepted.remove(match)
    return accepted, refusals


def reorders(match: Match) -> bool:
    """Whether an input is computed only after the first output was."""
    first = min(match.outputs, default=match.root)
    return any(node >= first and node.op != "placeholder" for node in match._operands)


def _floors(late: Sequence[Match]) -> dict[Match, Node]:
    """For each match that reorders, the node above which none that overlaps it moves anything."""
    floors: dict[Match, Node] = {}
    start = end = None
    for match in sorted(late, key=lambda match: min(match.outputs)):
        first, last = min(match.outputs), max(match._operands)
        if start is None or end is None or end < first:
            start, end = first, last
        floors[match], end = start, max(end, last)
    return floors


def _check_order(match: Match, producers: dict[Node, Match], floor: Node) -> None:
    first = min(match.outputs)
    pending = [node for node in match._operands if node not in match.outputs]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node < floor:
            continue
        require(
            node not in match.outputs,
            f"an input of the match is computed from its output {node.name}",
        )
        require(
            node < first
            or node.op == "placeholder"
            or not (nodes.is_random(node) or nodes.has_effect(node)),
            f"{node.name} would have to run earlier, and its order matters",
        )
        sources = producers[node]._operands if node in producers else ()
        for source in {*node.all_input_nodes, *sources} - seen:
            seen.add(source)
            pending.append(source)


class _Aliases:
    """Keeps a graph's outputs from newly sharing memory with an input or with each other."""

    def __init__(self) -> None:
        self._redirected: dict[Node, Any] = {}
        self._owners: dict[Node, Any] = {}  # Or each view of a long chain would walk all of it.

    def admit(self, match: Match) -> None:
        redirected = {}
        for old, new in zip(match.outputs, match._results, strict=True):
            owner = _new_owner(match, new)
            if owner.graph is old.graph:
                redirected[old] = self._owner(owner)
            elif owner in match._fragment.new_weights:  # type: ignore[union-attr]
                redirected[old] = None
            else:
                redirected[old] = (match, owner)
        output = match.root.graph.output_node()
        for old, owner in redirected.items():
            if not match._reader.is_returned(old) or owner == self._owner(old):
                continue
            others = set(output.all_input_nodes).difference(nodes.views_of(old))
            taken = {self._owner(node, redirected) for node in others}
            is_input = owner is None or (isinstance(owner, Node) and owner.op == "placeholder")
            require(
                not is_input and owner not in taken,
                f"the output {old.name} would become an alias of "
                f"{'an input or a weight' if is_input else 'another output'}. Return a clone",
            )
        self._redirected.update(redirected)
        if any(user in self._owners for old in redirected for user in old.users):
            self._owners.clear()

    def _owner(self, node: Node, pending: dict[Node, Any] | None = None) -> Any:
        owners = self._owners if pending is None else {}
        known, walked = ChainMap(pending or {}, self._redirected, owners), []
        while node not in known and (base := nodes.aliased_input(node)) is not None:
            walked.append(node)
            node = base
        owner = known.get(node, node)
        owners.update(dict.fromkeys(walked, owner))
        return owner
