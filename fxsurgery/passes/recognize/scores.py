"""Read the path from attention's first matmul, through its softmax, to the second.

Without ``variants``, only the spellings are read that stored recipes know as ``attention_to_sdpa``.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ops.preconditions import known
from fxsurgery.passes.recognize.matmuls import MATMULS
from fxsurgery.passes.recognize.reading import (
    call_of,
    dtype_of,
    is_tensor,
    number,
    same_sizes,
    scaling,
)
from fxsurgery.rewrite import Binding, Cursor, refuse, require

_ON_SCORES = ("cast", "mul", "div", "add", "masked_fill", "where")
_IN_VARIANTS = ("sub", "reshape", "permute")
_READS_ONLY_THE_TYPE = re.compile(r"sym_size|new_\w+|(full|ones|zeros|empty)_like")
_TAKES_THE_SECONDS_TYPE = ("expand_as", "type_as", "view_as", "reshape_as")


class Multiplier(NamedTuple):
    """A tensor that scales the scores at ``place``, with one value for all keys."""

    tensor: Node
    divides: bool
    place: Node


class Mask(NamedTuple):
    """At ``place``, scores become ``fill`` where the tensor equals ``when``, or have it added.

    ``factor`` and ``multipliers`` are what scales the scores afterwards.
    """

    tensor: Node
    place: Node
    when: bool | None = None
    fill: float = 0.0
    factor: float = 1.0
    multipliers: tuple[Multiplier, ...] = ()

    @property
    def is_bias(self) -> bool:
        return self.when is None

    @property
    def is_scaled(self) -> bool:
        return self.factor != 1 or bool(self.multipliers)


@dataclass
class Scores:
    """What lies between the matmul of queries and keys, and the softmax. Lists are in order."""

    chain: list[Node] = field(default_factory=list)
    scale: float = 1.0
    multipliers: list[Multiplier] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)


@dataclass
class Weights:
    """From the softmax to the matmul with the values. ``zeroed`` is for rows that see no key."""

    chain: list[Node]
    matmul: Node
    dropout: float = 0.0
    zeroed: bool = False
    guards: int = 0


class _Step(NamedTuple):
    """What one node does to the scores that it gets from ``source``."""

    source: Node
    factor: float = 1.0
    mask: Mask | None = None
    multiplier: Multiplier | None = None
    reshapes: bool = False
    subtracts_maximum: bool = False


def _is_reshape(at: Cursor, *calls: Node) -> bool:
    """A lowered einsum also moves axes of size 1, and permutes there and back."""
    if at.graph.call(calls[0]).name != "permute":
        return at.graph.call(calls[0]).name == "reshape"
    sizes = at.value(at.graph.call(calls[0]).args["self"]).shape
    order = list(range(len(sizes)))
    for node in calls:
        order = [order[axis] for axis in at.graph.call(node).args["dims"]]
    moved = [axis for axis in order if not known(sizes[axis] == 1)]
    return moved == sorted(moved)


def _run_of_permutes(at: Cursor, node: Node) -> list[Node]:
    run = [node]
    while len(users := at.graph.users(run[-1])) == 1:
        if any(at.graph.call(each).name != "permute" for each in (node, *users)):
            break
        run += users
    return run


def readings(at: Cursor, node: Node, variants: bool) -> Iterator[_Step]:
    name, args = at.graph.call(node).name, at.graph.call(node).args
    if name == "cast":
        yield _Step(args["self"])
    elif scaled := scaling(at, node):
        yield _Step(*scaled)
    elif name in ("add", "sub") and is_tensor(args["self"]) and is_tensor(args["other"]):
        alpha = args["alpha"] if variants or args["alpha"] == 1 else None
        if name == "sub" and alpha == 1 and _is_row_maximum(at, args["other"], args["self"]):
            yield _Step(args["self"], subtracts_maximum=True)
        elif isinstance(alpha, int | float) and alpha:
            alpha = alpha if name == "add" else -alpha
            yield _Step(args["self"], mask=Mask(args["other"], node, factor=alpha))
            yield _Step(args["other"], alpha, Mask(args["self"], node))
    elif name in ("masked_fill", "where") and "self" in args:
        kept_first = name == "where" and _fill(at, args["self"], variants) is None
        scores, fill = (args["self"], args.get("value", args.get("other")))
        scores, fill = (fill, scores) if name == "where" and not kept_first else (scores, fill)
        if (filled := _fill(at, fill, variants)) is not None and is_tensor(scores):
            flags = args["condition" if name == "where" else "mask"]
            yield _Step(scores, mask=Mask(flags, node, not kept_first, filled))
    elif variants and _is_reshape(at, node):
        yield _Step(args["self"], reshapes=True)
    elif variants and name in ("mul", "div") and not args.get("rounding_mode"):
        for first, second in (("self", "other"), ("other", "self"))[: 1 + (name == "mul")]:
            scores, scale = args[first], args[second]
            if is_tensor(scores) and is_tensor(scale) and _has_one_column(at.value(scale)):
                yield _Step(scores, multiplier=Multiplier(scale, name == "div", node))


def _has_one_column(value: Tensor) -> bool:
    return all(known(size == 1) for size in value.shape[-1:])


def _fill(at: Cursor, argument: Any, variants: bool) -> float | None:
    filled = call_of(at, argument, "full", "full_like", "new_full") if variants else None
    if filled and at.value(argument).dim() and dtype_of(argument).is_floating_point:
        return number(at, filled["fill_value"])
    return number(at, argument)


def _is_row_maximum(at: Cursor, node: Node, scores: Node) -> bool:
    if args := call_of(at, node, "detach"):
        node = args["self"]
    picked = call_of(at, node, "getitem")
    if picked and picked["arg1"] == 0:
        args = call_of(at, picked["arg0"], "max")
    else:
        args = call_of(at, node, "amax")
    last = at.value(scores).dim() - 1
    along_keys = args and args.get("keepdim") and args["dim"] in (last, [last])
    return bool(args and along_keys and at.graph.source(args["self"]) is at.graph.source(scores))


def steps(at: Cursor, variants: bool) -> dict[Node, _Step | None]:
    """Each node that may hold scores, with its step back towards a matmul, which has none."""
    if (steps, variants) not in at.memo:
        matmuls = (*MATMULS, "baddbmm") if variants else MATMULS
        names = (*_ON_SCORES, *_IN_VARIANTS) if variants else _ON_SCORES
        found = dict.fromkeys(node for name in matmuls for node in at.graph.calls_of(name))
        for node in sorted(node for name in names for node in at.graph.calls_of(name)):
            for step in readings(at, node, variants):
                source = at.graph.source(step.source)
                # A bias may come from a smaller matmul, as relative positions do.
                fits = variants and same_sizes(source, node)
                if source in found and (node not in found or (fits and _is_broadcast(found, node))):
                    found[node] = step._replace(source=source)
        at.memo[steps, variants] = found
    return at.memo[steps, variants]


def _is_broadcast(found: dict[Node, Any], node: Node) -> bool:
    return not (found[node].reshapes or same_sizes(found[node].source, node))


def read_scores(at: Cursor, node: Node, weights: Weights, variants: bool) -> Scores:
    """Walk back from the softmax's input to the matmul."""
    found, other_readers = Scores(), weights.guards
    while True:
        only_user(at, node, variants, besides=other_readers)
        found.chain.append(node)
        step, args = steps(at, variants)[node], at.graph.call(node).args
        if step is None:
            break
        require(
            step.reshapes or same_sizes(step.source, node),
            f"{step.source.name} is broadcast by a larger mask",
        )
        if step.subtracts_maximum:
            require(
                not (found.masks or weights.zeroed)
                and known(at.value(node).shape[-1] == at.value(at.node).shape[-1]),
                f"{node.name} subtracts a maximum that is not the one of the softmax's rows",
            )
        if step.mask is not None:
            found.masks.append(_scaled(at, step.mask, found, variants))
        if step.multiplier is not None:
            found.multipliers.append(step.multiplier)
        found.scale *= step.factor
        node, other_readers = step.source, int(step.subtracts_maximum)
    if at.graph.call(node).name == "baddbmm":
        alpha, beta = (number(at, args[name]) for name in ("alpha", "beta"))
        if not alpha or beta is None:
            refuse(f"{node.name} has an alpha of 0, or an alpha or beta that is not fixed")
        if beta:
            found.masks.append(_scaled(at, Mask(args["self"], node, factor=beta), found, variants))
        found.scale *= alpha
    return Scores(found.chain[::-1], found.scale, found.multipliers[::-1], found.masks[::-1])


def _scaled(at: Cursor, mask: Mask, later: Scores, variants: bool) -> Mask:
    """The mask as the softmax meets it, from before its negations and expansions."""
    require(
        mask.is_bias or not later.multipliers,
        f"a tensor of unknown sign scales the fill of {mask.place.name}",
    )
    tensor, when = mask.tensor, mask.when
    while True:
        tensor = at.graph.source(tensor) if variants else tensor
        negated = call_of(at, tensor, "logical_not", "bitwise_not")
        if when is not None and negated and dtype_of(negated["self"]) == torch.bool:
            tensor, when = negated["self"], not when
        elif variants and (expanded := call_of(at, tensor, "expand")):
            tensor = expanded["self"]
        else:
            break
    factor, fill = mask.factor * later.scale, mask.fill * later.scale
    return Mask(tensor, mask.place, when, fill, factor, tuple(later.multipliers))


def _zeroed_where_nothing_is_seen(scores: Tensor, weights: Tensor) -> Tensor:
    """How ``decompose_sdpa`` spells it."""
    sees_a_key = (scores != -torch.inf).any(-1, keepdim=True)
    return weights.masked_fill(sees_a_key.logical_not(), 0.0)


def _guarded_scores(at: Cursor, node: Node, weights: Node, variants: bool) -> Node | None:
    """The scores, if the node gives zeros to the rows in which all of them are minus infinity."""
    if not variants:
        guard = at.match(_zeroed_where_nothing_is_seen, node)
        return at.graph.source(guard["scores"]) if isinstance(guard, Binding) else None
    for step in readings(at, node, variants):
        if step.mask and not step.mask.is_bias and step.mask.fill == 0:
            flags = _scaled(at, step.mask, Scores(), variants)
            reduction = call_of(at, flags.tensor, "all" if flags.when else "any")
            last = at.value(node).dim() - 1
            if not reduction or not reduction.get("keepdim") or reduction["dim"] != last:
                return None
            flags = _scaled(at, flags._replace(tensor=reduction["self"]), Scores(), variants)
            test = call_of(at, flags.tensor, "eq" if flags.when else "ne")
            if test and number(at, test["other"]) == -math.inf:
                is_on_weights = at.graph.source(step.source) is weights
                return at.graph.source(test["self"]) if is_on_weights else None
    return None


def read_weights(at: Cursor, logits: Node, variants: bool, dead: Container[Node] = ()) -> Weights:
    """Walk on from the softmax to the matmul, past readers that are ``dead``."""
    found = Weights([at.node], at.node, zeroed=at.graph.call(at.node).name == "_safe_softmax")
    while True:
        node = only_user(at, found.chain[-1], variants, dead=dead)
        if (call := at.graph.call(node)).name in MATMULS:
            break
        if _guarded_scores(at, node, found.chain[-1], variants) is logits:
            found.zeroed, found.guards = True, 1
        elif call.name == "dropout" and not found.dropout:
            found.dropout = call.args["p"]
        elif variants and _is_reshape(at, *(run := _run_of_permutes(at, node))):
            node = run[-1]
        else:
            require(call.name == "cast", f"{node.name} changes the weights after the softmax")
        found.chain.append(node)
    found.matmul = node
    return found


def only_user(
    at: Cursor, node: Node, variants: bool, besides: int = 0, dead: Container[Node] = ()
) -> Node:
    users = [user for user in at.graph.users(node) if not variants or _reads(at, user, node)]
    users = [user for user in users if user not in dead]
    if len(users) != 1 + besides:
        names = ", ".join("the graph's output" if u.op == "output" else u.name for u in users)
        refuse(
            f"{node.name} is read by {names or 'nothing'}, and fused attention would not keep it"
        )
    return users[-1]


def _reads(at: Cursor, user: Node, node: Node) -> bool:
    """Whether the user needs the node's values, and not only its shape or dtype."""
    if nodes.op_name(user) in _TAKES_THE_SECONDS_TYPE:
        return at.graph.source(at.graph.call(user).args["self"]) is node
    return not _READS_ONLY_THE_TYPE.fullmatch(nodes.op_name(user))


def obstacle(at: Cursor) -> Node | None:
    """For a softmax between two matmuls, the first node after the earlier one that is not read."""
    if obstacle not in at.memo:
        read, matmuls = steps(at, variants=True), (*MATMULS, "baddbmm", "addmm", "linear")
        first: dict[Node, Node] = {}
        for node in at.graph.graph.nodes:
            sources = [at.graph.source(each) for each in node.all_input_nodes]
            if node in read or at.graph.source(node) is not node:
                continue
            if at.graph.call(node).name in matmuls or any(each in read for each in sources):
                first[node] = node
            elif earlier := [first[each] for each in sources if each in first]:
                first[node] = max(earlier)
        before_a_matmul: set[Node] = set()
        for node in reversed(at.graph.graph.nodes):
            if node in before_a_matmul or at.graph.call(node).name in matmuls:
                before_a_matmul.update(node.all_input_nodes)
        at.memo[obstacle] = {node: first[node] for node in before_a_matmul if node in first}
    return at.memo[obstacle].get(at.node)
