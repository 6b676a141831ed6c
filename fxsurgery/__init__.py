"""Graph surgery on PyTorch models: see the graph, rewrite it step by step, verify, export."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fxsurgery import adapters, demo, epilogue, ops, passes
from fxsurgery.comparison.comparing import compare
from fxsurgery.comparison.report import Comparison
from fxsurgery.errors import (
    CaptureError,
    ExportError,
    RecipeError,
    RewriteError,
    RuleError,
    SurgeryError,
    SurgeryWarning,
)
from fxsurgery.inspection.builder import GraphBuilder, single_op_builder
from fxsurgery.inspection.diff import Diff, diff
from fxsurgery.inspection.selection import Selection
from fxsurgery.inspection.summary import Summary
from fxsurgery.ir.program import Program
from fxsurgery.ops.registry import TritonKernel, triton_kernel
from fxsurgery.optimize import Optimization
from fxsurgery.recipes.recipe import Recipe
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
    either,
    make_pass,
    maybe_cast,
    maybe_reshape,
    precomputed,
    refuse,
    require,
    rule,
)
from fxsurgery.surgery import Surgery
from fxsurgery.timing.profile import Profile
from fxsurgery.verify.nonfinite import first_nonfinite
from fxsurgery.verify.report import Report, VerificationError
from fxsurgery.verify.verdict import Verdict

if TYPE_CHECKING:
    from fxsurgery.view.picture.drawing import draw
    from fxsurgery.view.workbench.widget import Workbench

__all__ = [
    "Binding",
    "CaptureError",
    "Comparison",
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
    "compare",
    "demo",
    "diff",
    "draw",
    "either",
    "epilogue",
    "first_nonfinite",
    "make_pass",
    "maybe_cast",
    "maybe_reshape",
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
_LAZY = {"draw": "fxsurgery.view.picture.drawing", "Workbench": "fxsurgery.view.workbench.widget"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fxsurgery' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
