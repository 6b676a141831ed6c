"""A still picture of a program."""

from __future__ import annotations

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import graphviz

from fxsurgery.errors import ExportError, SurgeryError, suggestion
from fxsurgery.export.files import write_whole
from fxsurgery.ir.program import Program
from fxsurgery.view import dot, layout
from fxsurgery.view.outline import Group, Outline
from fxsurgery.view.paint import paint
from fxsurgery.view.scene import Scene, first_opened

_LONGEST_WAIT = 86_400


class Drawing:
    """A picture of a graph. It shows itself in a notebook."""

    def __init__(self, scene: Scene, time_limit: float = layout.TIME_LIMIT) -> None:
        self._scene, self._time_limit = scene, time_limit
        self.svg: str = paint(scene, layout.lay_out(scene, time_limit), standalone=True)

    def __repr__(self) -> str:
        return f"<Drawing of {self._scene.root.group.title}: {len(self._scene.boxes)} boxes>"

    def _repr_svg_(self) -> str:
        return self.svg

    @property
    def graphviz(self) -> graphviz.Digraph:
        """The same boxes and edges for Graphviz to draw, yours to change."""
        return dot.digraph(self._scene)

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
    program: Program,
    *,
    within: str | None = None,
    expand: str | Iterable[str] = (),
    noise: bool = False,
    time_limit: float = 20.0,
) -> Drawing:
    """Draw a program folded by module, with layers that are alike as one box.

    ``within`` draws one module alone. ``expand`` opens the modules that match some paths or
    globs; ``"*"`` opens everything. ``noise`` shows asserts and no-ops. Layout that takes more
    than ``time_limit`` seconds is an error.
    """
    if not isinstance(program, Program):
        raise SurgeryError(
            f"draw takes a Program, not {type(program).__name__}. Pass s.program, where "
            "s = fxs.Surgery(model, inputs)."
        )
    if not isinstance(time_limit, int | float) or not 0 < time_limit <= _LONGEST_WAIT:
        raise SurgeryError(
            f"time_limit must be a number of seconds, above 0 and at most {_LONGEST_WAIT:,}, "
            f"not {time_limit!r}."
        )
    outline = Outline.of(program, noise)
    focus = _matching(outline, program, within)[0].key if within else ""
    opened = first_opened(outline, focus)
    for pattern in (
        expand if isinstance(expand, Iterable) and not isinstance(expand, str) else [expand]
    ):
        for group in _matching(outline, program, pattern):
            opened.update(each.key for each in (*outline.ancestry(group), group))
    try:
        return Drawing(Scene(outline, opened, focus), time_limit)
    except layout.TooLarge as error:
        raise layout.TooLarge(
            f"{error} Draw one module with within=, or open fewer with expand=."
        ) from None


def _matching(outline: Outline, program: Program, pattern: str) -> list[Group]:
    if not isinstance(pattern, str):
        raise SurgeryError(
            f"A module is named by its path or a glob, not {pattern!r:.50}. '*' names them all."
        )

    def matches(path: str | None) -> bool:
        return pattern == "*" or bool(path and (path == pattern or fnmatchcase(path, pattern)))

    found = [group for group in outline.groups.values() if matches(group.module)]
    # A module of one operator has no group of its own.
    found += [outline.parents[n] for n, sole in outline.sole_of.items() if matches(sole.module)]
    if not found:
        hint = suggestion(pattern, program.modules) or " program.modules lists the paths."
        raise SurgeryError(f"No module of {program.name} to draw matches {pattern!r}.{hint}")
    return found
