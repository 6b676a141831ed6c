"""What follows a matrix product joins its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery import ops
from fxsurgery.epilogue.fx_reader import Fusion, Size
from fxsurgery.errors import RuleError
from fxsurgery.ops.epilogue import BACKENDS
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.convolutions import convolution_rules
from fxsurgery.passes.recognize.epilogues import (
    MATMULS,
    Captures,
    inputs_of,
    operands,
    shaped,
    survey,
)
from fxsurgery.passes.recognize.packed import is_dequantised, multiplied
from fxsurgery.passes.recognize.reading import call_if_fit
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, refuse, require, rule


def fused(
    x: Tensor,
    weights: Sequence[tuple[Any, bool]],
    captures: Captures,
    epilogue: str,
    outputs: Sequence[Sequence[Size]],
    backend: str,
    fast_accum: bool,
    may_store: bool,
) -> list[Tensor]:
    matrices = [weight.t() if transposed else weight for weight, transposed in weights]
    weight = matrices[0]
    if isinstance(weight, Packed):
        require(backend != "cutedsl", "the weight is packed, which only the Triton kernel reads")
        return shaped(x, multiplied(x, matrices, inputs_of(x, captures), epilogue), outputs)
    if len(matrices) == 2:
        weight = precomputed(torch.cat(matrices), "gated_weight")
    elif may_store and backend != "triton" and weight.itemsize == 2 and weight.stride(1) != 1:
        weight = precomputed(weight, "transposed_weight")  # GPT-2's, for CuTeDSL
    arguments = (x, weight, inputs_of(x, captures), epilogue, backend, fast_accum)
    return shaped(x, call_if_fit(ops.linear_epilogue, *arguments), outputs)


@rule(root="*")
def end_of_epilogue(at: Cursor) -> None:
    """Says why an epilogue ends before a node."""
    if reason := survey(at)[1].get(at.node):
        refuse(reason)


@make_pass
def fuse_epilogue(backend: str = "auto", convolutions: bool = False) -> list[Rule]:
    """Fuse the pointwise work after each matrix product into it, gated activations included.

    ``backend`` is ``"triton"``, ``"cutedsl"``, or ``"auto"`` for the faster of those that can run.
    A channels-last convolution of size 1 is a product. With ``convolutions``, the others are
    taken too, and all give channels-last results.
    """
    if backend not in BACKENDS:
        raise RuleError(f"backend={backend!r} must be one of {', '.join(map(repr, BACKENDS))}.")
    if not isinstance(convolutions, bool):
        raise RuleError(f"convolutions={convolutions!r} must be True or False.")

    @rule(root=MATMULS)
    def linear_epilogue(at: Cursor) -> Proposal | None:
        """A product and the largest pointwise region after it."""
        fusion = survey(at)[0].get(at.node)
        if not isinstance(fusion, Fusion):
            return None if fusion is None else refuse(fusion)
        first = fusion.seeds[0].matmul
        may_store = at.graph.weights is not None and at.graph.is_constant(first.weight)
        may_store = may_store and not is_dequantised(at, first.weight)
        options = backend, first.fast_accum, may_store
        return at.replace(fused, *operands(fusion), *options, outputs=list(fusion.stored))

    return [linear_epilogue, *convolution_rules(backend, convolutions), end_of_epilogue]
