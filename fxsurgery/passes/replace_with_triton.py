"""Operators become Triton kernels: ours, and those that users have registered."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxsurgery import ops
from fxsurgery.errors import RuleError
from fxsurgery.ops import registry
from fxsurgery.passes.recognize.gates import read_gate
from fxsurgery.passes.recognize.norms import read_norm, require_last_axis
from fxsurgery.passes.recognize.reading import call_if_fit, results
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, require, rule

aten = torch.ops.aten


@rule(root=aten.scaled_dot_product_attention.default)
def attention(at: Cursor) -> Proposal:
    """Flash attention."""
    dropout = at.args["dropout_p"]
    require(dropout == 0, f"dropout_p is {dropout}, and the kernel has no dropout")
    names = ("query", "key", "value", "attn_mask", "is_causal", "scale")
    return at.replace(call_if_fit, ops.attention, *map(at.args.get, names))


@rule(root=aten.rms_norm.default)
def rms_norm(at: Cursor) -> Proposal | None:
    """PyTorch's own RMSNorm operator."""
    norm = read_norm(at, at.node)
    return norm and at.replace(call_if_fit, ops.rms_norm, *norm)


@rule(root=[aten.layer_norm.default, aten.native_layer_norm.default])
def layer_norm(at: Cursor) -> Proposal:
    """LayerNorm over the last axis."""
    require_last_axis(at.args)
    outputs = [at.node]
    if isinstance(at.value(at.node), tuple | list):  # Lowered, it returns its statistics too.
        used = any(node.users for index in (1, 2) for node in results(at.node, index))
        require(not used, "its mean or variance is used, and the kernel does not give them")
        outputs = results(at.node, 0)
    args = map(at.args.get, ("input", "weight", "bias", "eps"))
    return at.replace(call_if_fit, ops.layer_norm, *args, outputs=outputs)


@rule(root=aten.mul.Tensor)
def gated(at: Cursor) -> Proposal | None:
    """SwiGLU and GeGLU."""
    gate = read_gate(at, at.node)
    return gate and at.replace(call_if_fit, ops.gated, *gate, exclusive=True)


@make_pass
def replace_with_triton(only: str | Sequence[str] | None = None) -> list[Rule]:
    """Put Triton kernels in place of attention, norms and gated activations.

    Kernels added with ``fxs.triton_kernel`` come first. ``only`` names the entries to use.
    """
    rules = [*registry.registered(), attention, rms_norm, layer_norm, gated]
    if only is None:
        return rules
    names = dict.fromkeys(each.name for each in rules)
    wanted = list(only) if isinstance(only, list | tuple) else [only]
    if not wanted or not all(isinstance(name, str) and name in names for name in wanted):
        raise RuleError(f"only={only!r} must name some of these kernels: {', '.join(names)}.")
    return [each for each in rules if each.name in wanted]
