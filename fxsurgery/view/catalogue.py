"""The passes and rules on offer, their options, and where each matches the current program."""

from __future__ import annotations

import ast
import inspect
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary

from fxsurgery import passes
from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.export import script
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Found, Pass, Refusal, Rule, search
from fxsurgery.rewrite.match import alike
from fxsurgery.rewrite.passes import as_pass
from fxsurgery.surgery import Surgery

_REASONS_SHOWN = 30


@dataclass
class _Counts:
    """What searches of one program found, by the identity of the pass or rule."""

    program: Program
    outcomes: dict[int, tuple[Pass | Rule, Found | str]] = field(default_factory=dict)


# A notebook often shows one surgery several times over. Its workbenches search once between them.
_COUNTS: WeakKeyDictionary[Surgery, _Counts] = WeakKeyDictionary()


class Catalogue:
    def __init__(self, surgery: Surgery, namespace: Mapping[str, Any]) -> None:
        self._surgery, self._namespace = surgery, namespace
        self._configured: dict[str, tuple[Pass | Rule, Pass]] = {}
        self.update(surgery.program)

    def update(self, program: Program) -> None:
        """Offer the built-in passes and the user's own; the notebook's names are the newest."""
        offered: dict[str, Pass | Rule] = dict(passes.BUILTIN)
        for name, value in (*self._surgery.rules.items(), *list(self._namespace.items())):
            # Not isinstance, which would wake the lazy proxies of a user's namespace.
            own = issubclass(type(value), Pass | Rule) and not name.startswith("_")
            if own and not script.is_built_in(value):
                offered[value.name + (" (yours)" if value.name in passes.BUILTIN else "")] = value
        counts = _COUNTS.get(self._surgery)
        if counts is None or counts.program is not program:
            counts = _COUNTS[self._surgery] = _Counts(program)
        self.offered, self._counts = offered, counts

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
        if name is None or name not in self.offered:
            return None
        return self._counts.outcomes.get(id(self.action(name)), (None, None))[1]

    def uncounted(self, first: str | None) -> str | None:
        names = [first, *self.offered] if first in self.offered else list(self.offered)
        return next((name for name in names if self.found(name) is None), None)

    def count(self, name: str) -> None:
        if name not in self.offered or self.found(name) is not None:
            return
        counts, action = self._counts, self.action(name)
        outcome: Found | str
        try:
            outcome = search.search_program(as_pass(action), counts.program, None)
        except Exception as error:
            outcome = in_words(error)
        counts.outcomes[id(action)] = (action, outcome)

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for name, action in self.offered.items():
            found = self.found(name)
            rows.append(
                {
                    "name": name,
                    "description": action.description,
                    "own": not script.is_built_in(action),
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


def reasons(refusals: Sequence[Refusal]) -> list[dict[str, Any]]:
    """Refusals that differ only in their nodes' numbers, told once, with the places of all."""
    index = {refusal: position for position, refusal in enumerate(refusals)}
    return [
        {
            "reason": group[0].reason,
            "module": group[0].module,
            "places": [index[refusal] for refusal in group if refusal.nodes],
        }
        for group in alike(refusals)[:_REASONS_SHOWN]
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


def _choices(action: Pass, option: str) -> list[str]:
    if isinstance(action.options[option], bool):
        return ["False", "True"]
    try:
        hint = typing.get_type_hints(action.build).get(option)
    except NameError:  # An annotation may name what only a type checker imports.
        hint = inspect.signature(action.build).parameters[option].annotation
    choices: list[Any] = []
    for part in typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]:
        if typing.get_origin(part) is not Literal and part is not type(None):
            return []
        choices += typing.get_args(part) or [None]
    return [repr(choice) for choice in choices]
