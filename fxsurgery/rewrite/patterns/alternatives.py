"""Alternatives inside a pattern. Called outside a search, each gives its first argument.

A sketch holds all alternatives, as operators of their own. The matcher picks among them, and the
trace that confirms a match has only those that it picked.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxsurgery.errors import RuleError

_LIBRARY = torch.library.Library("fxsurgery_trace", "FRAGMENT")
_LIBRARY.define("either(Tensor[] options, str key, str skipped) -> Tensor")
_LIBRARY.impl("either", lambda options, *_: options[0].clone(), "CompositeExplicitAutograd")
EITHER = torch.ops.fxsurgery_trace.either.default

Option = Tensor | Callable[[], Tensor]


@dataclass
class _Reading:
    """``picked`` is None in a sketch. ``path`` keeps keys apart, whichever options are run."""

    picked: Mapping[str, Any] | None
    path: str = ""
    count: int = 0

    def next_key(self) -> str:
        self.count += 1
        return f"{self.path}{self.count}"


_READING: ContextVar[_Reading | None] = ContextVar("pattern_reading", default=None)


def either(*options: Option) -> Tensor:
    """In a pattern: any of these spellings. Give one as a lambda if it cannot always be run."""
    if not options or not all(isinstance(each, Tensor) or callable(each) for each in options):
        raise RuleError("either takes tensors, or lambdas that give one. Capture a number instead.")
    reading = _READING.get()
    if reading is None:
        return options[0]() if callable(options[0]) else options[0]
    key = reading.next_key()

    def value(index: int) -> Tensor:
        option, inner = options[index], _Reading(reading.picked, f"{key}.{index}.")
        return _under(inner, option) if callable(option) else option

    if reading.picked is None:
        return EITHER([value(index) for index in range(len(options))], key, "")
    return value(reading.picked.get(key, 0))


def maybe_cast(x: Tensor) -> Tensor:
    """In a pattern: ``x``, or casts of it to any dtypes."""
    return _maybe(x, "cast", lambda x, like: x.to(like.dtype))


def maybe_reshape(x: Tensor) -> Tensor:
    """In a pattern: ``x``, or reshapes of it to any sizes."""
    return _maybe(x, "reshape", lambda x, like: x.reshape(like.shape))


def _maybe(x: Tensor, family: str, convert: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    reading = _READING.get()
    if reading is None:
        return x
    key = reading.next_key()
    if reading.picked is None:
        return EITHER([x], key, family)
    for like in reading.picked.get(key, ()):
        x = convert(x, like)
    return x


def run_with(
    function: Callable[..., Any], values: Mapping[str, Any], picked: Mapping[str, Any] | None
) -> Any:
    """Call a pattern with the alternatives that were picked, or with all of them."""
    return _under(_Reading(picked), lambda: function(**values))


def _under(reading: _Reading, call: Callable[[], Any]) -> Any:
    token = _READING.set(reading)
    try:
        return call()
    finally:
        _READING.reset(token)
