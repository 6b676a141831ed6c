"""A pass: named sets of rules, with options."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from torch import Tensor

from fxsurgery.errors import RuleError, suggestion
from fxsurgery.ir.public import public
from fxsurgery.rewrite.rules import Rule

if TYPE_CHECKING:
    from fxsurgery.ir.bundle import Bundle
    from fxsurgery.rewrite.match import Found
    from fxsurgery.rewrite.step import Step

_MOST_ITEMS_SHOWN = 4


class Stage(NamedTuple):
    """Rules that are applied together; where two overlap, the earlier one wins."""

    rules: tuple[Rule, ...]
    repeat: bool = False


@public("name description options rules with_rules")
@dataclass(frozen=True, repr=False)
class Pass:
    """Sets of rules that are applied one after another, as one step.

    A pass is a value: calling it with options gives a configured copy.
    """

    name: str
    description: str
    build: Callable[..., Iterable[Any]]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    parts: tuple[Pass, ...] = ()  # The members, when a list was applied as one step.
    kept: tuple[str, ...] | None = None
    repeat: bool = False

    @property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(rule for stage in self.stages for rule in stage.rules)

    @property
    def stages(self) -> tuple[Stage, ...]:
        stages = self._built()
        if self.kept is None:
            return stages
        rules = [(index, rule) for index, stage in enumerate(stages) for rule in stage.rules]
        remaining, chosen = rules[::-1], []  # Users' kernels come first, so the last is our own.
        for name in reversed(self.kept):
            named = next((pair for pair in remaining if pair[1].name == name), None)
            if named is None:
                known = ", ".join(rule.name for _, rule in rules)
                raise RuleError(f"Pass {self.name} has no rule {name!r}. It has: {known}.")
            remaining.remove(named)
            chosen.append(named)
        # A rule that stands in several sets, and is named once, stays in them all.
        chosen += [pair for pair in remaining if any(pair[1] is rule for _, rule in chosen)]
        return tuple(
            stage._replace(rules=tuple(rule for at, rule in reversed(chosen) if at == index))
            for index, stage in enumerate(stages)
        )

    def _built(self) -> tuple[Stage, ...]:
        if self.parts:
            stages = [stage for part in self.parts for stage in part.stages]
            if len(stages) > len(self.parts) or any(stage.repeat for stage in stages):
                return tuple(stages)
            return (Stage(tuple(rule for stage in stages for rule in stage.rules)),)
        built = self.build(**self.options)
        members = list(built) if isinstance(built, Iterable) else [None]
        nested = members and all(isinstance(each, list | tuple) for each in members)
        sets: list[Any] = members if nested else [members]
        if not all(isinstance(rule, Rule) for rules in sets for rule in rules):
            raise RuleError(
                f"Pass {self.name} must return a list of rules, or a list of such lists, not "
                f"{built!r:.80}. To take in another pass, list its rules: [*other.rules, my_rule]."
            )
        return tuple(Stage(tuple(rules), self.repeat) for rules in sets)

    def stage(self, stage: Stage) -> Pass:
        """One of the sets as a pass of its own."""
        return Pass(self.name, self.description, lambda: stage.rules)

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
        options = ", ".join(f"{name}={_brief(each)}" for name, each in self.changed_options.items())
        text = f"{self.name}({options})" if options else self.name
        if self.kept is not None:
            text += f".with_rules({', '.join(map(repr, self.kept))})"
        return text


class WholeModelPass(Pass):
    """A pass that changes the shapes of weights and state, and so takes all entries at once."""

    @classmethod
    def like(cls, plain: Pass) -> Pass:
        return cls(**vars(plain))

    def search(self, bundle: Bundle) -> list[Found]:
        """What it would do in each entry, with every refusal."""
        raise NotImplementedError

    def parts_for(self, bundle: Bundle) -> list[Step]:
        raise NotImplementedError


def holds_tensors(option: Any) -> bool:
    """Whether an option is data, such as batches, which no text can spell out."""
    if isinstance(option, Mapping | list | tuple):
        return any(map(holds_tensors, option.values() if isinstance(option, Mapping) else option))
    return isinstance(option, Tensor)


def _brief(option: Any) -> str:
    if isinstance(option, Mapping) and len(option) > _MOST_ITEMS_SHOWN:
        return f"<{len(option)} items>"
    return "<data>" if holds_tensors(option) else repr(option)


@overload
def make_pass(build: Callable[..., Iterable[Any]], *, repeat: bool = False) -> Pass: ...
@overload
def make_pass(*, repeat: bool) -> Callable[[Callable[..., Iterable[Any]]], Pass]: ...
def make_pass(build: Any = None, *, repeat: bool = False) -> Any:
    """Make a pass of a function that returns rules. Its parameters are the pass's options.

    A list of lists is applied one list after another. With ``repeat``, each is applied until it
    matches no more.
    """
    if build is None:
        return functools.partial(make_pass, repeat=repeat)
    parameters = inspect.signature(build).parameters
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty:
            raise RuleError(f"Option {name!r} of pass {build.__name__} needs a default value.")
    description = (inspect.getdoc(build) or "").partition("\n")[0]
    options = {name: parameter.default for name, parameter in parameters.items()}
    return Pass(build.__name__, description, build, options, repeat=repeat)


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
        return Pass(name, "", tuple, parts=leaves)
    raise RuleError(
        f"{action!r:.80} is not a pass or a rule. Take one from fxsurgery.passes, or decorate "
        "a function with @fxs.rule(pattern=...)."
    )
