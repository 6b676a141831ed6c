"""Say with flags what an attention call says with a mask or with repeated heads."""

from __future__ import annotations

import functools
import operator
from itertools import filterfalse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import family
from fxsurgery.ops.preconditions import known
from fxsurgery.passes.recognize import masks
from fxsurgery.passes.recognize.bands import Band, read_band
from fxsurgery.passes.recognize.heads import ATTENTIONS, SDPA, as_decode_attention, unrepeated
from fxsurgery.passes.recognize.key_ranges import terms_of
from fxsurgery.passes.recognize.reading import call_if_fit, can_use_triton, dtype_of
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, refuse, rule
from fxsurgery.rewrite.reader import is_idle

_CALLS = (SDPA, ops.attention.overload, ops.structured_attention.overload)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


@rule(root=[SDPA, ops.attention])
def flags_for_mask_and_heads(at: Cursor) -> Proposal | None:
    options = dict(at.args)
    query, key, value = (options.pop(name) for name in ("query", "key", "value"))
    is_sdpa = "attn_mask" in options
    mask = given_mask = options.pop("attn_mask" if is_sdpa else "mask")

    doubt = None
    if mask is not None:
        try:
            means = masks.meaning(at, mask, at.value(query).shape[-2], at.value(key).shape[-2])
        except masks.Unproven as stop:
            doubt = f"the mask {mask.name} is not provably causal or all-true: {stop}"
        else:
            if is_sdpa and means == "causal":
                masks.require_positive(options["scale"])
            mask, options["is_causal"] = None, options["is_causal"] or means == "causal"

    if shared := unrepeated(at, query, key, value):
        key, value = shared
        options |= {"enable_gqa": True} if is_sdpa else {}
    elif mask is given_mask:
        return refuse(doubt) if doubt else None
    return at.replace(_sdpa if is_sdpa else ops.attention, query, key, value, mask, **options)


@rule(root=ATTENTIONS)
def filled_keys(at: Cursor) -> Proposal | None:
    """One query whose mask ends at a position reads no key beyond it."""
    return as_decode_attention(at, only_bounded=True) if can_use_triton(at) else None


@rule(root=ATTENTIONS)
def band_and_padding(at: Cursor) -> Proposal | None:
    """A window becomes a band. In our own operators, so does the causal part of a padded mask."""
    args, is_sdpa = at.args, "attn_mask" in at.args
    query, key, value = args["query"], args["key"], args["value"]
    mask = args["attn_mask" if is_sdpa else "mask"]
    given = Band(args.get("behind"), 0 if args.get("is_causal") else args.get("ahead"))
    band, others = _band_and_others(at, mask, at.value(query).shape[-2], at.value(key).shape[-2])
    shared = unrepeated(at, query, key, value)
    if "cap" in args:
        gains = band != Band() or bool(shared)
    else:  # Flags say the rest, and leave PyTorch its own kernels.
        gains = band not in (Band(), Band(ahead=0)) or (
            band.ahead == 0 and bool(others) and not is_sdpa
        )
    if not gains or args.get("dropout_p") or not can_use_triton(at):
        return None
    options = *(band & given), args["scale"], args.get("cap"), args.get("sinks")
    return at.replace(_in_band, query, *(shared or (key, value)), others, *options, share=True)


def _band_and_others(
    at: Cursor, mask: Node | None, rows: Any, columns: Any
) -> tuple[Band, list[Node]]:
    if mask is None:
        return Band(), []
    if dtype_of(mask) != torch.bool:
        # A finite fill leaves a row that sees nothing the mean of the values, and a band zeros.
        whole = read_band(at, mask, rows, columns) if known(rows <= columns) else None
        return (Band(), [mask]) if whole is None else (whole, [])
    bands = {term: read_band(at, term, rows, columns) for term in terms_of(at, mask)}
    proved = [band for band in bands.values() if band is not None]
    others = [term for term, band in bands.items() if band is None]
    return functools.reduce(operator.and_, proved, Band()), others


def _in_band(query: Tensor, key: Tensor, value: Tensor, terms: list[Tensor], *options: Any) -> Any:
    mask = functools.reduce(operator.and_, terms) if terms else None
    return call_if_fit(ops.structured_attention, query, key, value, mask, *options)


@rule(root=["contiguous", "clone"])
def heads_in_place(at: Cursor) -> Proposal | None:
    """Attention takes any strides but the last, so heads need no copy in another order."""
    x, readers = at.args["self"], list(filterfalse(is_idle, at.node.users))
    value = at.value(x)
    if value.dim() != 4 or at.graph.writes or nodes.dense_order(value) == (0, 1, 2, 3):
        return None
    *steps, last = value.stride()
    # PyTorch's own kernels load 16 bytes at a time.
    in_lines = known(last == 1) and known(value.storage_offset() % 8 == 0)
    in_lines = in_lines and all(known(step > 0) and known(step % 8 == 0) for step in steps)
    is_for_heads = bool(readers) and all(
        each.target in _CALLS and at.node in each.args[:3] for each in readers
    )
    return at.replace(lambda x: x, x) if in_lines and is_for_heads else None


def _turns_of_masks(at: Cursor) -> set[Node]:
    """The permutes because of which a mask's keys do not lie next to each other."""
    if _turns_of_masks not in at.memo:
        calls = (node for op in _CALLS for node in at.graph.calls_of(family(op)))
        given = map(nodes.arguments, calls)
        pending: list[Any] = [args.get("attn_mask", args.get("mask")) for args in given]
        seen, turns = set[Node](), at.memo.setdefault(_turns_of_masks, set())
        while pending:
            node = pending.pop()
            if node in seen or not nodes.is_tensor(node) or not _has_scattered_keys(at.value(node)):
                continue
            seen.add(node)
            if at.graph.call(node).name == "permute":
                turns.add(node)
            else:
                pending += node.all_input_nodes
    return at.memo[_turns_of_masks]


def _has_scattered_keys(mask: Tensor) -> bool:
    return mask.dim() > 1 and known(mask.shape[-1] > 1) and known(mask.stride(-1) > 1)


@rule(root="permute", accuracy="exact")
def mask_by_rows(at: Cursor) -> Proposal | None:
    """Fused attention needs a mask's keys side by side. T5's bias has its heads there."""
    if at.node not in _turns_of_masks(at) or at.graph.writes:
        return None
    return at.replace(
        lambda x, order: x.permute(order).contiguous(),
        at.args["self"],
        at.graph.call(at.node).args["dims"],
    )


@make_pass
def simplify_attention() -> list[Rule]:
    """Turn provable masks into is_causal or a range of keys, and repeated heads into enable_gqa."""
    return [filled_keys, band_and_padding, flags_for_mask_and_heads, heads_in_place, mask_by_rows]
