"""Steps as the Python calls that make them."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from fxsurgery import passes
from fxsurgery.rewrite import Pass, Rule
from fxsurgery.rewrite.parameters import name_of


def is_built_in(action: Pass | Rule) -> bool:
    """Whether it is a built-in pass or a configured copy of one, and no mere namesake."""
    built_in = passes.BUILTIN.get(action.name)
    return built_in is not None and isinstance(action, Pass) and built_in.build is action.build


def spelled(action: Any) -> str:
    """How a notebook would name a pass, a rule, or a list of them."""
    if isinstance(action, list | tuple):
        return f"[{', '.join(map(spelled, action))}]"
    if isinstance(action, Pass):
        return ("passes." if is_built_in(action) else "") + repr(action)
    if isinstance(action, Rule):
        return name_of(action.function).replace("<lambda>", "...")
    return _source(action) if hasattr(action, "__name__") else f"{type(action).__name__}()"


def call(method: str, /, *positional: str, **arguments: Any) -> str:
    given = [*positional, *(f"{name}={_source(value)}" for name, value in arguments.items())]
    return f"s.{method}({', '.join(given)})"


def _source(value: Any) -> str:
    if isinstance(value, Node):
        return f"s.program.node({value.name!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return name_of(value).replace("<lambda>", "...") if callable(value) else repr(value)
