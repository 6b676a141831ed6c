"""``define_op``: all that an operator is, said once."""

from __future__ import annotations

import functools
import importlib.resources
import inspect
import json
import string
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fxsurgery.ir.custom_op import NAMESPACE, CustomOp
from fxsurgery.kernels.launch import Launcher
from fxsurgery.ops.launching import Kernel
from fxsurgery.ops.operands import Role
from fxsurgery.ops.registration import empty_results, register_op
from fxsurgery.rewrite.patterns.parameters import parameters_of


def define_op(
    name: str,
    reference: Callable[..., Any],
    *,
    check: Callable[..., str | None],
    prepare: Callable[..., Launcher],
    kernel_file: str | None = None,
    outputs: Callable[..., Any] | None = None,
    flops: Callable[..., Any] = lambda: 0,
    namespace: str = NAMESPACE,
) -> CustomOp:
    """Register an operator. The annotations of ``reference`` give its schema, roles and effects.

    The other functions take whichever of the reference's parameters they need, by name.

    - ``check`` says why the kernel cannot take the operands, which may be fake, or gives None.
    - ``outputs`` allocates the results. By default they are the reference's, contiguous.
    - ``prepare`` takes the results first. It returns a launcher that takes the results and then
      the tensor operands, and serves all later calls with such layouts. It must keep no tensor.
    - ``flops`` counts the matmuls' operations, and gets each tensor as its shape.
    - ``kernel_file``, under ``kernels/``, is what the workbench shows of it.
    """
    signature = inspect.signature(reference)
    hints = typing.get_type_hints(reference, include_extras=True)
    roles = {role.name: key for key in signature.parameters for role in _roles(hints[key])}

    def taking(function: Callable[..., Any]) -> Callable[..., Any]:
        """``function`` with the operator's own parameters."""
        by_name = _with_wanted(function, signature)

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return by_name(**bound.arguments)

        return call

    unfit = taking(check)
    fake = taking(outputs) if outputs else functools.partial(empty_results, reference)

    def prepared(results: list[Any], *args: Any) -> Launcher:
        return taking(functools.partial(prepare, *results))(*args)

    def source() -> str:
        if kernel_file is None:
            return inspect.getsource(inspect.getmodule(prepare) or prepare)
        package = importlib.resources.files("fxsurgery.kernels")
        return package.joinpath(kernel_file).read_text(encoding="utf-8")

    returns = _returns(hints["return"])
    written = [key for key in signature.parameters if Role("written") in _roles(hints[key])]
    return register_op(
        name + schema_of(reference, returns, written),
        reference=reference,
        kernel=Kernel(f"{namespace}::{name}", reference, unfit, fake, prepared),
        fake=fake,
        unfit=unfit,
        kernel_source=source,
        flops=_with_wanted(flops, signature),
        roles=roles,
        differentiable=roles.keys().isdisjoint(("codes", "scheme")),
        namespace=namespace,
    )


def schema_of(function: Callable[..., Any], returns: str, written: Sequence[str] = ()) -> str:
    """``(Tensor x, float eps=1e-05) -> Tensor`` for ``function(x, eps: float = 1e-5)``."""
    declared = inspect.signature(function).parameters
    arguments = []
    for parameter in parameters_of(function):
        kind = parameter.schema_type
        if parameter.name in written:
            kind = f"Tensor({string.ascii_lowercase[written.index(parameter.name)]}!)"
        default = declared[parameter.name].default
        if isinstance(default, bool | int | float | None):
            spelled = f"={default}"
        else:
            spelled = f"={json.dumps(default)}" if isinstance(default, str) else ""
        arguments.append(f"{kind}{'?' * parameter.optional} {parameter.name}{spelled}")
    return f"({', '.join(arguments)}) -> {returns}"


def _returns(hint: Any) -> str:
    kind = typing.get_origin(hint) or hint
    if kind is tuple:
        return f"({', '.join('Tensor' for _ in typing.get_args(hint))})"
    return {list: "Tensor[]", type(None): "()"}.get(kind, "Tensor")


def _roles(hint: Any) -> Iterator[Role]:
    for part in typing.get_args(hint):
        yield from [part] if isinstance(part, Role) else _roles(part)


def _with_wanted(function: Callable[..., Any], offered: inspect.Signature) -> Callable[..., Any]:
    """``function``, to be called with all of the operator's arguments by name."""
    wanted = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return function
    names = [name for name in wanted if name in offered.parameters]
    return lambda **named: function(**{name: named[name] for name in names})
