"""Steps as the Python calls that make them."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.fx import Node

from fxsurgery import passes
from fxsurgery.errors import SurgeryError
from fxsurgery.ops.user_targets import same_definition
from fxsurgery.rewrite import Pass, Rule, Step
from fxsurgery.rewrite.passes import holds_tensors
from fxsurgery.rewrite.patterns.parameters import name_of
from fxsurgery.rewrite.patterns.pattern import Pattern

_PLAIN = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    torch.dtype,
    torch.memory_format,
    torch.layout,
)
_KEPT: list[Any] = []


def is_built_in(action: Pass | Rule) -> bool:
    """Whether it is a built-in pass or a configured copy of one, and no mere namesake."""
    built_in = passes.BUILTIN.get(action.name)
    return built_in is not None and isinstance(action, Pass) and built_in.build is action.build


def spelled(action: Any) -> str:
    """How a notebook would name a pass, a rule, or a list of them."""
    return Script({}).value(action)


def call(method: str, /, *positional: str, **arguments: Any) -> str:
    return Script({}).call(method, *positional, **arguments)


def kept(name: str, number: int) -> Any:
    """A rule or value that a script needs, and that no variable held when it was written."""
    if not 0 < number <= len(_KEPT) or _own_name(_KEPT[number - 1]) != name:
        raise SurgeryError(
            f"The script needs a {name} that only the kernel which wrote it has. "
            "Define it again, and pass it in place of kept(...)."
        )
    return _KEPT[number - 1]


class Script:
    """Names each value by the variable of ``namespace`` that holds it.

    One that none holds goes by its own name, which may mean another value by now. An ``exact``
    script fetches it with ``kept`` instead.
    """

    def __init__(self, namespace: Mapping[str, Any], exact: bool = False) -> None:
        self._variables = {k: v for k, v in list(namespace.items()) if not k.startswith("_")}
        self._exact, self._imports = exact, {"from fxsurgery import passes"}

    def text(self, steps: Sequence[Step], comments: Mapping[Step, str] | None = None) -> str:
        """The calls that make the steps again, on a fresh ``s``."""
        calls = [self.step(step) + (comments or {}).get(step, "") for step in steps]
        head = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        return "\n".join([*head, "", *calls]) + "\n"

    def step(self, step: Step) -> str:
        action = step.action
        if isinstance(action, str):
            return self.call(action, **step.arguments)
        if action is None:
            return step.code
        if isinstance(action, Pass) and is_built_in(action) and step.rules:
            # A kernel that has been registered since would join in.
            has_grown = tuple(rule.name for rule in action.rules) != step.rules
            action = action.with_rules(*step.rules) if has_grown else action
        return self.call("apply", self.value(action), **step.arguments)

    def call(self, method: str, /, *positional: str, **arguments: Any) -> str:
        given = [*positional, *(f"{name}={self.value(each)}" for name, each in arguments.items())]
        return f"s.{method}({', '.join(given)})"

    def value(self, value: Any) -> str:
        if isinstance(value, Node):
            return f"s.program.node({value.name!r})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if isinstance(value, (*_PLAIN, torch.device)):
            self._imports.update(["import torch"] if type(value).__module__ == "torch" else [])
            return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)
        if isinstance(value, Pass):
            return self._pass(value)
        if not _is_literal(value) and (variable := self._variable(value)):
            return variable
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.value, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if type(value) is dict:
            pairs = (f"{self.value(key)}: {self.value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        return self._unbound(value)

    def _pass(self, action: Pass) -> str:
        if is_built_in(action):
            base, name = passes.BUILTIN[action.name], f"passes.{action.name}"
        elif variable := self._variable(action):
            return variable
        elif action.parts:
            return self.value(list(action.parts))
        elif name_of(action.build) == "<lambda>" != action.name and len(action.rules) == 1:
            return self.value(action.rules[0])  # It was applied as a rule.
        else:
            makers = (
                (each, variable)
                for variable, each in self._variables.items()
                if type(each) is Pass and each.kept is None and _same(each.build, action.build)
            )
            defaults = inspect.signature(action.build).parameters
            plain = {option: defaults[option].default for option in action.options}
            base, name = next(makers, (dataclasses.replace(action, options=plain), ""))
            if not name and self._exact:
                return self._unbound(action)
        options = ", ".join(
            f"{option}={self._option(option, value)}"
            for option, value in action.options.items()
            if not _same(value, base.options[option])
        )
        text = (name or action.name) + (f"({options})" if options else "")
        chosen = "" if action.kept is None else f".with_rules({', '.join(map(repr, action.kept))})"
        return text + chosen

    def _option(self, name: str, value: Any) -> str:
        if not holds_tensors(value):
            return self.value(value)
        return self._variable(value) or (self._unbound(value) if self._exact else name)

    def _variable(self, value: Any) -> str:
        """A variable that holds the value, or one that running its cell again has made."""
        own, variables = _own_name(value), self._variables
        holders = [name for name, each in variables.items() if each is value]
        if own in holders or (not holders and own in variables and _same(variables[own], value)):
            return own
        for name, each in variables.items():
            # Not isinstance, which would wake the lazy proxies of a user's namespace.
            if not holders and issubclass(type(each), ModuleType) and callable(value):
                holders = [f"{name}.{k}" for k, v in list(vars(each).items()) if v is value]
        return next(iter(holders), "")

    def _unbound(self, value: Any) -> str:
        if self._exact:
            if not any(each is value for each in _KEPT):
                _KEPT.append(value)
            self._imports.add(f"from {__name__} import kept")
            number = next(number for number, each in enumerate(_KEPT, 1) if each is value)
            return f"kept({_own_name(value)!r}, {number})"
        if not callable(value):
            return repr(value)
        named = value.function if isinstance(value, Rule) else value
        has_name = isinstance(value, Rule) or hasattr(named, "__name__")
        return name_of(named).replace("<lambda>", "...") + ("" if has_name else "()")


def helpers_of(step: Step, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The functions and numbers of ``namespace`` that a step's rules read, as they are now."""
    found: dict[str, Any] = {}
    pending, seen = [step.action, *step.arguments.values()], set()
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        pending += _members(each)
        cells = (each.__closure__ or ()) if type(each) is FunctionType else ()
        pending += (cell.cell_contents for cell in cells if cell != CellType())
        if type(each) is FunctionType and each.__globals__ is namespace:
            for name in _names(each.__code__):
                value = namespace.get(name)
                is_helper = issubclass(type(value), (FunctionType, Rule, int, float))
                if is_helper and name not in found:
                    found[name] = value
                    pending.append(value)
    return found


def redefined(helpers: Mapping[str, Any], namespace: Mapping[str, Any]) -> list[str]:
    return [name for name, value in helpers.items() if not _same(value, namespace.get(name))]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _members(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, Rule | Pass):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    if kind is dict:
        return [*value, *value.values()]
    return list(value) if kind in (tuple, list) else [value.function] if kind is Pattern else []


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    mine, theirs = _members(a), _members(b)
    if mine or type(a) in (tuple, list, dict):
        return len(mine) == len(theirs) and all(map(_same, mine, theirs))
    return same_definition(a, b)


def _is_literal(value: Any) -> bool:
    is_container = type(value) in (tuple, list, dict)
    return all(map(_is_literal, _members(value))) if is_container else isinstance(value, _PLAIN)


def _own_name(value: Any) -> str:
    return value.name if isinstance(value, Pass | Rule) else name_of(value)
