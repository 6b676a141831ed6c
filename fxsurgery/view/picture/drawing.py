"""A still picture of a program, or of all the entries of a history."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from fxsurgery.errors import ExportError, SurgeryError, suggestion
from fxsurgery.export.files import write_whole
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import Program
from fxsurgery.view.picture import dot, layout
from fxsurgery.view.picture.outline import Group, Outline
from fxsurgery.view.picture.paint import paint_standalone
from fxsurgery.view.picture.scene import Scene, first_opened

if TYPE_CHECKING:
    import graphviz

_LONGEST_WAIT = 86_400


class Drawing:
    """A picture of a graph. It shows itself in a notebook."""

    def __init__(self, scenes: Mapping[str, Scene], time_limit: float = layout.TIME_LIMIT) -> None:
        self._scenes, self._time_limit = scenes, time_limit
        placed = {name: (each, layout.lay_out(each, time_limit)) for name, each in scenes.items()}
        self.svg: str = paint_standalone(placed)

    def __repr__(self) -> str:
        titles = ", ".join(scene.root.group.title for scene in self._scenes.values())
        return f"<Drawing of {titles}: {sum(len(s.boxes) for s in self._scenes.values())} boxes>"

    def _repr_svg_(self) -> str:
        return self.svg

    @property
    def graphviz(self) -> graphviz.Digraph:
        """The same boxes and edges for Graphviz to draw, yours to change."""
        return dot.digraph_of_entries(self._scenes)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a ``.svg``, ``.png`` or ``.dot`` file. A failure leaves an old file whole."""
        suffix = Path(path).suffix.lower()
        if suffix == ".svg":
            content = self.svg.encode()
        elif suffix == ".dot":
            content = self.graphviz.source.encode()
        elif suffix == ".png":
            graph = self.graphviz
            graph.attr(dpi="144")
            content = layout.run_graphviz(graph.source, "png", self._time_limit)
        else:
            raise ExportError(f"Cannot tell the format of {path}: end it with .svg, .png or .dot.")
        return write_whole(path, content)


def draw(
    program: Program | Bundle,
    *,
    within: str | None = None,
    expand: str | Iterable[str] = (),
    noise: bool = False,
    time_limit: float = 20.0,
) -> Drawing:
    """Draw a program folded by module, with layers that are alike as one box.

    ``s.entries`` draws every entry, side by side. ``within`` draws one module alone, in each entry
    that runs it. ``expand`` opens the modules that match some paths or globs; ``"*"`` opens
    everything. ``noise`` shows asserts and no-ops. Layout that takes more than ``time_limit``
    seconds is an error.
    """
    if not isinstance(program, Program | Bundle):
        raise SurgeryError(
            f"draw takes a Program, not {type(program).__name__}. Pass s.program or s.entries, "
            "where s = fxs.Surgery(model, inputs)."
        )
    if not isinstance(time_limit, int | float) or not 0 < time_limit <= _LONGEST_WAIT:
        raise SurgeryError(
            f"time_limit must be a number of seconds, above 0 and at most {_LONGEST_WAIT:,}, "
            f"not {time_limit!r}."
        )
    bundle = Bundle.of(program)
    outlines = {entry: Outline.of(each, noise) for entry, each in bundle.items()}
    focus = dict.fromkeys(bundle, "")
    if within:
        focus = {
            entry: found[0].key for entry, found in _matching(outlines, bundle, within).items()
        }
    opened = {entry: first_opened(outlines[entry], focus.get(entry, "")) for entry in bundle}
    for pattern in (
        expand if isinstance(expand, Iterable) and not isinstance(expand, str) else [expand]
    ):
        for entry, groups in _matching(outlines, bundle, pattern).items():
            for group in groups:
                opened[entry].update(g.key for g in (*outlines[entry].ancestry(group), group))
    try:
        return Drawing({e: Scene(outlines[e], opened[e], focus[e]) for e in focus}, time_limit)
    except layout.TooLarge as error:
        raise layout.TooLarge(
            f"{error} Draw one module with within=, or open fewer with expand=."
        ) from None


def _matching(
    outlines: Mapping[str, Outline], bundle: Bundle, pattern: str
) -> dict[str, list[Group]]:
    """The groups of the modules that a path or glob names, in the entries that have any."""
    if not isinstance(pattern, str):
        raise SurgeryError(
            f"A module is named by its path or a glob, not {pattern!r:.50}. '*' names them all."
        )

    def matches(path: str | None) -> bool:
        return pattern == "*" or bool(path and (path == pattern or fnmatchcase(path, pattern)))

    found = {}
    for entry, outline in outlines.items():
        groups = [group for group in outline.groups.values() if matches(group.module)]
        # A module of one operator has no group of its own.
        groups += [outline.parents[n] for n, own in outline.sole_of.items() if matches(own.module)]
        if groups:
            found[entry] = groups
    if not found:
        paths = {path for program in bundle.values() for path in program.modules}
        hint = suggestion(pattern, sorted(paths)) or " program.modules lists the paths."
        raise SurgeryError(f"No module of {bundle.first.name} to draw matches {pattern!r}.{hint}")
    return found
