"""The split as a step: its sites, its refusals, and one rank's programs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.collectives import Share
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import Program
from fxsurgery.parallel.building import Builder
from fxsurgery.parallel.dataflow import Dataflow
from fxsurgery.parallel.planning import Plan, Split, plan_split
from fxsurgery.parallel.sums import place_sums
from fxsurgery.parallel.weights import Store
from fxsurgery.rewrite.match import Found, Match
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import Rule
from fxsurgery.rewrite.step import Site, Step

NAME = "tensor_parallel"
_FAR = 0.5  # The closeness of a refusal that is listed only when asked for.


def search(bundle: Bundle, ranks: int, rule: Rule) -> list[Found]:
    """For each entry, the blocks that would be split and the layers that would stay whole."""
    split = _planned(bundle, ranks)
    if isinstance(split, str):
        return [Found(NAME, (), [Refusal(NAME, split, entry=entry)]) for entry in bundle]
    return [_found(plan, rule) for plan in split.plans.values()]


def parts(bundle: Bundle, share: Share, rule: Rule) -> list[Step]:
    """For each entry, the step to one rank's program."""
    split = _planned(bundle, share.ranks)
    if isinstance(split, str):
        refusal = Refusal(NAME, split, entry=bundle.first.entry)
        return [Step(NAME, bundle.first, bundle.first, refusals=(refusal,))]
    searches = {entry: _found(plan, rule) for entry, plan in split.plans.items()}
    if not any(searches.values()):
        return [Step(NAME, p, p, refusals=searches[p.entry].refusals) for p in bundle.values()]
    with shims.outside_any_trace():
        store = Store(bundle, split.placements, share.rank)
        builders = {entry: Builder(plan, store, share) for entry, plan in split.plans.items()}
        programs = {entry: builder.program() for entry, builder in builders.items()}
        sharding = store.sharding
    made = []
    for entry, found in searches.items():
        after = dataclasses.replace(programs[entry], sharding=sharding)
        sites = [_site(match, builders[entry], after) for match in found]
        details = {"matches": found.matches, "refusals": found.refusals, "sites": sites}
        made.append(Step(NAME, bundle[entry], after, **details))  # type: ignore[arg-type]
    return made


def _planned(bundle: Bundle, ranks: int) -> Split | str:
    """The split, or why there is none at all."""
    if ranks == 1:
        return "one rank holds everything. Give the number of processes, as in ranks=2"
    for program in bundle.values():
        if program.dialect.name != "aten":
            return (
                f"it needs ATen operators, and the program is in the {program.dialect.name} dialect"
            )
        for node in program.names:
            if nodes.is_collective(node):
                return f"the program is parallel already: {node.name} talks to other ranks"
            if nodes.is_used_draw(node):
                return f"{node.name} draws random numbers, on which ranks would differ. Use eval()"
    with shims.outside_any_trace():
        return plan_split(map(Dataflow, bundle.values()), ranks)


def _found(plan: Plan, rule: Rule) -> Found:
    entry = plan.flow.program.entry
    refusals = [
        Refusal(
            NAME,
            f"it stays replicated, as {why.text}",
            tuple(dict.fromkeys([why.node, layer])),
            layer,
            closeness=1 if plan.is_near(why) else _FAR,
            entry=entry,
        )
        for layer, why in sorted(plan.reasons.items())
    ]
    matches = list(_blocks(plan, rule))
    if not (matches or refusals):
        reason = "it has no matmul with a weight outside nested graphs and fused operators"
        refusals = [Refusal(NAME, reason, closeness=0, entry=entry)]
    return Found(NAME, matches, sorted(refusals, key=lambda each: -each.closeness))


def _blocks(plan: Plan, rule: Rule) -> Iterator[Match]:
    """A match for each collective, with all that ranks compute apart on the way to it."""
    flow, (apart, joined, _) = plan.flow, place_sums(plan)

    def leading_to(end: Node) -> set[Node]:
        inside, pending = {end}, [end]
        while pending:
            for source in pending.pop().all_input_nodes:
                is_split = source.op == "call_function" and source not in plan.calls
                if (
                    is_split or (source in apart and source not in joined)
                ) and source not in inside:
                    inside.add(source)
                    pending.append(source)
        return inside

    blocks = [(leading_to(end), [end]) for end in sorted(joined)]
    for end in sorted({*flow.results, *(value for _, value in flow.writes)} & apart - joined):
        inside = leading_to(end)
        block = next((each for each in blocks if not inside.isdisjoint(each[0])), None)
        if block is None:
            blocks.append(block := (set(), []))
        block[0].update(inside)
        block[1].append(end)
    for inside, outputs in blocks:
        sources = {source for node in inside for source in node.all_input_nodes} - inside
        inputs = tuple(sorted(node for node in sources if not flow.is_weight(node)))
        layers = [node for node in inside if node in flow.layers]
        root, members = max(layers or outputs), tuple(sorted(inside))
        yield Match(rule, root, members, inputs, tuple(outputs), (), flow.reader, None, (), ())


def _site(match: Match, builder: Builder, after: Program) -> Site:
    before = Region(match.inputs, match.outputs)
    inputs, outputs = (
        tuple(builder.local[n] for n in side) for side in (match.inputs, match.outputs)
    )
    return Site(
        match.rule.name,
        match.root,
        match.module,
        before,
        Region(inputs, outputs),
        entry=match.entry,
    )
