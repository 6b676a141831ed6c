"""A step: one program made from another, and the record of what changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from torch.fx import Node

from fxsurgery.errors import RewriteError, SurgeryError, first_line
from fxsurgery.ir import graphs, lifting, nodes
from fxsurgery.ir.diff import Diff, diff
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import Program
from fxsurgery.ir.public import public
from fxsurgery.rewrite.match import Match, counted, refusal_lines
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import DEFAULT_BUDGET_DB, Accuracy
from fxsurgery.rewrite.splice import NewWeight, Splice


@public("rule root module source accuracy budget_db")
@dataclass(frozen=True, eq=False, repr=False)
class Site:
    """One rewritten place: ``before`` in the step's old program, ``after`` in its new one.

    Their inputs and outputs correspond by position. An input that the new side does not read,
    such as a weight that was replaced, may be gone from the new graph.
    """

    rule: str
    root: Node
    module: str
    before: Region
    after: Region
    graph: str = ""
    accuracy: Accuracy = "rounding"
    budget_db: float = DEFAULT_BUDGET_DB
    match: Match | None = None

    @property
    def source(self) -> nodes.SourceLine | None:
        return nodes.source_line(self.root)

    def __repr__(self) -> str:
        return f"{self.rule} at {self.root.name}" + (f" in {self.module}" if self.module else "")


@public("name before after matches refusals sites diff code")
@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """``action`` is the pass that was applied, or the name of the edit, with ``arguments``.

    ``code`` is the call that makes this step again.
    """

    name: str
    before: Program
    after: Program
    _: KW_ONLY
    matches: Sequence[Match] = ()
    refusals: Sequence[Refusal] = ()
    sites: Sequence[Site] = ()
    action: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    rules: tuple[str, ...] = ()  # As the pass had them then: the kernel registry may change.

    @cached_property
    def diff(self) -> Diff:
        return diff(self.before, self.after)

    def __repr__(self) -> str:
        sizes = f"{len(self.before.nodes)} -> {len(self.after.nodes)} nodes"
        count = len(self.matches) or len(self.sites)
        head = f"{self.name}: {counted(count, 'site', 'sites')} rewritten, {sizes}"
        return "\n".join([head, *refusal_lines(self.refusals)])


def rewrite(program: Program, matches: Sequence[Match]) -> tuple[Program, list[Site]]:
    """Apply settled matches to a copy of the program."""
    if not matches:
        return program, []
    copies: dict[Node, Node] = {}
    graph_module = graphs.copy_graph_module(program.graph_module, copies=copies)
    nested = dict(graphs.nested_graphs(graph_module))
    weights_before = lifting.end_of_state(graph_module.graph, program.input_specs)
    splices = {}
    try:
        for path in dict.fromkeys(match.graph for match in matches):
            own = [match for match in matches if match.graph == path]
            splices[path] = Splice(nested[path], own, copies, weights_before)
    except SurgeryError:
        raise
    except Exception as error:
        raise RewriteError(
            f"Applying {matches[0].rule.name} failed ({first_line(error)}). Nothing has changed."
        ) from error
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
    return Site(rule.name, *place, rule.accuracy, rule.budget_db, match)


def _standalone(match: Match) -> Region:
    """The replacement apart from the graph, where a neighbour's rewrite left some of it unread."""
    graph = match.replacement.graph
    results: Any = graph.output_node().args[0]
    return Region(tuple(graphs.placeholders(graph)), tuple(results))


def _drop_abandoned_weights(program: Program, copies: Mapping[Node, Node]) -> None:
    """Weights that the step left unused leave the program, with any unused tied twin."""
    held = [node for node in graphs.placeholders(program.graph) if node.name in program.constants]
    unused = [node for node in held if all(map(nodes.is_metadata_check, copies[node].users))]
    abandoned = {id(program.weights[node.name]) for node in unused if node.users}
    for node in unused:
        if id(program.weights[node.name]) in abandoned:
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
