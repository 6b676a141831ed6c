"""A plain PyTorch function, used as a pattern."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.errors import RuleError, first_line
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.canonical import family
from fxsurgery.ir.public import public
from fxsurgery.rewrite.patterns.alternatives import run_with
from fxsurgery.rewrite.patterns.examples import Kind, find_example, kind_of
from fxsurgery.rewrite.patterns.matcher import Candidate, ExactMatcher, Miss, SketchMatcher
from fxsurgery.rewrite.patterns.parameters import name_of, parameters_of
from fxsurgery.rewrite.patterns.sketch import SOFT, NeverBound, Sketch, draw_sketch
from fxsurgery.rewrite.reader import GraphReader
from fxsurgery.rewrite.refusal import Refusal, Refused
from fxsurgery.rewrite.tracing import Fragment, Tracer

_GRAPH_KINDS_TRIED = 48
# Rank, and whether strided. Of equal outlines the last is kept.
_LOWERINGS = ((3, True), (3, False), (2, False))


@public("values outputs")
@dataclass(frozen=True)
class Binding:
    """A pattern found in a graph: a node or literal for each parameter, and its outputs.

    ``written`` names the parameters that the pattern changes in place.
    """

    values: Mapping[str, Any]
    outputs: tuple[Node, ...]
    written: frozenset[str] = field(default=frozenset(), repr=False)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]


class Pattern:
    """A function and its sketches, which are drawn on first use and serve every graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise RuleError(f"A pattern is a function of tensors, not {function!r:.60}.")
        self.function = function
        self.name = name_of(function)
        self.parameters = parameters_of(function)
        if listed := [p.name for p in self.parameters if p.schema_type == "Tensor[]"]:
            raise RuleError(
                f"Pattern {self.name} takes a list of tensors as {listed[0]!r}. Give it a "
                "parameter for each."
            )
        self._variants: list[dict[str, Any]] = []
        self._as_written: list[Sketch] = []
        self._by_rank: list[Sketch] | None = None
        self._lowered: dict[Any, list[Sketch]] = {}

    def sketches(self, reader: GraphReader) -> list[Sketch]:
        """As written; and lowered too, if the graph lacks an operator that lowering dissolves."""
        if not self._as_written:
            self._sketch_as_written(reader)
        return [*self._as_written, *self._of_other_ranks(reader), *self._dissolved(reader)]

    def variants(self) -> list[dict[str, Any]]:
        """Each way to leave optional tensors out, and to choose where there are choices."""
        optional = [p.name for p in self.parameters if p.optional and not p.literal]
        absences = (
            dict.fromkeys(absent)
            for count in range(len(optional) + 1)
            for absent in itertools.combinations(optional, count)
        )
        found = []
        for absent in absences:
            choices = {
                p.name: p.choices if p.literal else tuple(map(kind_of, p.choices))
                for p in self.parameters
                if p.choices and p.name not in absent
            }
            for chosen in itertools.product(*choices.values()):
                found.append(absent | dict(zip(choices, chosen, strict=True)))
        return found

    def _sketch_as_written(self, reader: GraphReader) -> None:
        drawn, errors = list[tuple[dict[str, Any], Sketch]](), list[RuleError]()
        for variant in self.variants():
            try:
                drawn.append((variant, self._sketch(reader, variant)))
            except RuleError as error:
                if isinstance(error, NeverBound) and error.parameter.literal == "bool":
                    # No operator gets the flag, so the pattern branches on it.
                    branching = replace(error.parameter, choices=(True, False))
                    self.parameters[self.parameters.index(error.parameter)] = branching
                    return self._sketch_as_written(reader)
                if not any(p.choices for p in self.parameters):
                    raise
                errors.append(error)  # Not all choices need go together.
        if not drawn:
            raise errors[0]
        self._variants = [variant for variant, _ in drawn]
        self._as_written = [sketch for _, sketch in drawn]
        return None

    def _sketch(self, reader: GraphReader, variant: Mapping[str, Any]) -> Sketch:
        example = self._example(reader, variant, 2)
        try:
            return draw_sketch(self.function, self.parameters, example)
        except RuleError:
            # Fake tensors let an axis that is out of range pass, and only tracing finds it.
            deeper = find_example(self.function, self.parameters, rank=4, given=variant)
            if isinstance(deeper, Exception):
                raise
        return draw_sketch(self.function, self.parameters, deeper)

    def _of_other_ranks(self, reader: GraphReader) -> list[Sketch]:
        """Functions such as ``interpolate`` choose a 1d, 2d or 3d operator by rank."""
        names = {family(op) for sketch in self._as_written for op in sketch.operators}
        if all(reader.calls_of(name) for name in names if re.search("[123]d", name)):
            return []
        if self._by_rank is None:
            examples = (
                find_example(self.function, self.parameters, rank=rank, given=variant)
                for variant in self._variants
                if None not in variant.values()
                for rank in (4, 5)
            )
            self._by_rank = [
                draw_sketch(self.function, self.parameters, example)
                for example in examples
                if not isinstance(example, Exception)
            ]
        return self._by_rank

    def _dissolved(self, reader: GraphReader) -> list[Sketch]:
        dialect = reader.dialect
        used = {op for sketch in self._as_written for op in sketch.operators}
        dissolved = frozenset(
            op
            for op in used - reader.operators
            if isinstance(op, shims.OpOverload)
            and (dialect.lowered or not reader.calls_of(family(op)))
            and dialect.decomposition(op)
        )
        if not dissolved:
            return []
        key = (dialect.name, frozenset(reader.operators))
        if key not in self._lowered:
            self._lowered[key] = list({s.outline: s for s in self._lower(reader)}.values())
        return self._lowered[key]

    def _lower(self, reader: GraphReader) -> Iterator[Sketch]:
        for variant, (rank, strided) in itertools.product(self._variants, _LOWERINGS):
            example = self._example(reader, variant, rank)
            try:
                yield draw_sketch(
                    self.function,
                    self.parameters,
                    example,
                    reader.dialect,
                    reader.operators,
                    strided,
                )
            except RuleError:
                # Lowering folded a captured literal away. The pattern as written still stands,
                # and its refusal names the operator that the graph lacks.
                continue

    def _example(self, reader: GraphReader, given: Mapping[str, Any], rank: int) -> dict[str, Any]:
        example = find_example(self.function, self.parameters, rank=rank, given=given)
        if isinstance(example, RuntimeError | ValueError | IndexError | AssertionError):
            # A pattern that relies on sizes of its own may run only on shapes like the graph's own.
            example = find_example(
                self.function, self.parameters, rank=rank, given=given, more_kinds=_kinds(reader)
            )
        if isinstance(example, Exception):
            raise RuleError(
                f"Pattern {self.name} does not run on any tensors tried, this graph's shapes "
                f"among them ({first_line(example)}). Check it on real tensors; annotate "
                "parameters that are numbers (eps: float)."
            ) from example
        return example


def _kinds(reader: GraphReader) -> list[Kind]:
    values = (nodes.value_of(node) for node in reader.graph.nodes)
    kinds = {
        Kind(tuple(shims.example_size(size) or 2 for size in value.shape), value.dtype): None
        for value in values
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    return list(kinds)[:_GRAPH_KINDS_TRIED]


class PatternSearch:
    """One pattern against one graph."""

    def __init__(self, pattern: Pattern, reader: GraphReader, tracer: Tracer) -> None:
        self.pattern, self._reader, self._tracer = pattern, reader, tracer
        self._matchers = [SketchMatcher(reader, sketch) for sketch in pattern.sketches(reader)]
        self._readers: dict[Fragment, GraphReader] = {}

    def roots(self) -> set[Node]:
        return {root for matcher in self._matchers for root in matcher.roots()}

    @property
    def last_operator(self) -> str:
        matcher = self._matchers[0]
        targets = (end.target for end in matcher.sketch.outputs[matcher.anchor].ends())
        names = ("a cast or a reshape" if isinstance(each, str) else each.name for each in targets)
        return " or ".join(dict.fromkeys(names))

    def at(self, root: Node, rule: str) -> Iterator[Binding | Refusal]:
        """Each way in which the pattern ends at ``root``; failing any, the nearest miss."""
        misses: list[tuple[float, Miss]] = []
        matched = False
        for matcher in self._matchers:
            matcher.miss, size = None, len(matcher.sketch.terms)
            for candidate in matcher.bindings(root):
                outcome, outputs = self._confirm(matcher.sketch, candidate), candidate.outputs
                if isinstance(outcome, Binding):
                    matched = True
                    yield outcome
                else:
                    # The outline is all there, so this is nearer than any miss of a sketch.
                    closeness = 0.95 + 0.04 * outcome.score / (abs(outcome.score) + 4)
                    behind = self._reader.source(outputs[-1]).all_input_nodes
                    soft = self._reader.call(outputs[-1]).name in SOFT
                    matched_too = (*outcome.matched, *(behind if soft else ()))
                    misses.append((closeness, replace(outcome, matched=matched_too)))
            if matcher.miss is not None:
                misses.append((0.9 * min(matcher.miss.score / max(size, 1), 1), matcher.miss))
        if not matched:
            closeness, miss = max(misses, key=lambda pair: pair[0])
            advice = f" ({miss.advice})" if miss.advice else ""
            yield Refusal(
                rule,
                f"at {miss.node.name}: expected {miss.expected}, found {miss.found}{advice}",
                tuple(dict.fromkeys([miss.node, *miss.matched, root])),
                root,
                miss.expected,
                miss.found,
                closeness,
            )

    def _confirm(self, sketch: Sketch, candidate: Candidate) -> Binding | Miss:
        bound, outputs, picked = candidate
        # What only another alternative reads is None.
        values = {p.name: bound.get(p.name) for p in self.pattern.parameters}
        lower = sketch.lowered or self._reader.dialect.lowered
        try:
            fragment = self._tracer.trace(
                run_with,
                (self.pattern.function, values, picked),
                {},
                lower=lower,
                role="pattern",
                strided=sketch.strided,
            )
        except Refused as refused:
            return Miss(
                outputs[-1], "values that suit the pattern", "others", (), -1, refused.reason
            )
        if fragment not in self._readers:
            self._readers[fragment] = GraphReader(fragment.graph_module, self._reader.dialect)
        pattern, inputs = self._readers[fragment], nodes.operands((), values)
        # The inputs that follow these only show the dtypes and sizes of casts and reshapes.
        exact = ExactMatcher(
            pattern, self._reader, dict(zip(fragment.inputs, inputs, strict=False))
        )
        if not all(exact.same(*pair) for pair in zip(fragment.results, outputs, strict=True)):
            assert exact.miss is not None
            return replace(
                exact.miss, matched=tuple(n for n in exact.miss.matched if n not in inputs)
            )
        if any(
            self._reader.source(output) in map(self._reader.source, inputs) for output in outputs
        ):
            return Miss(
                outputs[-1], "something to replace", "a pattern that does nothing here", (), -1
            )
        if not exact.pairs_random_calls():
            return Miss(
                outputs[-1], "as many random draws as the pattern's", "another number", (), 0
            )
        names = [name for name, value in values.items() for _ in nodes.operands([value], {})]
        return Binding(values, outputs, frozenset(names[index] for index in fragment.written))
