"""Make a new program from settled matches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch.fx import GraphModule, Node

from fxsurgery.capture import lifting
from fxsurgery.errors import RewriteError, first_line
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import Program
from fxsurgery.ir.stored import handles
from fxsurgery.rewrite.match import Found, Match
from fxsurgery.rewrite.new_weights import Computed
from fxsurgery.rewrite.planning import settle
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.splice import OUT_OF_MEMORY, NewWeight, Splice, Unspliceable
from fxsurgery.rewrite.step import Site

Result = TypeVar("Result")


def rewrite(
    program: Program, matches: Sequence[Match], computed: Computed | None = None
) -> tuple[Program, list[Site]]:
    """Apply all of the matches to a copy of the program, or raise."""
    found = Found("", matches, ())
    result, outcome = rewrite_where_possible(program, found, computed)
    for refusal in outcome.refusals:
        assert refusal.root is not None
        raise RewriteError(
            f"Applying {refusal.rule} failed at {refusal.root.name}: {refusal.reason}. "
            "Nothing has changed."
        ) from refusal.error
    return result


def rewrite_where_possible(
    program: Program, found: Found, computed: Computed | None = None
) -> tuple[tuple[Program, list[Site]], Found]:
    """The new program and its sites; and ``found`` with a refusal for each site that failed."""
    store = {} if computed is None else computed
    return leaving_out_failures(lambda matches: _rewritten(program, matches, store), found)


def leaving_out_failures(
    attempt: Callable[[Sequence[Match]], Result], found: Found
) -> tuple[Result, Found]:
    """``attempt`` splices into a copy. It is repeated without the matches that make it fail."""
    matches, refusals = list(found.matches), list[Refusal]()
    while True:
        try:
            return attempt(matches), Found(found.name, matches, [*refusals, *found.refusals])
        except OUT_OF_MEMORY as error:
            raise RewriteError(
                f"Applying {matches[0].rule.name} failed ({first_line(error)}). Nothing has "
                "changed. Free some memory, or apply it to fewer sites at a time with within=."
            ) from error
        except Exception as error:
            errors = _culprits(attempt, matches, error)
        for match, cause in errors.items():
            reason = f"it cannot be spliced in ({first_line(cause)})"
            refusals.append(
                Refusal(match.rule.name, reason, match.nodes[::-1], match.root, error=cause)
            )
        left, matches = [match for match in matches if match not in errors], []
        for path in dict.fromkeys(match.graph for match in left):
            accepted, declined = settle(match for match in left if match.graph == path)
            matches += accepted
            refusals += declined


def _culprits(
    attempt: Callable[[Sequence[Match]], Any], matches: Sequence[Match], error: Exception
) -> Mapping[Match, Exception]:
    """Where the failure names no match, the last of the fewest first matches that fail."""
    passing, failing = 0, len(matches)
    while failing - passing > 1 and not isinstance(error, Unspliceable):
        middle = (passing + failing) // 2
        try:
            attempt(matches[:middle])
        except Exception as nearer:
            failing, error = middle, nearer
        else:
            passing = middle
    return error.errors if isinstance(error, Unspliceable) else {matches[failing - 1]: error}


def spliced(
    graph_module: GraphModule, matches: Sequence[Match], **options: Any
) -> dict[str, Splice]:
    """Edit the graph, and those nested in it. The splices come back by the graphs' paths."""
    nested = dict(graphs.nested_graphs(graph_module))
    return {
        path: Splice(nested[path], [match for match in matches if match.graph == path], **options)
        for path in dict.fromkeys(match.graph for match in matches)
    }


def _rewritten(
    program: Program, matches: Sequence[Match], computed: Computed
) -> tuple[Program, list[Site]]:
    if not matches:
        return program, []
    copies: dict[Node, Node] = {}
    graph_module = graphs.copy_graph_module(program.graph_module, copies=copies)
    nested = dict(graphs.nested_graphs(graph_module))
    before = lifting.end_of_state(graph_module.graph, program.input_specs)
    splices = spliced(
        graph_module, matches, copies=copies, weights_before=before, computed=computed
    )
    live = {node for each in nested.values() for node in each.graph.nodes}
    regions = {match: splices[match.graph].region(match) for match in matches}
    sites = [
        _site(match, after if live.issuperset(after.outputs) else _standalone(match))
        for match, after in regions.items()
        if not live.isdisjoint(after.outputs)
    ]
    _drop_abandoned_weights(program, copies)
    added = _named(splices[""].weights if "" in splices else {}, program)
    return program.with_graph(graph_module, added), sites


def _site(match: Match, after: Region) -> Site:
    rule = match.rule
    place = (match.root, match.module, match.before, after, match.graph)
    return Site(rule.name, *place, rule.accuracy, rule.budget_db, match, match.entry)


def _standalone(match: Match) -> Region:
    """The replacement apart from the graph, where a neighbour's rewrite left some of it unread."""
    graph = match.replacement.graph
    results: Any = graph.output_node().args[0]
    return Region(tuple(graphs.placeholders(graph)), tuple(results))


def _drop_abandoned_weights(program: Program, copies: Mapping[Node, Node]) -> None:
    """Weights that the step left unused leave the program, with any unused tied twin."""
    held = [node for node in graphs.placeholders(program.graph) if node.name in program.constants]
    unused = [node for node in held if all(map(nodes.is_metadata_check, copies[node].users))]
    weights = handles(program.weights)
    abandoned = {id(weights[node.name]) for node in unused if node.users}
    for node in unused:
        if id(weights[node.name]) in abandoned:
            for dead in (*copies[node].users, copies[node]):
                dead.graph.erase_node(dead)


def _named(weights: Mapping[Node, NewWeight], program: Program) -> dict[str, tuple[str, Any]]:
    """Give each new weight a state-dict key that no weight or module has."""
    targets = (spec.target or "" for spec in program.input_specs.values())
    taken = {*program.modules, *graphs.enclosing(targets)}
    named = {}
    for node, weight in weights.items():
        # A module's second call is recorded as `name@1`.
        module = ".".join(part.partition("@")[0] for part in weight.module.split("."))
        key = graphs.unused_name(f"{module}.{weight.name}".lstrip("."), taken)
        taken.add(key)
        named[node.name] = (key, weight.value)
    return named
