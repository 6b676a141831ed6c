"""An operator's backward pass is its reference's. One that has none raises when it is reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import shims
from fxsurgery.ir.shims import OpOverload, pytree


def _refuse(gradient: Tensor, like: Tensor, name: str) -> NoReturn:
    raise SurgeryError(
        f"{name} has no gradient: it rounds to 8 bits or writes in place. Run it under "
        "torch.no_grad(), or differentiate the program before the step that brought it in."
    )


# An operator, because torch.compile traces a backward pass that may never run.
_LIBRARY = torch.library.Library("fxsurgery_trace", "FRAGMENT")
_LIBRARY.define("no_gradient(Tensor gradient, Tensor like, str name) -> Tensor")
_LIBRARY.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fxsurgery_trace::no_gradient", lambda _, like, name: like.new_empty(like.shape), lib=_LIBRARY
)


def register_gradient(
    library: torch.library.Library, op: OpOverload, reference: Callable[..., Any] | None
) -> None:
    arguments = shims.schema(op).arguments
    written = [index for index, argument in enumerate(arguments) if argument.is_write]
    backward = _Backward(op, None if written else reference)

    def below_autograd(keys: Any, args: Any, kwargs: Any) -> Any:
        for index in written:
            torch.autograd.graph.increment_version(args[index])
        return shims.redispatch_below_autograd(op, keys, args, kwargs)

    def autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not shims.any_requires_grad(*args, **kwargs):
            return below_autograd(keys, args, kwargs)
        leaves, spec = pytree.tree_flatten((args, kwargs))
        results: list[Any] = []

        def forward() -> tuple[list[Tensor], list[Tensor]]:
            results.append(below_autograd(keys, args, kwargs))
            dirty = [args[index] for index in written]
            return [*(() if results[0] is None else pytree.tree_leaves(results[0])), *dirty], dirty

        outputs = _Call.apply(forward, backward, spec, *leaves)
        shape = pytree.tree_structure(result := results.pop())
        return None if result is None else shape.unflatten(outputs[: shape.num_leaves])

    library.impl(op, autograd, "Autograd", with_keyset=True)


class _Backward:
    def __init__(self, op: OpOverload, reference: Callable[..., Any] | None) -> None:
        self._name, self._reference = shims.qualified_name(op), reference

    def __call__(
        self, spec: pytree.TreeSpec, leaves: list[Any], wanted: list[int], gradients: Any
    ) -> Any:
        if self._reference is None:
            refuse = torch.ops.fxsurgery_trace.no_gradient
            return [refuse(gradients[0], leaves[index], self._name) for index in wanted]
        twice = torch.is_grad_enabled()
        with torch.enable_grad():
            for index in wanted:  # A tensor that is given twice gets each part once.
                leaf = leaves[index]
                leaves[index] = leaf.view_as(leaf) if twice else leaf.detach().requires_grad_()
            args, kwargs = spec.unflatten(leaves)
            results = pytree.tree_leaves(self._reference(*args, **kwargs))
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(wanted)
        outputs, given = zip(*pairs, strict=True)
        inputs = [leaves[index] for index in wanted]
        return torch.autograd.grad(outputs, inputs, given, create_graph=twice, allow_unused=True)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: _Backward, spec: Any, *leaves: Any) -> Any:
        outputs, dirty = forward()
        ctx.mark_dirty(*dirty)
        if dirty:  # It will refuse. A later write to an operand must not hide that message.
            leaves = pytree.tree_map_only(Tensor, lambda t: t.new_empty(()).expand(t.shape), leaves)
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.literals = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.derive, ctx.spec = backward, spec
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.literals, strict=True)
        leaves = [literal if tensor is None else tensor for tensor, literal in pairs]
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        found = dict(zip(wanted, ctx.derive(ctx.spec, leaves, wanted, gradients), strict=True))
        return None, None, None, *map(found.get, range(len(leaves)))
