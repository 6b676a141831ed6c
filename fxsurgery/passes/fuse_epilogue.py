"""What follows a matrix product joins its kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError
from fxsurgery.epilogue.fx_products import PRODUCTS, Product, halves, read_product
from fxsurgery.epilogue.fx_reader import NOT_POINTWISE, Fusion, Seed, Size, read_fx
from fxsurgery.errors import RuleError
from fxsurgery.ops.epilogue import BACKENDS
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes._reading import call_if_fit, dtype_of, same_sizes
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, refuse, rule


def fused(
    x: Tensor,
    weights: Sequence[tuple[Tensor, bool]],
    captures: Sequence[tuple[Tensor, str, int | None, Sequence[Size] | None]],
    epilogue: str,
    outputs: Sequence[Sequence[Size]],
    backend: str,
    fast_accum: bool,
    may_store: bool,
) -> list[Tensor]:
    matrices = [weight.t() if transposed else weight for weight, transposed in weights]
    weight = matrices[0]
    if len(matrices) == 2:
        weight = precomputed(torch.cat(matrices), "gated_weight")
    elif may_store and backend != "triton" and weight.itemsize == 2 and weight.stride(1) != 1:
        weight = precomputed(weight, "transposed_weight")  # GPT-2's, for CuTeDSL

    def sized(sizes: Sequence[Size]) -> list[int]:
        return [size if isinstance(size, int) else x.shape[size[1]] for size in sizes]

    inputs = []
    for tensor, kind, half, sizes in captures:
        if kind in ("scalar", "row") and tensor.dim() > 1:
            tensor = tensor.reshape(-1)
        if half is not None:
            width = tensor.shape[-1] // 2
            tensor = tensor.narrow(-1, half * width, width)
        if sizes is not None:
            tensor = tensor.expand(sized(sizes)).reshape(*x.shape[:-1], -1)
        inputs.append(tensor)
    arguments = (x, weight, inputs, epilogue, backend, fast_accum)
    results = call_if_fit(ops.linear_epilogue, *arguments)
    return [
        result if same_shape(result.shape, sized(sizes)) else result.reshape(sized(sizes))
        for result, sizes in zip(results, outputs, strict=True)
    ]


def _gated_seeds(at: Cursor, product: Product, siblings: Sequence[Product]) -> Iterator[list[Seed]]:
    """The ways in which a product may be, or be a half of, a gated one."""
    if parts := halves(at.graph, product.node):
        yield [Seed(node, product, half, half) for node, half in parts.items()]

    def form(each: Product) -> tuple[object, ...]:
        return dtype_of(each.node), dtype_of(each.weight), each.fast_accum

    for other in siblings:
        can_stack = at.graph.is_constant(other.weight) and at.graph.is_constant(product.weight)
        alike = form(other) == form(product) and same_sizes(other.node, product.node)
        if can_stack and at.graph.weights is not None and alike:
            yield [Seed(other.node, other, 0), Seed(product.node, product, 1)]


def _best(at: Cursor, product: Product, siblings: Sequence[Product], taken: set[Node]) -> Fusion:
    for seeds in _gated_seeds(at, product, siblings):
        try:
            fusion = read_fx(at.graph, seeds, taken)
        except EpilogueError:
            continue  # The product alone gives the same reason, or can be fused after all.
        if fusion.joins_halves:
            return fusion
    return read_fx(at.graph, [Seed(product.node, product)], taken)


def _survey(at: Cursor) -> tuple[dict[Node, Fusion | str], dict[Node, str]]:
    """Each product's region or the reason for none, and why regions end where they do."""
    if _survey not in at.memo:
        calls = sorted(node for name in PRODUCTS for node in at.graph.calls_of(name))
        products = [product for node in calls if (product := read_product(at.graph, node))]
        found: dict[Node, Fusion | str] = {}
        ends: dict[Node, str] = {}
        taken: set[Node] = set()
        # Where two regions meet, the later product takes the node: the other is ready by then.
        while products:
            product = products.pop()
            if product.node in found:
                continue
            siblings = [p for p in products[::-1] if p.x is product.x and p.node not in found]
            try:
                fusion = _best(at, product, siblings, taken)
            except EpilogueError as error:
                found[product.node] = str(error).removesuffix(".")
                continue
            if fusion.computed:
                found.update({seed.product.node: fusion for seed in fusion.seeds})
                taken.update(fusion.computed)
                for node, reason in fusion.stops.items():
                    if reason != NOT_POINTWISE:
                        ends[node] = f"the epilogue of {product.node.name} ends here: {reason}"
            elif fusion.stops:
                node, reason = next(iter(fusion.stops.items()))
                found[product.node] = f"{node.name} cannot join the product: {reason}"
        at.memo[_survey] = found, ends
    return at.memo[_survey]


@rule(root="*")
def end_of_epilogue(at: Cursor) -> None:
    """Says why an epilogue ends before a node."""
    if reason := _survey(at)[1].get(at.node):
        refuse(reason)


@make_pass
def fuse_epilogue(backend: str = "auto") -> list[Rule]:
    """Fuse the pointwise work after each matrix product into it, gated activations included.

    ``backend`` is ``"triton"``, ``"cutedsl"``, or ``"auto"`` for the faster of those that can run.
    """
    if backend not in BACKENDS:
        raise RuleError(f"backend={backend!r} must be one of {', '.join(map(repr, BACKENDS))}.")

    @rule(root=PRODUCTS)
    def linear_epilogue(at: Cursor) -> Proposal | None:
        """A product and the largest pointwise region after it."""
        fusion = _survey(at)[0].get(at.node)
        if not isinstance(fusion, Fusion):
            return None if fusion is None else refuse(fusion)
        products = list({seed.product.node: seed.product for seed in fusion.seeds}.values())
        first = products[0]
        return at.replace(
            fused,
            first.x,
            [(product.weight, product.transposed) for product in products],
            fusion.captures,
            str(fusion.epilogue),
            list(fusion.stored.values()),
            backend,
            first.fast_accum,
            at.graph.weights is not None and at.graph.is_constant(first.weight),
            outputs=list(fusion.stored),
        )

    return [linear_epilogue, end_of_epilogue]
