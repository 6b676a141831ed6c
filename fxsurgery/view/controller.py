"""What each click does. Those that change anything make one call on ``Surgery``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.fx import Node

from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.ir.diff import diff
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Found, Match, Step
from fxsurgery.surgery import Surgery
from fxsurgery.view.catalogue import Catalogue, literal
from fxsurgery.view.drawing import Drawing
from fxsurgery.view.outline import members
from fxsurgery.view.overlays import located
from fxsurgery.view.skeleton import skeleton
from fxsurgery.view.stage import Comparison, Stage, preview
from fxsurgery.view.statistics import statistics
from fxsurgery.view.tasks import Tasks
from fxsurgery.view.worker import IDLE, WANTED

_PICTURES = (".svg", ".png", ".dot")


class Controller:
    """The page sends ``{"do": name, ...}``, and the method ``on_<name>`` takes the rest."""

    def __init__(self, surgery: Surgery, tasks: Tasks, namespace: Mapping[str, Any]) -> None:
        self.surgery, self.tasks = surgery, tasks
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

    @property
    def programs(self) -> list[Program]:
        """The program after each number of steps, undone ones included."""
        s = self.surgery
        return [s.original, *(step.after for step in (*s.steps, *s.undone))]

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
        if stage.program is not s.program:
            stage.show_graph()
            stage.program, self.cursor = s.program, None
            self.tasks.drop("count")
        self.catalogue.update(stage.program)
        if self.chosen not in self.catalogue.offered:
            self.chosen = None
        if self.found is None:
            self.cursor = None

    def work_ahead(self) -> None:
        """Start on the selection's statistics, and on the next match count."""
        program, node = self.stage.inspected, next(iter(self.stage.selection()), None)
        if isinstance(node, Node) and self.measured[0] is not node:
            self.measured = (node, None)
            self.tasks.run_quietly("statistics", lambda: self._measure(program, node), WANTED)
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

    def on_toggle(self, key: str) -> None:
        self.stage.explorer.toggle(key)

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
        stage = self.stage
        flow = stage.explorer.outline(stage.inspected).flow
        self.skeleton = skeleton(flow, (n for item in stage.selection() for n in members(item)))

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
        self.stage.show_graph()
        self.stage.go_to(match.nodes)
        if previewing:
            self.stage.previewed = preview(self.stage.program, match)
        self.tasks.code = f"s.find({self.catalogue.spelled(str(self.chosen))})[{self.cursor}]"

    def on_refusal(self, index: int) -> None:
        if self.found is None:
            raise SurgeryError("The program has changed since this refusal. Choose again.")
        refusal = self.found.refusals[index]
        self.stage.show_graph()
        names = [self.stage.program.names[node] for node in refusal.nodes]
        self.stage.selected, self.tab = [f"n:{names[0]}"], "graph"
        self.stage.go_to(refusal.nodes[:1])
        self.tasks.code = f"s.why_not({self.catalogue.spelled(str(self.chosen))}, at={names[0]!r})"

    def on_apply(self, one: bool = False, within: str | None = None) -> None:
        assert self.chosen is not None
        action = self.catalogue.action(self.chosen)
        if one and self.match is None:
            self.on_walk(0)
        at = self.match if one else None
        self._step(f"Applying {action.name}", lambda s: s.apply(action, at=at, within=within))

    def on_edit(self, edit: str, node: str, name: str = "", text: str = "") -> None:
        if edit == "set_argument":
            value = literal(text)
            self._step(f"Setting {name}", lambda s: s.set_argument(node, name, value))
        elif edit == "bypass":
            self._step(f"Bypassing {node}", lambda s: s.bypass(node))
        else:
            self._step(f"Exposing {node}", lambda s: s.expose(node))

    def _step(self, label: str, call: Callable[[Surgery], Step]) -> None:
        def work() -> None:
            step = self.fresh = call(self.surgery)
            self.tasks.code = step.code
            self.tasks.say(repr(step).partition("\n")[0].replace("->", "→"), "done")

        self.tasks.run(label, "", work)

    # ------------------------------------------------------------------------------ history

    def on_undo(self) -> None:
        self.tasks.run("Undo", "s.undo()", self.surgery.undo)

    def on_redo(self) -> None:
        self.tasks.run("Redo", "s.redo()", self.surgery.redo)

    def on_jump(self, count: int) -> None:
        self.tasks.run("Jump", f"s.jump({count})", lambda: self.surgery.jump(count))

    def on_compare(self, left: int, right: int) -> None:
        s, stage, programs = self.surgery, self.stage, self.programs
        names = ["original", *(f"after {step.name}" for step in (*s.steps, *s.undone))]
        titles = (names[left], names[right])

        def work() -> None:
            compared = diff(programs[left], programs[right])
            with self.tasks.lock:
                stage.show_graph()
                stage.comparison = Comparison(
                    (left, right), titles, compared, stage.explorer.branch()
                )
                stage.selected, self.tab = [], "graph"
                self.on_change(0)

        def spelled(count: int) -> str:
            later = count - len(s.steps) - 1
            step = f"s.undone[{later}]" if later >= 0 else f"s.steps[{count - 1}]"
            return f"{step}.after" if count else "s.original"

        self.tasks.run("Comparing", f"fxs.diff({spelled(left)}, {spelled(right)})", work)

    def on_change(self, index: int) -> None:
        if self.stage.comparison is not None:
            self.change = index % max(len(self.stage.comparison.diff.changes), 1)
            self.stage.go_to_change(self.change)

    # ---------------------------------------------------------------------- measure, export

    def on_verify(self) -> None:
        self._measuring("Verifying", "s.verify()", lambda: self.surgery.verify(), "error")

    def on_profile(self) -> None:
        self._measuring("Profiling", "s.profile()", lambda: self.surgery.profile(), "time")

    def on_optimize(self, lossy: bool = False) -> None:
        def work() -> None:
            self.tasks.say(self.surgery.optimize(lossy=lossy).summary, "done")

        self.tasks.run("Optimizing", f"s.optimize({'lossy=True' if lossy else ''})", work)

    def _measuring(self, label: str, code: str, call: Callable[[], object], overlay: str) -> None:
        def work() -> None:
            call()
            with self.tasks.lock:
                self.latest = overlay
                self.on_overlay(overlay)

        self.tasks.run(label, code, work)

    def on_overlay(self, name: str) -> None:
        self.overlay, self.tab, self.fresh = name, "graph", None
        self.stage.show_graph()

    def on_failure(self, index: int) -> None:
        self.on_overlay("error")
        report = self.surgery.last_report
        assert report is not None
        site = dict(located(report, self.surgery.steps)).get(report.verdicts[index])
        if site is None:
            raise SurgeryError("That site is not in the current program. Verify again.")
        self.stage.selected = [f"n:{self.stage.program.names[node]}" for node in site[-1:]]
        self.stage.go_to(site)

    def on_export(self, path: str, portable: bool = False, replace: bool = False) -> None:
        file = Path(path.strip()).expanduser()
        if file.is_file() and not replace:
            again = {"do": "export", "path": path, "portable": portable, "replace": True}
            self.tasks.say(f"{file} exists.", "warning", offer="Replace it", message=again)
            return
        if file.suffix.lower() in _PICTURES:
            scene = self.stage.explorer.picture(self.stage.inspected).scene
            opened = sorted(f.group.module for f in scene.frames.values() if f.group.module)
            within = f", within={scene.root.group.module!r}" if scene.root.group.module else ""
            noise = ", noise=True" if self.stage.explorer.noise else ""
            code = f"fxs.draw(s.program{within}, expand={opened!r}{noise}).save({str(file)!r})"
            self._saving(code, lambda: Drawing(scene).save(file))
        else:
            code = f"s.save({str(file)!r}{', portable=True' if portable else ''})"
            self._saving(code, lambda: self.surgery.save(file, portable=portable))

    def _saving(self, code: str, save: Callable[[], Path]) -> None:
        self.tasks.run("Saving", code, lambda: self.tasks.say(f"Saved {save().resolve()}", "done"))
