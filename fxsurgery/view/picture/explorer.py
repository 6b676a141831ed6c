"""A reader's place in a graph: what is open and in focus. It holds from program to program."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload
from fxsurgery.view.picture.layout import lay_out
from fxsurgery.view.picture.outline import Group, Item, Outline
from fxsurgery.view.picture.paint import paint
from fxsurgery.view.picture.scene import Scene, first_opened

_OUTLINES_KEPT = 4
_HITS = 40


@dataclass(frozen=True)
class Picture:
    """A scene with its SVG, or with the ``problem`` that kept it from being drawn."""

    scene: Scene
    svg: str = ""
    problem: str = ""

    @classmethod
    def of(cls, scene: Scene) -> Picture:
        try:
            return cls(scene, paint(scene, lay_out(scene)))
        except SurgeryError as error:
            return cls(scene, problem=str(error))


class Explorer:
    def __init__(self, program: Program) -> None:
        self.noise = False
        self.focus = ""
        self.last_opened = ""
        self._outlines: dict[tuple[Program, bool], Outline] = {}
        self._pictures: dict[Outline, tuple[Any, Picture]] = {}
        self._revealed: set[str] = set()
        self.opened = first_opened(self.outline(program))

    def branch(self) -> Explorer:
        """A copy that can wander off without moving this one."""
        other = copy.copy(self)
        other.opened, other._revealed = set(self.opened), set(self._revealed)
        return other

    def outline(self, program: Program) -> Outline:
        key = (program, self.noise)
        known = self._outlines.pop(key) if key in self._outlines else None
        self._outlines[key] = known or Outline.of(program, self.noise)
        if len(self._outlines) > _OUTLINES_KEPT:
            self._pictures.pop(self._outlines.pop(next(iter(self._outlines))), None)
        return self._outlines[key]

    def picture(self, program: Program) -> Picture:
        outline = self.outline(program)
        place = (frozenset(self.opened), self.focus if self.focus in outline.groups else "")
        if outline not in self._pictures or self._pictures[outline][0] != place:
            self._pictures[outline] = (place, Picture.of(Scene(outline, *place)))
        return self._pictures[outline][1]

    def toggle(self, key: str) -> None:
        self.opened ^= {key}
        self._revealed.clear()  # What the reader works in stays open.
        if key in self.opened:
            self.last_opened = key

    def show_only(self, program: Program, key: str) -> None:
        outline = self.outline(program)
        self.focus = key if key in outline.groups else ""
        self.opened |= first_opened(outline, self.focus) if self.focus else set()

    def fold(self, program: Program) -> None:
        """Back to the first picture of the group in focus."""
        outline = self.outline(program)
        self.opened = first_opened(outline, self.focus if self.focus in outline.groups else "")

    def reveal(self, *places: tuple[Program, Iterable[Item]]) -> None:
        """Open some items and the groups around them, and close those that the last call opened."""
        needed: set[str] = set()
        for program, items in places:
            outline = self.outline(program)
            for item in items:
                shown = outline.flow.shown_as(item) if isinstance(item, Node) else item
                around = [group.key for group in outline.ancestry(shown)] if shown else []
                if around and self.focus not in around:
                    self.focus = ""
                self.last_opened = around[-1] if around else self.last_opened
                needed.update(around, [item.key] if isinstance(item, Group) else [])
        self.opened -= self._revealed
        self._revealed = needed - self.opened
        self.opened |= needed

    def item(self, program: Program, key: str) -> Item | None:
        """The group or node that a key of a picture names, if the program has it."""
        prefix, _, name = key.partition(":")
        if prefix in ("n", "in", "out"):
            return program.nodes.get(name)
        return self.outline(program).groups.get(key)

    def search(self, program: Program, query: str) -> dict[str, Any]:
        """Modules, nodes and weights whose name, operator or path holds every word."""
        outline, words = self.outline(program), query.lower().replace("::", ".").split()
        candidates = [
            (group.key, group.module, group.caption, "", "")
            for group in outline.groups.values()
            if group.module
        ]
        hidden: list[tuple[str, str, str, str, str]] = []
        for name, node in program.nodes.items():
            if node in outline.flow.weights:
                kind = "state" if node in outline.flow.weights.state else "weight"
                candidates.append((f"n:{name}", outline.flow.weights[node], kind, "", ""))
            else:
                described = (name, nodes.op_name(node), nodes.module_path(node))
                hit = (f"n:{name}", *described, _in_full(nodes.operator_of(node)))
                (candidates if node in outline.flow.sources else hidden).append(hit)

        def has_all(hit: tuple[str, ...]) -> bool:
            short, full = " ".join(hit[1:4]).lower(), hit[4]
            return all(word in short or ("." in word and word in full) for word in words)

        named = [hit for hit in hidden if hit[1] == query.strip()]
        hits = [*filter(has_all, candidates), *named] or list(filter(has_all, hidden))
        exact = " ".join(words)
        last = exact.removesuffix(".default").rpartition(".")[2]
        hits.sort(key=lambda hit: (hit[1].lower() != exact, hit[2].lower() not in (exact, last)))
        fields = ("key", "name", "what", "module")
        shown = [dict(zip(fields, hit, strict=False)) for hit in hits[:_HITS]]
        return {"query": query, "hits": shown, "total": len(hits)}

    def breadcrumbs(self, program: Program, item: Item | None) -> list[dict[str, Any]]:
        """The way down to ``item``, or else to the group in focus or opened last."""
        outline = self.outline(program)
        focus = outline.groups.get(self.focus, outline.root)
        if item not in outline.parents and self.last_opened in self.opened:
            item = outline.groups.get(self.last_opened)
        chain = [*outline.ancestry(item), item] if item is not None else []
        if focus not in chain:
            chain = [*outline.ancestry(focus), focus]
        return [
            {"key": group.key, "title": group.title, "focus": group is focus}
            for group in chain
            if isinstance(group, Group)
        ]


@functools.cache
def _in_full(op: Any) -> str:
    """As the generated code and error messages spell an operator."""
    return f"torch.ops.{op}".lower() if isinstance(op, OpOverload) else ""
