"""What a graph's readers may know of an operator that we, or a user's kernel, have defined."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.public import public
from fxsurgery.ir.shims import qualified_name

NAMESPACE = "fxsurgery"
DEFINED: dict[str, CustomOp] = {}


@public("name overload reference unfit")
@dataclass(frozen=True, eq=False)
class CustomOp:
    """An operator whose kernel runs on CUDA and whose reference runs everywhere else.

    The reference is plain PyTorch for any device and any floating dtype, float64 included. It is
    also the truth in verification, the gradient, and what a portable export inlines. ``unfit``
    takes the operator's arguments, real or fake, and says why the kernel cannot, or gives None.
    ``flops`` takes them by name, tensors as shapes; without it they are counted on the reference.
    ``roles`` names the argument that plays each role of ``ops/operands.py``.
    """

    name: str
    overload: Any
    reference: Callable[..., Any]
    kernel: Callable[..., Any]
    unfit: Callable[..., str | None]
    kernel_source: Callable[[], str]
    flops: Callable[..., Any] | None = None
    roles: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overload(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Operator {self.name}>"

    @property
    def is_built_in(self) -> bool:
        return bool(self.overload.namespace == NAMESPACE)


def custom_op_for(target: Any) -> CustomOp | None:
    """The definition behind an operator, if it has one."""
    return DEFINED.get(qualified_name(target))


def custom_op_of(node: Node) -> CustomOp | None:
    return custom_op_for(nodes.operator_of(node))


def is_built_in_call(node: Node) -> bool:
    op = custom_op_of(node)
    return op is not None and op.is_built_in


def by_role(node: Node) -> dict[str, Any]:
    """The call's arguments that have a role, by that role."""
    op = custom_op_of(node)
    if op is None:
        return {}
    named = nodes.arguments(node)
    return {role: named[name] for role, name in op.roles.items()}
