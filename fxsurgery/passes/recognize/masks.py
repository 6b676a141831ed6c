"""Prove from the graph that an attention mask is causal, or hides nothing.

One element of the mask is followed back through the graph with symbols for its position, so a
proof holds for every dynamic length and never looks at an example input.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import sympy
import torch
from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.passes.recognize.reading import is_tensor, number
from fxsurgery.rewrite import Cursor, require

Meaning = Literal["causal", "open"]
Index = tuple[Any, ...]

# No score that a model can hold outweighs this. float16's minimum, -65504, is not enough.
HIDING = -1e30
# An axis with no greatest size is taken to be no longer than this: attention could not run.
LONGEST = 2**29
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_WIDE = (torch.int64, torch.int32)
_FILLED = {"ones": 1, "new_ones": 1, "ones_like": 1, "zeros": 0, "new_zeros": 0, "zeros_like": 0}


class Unproven(Exception):
    """The mask may be anything. The message says where the proof stopped."""


def meaning(at: Cursor, mask: Node, rows: Any, columns: Any, *, hides: bool = False) -> Meaning:
    """What a bool or additive mask does to ``rows`` queries and ``columns`` keys.

    With ``hides``, True means hidden. Raises ``Unproven`` for any other mask.
    """
    rows, columns = shims.expression(rows), shims.expression(columns)
    key = (meaning, at.graph.source(mask), rows, columns, hides)
    if key not in at.memo:
        try:
            at.memo[key] = _prove(at, mask, rows, columns, hides)
        except Unproven as stop:
            at.memo[key] = stop
        except RecursionError:
            at.memo[key] = Unproven("it is made in too many steps to follow")
    if isinstance(at.memo[key], Unproven):
        raise Unproven(str(at.memo[key]))
    return at.memo[key]


def _prove(at: Cursor, mask: Node, rows: Any, columns: Any, hides: bool) -> Meaning:
    is_bool = at.value(mask).dtype == torch.bool

    def visible(below_diagonal: bool) -> bool:
        prover = Prover(at)
        start = prover.position(columns if below_diagonal else rows)
        distance = prover.position(rows if below_diagonal else columns - 1)
        position = (start + distance, start) if below_diagonal else (start, start + 1 + distance)
        leading = [prover.position(size) for size in _shape(at, mask)[:-2]]
        value = prover.broadcast(mask, (*leading, *position))
        if is_bool:
            return prover.truth(value) != hides
        if not isinstance(value, int | float) or not (value == 0 or value <= HIDING):
            raise Unproven(f"it adds {value} to some scores")
        return value == 0

    if not visible(below_diagonal=True):
        raise Unproven("it hides keys at or before the query's own position")
    return "open" if columns == 1 or visible(below_diagonal=False) else "causal"


def is_finite(at: Cursor, bias: Node) -> bool:
    """Hugging Face's eager masks are where(visible, 0, finfo.min)."""
    call = at.graph.call(at.graph.source(bias))
    if call.name in ("slice", "expand", "reshape"):
        return is_finite(at, call.args["self"])
    numbers = (held_number(at, call.args[name]) for name in ("self", "other"))
    is_choice = call.name == "where" and "other" in call.args
    return is_choice and all(n is not None and math.isfinite(n) for n in numbers)


def held_number(at: Cursor, argument: Any) -> float | None:
    """A literal, also after ``cleanup`` has made a weight of it."""
    if (literal := number(at, argument)) is not None or not is_tensor(argument):
        return literal
    is_held = at.value(argument).dim() == 0 and at.graph.is_constant(argument)
    return None if not is_held or (held := at.graph.constant(argument)).is_meta else held.item()


def is_all_true(at: Cursor, mask: Node) -> bool:
    return _holds_everywhere(at, mask, lambda value, index: value is True)


def is_all_zero(at: Cursor, node: Node) -> bool:
    return _holds_everywhere(at, node, lambda value, index: value == 0)


def counts_along(at: Cursor, node: Node, axis: int) -> bool:
    """Whether each element is its own index along the axis."""
    return _holds_everywhere(at, node, lambda value, index: sympy.expand(value - index[axis]) == 0)


def _holds_everywhere(at: Cursor, node: Node, holds: Callable[[Any, Index], bool]) -> bool:
    prover = Prover(at)
    index = tuple(0 if size == 1 else prover.position(size) for size in _shape(at, node))
    try:
        return holds(prover.element(node, index), index)
    except (Unproven, RecursionError):
        return False


def _shape(at: Cursor, node: Node) -> list[Any]:
    return [shims.expression(size) for size in at.value(node).shape]


class Prover:
    """Evaluates single elements to Python values, or to integer expressions of the position."""

    def __init__(self, at: Cursor) -> None:
        self._at = at
        self._limits: dict[sympy.Symbol, tuple[int, Any]] = {}
        self._elements: dict[tuple[Node, Index], Any] = {}

    def position(self, size: Any) -> sympy.Symbol:
        """Any index along an axis of this size."""
        symbol = sympy.Symbol(f"i{len(self._limits)}", integer=True)
        self._limits[symbol] = (0, max(self._bounds(size)[1] - 1, 0))
        return symbol

    def greatest(self, size: Any) -> int:
        high = self._bounds(size)[1]
        return int(high) if sympy.sympify(high).is_Integer else LONGEST

    def _bounds(self, value: Any) -> tuple[Any, Any]:
        return shims.bounds(value, self._at.graph.fake_mode, self._limits)

    def _is_within(self, value: Any, least: int, greatest: int) -> bool:
        ranges = {symbol: self._bounds(symbol) for symbol in sympy.sympify(value).free_symbols}
        limits = {
            symbol: (low, high if high.is_Integer else max(low, LONGEST))
            for symbol, (low, high) in ranges.items()
        }
        low, high = shims.bounds(value, self._at.graph.fake_mode, limits)
        return bool(least <= low and high <= greatest)

    def _as(self, dtype: torch.dtype, value: Any) -> Any:
        """A value as a tensor of ``dtype`` holds it. Positions stay exact only in wide integers."""
        value = int(value) if isinstance(value, sympy.Integer) else value
        is_number = isinstance(value, int | float)
        if is_number and (dtype == torch.bool or dtype.is_floating_point):
            with shims.outside_any_trace():
                return torch.tensor(value, dtype=torch.float64).to(dtype).item()
        if dtype.is_complex or not (is_number or (dtype in _WIDE and value.is_integer)):
            raise Unproven(f"positions may round in {dtype}")
        if is_number and math.isfinite(value):
            value = int(value)
        limits = torch.iinfo(dtype)
        if isinstance(value, float) or not self._is_within(value, limits.min, limits.max):
            raise Unproven(f"its integers may wrap around in {dtype}")
        return value

    def _compared_as(self, dtype: torch.dtype, value: Any) -> Any:
        if dtype.is_floating_point and isinstance(value, sympy.Expr) and value.is_integer:
            exact = int(2 / torch.finfo(dtype).eps)
            if self._is_within(value, -exact, exact):
                return value
        return self._as(dtype, value)

    def truth(self, value: Any) -> bool:
        return value if isinstance(value, bool) else self._compare("ne", value, 0)

    def _compare(self, name: str, left: Any, right: Any) -> bool:
        if isinstance(left, int | float) and isinstance(right, int | float):
            return bool(_COMPARISONS[name](left, right))
        low, high = self._bounds(sympy.expand(left * 1 - right * 1))
        samples = [low, high, *([0] if low < 0 < high else [])]
        outcomes = {bool(_COMPARISONS[name](sample, 0)) for sample in samples}
        if len(outcomes) > 1:
            raise Unproven("it depends on more than which of query and key comes first")
        return outcomes.pop()

    def broadcast(self, operand: Any, index: Index) -> Any:
        value = self._at.value(operand)
        if not isinstance(value, torch.Tensor):
            return shims.expression(value)
        shape = _shape(self._at, operand)
        own = index[len(index) - len(shape) :]
        return self.element(
            operand, tuple(0 if n == 1 else i for n, i in zip(shape, own, strict=True))
        )

    def element(self, node: Node, index: Index) -> Any:
        key = (self._at.graph.source(node), index)
        if key not in self._elements:
            self._elements[key] = self._element(*key)
        return self._elements[key]

    def _element(self, node: Node, index: Index) -> Any:
        graph = self._at.graph
        if graph.is_constant(node):
            held = graph.constant(node)
            if not held.is_meta:
                return self._stored(node, held, index)
        if node.op == "placeholder":
            raise Unproven(f"it depends on the values of {node.name}")
        call = graph.call(node)
        name, args = call.name, call.args
        if name in _FILLED:
            return self._as(self._at.value(node).dtype, _FILLED[name])
        if name in ("full", "full_like", "new_full", "scalar_tensor"):
            return self._as(
                self._at.value(node).dtype,
                self.broadcast(args.get("fill_value", args.get("s")), ()),
            )
        step: Callable[..., Any] | None = (
            getattr(self, f"_{name}", None) if name in _STRUCTURAL else None
        )
        if step is not None:
            return step(node, index, args)
        return self._pointwise(node, name, lambda key: self.broadcast(args[key], index), args)

    def _pointwise(self, node: Node, name: str, read: Callable[[str], Any], args: Any) -> Any:
        dtype = self._at.value(node).dtype
        if name in _COMPARISONS:
            common = nodes.common_dtype(args["self"], args["other"])
            left, right = (self._compared_as(common, read(key)) for key in ("self", "other"))
            return self._compare(name, left, right)
        if name == "abs" and dtype in _WIDE:
            value = read("self")
            low, high = self._bounds(sympy.expand(value * 1))
            if low < 0 < high:
                raise Unproven(f"the sign of what {node.name} takes varies")
            return self._as(dtype, -value if low < 0 else value)
        if name in ("expand", "detach"):
            return read("self")
        if name == "cast":
            return (
                self.truth(read("self")) if dtype == torch.bool else self._as(dtype, read("self"))
            )
        if name == "where" and "self" in args:
            return self._as(dtype, read("self" if self.truth(read("condition")) else "other"))
        if name == "masked_fill":
            return self._as(dtype, read("value" if self.truth(read("mask")) else "self"))
        if dtype == torch.bool and name in ("bitwise_not", "logical_not"):
            return not self.truth(read("self"))
        if dtype == torch.bool and name in ("bitwise_and", "logical_and", "mul"):
            return self.truth(read("self")) and self.truth(read("other"))
        if dtype == torch.bool and name in ("bitwise_or", "logical_or"):
            return self.truth(read("self")) or self.truth(read("other"))
        if (
            dtype != torch.bool
            and name in ("add", "sub", "rsub", "mul")
            and args.get("alpha", 1) == 1
        ):
            left, right = read("self") * 1, read("other") * 1
            results = {"add": left + right, "sub": left - right, "rsub": right - left}
            return self._as(dtype, results.get(name, left * right))
        raise Unproven(f"the proof does not follow {name} ({node.name})")

    def _stored(self, node: Node, held: torch.Tensor, index: Index) -> Any:
        key = (Prover, node)
        if key not in self._at.memo:
            with shims.outside_any_trace():
                self._at.memo[key] = _form_of(held)
        form = self._at.memo[key]
        if form is None:
            raise Unproven(f"the values of {node.name} are neither a triangle nor all alike")
        kind, first, second = form
        if kind == "ramp":
            return self._as(held.dtype, first + index[second])
        return first if kind == "uniform" or self._compare("le", index[-1], index[-2]) else second

    def _arange(self, node: Node, index: Index, args: Any) -> Any:
        start, step = (
            self.broadcast(args.get(key, unset), ()) for key, unset in (("start", 0), ("step", 1))
        )
        return self._as(self._at.value(node).dtype, start + step * index[0])

    def _reshape(self, node: Node, index: Index, args: Any) -> Any:
        old, new = _shape(self._at, args["self"]), _shape(self._at, node)
        if [size for size in old if size != 1] != [size for size in new if size != 1]:
            raise Unproven(f"{node.name} merges or splits axes")
        kept = iter(position for position, size in zip(index, new, strict=True) if size != 1)
        return self.element(args["self"], tuple(0 if size == 1 else next(kept) for size in old))

    def _permute(self, node: Node, index: Index, args: Any) -> Any:
        order = args["dims"]
        return self.element(args["self"], tuple(index[order.index(a)] for a in range(len(order))))

    def _slice(self, node: Node, index: Index, args: Any) -> Any:
        axis, start = args["dim"], self.broadcast(args["start"], ())
        if self._compare("lt", start, 0):
            raise Unproven(f"{node.name} counts from the end of a dynamic axis")
        return self.element(args["self"], _with(index, axis, start + args["step"] * index[axis]))

    def _tril(self, node: Node, index: Index, args: Any, side: str = "le") -> Any:
        if self._compare(side, index[-1] - index[-2], self.broadcast(args["diagonal"], ())):
            return self.element(args["self"], index)
        return self._as(self._at.value(node).dtype, 0)

    def _triu(self, node: Node, index: Index, args: Any) -> Any:
        return self._tril(node, index, args, "ge")

    def _index(self, node: Node, index: Index, args: Any) -> Any:
        indices = args["indices"]
        if len(indices) != len(_shape(self._at, args["self"])) or not all(
            each is not None and self._at.value(each).dtype == torch.int64 for each in indices
        ):
            raise Unproven(f"{node.name} does not index every axis by position")
        positions = tuple(self.broadcast(each, index) for each in indices)
        if any(self._compare("lt", position, 0) for position in positions):
            raise Unproven(f"{node.name} counts from the end")
        return self.element(args["self"], positions)

    # Hugging Face tells packed sequences apart by cumsum(diff(positions) != 1).
    def _cumsum(self, node: Node, index: Index, args: Any) -> Any:
        axis = args["dim"]
        anywhere = self.position(_shape(self._at, node)[axis])
        term = self.element(args["self"], _with(index, axis, anywhere)) * 1
        if not isinstance(term, int):
            raise Unproven(f"{node.name} sums values that vary")
        return self._as(self._at.value(node).dtype, term * (index[axis] + 1) if term else 0)

    def _diff(self, node: Node, index: Index, args: Any) -> Any:
        axis, before = args["dim"], args["prepend"]
        if args["n"] != 1 or args["append"] is not None:
            raise Unproven(f"the proof does not follow this diff ({node.name})")

        def value(source: Node, position: Any) -> Any:
            return self.element(source, _with(index, axis, position)) * 1

        anywhere = self.position(_shape(self._at, args["self"])[axis])
        steps = {sympy.expand(value(args["self"], anywhere + 1) - value(args["self"], anywhere))}
        if before is not None:
            steps.add(sympy.expand(value(args["self"], 0) - value(before, 0)))
        short = before is None or _shape(self._at, before)[axis] == 1
        if len(steps) > 1 or not short or not next(iter(steps)).is_Integer:
            raise Unproven(f"the steps in {node.name} vary")
        return self._as(self._at.value(node).dtype, steps.pop())


_STRUCTURAL = ("arange", "reshape", "permute", "slice", "tril", "triu", "index", "cumsum", "diff")


def _with(index: Index, axis: int, position: Any) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def _form_of(held: torch.Tensor) -> Sequence[Any] | None:
    """A stored tensor as one value, a ramp along one axis, or a lower and an upper triangle."""
    if not held.numel():
        return None
    for axis in range(held.dim()):
        held = held.narrow(axis, 0, 1) if held.stride(axis) == 0 else held
    first = held[(0,) * held.dim()]
    if (held == first).all():
        return "uniform", first.item(), None
    for axis, size in enumerate(held.shape if held.dtype in _WIDE else ()):
        if (held.movedim(axis, -1) == first + torch.arange(size, device=held.device)).all():
            return "ramp", first.item(), axis
    if held.dim() >= 2 and min(held.shape[-2:]) > 1:
        corner = held[(0,) * (held.dim() - 1) + (-1,)]
        lower = torch.ones(held.shape[-2:], dtype=torch.bool, device=held.device).tril()
        if (held == torch.where(lower, first, corner)).all():
            return "triangle", first.item(), corner.item()
    return None


def require_positive(scale: Any) -> None:
    """With ``is_causal``, PyTorch on the CPU scales its -inf too, and so gives NaN."""
    if isinstance(scale, int | float):
        require(scale > 0, f"the scale is {scale:g}, and is_causal needs a positive one")
