"""Read an epilogue from Inductor's loop IR, by running each buffer's body on our values."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch

from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.expression import DTYPES, Epilogue, EpilogueError, Kind
from fxsurgery.epilogue.idioms import shortened
from fxsurgery.ir import compiler_shims

_SAME = "neg abs exp log sqrt rsqrt sin cos erf tanh sigmoid relu add sub mul eq ne lt le gt ge"
_ARITHMETIC = {name: name for name in _SAME.split()}
_ARITHMETIC |= {"truediv": "div", "div_rn": "div", "minimum": "min", "maximum": "max"}
_LOGIC = {
    spelling: name
    for name in ("and", "or", "xor", "not")
    for spelling in (f"logical_{name}", f"bitwise_{name}", f"{name}_", name)
}


def read_inductor(
    accumulator: str, buffers: Sequence[Any], removed: Collection[str] = (), *, graph: Any = None
) -> Epilogue:
    """The epilogue that the ``ComputedBuffer``s compute, in order, from the buffer ``accumulator``.

    Every buffer that is not ``removed`` is an output, the accumulator first. ``graph`` is their
    ``GraphLowering``, which defaults to the one being compiled.
    """
    ir, V, _ = compiler_shims.inductor_loops()
    graph = V.graph if graph is None else graph
    if not hasattr(graph, "get_buffer"):
        raise EpilogueError("Inductor is compiling no graph. Give the buffers' graph as graph=.")
    with V.set_graph_handler(graph):
        if graph.try_get_buffer(accumulator) is None:
            raise EpilogueError(f"The graph has no buffer {accumulator!r} to be the accumulator.")
        body: Any = _Body(graph, accumulator, removed)
        for buffer in buffers:
            if not isinstance(buffer, ir.ComputedBuffer):
                raise EpilogueError(f"An epilogue is made of ComputedBuffers, not {type(buffer)}.")
            if not isinstance(buffer.data, ir.Pointwise) or isinstance(buffer.data, ir.Scatter):
                what = "scatter" if isinstance(buffer.data, ir.Scatter) else "reduction or a scan"
                raise EpilogueError(f"{buffer.get_name()} is a {what}. End the epilogue before it.")
            with V.set_ops_handler(body):
                body.run(buffer)
    return body.builder.finish(body.outputs)


class _Body:
    """An ops handler: Inductor calls a method of this for each operation of a loop body."""

    def __init__(self, graph: Any, accumulator: str, removed: Collection[str]) -> None:
        self.builder = Builder()
        self.outputs: list[tuple[Term, torch.dtype, str]] = []
        self._graph, self._removed = graph, removed
        self._product = list(graph.get_buffer(accumulator).get_size())
        self._stored: dict[str, Term] = {}
        self._store(accumulator, self.builder.accumulators[0])

    def run(self, buffer: Any) -> None:
        *_, sympy_index_symbol = compiler_shims.inductor_loops()
        self._name, self._sizes = buffer.get_name(), list(buffer.get_size())
        if sympy.expand(math.prod(self._sizes) - math.prod(self._product)) != 0:
            raise EpilogueError(f"{self._name} has not one element for each of the accumulator's.")
        self._axes = [
            sympy.S.Zero if size == 1 else sympy_index_symbol(f"i{axis}")
            for axis, size in enumerate(self._sizes)
        ]
        self._store(self._name, _unwrapped(buffer.data.inner_fn(self._axes)))

    def _store(self, name: str, term: Term) -> None:
        dtype = self._graph.get_dtype(name)
        if name not in self._removed:
            term = self.builder.cast(term, dtype)
            self.outputs.append((term, dtype, name))
        self._stored[name] = term

    def load(self, name: str, index: sympy.Expr) -> Term:
        if name in self._stored:
            if not self._is_elementwise(name, index):
                raise EpilogueError(f"{self._name} does not read {name} element by element.")
            return self._stored[name]
        if (dtype := self._graph.get_dtype(name)) not in DTYPES.values():
            raise EpilogueError(f"{self._name} reads {name}, which is {dtype}.")
        value = self.builder.input(name, self._kind(name, index))
        return self.builder.truth(value) if dtype == torch.bool else value

    def _kind(self, name: str, index: sympy.Expr) -> Kind:
        """An input is a whole buffer, so a slice or a transpose of one is none."""
        count = math.prod(self._graph.get_buffer(name).get_size())
        if count == 1:
            return "scalar"
        if self._is_elementwise(name, index):
            return "tile"
        if self._sizes[-1] == self._product[-1]:
            if index == self._axes[-1] and count == self._sizes[-1]:
                return "row"
            rows = self._sizes[:-1]
            if _equal(index, _flat(self._axes[:-1], rows)) and _equal(count, math.prod(rows)):
                return "column"
        raise EpilogueError(
            f"{self._name} reads {name} at {index}: not as a scalar, a row, a column or a tile."
        )

    def _is_elementwise(self, name: str, index: sympy.Expr) -> bool:
        layout = self._graph.get_buffer(name).get_layout()
        if list(layout.size) == self._sizes:
            own = sum(axis * step for axis, step in zip(self._axes, layout.stride, strict=True))
            return _equal(index, own + layout.offset)
        same_count = _equal(math.prod(layout.size), math.prod(self._sizes))
        flat = _flat(self._axes, self._sizes)
        return same_count and layout.is_contiguous() and _equal(index, flat)

    def constant(self, value: float, dtype: torch.dtype) -> Term:
        return bool(value) if dtype == torch.bool else float(value)

    def to_dtype(self, term: Term, dtype: torch.dtype, *_: Any, **__: Any) -> Term:
        return self.builder.cast(term, dtype)

    def to_dtype_bitcast(self, *_: Any, **__: Any) -> Term:
        raise EpilogueError(f"{self._name} has a bitcast. End the epilogue before it.")

    def where(self, condition: Term, a: Term, b: Term) -> Term:
        number = self.builder.number
        return self.builder.apply("where", self.builder.truth(condition), number(a), number(b))

    def pow(self, base: Term, exponent: Term) -> Term:
        return self.builder.power(*map(self.builder.number, (base, exponent)))

    def square(self, x: Term) -> Term:
        return self.pow(x, 2.0)

    def reciprocal(self, x: Term) -> Term:
        return self.pow(x, -1.0)

    def fma(self, a: Term, b: Term, c: Term) -> Term:
        return self.add(self.mul(a, b), c)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        builder = self.builder
        if name in _LOGIC:
            return lambda *terms: builder.apply(_LOGIC[name], *map(builder.truth, terms))
        if name in _ARITHMETIC:
            return lambda *terms: shortened(
                builder, builder.apply(_ARITHMETIC[name], *map(builder.number, terms))
            )
        raise EpilogueError(f"{self._name} uses {name}, which an epilogue does not have.")


def _unwrapped(result: Any) -> Term:
    return getattr(result, "value", result)


def _flat(axes: Sequence[Any], sizes: Sequence[Any]) -> Any:
    return sum(axis * math.prod(sizes[place + 1 :]) for place, axis in enumerate(axes))


def _equal(a: Any, b: Any) -> bool:
    return bool(sympy.expand(a - b) == 0)
