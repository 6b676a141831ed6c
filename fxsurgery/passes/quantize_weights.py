"""Weights are stored as int4, int8 or FP8. Activations keep their precision."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.ops.packing import CODES, Packed
from fxsurgery.passes.recognize.packed import is_dequantised
from fxsurgery.passes.weights import grids
from fxsurgery.passes.weights.choices import Choices, large_weights_read_by, weight_name
from fxsurgery.passes.weights.fitting import WeightFitter
from fxsurgery.passes.weights.grids import Format
from fxsurgery.passes.weights.products import Matrix, Product, is_product, read_product
from fxsurgery.passes.weights.rotation import with_rotated_input
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, refuse, require, rule
from fxsurgery.rewrite.rules import DEFAULT_BUDGET_DB

# Sixteen levels keep about 20 dB of well-behaved weights, and a real layer's output keeps less.
_INT4_BUDGET_DB = 8.0


def _quantised(
    rebuild: Callable[..., Any], matrices: Sequence[Matrix], format: Format, **operands: Any
) -> Any:
    nearest = (grids.traced_nearest(each.upright(each.node), *format) for each in matrices)
    stored = [
        Packed(precomputed(codes, "weight_codes"), precomputed(scales, "weight_scales"))
        for codes, scales in nearest
    ]
    return rebuild(stored, **operands)


def _proposal(at: Cursor, product: Product, format: Format) -> Proposal:
    require(format.to != "fp8" or at.graph.dialect.name != "edge", "the edge dialect has no FP8")
    for matrix in product.matrices:
        name = weight_name(at.program, matrix.node)
        require(not is_dequantised(at, matrix.node), f"{name} is quantised already")
        weight: Tensor = at.graph.constant(matrix.node).detach()
        require(type(weight) is Tensor, f"{name} is a {type(weight).__name__}, no plain tensor")
        require(weight.is_floating_point() and weight.numel(), f"{name} holds no real numbers")
        finite = weight.is_meta or all(math.isfinite(end) for end in weight.aminmax())
        require(finite, f"{name} holds NaN or infinity")
    given = with_rotated_input(product, format.block).rebuild, product.matrices, format
    return at.replace(_quantised, *given, share=format.block is not None, **product.operands)


def quantising_rule(
    name: str, to: str, choices: Choices, fitter: WeightFitter, stacks_only: bool = False
) -> Rule:
    budget_db = _INT4_BUDGET_DB if to == "int4" else DEFAULT_BUDGET_DB

    @rule(root="*", accuracy="lossy", budget_db=budget_db, name=name)
    def quantise(at: Cursor) -> Proposal | None:
        """Store the weights of one product packed."""
        product = read_product(at, at.node, stacks_only)
        format = product and choices.format_of(at, product)
        return _proposal(at, product, format) if product and format and format.to == to else None

    return dataclasses.replace(quantise, fitter=fitter)


@rule(root="*")
def weight_left(at: Cursor) -> None:
    """Says why a large weight stays as it is."""
    if at.graph.is_constant(at.node) or nodes.is_metadata_check(at.node):
        return
    if is_product(at, at.node) and read_product(at, at.node):
        return
    packed = nodes.op_name(at.node).startswith("fxsurgery.packed")
    for weight in () if packed else large_weights_read_by(at):
        name, reader = weight_name(at.program, weight), nodes.op_name(at.node)
        if not any(is_dequantised(at, each) for each in at.node.all_input_nodes):
            refuse(f"{name} stays as it is: {reader} reads it, which is no matrix product")


@make_pass
def quantize_weights(
    to: str | Mapping[str, str] = "int8",
    group: int | str | None = "auto",
    calibration: Any = None,
    skip: str | Sequence[str] = (),
    routers: bool = False,
    rotate: bool = False,
) -> list[Rule]:
    """Store the weights of linears and experts as int4, int8 or FP8. Lossy.

    ``to`` may map names to formats. ``group`` terms share a scale: 32, 64, 128, or None for a
    channel; by default 64 for int4 and a channel otherwise. With ``calibration``, batches as
    ``inputs=`` takes them, GPTQ fits the codes. ``skip`` names modules or weights, as globs.
    ``rotate`` applies a Hadamard transform to weights and inputs: less loss, but more launches.
    """
    choices = Choices(to, group, skip, routers, rotate)
    fitter = WeightFitter(choices, calibration)
    used = [each for each in CODES if any(each == f.to for f in choices.formats.values())]
    return [*(quantising_rule(f"to_{each}", each, choices, fitter) for each in used), weight_left]
