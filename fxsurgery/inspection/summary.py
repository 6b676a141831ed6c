"""What a program costs, by module or by operator, counted from shapes alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from fxsurgery.display.table import Table, Tabular
from fxsurgery.errors import SurgeryError, suggestion
from fxsurgery.inspection.flops import flops, has_no_formula
from fxsurgery.inspection.rank_cost import RankCost
from fxsurgery.inspection.selection import module_of
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.canonical import family
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, pytree
from fxsurgery.ir.stored import parts_of, stored_bytes

_ROWS_THAT_FIT = 40
_GATHERS = frozenset({"embedding", "index", "index_select", "gather"})


@dataclass(frozen=True)
class Cost:
    """Each figure is an int, or a sympy expression where it depends on a dynamic size.

    ``flops`` are those of matrix products, convolutions and attention. ``bytes`` are read and
    written by the operators, each on its own. ``weight_bytes`` include buffers and constants.
    """

    ops: int = 0
    parameters: int = 0
    weight_bytes: int = 0
    flops: Any = 0
    bytes: Any = 0

    def __add__(self, other: Cost) -> Cost:
        mine, theirs = vars(self).values(), vars(other).values()
        return Cost(*(a + b for a, b in zip(mine, theirs, strict=True)))


class Summary(Tabular, Mapping[str, Cost]):
    """The cost of each module, with all that is inside it, or of each operator.

    Every module can be looked up; the table stops at ``depth``. ``uncounted`` names the custom
    operators that have no FLOP formula. ``rank`` is what a rank of a split model holds and sends.
    """

    rank: RankCost | None = None

    def __init__(
        self,
        program: Program,
        title: str,
        by: str,
        costs: Mapping[str, Cost],
        total: Cost,
        shown: Iterable[str],
        uncounted: Iterable[str],
    ) -> None:
        self._title, self._by, self._costs, self._shown = title, by, costs, list(shown)
        self._sizes = shims.fake_mode_of(program.graph).shape_env
        self.total, self.uncounted = total, tuple(uncounted)

    def __getitem__(self, key: str) -> Cost:
        if key not in self._costs:
            raise _UnknownRow(f"The summary has no {key!r}.{suggestion(str(key), self._costs)}")
        return self._costs[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)

    def _table(self) -> Table:
        figures = ("ops", "parameters", "weight bytes", "FLOPs", "bytes moved")
        named = [*((key, self._costs[key]) for key in self._shown), ("total", self.total)]
        rows = [
            (key, *(shims.with_dim_names(short_figure(n), self._sizes) for n in astuple(cost)))
            for key, cost in named
        ]
        missing = f" (FLOPs leave out {', '.join(self.uncounted)})" if self.uncounted else ""
        missing += f": {self.rank}" if self.rank else ""
        return Table(self._title + missing, (self._by, *figures), rows, numeric=figures)


class _UnknownRow(SurgeryError, KeyError):
    __str__ = Exception.__str__


def summary(
    program: Program,
    *,
    by: Literal["module", "op"] = "module",
    within: str | None = None,
    depth: int | None = None,
) -> Summary:
    """Count ops, parameters, FLOPs and bytes. A nested graph counts once, a tied weight too."""
    if by not in ("module", "op"):
        raise SurgeryError(f"Cannot summarise by {by!r}. Choose by='module' or by='op'.")
    program.check_module(within or "")
    own: dict[str, Cost] = defaultdict(Cost)
    uncounted: dict[str, None] = {}
    for node, cost in _costs(program):
        path = module_of(program, node)
        if nodes.is_within(path, within or ""):
            reader = next(iter(node.users), node) if node.op == "placeholder" else node
            own[path if by == "module" else nodes.op_name(reader)] += cost
            if has_no_formula(node) and not nodes.is_collective(node):
                uncounted[nodes.op_name(node)] = None
    total = sum(own.values(), Cost())
    title = program.title + (f", within {within}" if within else "")
    if by == "op":
        shown = sorted(own, key=lambda key: -own[key].ops)
        return Summary(program, title, by, dict(own), total, shown, uncounted)

    costs: dict[str, Cost] = defaultdict(Cost)
    for path, cost in own.items():
        for outer in graphs.enclosing([path]):
            if nodes.is_within(outer, within or ""):
                costs[outer] += cost
    return Summary(program, title, by, dict(costs), total, _to_depth(list(costs), depth), uncounted)


def _to_depth(paths: list[str], depth: int | None) -> list[str]:
    """Parents before their children; by default as deep as fits on a screen."""
    top = min((path.count(".") for path in paths), default=0)
    levels = sorted(path.count(".") - top for path in paths)
    if depth is None:
        depth = max(levels[_ROWS_THAT_FIT - 1], 1) if len(levels) >= _ROWS_THAT_FIT else len(paths)
    order = {path: index for index, path in enumerate(paths)}

    def place(path: str) -> list[int]:
        return [order.get(p, -1) for p in graphs.enclosing([path])]

    return sorted((path for path in paths if path.count(".") - top < depth), key=place)


def _costs(program: Program) -> Iterator[tuple[Node, Cost]]:
    for node in program.names:
        if node.op == "call_function" and not nodes.is_metadata_check(node):
            yield node, Cost(ops=1, flops=flops(node), bytes=bytes_moved(node))
    seen = set()
    for name in sorted(program.weights, key=lambda name: not program.nodes[name].users):
        weight = program.weights[name]
        if isinstance(weight, torch.Tensor) and id(weight) not in seen:
            seen.add(id(weight))
            is_parameter = program.input_specs[name].kind == InputKind.PARAMETER
            yield program.nodes[name], Cost(0, weight.numel() * is_parameter, stored_bytes(weight))


def bytes_moved(node: Node) -> Any:
    """What the node reads and writes. A view moves nothing; a lookup reads what it returns."""
    op = nodes.operator_of(node)
    if not isinstance(op, OpOverload) and not nodes.is_functionalised(node):
        return 0
    written = _size(nodes.value_of(node))
    if not written or (nodes.aliased_input(node) is not None and not _copies(node)):
        return 0
    sources = [nodes.value_of(source) for source in node.all_input_nodes]
    if nodes.op_name(node) in _GATHERS:
        return 2 * written + _size(sources[1:])
    return written + _size(sources)


def _copies(node: Node) -> bool:
    """A reshape or `contiguous` copies when the layout leaves it no choice."""
    source, result = nodes.value_of(node.all_input_nodes[0]), nodes.value_of(node)
    if family(nodes.operator_of(node)) not in ("reshape", "copy"):
        return False
    return bool(source.untyped_storage() is not result.untyped_storage())


def _size(value: Any) -> Any:
    total = 0
    for leaf in pytree.tree_leaves(value):
        for tensor in parts_of(leaf):
            axes = zip(nodes.shape_of(tensor), map(shims.expression, tensor.stride()), strict=True)
            total += math.prod(size for size, stride in axes if stride != 0) * tensor.element_size()
    return total


def short_figure(figure: Any) -> str:
    if not isinstance(figure, int):
        return str(figure.expand())
    for unit, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(figure) >= max(scale, 10_000):
            return f"{figure / scale:.1f}{unit}"
    return str(figure)
