"""A step: programs made from others, and the record of what changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from torch.fx import Node

from fxsurgery.inspection.diff import Diff, diff
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import FORWARD, Program
from fxsurgery.ir.public import public
from fxsurgery.ir.stored import Spare, keep_only, spares_in
from fxsurgery.rewrite.match import Match, counted, refusal_lines
from fxsurgery.rewrite.refusal import Refusal
from fxsurgery.rewrite.rules import DEFAULT_BUDGET_DB, Accuracy


@public("rule root module source accuracy budget_db entry")
@dataclass(frozen=True, eq=False, repr=False)
class Site:
    """One rewritten place: ``before`` in the step's old program, ``after`` in its new one.

    Their inputs and outputs correspond by position. An input that the new side does not read,
    such as a weight that was replaced, may be gone from the new graph.
    """

    rule: str
    root: Node
    module: str
    before: Region
    after: Region
    graph: str = ""
    accuracy: Accuracy = "rounding"
    budget_db: float = DEFAULT_BUDGET_DB
    match: Match | None = None
    entry: str = FORWARD

    @property
    def source(self) -> nodes.SourceLine | None:
        return nodes.source_line(self.root)

    def __repr__(self) -> str:
        inside = f" in {self.module}" if self.module else ""
        inside += "" if self.entry == FORWARD else f", entry {self.entry}"
        return f"{self.rule} at {self.root.name}{inside}"


@public("name before after matches refusals sites diff code")
@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """``action`` is the pass that was applied, or the name of the edit, with ``arguments``.

    ``code`` is the call that makes this step again. A step that took several searches, in several
    entries or one after another, has ``parts``. Its ``before`` and ``after`` are then those of the
    first entry that it was applied to.
    """

    name: str
    before: Program
    after: Program
    _: KW_ONLY
    matches: Sequence[Match] = ()
    refusals: Sequence[Refusal] = ()
    sites: Sequence[Site] = ()
    action: Any = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    rules: tuple[str, ...] = ()  # As the pass had them then: the kernel registry may change.
    _parts: tuple[Step, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Step], **details: Any) -> Step:
        """One step that stands for all the parts."""
        if len(parts) == 1:
            return replace(parts[0], **details)
        first = parts[0]
        *_, last = (part for part in parts if part.before.entry == first.before.entry)
        together: dict[str, Any] = {
            "after": last.after,
            "matches": tuple(match for part in parts for match in part.matches),
            "refusals": tuple(refusal for part in parts for refusal in part.refusals),
            "sites": [site for part in parts for site in part.sites],
        }
        return replace(first, **together | details, _parts=tuple(parts))

    @property
    def parts(self) -> tuple[Step, ...]:
        """In order, steps that each made one program from another in one go."""
        return self._parts or (self,)

    @property
    def changed(self) -> bool:
        return any(part.after is not part.before for part in self.parts)

    @cached_property
    def ends(self) -> tuple[Bundle, Bundle]:
        """The entries that it was applied to, before and after."""
        starts: dict[str, Program] = {}
        for part in self.parts:
            starts.setdefault(part.before.entry, part.before)
        return Bundle(starts.values()), Bundle(part.after for part in self.parts)

    @cached_property
    def diff(self) -> Diff:
        return diff(*self.ends)

    def applied_to(self, bundle: Bundle) -> Bundle:
        return bundle.with_programs(self.ends[1].values())

    def __repr__(self) -> str:
        before, after = (sum(len(each.nodes) for each in end.values()) for end in self.ends)
        sites = counted(len(self.matches) or len(self.sites), "site", "sites")
        head = f"{self.name}: {sites} rewritten, {before} -> {after} nodes"
        return "\n".join([head, *refusal_lines(self.refusals)])


def spares_of(steps: Iterable[Step]) -> set[Spare]:
    return spares_in(part.after.weights for step in steps for part in step.parts)


def keep_weights_of(current: Bundle, steps: Iterable[Step]) -> list[Any]:
    """Give up the memory of the steps' other weights. Returns the tensors that are to stay."""
    return keep_only(current.spares, spares_of(steps))
