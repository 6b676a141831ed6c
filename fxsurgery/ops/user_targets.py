"""What a user's kernel may stand for: one operator, or a function of several."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fxsurgery.errors import RuleError, first_line
from fxsurgery.ir import nodes
from fxsurgery.ir.shims import OpOverload, OpOverloadPacket, schema, wrapped_operator
from fxsurgery.ops.definition import schema_of
from fxsurgery.rewrite.patterns.examples import find_example
from fxsurgery.rewrite.patterns.pattern import Pattern
from fxsurgery.rewrite.patterns.sketch import trace_example
from fxsurgery.rewrite.refusal import Refused


def is_function(target: Any) -> bool:
    """Whether it is Python of the user's, or a reference of ours, and no operator."""
    plain = getattr(target, "func", target)
    written_in_python = inspect.isfunction(plain) or inspect.ismethod(plain)
    return written_in_python and not (plain.__module__ or "").startswith("torch.")


def signature_of(function: Callable[..., Any]) -> str:
    """The schema, less its name, of an operator that computes ``function``."""
    pattern = Pattern(function)
    example = find_example(function, pattern.parameters, given=pattern.variants()[0])
    try:
        if isinstance(example, Exception):
            raise Refused(first_line(example), example)
        traced = trace_example(function, example)
    except Refused as no:
        raise RuleError(
            f"{pattern.name} does not run on any tensors tried ({no.reason}). Check it on real "
            "tensors; annotate parameters that are numbers (eps: float)."
        ) from no.error
    random = any(map(nodes.is_random, traced.graph_module.graph.nodes))
    tensors = traced.results and all(map(nodes.is_tensor, traced.results))
    if traced.written or random or not tensors:
        raise RuleError(
            f"A kernel can stand for a function that returns new tensors, but {pattern.name} "
            "writes in place, is random or returns something else. Write an @fxs.rule."
        )
    results = ", ".join("Tensor" for _ in traced.results)
    return schema_of(function, f"({results})" if len(traced.results) > 1 else results)


def same_definition(a: Any, b: Any) -> bool:
    """Whether two references compute alike, as when a notebook's cell has been run again."""
    if not (inspect.isfunction(a) and inspect.isfunction(b)):
        return a is b or (type(a) in (int, float, bool, str) and type(a) is type(b) and a == b)

    def code(function: Any) -> Any:
        made = function.__code__
        text = made.co_code, made.co_consts, made.co_names, made.co_freevars
        return *text, function.__defaults__, function.__kwdefaults__, id(function.__globals__)

    held = ([cell.cell_contents for cell in each.__closure__ or ()] for each in (a, b))
    return a is b or (code(a) == code(b) and all(map(same_definition, *held)))


def overload_of(op: Any) -> Any:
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
            f"{op!r:.60} is no operator. Write @fxs.triton_kernel(torch.ops.aten.silu), say, "
            "or give a function of your own that spells the computation out."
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


class Caller:
    """Calls a user's function with as many of an operator's arguments as it takes."""

    def __init__(self, function: Callable[..., Any], schema: torch.FunctionSchema) -> None:
        if not callable(function) or hasattr(function, "warmup"):
            raise RuleError(
                f"{function!r:.60} is not a Python function. Give the one that launches the kernel."
            )
        self.function = function
        names = [argument.name for argument in schema.arguments]
        self._positional: list[str] = []
        self._keywords: list[str] = []
        for parameter in inspect.signature(function).parameters.values():
            free = [name for name in names if name not in (*self._positional, *self._keywords)]
            if parameter.kind is parameter.VAR_POSITIONAL:
                keyword_only = {a.name for a in schema.arguments if a.kwarg_only}
                self._positional += [name for name in free if name not in keyword_only]
            elif parameter.kind is parameter.VAR_KEYWORD:
                self._keywords += free
            elif parameter.name in free[1:] and parameter.kind is not parameter.POSITIONAL_ONLY:
                self._keywords.append(parameter.name)
            elif parameter.kind is parameter.KEYWORD_ONLY or self._keywords or not free:
                if parameter.name in free:
                    self._keywords.append(parameter.name)
                elif parameter.default is parameter.empty:
                    raise RuleError(f"{parameter.name!r} is not an argument of {schema}.")
            else:
                self._positional.append(free[0])
        taken = {*self._positional, *self._keywords}
        self.left_out = [a for a in schema.arguments if a.name not in taken]

    def __call__(self, named: Mapping[str, Any]) -> Any:
        args = [named[name] for name in self._positional]
        return self.function(*args, **{name: named[name] for name in self._keywords})
