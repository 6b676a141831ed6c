"""Every "no", and its reason."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from torch.fx import Node

from fxsurgery.errors import RewriteError
from fxsurgery.ir import nodes as facts
from fxsurgery.ir.program import FORWARD
from fxsurgery.ir.public import public

MATCHES = "nothing stands in the way"


@public("rule reason node nodes root module expected found error entry")
@dataclass(frozen=True, eq=False, repr=False)
class Refusal:
    """Why a rule did not rewrite a place.

    ``root`` is where the rule was tried, and ``node`` where it stopped. ``nodes`` begins with
    the latter and goes on with what had matched. ``closeness`` is the matched share of the
    pattern: 1 when it matched whole and something else stood in the way.
    """

    rule: str
    reason: str
    nodes: tuple[Node, ...] = ()
    root: Node | None = None
    expected: str | None = None
    found: str | None = None
    closeness: float = 1.0
    error: Exception | None = None
    entry: str = FORWARD

    @property
    def node(self) -> Node | None:
        return self.nodes[0] if self.nodes else None

    @property
    def module(self) -> str:
        return "" if self.root is None else facts.module_path(self.root)

    def __repr__(self) -> str:
        place = "" if self.root is None else f" at {self.root.name}"
        inside = f" in {self.module}" if self.module else ""
        inside += "" if self.entry == FORWARD else f", entry {self.entry}"
        verb = "" if self.reason.startswith(MATCHES) else " refused"
        return f"<{self.rule}{verb}{place}{inside}: {self.reason}>"


class Refused(RewriteError):
    """Carries a reason out of a rule. The search turns it into a ``Refusal``."""

    def __init__(self, reason: str, error: Exception | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.error = error


def refuse(reason: str) -> NoReturn:
    """Decline the current site, from inside a rule, a replacement or a condition."""
    raise Refused(reason)


def require(condition: object, reason: str) -> None:
    """Decline the current site unless ``condition`` holds."""
    if not condition:
        raise Refused(reason)
