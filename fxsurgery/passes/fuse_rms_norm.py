"""RMSNorm, with the residual add before it, as one kernel."""

from __future__ import annotations

from fxsurgery import ops
from fxsurgery.passes._norms import read_add_norm, read_norm
from fxsurgery.passes._reading import call_if_fit
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, rule

# A norm without its gain matches too, and gives way to the larger match where there is one.
_ENDINGS = ("mul", "div", "cast", "rms_norm")


@rule(root=[*_ENDINGS, "fxsurgery.rms_norm"])
def add_rms_norm(at: Cursor) -> Proposal | None:
    """RMSNorm of a sum, which stays available as the residual stream."""
    norm = read_add_norm(at, at.node) if at.graph.source(at.node) is at.node else None
    if norm is None:
        return None
    *args, sums = norm
    outputs = [at.node, *sums]
    return at.replace(call_if_fit, ops.add_rms_norm, *args, outputs=outputs, exclusive=True)


@rule(root=_ENDINGS)
def rms_norm(at: Cursor) -> Proposal | None:
    """RMSNorm alone."""
    norm = read_norm(at, at.node) if at.graph.source(at.node) is at.node else None
    return norm and at.replace(call_if_fit, ops.rms_norm, *norm, exclusive=True)


@make_pass
def fuse_rms_norm() -> list[Rule]:
    """Fuse RMSNorm as Llama, Gemma and T5 spell it, with the residual add before it."""
    return [add_rms_norm, rms_norm]
