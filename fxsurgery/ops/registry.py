"""Users' own kernels, each a custom op and the rule that puts it in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import RuleError
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.custom_op import CustomOp
from fxsurgery.ir.public import public
from fxsurgery.ir.shims import pytree
from fxsurgery.ops.registration import empty_results, register_op
from fxsurgery.ops.user_targets import (
    Caller,
    is_function,
    overload_of,
    same_definition,
    signature_of,
)
from fxsurgery.rewrite import Cursor, Proposal, Refusal, Rule, require, rule
from fxsurgery.rewrite.rules import Scope

NAMESPACE = "fxsurgery_user"

_ACTIVE: dict[str, TritonKernel] = {}
# An operator is defined once and its kernel swapped, since programs hold on to the operator.
_OPS: dict[str, tuple[Any, str, CustomOp]] = {}


@public("name description accuracy budget_db remove")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TritonKernel(Rule):
    """A rule that puts a kernel in. Calling it calls the decorated function."""

    op: CustomOp
    rule: Rule

    def __repr__(self) -> str:
        return f"<TritonKernel {self.op.name}>"

    def remove(self) -> None:
        """Leave ``replace_with_triton``. Programs that already call the kernel go on working."""
        _ACTIVE.pop(self.name, None)

    def roots(self, scope: Scope) -> list[Node]:
        return self.rule.roots(scope)

    def root_operators(self, scope: Scope) -> list[str]:
        return self.rule.root_operators(scope)

    def propose(self, scope: Scope, root: Node) -> Iterator[Proposal | Refusal]:
        return self.rule.propose(scope, root)


def registered() -> list[TritonKernel]:
    """The entries, newest first."""
    return list(reversed(_ACTIVE.values()))


def triton_kernel(
    op: Any, *, requires: Callable[..., Any] | None = None, name: str | None = None
) -> Callable[[Callable[..., Any]], TritonKernel]:
    """Make a rule that puts the decorated function in place of ``op``.

    ``op`` is an ATen or edge operator, or a PyTorch function, which is then a pattern. It runs
    where there is no GPU, and is the gradient, the portable form and the truth in verification.
    The decorated function launches the kernel on CUDA and returns new tensors. It takes the
    arguments of ``op`` in their order; a site that sets one which it leaves out is refused.

    ``requires`` takes the same arguments, as fake tensors, and says whether a site is fit; it
    may give its own reason with ``fxs.require``. The rule also joins ``replace_with_triton``,
    where it replaces an earlier one of its name.
    """
    target = op if is_function(op) else overload_of(nodes.as_operator(op))
    if is_function(target):
        signature = signature_of(target)
        schema = shims.parse_schema(f"kernel{signature}")
    else:
        schema = shims.schema(target)
        signature = "(" + str(schema).partition("(")[2]
    condition = None if requires is None else Caller(requires, schema)

    def decorate(function: Callable[..., Any]) -> TritonKernel:
        chosen = name or getattr(function, "__name__", "")
        if not (chosen.isidentifier() and chosen.isascii()):
            raise RuleError(f"{chosen!r} cannot name an operator. Pass name='my_kernel'.")
        launcher = Caller(function, schema)
        for argument in launcher.left_out:
            if not argument.has_default_value():
                raise RuleError(
                    f"{chosen} has no parameter for {argument.name!r}. Give it those of {schema}."
                )
        custom = _custom_op(chosen, target, signature, launcher)
        inner = _rule(chosen, target, custom, launcher, condition)
        entry = TritonKernel(chosen, function, op=custom, rule=inner)
        entry.remove()
        _ACTIVE[chosen] = entry
        return entry

    return decorate


class _Kernel:
    """The CUDA implementation of one operator. ``use`` swaps the function behind it."""

    def __init__(self, schema: torch.FunctionSchema) -> None:
        self.defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def use(self, launcher: Caller) -> None:
        self._launcher = launcher
        self.__wrapped__ = launcher.function  # so that its source is the one shown

    def named(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._launcher(self.named(*args, **kwargs))
        if isinstance(results, Tensor):
            return results.contiguous()
        return tuple(result.contiguous() for result in results)


def _custom_op(name: str, target: Any, signature: str, launcher: Caller) -> CustomOp:
    """A name that stands for something else is not taken over: programs rely on its meaning."""
    suffix = "" if is_function(target) else "_" + target.__name__.replace(".", "_")
    names = (f"{name}{suffix * n}" if suffix or not n else f"{name}_{n + 1}" for n in count())
    name = next(
        each
        for each in names
        if each not in _OPS
        or (_OPS[each][1] == signature and same_definition(_OPS[each][0], target))
    )
    if name not in _OPS:
        kernel = _Kernel(shims.parse_schema(name + signature))

        def by_name(*args: Any) -> Any:
            results = pytree.tree_leaves(target(**kernel.named(*args)))
            return tuple(results) if len(results) > 1 else results[0]

        reference = by_name if is_function(target) else target
        custom = register_op(
            name + signature,
            reference=reference,
            kernel=kernel,
            fake=functools.partial(empty_results, reference),
            namespace=NAMESPACE,
        )
        _OPS[name] = target, signature, custom
    custom = _OPS[name][2]
    assert isinstance(custom.kernel, _Kernel)
    custom.kernel.use(launcher)
    return custom


def _rule(
    name: str, target: Any, custom: CustomOp, kernel: Caller, requires: Caller | None
) -> Rule:
    def call_kernel(**named: Any) -> Any:
        for argument in shims.schema(custom.overload).arguments:
            given = named[argument.name]
            require(
                not (str(argument.type) == "Tensor" and isinstance(given, int | float)),
                f"{argument.name} is the number {given}, and {name} takes a tensor",
            )
        for argument in kernel.left_out:
            given = named[argument.name]
            shown = "a tensor" if isinstance(given, Tensor) else repr(given)
            require(
                not isinstance(given, Tensor) and given == argument.default_value,
                f"{argument.name} is {shown}, and {name} has no parameter for it",
            )
        require(requires is None or requires(named), f"the site does not meet what {name} requires")
        return custom.overload(**named)

    def with_arguments(named: Mapping[str, Any]) -> Any:
        return call_kernel(**named)

    def offer(at: Cursor) -> Proposal:
        require(not at.args.get("dropout_p"), "dropout is on, and the reference cannot repeat it")
        return at.replace(with_arguments, at.args)

    if is_function(target):
        return rule(pattern=target, name=name)(call_kernel)
    return rule(root=target, name=name)(offer)
