"""The RoPE of queries and that of keys become one launch, with the norms of their heads."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes.recognize.norms import read_norm_of_heads
from fxsurgery.passes.recognize.reading import before_reshapes, call_if_fit, family_of
from fxsurgery.rewrite import Cursor, Proposal, rule

_Turn = tuple[Any, Any, Any]  # The call, its heads, and all else that it takes.


def _pairs(at: Cursor) -> dict[Node, tuple[_Turn, _Turn]]:
    """Calls of one module with the same angles, two by two."""
    if _pairs not in at.memo:
        groups: dict[Any, list[_Turn]] = defaultdict(list)
        for node in sorted(
            n for op in (ops.rope, ops.rotary) for n in at.graph.calls_of(family_of(op))
        ):
            args = at.graph.call(node).args
            heads = args.get("heads") or [args["x"]]
            if len(heads) == 1 and not args.get("gains"):
                how = (
                    args["cos"],
                    args["sin"],
                    args.get("interleaved", False),
                    args.get("wide", False),
                )
                angles = [(before_reshapes(at, n), str(at.value(n).shape)) for n in how[:2]]
                groups[at.graph.module(node), *angles, *how[2:]].append((node, heads[0], how))
        pairs = (
            pair for each in groups.values() for pair in zip(each[::2], each[1::2], strict=False)
        )
        at.memo[_pairs] = {first[0]: (first, second) for first, second in pairs}
    return at.memo[_pairs]


@rule(root=[ops.rope, ops.rotary])
def queries_with_keys(at: Cursor) -> Proposal | None:
    """Two calls with the same angles."""
    if (pair := _pairs(at).get(at.node)) is None:
        return None
    calls, heads, (how, _) = zip(*pair, strict=True)
    if (
        not same_shape(at.value(how[0]).shape[-1:], at.value(heads[0]).shape[-1:])
        and "x" in at.args
    ):
        return None
    (query, first), (key, second) = (read_norm_of_heads(at, each) for each in heads)
    alone = all(len(at.graph.users(at.graph.source(each))) == 1 for each in heads)
    if alone and query and key and query.weight and key.weight and query[2:] == key[2:]:
        normed = (
            [(query.x, first), (key.x, second)],
            [query.weight, key.weight],
            query.gain,
            query.eps,
        )
        return at.replace(_together, how, *normed, outputs=calls)
    return at.replace(_together, how, [(each, False) for each in heads], [], outputs=calls)


def _together(how: Any, heads: Any, gains: list[Tensor], *norm: Any) -> Any:
    turned = [x.transpose(1, 2) if is_before else x for x, is_before in heads]
    return call_if_fit(ops.rotary, turned, *how[:2], gains, *how[2:], *norm)
