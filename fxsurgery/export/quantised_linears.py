"""Which of a model's ``nn.Linear`` modules the steps have quantised, and to what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxsurgery import ops
from fxsurgery.errors import ExportError
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ops.packing import CODES, Packed, terms_in
from fxsurgery.passes.weights.products import read_product
from fxsurgery.rewrite import Cursor, Site, Step
from fxsurgery.rewrite.rules import Scope

WAY_OUT = "Undo or skip that, or save a .pt2, which holds every step."
_Linears = Mapping[bytes, Mapping[str, Tensor]]  # Weights by their first row and their module.


class Scheme(NamedTuple):
    to: str
    group: int | None
    fp8_activations: bool


class Quantised(NamedTuple):
    packed: Packed
    scheme: Scheme


def quantised_linears(model: Any, steps: Sequence[Step], final: Bundle) -> dict[str, Quantised]:
    """By module. Raises if a lossy site is anything else."""
    linears: dict[bytes, dict[str, Tensor]] = defaultdict(dict)
    for name, module in model.named_modules():
        if type(module) is nn.Linear and module.weight.numel() and not module.weight.is_meta:
            linears[_first_row(module.weight)][name] = module.weight
    found: dict[str, Quantised] = {}
    for part in (part for step in steps for part in step.parts):
        for site in (each for each in part.sites if each.accuracy == "lossy"):
            for weight, each in _matrices(part, site):
                found.update(_owners(weight, each, site, linears))
    _require_one_form({model.get_submodule(name).weight.data_ptr(): name for name in found}, final)
    return found


def _first_row(weight: Tensor) -> bytes:
    return weight[0].detach().contiguous().view(torch.uint8).cpu().numpy().tobytes()


def _stored(part: Step, site: Site) -> tuple[list[Packed], bool]:
    """The site's new weights, and whether its activations are FP8 too."""
    assert site.match is not None
    calls = {custom_op_of(node): nodes.arguments(node) for node in site.after.nodes}
    if site.match.rule.name == "linear_to_fp8" and (named := calls.get(ops.scaled_linear)):
        if named["scale"].op == "placeholder":
            raise _cannot(site, "its activations have a static scale")
        codes, scales = (
            part.after.weights[named[k].name] for k in ("weight_codes", "weight_scale")
        )
        return [Packed(codes, scales[:, None, None])], True
    if site.match.rule.fitter is None:
        raise _cannot(site, "it holds quantised weights alone")
    if ops.hadamard in calls:
        raise _cannot(site, "its input is rotated")
    if not (named := calls.get(ops.packed_linear) or calls.get(ops.packed_epilogue)):
        raise _cannot(
            site,
            "its weight is a batch of matrices, such as a stack of experts or a table that is "
            "computed from weights, and not that of an nn.Linear",
        )
    both = (nodes.operands([named[key]], {}) for key in ("codes", "scales"))
    return list(map(Packed, *([part.after.weights[n.name] for n in each] for each in both))), False


def _matrices(part: Step, site: Site) -> Iterator[tuple[Tensor, Quantised]]:
    """Each weight of the site as it was, and as it is."""
    stored, fp8_activations = _stored(part, site)
    assert site.match is not None
    at = Cursor(site.root, Scope(site.match._reader, part.before))
    product = read_product(at, site.root)
    assert product is not None
    for matrix, packed in zip(product.matrices, stored, strict=True):
        weight, groups = matrix.upright(at.graph.constant(matrix.node)), packed.scales.shape[1]
        group = None if groups == 1 else terms_in(packed.codes) // groups
        if group and weight.shape[1] % group:
            raise _cannot(site, f"groups of {group} do not divide its width, {weight.shape[1]}")
        to = next(name for name, dtype in CODES.items() if dtype == packed.codes.dtype)
        yield weight, Quantised(packed, Scheme(to, group, fp8_activations))


def _owners(
    weight: Tensor, quantised: Quantised, site: Site, linears: _Linears
) -> Iterator[tuple[str, Quantised]]:
    """The modules whose weights lie one under another in this one, which may be a merged one."""
    start = 0
    while start < len(weight):
        alike = linears[_first_row(weight[start:])]
        names = [n for n, own in alike.items() if torch.equal(own, weight[start:][: len(own)])]
        inside = [name for name in names if nodes.is_within(name, site.module.partition("@")[0])]
        if len(names := inside or names) != 1:
            raise _cannot(site, "its weight is not that of one nn.Linear of the model")
        end = start + len(alike[names[0]])
        own = Packed(*(part[start:end] for part in quantised.packed))
        yield names[0], quantised._replace(packed=own)
        start = end


def _cannot(site: Site, why: str) -> ExportError:
    return ExportError(f"A checkpoint cannot express {site}: {why}. {WAY_OUT}")


def _require_one_form(owners: Mapping[int, str], final: Bundle) -> None:
    """``owners`` are the quantised modules, by their old weights' addresses."""
    for program in final.values():
        for key, weight in program.constants.items():
            if not isinstance(weight, Tensor) or weight.data_ptr() not in owners:
                continue
            for reader in (r for view in nodes.views_of(program.nodes[key]) for r in view.users):
                is_view = nodes.aliased_input(reader) or nodes.is_metadata_check(reader)
                if not is_view and nodes.op_name(reader) != "embedding":
                    raise ExportError(
                        "A checkpoint has one form of each weight, but "
                        f"{owners[weight.data_ptr()]} is quantised in one place and not at "
                        f"{reader.name} of {program.title}. Quantise it everywhere, or save a .pt2."
                    )
