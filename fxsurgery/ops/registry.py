"""Users' own kernels, which ``replace_with_triton`` puts in place of operators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxsurgery.errors import RuleError
from fxsurgery.ir.public import public
from fxsurgery.ir.shims import OpOverload, OpOverloadPacket, pytree, schema, wrapped_operator
from fxsurgery.ops.custom_op import CustomOp, define_op
from fxsurgery.rewrite import Cursor, Proposal, Rule, require, rule

NAMESPACE = "fxsurgery_user"

_ACTIVE: dict[str, TritonKernel] = {}
# An operator is defined once and its kernel swapped, since programs hold on to the operator.
_OPS: dict[str, tuple[Any, CustomOp]] = {}


@public("name remove")
@dataclass(frozen=True, eq=False, repr=False)
class TritonKernel:
    """An entry of the registry. Calling it calls the decorated function."""

    name: str
    function: Callable[..., Any]
    op: CustomOp
    rule: Rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<TritonKernel {self.op.name}>"

    def remove(self) -> None:
        """Leave the registry. Programs that already call the kernel go on working."""
        _ACTIVE.pop(self.name, None)


def registered() -> list[TritonKernel]:
    """The entries, newest first."""
    return list(reversed(_ACTIVE.values()))


def triton_kernel(
    op: Any, *, requires: Callable[..., Any] | None = None, name: str | None = None
) -> Callable[[Callable[..., Any]], TritonKernel]:
    """Have ``replace_with_triton`` put the decorated function in place of an ATen or edge ``op``.

    The function launches the kernel and returns new tensors. It runs on CUDA; ``op`` runs
    elsewhere, and is the truth in verification. It takes the operator's arguments in their
    order; a site that sets one which it leaves out is refused.

    ``requires`` takes the same arguments, as fake tensors, and says whether a site is fit; it
    may give its own reason with ``fxs.require``. An entry replaces an earlier one of its name.
    """
    overload = _overload_of(op)
    condition = None if requires is None else _Caller(requires, overload)

    def decorate(function: Callable[..., Any]) -> TritonKernel:
        chosen = name or getattr(function, "__name__", "")
        if not (chosen.isidentifier() and chosen.isascii()):
            raise RuleError(f"{chosen!r} cannot name an operator. Pass name='my_kernel'.")
        launcher = _Caller(function, overload)
        for argument in launcher.left_out:
            if not argument.has_default_value():
                raise RuleError(
                    f"{chosen} has no parameter for {argument.name!r}. "
                    f"Give it those of {schema(overload)}."
                )
        custom = _custom_op(chosen, overload, launcher)
        entry = TritonKernel(
            chosen, function, custom, _rule(chosen, overload, custom, launcher, condition)
        )
        entry.remove()
        _ACTIVE[chosen] = entry
        return entry

    return decorate


def _overload_of(op: Any) -> Any:
    if isinstance(wrapped := wrapped_operator(op), OpOverload | OpOverloadPacket):
        op = wrapped  # An edge operator wraps ATen's, and rules see through that.
    if isinstance(op, OpOverloadPacket):
        choices = [getattr(op, name) for name in op.overloads()]
        choices = [each for each in choices if _returns_tensors(each) and not _aliases(each)]
        if len(choices) > 1:
            raise RuleError(
                f"{op} has several overloads. Name one: {', '.join(map(str, choices))}."
            )
        op = choices[0] if choices else getattr(op, op.overloads()[0])
    if not isinstance(op, OpOverload):
        raise RuleError(
            f"{op!r:.60} is no operator. Write @fxs.triton_kernel(torch.ops.aten.silu), say."
        )
    # Attention is random only with dropout, and such a site is refused.
    random = torch.Tag.nondeterministic_seeded in op.tags and "dropout_p" not in str(schema(op))
    if random or _aliases(op) or not _returns_tensors(op):
        raise RuleError(
            f"A kernel can stand for an operator that returns new tensors, but {op} writes in "
            "place, makes a view, is random or returns something else. Write an @fxs.rule."
        )
    return op


def _returns_tensors(op: Any) -> bool:
    returns = schema(op).returns
    return bool(returns) and all(str(result.type) == "Tensor" for result in returns)


def _aliases(op: Any) -> bool:
    return any(argument.alias_info is not None for argument in schema(op).arguments)


class _Caller:
    """Calls a user's function with as many of an operator's arguments as it takes."""

    def __init__(self, function: Callable[..., Any], op: Any) -> None:
        if not callable(function) or hasattr(function, "warmup"):
            raise RuleError(
                f"{function!r:.60} is not a Python function. Give the one that launches the kernel."
            )
        self.function = function
        names = [argument.name for argument in schema(op).arguments]
        self._positional: list[str] = []
        self._keywords: list[str] = []
        for parameter in inspect.signature(function).parameters.values():
            free = [name for name in names if name not in (*self._positional, *self._keywords)]
            if parameter.kind is parameter.VAR_POSITIONAL:
                keyword_only = {a.name for a in schema(op).arguments if a.kwarg_only}
                self._positional += [name for name in free if name not in keyword_only]
            elif parameter.kind is parameter.VAR_KEYWORD:
                self._keywords += free
            elif parameter.name in free[1:] and parameter.kind is not parameter.POSITIONAL_ONLY:
                self._keywords.append(parameter.name)
            elif parameter.kind is parameter.KEYWORD_ONLY or self._keywords or not free:
                if parameter.name in free:
                    self._keywords.append(parameter.name)
                elif parameter.default is parameter.empty:
                    raise RuleError(f"{parameter.name!r} is not an argument of {schema(op)}.")
            else:
                self._positional.append(free[0])
        taken = {*self._positional, *self._keywords}
        self.left_out = [a for a in schema(op).arguments if a.name not in taken]

    def __call__(self, named: Mapping[str, Any]) -> Any:
        args = [named[name] for name in self._positional]
        return self.function(*args, **{name: named[name] for name in self._keywords})


class _Kernel:
    """The CUDA implementation of one operator. ``use`` swaps the function behind it."""

    def __init__(self, op: Any) -> None:
        self._defaults = {a.name: a.default_value for a in schema(op).arguments}

    def use(self, launcher: _Caller) -> None:
        self._launcher = launcher
        self.__wrapped__ = launcher.function  # so that its source is the one shown

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = {**self._defaults, **dict(zip(self._defaults, args, strict=False)), **kwargs}
        results = self._launcher(named)
        if isinstance(results, Tensor):
            return results.contiguous()
        return tuple(result.contiguous() for result in results)


def _custom_op(name: str, op: Any, launcher: _Caller) -> CustomOp:
    while name in _OPS and _OPS[name][0] is not op:
        name += "_" + op.__name__.replace(".", "_")
    if name not in _OPS:
        signature = str(schema(op)).partition("(")[2]
        custom = define_op(
            f"{name}({signature}",
            reference=op,
            kernel=_Kernel(op),
            fake=functools.partial(_empty_results, op),
            namespace=NAMESPACE,
        )
        _OPS[name] = op, custom
    custom = _OPS[name][1]
    assert isinstance(custom.kernel, _Kernel)
    custom.kernel.use(launcher)
    return custom


def _empty_results(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    real = bool(tensors) and type(tensors[0]) in (Tensor, torch.nn.Parameter)
    if real:
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
    return pytree.tree_map_only(
        Tensor,
        lambda t: t.new_empty(t.shape, device=tensors[0].device if real else t.device),
        op(*args, **kwargs),
    )


def _rule(name: str, op: Any, custom: CustomOp, kernel: _Caller, requires: _Caller | None) -> Rule:
    def replacement(named: dict[str, Any]) -> Any:
        require(requires is None or requires(named), f"the site does not meet what {name} requires")
        return custom.overload(**named)

    def offer(at: Cursor) -> Proposal:
        require(not at.args.get("dropout_p"), "dropout is on, and the reference cannot repeat it")
        for argument in schema(op).arguments:
            given = at.args[argument.name]
            require(
                not (str(argument.type) == "Tensor" and isinstance(given, int | float)),
                f"{argument.name} is the number {given}, and {name} takes a tensor",
            )
        for argument in kernel.left_out:
            given = at.args[argument.name]
            require(
                given == argument.default_value,
                f"{argument.name} is {given!r}, and {name} has no parameter for it",
            )
        return at.replace(replacement, at.args)

    offer.__doc__ = inspect.getdoc(kernel.function)
    return rule(root=op, name=name)(offer)
