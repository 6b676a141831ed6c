"""Products of a few rows take in their siblings, their epilogue and the norm before them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue.fx_matmuls import ATEN_MATMULS
from fxsurgery.epilogue.fx_reader import Fusion
from fxsurgery.ops.few_rows import MOST_ROWS, MOST_WEIGHTS, plain_epilogue
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.merge_linears import channels_of, merged_bias, parts_of
from fxsurgery.passes.recognize import epilogues
from fxsurgery.passes.recognize.linears import Linear, as_given, check_linear, form_of, read_linear
from fxsurgery.passes.recognize.norms import NORM_ENDINGS, read_layer_norm, read_norm
from fxsurgery.passes.recognize.packed import multiplied
from fxsurgery.passes.recognize.reading import (
    before_reshapes,
    call_if_fit,
    call_of,
    family_of,
    is_tensor,
)
from fxsurgery.rewrite import Cursor, Proposal, require, rule

_PLAIN = (*ATEN_MATMULS, family_of(ops.packed_linear))
_FUSED = (ops.decode_linear, ops.packed_epilogue)


def _has_few_rows(at: Cursor, node: Any) -> bool:
    shape = at.value(node).shape if is_tensor(node) else ()
    is_static = bool(shape) and all(isinstance(size, int) for size in shape)
    return is_static and 0 < math.prod(shape[:-1]) <= MOST_ROWS


def _readers(at: Cursor, node: Node) -> list[Node]:
    """Those that read the value, with its rows grouped in any way."""
    return [
        reader
        for user in at.graph.users(node)
        for reader in (
            _readers(at, user) if before_reshapes(at, user, same_rows=True) is not user else [user]
        )
    ]


@rule(root=[ops.add_rms_norm, ops.add_layer_norm])
def norm_after_its_sum(at: Cursor) -> Proposal | None:
    """The sum goes to the product before it, and the norm to those after."""
    if not _has_few_rows(at, at.args["x"]):
        return None
    normed = [user for user in at.node.users if user.args[1:] == (0,)]
    products = (*_PLAIN, ops.linear_epilogue, ops.packed_epilogue)
    readers = [reader for node in normed for reader in _readers(at, node)]
    if not readers or not all(call_of(at, reader, *products) for reader in readers):
        return None
    norm = ops.layer_norm if "bias" in at.args else ops.rms_norm
    return at.replace(_sum_then_norm, norm, *at.args.values())


def _sum_then_norm(norm: Any, x: Tensor, residual: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm(total, *options), total


@rule(root=NORM_ENDINGS)
def norm_of_few_rows(at: Cursor) -> Proposal | None:
    """So that no epilogue takes its first steps."""
    is_candidate = at.graph.source(at.node) is at.node and _has_few_rows(at, at.node)
    norm = read_norm(at, at.node) if is_candidate else None
    return norm and at.replace(call_if_fit, ops.rms_norm, *norm, exclusive=True)


@rule(root=[*_PLAIN, ops.linear_epilogue])
def few_rows(at: Cursor) -> Proposal | None:
    """With its epilogue, or beside up to two other products of its input. No weight is copied."""
    if args := call_of(at, at.node, ops.linear_epilogue):
        if not _has_few_rows(at, args["x"]) or at.value(args["x"]).itemsize == 1:
            return None
        operands = args["x"], [args["weight"]], args["inputs"], args["epilogue"]
        return at.replace(call_if_fit, ops.decode_linear, *operands)
    linear = read_linear(at, at.node, packed=True)
    if linear is None or not _has_few_rows(at, linear.x):
        return None
    group, fusion = _siblings(at).get(at.node, {}), epilogues.survey(at)[0].get(at.node)
    if len(group) < 2 and isinstance(fusion, Fusion):
        return at.replace(_with_epilogue, *epilogues.operands(fusion), outputs=list(fusion.stored))
    require(group, check_linear(at, at.node, linear) or "its bias is no constant")
    if at.node is not next(iter(group)):
        return None
    copied = [len(group) > 1 and at.graph.is_returned(node) for node in group]
    return at.replace(_side_by_side, list(group.values()), copied, outputs=list(group))


def _siblings(at: Cursor) -> dict[Node, dict[Node, Linear]]:
    """For each plain linear that is no half of a gated one, those that share its launch."""
    if _siblings not in at.memo:
        groups: dict[Hashable, list[dict[Node, Linear]]] = defaultdict(lambda: [{}])
        for node in sorted(node for name in _PLAIN for node in at.graph.calls_of(name)):
            linear, fusion = read_linear(at, node, packed=True), epilogues.survey(at)[0].get(node)
            if not linear or check_linear(at, node, linear):
                continue
            is_gated = isinstance(fusion, Fusion) and fusion.epilogue.gated
            if is_gated or (linear.bias and not at.graph.is_constant(linear.bias)):
                continue
            is_packed = isinstance(linear.weight, Packed)
            form = form_of(linear.weight) if is_packed else at.value(linear.weight).stride()
            layout = form, linear.transposed
            alike = groups[linear.x, layout, at.graph.module(node).rpartition(".")[0]]
            alike += [{}] * (len(alike[-1]) == MOST_WEIGHTS)
            alike[-1][node] = linear
        at.memo[_siblings] = {
            n: group for alike in groups.values() for group in alike for n in group
        }
    return at.memo[_siblings]


def _with_epilogue(
    x: Tensor, weights: Sequence[tuple[Tensor, bool]], captures: Any, epilogue: str, sizes: Any
) -> list[Tensor]:
    matrices = [weight.t() if transposed else weight for weight, transposed in weights]
    inputs = epilogues.inputs_of(x, captures)
    return epilogues.shaped(x, multiplied(x, matrices, inputs, epilogue), sizes)


def _side_by_side(linears: Sequence[Any], copied: Sequence[bool]) -> list[Tensor]:
    (x, *_), stored, biases, transposed, flattened = zip(*linears, strict=True)
    weights = [w.t() if turned else w for w, turned in zip(stored, transposed, strict=True)]
    widths = list(map(channels_of, weights))
    bias = merged_bias(biases, widths) if len(biases) > 1 else biases[0]
    inputs = [] if bias is None else [bias]
    (joined,) = multiplied(x, weights, inputs, plain_epilogue(x.dtype, bool(inputs)))
    parts = parts_of(joined, widths, copied) if len(widths) > 1 else [joined]
    return list(map(as_given, parts, flattened))


@rule(root=_FUSED)
def norm_into_products(at: Cursor) -> Proposal | None:
    """Where nothing but such products reads the norm."""
    args = at.args
    normed = before_reshapes(at, args["x"], same_rows=True)
    readers = _readers(at, normed)
    is_ours = [at.graph.call(r).name in map(family_of, _FUSED) for r in readers]
    if args["norm"] != "none" or not all(is_ours) or not _has_few_rows(at, normed):
        return None
    if any(normed is at.graph.source(n) for r in readers for n in at.graph.call(r).args["inputs"]):
        return None  # It is the residual too.
    norm: tuple[Any, ...]
    if rms := call_of(at, normed, ops.rms_norm):
        x, norm = rms["x"], (rms["gain"], rms["weight"], None, rms["eps"])
    elif layer := read_layer_norm(at, normed):
        x, norm = layer.x, ("layer", *layer[1:])
    else:
        return None
    weights = args.get("weights") or list(map(Packed, args["codes"], args["scales"]))
    operands = list(at.value(args["x"]).shape), weights, args["inputs"], args["epilogue"]
    named: dict[str, Any] = dict(zip(("norm", "gain", "shift", "eps"), norm, strict=True))
    return at.replace(_with_norm, x, *operands, **named)


def _with_norm(x: Tensor, shape: Sequence[int], *others: Any, **norm: Any) -> Any:
    return multiplied(x.reshape(shape), *others, **norm)
