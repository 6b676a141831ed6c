"""A program as a tree of groups: its modules, and what repeats or runs long without any."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.view.picture.flow import Flow
from fxsurgery.view.picture.kinds import KINDS, kind_of
from fxsurgery.view.picture.ports import port_name
from fxsurgery.view.picture.repeats import Repeat, find_repeats
from fxsurgery.view.picture.weights import Weights

_MOST_CHILDREN = 64  # A group with more is cut into parts.
_PARTS = 24
_SHORTEST_RUN = 5  # Fewer loose operators than this are not worth a group.
_MANY_LAYERS = 3
_CALL = re.compile(r"@\d+$")  # How export tells a later call in a module stack's key.
_NUMBERED = re.compile(r"(.*?)(\d+)$")


@dataclass(eq=False)
class Group:
    """``key`` names the same group in the next program too. ``module`` is its path, if any.

    A module has a group for each call. Where one parent makes several, ``call`` counts from 1.
    """

    key: str
    title: str
    detail: str = ""
    module: str | None = None
    is_layer: bool = False
    children: list[Group | Node] = field(default_factory=list)
    call: int = 0

    @property
    def caption(self) -> str:
        return " · ".join(filter(None, [self.detail, f"call {self.call}" if self.call else ""]))

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for child in self.children for node in members(child)]

    @cached_property
    def kinds(self) -> dict[str, int]:
        """How many operators of each kind it holds, in the legend's order."""
        example = {node.target: node for node in self.nodes}
        counts = Counter[str]()
        for target, count in Counter(node.target for node in self.nodes).items():
            counts[kind_of(example[target])] += count
        return {kind: counts[kind] for kind in KINDS if kind in counts}


Item = Group | Node


def members(item: Item) -> Sequence[Node]:
    return item.nodes if isinstance(item, Group) else (item,)


def numbered(title: str) -> tuple[str, str]:
    """``("layers.", "3")`` for ``layers.3``; no number gives an empty second part."""
    found = _NUMBERED.match(title)
    return (found[1], found[2]) if found else (title, "")


def stack_range(stack: Sequence[Group]) -> str:
    """What follows the first title of a stack: its last number, unless all are one module."""
    return f"–{numbered(stack[-1].title)[1]}" if len(stack) > 1 and not stack[0].call else ""


class _Scope(NamedTuple):
    """One call of a module, or a nested graph. ``call`` is ``@1`` for the second, and so on."""

    path: str
    call: str
    detail: str
    is_module: bool


class Outline:
    """The groups of one graph. Without ``grouped`` there is only the root."""

    def __init__(self, name: str, flow: Flow, grouped: bool = True) -> None:
        self.flow = flow
        self.root = Group("", name, module="")
        self.groups: dict[str, Group] = {}
        self.parents: dict[Item, Group] = {}
        # A module of one operator is drawn as that operator, under the module's name.
        self.sole_of: dict[Node, Group] = {}
        self._signatures: dict[Item, int] = {}
        self._interned: dict[Any, int] = {}
        self._tokens: dict[Node, int] = {}
        self._varying: set[Node] = set()
        self._sized: set[Node] = set()
        for node, sources in flow.sources.items():
            reads_state = not flow.weights.state.isdisjoint(flow.held.get(node, ()))
            producers = [source.producer for source in sources]
            if node.op == "placeholder" or reads_state or not self._varying.isdisjoint(producers):
                self._varying.add(node)
            elif flow.sizes.intersection(node.all_input_nodes) or self._sized & set(producers):
                self._sized.add(node)
        if grouped:
            self._place_in_modules()
            self._arrange(self.root)
        else:
            self.root.children = list(flow.sources)
        self._index(self.root)

    @classmethod
    def of(cls, program: Program, noise: bool = False) -> Outline:
        weights = Weights(program, program.graph_module)
        return cls(program.title, Flow(program.graph_module, weights, noise))

    @classmethod
    def flat(cls, program: Program, part: GraphModule) -> Outline:
        """A part of a program that was made a graph of its own, under the same names."""
        return cls("", Flow(part, Weights(program, part)), grouped=False)

    def ancestry(self, item: Item) -> list[Group]:
        """The groups around an item, outermost first."""
        chain = []
        while item in self.parents:
            item = self.parents[item]
            chain.append(item)
        return chain[::-1]

    def stacks(
        self, items: Sequence[Item], apart: Callable[[Item], bool] = lambda _: False
    ) -> Iterator[list[Any]]:
        """The items in order, with neighbouring layers that are alike in one list."""

        def likeness(item: Item) -> Any:
            if isinstance(item, Group) and item.is_layer and not apart(item):
                return item.title if item.call else numbered(item.title)[0], self._signature(item)
            return item

        return (list(alike) for _, alike in itertools.groupby(items, likeness))

    def is_activation(self, value: Node) -> bool:
        """Whether a shared value follows the input, and is no mask or table of positions."""
        is_aside = self.ports.get(value, "").partition(" ")[0] in ("mask", "cos", "sin")
        return self.flow.shown_as(value) in self._varying and not is_aside

    @cached_property
    def ports(self) -> dict[Node, str]:
        """A short name for each value that feeds many layers."""
        fed: dict[Node, set[Group]] = {}
        for layer in (group for group in self.groups.values() if group.is_layer):
            inside = set(layer.nodes)
            for node in layer.nodes:
                for value, producer in self.flow.sources[node]:
                    if producer not in inside:
                        fed.setdefault(value, set()).add(layer)
        labels, taken = {}, Counter[str]()
        for value, layers in fed.items():
            if max(Counter(self.parents[layer] for layer in layers).values()) >= _MANY_LAYERS:
                label = port_name(value)
                taken[label] += 1
                labels[value] = label if taken[label] == 1 else f"{label} {taken[label]}"
        return labels

    # ----------------------------------------------------------------------------- building

    def _place_in_modules(self) -> None:
        made: dict[tuple[Any, ...], Group] = {(): self.root}
        for node in self.flow.sources:
            chain = self._chain(node)
            if chain not in made:
                for depth, (path, call, detail, is_module) in enumerate(chain):
                    if chain[: depth + 1] not in made:
                        parent = made[chain[:depth]]
                        title = path.removeprefix(f"{parent.module}.") if is_module else detail
                        module = path if is_module else None
                        kind = detail if is_module else "graph"
                        group = Group(f"g:{path}{call}", title, kind, module)
                        group.is_layer = is_module and bool(numbered(title)[1])
                        made[chain[: depth + 1]] = group
                        parent.children.append(group)
            made[chain].children.append(node)

    def _chain(self, node: Node) -> tuple[_Scope, ...]:
        """The modules and nested graphs around the node, outermost first."""
        outer: tuple[_Scope, ...] = ()
        if node.graph in self.flow.callers:
            path = self.flow.names[node].rpartition("/")[0]
            own = _Scope(f"{path}/", "", path.rpartition(".")[2], False)
            outer = (*self._chain(self.flow.callers[node.graph]), own)
        if node.op in ("placeholder", "output"):
            return outer
        calls = {path: key for key, (path, _) in nodes.module_calls(node).items()}
        scopes = {
            path: _Scope(path, _call(calls[path]), kind.rpartition(".")[2], True)
            for path, kind in nodes.module_stack(node)
            if all(path != each.path for each in outer)
        }
        return (*outer, *scopes.values())

    def _arrange(self, group: Group) -> None:
        _number_calls(group)
        children: list[Item] = []
        for child in group.children:
            if isinstance(child, Group):
                self._arrange(child)
                only = child.children[0]
                if len(child.children) == 1 and isinstance(only, Node) and child.module:
                    self.sole_of[only] = child
                    child = only
            children.append(child)
        group.children = self._in_parts(self._fold_runs(self._fold_repeats(group, children)))

    def _fold_repeats(self, group: Group, items: list[Item]) -> list[Item]:
        """Make a layer of each turn of a repeat that no single module spans."""
        layers = [isinstance(item, Group) and item.is_layer for item in items]
        long = len(items) > _MOST_CHILDREN
        if not long and sum(layers) < 4:
            return items
        tokens = [self._signature(i) if isinstance(i, Group) else self._token(i) for i in items]

        def worth(repeat: Repeat) -> bool:
            if any(layers[repeat.start : repeat.start + repeat.period]):
                return repeat.period == 1 or repeat.times > 2
            return long and repeat.period > 1 and repeat.stop - repeat.start >= _PARTS

        folded, done, count = list[Item](), 0, itertools.count()
        for repeat in find_repeats(tokens, worth):
            if repeat.period == 1 or self._stacks_well(items[repeat.start : repeat.stop], repeat):
                continue
            folded += items[done : repeat.start]
            for start in range(repeat.start, repeat.stop, repeat.period):
                title = f"block {next(count)}"
                turn = self._in_parts(items[start : start + repeat.period])
                folded.append(Group(f"{group.key}#{title}", title, "", None, True, turn))
            done = repeat.stop
        return folded + items[done:]

    def _stacks_well(self, items: list[Item], repeat: Repeat) -> bool:
        return sum(1 for _ in self.stacks(items)) < repeat.times

    def _fold_runs(self, items: list[Item]) -> list[Item]:
        """Beside layers, and where nothing depends on the input, loose operators are a group."""
        beside_layers = sum(isinstance(item, Group) and item.is_layer for item in items) > 1

        def loose(item: Item) -> str:
            if isinstance(item, Group) or item.op != "call_function" or item in self.sole_of:
                return ""
            return "constant" if item not in self._varying else "varying" if beside_layers else ""

        folded: list[Item] = []
        for is_loose, each in itertools.groupby(items, loose):
            run = list(each)
            if is_loose and _SHORTEST_RUN <= len(run) < len(items):
                folded.append(self._spanning(run, "run"))
            else:
                folded += run
        return folded

    def _in_parts(self, items: list[Item]) -> list[Item]:
        stacks = list(self.stacks(items))
        if len(stacks) <= _MOST_CHILDREN:
            return items
        ends = [i for i in items if isinstance(i, Node) and i.op in ("placeholder", "output")]
        if 0 < len(ends) <= _PARTS:
            inner = self._in_parts([item for item in items if item not in ends])
            return ends + inner
        size = max(_PARTS, -(-len(stacks) // _PARTS))
        parts = (stacks[start : start + size] for start in range(0, len(stacks), size))
        return [self._spanning([i for stack in part for i in stack], "part") for part in parts]

    def _spanning(self, items: list[Item], prefix: str) -> Group:
        first, last = members(items[0])[0], members(items[-1])[-1]
        inside = [node for item in items for node in members(item)]
        fixed = "constant" if self._sized.isdisjoint(inside) else "from sizes"
        detail = fixed if self._varying.isdisjoint(inside) else ""
        title = f"{first.name} … {last.name}"
        group = Group(f"{prefix}:{self.flow.names[first]}", title, detail)
        group.children = self._in_parts(items)
        return group

    def _index(self, group: Group) -> None:
        # A graph that does not number its calls has one key for those made from two places.
        while group.key in self.groups:
            group.key += "'"
        self.groups[group.key] = group
        for child in group.children:
            self.parents[child] = group
            if isinstance(child, Group):
                self._index(child)

    def _token(self, node: Node) -> int:
        """Equal for calls of one operator on the same literals, with results of one type."""
        if node not in self._tokens:
            held = tuple(map(self.flow.type_of, self.flow.held.get(node, ())))
            target = node.target if node.op == "call_function" else node.op
            said = (target, _literals(node.args), _literals(node.kwargs), held)
            self._tokens[node] = self._intern((*said, self.flow.type_of(node)))
        return self._tokens[node]

    def _signature(self, group: Group) -> int:
        """Equal for groups of the same calls, wired alike."""
        if group not in self._signatures:
            numbers: dict[Node, int] = {}
            said: list[Any] = [group.detail]
            for node in group.nodes:
                said.append(-1 - self._token(node))
                for source in self.flow.sources[node]:
                    said.append(numbers.setdefault(source.producer, len(numbers)))
                numbers[node] = len(numbers)
                if group.module:
                    # A step that only gives a layer new weights gives them new names.
                    held = self.flow.held.get(node, ())
                    said += [self.flow.weights[weight].rpartition(".")[2] for weight in held]
            self._signatures[group] = self._intern(tuple(said))
        return self._signatures[group]

    def _intern(self, value: Any) -> int:
        return self._interned.setdefault(value, len(self._interned))


def _call(key: str) -> str:
    found = _CALL.search(key)
    return found[0] if found else ""


def _number_calls(parent: Group) -> None:
    """A module that is called over and over is the model's layer, whatever its name."""
    calls: dict[str, list[Group]] = {}
    for child in parent.children:
        if isinstance(child, Group) and child.module:
            calls.setdefault(child.module, []).append(child)
    for several in (each for each in calls.values() if len(each) > 1):
        for number, group in enumerate(several, 1):
            group.call = number
            group.is_layer |= len(several) >= _MANY_LAYERS


def _literals(value: Any) -> Any:
    if isinstance(value, Node):
        return None
    if isinstance(value, (list, tuple)):
        return tuple(map(_literals, value))
    if isinstance(value, dict):
        return tuple((key, _literals(item)) for key, item in value.items())
    return repr(value)
