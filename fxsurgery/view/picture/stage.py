"""The middle of the workbench: one graph, a match before and after, or two steps side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxsurgery.inspection.diff import Diff
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Match
from fxsurgery.view.picture.explorer import Explorer, Picture
from fxsurgery.view.picture.layout import lay_out
from fxsurgery.view.picture.marks import Marks
from fxsurgery.view.picture.outline import Group, Item, Outline
from fxsurgery.view.picture.paint import paint
from fxsurgery.view.picture.scene import Scene


@dataclass(frozen=True)
class Pane:
    title: str
    picture: Picture
    marks: Marks

    def painted(self) -> str:
        """The SVG with the marks' classes in it, for a page without scripts."""
        scene = self.picture.scene
        classes = {key: " ".join(mark["classes"]) for key, mark in self.marks.items()}
        return self.picture.svg and paint(scene, lay_out(scene), classes)


@dataclass(frozen=True)
class Comparison:
    """``steps`` says how many steps are applied on each side, if both are of the history.

    ``captions`` say in words what each change is.
    """

    steps: tuple[int, int] | None
    titles: tuple[str, str]
    diff: Diff
    explorer: Explorer
    captions: Sequence[str] = ()

    @property
    def programs(self) -> tuple[Program, Program]:
        return self.diff.before, self.diff.after

    def reveal(self, index: int) -> list[Sequence[Node]]:
        """Open both sides at one change, and return its nodes on each."""
        if not self.diff.changes:
            return [(), ()]
        change = self.diff.changes[index]
        sides: list[Sequence[Node]] = [
            [node for node in changed if node.op != "placeholder"] or region.outputs
            for changed, region in ((change.removed, change.before), (change.added, change.after))
        ]
        self.explorer.reveal(*zip(self.programs, sides, strict=True))
        return sides

    def panes(self) -> list[Pane]:
        old, new = (
            _pane(title, self.explorer.picture(program))
            for title, program in zip(self.titles, self.programs, strict=True)
        )
        old.marks.changes("removed", self.diff.removed)
        new.marks.changes("added", self.diff.added)
        return [old, new]


def preview(program: Program, match: Match) -> list[Pane]:
    """The match's old and new computations, each on its own."""
    sides = (("Before", "removed", match.before.extract()), ("After", "added", match.replacement))
    panes = []
    for title, change, graph_module in sides:
        pane = _pane(title, Picture.of(Scene(Outline.flat(program, graph_module))))
        pane.marks.add(change, (k for k, b in pane.picture.scene.boxes.items() if b.shape == "op"))
        panes.append(pane)
    return panes


def _pane(title: str, picture: Picture) -> Pane:
    return Pane(title, picture, Marks(picture.scene))


class Stage:
    """What is on show, what is selected in it, and where the camera was last sent."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.comparison: Comparison | None = None
        self.previewed: list[Pane] | None = None
        self.selected: list[str] = []
        self._explorers = {program.entry: Explorer(program)}
        self._side = 0
        self.camera: dict[str, Any] = {"serial": 0}

    @property
    def mode(self) -> str:
        return "preview" if self.previewed else "diff" if self.comparison else "graph"

    @property
    def _main(self) -> Explorer:
        return self._explorers[self.program.entry]

    @property
    def explorer(self) -> Explorer:
        return self.comparison.explorer if self.comparison else self._main

    @property
    def inspected(self) -> Program:
        """The program that the selection is in."""
        return self.comparison.programs[self._side] if self.comparison else self.program

    def show(self, program: Program) -> None:
        """Another step's program, or another entry's. Each entry keeps the reader's place."""
        self.show_graph()
        if program.entry != self.program.entry:
            self.selected = []
            self.look("start")
        if program.entry not in self._explorers:
            self._explorers[program.entry] = Explorer(program)
        self.program = program

    def show_graph(self) -> None:
        if self.comparison:
            self.selected = []
        self.comparison = self.previewed = None

    def panes(self, mark: Callable[[Marks], None]) -> list[Pane]:
        """``mark`` decorates the picture of the current program. A preview's panes follow it."""
        if self.comparison:
            panes = self.comparison.panes()
        else:
            panes = [_pane("", self._main.picture(self.program))]
            mark(panes[0].marks)
        marks = panes[self._side if self.comparison else 0].marks
        marks.add("selected", (key for item in self.selection() for key in _keys(marks, item)))
        return panes + (self.previewed or [])

    def select(self, key: str | None, side: int = 0, add: bool = False) -> None:
        kept = self.selected if add and side == self._side else []
        self._side = side
        self.selected = [k for k in kept if k != key] + ([key] if key and key not in kept else [])

    def selection(self) -> list[Item]:
        items = (self.explorer.item(self.inspected, key) for key in self.selected)
        return [item for item in items if item is not None]

    def selected_stack(self, group: Group) -> Sequence[Any]:
        """The layers that are drawn as one with ``group``."""
        box = self.explorer.picture(self.inspected).scene.boxes.get(group.key)
        return box.items if box else [group]

    def go_to(self, items: Iterable[Item]) -> None:
        """Open the groups around some items of the inspected program, and look at them."""
        items = list(items)
        self.previewed = None
        self.explorer.reveal((self.inspected, items))
        marks = Marks(self.explorer.picture(self.inspected).scene)
        keys = list(marks.keys_of(item for item in items if isinstance(item, Node)))
        keys += [item.key for item in items if isinstance(item, Group)]
        self.look("at", [keys] * (2 if self.comparison else 1))

    def go_to_change(self, index: int) -> None:
        assert self.comparison is not None
        sides = zip(self.comparison.reveal(index), self.comparison.panes(), strict=True)
        self.look("at", [list(pane.marks.keys_of(changed)) for changed, pane in sides])

    def look(self, how: str, keys: Sequence[Sequence[str]] = ()) -> None:
        """Send the camera ``at`` some keys of each pane, or back to the ``start``."""
        self.camera = {"serial": self.camera["serial"] + 1, "how": how, "keys": keys}


def _keys(marks: Marks, item: Item) -> Iterable[str]:
    return [item.key] if isinstance(item, Group) else marks.keys_of([item])
