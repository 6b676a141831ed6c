"""Graph surgery on PyTorch models: see the graph, rewrite it step by step, verify, export."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxsurgery import demo, epilogue, ops, passes
from fxsurgery.errors import (
    CaptureError,
    ExportError,
    RecipeError,
    RewriteError,
    RuleError,
    SurgeryError,
    SurgeryWarning,
)
from fxsurgery.export import adapters
from fxsurgery.export.recipe import Recipe
from fxsurgery.ir.builder import GraphBuilder, single_op_builder
from fxsurgery.ir.diff import Diff, diff
from fxsurgery.ir.program import Program
from fxsurgery.ir.query import Selection
from fxsurgery.ir.summary import Summary
from fxsurgery.measure.nonfinite import first_nonfinite
from fxsurgery.measure.optimize import Optimization
from fxsurgery.measure.profile import Profile
from fxsurgery.measure.report import Report, VerificationError
from fxsurgery.measure.verdict import Verdict
from fxsurgery.ops.registry import TritonKernel, triton_kernel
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

if TYPE_CHECKING:
    from fxsurgery.view.drawing import draw
    from fxsurgery.view.workbench import Workbench

__all__ = [
    "Binding",
    "CaptureError",
    "Cursor",
    "Diff",
    "ExportError",
    "Found",
    "GraphBuilder",
    "Match",
    "Optimization",
    "Pass",
    "Profile",
    "Program",
    "Recipe",
    "RecipeError",
    "Refusal",
    "Report",
    "RewriteError",
    "Rule",
    "RuleError",
    "Selection",
    "Site",
    "Step",
    "Summary",
    "Surgery",
    "SurgeryError",
    "SurgeryWarning",
    "TritonKernel",
    "Verdict",
    "VerificationError",
    "Workbench",
    "adapters",
    "demo",
    "diff",
    "draw",
    "epilogue",
    "first_nonfinite",
    "make_pass",
    "ops",
    "passes",
    "precomputed",
    "refuse",
    "require",
    "rule",
    "single_op_builder",
    "triton_kernel",
]

# Drawing needs packages that a GPU server may lack, so it loads on first use.
_LAZY = {"draw": "fxsurgery.view.drawing", "Workbench": "fxsurgery.view.workbench"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fxsurgery' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
