"""The passes and rules on offer, their options, and where each matches the current program."""

from __future__ import annotations

import ast
import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary

from fxsurgery import passes
from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ops.registry import registered
from fxsurgery.recipes import script
from fxsurgery.rewrite import Found, Pass, Rule, applying
from fxsurgery.rewrite.passes import as_pass
from fxsurgery.surgery import Surgery


@dataclass
class _Counts:
    """What searches of one bundle found, by the identity of the pass or rule.

    A ``stale`` outcome stays on show, marked, until a new search replaces it.
    """

    entries: Bundle
    outcomes: dict[int, tuple[Pass | Rule, Found | str]] = field(default_factory=dict)
    stale: set[int] = field(default_factory=set)
    kernels: list[Any] = field(default_factory=registered)


# A notebook often shows one surgery several times over. Its workbenches search once between them.
_COUNTS: WeakKeyDictionary[Surgery, _Counts] = WeakKeyDictionary()


class Catalogue:
    def __init__(self, surgery: Surgery, namespace: Mapping[str, Any]) -> None:
        self._surgery, self._namespace = surgery, namespace
        self._configured: dict[str, tuple[Pass | Rule, Pass]] = {}
        self.update()

    def update(self) -> None:
        """Offer the built-in passes and the user's own; the notebook's names are the newest."""
        offered: dict[str, Pass | Rule] = dict(passes.BUILTIN)
        for value in self._surgery.rules.values():
            offered[_label(value)] = value
        bound: dict[str, Pass | Rule] = {}
        for name, value in list(self._namespace.items()):
            # Not isinstance, which would wake the lazy proxies of a user's namespace.
            own = issubclass(type(value), Pass | Rule) and not name.startswith("_")
            if (
                own
                and not script.is_built_in(value)
                and all(value is not v for v in bound.values())
            ):
                bound[f"{value.name} ({name})" if _label(value) in bound else _label(value)] = value
        offered |= bound
        counts, entries = _COUNTS.get(self._surgery), self._surgery.entries
        if counts is None or counts.entries != entries:
            counts = _COUNTS[self._surgery] = _Counts(entries)
        self.offered, self._counts = offered, counts

    def expire(self) -> None:
        """After a cell, which may have changed anything that the user's own code reads."""
        counts, kernels = self._counts, registered()
        for key, (action, _) in counts.outcomes.items():
            calls_kernels = action.name == passes.replace_with_triton.name
            if not script.is_built_in(action) or (calls_kernels and (kernels or counts.kernels)):
                counts.stale.add(key)
        counts.kernels = kernels

    def is_stale(self, name: str) -> bool:
        return id(self.action(name)) in self._counts.stale

    def action(self, name: str) -> Pass | Rule:
        """The pass with the options that were chosen for it."""
        base, configured = self._configured.get(name, (None, None))
        return configured if configured and base is self.offered[name] else self.offered[name]

    def spelled(self, name: str) -> str:
        return script.Script(self._namespace).value(self.action(name))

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
        return next((n for n in names if self.found(n) is None or self.is_stale(n)), None)

    def count(self, name: str) -> None:
        if name in self.offered:
            self.search(self.action(name))

    def search(self, action: Pass | Rule) -> Found | str:
        counts = self._counts
        if id(action) not in counts.outcomes or id(action) in counts.stale:
            outcome: Found | str
            try:
                outcome = applying.find(as_pass(action), counts.entries)
            except Exception as error:
                outcome = in_words(error)
            counts.outcomes[id(action)] = (action, outcome)
            counts.stale.discard(id(action))
        return counts.outcomes[id(action)][1]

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
                    "stale": self.is_stale(name),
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


def _label(action: Pass | Rule) -> str:
    return action.name + (" (yours)" if action.name in passes.BUILTIN else "")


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
