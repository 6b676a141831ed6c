"""The stages of torch.compile that the adapters use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import compiler_shims, nodes, shims
from fxsurgery.ir.dialect import Dialect
from fxsurgery.ir.lock import tracing_lock

GraphPass = Callable[[fx.Graph], None]

_GRAD_SWITCH = "_set_grad_enabled"


def inductor_dialect() -> Dialect:
    """The operators of a post-grad graph: what Inductor's own decompositions leave."""
    table = compiler_shims.inductor_decompositions()
    return Dialect(
        "inductor",
        lowered=True,
        decomposition=lambda op: table.get(op) or shims.composite_decomposition(op),
    )


@tracing_lock()
def traced_to_aten(graph_module: GraphModule, inputs: Sequence[Any]) -> GraphModule | None:
    """Dynamo's graph in the operators that export keeps; None if rules must wait for lowering."""
    # Tracing would lose a custom backward, and autocast would recast the replacements.
    if compiler_shims.is_autocasting() or any(
        isinstance(node.target, shims.HigherOrderOperator) or "autocast" in nodes.op_name(node)
        for node in graph_module.graph.nodes
    ):
        return None
    if _switches_gradients(graph_module.graph):
        return None
    traced = compiler_shims.retrace_dynamo_graph(graph_module, inputs)
    for idle in [node for node in traced.graph.nodes if nodes.op_name(node) == _GRAD_SWITCH]:
        traced.graph.erase_node(idle)
    traced.graph.set_codegen(fx.CodeGen())
    traced.recompile()
    # Patterns meet a mutating custom op only in its functionalised form.
    written = filter(nodes.writes, traced.graph.nodes)
    return None if any(nodes.operator_of(n).namespace != "aten" for n in written) else traced


def _switches_gradients(graph: fx.Graph) -> bool:
    """Whether ``no_grad`` or its like has an effect, which a match across its edge would move."""
    usual = now = torch.is_grad_enabled()
    for node in graph.nodes:
        if nodes.op_name(node) == _GRAD_SWITCH:
            now = bool(node.args[0])
        elif "inference_mode" in nodes.op_name(node):
            return True
        elif now != usual:
            read = shims.pytree.tree_leaves(
                [n.meta.get("example_value") for n in node.all_input_nodes]
            )
            if any(getattr(value, "requires_grad", False) for value in read):
                return True
    return now != usual


def with_inductor(
    graph_module: GraphModule,
    inputs: Sequence[Any],
    post_grad: GraphPass | None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    overrides = {**compiler_shims.inductor_mode_settings(mode), **(options or {})}
    if post_grad is not None:
        hooks = ("post_grad_custom_pre_pass", "post_grad_custom_post_pass")
        free = [
            hook for hook in hooks if not overrides.get(hook, compiler_shims.inductor_setting(hook))
        ]
        if not free:
            raise SurgeryError(
                "Both of Inductor's post-grad hooks are taken. Call inductor_pass(...) from one "
                "of the passes that are there, in place of this backend."
            )
        overrides[free[0]] = post_grad
    return compiler_shims.compile_with_inductor(graph_module, inputs, overrides)


def without_code_generation(
    graph_module: GraphModule, inputs: Sequence[Any], post_grad: GraphPass | None
) -> Any:
    if post_grad is None:
        return graph_module.forward
    return compiler_shims.lowering_backend(post_grad)(graph_module, inputs)
