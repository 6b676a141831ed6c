"""Match a sketch to propose bindings, and an exact trace to confirm one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.canonical import Call, same_literal
from fxsurgery.rewrite.patterns.sketch import (
    LONGEST_RUN,
    SOFT,
    Edge,
    Sketch,
    Term,
    positions,
    soft_input,
    written_arguments,
)
from fxsurgery.rewrite.reader import GraphReader

# Lowering wraps an operator in reshapes and casts that its sketch, of another rank, may lack.
_LOWERING_SLACK = 3
_BINDINGS_TRIED = 64
_CAPTURE_ADVICE = "to take both, capture it as c: float and test it with where="
_SWAPPED = {"self": "other", "other": "self"}


@dataclass(frozen=True)
class Miss:
    """Where a match stopped. ``score`` counts what had matched by then."""

    node: Node
    expected: str
    found: str
    matched: tuple[Node, ...]
    score: float
    advice: str = ""


@dataclass(frozen=True)
class _State:
    choices: Mapping[str, Sequence[Node]] = field(default_factory=dict)
    literals: Mapping[str, Any] = field(default_factory=dict)
    matched: Mapping[Term, Node] = field(default_factory=dict)
    picked: Mapping[str, Any] = field(default_factory=dict)  # By the alternative's key.


class Candidate(NamedTuple):
    """A value for each parameter, the outputs, and what each alternative turned out to be."""

    values: dict[str, Any]
    outputs: tuple[Node, ...]
    picked: Mapping[str, Any]


def show(reader: GraphReader, argument: Any) -> str:
    """An argument as a reason names it."""
    argument = reader.literal(argument)
    if not isinstance(argument, Node):
        return repr(argument)
    if argument.op == "placeholder":
        return f"the input {argument.name}"
    if reader.call(argument).name == "cast":
        return f"a cast to {nodes.value_of(argument).dtype} ({argument.name})"
    return f"{nodes.op_name(argument)} ({argument.name})"


class SketchMatcher:
    """Backtracks over operand orders. ``miss`` keeps the furthest failure."""

    def __init__(self, reader: GraphReader, sketch: Sketch) -> None:
        self.reader, self.sketch = reader, sketch
        self.slack = _LOWERING_SLACK if sketch.lowered else 0
        self.miss: Miss | None = None
        self.anchor = max(range(len(sketch.outputs)), key=lambda i: _size(sketch.outputs[i]))

    def roots(self) -> list[Node]:
        """Every node at which a match could end."""
        ends = self.sketch.outputs[self.anchor].ends()
        return [root for edge in ends for root in self._roots(edge)]

    def _roots(self, edge: Edge) -> list[Node]:
        if isinstance(edge.target, str):
            calls = (node for name in SOFT for node in self.reader.calls_of(name))
            return [node for node in calls if self.reader.identity_input(node) is None]
        return [
            root
            for node in self.reader.calls_of(edge.target.name)
            for root in self._soft_descendants(node, edge.depth + self.slack)
        ]

    def bindings(self, root: Node) -> Iterator[Candidate]:
        """Those that match the most come first."""
        others = [index for index in range(len(self.sketch.outputs)) if index != self.anchor]
        for state in self._edge(self.sketch.outputs[self.anchor], root, root, _State()):
            for whole, found in self._other_outputs(others, state, {self.anchor: root}):
                outputs = tuple(found[index] for index in sorted(found))
                fixed = {**self.sketch.fixed, **whole.literals}
                combinations = itertools.product(*whole.choices.values())
                for chosen in itertools.islice(combinations, _BINDINGS_TRIED):
                    values = {**fixed, **dict(zip(whole.choices, chosen, strict=True))}
                    yield Candidate(values, outputs, whole.picked)

    def _other_outputs(
        self, remaining: Sequence[int], state: _State, found: Mapping[int, Node]
    ) -> Iterator[tuple[_State, Mapping[int, Node]]]:
        if not remaining:
            yield state, found
            return
        edge = self.sketch.outputs[remaining[0]]
        own = [end.target for end in edge.ends()]
        taken = {node for term, node in state.matched.items() if term not in own}
        taken = {*found.values(), *(() if any(end.depth for end in edge.ends()) else taken)}
        candidates = [node for node in self._near(edge, state) if node not in taken]
        if not candidates:
            expected = f"a node for result {remaining[0] + 1} of the pattern"
            self._missed(found[self.anchor], expected, "none", state)
        for node in candidates:
            for further in self._edge(edge, node, node, state):
                yield from self._other_outputs(
                    remaining[1:], further, {**found, remaining[0]: node}
                )

    def _near(self, edge: Edge, state: _State) -> list[Node]:
        """The nodes that ``edge`` could end at, reached forwards from what is already bound."""
        target = edge.target
        if isinstance(target, Term) and target.alternative:
            return sorted({node for end in edge.ends() for node in self._near(end, state)})
        starts: Sequence[Node]
        if isinstance(target, str):
            starts = state.choices.get(target, ())
        elif target in state.matched:
            starts = [state.matched[target]]
        else:
            below = (self._near(operand, state) for operand in target.operands.values())
            sources = min(filter(None, below), key=len, default=[])
            users = (user for source in sources for user in self.reader.users(source))
            starts = [user for user in users if self.reader.call(user).name == target.name]
        depth = edge.depth + self.slack
        return sorted({node for start in starts for node in self._soft_descendants(start, depth)})

    def _soft_descendants(self, node: Node, depth: int) -> Iterator[Node]:
        yield node
        for user in self.reader.users(node) if depth else ():
            if self.reader.call(user).name in SOFT:
                yield from self._soft_descendants(user, depth - 1)

    def _chain(self, node: Node) -> list[tuple[Node, int]]:
        """The node and those behind its soft operators, with how many real ones lie between."""
        chain, depth = [], 0
        while (source := soft_input(self.reader, node)) is not None:
            if self.reader.identity_input(node) is None:
                chain.append((node, depth))
                depth += 1
            elif nodes.layout_of(nodes.value_of(node)) != nodes.layout_of(nodes.value_of(source)):
                chain.append((node, depth))  # A replacement may rely on this `contiguous`.
            node = source
        return [*chain, (node, depth)]

    def _edge(self, edge: Edge, value: Any, user: Node, state: _State) -> Iterator[_State]:
        target = edge.target
        if isinstance(target, Term) and target.alternative:
            yield from self._alternative(target, edge, value, user, state)
            return
        if not isinstance(value, Node) or isinstance(nodes.value_of(value), shims.SYMBOLIC):
            if not isinstance(target, str):
                self._missed(user, target.name, show(self.reader, value), state)
            elif value is None:
                advice = f"to allow None there, write {target}=None"
                self._missed(user, f"a tensor for {target!r}", "None", state, 0.5, advice)
            else:
                advice = f"to capture a number, write {target}: float"
                found = show(self.reader, value)
                self._missed(user, f"a tensor for {target!r}", found, state, 0.5, advice)
            return
        chain = self._chain(value)
        if isinstance(target, str):
            yield from self._bind(target, edge.depth + self.slack, chain, state)
            return
        fitting = [node for node, _ in chain if self.reader.call(node).name == target.name]
        if not fitting:
            other = chain[-1][0]
            alike = len(other.all_input_nodes) == len(target.operands)
            self._missed(other, target.name, show(self.reader, other), state, 0.5 * alike)
        for node in fitting:
            yield from self._term(target, node, state)

    def _alternative(
        self, term: Term, edge: Edge, value: Any, user: Node, state: _State
    ) -> Iterator[_State]:
        ways: list[tuple[Any, Edge, Any]]
        if term.skipped:
            (inner,) = term.operands.values()
            ways = [(run, inner, below) for run, below in self._runs(term.skipped, edge, value)]
            ways.append(((), edge.options()[0], value))
        else:
            ways = [(index, option, value) for index, option in enumerate(edge.options())]
        for pick, option, start in ways:
            # Where a value is read twice, both readers see the same spelling.
            earlier = state.picked.get(term.alternative, pick)
            if len(earlier) == len(pick) if term.skipped else earlier == pick:
                picked = {**state.picked, term.alternative: earlier}
                yield from self._edge(option, start, user, replace(state, picked=picked))

    def _runs(self, family: str, edge: Edge, value: Any) -> Iterator[tuple[tuple[Node, ...], Any]]:
        """Casts, or reshapes, that follow each other and may end the edge; and what enters them."""
        chain = self._chain(value) if nodes.is_tensor(value) else []
        real = [node for node, _ in chain[:-1] if self.reader.identity_input(node) is None]
        for start in range(edge.depth + self.slack + 1):
            alike = (self.reader.call(n).name == family for n in real[start : start + LONGEST_RUN])
            for count in range(len(list(itertools.takewhile(bool, alike))), 0, -1):
                run = real[start : start + count]
                yield tuple(reversed(run)), soft_input(self.reader, run[-1])

    def _bind(
        self, name: str, reach: int, chain: list[tuple[Node, int]], state: _State
    ) -> Iterator[_State]:
        near = sorted((pair for pair in chain if pair[1] <= reach), key=lambda pair: -pair[1])
        choices = [node for node, _ in near]
        if name in state.choices:
            behind = [node for node, _ in chain]
            choices = [node for node in state.choices[name] if node in behind] or [
                node for node in choices if node in dict(self._chain(state.choices[name][0]))
            ]
        if choices:
            yield replace(state, choices={**state.choices, name: choices})
        else:
            expected = f"{name!r} again, which is {state.choices[name][0].name}"
            self._missed(chain[0][0], expected, show(self.reader, chain[0][0]), state, 0.5)

    def _term(self, term: Term, node: Node, state: _State) -> Iterator[_State]:
        if state.matched.get(term) is node:
            yield state
            return
        call = self.reader.call(node)
        if term.index is not None and term.index != call.args["arg1"]:
            self._missed(node, f"result {term.index}", f"result {call.args['arg1']}", state)
            return
        state = replace(state, matched={**state.matched, term: node})
        args = dict(positions(call.args))
        for names in ({}, _SWAPPED) if call.commutes else ({},):
            captured = self._capture(term, node, names, state)
            if captured is not None:
                pairs = [
                    (edge, args.get((names.get(name, name), index)))
                    for (name, index), edge in term.operands.items()
                ]
                yield from self._edges(pairs, node, captured)

    def _edges(
        self, pairs: Sequence[tuple[Edge, Any]], user: Node, state: _State
    ) -> Iterator[_State]:
        if not pairs:
            yield state
            return
        for further in self._edge(*pairs[0], user, state):
            yield from self._edges(pairs[1:], user, further)

    def _capture(
        self, term: Term, node: Node, names: Mapping[str, str], state: _State
    ) -> _State | None:
        if not term.captures:
            return state
        written = written_arguments(node)
        literals = dict(state.literals)
        for (name, index), parameter in term.captures.items():
            value = self.reader.literal(written.get((names.get(name, name), index)))
            if nodes.is_tensor(value):
                self._missed(node, f"a number for {parameter!r}", show(self.reader, value), state)
                return None
            # If a second use disagrees with the first, the exact comparison says so.
            literals.setdefault(parameter, value)
        return replace(state, literals=literals)

    def _missed(
        self,
        node: Node,
        expected: str,
        found: str,
        state: _State,
        bonus: float = 0,
        advice: str = "",
    ) -> None:
        score = len(state.matched) + bonus
        if self.miss is None or score > self.miss.score:
            self.miss = Miss(node, expected, found, tuple(state.matched.values()), score, advice)


def _size(edge: Edge) -> int:
    return 0 if isinstance(edge.target, str) else 1 + sum(map(_size, edge.target.operands.values()))


class ExactMatcher:
    """Compares a trace on the bound nodes with the graph: every literal, cast and shape."""

    def __init__(
        self, pattern: GraphReader, graph: GraphReader, bound: Mapping[Node, Node]
    ) -> None:
        self.pattern, self.graph, self.bound = pattern, graph, bound
        self.miss: Miss | None = None
        self._equal: dict[tuple[Node, Node], bool] = {}
        self._path: list[Node] = []

    def same(self, expected: Node, found: Node) -> bool:
        pair = self.pattern.source(expected), self.graph.source(found)
        if pair not in self._equal:
            self._path.append(pair[1])
            self._equal[pair] = self._same_node(*pair)
            self._path.pop()
        return self._equal[pair]

    def pairs_random_calls(self) -> bool:
        """Equal pure calls are interchangeable; two draws of random numbers are not one."""
        pairs = [pair for pair, equal in self._equal.items() if equal and nodes.is_random(pair[0])]
        return len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))

    def _same_node(self, expected: Node, found: Node) -> bool:
        if expected in self.bound:
            wanted = self.graph.source(self.bound[expected])
            # A number in a tensor's place comes of trying the operands in the other order.
            bonus = -0.5 if self.graph.literal(found) is found else -1.5
            return wanted is found or self._missed(wanted.name, show(self.graph, found), bonus)
        mine, theirs = self.pattern.call(expected), self.graph.call(found)
        mine_value, their_value = nodes.value_of(expected), nodes.value_of(found)
        if mine.name != theirs.name:
            name = f"a cast to {mine_value.dtype}" if mine.name == "cast" else mine.name
            return self._missed(name, show(self.graph, found), -0.5)
        swapped = Call(theirs.name, {_SWAPPED.get(k, k): v for k, v in theirs.args.items()})
        orders = (theirs, swapped) if theirs.commutes else (theirs,)
        if not any(self._same_arguments(mine, order) for order in orders):
            return False
        # The unused results of one operator differ between its functionalised forms.
        if isinstance(mine_value, tuple | list):
            return True
        return nodes.type_of(mine_value) == nodes.type_of(their_value) or self._missed(
            nodes.describe(mine_value), nodes.describe(their_value)
        )

    def _same_arguments(self, mine: Call, theirs: Call) -> bool:
        names = sorted(
            {*mine.args, *theirs.args}, key=lambda n: not nodes.is_tensor(mine.args.get(n))
        )
        return all(self._same_argument(n, mine.args.get(n), theirs.args.get(n)) for n in names)

    def _same_argument(self, name: str, expected: Any, found: Any) -> bool:
        lists = isinstance(expected, list | tuple) and isinstance(found, list | tuple)
        if lists and len(expected) == len(found):
            pairs = zip(expected, found, strict=True)
            return all(self._same_argument(name, *pair) for pair in pairs)
        expected = self.pattern.literal(expected)
        if isinstance(expected, int | float) and nodes.is_tensor(found):
            dtype, found = nodes.value_of(found).dtype, self.graph.literal(found)
            if isinstance(found, int | float) and dtype.is_floating_point:
                # Lowering stored the literal in this dtype, and would store the pattern's so.
                # A wider operation would show the difference.
                result = getattr(nodes.value_of(self._path[-1]), "dtype", dtype)
                if result.is_floating_point and result.itemsize > dtype.itemsize:
                    dtype = result
                with shims.outside_any_trace():
                    if same_literal(*torch.tensor([expected, found], dtype=dtype).tolist()):
                        return True
        if _holds_tensors(expected) and _holds_tensors(found):
            return self.same(expected, found)
        if not (_holds_tensors(expected) or _holds_tensors(found)) and same_literal(
            nodes.value_of(expected), nodes.value_of(found)
        ):
            return True
        wanted = "a tensor" if isinstance(expected, Node) else repr(expected)
        near = isinstance(expected, float) and isinstance(found, float) and expected
        advice = _CAPTURE_ADVICE if near and math.isclose(expected, found, rel_tol=1e-3) else ""
        return self._missed(f"{name}={wanted}", f"{name}={show(self.graph, found)}", 0, advice)

    def _missed(self, expected: str, found: str, bonus: float = 0, advice: str = "") -> bool:
        agreed = [node for (_, node), equal in self._equal.items() if equal]
        matched = tuple(dict.fromkeys([*self._path[:-1], *agreed]))
        score = len(matched) + bonus
        if self.miss is None or score > self.miss.score:
            self.miss = Miss(self._path[-1], expected, found, matched, score, advice)
        return False


def _holds_tensors(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(
        nodes.value_of(argument), torch.Tensor | tuple | list
    )
