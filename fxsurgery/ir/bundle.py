"""A bundle: named entry programs over one store of weights and state, as one immutable value."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.errors import ExportError, SurgeryError, suggestion
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.collectives import Share
from fxsurgery.ir.generation import PREFILL, Generation
from fxsurgery.ir.program import Program
from fxsurgery.ir.stored import Spare, fetched, handles, spares_in, stored_bytes


class Bundle(Mapping[str, Program]):
    """Programs by entry name. A state-dict key stands for the same tensor in all of them."""

    def __init__(self, programs: Iterable[Program]) -> None:
        self._programs = {program.entry: program for program in programs}

    @classmethod
    def of(cls, given: Program | Bundle) -> Bundle:
        return given if isinstance(given, Bundle) else cls([given])

    def __getitem__(self, entry: str) -> Program:
        if not isinstance(entry, str) or entry not in self._programs:
            known = suggestion(str(entry), self) or f" It has: {', '.join(self)}."
            raise _UnknownEntry(f"{self.first.name} has no entry {entry!r:.50}.{known}")
        return self._programs[entry]

    def __iter__(self) -> Iterator[str]:
        return iter(self._programs)

    def __len__(self) -> int:
        return len(self._programs)

    def __repr__(self) -> str:
        return repr(self._programs)

    @property
    def first(self) -> Program:
        return next(iter(self._programs.values()))

    @property
    def share(self) -> Share | None:
        return next(filter(None, (program.share for program in self.values())), None)

    @property
    def generates(self) -> bool:
        generation = self.first.generation
        return generation is not None and all(entry in self for entry in generation.entries)

    @property
    def generation(self) -> Generation:
        if not self.generates or self.first.generation is None:
            raise SurgeryError(
                f"{self.first.name} was not captured with the cache that generating needs. "
                "Use Surgery.for_generation(model, max_length=...), and keep all its entries."
            )
        return self.first.generation

    @property
    def weight_bytes(self) -> int:
        """Without the state. A weight that several entries or names share counts once."""
        weights = (w for program in self.values() for w in handles(program.constants).values())
        return sum({id(each): stored_bytes(each) for each in weights}.values())

    @property
    def spares(self) -> set[Spare]:
        return spares_in(program.weights for program in self.values())

    def only(self, entry: str | None) -> Bundle:
        """One entry, or for None all of them."""
        return self if entry is None else Bundle([self[entry]])

    def sole(self, what: str) -> Program:
        """The one entry, for ``what``, which cannot take several."""
        if len(self) > 1:
            raise ExportError(
                f"{what} holds one entry, and there are {len(self)}: {', '.join(self)}. "
                f"Choose one with entry={self.first.entry!r}."
            )
        return self.first

    def holding(self, node: Node | str) -> Program:
        """The entry that has a node. A name must mean one node."""
        if isinstance(node, Node):
            found = [program for program in self.values() if node in program.names]
        else:
            found = [p for p in self.values() if isinstance(node, str) and node in p.nodes]
        if len(found) > 1:
            entries = " and ".join(program.entry for program in found)
            raise SurgeryError(f"{entries} each have a node {node!r}. Say which with entry=.")
        return found[0] if found else self.first

    def with_programs(self, programs: Iterable[Program]) -> Bundle:
        return Bundle([*self.values(), *programs])

    def admitting(self, program: Program) -> Program:
        """The program, made to agree with the other entries on what each key stands for."""
        store = {
            str(other.input_specs[name].target): weight
            for other in self.values()
            if other.entry != program.entry
            for name, weight in handles(other.weights).items()
        }
        specs, weights, changed = dict(program.input_specs), dict(handles(program.weights)), False
        taken = set(graphs.enclosing(store))
        used = taken | {str(spec.target) for spec in specs.values()}
        for name, weight in handles(program.weights).items():
            key = str(specs[name].target)
            if key not in taken or store.get(key) is weight:
                continue
            changed = True
            if name in program.state or same_weight(fetched(store.get(key)), fetched(weight)):
                weights[name] = store[key]
            else:
                used.add(key := graphs.unused_name(key, used))
                specs[name] = dataclasses.replace(specs[name], target=key)
        if not changed:
            return program
        return dataclasses.replace(program, input_specs=specs, weights=weights)

    def by_entry(self, inputs: Any) -> Mapping[str, Any]:
        """``inputs=`` for each entry. None stands for the entry's example."""
        named = isinstance(inputs, Mapping) and bool(inputs)
        if self.generates and inputs is not None and not (named and self.keys() & inputs.keys()):
            inputs, named = {PREFILL: inputs}, True  # Prompts.
        if len(self) == 1:
            arguments = self.first.calling.names
            if not (named and list(inputs) == list(self) and self.first.entry not in arguments):
                return {self.first.entry: inputs}
        elif inputs is not None and not named:
            raise SurgeryError(
                f"With several entries, give inputs= by name: {{{self.first.entry!r}: ...}}."
            )
        given = {self[entry].entry: call for entry, call in (inputs or {}).items()}
        return {entry: given.get(entry) for entry in self}


class _UnknownEntry(SurgeryError, KeyError):
    __str__ = Exception.__str__


def same_weight(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return a is b
    if nodes.type_of(a) != nodes.type_of(b):
        return False
    if a.is_meta or (a.data_ptr() == b.data_ptr() and a.stride() == b.stride()):
        return True
    return torch.equal(*(t.detach().contiguous().flatten().view(torch.uint8) for t in (a, b)))
