"""A program's inputs at other dynamic sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import guards, nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, pytree

Chosen = Mapping[Any, int]  # A value for each symbol.
Key = TypeVar("Key", bound=Hashable)

# At a far size no tensor may be larger than this, nor all on the way to a site larger than that.
# An example that is larger already sets the bound itself.
MOST_ELEMENTS = 1 << 22
MOST_ELEMENTS_IN_ALL = 1 << 26
_FAR = (65537, 8193, 4097, 2049, 1025, 513)
_TILES = (256, 128, 64, 32, 16)
_SEARCH = 64  # How far from a wanted size to look for one that the guards admit.


class Sizes:
    """The dynamic sizes of one call. Symbols in one of ``_groups`` move together."""

    def __init__(self, program: Program, inputs: Inputs) -> None:
        self._program, self._given = program, program.calling.flatten(*inputs)
        self._shapes = [_sizes(nodes.value_of(node)) for node in program.user_inputs]
        self._current = _solved(self._shapes, self._given)
        self._groups = _tied(program, self._current)
        self._found: dict[tuple[Any, ...], Chosen | None] = {}

    def __bool__(self) -> bool:
        return bool(self._current)

    def nearby(self) -> Iterator[tuple[str, Inputs]]:
        """Candidates for a second size, with a label. Some may not run."""
        moves = (
            lambda size, order: size + 1 + 2 * order,
            lambda size, order: size + 1,
            lambda size, order: 2 * size,
            lambda size, order: size // 2,
        )
        for move in moves:
            chosen = {
                symbol: self._within(symbol, move(self._current[symbol], order))
                for order, group in enumerate(self._groups)
                for symbol in group
            }
            if chosen != self._current:
                yield self._inputs("a second size", chosen)

    def ones(self) -> Iterator[tuple[str, Inputs]]:
        """Each size in turn as 1, which tracing never considers. Some may not run."""
        for group in self._groups:
            if self._current[group[0]] != 1:
                yield self._inputs("a size of 1", {**self._current, **dict.fromkeys(group, 1)})

    def far(
        self, computed: Mapping[Key, Sequence[Node]]
    ) -> Iterator[tuple[str, Inputs, list[Key]]]:
        """Inputs, and the keys to try on them. ``computed`` is all that each key takes to reach.

        For each size, each key gets the least, the farthest that fits, and the largest tile that
        fits with both its neighbours.
        """
        loads = {key: _Load(each, self._current) for key, each in computed.items()}
        plan: dict[tuple[tuple[Any, int], ...], dict[Key, None]] = {}
        for group in self._groups:
            low, high = self._range(group)
            farthest = [[high]] * math.isfinite(high) + [[n] for n in _FAR if n < high]
            tiles = [[n - 1, n, n + 1] for n in _TILES if low <= n <= high]
            for key, load in loads.items():
                for ladder in ([[low]], farthest, tiles) if load.depends_on(group) else ():
                    rungs = ([self._near(group, int(n)) for n in rung] for rung in ladder)
                    valid = ([chosen for chosen in rung if chosen] for rung in rungs)
                    for chosen in next((r for r in valid if r and load.fits(r[-1])), ()):
                        if chosen != self._current:
                            plan.setdefault(tuple(chosen.items()), {})[key] = None
        for items, keys in plan.items():
            yield *self._inputs("another size", dict(items)), list(keys)

    def _range(self, group: Sequence[Any]) -> tuple[int, float]:
        known = [r for symbol in group if (r := self._program.range_constraints.get(symbol))]
        uppers = [int(r.upper) for r in known if r.upper.is_Integer and r.upper < 2**62]
        return max([2, *(int(r.lower) for r in known)]), min(uppers, default=math.inf)

    def _within(self, symbol: Any, wanted: int) -> int:
        """``wanted``, or else a step the other way, or else no change."""
        size, (low, high) = self._current[symbol], self._range([symbol])
        return next((n for n in (wanted, 2 * size - wanted, size - 1) if low <= n <= high), size)

    def _near(self, group: tuple[Any, ...], wanted: int) -> Chosen | None:
        if (group, wanted) not in self._found:
            admitted = filter(self._admits, self._candidates(group, wanted))
            self._found[group, wanted] = next(admitted, None)
        return self._found[group, wanted]

    def _candidates(self, group: tuple[Any, ...], wanted: int) -> Iterator[Chosen]:
        current, (low, high) = self._current, self._range(group)
        for distance in range(_SEARCH if self._program.guards else 1):
            for size in dict.fromkeys((wanted + distance, wanted - distance)):
                if low <= size <= high and (size != current[group[0]] or not distance):
                    yield {**current, **dict.fromkeys(group, size)}
        # Guards that tie sizes to each other mostly hold if all grow alike.
        if (factor := wanted // (current[group[0]] or 1)) > 1:
            yield {symbol: size * factor for symbol, size in current.items()}

    def _admits(self, chosen: Chosen) -> bool:
        shapes = self._shapes_at(chosen)
        if any(size < 0 for shape in shapes for size in shape):
            return False
        stand_ins = [
            x.new_empty(shape, device="meta") if isinstance(x, Tensor) else _resized(x, shape)
            for x, shape in zip(self._given, shapes, strict=True)
        ]
        if guards.first_broken(self._program.guards, stand_ins):
            return False
        try:
            self._program.check_inputs(stand_ins)
        except SurgeryError:
            return False
        return True

    def _shapes_at(self, chosen: Chosen) -> list[list[int]]:
        return [
            [
                size if (size := _at(each, chosen)) is not None else actual
                for each, actual in zip(shape, _sizes(value), strict=True)
            ]
            for shape, value in zip(self._shapes, self._given, strict=True)
        ]

    def _inputs(self, what: str, chosen: Chosen) -> tuple[str, Inputs]:
        leaves = list(map(_resized, self._given, self._shapes_at(chosen)))
        changed = [new for new, old in zip(leaves, self._given, strict=True) if new is not old]
        label = ", ".join([what, *dict.fromkeys(str(list(_sizes(leaf))) for leaf in changed)])
        return label, pytree.tree_unflatten(leaves, self._program.calling.in_spec)


class _Load:
    """The elements that some nodes compute, as expressions of the sizes."""

    def __init__(self, computed: Iterable[Node], current: Chosen) -> None:
        self._counts: dict[Any, int] = {}
        for shape in (shape for node in computed for shape in _shapes_made_by(node)):
            self._counts[shape] = self._counts.get(shape, 0) + 1
        self._counts = {shape: n for shape, n in self._counts.items() if _symbols(shape)}
        self._symbols = {symbol for shape in self._counts for symbol in _symbols(shape)}
        largest, total = self._at(current)
        self._most = max(largest, MOST_ELEMENTS), max(total, MOST_ELEMENTS_IN_ALL)

    def depends_on(self, group: Sequence[Any]) -> bool:
        return not self._symbols.isdisjoint(group)

    def fits(self, chosen: Chosen) -> bool:
        largest, total = self._at(chosen)
        return largest <= self._most[0] and total <= self._most[1]

    def _at(self, chosen: Chosen) -> tuple[int, int]:
        # A size that depends on data counts as 1.
        each = [math.prod(_at(size, chosen) or 1 for size in shape) for shape in self._counts]
        return max(each, default=0), sum(
            map(math.prod, zip(each, self._counts.values(), strict=True))
        )


def _shapes_made_by(node: Node) -> Iterator[tuple[Any, ...]]:
    if nodes.aliased_input(node) is None:
        for value in pytree.tree_leaves(nodes.value_of(node)):
            if isinstance(value, Tensor | torch.SymInt):
                yield _sizes(value)
    if "attention" in nodes.op_name(node):  # Its scores, which float64 spells out.
        query, key = (_sizes(nodes.value_of(x)) for x in [*node.all_input_nodes * 2][:2])
        yield (*query[:-1], *key[-2:-1])


def _solved(shapes: Sequence[tuple[Any, ...]], given: Sequence[Any]) -> dict[Any, int]:
    """Each symbol's value. A size may be ``a * symbol + b``, where ``b`` has other symbols."""
    equations = [
        pair
        for shape, value in zip(shapes, given, strict=True)
        for pair in zip(shape, _sizes(value), strict=True)
        if _symbols(pair[:1])
    ]
    known: dict[Any, int] = {}
    for size, actual in equations * len(equations):
        unknown = size.free_symbols - known.keys()
        if len(unknown) == 1:
            (symbol,) = unknown
            offset, one = (_at(size, {**known, symbol: n}) for n in (0, 1))
            if offset is not None and one is not None and one != offset:
                known[symbol] = (actual - offset) // (one - offset)
    return known


def _tied(program: Program, current: Chosen) -> list[tuple[Any, ...]]:
    """Equal sizes stay so where they meet in a call that may read past the end of the shorter.

    Tracing does not record that attention's keys and values are equally many, and the fake of a
    user's operator may check nothing.
    """
    group = {symbol: {symbol} for symbol in current}
    for node in program.names if len(current) > 1 else ():
        if "scaled_dot_product" in nodes.op_name(node):
            operands = node.args[1:3]
        elif isinstance(nodes.operator_of(node), OpOverload) and not nodes.is_aten(node):
            operands = () if custom_op_of(node) else tuple(node.all_input_nodes)
        else:
            continue
        met = _symbols(size for x in operands for size in _sizes(nodes.value_of(x))) & group.keys()
        for symbol in met:
            joined = set().union(*(group[s] for s in met if current[s] == current[symbol]))
            group.update(dict.fromkeys(joined, joined))
    return list(dict.fromkeys(tuple(s for s in current if s in group[each]) for each in current))


def _symbols(sizes: Iterable[Any]) -> set[Any]:
    return {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}


def _at(size: Any, chosen: Chosen) -> int | None:
    if isinstance(size, int):
        return size
    if size.is_Symbol:
        return chosen.get(size)
    value = size.subs(chosen)
    return int(value) if value.is_Integer else None


def _sizes(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return nodes.shape_of(value)
    return (shims.expression(value),) if isinstance(value, torch.SymInt | int) else ()


def _resized(value: Any, shape: Sequence[int]) -> Any:
    if tuple(shape) == _sizes(value):
        return value
    if not isinstance(value, Tensor):
        return shape[0]
    if not value.numel():
        return value.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = value.index_select(
                axis, torch.arange(max(size, 0), device=value.device) % value.shape[axis]
            )
    return value
