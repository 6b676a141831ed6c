"""The stages of torch.compile that the adapters use. They import late, because that is slow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.dialect import Dialect

GraphPass = Callable[[fx.Graph], None]


def custom_pass_class() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def inductor_dialect() -> Dialect:
    """The operators of a post-grad graph: what Inductor's own decompositions leave."""
    from torch._inductor.decomposition import select_decomp_table

    table = select_decomp_table()
    return Dialect(
        "inductor",
        lowered=True,
        decomposition=lambda op: table.get(op) or shims.composite_decomposition(op),
    )


def traced_to_aten(graph_module: GraphModule, inputs: Sequence[Any]) -> GraphModule | None:
    """Dynamo's graph in the operators that export keeps; None if rules must wait for lowering."""
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    # Tracing would lose a custom backward, and autocast would recast the replacements.
    autocast = torch._C._is_any_autocast_enabled()
    if autocast or any(
        isinstance(node.target, shims.HigherOrderOperator) or "autocast" in nodes.op_name(node)
        for node in graph_module.graph.nodes
    ):
        return None
    mode = detect_fake_mode(inputs) or shims.scratch_mode()
    fakes = [mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in inputs]

    def run(*values: Any) -> Any:
        return PropagateUnbackedSymInts(graph_module).run(*values)

    same_grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
    with same_grad_mode, mode, shims.enable_python_dispatcher():
        traced = make_fx(run, pre_dispatch=True)(*fakes)
    traced.graph.set_codegen(fx.CodeGen())
    traced.recompile()
    # Patterns meet a mutating custom op only in its functionalised form.
    written = filter(nodes.writes, traced.graph.nodes)
    return None if any(nodes.operator_of(n).namespace != "aten" for n in written) else traced


def with_inductor(
    graph_module: GraphModule,
    inputs: Sequence[Any],
    post_grad: GraphPass | None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {**(list_mode_options(mode) if mode else {}), **(options or {})}
    if post_grad is not None:
        hooks = ("post_grad_custom_pre_pass", "post_grad_custom_post_pass")
        free = [hook for hook in hooks if not patches.get(hook, getattr(config, hook))]
        if not free:
            raise SurgeryError(
                "Both of Inductor's post-grad hooks are taken. Call inductor_pass(...) from one "
                "of the passes that are there, in place of this backend."
            )
        patches[free[0]] = post_grad
    return compile_fx(graph_module, list(inputs), config_patches=patches)


def without_code_generation(
    graph_module: GraphModule, inputs: Sequence[Any], post_grad: GraphPass | None
) -> Any:
    if post_grad is None:
        return graph_module.forward
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def rewritten(lowered: GraphModule, _: Any) -> Any:
        post_grad(lowered.graph)
        return make_boxed_func(lowered.forward)

    backend = aot_autograd(fw_compiler=rewritten, decompositions=select_decomp_table())
    return backend(graph_module, inputs)
