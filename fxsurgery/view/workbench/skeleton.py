"""The text of a rule or a kernel for some nodes, to paste. Each is tried on them first."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch.fx import Node, map_arg

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.lock import tracing_lock
from fxsurgery.ir.printer import Code
from fxsurgery.ir.program import Program
from fxsurgery.ops.user_targets import signature_of
from fxsurgery.progress import checkpoint
from fxsurgery.rewrite import Match, Refusal, Rule, rule, search
from fxsurgery.view.workbench.excerpt import Excerpt

# A pattern runs until tensors are found that suit it. One that needs more slows every search.
_MOST_CALLS = 1200
_OPERANDS = '''\
def operands(node, op, *args, **kwargs):
    """The nodes that stand where `...` does, if the rest of the call is as given."""
    found = []
    blanked = torch.fx.map_arg((node.args, node.kwargs), lambda each: found.append(each) or ...)
    fxs.require(node.target is op and blanked == (args, kwargs), f"{node.name} is another call")
    return found'''


class _TooSlow(BaseException):
    """It passes through the search for examples, which takes an exception for a bad guess."""


def unused_suffix(stems: Sequence[str], taken: Container[str]) -> str:
    """What to add to all the names so that pasting them redefines nothing."""
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    return next(each for each in suffixes if not any(stem + each in taken for stem in stems))


def rule_skeleton(program: Program, excerpt: Excerpt, suffix: str) -> str:
    """A rule that replaces the nodes with themselves: by a pattern, or else node by node."""
    pattern, name = f"my_pattern{suffix}", f"my_rule{suffix}"
    call = f"{pattern}({excerpt.parameters})"
    definition = excerpt.function(pattern)
    problem = _pattern_problem(program, excerpt, definition, pattern)
    if not problem:
        replacement = [
            f"@fxs.rule(pattern={pattern})",
            f"def {name}({excerpt.parameters}):",
            f"    return {call}  # Write the replacement here.",
        ]
        return _text(excerpt.head(), definition, replacement)
    if (walk := _walk(excerpt, name, pattern)) is not None:
        comment = "# No pattern finds these nodes, so the rule checks them one by one."
        replacement = ["# Write the replacement here.", *definition]
        text = _text(excerpt.head(), replacement, [_OPERANDS], [comment, *walk])
        problem = _problem(program, excerpt, _defined(text, name))
        if not problem:
            return text
    way_out = "Select another part." if walk else "Select a part that leads to one last node."
    raise SurgeryError(f"No rule can be made of this selection: {problem}. {way_out}")


def kernel_skeleton(program: Program, excerpt: Excerpt, suffix: str) -> str:
    """The nodes as a reference function, and a Triton kernel for it that is still to be written."""
    reference, name = f"my_reference{suffix}", f"my_kernel{suffix}"
    definition = excerpt.function(reference)
    if not any(map(nodes.is_tensor, excerpt.inputs)):
        raise SurgeryError("These nodes read no tensor. Select them with what reads them.")
    if problem := _pattern_problem(program, excerpt, definition, reference, signature_of):
        raise SurgeryError(
            f"No kernel can stand for this selection: {problem}. Select fewer nodes, or make a "
            "rule, which can call any custom operator."
        )
    names = excerpt.names
    tensors = [names[node] for node in excerpt.inputs if nodes.is_tensor(node)]
    numbers = [names[node] for node in excerpt.inputs if not nodes.is_tensor(node)]
    outs = {node: f"out_{i}" if i else "out" for i, node in enumerate(excerpt.results)}
    pointers = [*tensors, *outs.values()]
    declared = ", ".join([*(f"{each}_ptr" for each in pointers), *numbers])
    types = {**{names[n]: n for n in excerpt.inputs}, **{out: n for n, out in outs.items()}}
    body = [
        "@triton.jit",
        f"def {name}_body({declared}, count, BLOCK: tl.constexpr):",
        *(f"    # {each}: {nodes.describe(nodes.value_of(types[each]))}" for each in pointers),
        "    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)",
        "    inside = offsets < count",
        '    tl.static_assert(False, "Load the inputs, compute and store here.")',
    ]
    launcher = [
        f"@fxs.triton_kernel({reference})",
        f"def {name}({excerpt.parameters}):",
        *(f"    {each} = {each}.contiguous()" for each in tensors),
        *(f"    {out} = {_allocation(excerpt, node, tensors[0])}" for node, out in outs.items()),
        "    grid = (triton.cdiv(out.numel(), 1024),)",
        f"    {name}_body[grid]({', '.join([*pointers, *numbers])}, out.numel(), BLOCK=1024)",
        f"    return {', '.join(outs.values())}",
    ]
    head = excerpt.head("import triton", "import triton.language as tl")
    return _text(head, definition, body, launcher)


def _allocation(excerpt: Excerpt, result: Node, first: str) -> str:
    value = nodes.value_of(result)
    for node in filter(nodes.is_tensor, excerpt.inputs):
        if nodes.type_of(nodes.value_of(node)) == nodes.type_of(value):
            return f"torch.empty_like({excerpt.names[node]})"
    return f"{first}.new_empty({excerpt.shape(result)}, dtype={value.dtype})  # As at this site."


def _walk(excerpt: Excerpt, name: str, replacement: str) -> list[str] | None:
    """A rule that goes back from the last node. None if that does not lead to all the others."""
    names, printer, last = excerpt.names, excerpt.printer, excerpt.nodes[-1]
    lines, known = [f"{names[last]} = at.node"], {last}
    blank: Any = Code("...")
    for node in reversed(excerpt.nodes):
        if node not in known:
            return None
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: blank)
        given = [names[node], *map(printer.value, (nodes.unwrap(node.target), *args))]
        given += [f"{key}={printer.value(value)}" for key, value in kwargs.items()]
        targets, checks = list[str](), list[str]()
        for source in nodes.operands(node.args, node.kwargs):
            target = names.get(source, "_")
            if source in known and source in names:
                target = f"again_{len(checks)}"
                reason = f"{names[node]} reads another value"
                checks.append(f"fxs.require({target} is {names[source]}, {reason!r})")
            targets.append(target)
            known.add(source)
        lines += [f"[{', '.join(targets)}] = operands({', '.join(given)})", *checks]
    outputs = ", ".join(names[node] for node in excerpt.results)
    given = [replacement, *filter(None, [excerpt.parameters]), f"outputs=[{outputs}]"]
    lines.append(f"return at.replace({', '.join(given)})")
    root = printer.value(nodes.unwrap(last.target))
    return [f"@fxs.rule(root={root})", f"def {name}(at):", *(f"    {line}" for line in lines)]


def _pattern_problem(
    program: Program,
    excerpt: Excerpt,
    definition: list[str],
    name: str,
    check: Callable[[Any], object] = lambda function: None,
) -> str:
    function = _defined(_text(excerpt.head(), definition), name)
    runs = itertools.count(1)

    @functools.wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        checkpoint()
        if next(runs) > math.ceil(_MOST_CALLS / len(excerpt.nodes)) + 20:
            raise _TooSlow
        return function(*args, **kwargs)

    try:
        problem = _problem(program, excerpt, rule(pattern=counted, name=name)(function))
        runs = itertools.count(1)
        if not problem:
            check(counted)
    except _TooSlow:
        return "it runs only on tensors of very particular shapes, which a pattern cannot guess"
    except SurgeryError as error:
        return str(error).partition(". ")[0]
    return problem


@tracing_lock()
def _problem(program: Program, excerpt: Excerpt, made: Rule) -> str:
    """Why the rule does not rewrite the nodes that it was made of; empty if it does."""
    (scope,) = (s for s in search.program_scopes(program) if s.reader.graph is excerpt.graph)
    reasons = []
    for root in (root for root in reversed(made.roots(scope)) if root in excerpt.nodes):
        outcome = search._at(made, scope, root)
        if isinstance(outcome, Match) and _replaces(outcome, excerpt):
            return ""
        reasons += [outcome.reason] if isinstance(outcome, Refusal) else []
    return next(iter(reasons), "it computes nothing that a rule could replace")


def _replaces(match: Match, excerpt: Excerpt) -> bool:
    """A match may end before or after a cast or a view that changes nothing."""
    source = match._reader.source
    return set(map(source, match.outputs)) == set(map(source, excerpt.results))


def _defined(text: str, name: str) -> Any:
    namespace: dict[str, Any] = {"__name__": "skeleton"}
    exec(compile(text, "<skeleton>", "exec", dont_inherit=True), namespace)  # Our own printer's.
    return namespace[name]


def _text(*paragraphs: Sequence[str]) -> str:
    return "\n\n\n".join("\n".join(lines) for lines in paragraphs) + "\n"
