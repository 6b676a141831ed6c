"""A pass: a named list of rules, with options."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fxsurgery.errors import RuleError, suggestion
from fxsurgery.ir.public import public
from fxsurgery.rewrite.rules import Rule


@public("name description options rules with_rules")
@dataclass(frozen=True, repr=False)
class Pass:
    """Rules that are applied as one step; where two overlap, the earlier one wins.

    A pass is a value: calling it with options gives a configured copy.
    """

    name: str
    description: str
    build: Callable[..., Iterable[Rule]]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    parts: tuple[Pass, ...] = ()  # The members, when a list was applied as one step.
    kept: tuple[str, ...] | None = None

    @property
    def rules(self) -> tuple[Rule, ...]:
        rules = self._built()
        if self.kept is None:
            return rules
        remaining, chosen = list(rules), []
        for name in reversed(self.kept):
            named = [rule for rule in remaining if rule.name == name]
            if not named:
                known = ", ".join(rule.name for rule in rules)
                raise RuleError(f"Pass {self.name} has no rule {name!r}. It has: {known}.")
            remaining.remove(named[-1])  # Users' kernels come first, so the last is our own.
            chosen.append(named[-1])
        return tuple(reversed(chosen))

    def _built(self) -> tuple[Rule, ...]:
        built = self.build(**self.options)
        rules = tuple(built) if isinstance(built, Iterable) else None
        if rules is None or not all(isinstance(rule, Rule) for rule in rules):
            raise RuleError(
                f"Pass {self.name} must return a list of rules, not {rules or built!r:.80}. "
                "To take in another pass, list its rules: [*other.rules, my_rule]."
            )
        return rules

    def with_rules(self, *names: str) -> Pass:
        """A copy with only the rules named, in that order."""
        return dataclasses.replace(self, kept=names)

    @property
    def changed_options(self) -> dict[str, Any]:
        defaults = inspect.signature(self.build).parameters
        return {
            name: value
            for name, value in self.options.items()
            if type(value) is not type(defaults[name].default) or value != defaults[name].default
        }

    def __call__(self, *args: Any, **options: Any) -> Pass:
        if args:
            raise RuleError(f"A pass takes options by name. To run it: s.apply({self.name}).")
        for name in options.keys() - self.options.keys():
            known = (
                suggestion(name, self.options) or f" It has: {', '.join(self.options) or 'none'}."
            )
            raise RuleError(f"Pass {self.name} has no option {name!r}.{known}")
        configured = dataclasses.replace(self, options={**self.options, **options})
        configured._built()  # A bad value fails here, not at first use.
        return configured

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.changed_options.items())
        text = f"{self.name}({options})" if options else self.name
        if self.kept is not None:
            text += f".with_rules({', '.join(map(repr, self.kept))})"
        return text


def make_pass(build: Callable[..., Iterable[Rule]]) -> Pass:
    """Make a pass of a function that returns rules. Its parameters are the pass's options."""
    parameters = inspect.signature(build).parameters
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty:
            raise RuleError(f"Option {name!r} of pass {build.__name__} needs a default value.")
    description = (inspect.getdoc(build) or "").partition("\n")[0]
    return Pass(build.__name__, description, build, {n: p.default for n, p in parameters.items()})


def as_pass(action: Any) -> Pass:
    """A pass for a pass, a rule, or a list of either."""
    if isinstance(action, Pass):
        return action
    if isinstance(action, Rule):
        return Pass(action.name, action.description, lambda: [action])
    if isinstance(action, list | tuple) and action:
        parts = [as_pass(part) for part in action]
        name = "+".join(part.name for part in parts)
        leaves = tuple(leaf for part in parts for leaf in part.parts or (part,))
        return Pass(name, "", lambda: [r for part in parts for r in part.rules], parts=leaves)
    raise RuleError(
        f"{action!r:.80} is not a pass or a rule. Take one from fxsurgery.passes, or decorate "
        "a function with @fxs.rule(pattern=...)."
    )
