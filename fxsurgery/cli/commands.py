"""What each command does. Each returns its outcome both as text and as data."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

from fxsurgery import passes
from fxsurgery.cli import doctor as checks
from fxsurgery.comparison import comparing
from fxsurgery.comparison.report import Row
from fxsurgery.display.table import Table
from fxsurgery.errors import SurgeryError, SurgeryWarning, first_line, suggestion
from fxsurgery.export.checking import CheckFailed
from fxsurgery.export.checkpoint import BACKEND
from fxsurgery.export.files import format_of
from fxsurgery.ir import nodes
from fxsurgery.recipes.recipe import Recipe
from fxsurgery.recipes.replay import check_handed_in
from fxsurgery.recipes.script import is_built_in
from fxsurgery.rewrite import Pass, Rule, Step, foreign
from fxsurgery.surgery import Surgery
from fxsurgery.verify.budget import NO_BUDGET, Budget
from fxsurgery.verify.report import Report

# What --json gives of these values. Their classes may change; the keys stay.
_COST = ("ops", "parameters", "weight_bytes", "flops", "bytes")
_OUTPUT = (
    "name",
    "inputs",
    "max_abs",
    "relative_l2",
    "cosine",
    "noise_floor",
    "error",
    "top1",
    "kl",
)


@dataclass
class Outcome:
    ok: bool = True
    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def add(self, *shown: object, **data: Any) -> None:
        self.lines += map(str, shown)
        self.data.update(data)

    def fail(self, reason: str) -> None:
        self.ok = False
        self.add(f"Failed: {reason}", failed=[*self.data.get("failed", ()), reason])


@dataclass(frozen=True)
class Job:
    """A file and the steps to apply to it."""

    model: Path
    recipes: Sequence[Path] | None = None
    passes: Sequence[str] | None = None
    rules: Sequence[str] | None = None
    strict: bool = False

    def run(self, trial: Trial | None = None) -> tuple[Surgery, Outcome]:
        """Apply the steps and, with a ``trial``, verify them."""
        # The model is the slow part, so everything else is checked before it is read.
        given = _definitions(self.rules or ())
        recorded = [step for path in self.recipes or () for step in Recipe.load(path).steps]
        named = [{_kind(name, given): name} for name in self.passes or ()]
        recipe = Recipe([*recorded, *named])
        if trial and not recipe.steps:
            raise SurgeryError(
                "There are no steps to verify. Give the original file, with --recipe or --pass."
            )
        check_handed_in(recipe, given)
        s, outcome = Surgery(self.model), Outcome()
        steps = s.replay(recipe, rules=given)
        outcome.add(*steps, model=str(self.model), steps=[_step_data(step) for step in steps])
        for index, step in enumerate(steps):
            is_named = index >= len(recorded)
            if not step.changed and (is_named or recorded[index].get("sites")):
                if is_named:  # The replay has warned of the others.
                    warnings.warn(f"{step.name} rewrote nothing.", SurgeryWarning, stacklevel=1)
                if self.strict:
                    outcome.fail(f"{step.name} rewrote nothing, and --strict is on.")
        if trial:
            trial.run(s, outcome, strict=self.strict)
        return s, outcome


@dataclass(frozen=True)
class Trial:
    """Where, on what, and within which loss to verify."""

    device: str | None = None
    inputs: Path | None = None
    budget: Budget = NO_BUDGET

    def run(self, s: Surgery, outcome: Outcome, *, strict: bool) -> None:
        inputs = self.inputs and _tensors(self.inputs)
        report = s.verify(device=self.device, inputs=inputs, **asdict(self.budget))
        outcome.add(report, verification=_report_data(report))
        if report.failures:
            outcome.fail("the rewritten program does not verify.")
        elif strict and report.unchecked:
            outcome.fail("some sites are unchecked, and --strict is on.")


def inspect(
    job: Job,
    by: Literal["module", "op"],
    within: str | None,
    depth: int | None,
    find: bool,
    entry: str | None,
) -> Outcome:
    s, outcome = job.run()
    program = s.entries.only(entry).first
    if len(s.entries) > 1:
        names = list(s.entries)
        line = f"entry: {program.entry} (--entry chooses among {', '.join(names)})"
        outcome.add(line, entry=program.entry, entries=names)
    results: Any = program.graph.output_node().args[0]
    inputs = {node.name: nodes.describe(nodes.value_of(node)) for node in program.user_inputs}
    outputs = [
        nodes.describe(nodes.value_of(result))
        for index, result in enumerate(results)
        if index not in program.written
    ]
    summary = s.summary(by=by, within=within, depth=depth, entry=entry)
    outcome.add(
        f"inputs: {', '.join(f'{name} {kind}' for name, kind in inputs.items()) or 'none'}",
        f"outputs: {', '.join(outputs)}",
        summary.table(limit=None),
        nodes=len(program.nodes),
        inputs=inputs,
        outputs=outputs,
        total=_fields(summary.total, _COST),
        costs={key: _fields(cost, _COST) for key, cost in summary.items()},
    )
    if find:
        counts = {
            name: len(s.find(each, within=within, entry=program.entry))
            for name, each in passes.BUILTIN.items()
        }
        table = Table("\nBuilt-in passes", ("pass", "matches"), list(counts.items()), ["matches"])
        outcome.add(table, matches=counts)
    return outcome


def draw(job: Job, output: Path, within: str | None, expand: Sequence[str] | None) -> Outcome:
    from fxsurgery.view.picture.drawing import draw

    _check_target(output, job, None)
    s, outcome = job.run()
    draw(s.entries, within=within, expand=expand or ()).save(output)
    outcome.add(f"Wrote {output}", output=str(output))
    return outcome


def apply(job: Job, output: Path, saving: Mapping[str, Any], trial: Trial | None) -> Outcome:
    _check_target(output, job, trial)
    if output.suffix.lower() == ".html":
        raise SurgeryError(f"apply writes no report. Use: fxsurgery verify --report {output}")
    if saving["backend"] != BACKEND and format_of(output, saving["backend"]) == "source":
        _check_target(output.with_suffix(".safetensors"), job, trial)
    s, outcome = job.run(trial)
    if outcome.ok:
        try:
            s.save(output, **saving)
        except CheckFailed as failure:
            outcome.fail(str(failure))
    if outcome.ok:
        outcome.add(f"Wrote {output}", output=str(output))
    else:
        outcome.add(f"{output} was not written.", output=None)
    return outcome


def verify(job: Job, trial: Trial, report: Path | None) -> Outcome:
    if report:
        _check_target(report, job, trial)
        if report.suffix.lower() != ".html":
            raise SurgeryError(f"The report is a web page: name it {report.stem}.html.")
    s, outcome = job.run(trial)
    if report:
        outcome.add(f"Wrote {s.save(report)}", output=str(report))
    return outcome


def compare(
    a: Path,
    b: Path,
    inputs: Path | None,
    rules: Sequence[str],
    device: str | None,
    entry: str | None,
) -> Outcome:
    _definitions(rules)  # They register the operators that the files call.
    result = comparing.compare(a, b, inputs and _tensors(inputs), device=device, entry=entry)
    data = {
        "summary": result.summary,
        "first": result.first and _row_data(result.first),
        "rows": [_row_data(row) for row in result.rows],
        "notes": list(result.notes),
    }
    outcome = Outcome()
    outcome.add(result, comparison=data)
    if result.first:
        outcome.fail(f"{b} differs from {a} at {result.first.place}.")
    return outcome


def doctor(required: Iterable[str]) -> Outcome:
    required = checks.with_essentials(required)
    findings, outcome = checks.examine(), Outcome()
    outcome.add(*findings, checks={each.name: each.as_data() for each in findings})
    for each in findings:
        if each.name in required and not each.works:
            outcome.fail(f"{each.name} is required, and does not work here.")
    return outcome


def _check_target(path: Path, job: Job, trial: Trial | None) -> None:
    if not path.parent.is_dir():
        raise SurgeryError(f"Cannot write {path}: there is no folder {path.parent}. Create it.")
    for source in (job.model, *(job.recipes or ()), *(job.rules or ()), trial and trial.inputs):
        if source and path.resolve() == Path(source).resolve():
            raise SurgeryError(f"{path} is an input, and would be lost. Choose another output.")


def _definitions(sources: Iterable[str]) -> dict[str, Any]:
    """What some files or modules define, by variable name and by rule name."""
    given: dict[str, Any] = {}
    for source in sources:
        try:
            defined = vars(_module(source))
        except (Exception, SystemExit) as error:  # Its exit code would pass for ours.
            raise SurgeryError(
                f"--rules {source} could not be run ({first_line(error)}). "
                "Give a .py file, or a module that Python can import."
            ) from error
        rules = {name: each for name, each in defined.items() if isinstance(each, Pass | Rule)}
        given.update({name: each for name, each in defined.items() if not name.startswith("__")})
        given.update({each.name: each for each in rules.values() if not is_built_in(each)})
        given.update(rules)
    return given


def _kind(name: str, given: Mapping[str, Any]) -> str:
    """How a recipe would ask for ``--pass name``. The user's pass hides a built-in namesake."""
    own = [key for key, each in given.items() if isinstance(each, Pass | Rule)]
    if name in own:
        return "own"
    if name in passes.BUILTIN:
        return "pass"
    if foreign.is_foreign(given.get(name)):
        return "foreign"
    known = dict.fromkeys([*passes.BUILTIN, *own])
    hint = suggestion(name, known) or f" Choose from: {', '.join(known)}."
    raise SurgeryError(
        f"There is no pass {name!r}.{hint} For one of your own, add --rules FILE.py."
    )


def _module(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    spec = importlib.util.spec_from_file_location(f"fxsurgery_rules_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files beside it
    spec.loader.exec_module(module)
    return module


def _tensors(path: Path) -> Any:
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise SurgeryError(
            f"Cannot read inputs from {path} ({first_line(error):.200}). Write them with "
            "torch.save((x, ...), path), or as safetensors named like the model's parameters."
        ) from error


def _fields(value: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _step_data(step: Step) -> dict[str, Any]:
    return {
        "name": step.name,
        "sites": len(step.matches) or len(step.sites),
        "nodes_before": sum(len(program.nodes) for program in step.ends[0].values()),
        "nodes_after": sum(len(program.nodes) for program in step.ends[1].values()),
        "refusals": [
            {"rule": each.rule, "module": each.module, "reason": each.reason}
            for each in step.refusals
        ],
    }


def _row_data(row: Row) -> dict[str, Any]:
    names = {"a": row.a and row.a.name, "b": row.b and row.b.name}
    return _fields(row, ("module", "ok", "reason", "error", "drift")) | names


def _report_data(report: Report) -> dict[str, Any]:
    verdicts = [
        {
            "step": each.step,
            "rule": each.site.rule if each.site else each.step_name,
            "module": each.module,
            "status": each.status,
            "reason": each.reason,
            "error": each.error,
            "baseline": each.baseline,
            "notes": list(each.notes),
        }
        for each in report.verdicts
    ]
    return {
        "ok": report.ok,
        "summary": report.summary,
        "device": report.device,
        "implementations": dict(report.implementations),
        "verdicts": verdicts,
        "outputs": [_fields(output, _OUTPUT) for output in report.outputs],
    }
