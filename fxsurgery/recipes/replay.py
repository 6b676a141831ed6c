"""Apply a recipe, through the same calls that made it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from fxsurgery import passes
from fxsurgery.errors import RecipeError, SurgeryError, SurgeryWarning, first_line, suggestion
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import Program
from fxsurgery.ops import registry
from fxsurgery.recipes.recipe import Recipe, Record, blaming, title
from fxsurgery.recipes.recording import default_name
from fxsurgery.recipes.values import decode, find_node, matches_in, pick
from fxsurgery.rewrite import Match, Pass, Rule, Step, foreign, search
from fxsurgery.rewrite.match import counted
from fxsurgery.rewrite.passes import as_pass


class Scratch(Protocol):
    """A ``Surgery`` that can be thrown away if a step fails. Its edits are called by name."""

    @property
    def entries(self) -> Bundle: ...

    def apply(
        self,
        action: Any,
        *,
        within: Any = None,
        at: Any = None,
        accuracy: Any = None,
        entry: Any = None,
    ) -> Step: ...


def replay(scratch: Scratch, recipe: Recipe | str | os.PathLike[str], rules: Any = ()) -> None:
    """Add one step to ``scratch`` for each of the recipe's."""
    if isinstance(recipe, str | os.PathLike):
        recipe = Recipe.load(recipe)
    if not isinstance(recipe, Recipe):
        raise RecipeError(
            f"{recipe!r:.80} is no recipe. Pass s.recipe, or the path of a saved one."
        )
    given = {**_kernels(), **_by_name(rules)}
    check_handed_in(recipe, given)
    for number, record in enumerate(recipe.steps):
        label = f"Step {number} ({title(record)})"
        with blaming(f"{label} cannot be replayed, so nothing has changed"):
            step = _apply(scratch, record, given)
        if record.get("sites") and not step.matches:
            nearest = f": {step.refusals[0].reason}" if step.refusals else ""
            recorded = counted(record["sites"], "site", "sites")
            message = f"{label} rewrote {recorded} when it was recorded, and none here{nearest}."
            warnings.warn(message, SurgeryWarning, stacklevel=3)


def _kernels() -> dict[str, Rule]:
    """Kernels that are registered need not be handed in."""
    return {kernel.name: kernel for kernel in registry.registered()}


def _by_name(rules: Any) -> Mapping[str, Any]:
    if isinstance(rules, Mapping):
        return rules
    several = () if rules is None else [rules] if callable(rules) else rules
    if not isinstance(several, Iterable) or not all(map(callable, several := list(several))):
        raise RecipeError(
            f"rules={rules!r:.80} must list rules, passes and functions, or map names to them."
        )
    given: dict[str, Any] = {}
    for each in several:
        name = default_name(each)
        if given.setdefault(name, each) is not each:
            raise RecipeError(
                f"Two of rules= are called {name}. Pass a mapping from the names in recipe.needs."
            )
    return given


def check_handed_in(recipe: Recipe, given: Mapping[str, Any]) -> None:
    missing = [name for name in recipe.needs if name not in {**_kernels(), **given}]
    if missing:
        spare = [name for name in given if isinstance(name, str) and name not in recipe.needs]
        raise RecipeError(
            f"The recipe needs {', '.join(missing)}, and holds no code or data. Hand that in: "
            f"replay(recipe, rules={{{missing[0]!r}: ...}}), or --rules FILE.py on the command "
            f"line.{suggestion(missing[0], spare)}"
        )


def _apply(scratch: Scratch, record: Record, given: Mapping[str, Any]) -> Step:
    chosen = record.get("entry")
    program = scratch.entries.only(chosen).first
    if "edit" in record:
        return getattr(scratch, record["edit"])(**_edit_arguments(record, program, given))
    if "foreign" in record:
        action = given[record["foreign"]]
        if not foreign.is_foreign(action):
            raise RecipeError(f"It needs a function or a pass of a library, not {action!r:.80}.")
        return scratch.apply(action, accuracy=record.get("accuracy"), entry=chosen)
    parts = [_part(part, program, given) for part in record.get("passes", [record])]
    action = parts if "passes" in record else parts[0]
    if "rules" in record and record["rules"] != [rule.name for rule in as_pass(action).rules]:
        action = _restricted(as_pass(action), record["rules"])
    sites = [
        _match(site, as_pass(action), scratch.entries[site.get("entry", program.entry)])
        for site in record.get("at", ())
    ]
    return scratch.apply(action, within=record.get("within"), at=sites or None, entry=chosen)


def _edit_arguments(record: Record, program: Program, given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {key: value for key, value in record.items() if key not in ("edit", "comment")}
    for key, value in arguments.items():
        if key in ("node", "to"):
            arguments[key] = find_node(value, program)
        elif key == "nodes":
            arguments[key] = [find_node(place, program) for place in value]
        elif key == "value":
            arguments[key] = decode(value, program, given)
        elif key == "function":
            if not callable(given[value]):
                raise RecipeError(f"{value} must be a function, not {given[value]!r:.80}.")
            arguments[key] = given[value]
    return arguments


def _part(part: Record, program: Program, given: Mapping[str, Any]) -> Pass | Rule:
    base = passes.BUILTIN[part["pass"]] if "pass" in part else given[part["own"]]
    if not isinstance(base, Pass | Rule):
        raise RecipeError(f"{part['own']} must be a rule or a pass, not {base!r:.80}.")
    options = {}
    for name, value in part.get("options", {}).items():
        options[name] = decode(value, program, given)
        default = base.options.get(name) if "pass" in part else None  # type: ignore[union-attr]
        if type(default) is tuple and isinstance(value, list):
            options[name] = tuple(options[name])
    try:
        return as_pass(base)(**options) if options else base
    except SurgeryError:
        raise
    except Exception as error:
        raise RecipeError(
            f"{base.name} does not take these options ({first_line(error)}). Correct them."
        ) from error


def _restricted(action: Pass, names: list[str]) -> Pass:
    """The pass as it was when the step was recorded, without the rules that it has gained."""
    offered = [rule.name for rule in action.rules]
    for name in names:
        if names.count(name) > offered.count(name):
            raise RecipeError(
                f"It was recorded with the rule {name!r}, and {action.name} has only these here: "
                f"{', '.join(offered)}. If that is a kernel of your own, register it first; "
                'otherwise correct "rules".'
            )
    if not names:
        raise RecipeError('"rules" is empty. Leave it out to use every rule, or remove the step.')
    return action.with_rules(*names)


def _match(site: Record, action: Pass, program: Program) -> Match:
    name, module = site["rule"], site["module"]
    program.check_module(module)
    rules = [rule for rule in action.rules if rule.name == name]
    if not rules:
        known = ", ".join(rule.name for rule in action.rules)
        raise RecipeError(f"{action.name} has no rule {name!r}. It has: {known}.")
    found = matches_in(rules, program, module)[site.get("inner", False)]
    why = ""
    if not found:
        misses = search.search_program(as_pass(rules), program, module).refusals
        why = f" ({misses[0].reason})" if misses else ""
    return pick(site, found, f"match of {name}", f"matches of {name}", why)
