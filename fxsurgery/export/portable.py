"""Programs that need PyTorch alone: each custom op gives way to its reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from fxsurgery.errors import ExportError
from fxsurgery.export.preparing import (
    require_plain_inputs,
    require_plain_weights,
    with_plain_outputs,
)
from fxsurgery.ir import compiler_shims, functional, graphs, nodes, shims
from fxsurgery.ir.custom_op import CustomOp, custom_op_for, custom_op_of
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, pytree
from fxsurgery.rewrite import Cursor, Pass, Proposal, Rule, rule, search
from fxsurgery.rewrite.passes import as_pass
from fxsurgery.rewrite.rewriting import rewrite


def made_portable(program: Program) -> Program:
    """The program in PyTorch's own operators and containers, or an error that names the rest."""
    require_plain_inputs(program)
    if foreign := foreign_operators(program):
        raise ExportError(
            f"A portable file holds only PyTorch's own operators, and there is no reference for "
            f"{', '.join(foreign)}. Rewrite those calls with a rule, or leave out portable=True."
        )
    require_plain_weights(program, "A portable file")
    return with_plain_outputs(with_references(program))


def with_references(program: Program) -> Program:
    program = without_flex_attention(program)
    return applied_everywhere(inline_reference, program) if custom_calls(program) else program


def without_flex_attention(program: Program) -> Program:
    """PyTorch cannot serialise that operator, so a file holds what it computes."""
    found = any(nodes.op_name(node) == "flex_attention" for node in program.names)
    return applied_everywhere(inline_flex_attention, program) if found else program


def applied_everywhere(action: Pass | Rule, program: Program) -> Program:
    """The program after a rewrite that may refuse no site."""
    found = search.search_program(as_pass(action), program)
    for refusal in found.refusals:
        if refusal.root is not None:
            raise ExportError(
                f"Cannot lower {nodes.op_name(refusal.root)} at {refusal.root.name}: "
                f"{refusal.reason}. Undo the step that made it, or save an ordinary .pt2."
            ) from refusal.error
    return rewrite(program, found.matches)[0]


def custom_calls(program: Program) -> dict[Node, CustomOp]:
    """The calls of operators that have a reference: ours, and users' ``triton_kernel`` ones."""
    found = {node: custom_op_of(node) for node in program.names}
    return {node: op for node, op in found.items() if op is not None}


def users_kernels(program: Program) -> list[str]:
    """The names of the ``triton_kernel`` operators, which importing fxsurgery does not define."""
    ops = custom_calls(program).values()
    return sorted({op.name for op in ops if not op.is_built_in})


def foreign_operators(program: Program) -> list[str]:
    """The names of the operators that come neither with PyTorch nor with a reference."""
    used = {nodes.operator_of(node) for node in program.names}
    return sorted(
        {
            shims.qualified_name(op)
            for op in used
            if isinstance(op, OpOverload)
            and op.namespace not in ("aten", "prims")
            and custom_op_for(op) is None
        }
    )


@rule(root="*")
def inline_reference(at: Cursor) -> Proposal | None:
    op = custom_op_of(at.node)
    if op is None:
        return None
    if nodes.is_functionalised(at.node):
        return at.replace(call_on_copies, op, op.reference, dict(at.node.kwargs))
    return at.replace(_call_reference, op, at.args, at.graph.dialect.lowered)


@rule(root="*")
def inline_flex_attention(at: Cursor) -> Proposal | None:
    if nodes.op_name(at.node) != "flex_attention":
        return None
    operands: Any = map_arg(
        at.node.args, lambda n: graphs.attribute(n) if n.op == "get_attr" else n
    )
    return at.replace(compiler_shims.unfused_flex_attention, *operands)


def _call_reference(op: CustomOp, named: Mapping[str, Any], is_lowered: bool) -> Any:
    with nullcontext() if is_lowered or not op.is_built_in else shims.WithoutLayoutGuards():
        results = call_by_schema(op, op.reference, named)
    given = [x.untyped_storage() for x in pytree.tree_leaves(dict(named)) if isinstance(x, Tensor)]

    # An operator's results are new tensors, but a reference may hand back a view of an operand.
    def fresh(result: Tensor) -> Tensor:
        return result.clone() if any(result.untyped_storage() is x for x in given) else result

    return pytree.tree_map_only(Tensor, fresh, results)


def call_by_schema(op: CustomOp, function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
    args, kwargs = nodes.as_call(op.overload, named)
    return function(*args, **kwargs)


def call_on_copies(
    op: CustomOp, function: Callable[..., Any], wrapped: Mapping[str, Any]
) -> tuple[Any, ...]:
    """What ``auto_functionalized`` gives for an op that writes, with ``function`` in its place."""
    bases, operands = functional.written_operands(op.overload, wrapped)
    copies = [base.clone() for base in bases]
    views = {name: written.of(copies[written.base]) for name, written in operands.items()}
    return (call_by_schema(op, function, {**wrapped, **views}), *copies)
