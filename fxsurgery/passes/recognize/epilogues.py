"""Share out the pointwise work of a graph among its matrix products."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError
from fxsurgery.epilogue.fx_matmuls import ATEN_MATMULS, Matmul, halves, read_matmul
from fxsurgery.epilogue.fx_reader import NOT_POINTWISE, Fusion, Seed, Size, reach, read_fx
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes.recognize.linears import form_of, weight_of
from fxsurgery.passes.recognize.packed import is_dequantised
from fxsurgery.passes.recognize.reading import dtype_of, family_of, same_sizes
from fxsurgery.rewrite import Cursor

MATMULS = (*ATEN_MATMULS, family_of(ops.scaled_linear), family_of(ops.packed_linear))
Captures = Sequence[tuple[Tensor, str, int | None, Sequence[Size] | None]]


def _gated_seeds(at: Cursor, matmul: Matmul, siblings: Sequence[Matmul]) -> Iterator[list[Seed]]:
    """The ways in which a product may be, or be a half of, a gated one."""
    if parts := halves(at.graph, matmul.node):
        yield [Seed(node, matmul, half, half) for node, half in parts.items()]

    def form(each: Matmul) -> tuple[object, ...]:
        return dtype_of(each.node), form_of(weight_of(each)), each.fast_accum

    for other in siblings:
        pair = other.weight, matmul.weight
        can_stack = all(at.graph.is_constant(w) and not is_dequantised(at, w) for w in pair)
        alike = form(other) == form(matmul) and same_sizes(other.node, matmul.node)
        if can_stack and at.graph.weights is not None and alike:
            yield [Seed(other.node, other, 0), Seed(matmul.node, matmul, 1)]


def _best(at: Cursor, matmul: Matmul, siblings: Sequence[Matmul], taken: set[Node]) -> Fusion:
    for seeds in _gated_seeds(at, matmul, siblings):
        try:
            fusion = read_fx(at.graph, seeds, taken)
        except EpilogueError:
            continue  # The product alone gives the same reason, or can be fused after all.
        if fusion.joins_halves:
            return fusion
    return read_fx(at.graph, [Seed(matmul.node, matmul)], taken)


def _partners(at: Cursor, products: Sequence[Matmul]) -> dict[Node, list[Matmul]]:
    """For each product, the earlier ones of its input whose epilogues meet its own, last first."""
    readers = Counter(matmul.x for matmul in products)
    reaching: dict[tuple[Node, Node], list[Matmul]] = defaultdict(list)
    found = {}
    for matmul in (each for each in products if readers[each.x] > 1):
        met = [reaching[matmul.x, node] for node in reach(at.graph, matmul)]
        earlier = {other.node: other for others in met for other in others}
        found[matmul.node] = [earlier[node] for node in sorted(earlier, reverse=True)]
        for others in met:
            others.append(matmul)
    return found


def survey(at: Cursor) -> tuple[dict[Node, Fusion | str], dict[Node, str]]:
    """Each product's region or the reason for none, and why regions end where they do."""
    if survey not in at.memo:
        calls = sorted(node for name in MATMULS for node in at.graph.calls_of(name))
        products = [matmul for node in calls if (matmul := read_matmul(at.graph, node))]
        partners = _partners(at, products)
        found: dict[Node, Fusion | str] = {}
        ends: dict[Node, str] = {}
        taken: set[Node] = set()
        # Where two regions meet, the later product takes the node: the other is ready by then.
        while products:
            matmul = products.pop()
            if matmul.node in found:
                continue
            siblings = [p for p in partners.get(matmul.node, ()) if p.node not in found]
            try:
                fusion = _best(at, matmul, siblings, taken)
            except EpilogueError as error:
                found[matmul.node] = str(error).removesuffix(".")
                continue
            if fusion.computed:
                found.update({seed.matmul.node: fusion for seed in fusion.seeds})
                taken.update(fusion.computed)
                for node, reason in fusion.stops.items():
                    if reason != NOT_POINTWISE:
                        ends[node] = f"the epilogue of {matmul.node.name} ends here: {reason}"
            elif fusion.stops:
                node, reason = next(iter(fusion.stops.items()))
                found[matmul.node] = f"{node.name} cannot join the product: {reason}"
        at.memo[survey] = found, ends
    return at.memo[survey]


def operands(fusion: Fusion) -> tuple[Any, ...]:
    """For a replacement: x, the weights, the captures, the text and the outputs' sizes."""
    products = {seed.matmul.node: seed.matmul for seed in fusion.seeds}.values()
    weights = [(weight_of(matmul), matmul.transposed) for matmul in products]
    sizes = list(fusion.stored.values())
    return fusion.seeds[0].matmul.x, weights, fusion.captures, str(fusion.epilogue), sizes


def inputs_of(x: Tensor, captures: Captures) -> list[Tensor]:
    inputs = []
    for tensor, kind, half, sizes in captures:
        if kind in ("scalar", "row") and tensor.dim() > 1:
            tensor = tensor.reshape(-1)
        if half is not None:
            width = tensor.shape[-1] // 2
            tensor = tensor.narrow(-1, half * width, width)
        if sizes is not None:
            tensor = tensor.expand(_sized(x, sizes)).reshape(*x.shape[:-1], -1)
        inputs.append(tensor)
    return inputs


def shaped(x: Tensor, results: Sequence[Tensor], sizes: Sequence[Sequence[Size]]) -> list[Tensor]:
    shapes = [_sized(x, each) for each in sizes]
    return [
        result if same_shape(result.shape, shape) else result.reshape(shape)
        for result, shape in zip(results, shapes, strict=True)
    ]


def _sized(x: Tensor, sizes: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else x.shape[size[1]] for size in sizes]
