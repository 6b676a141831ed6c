"""Write a history down as a recipe."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from fxsurgery.errors import RecipeError
from fxsurgery.ir.program import Program
from fxsurgery.recipes.recipe import Recipe, Record
from fxsurgery.recipes.script import is_built_in
from fxsurgery.recipes.values import encode, matches_in, name_node, rank
from fxsurgery.rewrite import Match, Pass, Rule, Step
from fxsurgery.rewrite.passes import holds_tensors
from fxsurgery.rewrite.patterns.parameters import name_of


def recipe_of(steps: Sequence[Step]) -> Recipe:
    names = _Names()
    return Recipe([_record(step, names) for step in steps])


def default_name(thing: Any) -> str:
    """The name under which a recipe asks for one of the user's own objects."""
    return thing.name if isinstance(thing, Pass | Rule) else name_of(thing).strip("<>")


class _Names:
    """One name for each object to hand in. Namesakes become ``name``, ``name_2`` and so on."""

    def __init__(self) -> None:
        self._owners: dict[str, Any] = {}

    def __call__(self, thing: Any, stem: str = "") -> str:
        stem, owner = stem or default_name(thing), _identity(thing)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return next(name for name in names if self._owners.setdefault(name, owner) is owner)


def _identity(thing: Any) -> Any:
    """What a pass's configured copies share, or the rule that a pass merely wraps."""
    if not isinstance(thing, Pass):
        return thing
    wraps_rule = name_of(thing.build) == "<lambda>" and len(thing.rules) == 1
    return thing.rules[0] if wraps_rule else thing.build


def _record(step: Step, names: _Names) -> Record:
    if isinstance(step.action, Pass):
        return _pass_record(step, names)
    if isinstance(step.action, str):
        return _edit_record(step, names)
    return {"foreign": names(step.action), **step.arguments}


def _pass_record(step: Step, names: _Names) -> Record:
    parts = [_part(each, step.before, names) for each in step.action.parts or [step.action]]
    record = {**({"passes": parts} if step.action.parts else parts[0]), "rules": list(step.rules)}
    if "at" in step.arguments:
        sites = [_site(match, step.ends[0][match.entry]) for match in step.matches]
        if len(step.parts) > 1:
            sites = [
                {**site, "entry": m.entry} for site, m in zip(sites, step.matches, strict=True)
            ]
        return {**record, **step.arguments, "at": sites}
    return {**record, **step.arguments, "sites": len(step.matches)}


def _part(part: Pass, program: Program, names: _Names) -> Record:
    built_in = is_built_in(part)
    data = [name for name, value in part.options.items() if built_in and holds_tensors(value)]
    options = {
        # Built-in passes take lists wherever they take tuples, and lists read better.
        name: encode(list(value) if built_in and type(value) is tuple else value, program, names)
        for name, value in part.options.items()
        if name not in data
    }
    options |= {name: {"$given": names(part.options[name], name)} for name in data}
    head = {"pass": part.name} if built_in else {"own": names(part)}
    return {**head, "options": options} if options else head


def _site(match: Match, program: Program) -> Record:
    site = {"rule": match.rule.name, "module": match.module}
    for inner, like in matches_in([match.rule], program, match.module).items():
        roots = [each.root for each in like]
        if match.root in roots:
            return {**site, **({"inner": True} if inner else {}), **rank(match.root, roots)}
    raise RecipeError(
        f"{match} cannot be recorded: the rule no longer matches there. Make it independent of "
        "state that changes, or apply it with within= in place of at=."
    )


def _edit_record(step: Step, names: _Names) -> Record:
    program, record = step.before, {"edit": step.action, **step.arguments}
    for key, value in step.arguments.items():
        if key in ("node", "to"):
            record[key] = name_node(program.node(value), program)
        elif key == "nodes":
            record[key] = [name_node(program.node(name), program) for name in value]
        elif key == "function":
            record[key] = names(value)
        elif key == "value":
            record[key] = encode(value, program, names)
    return record
