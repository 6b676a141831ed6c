"""Take the steps of a history again, on the same graphs with other weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from fxsurgery.ir.bundle import Bundle
from fxsurgery.parallel import job
from fxsurgery.rewrite.passes import Pass
from fxsurgery.rewrite.step import Step

NewHistory = Callable[[Bundle], Any]  # It makes a Surgery, which lies above this layer.


def for_rank(
    bundle: Bundle, steps: Sequence[Step], rank: int, new_history: NewHistory
) -> Iterator[Step]:
    """The steps as another rank's process would take them, so no rule needs to know of ranks."""
    history = new_history(bundle)
    for step in steps:
        with job.playing(rank):
            made = take_again(history, step)
        yield made


def take_again(history: Any, step: Step) -> Step:
    action, arguments = step.action, dict(step.arguments)
    if isinstance(action, str):
        if isinstance(value := arguments.get("value"), Node):
            arguments["value"] = history.entries[step.before.entry].node(value.name)
        made: Step = getattr(history, action)(**arguments)
        return made
    # A kernel that has been registered since would join in.
    if isinstance(action, Pass) and tuple(rule.name for rule in action.rules) != step.rules:
        action = action.with_rules(*step.rules)
    made = history.apply(action, **arguments)
    return made
