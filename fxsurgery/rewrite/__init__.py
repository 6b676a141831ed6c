"""Rules, and the machinery that finds and applies them. These names are the public rule API."""

from fxsurgery.rewrite.match import Found, Match
from fxsurgery.rewrite.passes import Pass, make_pass
from fxsurgery.rewrite.patterns.alternatives import either, maybe_cast, maybe_reshape
from fxsurgery.rewrite.patterns.pattern import Binding
from fxsurgery.rewrite.reader import GraphReader
from fxsurgery.rewrite.refusal import Refusal, refuse, require
from fxsurgery.rewrite.rules import Cursor, Proposal, Rule, rule
from fxsurgery.rewrite.step import Site, Step
from fxsurgery.rewrite.tracing import precomputed

__all__ = [
    "Binding",
    "Cursor",
    "Found",
    "GraphReader",
    "Match",
    "Pass",
    "Proposal",
    "Refusal",
    "Rule",
    "Site",
    "Step",
    "either",
    "make_pass",
    "maybe_cast",
    "maybe_reshape",
    "precomputed",
    "refuse",
    "require",
    "rule",
]
