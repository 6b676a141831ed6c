"""For each operator: what a rank needs of the operands to compute its part of the result.

One definition serves the plan, which reads the needs, and the builder, which makes the call.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import fx
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import canonical, family
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.placement import REPLICATED, Indices, Placement
from fxsurgery.parallel.matmuls import (
    PACKED_LINEAR,
    SUMMED,
    Labels,
    Slot,
    operand,
    read_matmul,
    trailing,
)
from fxsurgery.parallel.needs import Call, Indivisible, Need, Obstacle
from fxsurgery.parallel.positions import common_bounds, in_packed, sources_of_repeats, traced_back

aten = torch.ops.aten
_SPLITS = ("split", "split_with_sizes", "chunk")
_ALIGNMENT = 16  # Of the rows of a grouped matmul, in bytes.


Rule = Callable[[Node, Placement], Call]
_RULES: dict[str, Rule] = {}


def local_call(node: Node, wanted: Placement) -> Call:
    """The call that gives the ``wanted`` part of a node's value. Raises ``Obstacle``."""
    if selection := selected(node):
        source, axis, picked = selection
        everyone = numpy.arange(len(picked), dtype=numpy.int64)[None]
        positions = {**wanted, axis: wanted.get(axis, everyone) * picked.step + picked.start}
        return Call(None, (Need(source, Placement(positions)),), {})
    if not wanted:
        return _call(node)
    op = nodes.operator_of(node)
    if nodes.is_functionalised(node) or nodes.has_effect(node):
        raise Obstacle(f"{describe(node)} has an effect, so every rank runs it whole")
    if read_matmul(node):
        return _matmul(node, wanted)
    if rule := _RULES.get(family(op)):
        return rule(node, wanted)
    if torch.Tag.pointwise in getattr(op, "tags", ()) and nodes.is_aten(node):
        return _elementwise(node, wanted)
    advice = ". Apply tensor_parallel before the passes that fuse" * bool(custom_op_of(node))
    raise Obstacle(f"it is not known how {describe(node)} splits{advice}")


def row_call(node: Node, width: int, ranks: int) -> Call:
    """A rank's term of a matmul's sum, without the bias. Raises ``Obstacle``."""
    matmul, named = read_matmul(node), nodes.arguments(node)
    assert matmul is not None
    if width % ranks:
        raise Indivisible(f"its {width} input features do not divide among {ranks} ranks")
    if named.get("alpha", 1) != 1 or named.get("beta", 1) != 1:
        raise Obstacle("it scales its terms with alpha or beta")
    _check_alignment(node, width // ranks)
    wanted = {SUMMED: Placement.even(0, width, ranks)[0]}
    needs = {slot: _need(node, slot, matmul.labels[slot], wanted) for slot in matmul.factors}
    if nodes.op_name(node) == PACKED_LINEAR:
        packed = _packed(node, needs["codes"].placement or REPLICATED)
        return _call(node, {**needs, **packed, "bias": None})
    if matmul.bias is None:
        return _call(node, needs)
    plain = {"linear": aten.linear, "addmm": aten.mm, "baddbmm": aten.bmm}[nodes.op_name(node)]
    return Call(plain.default, tuple(needs.values()), {})


def selected(node: Node) -> tuple[Node, int, range] | None:
    """For a slice or one result of a split with fixed bounds: the operand, axis and positions."""
    source: Any
    if node.target is operator.getitem and is_fixed_split(split := node.all_input_nodes[0]):
        source, axis = split.args[0], canonical(split).args["dim"]
        place: Any = node.args[1]
        sizes = [part.shape[axis] for part in nodes.value_of(split)]
        return source, axis, range(sum(sizes[:place]), sum(sizes[:place]) + sizes[place])
    if node.target is not aten.slice.Tensor:
        return None
    named = nodes.arguments(node)
    source, bounds = named["self"], (named["start"], named["end"], named["step"])
    size = nodes.value_of(source).shape[named["dim"]]
    if not all(isinstance(each, int | None) for each in (size, *bounds)):
        return None
    picked = range(size)[slice(*bounds)]
    return (source, named["dim"] % _rank(source), picked) if picked else None


def is_fixed_split(node: Node) -> bool:
    if nodes.op_name(node) not in _SPLITS or len(node.all_input_nodes) > 1:
        return False
    sizes = (part.shape[nodes.arguments(node)["dim"]] for part in nodes.value_of(node))
    only_picked = all(user.target is operator.getitem for user in node.users)
    return only_picked and all(isinstance(size, int) and size for size in sizes)


# ---------------------------------------------------------------------------- making a call


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(" ".join(names).split(), rule))
        return rule

    return register


def describe(node: Node) -> str:
    return f"{node.name} ({nodes.op_name(node)})"


def _shape(node: Any) -> Sequence[Any]:
    value = nodes.value_of(node)
    shape: Sequence[Any] = (value[0] if isinstance(value, tuple | list) else value).shape
    return shape


def _rank(node: Any) -> int:
    return len(_shape(node))


def _unread(node: Node) -> str | None:
    """The argument of which the call reads no value and no fixed size."""
    name = nodes.op_name(node)
    if name in ("type_as", "to"):
        return "other"
    return (
        "self" if name == "sym_size" or re.fullmatch(r"new_(zeros|ones|full|empty)", name) else None
    )


def _call(node: Node, changed: Mapping[Slot, Any] = {}) -> Call:
    """The node's own call with some arguments changed. The others are needed whole."""
    named = nodes.arguments(node)
    if (name := _unread(node)) and nodes.is_tensor(named.get(name)):
        changed = {**changed, name: Need(named[name], None)}
    args, kwargs, names = list(node.args), dict(node.kwargs), list(named)
    for slot, value in changed.items():
        if not isinstance(slot, str):
            slot, value = (
                slot[0],
                [changed.get((slot[0], i), x) for i, x in enumerate(named[slot[0]])],
            )
        if names.index(slot) < len(args):
            args[names.index(slot)] = value
        else:
            kwargs[slot] = value
    whole: Any = functools.partial(Need, placement=REPLICATED)
    return Call(node.target, *fx.map_arg((tuple(args), kwargs), whole))


def _tensors(node: Node) -> list[Slot]:
    found: list[Slot] = []
    for name, value in nodes.arguments(node).items():
        if isinstance(value, list | tuple):
            found += [(name, index) for index, each in enumerate(value) if nodes.is_tensor(each)]
        elif nodes.is_tensor(value) and name != _unread(node):
            found.append(name)
    return found


def _need(node: Node, slot: Slot, labels: Labels, wanted: Mapping[Any, Indices]) -> Need:
    source, axes = operand(node, slot), {}
    for axis, (label, size) in enumerate(
        zip(labels, nodes.shape_of(nodes.value_of(source)), strict=True)
    ):
        if label in wanted and size != 1:
            if not isinstance(size, int) or (
                isinstance(label, int) and size != _shape(node)[label]
            ):
                raise Obstacle(f"{describe(node)} takes another size than it gives on axis {label}")
            axes[axis] = wanted[label]
    return Need(source, Placement(axes))


def _labelled(
    node: Node,
    wanted: Placement,
    labels: Mapping[Slot, Labels],
    whole: Collection[int] = (),
    **literals: Any,
) -> Call:
    """``labels`` has, for each axis of an operand, the result's axis that it becomes."""
    for axis in wanted.keys() & set(whole):
        raise Obstacle(f"{describe(node)} works across axis {axis}, which would be split")
    needs = {slot: _need(node, slot, own, wanted) for slot, own in labels.items()}
    return _call(node, dict([*needs.items(), *literals.items()]))


def _broadcast(
    node: Node, wanted: Placement, whole: Collection[int] = (), only: Collection[Slot] = ()
) -> Call:
    rank = _rank(node)
    labels = {slot: trailing(_rank(operand(node, slot)), rank) for slot in only or _tensors(node)}
    return _labelled(node, wanted, labels, [axis % rank for axis in whole])


def _axes(node: Node, rank: int) -> list[int]:
    """Those that ``dim`` names; all where it names none."""
    given = nodes.arguments(node).get("dim")
    given = [given] if isinstance(given, int) else given or range(rank)
    return [axis % max(rank, 1) for axis in given]


def _first(node: Node) -> Slot:
    return next(iter(nodes.arguments(node)))


def _sizes(given: Sequence[Any], wanted: Placement, offset: int = 0) -> list[Any]:
    """A shape argument, whose first entry is the result's axis ``offset``."""
    local = {axis - offset: indices.shape[1] for axis, indices in wanted.items()}
    return [size if size == -1 else local.get(axis, size) for axis, size in enumerate(given)]


# -------------------------------------------------------------------------------- the rules


@_rule("cast copy assign detach dropout where masked_fill fill floor_divide")
@_rule("gelu silu relu relu6 leaky_relu mish softplus hardswish hardsigmoid hardtanh elu selu")
@_rule("zeros_like ones_like full_like empty_like bitwise_and bitwise_or rsub clamp pow")
def _elementwise(node: Node, wanted: Placement) -> Call:
    return _broadcast(node, wanted)


@_rule("getitem")
def _one_result(node: Node, wanted: Placement) -> Call:
    results = nodes.value_of(source := node.all_input_nodes[0])
    if not all(isinstance(x, torch.Tensor) and x.dim() == _rank(node) for x in results):
        raise Obstacle(f"it is not known how {describe(source)} splits")
    return Call(node.target, (Need(source, wanted), node.args[1]), {})


@_rule("softmax log_softmax _log_softmax _safe_softmax cumsum cumprod topk sort glu")
@_rule("slice narrow slice_scatter", *_SPLITS)
def _along_one_axis(node: Node, wanted: Placement) -> Call:
    return _broadcast(node, wanted, _axes(node, _rank(node)))


@_rule("cat")
def _cat(node: Node, wanted: Placement) -> Call:
    joined = [slot for slot in _tensors(node) if _rank(operand(node, slot)) == _rank(node)]
    return _broadcast(node, wanted, _axes(node, _rank(node)), joined)


@_rule("index_copy index_add index_fill index_select")
def _by_positions(node: Node, wanted: Placement) -> Call:
    values = [slot for slot in _tensors(node) if slot != "index"]
    return _broadcast(node, wanted, _axes(node, _rank(node)), values)


@_rule("triu tril")
def _of_matrices(node: Node, wanted: Placement) -> Call:
    return _broadcast(node, wanted, (-2, -1))


@_rule("layer_norm native_layer_norm rms_norm")
def _norm(node: Node, wanted: Placement) -> Call:
    return _broadcast(node, wanted, range(-len(nodes.arguments(node)["normalized_shape"]), 0))


@_rule("pad constant_pad_nd")
def _pad(node: Node, wanted: Placement) -> Call:
    padded = [-1 - place // 2 for place, n in enumerate(nodes.arguments(node)["pad"]) if n != 0]
    return _broadcast(node, wanted, padded)


@_rule("flip roll")
def _moved(node: Node, wanted: Placement) -> Call:
    return _broadcast(node, wanted, nodes.arguments(node)["dims"] or range(_rank(node)))


@_rule("mean sum prod amax amin max min var std var_mean logsumexp linalg_vector_norm any all")
@_rule("select unbind")
def _reduction(node: Node, wanted: Placement) -> Call:
    if "other" in nodes.arguments(node):
        return _broadcast(node, wanted)
    rank = _rank(node.args[0])
    gone = _axes(node, rank)
    if _rank(node) == rank:
        return _broadcast(node, wanted, gone)
    kept = itertools.count()
    labels = tuple(None if axis in gone else next(kept) for axis in range(rank))
    return _labelled(node, wanted, {_first(node): labels})


@_rule("stack")
def _stack(node: Node, wanted: Placement) -> Call:
    new = _axes(node, _rank(node))
    labels = tuple(axis for axis in range(_rank(node)) if axis not in new)
    return _labelled(node, wanted, dict.fromkeys(_tensors(node), labels), new)


@_rule("permute")
def _permute(node: Node, wanted: Placement) -> Call:
    order = canonical(node).args["dims"]
    return _labelled(node, wanted, {_first(node): tuple(map(order.index, range(len(order))))})


@_rule("expand")
def _expand(node: Node, wanted: Placement) -> Call:
    named = nodes.arguments(node)
    if "size" not in named:
        return _broadcast(node, wanted)
    labels: dict[Slot, Labels] = {"self": trailing(_rank(named["self"]), _rank(node))}
    return _labelled(node, wanted, labels, size=_sizes(named["size"], wanted))


@_rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def _filled(node: Node, wanted: Placement) -> Call:
    return _call(node, {"size": _sizes(nodes.arguments(node)["size"], wanted)})


@_rule("embedding")
def _embedding(node: Node, wanted: Placement) -> Call:
    last = _rank(node) - 1
    return _labelled(node, wanted, {"weight": (None, last), "indices": tuple(range(last))})


@_rule("index index_put")
def _indexed(node: Node, wanted: Placement) -> Call:
    """Axes before the first index and after the last pass through."""
    named, rank = nodes.arguments(node), _rank(node)
    places = [place for place, each in enumerate(named["indices"]) if each is not None]
    indices = [nodes.value_of(named["indices"][place]) for place in places]
    adjacent = places[-1] - places[0] == len(places) - 1
    if not adjacent or any(each.dtype in (torch.bool, torch.uint8) for each in indices):
        raise Obstacle(f"it is not known how {describe(node)} splits with such indices")
    before, after = places[0], _rank(named["self"]) - places[-1] - 1

    def around(middle: int) -> Labels:
        return (*range(before), *[None] * middle, *trailing(after, rank))

    labels: dict[Slot, Labels] = {"self": around(len(places))}
    if "values" in named:
        picked = around(max(each.dim() for each in indices))
        if _rank(named["values"]) > len(picked):
            raise Obstacle(f"it is not known how {describe(node)} splits with such values")
        labels["values"] = picked[len(picked) - _rank(named["values"]) :]
    return _labelled(node, wanted, labels, range(before, rank - after))


@_rule("conv1d conv2d")
def _depthwise(node: Node, wanted: Placement) -> Call:
    named, rank = nodes.arguments(node), _rank(node)
    channels = _shape(node)[1], _shape(named["input"])[1]
    if rank != _rank(named["weight"]) or channels != (named["groups"],) * 2 or 1 not in wanted:
        raise Obstacle(f"{describe(node)} mixes the channels, which would be split")
    rest = [None] * (rank - 2)
    labels: dict[Slot, Labels] = {"input": (0, 1, *rest), "weight": (1, None, *rest)}
    labels.update({} if named["bias"] is None else {"bias": (1,)})
    return _labelled(node, wanted, labels, range(2, rank), groups=wanted[1].shape[1])


@_rule("fxsurgery.dequantize")
def _dequantize(node: Node, wanted: Placement) -> Call:
    return _call(node, {**_packed(node, wanted), "width": wanted.shape(_shape(node))[-1]})


def _packed(node: Node, wanted: Placement) -> dict[Slot, Any]:
    parts = [operand(node, name) for name in ("codes", "scales")]
    codes, scales = map(Need, parts, in_packed(wanted, *map(nodes.value_of, parts)))
    return {"codes": codes, "scales": scales}


def _matmul(node: Node, wanted: Placement) -> Call:
    matmul = read_matmul(node)
    assert matmul is not None
    for indices in wanted.values():
        _check_alignment(node, indices.shape[1])
    return _labelled(node, wanted, matmul.labels, matmul.whole)


def _check_alignment(node: Node, count: int) -> None:
    if nodes.op_name(node) == "_grouped_mm" and count * nodes.value_of(node).itemsize % _ALIGNMENT:
        raise Indivisible(
            f"a rank would have {count} features of each expert, and {describe(node)} needs rows "
            f"of a multiple of {_ALIGNMENT} bytes"
        )


@_rule("scaled_dot_product_attention")
def _attention(node: Node, wanted: Placement) -> Call:
    named, rank = nodes.arguments(node), _rank(node)
    heads = rank - 3
    if wanted.keys() - range(rank - 2):
        count, ranks = _shape(node)[heads] if rank > 2 else 1, len(next(iter(wanted.values())))
        raise Indivisible(f"{count} attention heads do not divide among {ranks} ranks")
    needs: dict[Slot, Need] = {}
    for slot in _tensors(node):
        source = operand(node, slot)
        labels = trailing(_rank(source), rank)
        is_grouped = slot in ("key", "value") and named["enable_gqa"] and heads in wanted
        others = {axis: each for axis, each in wanted.items() if axis != heads or not is_grouped}
        needs[slot] = _need(node, slot, labels, others)
        if is_grouped:
            own = sources_of_repeats(wanted[heads], _shape(node)[heads], _shape(source)[-3])
            axes = {**(needs[slot].placement or {}), labels.index(heads): own}
            needs[slot] = Need(source, Placement(axes))
    return _call(node, needs)


@_rule("repeat_interleave")
def _repeated(node: Node, wanted: Placement) -> Call:
    named = nodes.arguments(node)
    if not isinstance(named["repeats"], int) or named.get("dim") is None:
        raise Obstacle(f"it is not known how {describe(node)} splits with such repeats")
    if (axis := named["dim"] % _rank(node)) not in wanted:
        return _broadcast(node, wanted)
    own = sources_of_repeats(wanted[axis], _shape(node)[axis], _shape(named["self"])[axis])
    need = Need(named["self"], Placement({**wanted, axis: own}))
    repeats = wanted[axis].shape[1] // own.shape[1]
    return Call(node.target, (need, repeats, axis), {})


@_rule("reshape")
def _reshape(node: Node, wanted: Placement) -> Call:
    """Each stretch of axes that the reshape merges or splits is followed position by position."""
    named, name = nodes.arguments(node), nodes.op_name(node)
    old, new = (nodes.shape_of(nodes.value_of(each)) for each in (named["self"], node))
    axes: dict[int, Indices] = {}
    for (start, first), (end, last) in itertools.pairwise(common_bounds(old, new)):
        if wanted.keys().isdisjoint(range(first, last)):
            continue
        if not all(isinstance(size, int) and size for size in (*old[start:end], *new[first:last])):
            raise Obstacle(
                f"{describe(node)} merges the axis that would be split with a dynamic one"
            )
        stretch = traced_back(wanted, first, new[first:last], old[start:end])
        axes |= {start + axis: indices for axis, indices in stretch.items()}
    need = Need(named["self"], Placement(axes))
    if name in ("flatten", "unsqueeze"):
        return _call(node, {"self": need})
    if name == "squeeze":  # Of a rank's part, it might take away more.
        if canonical(node).name != "reshape":
            raise Obstacle(f"{describe(node)} takes away an axis of a dynamic size")
        gone = [axis for axis in _axes(node, len(old)) if old[axis] == 1]
        return Call(aten.squeeze.dims, (need, gone), {})
    if name == "unflatten":
        sizes = _sizes(named["sizes"], wanted, named["dim"] % len(old))
        return _call(node, {"self": need, "sizes": sizes})
    if "other" in named:
        return _call(node, {"self": need, "other": Need(named["other"], wanted)})
    shape = "shape" if "shape" in named else "size"
    return _call(node, {"self": need, shape: _sizes(named[shape], wanted)})
