"""Work out the codes and scales of all of a step's sites, once for all entries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fxsurgery.errors import RuleError
from fxsurgery.ir import shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.passes.weights import grids
from fxsurgery.passes.weights.calibration import Calibration, Wanted
from fxsurgery.passes.weights.choices import Choices
from fxsurgery.passes.weights.products import Product, read_product
from fxsurgery.passes.weights.rotation import with_rotated_input
from fxsurgery.progress import progress
from fxsurgery.rewrite import Cursor, Match
from fxsurgery.rewrite.new_weights import Computed, derivation
from fxsurgery.rewrite.refusal import Refused
from fxsurgery.rewrite.rules import Scope
from fxsurgery.rewrite.search import program_scopes
from fxsurgery.runtime import running


class WeightFitter:
    def __init__(self, choices: Choices, calibration: Any = None) -> None:
        if not isinstance(calibration, Tensor | tuple | list | Mapping | None) or (
            isinstance(calibration, list) and not calibration
        ):
            raise RuleError(
                f"calibration={calibration!r:.60} must be a list of batches, each as inputs= "
                "takes it. Make a list of a generator or a DataLoader."
            )
        self._choices, self._calibration = choices, calibration

    def check(self, bundle: Bundle) -> None:
        self._choices.check(bundle)
        self._batches(bundle)

    def values(
        self, matches: Sequence[Match], bundle: Bundle, computed: Computed
    ) -> list[list[Tensor]]:
        scope = Scope(matches[0]._reader, bundle[matches[0].entry])
        sites = [self._site(Cursor(match.root, scope)) for match in matches]
        wanted = {key for _, keys in sites for key in keys}
        with shims.outside_any_trace():
            # Another entry may be the one with data, as `prefill` is for `decode`.
            for entry, batches in self._batches(bundle).items():
                if lacking := wanted - computed.keys():
                    own = program_scopes(bundle[entry])[0]
                    met = list(self._sites_among(own, lacking | computed.keys()))
                    if any(not lacking.isdisjoint(keys) for _, keys in met):
                        Calibration(bundle[entry], own.reader, met, computed).fit(batches)
            with progress("Quantising", len(sites)) as advance:
                for product, keys in sites:
                    for matrix, key in zip(product.matrices, keys, strict=True):
                        if key not in computed:
                            weight = matrix.upright(scope.reader.constant(matrix.node).detach())
                            computed[key] = grids.nearest(weight, key.format)
                    advance()
        return [[part for key in keys for part in computed[key]] for _, keys in sites]

    def _batches(self, bundle: Bundle) -> dict[str, list[Inputs]]:
        if self._calibration is None:
            return {}
        given = bundle.by_entry(self._calibration).items()
        return {e: running.input_sets(bundle[e], each) for e, each in given if each is not None}

    def _site(self, at: Cursor) -> tuple[Product, list[Wanted]]:
        product = read_product(at, at.node)
        if product is None:
            raise Refused("it has no weight")
        format = self._choices.format_of(at, product)
        matrices = product.matrices
        return with_rotated_input(product, format.block), [
            Wanted(derivation(m.node, at.graph), m.transposed, format) for m in matrices
        ]

    def _sites_among(self, scope: Scope, keys: set[Any]) -> Iterator[tuple[Product, list[Wanted]]]:
        for node in scope.reader.graph.nodes:
            try:
                product, wanted = self._site(Cursor(node, scope))
            except Refused:  # The search of that entry reports it.
                continue
            if keys.issuperset(wanted):
                yield product, wanted
