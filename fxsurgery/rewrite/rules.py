"""Rules say what to replace with what. They never touch the graph."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch.fx import Node

from fxsurgery.errors import RuleError
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.canonical import family
from fxsurgery.ir.public import public
from fxsurgery.ir.shims import HigherOrderOperator, OpOverload
from fxsurgery.rewrite.patterns.parameters import name_of
from fxsurgery.rewrite.patterns.pattern import Binding, Pattern, PatternSearch
from fxsurgery.rewrite.reader import GraphReader
from fxsurgery.rewrite.refusal import Refusal, Refused, refuse
from fxsurgery.rewrite.tracing import Tracer

if TYPE_CHECKING:
    from fxsurgery.ir.program import Program
    from fxsurgery.rewrite.new_weights import Fitter

Accuracy = Literal["exact", "rounding", "lossy"]
DEFAULT_BUDGET_DB = 20.0
EVERY_OPERATOR = "*"
UNFINISHED = "rule_without_a_replacement"


@dataclass(frozen=True)
class Proposal:
    """Let ``function(*args, **kwargs)`` compute ``outputs``; without a function, remove them.

    ``inputs`` bound the old region besides the nodes among the arguments. ``writable`` are
    those that the function may change in place, because the pattern did. ``unused`` are
    nodes that nothing reads and that would keep the old region alive: they go with it.
    """

    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Node, ...]
    inputs: tuple[Node, ...] = ()
    fixed: tuple[Node, ...] = ()
    writable: tuple[Node, ...] = ()
    exclusive: bool = False
    share: bool = False
    unused: tuple[Node, ...] = ()


class Scope:
    """What all rules share while they search one graph."""

    def __init__(self, reader: GraphReader, program: Program | None, closed: str = "") -> None:
        self.reader, self.program = reader, program
        self.closed = closed  # Why nothing in this graph may be rewritten, if so.
        self.tracer = Tracer(reader)
        self.memo: dict[Any, Any] = {}
        self._searches: dict[Pattern, PatternSearch] = {}

    def search(self, pattern: Pattern) -> PatternSearch:
        if pattern not in self._searches:
            self._searches[pattern] = PatternSearch(pattern, self.reader, self.tracer)
        return self._searches[pattern]


@public("node args value match graph program memo replace remove")
class Cursor:
    """What a rule with a ``root`` is given: one node, and the means to read and answer.

    ``graph`` is a ``GraphReader``. ``program`` is None inside a compiler. ``memo`` is a
    dictionary that lasts for the search of one graph.
    """

    def __init__(self, node: Node, scope: Scope) -> None:
        self.node = node
        self.graph, self.program, self.memo = scope.reader, scope.program, scope.memo
        self._scope = scope

    @cached_property
    def args(self) -> dict[str, Any]:
        """The node's arguments by their schema names, defaults filled in."""
        return nodes.arguments(self.node)

    value = staticmethod(nodes.value_of)

    def match(self, pattern: Callable[..., Any], node: Node | None = None) -> Binding | Refusal:
        """Match a pattern (a function defined once) that ends at ``node``, or at this one."""
        search = self._scope.search(_pattern_for(pattern))
        return next(search.at(self.graph.source(node or self.node), search.pattern.name))

    def replace(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        outputs: Sequence[Node] | None = None,
        fixed: Sequence[Node] = (),
        exclusive: bool = False,
        share: bool = False,
        **kwargs: Any,
    ) -> Proposal:
        """Propose ``function(*args, **kwargs)`` in place of this node, or of ``outputs``.

        Nodes among the arguments reach the function as tensors. ``fixed`` names inputs of the
        site about whose values the rule has proved something: verification does not vary them.
        With ``exclusive``, the site is refused if a value inside it is also used outside.
        With ``share``, whatever several sites of a step would compute alike is computed once.
        """
        replaced = (self.node,) if outputs is None else tuple(outputs)
        fixed = tuple(fixed)
        return Proposal(function, args, kwargs, replaced, fixed, fixed, (), exclusive, share)

    def remove(self) -> Proposal:
        """Propose to delete this node, which nothing may be using."""
        return Proposal(None, (), {}, (self.node,))


_pattern_for = lru_cache(maxsize=256)(Pattern)


def check_accuracy(accuracy: object) -> None:
    if accuracy not in get_args(Accuracy):
        raise RuleError(f"accuracy must be 'exact', 'rounding' or 'lossy', not {accuracy!r}.")


@public("name description accuracy budget_db")
@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """One rewrite. Make one with ``fxs.rule``; it goes wherever a pass goes."""

    name: str
    function: Callable[..., Any]
    accuracy: Accuracy = "rounding"
    budget_db: float = DEFAULT_BUDGET_DB
    fitter: Fitter | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_accuracy(self.accuracy)
        if not isinstance(self.budget_db, int | float) or math.isnan(self.budget_db):
            raise RuleError(f"budget_db is a number of decibels, not {self.budget_db!r}.")

    def __repr__(self) -> str:
        return f"<Rule {self.name} ({self.accuracy})>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def description(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    def roots(self, scope: Scope) -> list[Node]:
        """The nodes at which the rule could apply, in order."""
        raise NotImplementedError

    def root_operators(self, scope: Scope) -> list[str]:
        raise NotImplementedError

    def propose(self, scope: Scope, root: Node) -> Iterator[Proposal | Refusal]:
        """The candidates at one root, best first. The first that can be applied is taken."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class RootRule(Rule):
    """Offers each call of some operators to a Python function."""

    operators: tuple[Any, ...] = ()

    def roots(self, scope: Scope) -> list[Node]:
        reader = scope.reader
        if EVERY_OPERATOR in self.operators:
            return [node for node in reader.graph.nodes if node.op == "call_function"]
        found: set[Node] = set()
        for wanted in map(nodes.unwrap, self.operators):
            if isinstance(wanted, str):
                ops = (op for op in reader.operators if isinstance(op, OpOverload))
                named = (op for op in ops if nodes.operator_name(op) == wanted)
                for name in {wanted, *map(family, named)}:
                    calls = reader.calls_of(name)
                    found.update(n for n in calls if wanted in (name, nodes.op_name(n)))
                continue
            for node in reader.calls_of(family(wanted)):
                op = nodes.operator_of(node)
                if op is wanted or (
                    not isinstance(wanted, OpOverload)
                    and nodes.op_name(node) == nodes.operator_name(wanted)
                ):
                    found.add(node)
        return sorted(found)

    def root_operators(self, scope: Scope) -> list[str]:
        return [op if isinstance(op, str) else nodes.operator_name(op) for op in self.operators]

    def propose(self, scope: Scope, root: Node) -> Iterator[Proposal | Refusal]:
        # The rule sees the program's own sizes: a branch on one would narrow it for every step.
        with shims.before_any_guard(scope.reader.fake_mode, _refuse_to_assume):
            outcome = self.function(Cursor(root, scope))
        if isinstance(outcome, Proposal | Refusal):
            yield outcome
        elif outcome is not None:
            raise RuleError(
                f"Rule {self.name} returned {outcome!r:.60}. Return cursor.replace(...), "
                "or None to pass over the node, or call fxs.refuse(reason)."
            )


def _refuse_to_assume(question: str) -> None:
    refuse(f"the rule asks for {question}, but that size is dynamic")


@dataclass(frozen=True, eq=False, repr=False)
class PatternRule(Rule):
    """Replaces what matches one of some patterns."""

    patterns: tuple[Pattern, ...] = ()
    conditions: tuple[Callable[..., Any], ...] = ()
    exclusive: bool = True
    _names: dict[Any, Mapping[str, str]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for pattern in self.patterns:
            for function in (self.function, *self.conditions):
                self._names[pattern, function] = _parameter_names(pattern, function)

    def roots(self, scope: Scope) -> list[Node]:
        return sorted(set().union(*(scope.search(pattern).roots() for pattern in self.patterns)))

    def root_operators(self, scope: Scope) -> list[str]:
        return [scope.search(pattern).last_operator for pattern in self.patterns]

    def propose(self, scope: Scope, root: Node) -> Iterator[Proposal | Refusal]:
        for pattern in self.patterns:
            for found in scope.search(pattern).at(root, self.name):
                if isinstance(found, Refusal):
                    yield found
                    continue
                try:
                    for condition in self.conditions:
                        if not scope.tracer.holds(condition, self._bind(pattern, condition, found)):
                            raise Refused(f"the condition is false: {_quote(condition)}")
                except Refused as no:
                    yield Refusal(self.name, no.reason, found.outputs, root, error=no.error)
                    continue
                yield Proposal(
                    self.function,
                    (),
                    self._bind(pattern, self.function, found),
                    found.outputs,
                    inputs=tuple(v for v in found.values.values() if isinstance(v, Node)),
                    writable=tuple(found[name] for name in found.written),
                    exclusive=self.exclusive,
                )

    def _bind(self, pattern: Pattern, function: Any, found: Binding) -> dict[str, Any]:
        return {theirs: found[ours] for theirs, ours in self._names[pattern, function].items()}


def _parameter_names(pattern: Pattern, function: Callable[..., Any]) -> dict[str, str]:
    """For each parameter of ``function``, the pattern's parameter that feeds it."""
    offered = [parameter.name for parameter in pattern.parameters]
    wanted = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return {name: name for name in offered}
    unknown = [n for n, p in wanted.items() if n not in offered and p.default is p.empty]
    if not unknown:
        return {name: name for name in wanted if name in offered}
    by_position = dict(zip(wanted, offered, strict=False))
    named = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in wanted.values())
    consistent = all(
        theirs == ours or theirs not in offered for theirs, ours in by_position.items()
    )
    if named and consistent and len(wanted) == len(offered):
        return by_position
    raise RuleError(
        f"{name_of(function)} takes {', '.join(unknown)}, which pattern {pattern.name} does not "
        f"have: its parameters are {', '.join(offered)}. Use those names, or give defaults."
    )


def _quote(condition: Callable[..., Any]) -> str:
    if name_of(condition) != "<lambda>":
        return name_of(condition)
    try:
        source = " ".join(inspect.getsource(condition).split())
    except OSError:
        return f"the lambda on line {condition.__code__.co_firstlineno}"
    text = source[source.rfind("where=") + 1 :]
    text = text[text.find("lambda") :].partition(" def ")[0].rstrip(",")
    return text[:-1] if text.count(")") > text.count("(") else text


def _several(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def rule(
    *decorated: Any,
    pattern: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    root: Any = None,
    where: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    accuracy: Accuracy = "rounding",
    budget_db: float = DEFAULT_BUDGET_DB,
    exclusive: bool = True,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of the decorated function.

    With ``pattern`` (or a list of alternatives) the function is the replacement, and ``where``
    a condition; both take the pattern's parameters by name. A site with a value inside it that
    is also used outside is refused, unless ``exclusive`` is false: it is then computed twice.

    With ``root`` (an operator, a family such as ``"cast"``, a list of them, or ``"*"``) the
    function takes a ``Cursor`` at each such node, and returns ``cursor.replace(...)`` or None.

    ``accuracy`` is what verification holds the rule to; a lossy one has ``budget_db`` of SQNR.
    """
    if decorated or bool(_several(pattern)) == bool(_several(root)):
        raise RuleError("Write either @fxs.rule(pattern=function) or @fxs.rule(root=operator).")
    if root is not None and where is not None:
        raise RuleError("where= goes with pattern=. In a rule with a root, call fxs.require.")
    if not all(map(callable, _several(where))):
        raise RuleError(f"where= takes a function of the pattern's parameters, not {where!r:.60}.")
    operators = tuple(map(nodes.as_operator, _several(root)))
    for op in operators:
        known = shims.qualified_name(nodes.unwrap(op)) or isinstance(op, HigherOrderOperator | str)
        if not (known or op is operator.getitem):
            raise RuleError(
                f"root={name_of(op)} is no operator. Name one such as torch.ops.aten.linear."
            )

    def decorate(function: Callable[..., Any]) -> Rule:
        common = (name or name_of(function), function, accuracy, budget_db)
        if root is not None:
            return RootRule(*common, operators)
        patterns = tuple(map(Pattern, _several(pattern)))
        return PatternRule(*common, patterns, _several(where), exclusive)

    decorate.__name__ = UNFINISHED
    return decorate
