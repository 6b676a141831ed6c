"""Graphs as Python statements. Text from the model appears only in literals and comments."""

from __future__ import annotations

import ast
import itertools
import keyword
import math
import operator
import re
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.errors import ExportError
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.interpreter import retargeted
from fxsurgery.ir.shims import HigherOrderOperator, OpOverload

_RESERVED = (
    "ValueError abs aten bool complex device expect float getattr int len math max min operator "
    "round self slice torch w"
)
_MODULES = {"operator": operator, "math": math, "torch": torch}
_LINE_WIDTH = 88


@dataclass(frozen=True)
class Code:
    """A value that is Python already."""

    text: str


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def comment(text: str) -> str:
    return f"# {text if text.isprintable() else repr(text)}"


class Printer:
    """Gives each node a variable. ``device`` is printed as the variable of that name."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.modules: set[str] = set()
        self._device = device
        self._spelled: dict[Node, str] = {}
        self._taken = {*_RESERVED.split(), *keyword.kwlist}

    def bind(self, node: Node, code: str) -> None:
        self._spelled[node] = code

    def declare(self, node: Node) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", node.name, flags=re.ASCII)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self._spelled[node] = name
        return name

    def statements(self, graph: fx.Graph) -> list[str]:
        """The body, in one paragraph for each module, short of the ``return``."""
        body = [
            node
            for node in graph.nodes
            if node.op not in ("placeholder", "output") and not nodes.is_metadata_check(node)
        ]
        lines: list[str] = []
        alive: list[Node] = []
        for module, group in itertools.groupby(body, key=nodes.module_path):
            paragraph = list(group)
            lines += self._release(alive, before=paragraph[0])
            lines += ["", comment(module)] if module else [""]
            for node in paragraph:
                lines += self._definition(node) if node.op == "get_attr" else [self._line(node)]
            alive += [node for node in paragraph if nodes.value_of(node) is not None]
        return lines

    def _release(self, alive: list[Node], before: Node) -> list[str]:
        """Without this, every activation would live until the function returns."""
        done = {
            node: self._spelled[node]
            for node in alive
            if all(user < before or nodes.is_metadata_check(user) for user in node.users)
        }
        alive[:] = [node for node in alive if node not in done]
        rows = textwrap.wrap(", ".join(done.values()), _LINE_WIDTH, break_long_words=False)
        return [f"del {row.rstrip(',')}" for row in rows]

    def _definition(self, node: Node) -> list[str]:
        held = graphs.attribute(node)
        if node in self._spelled:
            return []
        if not isinstance(held, GraphModule):
            raise _unprintable(held)
        return self.function(self.declare(node), held.graph)

    def function(self, name: str, graph: fx.Graph) -> list[str]:
        parameters = ", ".join(map(self.declare, graphs.placeholders(graph)))
        body = [*self.statements(graph)[1:], f"return {self.value(graph.output_node().args[0])}"]
        return [f"def {name}({parameters}):", *(f"    {line}".rstrip() for line in body)]

    def _line(self, node: Node) -> str:
        call, result = self.call(node), nodes.value_of(node)
        if result is None and not node.users:
            return call
        return f"{self.declare(node)} = {call}  {comment(nodes.describe(result))}"

    def call(self, node: Node) -> str:
        if node.target is operator.getitem:
            return f"{self.value(node.args[0])}[{self.value(node.args[1])}]"
        if nodes.op_name(node) == "cond":
            condition, then, otherwise, operands = map(self.value, node.args)
            return f"({then} if {condition} else {otherwise})(*{operands})"
        arguments = [self.value(argument) for argument in node.args]
        for key, argument in node.kwargs.items():
            value = self.value(argument)
            arguments.append(f"{key}={value}" if is_name(key) else f"**{{{key!r}: {value}}}")
        target = nodes.unwrap(node.target)
        if self._device is not None:
            target = retargeted(target, (), {}, self._device)[0]
        return f"{self._function(target)}({', '.join(arguments)})"

    def _function(self, target: Any) -> str:
        if isinstance(target, OpOverload):
            return _dotted("torch.ops", str(target)).replace("torch.ops.aten", "aten", 1)
        if isinstance(target, HigherOrderOperator):
            return _dotted("torch.ops.higher_order", target.name())
        name = getattr(target, "__name__", "")
        for alias, module in _MODULES.items():
            if getattr(module, name, None) is target:
                self.modules.add(alias)
                return f"{alias}.{name}"
        raise _unprintable(target)

    def condition(self, guard: str) -> str:
        """A guard on one line. Its text is PyTorch's own, or was vetted as arithmetic."""
        tree = ast.parse(guard, mode="eval")
        names = {part.id for part in ast.walk(tree) if isinstance(part, ast.Name)}
        if names - self._taken:
            raise _unprintable(guard)
        self.modules |= names & _MODULES.keys()
        return ast.unparse(tree)

    def value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._spelled[value]
        if isinstance(value, Code):
            return value.text
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.value(k)}: {self.value(v)}' for k, v in value.items())}}}"
        if isinstance(value, torch.device):
            return "device" if value == self._device else f"torch.device({str(value)!r})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
        if isinstance(value, complex):
            return f"complex({self.value(value.real)}, {self.value(value.imag)})"
        if isinstance(value, slice):
            return f"slice{self.value((value.start, value.stop, value.step))}"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        return self._function(value)


def _dotted(owner: str, path: str) -> str:
    for name in path.split("."):
        owner = f"{owner}.{name}" if is_name(name) else f"getattr({owner}, {name!r})"
    return owner


def _unprintable(value: Any) -> ExportError:
    return ExportError(f"{value!r:.80} cannot be written as Python source. Save a .pt2 instead.")
