"""Graph surgery on PyTorch models: see the graph, rewrite it step by step, verify, export."""

from fxsurgery import ops, passes
from fxsurgery.errors import (
    CaptureError,
    ExportError,
    RewriteError,
    RuleError,
    SurgeryError,
    SurgeryWarning,
)
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import (
    Binding,
    Cursor,
    Found,
    Match,
    Pass,
    Refusal,
    Rule,
    Site,
    Step,
    make_pass,
    precomputed,
    refuse,
    require,
    rule,
)
from fxsurgery.surgery import Surgery

__all__ = [
    "Binding",
    "CaptureError",
    "Cursor",
    "ExportError",
    "Found",
    "Match",
    "Pass",
    "Program",
    "Refusal",
    "RewriteError",
    "Rule",
    "RuleError",
    "Site",
    "Step",
    "Surgery",
    "SurgeryError",
    "SurgeryWarning",
    "make_pass",
    "ops",
    "passes",
    "precomputed",
    "refuse",
    "require",
    "rule",
]
