"""What each click does. Those that change anything make one call on ``Surgery``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.inspection.diff import diff
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import Program
from fxsurgery.progress import checkpoint
from fxsurgery.recipes import script
from fxsurgery.rewrite import Found, Match, Step
from fxsurgery.surgery import Surgery
from fxsurgery.view.picture.outline import members
from fxsurgery.view.picture.stage import Comparison, Stage, preview
from fxsurgery.view.workbench import exporting, lineage, skeleton
from fxsurgery.view.workbench.card import Card, card_types
from fxsurgery.view.workbench.catalogue import Catalogue, literal
from fxsurgery.view.workbench.excerpt import Excerpt
from fxsurgery.view.workbench.statistics import statistics
from fxsurgery.view.workbench.tasks import Tasks
from fxsurgery.view.workbench.worker import IDLE, WANTED


class Controller:
    """The page sends ``{"do": name, ...}``, and the method ``on_<name>`` takes the rest."""

    def __init__(self, surgery: Surgery, tasks: Tasks, namespace: Mapping[str, Any]) -> None:
        self.surgery, self.tasks, self.namespace = surgery, tasks, namespace
        self.stage = Stage(surgery.program)
        self.catalogue = Catalogue(surgery, namespace)
        self.chosen: str | None = None
        self.cursor: int | None = None
        self.fresh: Step | None = None  # The step just clicked, whose new nodes are marked.
        self.change = 0
        self.overlay = self.latest = ""
        self.tab = "graph"
        self.skeleton = ""
        self.hits: dict[str, Any] = {"query": "", "hits": [], "total": 0}
        self.measured: tuple[Node | None, dict[str, Any] | None] = (None, None)
        self._followed = surgery.steps
        self._previewed: Match | None = None
        self._compared: tuple[Bundle, Bundle] | None = None
        self._handed_out: dict[str, list[Node]] = {}  # The name in each skeleton, and its nodes.
        self.cards = {kind.name: kind(self) for kind in card_types()}

    def handle(self, action: str, arguments: Mapping[str, Any]) -> None:
        owners = (each for each in self.cards.values() if hasattr(each, f"on_{action}"))
        getattr(next(owners, self), f"on_{action}")(**arguments)

    @property
    def entry(self) -> str:
        return self.stage.program.entry

    @property
    def programs(self) -> list[Program]:
        """The entry's program after each number of steps, undone ones included."""
        return [bundle[self.entry] for bundle in self.surgery._bundles]

    @property
    def in_entry(self) -> dict[str, str]:
        """The keyword that names the entry on show, where there is a choice."""
        return {"entry": self.entry} if len(self.surgery.entries) > 1 else {}

    @property
    def found(self) -> Found | None:
        found = self.catalogue.found(self.chosen)
        return found if isinstance(found, Found) else None

    @property
    def match(self) -> Match | None:
        found = self.found
        return found[self.cursor] if found and self.cursor is not None else None

    def follow(self) -> None:
        """Catch up with the history and the user's rules, whoever changed them."""
        s, stage = self.surgery, self.stage
        if s.steps != self._followed:
            stage.show(s.entries[self.entry])
            names = [key[2:] for key in stage.selected if key.startswith("n:")]
            groups = [key for key in stage.selected if not key.startswith("n:")]
            now = lineage.carried(names, self._followed, s.steps, self.entry) if names else []
            stage.selected = [*groups, *(f"n:{name}" for name in now)]
            self._followed, self.cursor = s.steps, None
            self.tasks.drop("count")
        self.catalogue.update()
        if self.chosen not in self.catalogue.offered:
            self.chosen = None
        if self.cursor is not None and self.found is not None and self.cursor >= len(self.found):
            self.cursor = None
        if stage.previewed and self.match is not self._previewed:
            self._preview(self.match)

    def after_cell(self) -> None:
        self.catalogue.expire()
        if self.surgery.steps != self._followed:
            self.tasks.notice = None  # It told of another program.

    def work_ahead(self) -> None:
        """Start on the selection's statistics, the cards' figures and the next match count."""
        program, node = self.stage.inspected, next(iter(self.stage.selection()), None)
        if isinstance(node, Node) and self.measured[0] is not node:
            self.measured = (node, None)
            self.tasks.run_quietly("statistics", lambda: self._measure(program, node), WANTED)
        for card in self.cards.values():
            card.work_ahead()
        name = self.catalogue.uncounted(first=self.chosen)
        if name is not None and not self.tasks.is_running("count"):
            urgency = WANTED if name == self.chosen else IDLE
            self.tasks.run_quietly("count", lambda: self.catalogue.count(name), urgency)

    def _measure(self, program: Program, node: Node) -> None:
        try:
            outcome = statistics(program, node)
        except Exception as error:
            outcome = {"problem": in_words(error)}
        with self.tasks.lock:
            if self.measured[0] is node:
                self.measured = (node, outcome)

    # ------------------------------------------------------------------------------ reading

    def on_entry(self, name: str) -> None:
        comparison = self.stage.comparison
        self.show_entry(name)
        self.cursor = None
        if comparison is not None and not comparison.captions and self._compared is not None:
            self.compare(self._compared, comparison.titles, comparison.steps, stay=True)

    def show_entry(self, name: str) -> None:
        self.stage.show(self.surgery.entries[name])
        self.skeleton = ""

    def on_toggle(self, key: str) -> None:
        self.stage.explorer.toggle(key)

    def on_close(self) -> None:
        """Close the group around the selection, and select that."""
        stage = self.stage
        outline = stage.explorer.outline(stage.inspected)
        around = [group for item in stage.selection()[:1] for group in outline.ancestry(item)]
        if around and around[-1].key not in ("", stage.explorer.focus):
            stage.explorer.opened.discard(around[-1].key)
            stage.selected, self.skeleton = [around[-1].key], ""

    def on_focus(self, key: str) -> None:
        self.stage.previewed = None
        self.stage.explorer.show_only(self.stage.inspected, key)
        self.stage.look("start")

    def on_fold(self) -> None:
        self.stage.explorer.fold(self.stage.inspected)
        self.stage.look("start")

    def on_noise(self, shown: bool) -> None:
        self.stage.explorer.noise = shown

    def on_select(self, key: str | None, side: int = 0, add: bool = False) -> None:
        self.stage.select(key, side, add)
        self.skeleton = ""

    def select(self, chosen: Sequence[Node], around: Sequence[Node] = ()) -> None:
        """Select some nodes of the program on show, and look at them."""
        self.stage.selected = [f"n:{self.stage.program.names[node]}" for node in chosen]
        self.skeleton, self.tab = "", "graph"
        self.stage.go_to(around or chosen)

    def on_search(self, query: str) -> None:
        self.hits = self.stage.explorer.search(self.stage.inspected, query)

    def on_go(self, key: str) -> None:
        stage = self.stage
        item = stage.explorer.item(stage.inspected, key)
        if item is None:
            raise SurgeryError(f"{key.partition(':')[2]} is not in this program. Search again.")
        if isinstance(item, Node) and item.op == "call_function":
            flow = stage.explorer.outline(stage.inspected).flow
            stage.explorer.noise |= flow.shown_as(item) is None
        stage.selected, self.tab, self.skeleton = [key], "graph", ""
        stage.go_to([item])

    def on_tab(self, name: str) -> None:
        self.tab = name

    def on_graph(self) -> None:
        self.stage.show_graph()

    def on_skeleton(self) -> None:
        self._write("rule", ("my_rule", "my_pattern"), skeleton.rule_skeleton)

    def on_kernel(self) -> None:
        self._write("kernel", ("my_kernel", "my_reference"), skeleton.kernel_skeleton)

    def _write(self, what: str, stems: Sequence[str], writer: Callable[..., str]) -> None:
        stage, program, selected = self.stage, self.stage.inspected, self.stage.selected
        chosen = (node for item in stage.selection() for node in members(item))
        excerpt = Excerpt(stage.explorer.outline(program).flow.weights, chosen)
        others = (name for name, made_of in self._handed_out.items() if made_of != excerpt.nodes)
        suffix = skeleton.unused_suffix(stems, {*self.namespace, *self.surgery.rules, *others})

        def work() -> None:
            text = writer(program, excerpt, suffix)
            with self.tasks.lock:
                self._handed_out[stems[0] + suffix] = excerpt.nodes
                self.skeleton = text if stage.selected is selected else ""

        self.tasks.run(f"Making a {what}", "", work)

    def on_dismiss(self) -> None:
        self.tasks.notice = None

    def on_cancel(self) -> None:
        self.tasks.cancel()

    # ------------------------------------------------------------------------------- passes

    def on_choose(self, name: str | None) -> None:
        self.chosen, self.cursor, self.fresh = name, None, None
        self.stage.show_graph()
        if name is not None:
            self.overlay = ""
            self.tasks.code = f"s.find({self.catalogue.spelled(name)})"
            if self.found is None:
                self.tasks.drop("count")

    def on_option(self, name: str, text: str) -> None:
        assert self.chosen is not None
        self.catalogue.configure(self.chosen, name, text)
        self.on_choose(self.chosen)

    def on_walk(self, index: int, previewing: bool = False) -> None:
        if not self.found:
            raise SurgeryError("The program has changed, and this match is gone. Choose again.")
        self.cursor, self.tab, self.overlay = index % len(self.found), "graph", ""
        match = self.found[self.cursor]
        self.show_entry(match.entry)
        self.stage.go_to(match.nodes)
        if previewing:
            self._preview(match)
        self.tasks.code = f"s.find({self.catalogue.spelled(str(self.chosen))})[{self.cursor}]"

    def _preview(self, match: Match | None) -> None:
        self._previewed = match
        self.stage.previewed = preview(self.stage.program, match) if match else None

    def on_refusal(self, index: int) -> None:
        if self.found is None:
            raise SurgeryError("The program has changed since this refusal. Choose again.")
        refusal = self.found.refusals[index]
        self.show_entry(refusal.entry)
        self.select(refusal.nodes[:1])
        name = self.stage.program.names[refusal.nodes[0]]
        spelled = self.catalogue.spelled(str(self.chosen))
        self.tasks.code = script.call("why_not", spelled, at=name, **self.in_entry)

    def on_apply(
        self, one: bool = False, within: str | None = None, entry: str | None = None
    ) -> None:
        assert self.chosen is not None
        action = self.catalogue.action(self.chosen)
        if one and self.match is None:
            self.on_walk(0)
        at = self.match if one else None
        self.surgery._remember(action)
        self.make_step(
            f"Applying {action.name}", lambda s: s.apply(action, at=at, within=within, entry=entry)
        )

    def on_edit(self, edit: str, node: str, name: str = "", text: str = "") -> None:
        entry = self.entry
        if edit == "set_argument":
            value = literal(text)
            if repr(value) == repr(nodes.arguments(self.stage.program.node(node)).get(name)):
                self.tasks.say(f"{name} is {value!r} already.")
                return
            self.make_step(
                f"Setting {name}", lambda s: s.set_argument(node, name, value, entry=entry)
            )
        elif edit == "bypass":
            self.make_step(f"Bypassing {node}", lambda s: s.bypass(node, entry=entry))
        else:
            self.make_step(f"Exposing {node}", lambda s: s.expose(node, entry=entry))

    def make_step(self, label: str, call: Callable[[Surgery], Step]) -> None:
        """The step is made aside, since recording even an empty one discards the redo history."""

        def work() -> None:
            step = call(Surgery(self.surgery.entries))
            with self.tasks.lock:
                checkpoint()
                self.tasks.code = script.Script(self.namespace).step(step)
                if not step.changed:
                    why = f": {step.refusals[0].reason}" if step.refusals else ""
                    self.tasks.say(f"{step.name} changes nothing, so no step was added{why}.")
                    return
                self.fresh = self.surgery._record(step)
                self.tasks.say(repr(step).partition("\n")[0].replace("->", "→"), "done")

        self.tasks.run(label, "", work)

    # ------------------------------------------------------------------------------ history

    def on_undo(self) -> None:
        self.tasks.run("Undo", "s.undo()", self.surgery.undo, quick=True)

    def on_redo(self) -> None:
        self.tasks.run("Redo", "s.redo()", self.surgery.redo, quick=True)

    def on_jump(self, count: int) -> None:
        self.tasks.run("Jump", f"s.jump({count})", lambda: self.surgery.jump(count), quick=True)

    def on_compare(self, left: int, right: int) -> None:
        s = self.surgery
        names = ["original", *(f"after {step.name}" for step in (*s.steps, *s.undone))]
        sides = (s._bundles[left], s._bundles[right])
        self.compare(sides, (names[left], names[right]), (left, right))

    def compare(
        self,
        sides: tuple[Bundle, Bundle],
        titles: tuple[str, str],
        steps: tuple[int, int] | None = None,
        stay: bool = False,
    ) -> None:
        """Unless told to ``stay``, it leaves an entry that has no change for one that has."""
        s, stage = self.surgery, self.stage
        changed = [name for name in s.entries if sides[0][name] is not sides[1][name]]
        entry = self.entry if stay or self.entry in changed or not changed else changed[0]

        def work() -> None:
            compared = diff(sides[0][entry], sides[1][entry])
            with self.tasks.lock:
                self.show_entry(entry)
                stage.comparison = Comparison(steps, titles, compared, stage.explorer.branch())
                self._compared = sides
                stage.selected, self.tab = [], "graph"
                self.on_change(0)

        code = f"fxs.diff({', '.join(_spelled(s, side[entry]) for side in sides)})"
        self.tasks.run("Comparing", code if steps else "", work, quick=True)

    def on_change(self, index: int) -> None:
        if self.stage.comparison is not None:
            self.change = index % max(len(self.stage.comparison.diff.changes), 1)
            self.stage.go_to_change(self.change)

    # ---------------------------------------------------------------------- measure, export

    def measure(self, label: str, code: str, call: Callable[[], object], card: Card) -> None:
        """Make a call, then put the card that tells of it first, with its overlay."""

        def work() -> None:
            call()
            with self.tasks.lock:
                self.latest = card.name
                self.on_overlay(card.name if card.overlay_label else "")

        self.tasks.run(label, code, work)

    def on_overlay(self, name: str) -> None:
        self.overlay, self.tab, self.fresh = name, "graph", None
        self.stage.show_graph()

    def on_export(self, path: str, portable: bool = False, replace: bool = False) -> None:
        file = exporting.target(path)
        if file.is_file() and not replace:
            again = {"do": "export", "path": path, "portable": portable, "replace": True}
            self.tasks.say(f"{file} exists.", "warning", offer="Replace it", message=again)
            return
        code, save = exporting.saving(self.surgery, self.stage, file, portable)
        self.tasks.run("Saving", code, lambda: self.tasks.say(f"Saved {save().resolve()}", "done"))


def _spelled(s: Surgery, program: Program) -> str:
    """How a cell would name a program of the history."""
    steps = [f"s.steps[{i}]" for i in range(len(s.steps))]
    steps += [f"s.undone[{i}]" for i in range(len(s.undone))]
    if program is s.original:
        return "s.original"
    for side, index in (("after", 1), ("before", 0)):
        for name, step in zip(steps, (*s.steps, *s.undone), strict=True):
            if getattr(step, side) is program:
                return f"{name}.{side}"
            if step.ends[index].get(program.entry) is program:
                return f"{name}.ends[{index}][{program.entry!r}]"
    return f"s.entries[{program.entry!r}]"
