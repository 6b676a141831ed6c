"""Bring attention's tensors to one batch shape, where a model folds heads into the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import shims
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize.matmuls import Operand
from fxsurgery.rewrite import Cursor, require

# A dynamic size is spelled as which tensor has it on which axis, or as -1.
Sizes = tuple[int | tuple[int, int], ...]


class Layout(NamedTuple):
    """``tensors[source].permute(order).expand(expanded).reshape(shape)``, less the idle steps."""

    source: int
    order: tuple[int, ...] = ()
    expanded: Sizes | None = None
    shape: Sizes | None = None

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        x = permuted(tensors[self.source], self.order)
        x = x if self.expanded is None else x.expand(sizes_in(tensors, self.expanded))
        return x if self.shape is None else x.reshape(sizes_in(tensors, self.shape))


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(list(order))


def sizes_in(tensors: Sequence[Tensor], sizes: Sizes) -> list[Any]:
    return [size if isinstance(size, int) else tensors[size[0]].shape[size[1]] for size in sizes]


def shape_of(operand: Operand) -> list[Any]:
    return [Cursor.value(operand.node).shape[axis] for axis in operand.order]


class Layouts:
    """Collects a replacement's ``tensors``, each as it would broadcast to scores of ``shape``."""

    def __init__(self, shape: Sequence[Any], tensors: Sequence[Node]) -> None:
        self.batch, self._matrix = list(shape[:-2]), list(shape[-2:])
        self._indices = {node: index for index, node in enumerate(dict.fromkeys(tensors))}

    @property
    def tensors(self) -> list[Node]:
        return list(self._indices)

    def of_operand(self, operand: Operand, batch: Sequence[Any]) -> Layout:
        """For an operand whose leading axes broadcast to ``batch``."""
        plain, shape = Layout(self._indices[operand.node], tuple(operand.order)), shape_of(operand)
        if same_shape(batch, self.batch) or len(shape) < 2:
            return plain
        if same_shape(shape[:-2], [1] * len(shape[:-2])) and not same_shape(shape[:-2], batch):
            return plain._replace(shape=self.spelled([*[1] * len(self.batch), *shape[-2:]]))
        return self._regrouped(plain, shape, [*batch, *shape[-2:]], shape[-2:])

    def of_mask(self, mask: Node, place: Node) -> Layout:
        """For a tensor that is applied to the scores as they lie at ``place``."""
        shape, scores = Cursor.value(mask).shape, Cursor.value(place).shape
        if same_shape(scores[-2:], self._matrix) or not shape:
            return self.of_operand(Operand(mask, list(range(len(shape)))), scores[:-2])
        by_row = known(shape[-1] == 1) and self.has_keys(place)
        columns = 1 if by_row else scores[-1]
        matrix = [self._matrix[0], 1 if by_row else self._matrix[1]]
        return self._regrouped(Layout(self._indices[mask]), shape, [*scores[:-1], columns], matrix)

    def has_keys(self, place: Node) -> bool:
        """Whether the scores' last axis is still that of the keys."""
        return same_shape(Cursor.value(place).shape[-1:], self._matrix[-1:])

    def _regrouped(
        self, plain: Layout, shape: Sequence[Any], whole: Sequence[Any], matrix: Sequence[Any]
    ) -> Layout:
        expanded = None if same_shape(shape, whole) else self.spelled(whole, unknown=0)
        return plain._replace(expanded=expanded, shape=self.spelled([*self.batch, *matrix]))

    def spelled(self, shape: Sequence[Any], unknown: int = 1) -> Sizes:
        sizes = tuple(map(self._spelled, shape))
        require(
            sizes.count(-1) <= unknown,
            f"heads are regrouped as {list(shape)}, and no operand has those dynamic sizes",
        )
        return sizes

    def _spelled(self, size: Any) -> int | tuple[int, int]:
        if isinstance(fixed := shims.expression(size), int):
            return fixed
        for node, index in self._indices.items():
            for axis, own in enumerate(Cursor.value(node).shape):
                if known(own == size):
                    return index, axis
        return -1
