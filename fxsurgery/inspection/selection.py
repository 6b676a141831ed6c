"""Select nodes, and walk from them to their producers and consumers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, overload

import torch
from torch.fx import Node

from fxsurgery.display.table import Table, Tabular
from fxsurgery.errors import SurgeryError, first_line, suggestion
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload

Test = Callable[[Node], Any]


class Selection(Tabular, Sequence[Node]):
    """Some nodes of a program, in graph order. It goes wherever a list of nodes goes."""

    def __init__(self, program: Program, members: Iterable[Node | str]) -> None:
        chosen = set(map(program.node, members))
        self.program = program
        self._nodes = tuple(node for node in program.names if node in chosen)

    @overload
    def __getitem__(self, index: int) -> Node: ...
    @overload
    def __getitem__(self, index: slice) -> Selection: ...
    def __getitem__(self, index: int | slice) -> Node | Selection:
        if isinstance(index, slice):
            return Selection(self.program, self._nodes[index])
        return self._nodes[index]

    def __len__(self) -> int:
        return len(self._nodes)

    def __or__(self, other: Iterable[Node | str]) -> Selection:
        return Selection(self.program, (*self, *other))

    def __sub__(self, other: Iterable[Node | str]) -> Selection:
        return Selection(self.program, set(self) - set(map(self.program.node, other)))

    @property
    def names(self) -> list[str]:
        return [self.program.names[node] for node in self]

    @property
    def sources(self) -> list[nodes.SourceLine | None]:
        """For each node, the line of the model's code that made it."""
        return [nodes.source_line(node) for node in self]

    def select(
        self,
        op: Any = None,
        *,
        module: str | None = None,
        shape: Sequence[Any] | None = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
        where: Test | None = None,
    ) -> Selection:
        """The nodes that pass every test given.

        ``op`` is a name (``"linear"``, ``"fxsurgery.*"``), an operator, or a list of either.
        ``module`` and ``name`` are globs. In ``shape``, None is any size and ``...`` any axes.
        """
        program, tests = self.program, list[Test]()
        if op is not None:
            wanted = op if isinstance(op, list | tuple | set) else [op]
            alternatives = [_operator_test(program, one) for one in wanted]
            tests.append(lambda node: any(test(node) for test in alternatives))
        if module is not None:
            program.check_module(module)
            tests.append(lambda node: nodes.is_within(module_of(program, node), module))
        if name is not None:
            tests.append(lambda node: fnmatchcase(program.names[node], name))
        if dtype is not None:
            if not isinstance(dtype, torch.dtype):
                raise SurgeryError(f"dtype={dtype!r} is no dtype. Pass one such as torch.float32.")
            tests.append(lambda node: nodes.is_tensor(node) and node.meta["val"].dtype == dtype)
        if shape is not None:
            if not isinstance(shape, tuple | list):
                raise SurgeryError(f"shape={shape!r} is no shape. Pass a tuple: (..., 64).")
            tests.append(lambda n: nodes.is_tensor(n) and _fits(n.meta["val"].shape, shape))
        if where is not None:
            tests.append(functools.partial(_asked, where))
        return Selection(program, (node for node in self if all(test(node) for test in tests)))

    def producers(self, depth: int | None = 1) -> Selection:
        """The nodes that these read, up to ``depth`` edges away; with None, all the way."""
        return self._walk(lambda node: node.all_input_nodes, depth)

    def consumers(self, depth: int | None = 1) -> Selection:
        """The nodes that read these, up to ``depth`` edges away; with None, all the way."""
        return self._walk(lambda node: node.users, depth)

    def _walk(self, neighbours: Callable[[Node], Iterable[Node]], depth: int | None) -> Selection:
        found, frontier = set[Node](), set(self)
        for _ in range(len(self.program.nodes) if depth is None else depth):
            frontier = {near for node in frontier for near in neighbours(node)} - found
            if not frontier:
                break
            found |= frontier
        return Selection(self.program, (n for n in found if not nodes.is_metadata_check(n)))

    def _table(self) -> Table:
        rows = [
            (
                self.program.names[node],
                nodes.op_name(node),
                "" if nodes.value_of(node) is None else nodes.describe(nodes.value_of(node)),
                module_of(self.program, node),
                f"{os.path.basename(line.file)}:{line.line}" if line else "",
            )
            for node, line in zip(self, self.sources, strict=True)
        ]
        title = f"{len(self)} node{'' if len(self) == 1 else 's'} of {self.program.name}"
        return Table(title, ("node", "op", "type", "module", "source"), rows)


def select(program: Program, op: Any = None, **tests: Any) -> Selection:
    """``Selection.select`` over the whole program. Metadata checks appear only if asked for."""
    members = (n for n in program.names if op is not None or not nodes.is_metadata_check(n))
    return Selection(program, members).select(op, **tests)


def module_of(program: Program, node: Node) -> str:
    """The module that a call was made in, or that holds a weight."""
    if node.op == "placeholder" and node.graph is program.graph:
        return (program.input_specs[node.name].target or "").rpartition(".")[0]
    return nodes.module_path(node)


def _operator_test(program: Program, op: Any) -> Test:
    op = nodes.unwrap(nodes.as_operator(op))
    if isinstance(op, OpOverload):
        return lambda node: nodes.operator_of(node) is op
    name = op if isinstance(op, str) else nodes.operator_name(op)
    name = name.replace("::", ".").removeprefix("torch.ops.").removeprefix("aten.")
    present = set(map(nodes.op_name, program.names))
    matching = {known for known in present if fnmatchcase(known, name)}
    if matching or "*" in name:
        return lambda node: nodes.op_name(node) in matching
    for path in (f"aten.{name}", name):
        known: Any = torch.ops
        for part in path.split("."):
            known = getattr(known, part, None)
        if "." in path and callable(known):
            if isinstance(known, OpOverload):
                return _operator_test(program, known)
            return lambda node: False
    hint = suggestion(name, present) or " To test nodes with a function, pass it as where=."
    raise SurgeryError(f"There is no operator {name!r}.{hint}")


def _fits(sizes: Sequence[Any], wanted: Sequence[Any]) -> bool:
    if not wanted:
        return not sizes
    first, *rest = wanted
    if first is ...:
        return any(_fits(sizes[skipped:], rest) for skipped in range(len(sizes) + 1))
    if not sizes:
        return False
    # As text, a dynamic size equals its name or its symbol, and never an integer.
    spellings = (shims.size_text(sizes[0]), str(shims.expression(sizes[0])))
    return (first is None or str(first) in spellings) and _fits(sizes[1:], rest)


def _asked(where: Test, node: Node) -> bool:
    try:
        return bool(where(node))
    except Exception as error:
        raise SurgeryError(
            f"where= raised {first_line(error)} at {node.name}. It is called with every node "
            "that the other tests leave, so narrow those or let it return False."
        ) from error
