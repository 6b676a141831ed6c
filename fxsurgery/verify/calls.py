"""A run of calls of a stateful model: state goes from call to call, and positions move on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.runtime import running
from fxsurgery.verify.activations import behind_indices, is_flags
from fxsurgery.verify.bounds import Guarded
from fxsurgery.verify.float64 import rehearsing
from fxsurgery.verify.outputs import Outputs, named_outputs

State = Mapping[str, Any]  # What calls have written, by the key of each buffer or input.

EARLY_ROUNDS = 3
_MOST_ROUNDS = 66
# A run goes on for longer, to where a ring buffer wraps, while it stays within these.
_MOST_NODES, _MOST_ELEMENTS = 2000, 1 << 26
_JUMPS = 3


@dataclass(frozen=True)
class Call:
    """One call of the original. ``early`` ones follow on each other from the first."""

    entry: str
    label: str
    inputs: Inputs
    state: State
    outputs: Outputs
    early: bool


def arguments_for(
    program: Program, inputs: Inputs, state: State, device: torch.device
) -> list[Any]:
    given = running.arguments_for(program, inputs, device, lazy=True)
    if not state:
        return given
    held = (state.get(_key(program, node.name)) for node in graphs.placeholders(program.graph))
    return [
        now if now is not None and (now.shape, now.dtype) == (first.shape, first.dtype) else first
        for first, now in zip(given, held, strict=True)
    ]


def called(
    program: Program, inputs: Inputs, state: State, runner: Guarded
) -> tuple[Outputs, State]:
    """The outputs of a call, and the state after it."""
    device = runner.device
    arguments = arguments_for(program, inputs, state, device)
    with running.same_random_state(device):
        results = runner.run(program.graph_module, arguments)
    results = running.on_device(results, device)
    written = {_key(program, name): results[index] for index, name in program.written.items()}
    return named_outputs(program, results), {**state, **written}


def _key(program: Program, name: str) -> str:
    return program.input_specs[name].target or f"{program.entry}({name})"


class Run:
    """Calls each entry in turn, round after round. ``stopped`` says why it ended too soon."""

    def __init__(self, bundle: Bundle, inputs: Mapping[str, Inputs], device: torch.device) -> None:
        self._bundle, self._inputs, self._device = bundle, inputs, device
        self._moves = {name: _positions(bundle[name], inputs[name]) for name in bundle}
        self._counters: dict[str, dict[str, int]] = {name: {} for name in bundle}
        self._state: State = {}
        self.stopped = ""

    def calls(self) -> Iterator[Call]:
        """The calls worth checking: the early ones, those around powers of two, and the last."""
        made, last, entries = Counter[str](), dict[str, Call](), list(self._bundle)
        for turn in range(self._rounds()):
            before = made.total()
            for entry in tuple(entries):
                label = f"call {made.total() + 1} of a run"
                if call := self._next(entry, label, made[entry], early=turn < EARLY_ROUNDS):
                    made[entry] += 1
                    if made[entry] == 2 and len(entries) > 1 and _rewinds(call.state, self._state):
                        # As a prefill does: the others would never get far.
                        entries.remove(entry)
                        self._state, call = call.state, replace(call, early=False)
                    last[entry] = call
                    if call.early or turn.bit_count() == 1 or (turn + 1).bit_count() == 1:
                        yield last.pop(entry)
            if made.total() == before:
                break
        yield from last.values()
        if min(made[entry] for entry in self._bundle) > 1:
            self.stopped = ""  # A cache may well be full by now.
        for entry in self._bundle:
            yield from self._at_the_end(entry)

    def _rounds(self) -> int:
        values = [nodes.value_of(node) for each in self._bundle.values() for node in each.names]
        elements = sum(map(_elements, values))
        affordable = min(_MOST_NODES // len(values), _MOST_ELEMENTS // (elements or 1))
        return max(EARLY_ROUNDS, min(affordable, _MOST_ROUNDS))

    def _next(self, entry: str, label: str, count: int, *, early: bool) -> Call | None:
        """The entry's next call, with its positions moved on if the original takes them."""
        leaves = self._bundle[entry].calling.flatten(*self._inputs[entry])
        choices = self._moves[entry]
        choices = [*choices, ()] if early or self._counters[entry] or not choices else choices
        for moved in choices if count else [()]:
            step = max((_span(leaves[index]) for index in moved), default=0)
            inputs = self._shifted(entry, dict.fromkeys(moved, count * step))
            if made := self._attempt(entry, label, inputs, self._state, early):
                call, self._state = made
                if not count:
                    self._counters[entry] = _counted_up(self._bundle[entry], call.state, made[1])
                return call
        return None

    def _at_the_end(self, entry: str) -> Iterator[Call]:
        """A call with positions and counters at the end of the longest axis that takes them."""
        program, state = self._bundle[entry], self._state
        leaves = program.calling.flatten(*self._inputs[entry])
        counters = self._counters[entry]
        axes = {size for x in state.values() if isinstance(x, Tensor) for size in x.shape}
        for size in sorted(axes - {0, 1}, reverse=True)[:_JUMPS]:
            late = dict(state)
            for key, step in counters.items():
                late[key] = state[key] + (size - step - _ends(state[key])[1])
            for moved in [*self._moves[entry], *[()] * bool(counters)]:
                inputs = self._shifted(entry, {i: size - 1 - _ends(leaves[i])[1] for i in moved})
                label = f"a call at position {size - 1}"
                stopped, made = self.stopped, self._attempt(entry, label, inputs, late)
                self.stopped = stopped
                if made:
                    yield made[0]
                    return

    def _shifted(self, entry: str, offsets: Mapping[int, int]) -> Inputs:
        calling = self._bundle[entry].calling
        leaves = calling.flatten(*self._inputs[entry])
        moved = [x + offsets[index] if index in offsets else x for index, x in enumerate(leaves)]
        inputs: Inputs = pytree.tree_unflatten(moved, calling.in_spec)
        return inputs

    def _attempt(
        self, entry: str, label: str, inputs: Inputs, state: State, early: bool = False
    ) -> tuple[Call, State] | None:
        try:
            outputs, after = called(self._bundle[entry], inputs, state, rehearsing(self._device))
        except SurgeryError as error:
            self.stopped = str(error)
            return None
        return Call(entry, label, inputs, state, outputs, early), after


def _counted_up(program: Program, before: State, after: State) -> dict[str, int]:
    """The integers of the state that a call moved on as one, and by how much."""
    found = {}
    for name in program.state:
        key = _key(program, name)
        if _is_integer(was := before.get(key, program.weights[name])) and key in after:
            least, most = _ends(after[key] - was.to(after[key].device)) if was.numel() else (0, 0)
            found.update({key: most} if least == most > 0 else {})
    return found


def _rewinds(before: State, after: State) -> bool:
    counters = (key for key, x in before.items() if _is_integer(x) and x.numel())
    return any(_ends(after[key] - before[key])[1] < 0 for key in counters)


def _positions(program: Program, inputs: Inputs) -> list[tuple[int, ...]]:
    """Which flat inputs to move: integers but masks, at first without those that are embedded."""
    indices, tokens = behind_indices(program), behind_indices(program, of="embedding")
    found = {}
    given = zip(program.user_inputs, program.calling.flatten(*inputs), strict=True)
    for index, (node, x) in enumerate(given):
        if isinstance(nodes.value_of(node), torch.SymInt):
            found[index] = node
        elif _is_integer(x) and x.numel():
            is_mask = node not in indices and x.dim() and x.shape[-1] > 2 and is_flags(x)
            found.update({} if is_mask else {index: node})
    choices = tuple(index for index in found if found[index] not in tokens), tuple(found)
    return [choice for choice in dict.fromkeys(choices) if choice]


def _is_integer(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)


def _ends(x: Any) -> tuple[int, int]:
    return (int(x.min()), int(x.max())) if isinstance(x, Tensor) else (x, x)


def _span(x: Any) -> int:
    """How far a call moves positions on: by their number, if they count up."""
    counts_up = isinstance(x, Tensor) and x.dim() and bool((x.diff() == 1).all())
    return x.shape[-1] if counts_up else 1


def _elements(value: Any) -> int:
    sizes: Sequence[Any] = value.shape if isinstance(value, Tensor) else ()
    return math.prod(shims.example_size(size) or 1 for size in sizes)
