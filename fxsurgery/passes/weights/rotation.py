"""Rotate a weight's terms and its input's alike, so that no outlier sets a whole group's scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxsurgery import ops
from fxsurgery.ir import nodes
from fxsurgery.ops import few_rows
from fxsurgery.ops.butterflies import BLOCKS
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.recognize.reading import call_if_fit
from fxsurgery.passes.weights.products import OF_THE_ROWS, Product, Rows

_LEAST_BLOCK = 16  # Fewer terms do not dilute an outlier enough to pay for a launch.


def block_for(product: Product) -> int | None:
    """None where the input is out of reach, as between an expert's two products."""
    matrix = product.matrices[0]
    block = math.gcd(nodes.value_of(matrix.node).shape[-1 - matrix.transposed], BLOCKS[-1])
    return None if product.is_stack or block < _LEAST_BLOCK else block


@dataclass(frozen=True)
class _Rows:
    plain: Rows
    block: int

    def __call__(self, operands: Mapping[str, Any], earlier: Sequence[Tensor]) -> Any:
        return ops.hadamard.reference(self.plain(operands, earlier), self.block)


@dataclass(frozen=True)
class _Rebuild:
    plain: Callable[..., Any]
    block: int

    def __call__(self, weights: Sequence[Packed], /, **operands: Any) -> Any:
        of_rows = {name: operands.pop(name) for name in OF_THE_ROWS if name in operands}
        # The rotation comes between a fused norm and its product.
        x = few_rows.normed(**of_rows, fused=True) if "norm" in of_rows else of_rows["x"]
        return self.plain(weights, x=call_if_fit(ops.hadamard, x, self.block), **operands)


def with_rotated_input(product: Product, block: int | None) -> Product:
    if block is None:
        return product
    return product._replace(
        rebuild=_Rebuild(product.rebuild, block), rows=_Rows(product.rows, block)
    )
