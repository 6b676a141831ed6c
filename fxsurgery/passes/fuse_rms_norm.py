"""RMSNorm, with the residual add before it, as one kernel."""

from __future__ import annotations

from fxsurgery import ops
from fxsurgery.passes.recognize.norms import NORM_ENDINGS, read_add_norm, read_norm, with_its_sum
from fxsurgery.passes.recognize.reading import call_if_fit, call_of
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, rule


@rule(root=[*NORM_ENDINGS, ops.rms_norm])
def add_rms_norm(at: Cursor) -> Proposal | None:
    """RMSNorm of a sum, which stays available as the residual stream."""
    norm = read_add_norm(at, at.node) if at.graph.source(at.node) is at.node else None
    if norm is None:
        return None
    *args, sums = norm
    outputs = [at.node, *sums]
    return at.replace(call_if_fit, ops.add_rms_norm, *args, outputs=outputs, exclusive=True)


@rule(root=NORM_ENDINGS)
def rms_norm(at: Cursor) -> Proposal | None:
    """RMSNorm alone."""
    norm = read_norm(at, at.node) if at.graph.source(at.node) is at.node else None
    return norm and at.replace(call_if_fit, ops.rms_norm, *norm, exclusive=True)


@rule(root=ops.rms_norm)
def add_reshape_rms_norm(at: Cursor) -> Proposal | None:
    """The sum joins too where the rows are grouped otherwise between the two."""
    is_reshaped = call_of(at, at.args["x"], "reshape")
    return with_its_sum(at, ops.add_rms_norm, *at.args.values()) if is_reshaped else None


@make_pass
def fuse_rms_norm() -> list[list[Rule]]:
    """Fuse RMSNorm as Llama, Gemma and T5 spell it, with the residual add before it."""
    return [[add_rms_norm, rms_norm], [add_reshape_rms_norm]]
