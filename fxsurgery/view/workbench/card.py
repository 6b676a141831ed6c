"""A card of the Results panel, with its overlay and its actions.

To add one, put a subclass of ``Card`` in a file of this folder whose name ends in ``_card.py``.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from fxsurgery.view.picture.marks import Marks

if TYPE_CHECKING:
    from fxsurgery.view.workbench.controller import Controller


class Overlay(Protocol):
    """Heat on the picture. ``scale`` has the legend's ``low``, ``high`` and ``label``."""

    @property
    def scale(self) -> dict[str, str]: ...

    def mark(self, marks: Marks) -> None: ...


class Card:
    """A method ``on_<name>`` takes the page's message ``{"do": name, ...}``."""

    name: ClassVar[str]
    hint: ClassVar[str] = ""  # Shown until there is content.
    overlay_label: ClassVar[str] = ""  # With one, the overlay switch offers ``overlay()``.

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.surgery, self.tasks = controller.surgery, controller.tasks

    def content(self) -> dict[str, Any] | None:
        """Plain data for ``results.js``, whose first lines list the keys."""
        return None

    @property
    def has_overlay(self) -> bool:
        return bool(self.overlay_label)

    def overlay(self) -> Overlay | None:
        """None where it has nothing to say of the program on show."""
        return None

    def work_ahead(self) -> None:
        """Start what ``content`` waits for, with ``tasks.run_quietly``."""


def card_types() -> list[type[Card]]:
    package = importlib.import_module(__package__ or "")
    names = [m.name for m in pkgutil.iter_modules(package.__path__) if m.name.endswith("_card")]
    modules = [importlib.import_module(f"{package.__name__}.{name}") for name in sorted(names)]
    return [
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Card) and each.__module__ == module.__name__
    ]


def sections(facts: dict[str, Sequence[Sequence[str]]]) -> list[dict[str, Any]]:
    return [{"title": title, "facts": rows} for title, rows in facts.items() if rows]


def duration(ms: float) -> str:
    if ms < 1:
        return f"{ms * 1e3:.{int(ms < 0.01)}f} µs"
    return f"{ms:,.{int(ms < 100) + int(ms < 10)}f} ms"
