"""Output layouts that follow an input's, decided alike for real and symbolic strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def empty_in_order_of(model: Tensor, width: Any, sizes: Sequence[Any] | None = None) -> Tensor:
    """A dense tensor like ``model``, in its memory order, but with ``width`` last and innermost.

    ``sizes`` stand in for its other sizes.
    """
    sizes = model.shape[:-1] if sizes is None else sizes
    steps = [_example(stride) or math.inf for stride in model.stride()[:-1]]
    strides = [1] * model.dim()
    step = width
    for dim in sorted(range(len(sizes)), key=lambda d: (steps[d], -d)):
        strides[dim] = step
        step = step * sizes[dim]
    return model.new_empty_strided((*sizes, width), strides)


def _example(stride: Any) -> int:
    # Comparing symbolic strides would add guards. Their order is the same for any sizes above 1.
    if isinstance(stride, int):
        return stride
    if stride.node.hint is not None:
        return stride.node.hint
    expression = stride.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 1024)))
