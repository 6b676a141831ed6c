"""Fit weights one after another, each on what the already quantised layers before it give."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.errors import RewriteError
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import Program
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.weights.gptq import Statistics, gptq
from fxsurgery.passes.weights.grids import Format
from fxsurgery.passes.weights.products import OF_THE_ROWS, Product
from fxsurgery.progress import progress
from fxsurgery.rewrite import GraphReader
from fxsurgery.rewrite.new_weights import Derivation
from fxsurgery.runtime import running


class Wanted(NamedTuple):
    """One weight in one format, in terms that hold for all entries."""

    source: Derivation
    transposed: bool
    format: Format


Values = dict[Node, Any]


class Calibration:
    """Takes all batches through the original and the quantised program, from site to site.

    Only the activations between two layers are held, and the cost is that of two passes.
    """

    def __init__(
        self,
        program: Program,
        reader: GraphReader,
        sites: Sequence[tuple[Product, Sequence[Wanted]]],
        fitted: MutableMapping[Any, Packed],
    ) -> None:
        self._program, self._reader, self._fitted = program, reader, fitted
        self._sites = {product.node: (product, wanted) for product, wanted in sites}
        self._device = running.choose_device(program, None)
        self._runner = running.Runner(self._device)
        self._constants: Values = {}  # On the device, for all batches, until the next site.
        self._latest: tuple[Any, Statistics] | None = None  # Siblings read the same rows.

    def fit(self, batches: Sequence[Inputs]) -> None:
        """Add each site's weights to ``fitted``."""
        program, needed = self._program, graphs.ancestors(self._sites)
        last_read = {source: node for node in needed for source in self._sources(node)}
        pending = [n for n in needed if n.op != "placeholder" and not self._reader.is_constant(n)]
        with running.measuring_on(self._device), progress("Calibrating", len(self._sites)) as done:
            inputs = graphs.placeholders(program.graph)
            given = (running.arguments_for(program, each, self._device) for each in batches)
            original = [dict(zip(inputs, each, strict=True)) for each in given]
            moved, start = [dict(each) for each in original], 0
            for end in (index for index, node in enumerate(pending) if node in self._sites):
                self._constants.clear()
                for runs in (original, moved):
                    for values, node in itertools.product(runs, pending[start:end]):
                        values[node] = self._computed(node, values, quantised=runs is moved)
                        for source in self._sources(node):
                            if last_read[source] is node:
                                values.pop(source, None)
                self._fit_site(*self._sites[pending[end]], moved, original)
                start = end
                done()

    def _sources(self, node: Node) -> list[Node]:
        operands = self._sites[node][0].operands if node in self._sites else {}
        return [*node.all_input_nodes, *nodes.operands((), operands)]

    def _looked_up(self, arguments: Any, values: Values) -> Any:
        def value(node: Node) -> Any:
            if not self._reader.is_constant(node):
                return running.on_device(values[node], self._device)
            if node not in self._constants:
                self._constants[node] = running.on_device(self._reader.constant(node), self._device)
            return self._constants[node]

        return fx.map_arg(arguments, value)

    def _computed(self, node: Node, values: Values, quantised: bool) -> Any:
        if node.op == "get_attr":
            return self._runner._attribute(node)
        if not (quantised and node in self._sites):
            return self._runner.call(node, *self._looked_up((node.args, node.kwargs), values))
        product, wanted = self._sites[node]
        weights: Any = running.on_device([self._fitted[each] for each in wanted], self._device)
        return product.rebuild(weights, **self._looked_up(dict(product.operands), values))

    def _fit_site(
        self,
        product: Product,
        wanted: Sequence[Wanted],
        moved: Sequence[Values],
        original: Sequence[Values],
    ) -> None:
        earlier: list[Tensor] = []

        def rows(values: Values) -> Any:
            return product.rows(self._looked_up(dict(product.operands), values), earlier)

        for matrix, key in zip(product.matrices, wanted, strict=True):
            weight = matrix.upright(self._looked_up(matrix.node, {}))
            if key not in self._fitted:
                if product.is_stack:
                    packed = self._fit_stack(product, weight, key.format, list(map(rows, moved)))
                else:
                    shared = product.rows, [product.operands.get(name) for name in OF_THE_ROWS]
                    if self._latest is None or self._latest[0] != shared:
                        pairs = zip(map(rows, moved), map(rows, original), strict=True)
                        self._latest = shared, self._statistics(product, weight, pairs)
                    packed = gptq(weight, self._latest[1], key.format)
                home = nodes.value_of(matrix.node).device
                self._fitted[key] = Packed(*(part.to(home) for part in packed))
            if product.is_stack and len(earlier) + 1 < len(wanted):
                parts = running.on_device(self._fitted[key], self._device)
                earlier.append(ops.dequantize(*parts, weight.shape[-1]))

    def _fit_stack(
        self, product: Product, stack: Tensor, format: Format, batches: Sequence[Any]
    ) -> Packed:
        """The two programs route differently, so an expert has no original rows to aim at."""
        fitted = [
            gptq(weight, self._statistics(product, weight, ([of(i)] for of in batches)), format)
            for i, weight in enumerate(stack)
        ]
        return Packed(*map(torch.stack, zip(*fitted, strict=True)))

    def _statistics(self, product: Product, weight: Tensor, batches: Iterable[Any]) -> Statistics:
        statistics = Statistics(weight.shape[-1], self._device)
        for each in batches:
            statistics.add(*each)
        if not (statistics.gram.isfinite().all() and statistics.drift.isfinite().all()):
            raise RewriteError(
                f"On the calibration data, the input of {product.node.name} in "
                f"{nodes.module_path(product.node) or 'the model'} holds NaN or overflows. "
                "Nothing has changed. Calibrate on other data, or skip that module."
            )
        return statistics
