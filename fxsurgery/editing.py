"""The one-off edits of a ``Surgery``: steps that name their nodes, and search for nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fxsurgery.errors import RewriteError
from fxsurgery.history import History
from fxsurgery.ir.program import Program
from fxsurgery.recipes import script
from fxsurgery.rewrite import applying, edits
from fxsurgery.rewrite.match import Match
from fxsurgery.rewrite.rewriting import rewrite
from fxsurgery.rewrite.rules import Accuracy, Proposal
from fxsurgery.rewrite.step import Step


class EditableHistory(History):
    def replace(
        self,
        nodes: Node | str | Iterable[Node | str],
        function: Callable[..., Any],
        *,
        accuracy: Accuracy = "rounding",
        entry: str | None = None,
    ) -> Step:
        """Replace a node or a region with a PyTorch function.

        It takes the tensors that enter the region, in order of first use, and returns those
        that leave it, in graph order.
        """
        given = applying.several(nodes)
        if not given:
            raise RewriteError("There is nothing to replace: name at least one node.")
        program = self._holding(given[0], entry)
        region = [program.node(node) for node in given]
        names = [program.names[node] for node in region]
        proposal = edits.replacing(region, function)
        return self._edit("replace", program, proposal, accuracy, nodes=names, function=function)

    def insert_after(
        self,
        node: Node | str,
        function: Callable[..., Any],
        *,
        accuracy: Accuracy = "rounding",
        entry: str | None = None,
    ) -> Step:
        """Pass a node's value through a function before anything reads it."""
        program, node = self._located(node, entry)
        proposal = edits.inserting_after(node, function)
        return self._edit("insert_after", program, proposal, accuracy, node=node, function=function)

    def bypass(
        self,
        node: Node | str,
        to: Node | str | None = None,
        *,
        accuracy: Accuracy = "rounding",
        entry: str | None = None,
    ) -> Step:
        """Let a node's readers read its first tensor input instead, or the node ``to``."""
        program, node = self._located(node, entry)
        extra = {} if to is None else {"to": program.node(to)}
        proposal = edits.bypassing(node, extra.get("to"))
        return self._edit("bypass", program, proposal, accuracy, node=node, **extra)

    def set_argument(
        self,
        node: Node | str,
        name: str,
        value: Any,
        *,
        accuracy: Accuracy = "rounding",
        entry: str | None = None,
    ) -> Step:
        """Change one argument of a node, named as in the operator's schema."""
        program, node = self._located(node, entry)
        proposal = edits.setting_argument(node, name, value)
        given = {"node": node, "name": name, "value": value}
        return self._edit("set_argument", program, proposal, accuracy, **given)

    def expose(
        self, node: Node | str, name: str | None = None, *, entry: str | None = None
    ) -> Step:
        """Return a node's value too. The program then gives ``(outputs, {name: value})``."""
        program, node = self._located(node, entry)
        after = edits.exposing(program, node, name or node.name)
        arguments = {"node": node.name, "name": name or node.name}
        return self._record_edit(Step("expose", program, after), arguments)

    def _holding(self, place: Any, entry: str | None) -> Program:
        """The entry that is named, or else the one that has the node, the match or the module."""
        bundle = self.entries.only(entry)
        if isinstance(place, Match):
            return bundle.holding(place.root)
        if isinstance(place, str):
            running = [program for program in bundle.values() if place in program.modules]
            return running[0] if running else bundle.holding(place)
        return bundle.holding(place[0] if isinstance(place, Sequence) and place else place)

    def _located(self, node: Node | str, entry: str | None) -> tuple[Program, Node]:
        program = self._holding(node, entry)
        return program, program.node(node)

    def _edit(
        self, edit: str, program: Program, proposal: Proposal, accuracy: Accuracy, /, **given: Any
    ) -> Step:
        if not callable(proposal.function):
            raise RewriteError(f"{edit} takes a PyTorch function, not {proposal.function!r:.50}.")
        match = edits.planned(program, edit, proposal, accuracy)
        after, sites = rewrite(program, [match])
        arguments = {
            key: program.names[value] if isinstance(value, Node) and key != "value" else value
            for key, value in given.items()
        }
        if accuracy != "rounding":
            arguments["accuracy"] = accuracy
        step = Step(edit, program, self.entries.admitting(after), matches=(match,), sites=sites)
        return self._record_edit(step, arguments)

    def _record_edit(self, step: Step, arguments: dict[str, Any]) -> Step:
        if len(self.entries) > 1:
            arguments["entry"] = step.before.entry
        code = script.call(step.name, **arguments)
        return self._record(replace(step, action=step.name, arguments=arguments, code=code))
