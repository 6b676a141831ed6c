"""What a pattern's parameters stand for, read from its signature."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import torch

from fxsurgery.errors import RuleError

_WORDS = (
    "none tanh floor trunc mean sum amax nearest linear bilinear constant reflect replicate same "
    "valid left right ij xy ij,jk->ik ij,kj->ik ij->ji ij->ij ij,jk,kl->il ij,kj,kl->il"
)
# For each kind of literal: its type in a schema, and values to try. Two that work show where the
# literal lands in the trace.
_LITERALS: Mapping[str, tuple[str, Sequence[Any]]] = {
    "float": ("float", (0.375, 0.625, 1.5, 2.5)),
    "complex": ("complex", (0.375, 0.625)),
    "int": ("SymInt", (1, 2, 0, 4, 8, 3)),
    "list": (
        "SymInt[]",
        ([1, 1], [2, 2], [1], [2], [1, 1, 1], [2, 2, 2], [0, 1], [1, 0], [8], [4], [4, 4], [2, 6]),
    ),
    "bool": ("bool", (True, False)),
    "dtype": ("ScalarType", (torch.float64, torch.float32, torch.float16)),
    "str": ("str", _WORDS.split()),
    "device": ("Device", (torch.device("cpu"), torch.device("meta"))),
    "memory_format": ("MemoryFormat", (torch.contiguous_format, torch.preserve_format)),
}


class OneOf(NamedTuple):
    """In an ``Annotated``: the values, or a tensor's dtypes, that a pattern branches on."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Parameter:
    """A tensor, or with ``literal`` the kind of constant that the parameter captures.

    A pattern is traced once for each of the ``choices``. ``trials`` are examples of the literal.
    """

    name: str
    literal: str | None
    optional: bool
    schema_type: str
    choices: tuple[Any, ...] = ()
    trials: Sequence[Any] = ()


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    if inspect.isbuiltin(function):
        raise RuleError(
            f"{name_of(function)} has no named parameters. Write the pattern as a function that "
            f"calls it, such as lambda x: {name_of(function)}(x)."
        )
    found = []
    scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise RuleError(
                f"Pattern {name_of(function)} takes {parameter}. Give it plain, named parameters."
            )
        found.append(_parameter(parameter, scope))
    return found


def _parameter(declared: inspect.Parameter, scope: dict[str, Any]) -> Parameter:
    annotation, default = declared.annotation, declared.default
    parts = list(_parts(type(default) if annotation is declared.empty else annotation, scope))
    words = [part for part in parts if isinstance(part, str)]
    choices = next((part.values for part in parts if isinstance(part, OneOf)), ())
    optional = default is None or "None" in words or "Optional" in words
    literal = next((word for word in words if word in _LITERALS), None)
    if literal is None or "Tensor" in words:
        kind = "Tensor[]" if "list" in words else "Tensor"
        return Parameter(declared.name, None, optional, kind, choices)
    kind, trials = _LITERALS[literal]
    kind = "float[]" if literal == "list" and "float" in words else kind
    own = [] if default is declared.empty or default is None else [default]
    return Parameter(declared.name, literal, optional, kind, choices, [*trials, *own])


def _parts(annotation: Any, scope: dict[str, Any]) -> Iterator[str | OneOf]:
    """The names in an annotation, and its choices."""
    if isinstance(annotation, str):
        # A local name, or prose, stays text. Its words still say whether it is a number.
        with suppress(NameError, AttributeError, SyntaxError, TypeError):
            annotation = eval(annotation, scope)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        yield from (type(arguments[0]).__name__, OneOf(arguments))
    elif origin is Annotated:
        yield from _parts(arguments[0], scope)
        yield from (each for each in arguments[1:] if isinstance(each, OneOf))
    elif origin in (typing.Union, types.UnionType):
        for each in arguments:
            yield from ["None"] if each is type(None) else _parts(each, scope)
    else:
        plain = isinstance(annotation, type) and origin is None
        text = annotation.__name__ if plain else str(annotation)
        yield from re.findall(r"\w+", re.sub(r"(?i)\b(list|tuple|sequence|size)\b", "list", text))


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
