"""The history of a model under surgery, and the one object that users talk to."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fxsurgery.capture.entries import capture_bundle
from fxsurgery.capture.generation import capture_generation
from fxsurgery.capture.parts import Parts, capture_parts
from fxsurgery.editing import EditableHistory
from fxsurgery.errors import CaptureError, ExportError, SurgeryError, SurgeryWarning
from fxsurgery.export import checkpoint, files
from fxsurgery.inspection.cutting import cut
from fxsurgery.inspection.diff import Diff, diff
from fxsurgery.inspection.rank_cost import rank_cost
from fxsurgery.inspection.selection import Selection, select
from fxsurgery.inspection.summary import Summary, summary
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import as_inputs
from fxsurgery.optimize import Optimization, optimize
from fxsurgery.optimize.sensitivity import Sensitivity, sensitivity
from fxsurgery.parallel import job
from fxsurgery.parallel.loading import with_weights
from fxsurgery.recipes import script
from fxsurgery.recipes.recipe import Recipe
from fxsurgery.recipes.recording import recipe_of
from fxsurgery.recipes.replay import replay
from fxsurgery.rewrite import applying, foreign
from fxsurgery.rewrite.applying import Place
from fxsurgery.rewrite.match import Found, counted
from fxsurgery.rewrite.passes import Pass, as_pass
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import Accuracy, Rule
from fxsurgery.rewrite.step import Step
from fxsurgery.runtime.module import ProgramModule
from fxsurgery.runtime.parts import with_parts
from fxsurgery.timing.profile import Profile, profile
from fxsurgery.timing.stopwatch import Form
from fxsurgery.verify.budget import Budget
from fxsurgery.verify.generation import check_against_model
from fxsurgery.verify.ranks import verify_history
from fxsurgery.verify.report import Report

Action = Pass | Rule | Sequence[Pass | Rule]


class Surgery(EditableHistory):
    """A model's graph and the steps applied to it. The model itself is never changed.

    ``model`` is an ``nn.Module``, a function, a ``GraphModule``, an ``ExportedProgram``, an
    ``EdgeProgramManager`` or the path of a ``.pt2`` file. Example inputs may be left out where
    it carries its own. ``entries`` captures several methods of a module over one set of weights
    and state; it has their example inputs by name. ``parts`` captures submodules as entries: globs
    name them, or ``"auto"`` takes the largest that export.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        *,
        entries: Mapping[str, Any] | None = None,
        parts: str | Sequence[str] | None = None,
    ) -> None:
        self._parts: Parts | None = None
        if parts is not None:
            if entries is not None:
                raise CaptureError("Pass entries= or parts=, not both: each part is an entry.")
            self._parts = capture_parts(model, as_inputs(args, kwargs), parts, dynamic_shapes)
            model, args, kwargs, dynamic_shapes = self._parts.captured, None, None, None
        super().__init__(capture_bundle(model, args, kwargs, dynamic_shapes, entries))
        self.rules: dict[str, Pass | Rule] = {}
        is_eager = callable(model) and not isinstance(model, GraphModule) and entries is None
        self._model = model if is_eager else None

    @classmethod
    def for_generation(
        cls, model: Any, max_length: int = 1024, batch: int = 1, *, logits_to_keep: int = 1
    ) -> Surgery:
        """A Hugging Face model with its cache, as the entries ``prefill`` and ``decode``.

        ``module().generate`` then takes up to ``batch`` rows of up to ``max_length`` tokens.
        ``logits_to_keep=0`` makes ``prefill`` give the logits of every position.
        """
        bundle = capture_generation(model, max_length, batch, logits_to_keep)
        check_against_model(bundle, model)
        made = cls(bundle)
        made._model = model
        return made

    @property
    def left_in_python(self) -> Mapping[str, str]:
        """With ``parts=``: why each module that was tried, by path, did not become a part."""
        return {} if self._parts is None else self._parts.left

    def __repr__(self) -> str:
        steps = counted(len(self.steps), "step", "steps")
        size = sum(len(program.nodes) for program in self.entries.values())
        entries = f" in {', '.join(self.entries)}" if len(self.entries) > 1 else ""
        if self._parts is not None:
            left = counted(len(self.left_in_python), "module", "modules")
            entries = f" in {counted(len(self.entries), 'part', 'parts')}, {left} left in Python"
        return f"<Surgery on {self.original.name}: {steps}, {size} nodes{entries}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from fxsurgery.view.workbench.widget import Workbench

        return Workbench(self)._repr_mimebundle_(**options)

    def _ipython_display_(self) -> None:
        from fxsurgery.view.workbench.widget import Workbench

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
        entry: str | None = None,
    ) -> Selection:
        """The nodes that pass every test given, of the first entry unless another is named."""
        program = self.entries.only(entry).first
        return select(program, op, module=module, shape=shape, dtype=dtype, name=name, where=where)

    def summary(
        self,
        *,
        by: Literal["module", "op"] = "module",
        within: str | None = None,
        depth: int | None = None,
        entry: str | None = None,
    ) -> Summary:
        """Ops, parameters, FLOPs and bytes, by module or by operator."""
        found = summary(self.entries.only(entry).first, by=by, within=within, depth=depth)
        found.rank = rank_cost(self.entries, entry)
        return found

    def diff(self, *, entry: str | None = None) -> Diff:
        """What differs between the original and the current program."""
        return diff(self._bundles[0].only(entry), self.entries.only(entry))

    def cut(self, what: Any, *, inputs: Any = None, entry: str | None = None) -> Surgery:
        """A module, some nodes or a match, as a model of its own with its real inputs."""
        program = self._holding(what, entry)
        return Surgery(cut(program, what, None if inputs is None else as_inputs(inputs)))

    # -------------------------------------------------------------------------------- rules

    def find(self, action: Action, *, within: str | None = None, entry: str | None = None) -> Found:
        """Where a pass or rule would apply; ``.refusals`` says where it nearly would."""
        self._remember(action)
        return applying.find(as_pass(action), self.entries, within, entry)

    def why_not(
        self, action: Action, at: Node | str | None = None, *, entry: str | None = None
    ) -> Refusal:
        """The nearest miss that involves the node ``at``, or the nearest of all."""
        self._remember(action)
        return applying.why_not(as_pass(action), self.entries.only(entry), at)

    def apply(
        self,
        action: Action | Callable[..., Any],
        *,
        within: str | None = None,
        at: Place | Iterable[Place] | None = None,
        accuracy: Accuracy | None = None,
        entry: str | None = None,
    ) -> Step:
        """Apply a pass or rule everywhere, ``within`` a module (a glob), or ``at`` some matches.

        ``at`` takes matches from ``find``, or the nodes at which they end. ``action`` may
        also be a ``PassBase``, an ``ExportPass`` or a function that edits a ``GraphModule``;
        ``accuracy`` is then what verification holds it to. It is one step for all entries, or for
        the one that ``entry`` names.
        """
        if foreign.is_foreign(action):
            if within is not None or at is not None:
                raise SurgeryError(
                    "A pass from another library runs on the whole graph: leave out within= and "
                    "at=, or apply it to s.cut(...)."
                )
            step = foreign.applied(self.entries, action, accuracy or "rounding", entry)
            return self._record(step)
        if accuracy is not None:
            raise SurgeryError("A rule declares its own accuracy: pass accuracy= to fxs.rule.")
        self._remember(action)
        step = _step(self.entries, action, entry, within, at)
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

    # ------------------------------------------------------------------------------ measure

    def verify(
        self,
        *,
        device: Any = None,
        inputs: Any = None,
        max_kl: float | None = None,
        min_sqnr_db: float | None = None,
        entry: str | None = None,
    ) -> Report:
        """Check every rewritten site against float64, on the GPU when there is one.

        ``max_kl``, for logits, and ``min_sqnr_db`` are budgets for the whole model's loss.
        """
        options = {"device": device, "inputs": inputs, "budget": Budget(max_kl, min_sqnr_db)}
        self.last_report = verify_history(self._bundles, self.steps, entry, Surgery, **options)
        self._notify()
        return self.last_report

    def profile(
        self,
        *,
        device: Any = None,
        inputs: Any = None,
        compile: bool = False,
        cuda_graph: bool = False,
        entry: str | None = None,
    ) -> Profile:
        """Time the module after each step, as ``module`` gives it, and say where the time goes."""
        original, form = self._bundles[0].only(entry), Form(compile, cuda_graph)
        self.last_profile = profile(original, self.steps, device=device, inputs=inputs, form=form)
        self._notify()
        return self.last_profile

    def sensitivity(self, action: Action, *, inputs: Any = None, device: Any = None) -> Sensitivity:
        """What each site of a lossy pass or rule would cost the output, worst first.

        Nothing is applied. ``inputs`` is as for ``verify``.
        """
        self._remember(action)
        found = sensitivity(_step(self.entries, action), self.entries, inputs, device)
        self.last_sensitivity = found
        self._notify()
        return found

    def optimize(
        self,
        *,
        lossy: bool = False,
        device: Any = None,
        inputs: Any = None,
        compile: bool = False,
        cuda_graph: bool = False,
        max_kl: float | None = None,
        min_sqnr_db: float | None = None,
        goal: Literal["speed", "size"] = "speed",
    ) -> Optimization:
        """Apply the built-in passes, keeping those that verify and are no slower on the device.

        ``lossy`` admits FP8. With a budget as for ``verify``, it chooses each site's precision for
        the ``goal``, from a list of ``inputs``. ``compile`` and ``cuda_graph`` are as for
        ``module``, and the result's ``module()`` is the one that was timed.
        """
        options = {"device": device, "inputs": inputs, "form": Form(compile, cuda_graph)}
        options |= {
            "budget": Budget(max_kl, min_sqnr_db),
            "goal": goal,
            "captured": self._bundles[0],
        }
        with job.deciding_together(self.entries, lossy):
            result = optimize(self.entries, _step, lossy=lossy, model=self._model, **options)
        self._last_plans = result.plans
        self._extend(result.steps)
        return replace(result, _parts=self._parts)

    # ------------------------------------------------------------------------------- export

    @property
    def recipe(self) -> Recipe:
        """The steps so far, as data to save and replay."""
        return recipe_of(self.steps)

    def replay(
        self, recipe: Recipe | str | os.PathLike[str], *, rules: Any = ()
    ) -> tuple[Step, ...]:
        """Apply a recipe's steps, all or none. ``rules`` hands in your own rules and functions."""
        scratch = Surgery(self.entries)
        replay(scratch, recipe, rules)
        self.rules.update(scratch.rules)
        self._extend(scratch.steps)
        return scratch.steps

    def with_weights(self, path: str | os.PathLike[str], *, device: Any = "cpu") -> Surgery:
        """For a model on the meta device: a new history, with weights from safetensors files.

        After ``tensor_parallel`` only this rank's parts are read. Later steps are taken again.
        """
        loaded: Surgery = with_weights(
            self._bundles, self.steps, path, device, self._model, Surgery
        )
        return loaded

    def module(self, *, compile: bool = False, cuda_graph: bool = False) -> nn.Module:
        """The current program as a module that is called like the original. Entries are methods.

        ``compile`` hands what the passes left to Inductor. ``cuda_graph`` replays the kernels.
        With ``parts=`` it is a copy of the model, in which the parts run their programs.
        """
        if self._parts is not None:
            return with_parts(self._parts, self.entries, compile=compile, cuda_graph=cuda_graph)
        paths = [path for program in self._bundles[0].values() for path in program.modules]
        return ProgramModule(self.entries, compile=compile, cuda_graph=cuda_graph, paths=paths)

    def exported(self, *, portable: bool = False, entry: str | None = None) -> ExportedProgram:
        """``portable`` leaves only PyTorch's own operators and containers."""
        program = self.entries.only(entry).sole("An ExportedProgram")
        return (files.made_portable(program) if portable else program).exported()

    def to_edge(self, compile_config: Any = None, *, entry: str | None = None) -> Any:
        """An ExecuTorch ``EdgeProgramManager``, with a method for each entry."""
        return files.to_edge(self.entries.only(entry), compile_config)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        portable: bool = False,
        check: bool | None = None,
        backend: files.Backend | None = None,
        entry: str | None = None,
    ) -> Path:
        """Write a ``.pt2``, ``.pte``, ``.onnx`` or ``.py`` file, or an ``.html`` report.

        ``portable`` leaves only PyTorch's own operators. ``check`` runs the file in a fresh
        process first; by default only one delegated to XNNPACK. A failure leaves an old file whole.
        ``backend="compressed-tensors"`` writes a quantised checkpoint folder instead.
        """
        if backend == checkpoint.BACKEND:
            if portable or check or entry:
                raise ExportError("A checkpoint takes no portable=, check= or entry=.")
            return checkpoint.save(self._model, self.steps, self.entries, path)
        if Path(path).suffix.lower() != ".html":
            bundle = self.entries.only(entry)
            return files.save(bundle, path, portable=portable, check=check, backend=backend)
        if portable or check or backend or entry:
            raise ExportError("A report takes no portable=, check= or backend=, and no entry=.")
        from fxsurgery.view.report import save_report  # Drawing needs packages of its own.

        save_report(self, path)
        return Path(path)


def _step(
    bundle: Bundle, action: Any, entry: str | None = None, within: str | None = None, at: Any = None
) -> Step:
    step = applying.applied(as_pass(action), bundle, entry, within, at)
    return replace(step, code=script.call("apply", script.spelled(action), **step.arguments))
