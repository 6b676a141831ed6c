"""The history of a model under surgery, and the one object that users talk to."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node

from fxsurgery.errors import ExportError, RewriteError, SurgeryError, SurgeryWarning
from fxsurgery.export import files, script
from fxsurgery.export.cuda_graph import CudaGraphModule
from fxsurgery.export.module import ProgramModule
from fxsurgery.export.recipe import Recipe
from fxsurgery.export.recipe_recording import record
from fxsurgery.export.recipe_replay import replay
from fxsurgery.history import History
from fxsurgery.ir.calling import as_inputs
from fxsurgery.ir.capture import capture
from fxsurgery.ir.cutting import cut
from fxsurgery.ir.diff import Diff, diff
from fxsurgery.ir.program import Program
from fxsurgery.ir.query import Selection, select
from fxsurgery.ir.summary import Summary, summary
from fxsurgery.measure.optimize import Optimization, optimize
from fxsurgery.measure.profile import Profile, profile
from fxsurgery.measure.report import Report
from fxsurgery.measure.verify import verify
from fxsurgery.rewrite import edits, foreign, search
from fxsurgery.rewrite.match import Found, Match, counted
from fxsurgery.rewrite.passes import Pass, as_pass
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import Accuracy, Proposal, Rule
from fxsurgery.rewrite.step import Step, rewrite

Action = Pass | Rule | Sequence[Pass | Rule]
Place = Match | Node | str


class Surgery(History):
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
        super().__init__(capture(model, args, kwargs, dynamic_shapes))
        self.rules: dict[str, Pass | Rule] = {}
        self.last_report: Report | None = None
        self.last_profile: Profile | None = None

    def __repr__(self) -> str:
        steps = counted(len(self.steps), "step", "steps")
        return f"<Surgery on {self.original.name}: {steps}, {len(self.program.nodes)} nodes>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from fxsurgery.view.workbench import Workbench

        return Workbench(self)._repr_mimebundle_(**options)

    def _ipython_display_(self) -> None:
        from fxsurgery.view.workbench import Workbench

        Workbench(self)._ipython_display_()

    # ------------------------------------------------------------------------------ inspect

    def select(
        self,
        op: Any = None,
        *,
        module: str | None = None,
        shape: Sequence[Any] | None = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
        where: Callable[[Node], Any] | None = None,
    ) -> Selection:
        """The nodes that pass every test given."""
        return select(
            self.program, op, module=module, shape=shape, dtype=dtype, name=name, where=where
        )

    def summary(
        self,
        *,
        by: Literal["module", "op"] = "module",
        within: str | None = None,
        depth: int | None = None,
    ) -> Summary:
        """Ops, parameters, FLOPs and bytes, by module or by operator."""
        return summary(self.program, by=by, within=within, depth=depth)

    def diff(self) -> Diff:
        """What differs between the original and the current program."""
        return diff(self.original, self.program)

    def cut(self, what: Any, *, inputs: Any = None) -> Surgery:
        """A module, some nodes or a match, as a model of its own with its real inputs."""
        return Surgery(cut(self.program, what, None if inputs is None else as_inputs(inputs)))

    # -------------------------------------------------------------------------------- rules

    def find(self, action: Action, *, within: str | None = None) -> Found:
        """Where a pass or rule would apply; ``.refusals`` says where it nearly would."""
        self._remember(action)
        return search.search_program(as_pass(action), self.program, within)

    def why_not(self, action: Action, at: Node | str | None = None) -> Refusal:
        """The nearest miss that involves the node ``at``, or the nearest of all."""
        self._remember(action)
        node = None if at is None else self.program.node(at)
        return search.why_not(as_pass(action), search.program_scopes(self.program), node)

    def apply(
        self,
        action: Action | Callable[..., Any],
        *,
        within: str | None = None,
        at: Place | Iterable[Place] | None = None,
        accuracy: Accuracy | None = None,
    ) -> Step:
        """Apply a pass or rule everywhere, ``within`` a module (a glob), or ``at`` some matches.

        ``at`` takes matches from ``find``, or the nodes at which they end. ``action`` may
        also be a ``PassBase``, an ``ExportPass`` or a function that edits a ``GraphModule``;
        ``accuracy`` is then what verification holds it to.
        """
        if foreign.is_foreign(action):
            if within is not None or at is not None:
                raise SurgeryError(
                    "A pass from another library runs on the whole graph: leave out within= and "
                    "at=, or apply it to s.cut(...)."
                )
            return self._record(
                foreign.apply(self.program, action, accuracy=accuracy or "rounding")
            )
        if accuracy is not None:
            raise SurgeryError("A rule declares its own accuracy: pass accuracy= to fxs.rule.")
        self._remember(action)
        step = _step(self.program, action, within, at)
        broken = next((refusal for refusal in step.refusals if refusal.error), None)
        if broken is not None and not step.matches:
            warnings.warn(f"Nothing was rewritten. {broken}", SurgeryWarning, stacklevel=2)
        return self._record(step)

    def _remember(self, action: Any) -> None:
        """Keep the user's own rules for the workbench; a redefined one replaces its namesake."""
        for each in action if isinstance(action, list | tuple) else [action]:
            own = isinstance(each, Pass | Rule) and not script.is_built_in(each)
            if own and self.rules.get(each.name) is not each:
                self.rules[each.name] = each
                self._notify()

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
        code = script.call("expose", **arguments)
        return self._record(
            Step("expose", program, after, action="expose", arguments=arguments, code=code)
        )

    def _edit(self, edit: str, proposal: Proposal, accuracy: Accuracy, /, **given: Any) -> Step:
        if not callable(proposal.function):
            raise RewriteError(f"{edit} takes a PyTorch function, not {proposal.function!r:.50}.")
        program = self.program
        match = edits.planned(program, edit, proposal, accuracy)
        after, sites = rewrite(program, [match])
        arguments = {
            key: program.names[value] if isinstance(value, Node) and key != "value" else value
            for key, value in given.items()
        }
        if accuracy != "rounding":
            arguments["accuracy"] = accuracy
        code = script.call(edit, **arguments)
        step = Step(
            edit,
            program,
            after,
            matches=(match,),
            sites=sites,
            action=edit,
            arguments=arguments,
            code=code,
        )
        return self._record(step)

    # ------------------------------------------------------------------------------ measure

    def verify(self, *, device: Any = None, inputs: Any = None) -> Report:
        """Check every rewritten site against float64, on the GPU when there is one."""
        self.last_report = verify(self.original, self.steps, device=device, inputs=inputs)
        self._notify()
        return self.last_report

    def profile(self, *, device: Any = None, inputs: Any = None) -> Profile:
        """Time the program after each step, and say where the time goes."""
        self.last_profile = profile(self.original, self.steps, device=device, inputs=inputs)
        self._notify()
        return self.last_profile

    def optimize(
        self,
        *,
        lossy: bool = False,
        device: Any = None,
        inputs: Any = None,
        cuda_graph: bool = False,
    ) -> Optimization:
        """Apply the built-in passes, keeping those that verify and are no slower on the device.

        ``lossy`` admits FP8. ``cuda_graph`` judges speed as ``module(cuda_graph=True)`` has it.
        """
        result = optimize(
            self.program, _step, lossy=lossy, device=device, inputs=inputs, cuda_graph=cuda_graph
        )
        self._extend(result.steps)
        return result

    # ------------------------------------------------------------------------------- export

    @property
    def recipe(self) -> Recipe:
        """The steps so far, as data to save and replay."""
        return record(self.steps)

    def replay(
        self, recipe: Recipe | str | os.PathLike[str], *, rules: Any = ()
    ) -> tuple[Step, ...]:
        """Apply a recipe's steps, all or none. ``rules`` hands in your own rules and functions."""
        scratch = Surgery(self.program)
        replay(scratch, recipe, rules)
        self.rules.update(scratch.rules)
        self._extend(scratch.steps)
        return scratch.steps

    def module(self, *, cuda_graph: bool = False) -> nn.Module:
        """The current program as a module that is called like the original."""
        return CudaGraphModule(self.program) if cuda_graph else ProgramModule(self.program)

    def exported(self) -> ExportedProgram:
        return self.program.exported()

    def to_edge(self, compile_config: Any = None) -> Any:
        """The current program as an ExecuTorch ``EdgeProgramManager``."""
        return files.to_edge(self.program, compile_config)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        portable: bool = False,
        check: bool | None = None,
        backend: files.Backend | None = None,
    ) -> Path:
        """Write a ``.pt2``, ``.pte`` or ``.py`` file, or an ``.html`` report of the history.

        ``portable`` leaves only PyTorch's own operators. ``check`` runs the file in a fresh
        process first; by default only one delegated to XNNPACK. A failure leaves an old file whole.
        """
        if Path(path).suffix != ".html":
            return files.save(self.program, path, portable=portable, check=check, backend=backend)
        if portable or check or backend:
            raise ExportError("A report takes no portable=, check= or backend=. Leave them out.")
        from fxsurgery.view.report import save_report

        save_report(self, path)
        return Path(path)


def _several(places: Any) -> list[Any]:
    if not isinstance(places, Match | Node | Iterable):
        raise SurgeryError(
            f"{places!r:.50} names no place. Pass a match (found[0]), a node or its name."
        )
    return [places] if isinstance(places, Match | Node | str) else list(places)


def _step(program: Program, action: Any, within: str | None = None, at: Any = None) -> Step:
    chosen = as_pass(action)
    if at is None:
        found = search.search_program(chosen, program, within)
        arguments: dict[str, Any] = {"within": within} if within else {}
    elif within is not None:
        raise SurgeryError("Pass within= or at=, not both.")
    else:
        found = search.search_at(chosen, program, _several(at))
        names = [program.names[match.root] for match in found]
        arguments = {"at": names[0] if len(names) == 1 else names}
    after, sites = rewrite(program, found.matches)
    return Step(
        chosen.name,
        program,
        after,
        matches=found.matches,
        refusals=found.refusals,
        sites=sites,
        action=chosen,
        arguments=arguments,
        code=script.call("apply", script.spelled(action), **arguments),
        rules=tuple(rule.name for rule in chosen.rules),
    )
