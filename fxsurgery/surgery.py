"""The history of a model under surgery, and the one object that users talk to."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from fxsurgery import passes
from fxsurgery.errors import ExportError, RewriteError, SurgeryError, SurgeryWarning
from fxsurgery.export import files
from fxsurgery.export.module import ProgramModule
from fxsurgery.ir.capture import capture
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import edits, search
from fxsurgery.rewrite.match import Found, Match, counted
from fxsurgery.rewrite.parameters import name_of
from fxsurgery.rewrite.passes import Pass, as_pass
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import Accuracy, Proposal, Rule
from fxsurgery.rewrite.step import Step, rewrite

Action = Pass | Rule | Sequence[Pass | Rule]
Place = Match | Node | str


class Surgery:
    """A model's graph and the steps applied to it. The model itself is never changed.

    ``model`` is an ``nn.Module``, a function, a ``GraphModule``, an ``ExportedProgram``, an
    ``EdgeProgramManager`` or the path of a ``.pt2`` file. Example inputs may be left out where
    it carries its own.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
    ) -> None:
        self.original: Program = capture(model, args, kwargs, dynamic_shapes)
        # One assignment changes both, so that an interrupt cannot leave half a step.
        self._history: tuple[tuple[Step, ...], int] = ((), 0)
        self._observers: list[Callable[[], None]] = []

    def __repr__(self) -> str:
        steps = counted(len(self.steps), "step", "steps")
        return f"<Surgery on {self.original.name}: {steps}, {len(self.program.nodes)} nodes>"

    # ------------------------------------------------------------------------------ history

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps that led to the current program."""
        steps, applied = self._history
        return steps[:applied]

    @property
    def undone(self) -> tuple[Step, ...]:
        """The steps that ``redo`` would apply again, next first."""
        steps, applied = self._history
        return steps[applied:]

    @property
    def program(self) -> Program:
        steps, applied = self._history
        return steps[applied - 1].after if applied else self.original

    def undo(self) -> Step:
        """Take back the last step, and return it."""
        steps, applied = self._history
        if not applied:
            raise SurgeryError("There is no step to undo.")
        self._move(steps, applied - 1)
        return steps[applied - 1]

    def redo(self) -> Step:
        """Apply the last undone step again, and return it."""
        steps, applied = self._history
        if applied == len(steps):
            raise SurgeryError("There is no step to redo: only undo leaves one.")
        self._move(steps, applied + 1)
        return steps[applied]

    def jump(self, count: int) -> None:
        """Undo or redo until ``count`` steps are applied. 0 is the original."""
        steps, _ = self._history
        if not 0 <= count <= len(steps):
            raise SurgeryError(f"Cannot jump to step {count}: choose from 0 to {len(steps)}.")
        self._move(steps, count)

    def _record(self, step: Step) -> Step:
        self._move((*self.steps, step), len(self.steps) + 1)
        return step

    def _move(self, steps: tuple[Step, ...], applied: int) -> None:
        self._history = (steps, applied)
        self._notify()

    def _notify(self) -> None:
        for observer in list(self._observers):
            observer()

    # -------------------------------------------------------------------------------- rules

    def find(self, action: Action, *, within: str | None = None) -> Found:
        """Where a pass or rule would apply; ``.refusals`` says where it nearly would."""
        self.program.check_module(within or "")
        return search.search(as_pass(action), search.program_scopes(self.program), within=within)

    def why_not(self, action: Action, at: Node | str | None = None) -> Refusal:
        """The nearest miss that involves the node ``at``, or the nearest of all."""
        node = None if at is None else self.program.node(at)
        return search.why_not(as_pass(action), search.program_scopes(self.program), node)

    def apply(
        self,
        action: Action,
        *,
        within: str | None = None,
        at: Place | Iterable[Place] | None = None,
    ) -> Step:
        """Apply a pass or rule everywhere, ``within`` a module (a glob), or ``at`` some matches.

        ``at`` takes matches from ``find``, or the nodes at which they end.
        """
        program, chosen = self.program, as_pass(action)
        if at is None:
            found = self.find(chosen, within=within)
            arguments: dict[str, Any] = {"within": within} if within else {}
        elif within is not None:
            raise SurgeryError("Pass within= or at=, not both.")
        else:
            found = search.search_at(chosen, program, _several(at))
            names = [program.names[match.root] for match in found]
            arguments = {"at": names[0] if len(names) == 1 else names}
        broken = next((refusal for refusal in found.refusals if refusal.error), None)
        if broken is not None and not found:
            warnings.warn(f"Nothing was rewritten. {broken}", SurgeryWarning, stacklevel=2)
        after, sites = rewrite(program, found.matches)
        code = _call("apply", _spelled(action), **arguments)
        step = Step(
            chosen.name,
            program,
            after,
            found.matches,
            found.refusals,
            sites,
            chosen,
            arguments,
            code,
        )
        return self._record(step)

    # -------------------------------------------------------------------------------- edits

    def replace(
        self,
        nodes: Node | str | Iterable[Node | str],
        function: Callable[..., Any],
        *,
        accuracy: Accuracy = "rounding",
    ) -> Step:
        """Replace a node or a region with a PyTorch function.

        It takes the tensors that enter the region, in order of first use, and returns those
        that leave it, in graph order.
        """
        region = [self.program.node(node) for node in _several(nodes)]
        if not region:
            raise RewriteError("There is nothing to replace: name at least one node.")
        names = [self.program.names[node] for node in region]
        proposal = edits.replacing(region, function)
        return self._edit("replace", proposal, accuracy, nodes=names, function=function)

    def insert_after(
        self, node: Node | str, function: Callable[..., Any], *, accuracy: Accuracy = "rounding"
    ) -> Step:
        """Pass a node's value through a function before anything reads it."""
        node = self.program.node(node)
        proposal = edits.inserting_after(node, function)
        return self._edit("insert_after", proposal, accuracy, node=node, function=function)

    def bypass(
        self, node: Node | str, to: Node | str | None = None, *, accuracy: Accuracy = "rounding"
    ) -> Step:
        """Let a node's readers read its first tensor input instead, or the node ``to``."""
        node, target = self.program.node(node), None if to is None else self.program.node(to)
        extra = {} if target is None else {"to": target}
        return self._edit("bypass", edits.bypassing(node, target), accuracy, node=node, **extra)

    def set_argument(
        self, node: Node | str, name: str, value: Any, *, accuracy: Accuracy = "rounding"
    ) -> Step:
        """Change one argument of a node, named as in the operator's schema."""
        node = self.program.node(node)
        proposal = edits.setting_argument(node, name, value)
        return self._edit("set_argument", proposal, accuracy, node=node, name=name, value=value)

    def expose(self, node: Node | str, name: str | None = None) -> Step:
        """Return a node's value too. The program then gives ``(outputs, {name: value})``."""
        program, node = self.program, self.program.node(node)
        arguments = {"node": node.name, "name": name or node.name}
        after = edits.exposing(program, node, arguments["name"])
        code = _call("expose", **arguments)
        return self._record(
            Step("expose", program, after, action="expose", arguments=arguments, code=code)
        )

    def _edit(self, edit: str, proposal: Proposal, accuracy: Accuracy, /, **given: Any) -> Step:
        program = self.program
        match = edits.planned(program, edit, proposal, accuracy)
        after, sites = rewrite(program, [match])
        arguments = {
            key: program.names[value] if isinstance(value, Node) and key != "value" else value
            for key, value in given.items()
        }
        if accuracy != "rounding":
            arguments["accuracy"] = accuracy
        code = _call(edit, **arguments)
        return self._record(Step(edit, program, after, (match,), (), sites, edit, arguments, code))

    # ------------------------------------------------------------------------------- export

    def module(self) -> nn.Module:
        """The current program as a module that is called like the original."""
        return ProgramModule(self.program)

    def exported(self) -> ExportedProgram:
        return self.program.exported()

    def to_edge(self, compile_config: Any = None) -> Any:
        """The current program as an ExecuTorch ``EdgeProgramManager``."""
        return files.to_edge(self.program, compile_config)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the current program to a ``.pt2`` file. A failure leaves an old file whole."""
        if Path(path).suffix != ".pt2":
            raise ExportError(f"Cannot tell the format of {path}: end its name with .pt2.")
        files.save_pt2(self.program, path)
        return Path(path)


def _several(places: Any) -> list[Any]:
    return [places] if isinstance(places, Match | Node | str) else list(places)


def _spelled(action: Any) -> str:
    if isinstance(action, list | tuple):
        return f"[{', '.join(map(_spelled, action))}]"
    if isinstance(action, Pass):
        built_in = passes.BUILTIN.get(action.name)
        return ("passes." if built_in and built_in.build is action.build else "") + repr(action)
    return action.name if isinstance(action, Rule) else name_of(action)


def _call(method: str, /, *spelled: str, **arguments: Any) -> str:
    def source(value: Any) -> str:
        if isinstance(value, Node):
            return f"s.program.node({value.name!r})"
        return name_of(value).replace("<lambda>", "...") if callable(value) else repr(value)

    given = [*spelled, *(f"{name}={source(value)}" for name, value in arguments.items())]
    return f"s.{method}({', '.join(given)})"
