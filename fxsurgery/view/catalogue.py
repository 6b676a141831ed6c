"""The passes and rules on offer, their options, and where each matches the current program."""

from __future__ import annotations

import ast
import inspect
import typing
from collections.abc import Mapping
from typing import Any, Literal

from fxsurgery import passes
from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.export import script
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Found, Pass, Refusal, Rule, search
from fxsurgery.rewrite.passes import as_pass

_REASONS_SHOWN = 30


class Catalogue:
    def __init__(self) -> None:
        self.offered: dict[str, Pass | Rule] = {}
        self._configured: dict[str, tuple[Pass | Rule, Pass]] = {}
        self._program: Program | None = None
        self._found: dict[str, tuple[Pass | Rule, Found | str]] = {}

    def update(self, program: Program, *sources: Mapping[str, Any]) -> None:
        """Offer the built-in passes and the rules in ``sources``; a later source wins a name."""
        self.offered = dict(passes.BUILTIN)
        for source in sources:
            for name, value in list(source.items()):
                # Not isinstance, which would wake the lazy proxies of a user's namespace.
                own = issubclass(type(value), Pass | Rule) and not name.startswith("_")
                if own and not _is_built_in(value):
                    taken = value.name in passes.BUILTIN
                    self.offered[f"{value.name} (yours)" if taken else value.name] = value
        if program is not self._program:
            self._program, self._found = program, {}

    def action(self, name: str) -> Pass | Rule:
        """The pass with the options that were chosen for it."""
        base, configured = self._configured.get(name, (None, None))
        return configured if configured and base is self.offered[name] else self.offered[name]

    def spelled(self, name: str) -> str:
        return script.spelled(self.action(name))

    def configure(self, name: str, option: str, text: str) -> None:
        configured = as_pass(self.action(name))(**{option: literal(text)})
        self._configured[name] = (self.offered[name], configured)

    def found(self, name: str | None) -> Found | str | None:
        """The matches, the error that the search met, or None before the search."""
        action, outcome = self._found.get(name or "", (None, None))
        return outcome if name in self.offered and action is self.action(name) else None

    def uncounted(self, first: str | None) -> str | None:
        names = [first, *self.offered] if first in self.offered else list(self.offered)
        return next((name for name in names if self.found(name) is None), None)

    def count(self, name: str) -> None:
        program, action, record = self._program, self.action(name), self._found
        assert program is not None
        try:
            record[name] = (action, search.search_program(as_pass(action), program, None))
        except Exception as error:
            record[name] = (action, in_words(error))

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for name, action in self.offered.items():
            found = self.found(name)
            rows.append(
                {
                    "name": name,
                    "description": action.description,
                    "own": not _is_built_in(action),
                    "count": len(found) if isinstance(found, Found) else None,
                    "error": found if isinstance(found, str) else "",
                }
            )
        return rows

    def controls(self, name: str) -> list[dict[str, Any]]:
        """Each option's value and choices, as Python literals."""
        action = as_pass(self.action(name))
        return [
            {"name": option, "value": repr(value), "choices": _choices(action, option)}
            for option, value in action.options.items()
        ]


def reasons(refusals: tuple[Refusal, ...]) -> list[dict[str, Any]]:
    """Refusals that differ only in their nodes' numbers, told once, with the places of all."""
    alike: dict[str, list[int]] = {}
    for index, refusal in enumerate(refusals):
        kind = refusal.rule + "".join(c for c in refusal.reason if c not in "0123456789_")
        alike.setdefault(kind, []).append(index)
    return [
        {
            "reason": refusals[indices[0]].reason,
            "module": refusals[indices[0]].module,
            "places": [index for index in indices if refusals[index].nodes],
        }
        for indices in list(alike.values())[:_REASONS_SHOWN]
    ]


def literal(text: str) -> Any:
    """What a user typed into a field, as a value. It is never run as code."""
    if text.strip() in ("inf", "-inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        raise SurgeryError(
            f"{text!r} is not a Python literal. Write a number, True, None, a list, or 'text' "
            "in quotes. Anything else can be passed in a cell."
        ) from None


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, SurgeryError) else first_line(error)


def _is_built_in(action: Pass | Rule) -> bool:
    return script.spelled(action).startswith("passes.")


def _choices(action: Pass, option: str) -> list[str]:
    if isinstance(action.options[option], bool):
        return ["False", "True"]
    try:
        hint = typing.get_type_hints(action.build).get(option)
    except NameError:  # An annotation may name what only a type checker imports.
        hint = inspect.signature(action.build).parameters[option].annotation
    if typing.get_origin(hint) is Literal:
        return [repr(choice) for choice in typing.get_args(hint)]
    return []
