"""Write a history down as a recipe."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from fxsurgery.errors import RecipeError
from fxsurgery.export.recipe import Entry, Recipe
from fxsurgery.export.recipe_values import encode, matches_in, name_node, rank
from fxsurgery.export.script import is_built_in
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Match, Pass, Rule, Step
from fxsurgery.rewrite.parameters import name_of


def record(steps: Sequence[Step]) -> Recipe:
    names = _Names()
    return Recipe([_entry(step, names) for step in steps])


def default_name(thing: Any) -> str:
    """The name under which a recipe asks for one of the user's own objects."""
    return thing.name if isinstance(thing, Pass | Rule) else name_of(thing).strip("<>")


class _Names:
    """One name for each object to hand in. Namesakes become ``name``, ``name_2`` and so on."""

    def __init__(self) -> None:
        self._owners: dict[str, Any] = {}

    def __call__(self, thing: Any) -> str:
        stem, owner = default_name(thing), _identity(thing)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return next(name for name in names if self._owners.setdefault(name, owner) is owner)


def _identity(thing: Any) -> Any:
    """What a pass's configured copies share, or the rule that a pass merely wraps."""
    if not isinstance(thing, Pass):
        return thing
    wraps_rule = name_of(thing.build) == "<lambda>" and len(thing.rules) == 1
    return thing.rules[0] if wraps_rule else thing.build


def _entry(step: Step, names: _Names) -> Entry:
    if isinstance(step.action, Pass):
        return _pass_entry(step, names)
    if isinstance(step.action, str):
        return _edit_entry(step, names)
    return {"foreign": names(step.action), **step.arguments}


def _pass_entry(step: Step, names: _Names) -> Entry:
    parts = [_part(each, step.before, names) for each in step.action.parts or [step.action]]
    entry = {**({"passes": parts} if step.action.parts else parts[0]), "rules": list(step.rules)}
    if "at" in step.arguments:
        return {**entry, "at": [_site(match, step.before) for match in step.matches]}
    return {**entry, **step.arguments, "sites": len(step.matches)}


def _part(part: Pass, program: Program, names: _Names) -> Entry:
    built_in = is_built_in(part)
    options = {
        # Built-in passes take lists wherever they take tuples, and lists read better.
        name: encode(list(value) if built_in and type(value) is tuple else value, program, names)
        for name, value in part.options.items()
    }
    head = {"pass": part.name} if built_in else {"own": names(part)}
    return {**head, "options": options} if options else head


def _site(match: Match, program: Program) -> Entry:
    site = {"rule": match.rule.name, "module": match.module}
    for inner, like in matches_in([match.rule], program, match.module).items():
        roots = [each.root for each in like]
        if match.root in roots:
            return {**site, **({"inner": True} if inner else {}), **rank(match.root, roots)}
    raise RecipeError(
        f"{match} cannot be recorded: the rule no longer matches there. Make it independent of "
        "state that changes, or apply it with within= in place of at=."
    )


def _edit_entry(step: Step, names: _Names) -> Entry:
    program, entry = step.before, {"edit": step.action, **step.arguments}
    for key, value in step.arguments.items():
        if key in ("node", "to"):
            entry[key] = name_node(program.node(value), program)
        elif key == "nodes":
            entry[key] = [name_node(program.node(name), program) for name in value]
        elif key == "function":
            entry[key] = names(value)
        elif key == "value":
            entry[key] = encode(value, program, names)
    return entry
