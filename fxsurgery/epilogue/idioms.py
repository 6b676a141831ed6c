"""Activations that are spelled out become one operation, which the kernels compute faster."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from fxsurgery.epilogue.builder import Builder, Term, Value

_X = "x"
_HALF_X = ("mul", _X, 0.5)
_CUBIC = ("add", _X, ("mul", ("mul", ("mul", _X, _X), _X), 0.044715))
_IDIOMS = (
    ("gelu_tanh", ("mul", _HALF_X, ("add", ("tanh", ("mul", _CUBIC, (2 / math.pi) ** 0.5)), 1.0))),
    ("gelu", ("mul", _HALF_X, ("add", ("erf", ("mul", _X, 0.5**0.5)), 1.0))),
    ("gelu", ("mul", _HALF_X, ("add", ("erf", ("div", _X, 2**0.5)), 1.0))),
    ("silu", ("mul", _X, ("sigmoid", _X))),
    ("silu", ("div", _X, ("add", ("exp", ("neg", _X)), 1.0))),
)
_SAME_IN_FLOAT32 = 2.0**-24


def shortened(builder: Builder, term: Term) -> Term:
    """The activation that ``term`` spells out; otherwise ``term``."""
    for operation, template in _IDIOMS:
        for x in _bindings(template, term, None):
            assert x is not None
            return builder.apply(operation, x)
    return term


def _bindings(template: Any, term: Term, x: Value | None) -> Iterator[Value | None]:
    if isinstance(template, float):
        if isinstance(term, float) and math.isclose(term, template, rel_tol=_SAME_IN_FLOAT32):
            yield x
    elif not isinstance(term, Value):
        return
    elif template == _X:
        if x is None or x is term:
            yield term
    elif term.operation == template[0] and len(template) == 2:
        yield from _bindings(template[1], term.operands[0], x)
    elif term.operation == template[0]:
        commutes = term.operation in ("add", "mul")
        for first, second in (term.operands, term.operands[::-1])[: 1 + commutes]:
            for bound in _bindings(template[1], first, x):
                yield from _bindings(template[2], second, bound)
