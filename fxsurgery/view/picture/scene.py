"""What one view of an outline shows: boxes, the frames of open groups, and links."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from fxsurgery.ir import collectives, nodes
from fxsurgery.rewrite.match import counted
from fxsurgery.view.picture.flow import Flow
from fxsurgery.view.picture.kinds import kind_of
from fxsurgery.view.picture.outline import Group, Item, Outline, members, stack_range
from fxsurgery.view.picture.weights import short_key

_FIRST_BOXES = 16
_WEIGHTS_SHOWN = 4
_RESULTS_SHOWN = 3
_MANY_READERS = 8


@dataclass(eq=False)
class Box:
    """An operator (``op``), a closed ``group``, a ``stack`` of layers, or an ``end`` of the view.

    ``takes`` and ``gives`` are ports: ``{label: the name of the node that makes the value}``.
    ``results`` are the types of what leaves it by links, and are written where those begin.
    ``state`` has the lines that say what it reads and writes of the state.
    """

    key: str
    shape: str
    title: str
    lines: list[str] = field(default_factory=list)
    kinds: dict[str, int] = field(default_factory=dict)
    items: Sequence[Item] = ()
    takes: dict[str, str] = field(default_factory=dict)
    gives: dict[str, str] = field(default_factory=dict)
    results: list[str] = field(default_factory=list)
    state: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[str]:
        return [*self.lines, *self.state]

    @property
    def nodes(self) -> list[Node]:
        return [node for item in self.items for node in members(item)]


@dataclass(eq=False)
class Frame:
    group: Group
    children: list[Frame | Box] = field(default_factory=list)


@dataclass(eq=False)
class Link:
    """``types`` describes the values that it carries. One that is not ``drawn`` only orders."""

    tail: Box
    head: Box
    types: list[str] = field(default_factory=list)
    drawn: bool = True


class Scene:
    """The group ``focus`` of an outline, with the groups whose keys are in ``opened`` open."""

    def __init__(self, outline: Outline, opened: Collection[str] = (), focus: str = "") -> None:
        self.outline, self._opened = outline, opened
        self.boxes: dict[str, Box] = {}
        self.frames: dict[str, Frame] = {}
        self.box_of: dict[Node, Box] = {}
        self.root = self._frame(outline.groups[focus])
        self._links: dict[tuple[Box, Box], Link] = {}
        self._connect()
        for box in self.boxes.values():
            if (rest := len(box.results) - _RESULTS_SHOWN + 1) > 1:
                box.results[_RESULTS_SHOWN - 1 :] = [f"and {rest} more"]
        self.links = list(self._links.values())

    def keys_of(self, chosen: Iterable[Node], hidden: bool = False) -> Counter[str]:
        """How many of the nodes each box holds; with ``hidden``, no-ops count where they hide."""
        shown = map(self.outline.flow.shown_as, chosen) if hidden else chosen
        return Counter(self.box_of[node].key for node in shown if node in self.box_of)

    def _frame(self, group: Group) -> Frame:
        frame = Frame(group)
        for stack in self.outline.stacks(group.children, self._is_open):
            if self._is_open(stack[0]):
                inner = self.frames[stack[0].key] = self._frame(stack[0])
                frame.children.append(inner)
                continue
            box = self._op(stack[0]) if isinstance(stack[0], Node) else _closed(stack)
            box.lines += _collective_lines(box)
            box.state = _state_lines(self.outline.flow, box)
            self.boxes[box.key] = box
            self.box_of.update(dict.fromkeys(box.nodes, box))
            frame.children.append(box)
        return frame

    def _is_open(self, item: Item) -> bool:
        return isinstance(item, Group) and item.key in self._opened

    def _op(self, node: Node) -> Box:
        flow = self.outline.flow
        key = f"n:{flow.names[node]}"
        weights = []
        for weight in flow.held.get(node, ()):
            if weight not in flow.weights.state:
                own, *tied = flow.weights.keys_for(weight, node)
                weights.append(f"{own.rpartition('.')[2]} {_type_of_weight(flow, weight)}")
                weights += [f"  tied to {_listed(list(map(short_key, tied)))}"] if tied else []
        if len(weights) > _WEIGHTS_SHOWN:
            weights[_WEIGHTS_SHOWN - 1 :] = [f"and {len(weights) - _WEIGHTS_SHOWN + 1} more"]
        if node.op in ("placeholder", "output"):
            return Box(key, "end", node.name, items=[node])
        title, module = nodes.op_name(node), self.outline.sole_of.get(node)
        title = title.removeprefix("fxsurgery.").removeprefix("fxsurgery_trace.")
        title = _collective_name(node) or title
        weights += [str(share)] if (share := collectives.share_of(node)) else []
        if module is not None:
            title = f"{module.title} · {title}"
        elif literals := _scalars(node):
            title = f"{title} {literals}"
        return Box(key, "op", title, weights, {kind_of(node): 1}, [node])

    def _connect(self) -> None:
        flow, box_of = self.outline.flow, self.box_of
        readers: dict[tuple[Node, Node], dict[Box, None]] = {}
        for node, sources in flow.sources.items():
            head = box_of.get(node)
            for source in sources:
                tail = box_of.get(source.producer)
                if tail is not head:
                    reader = head or self._end("out:", source.value, self.root.children)
                    readers.setdefault(source, {})[reader] = None
        for (value, producer), heads in readers.items():
            port = self.outline.ports.get(value)
            if port is None and len(heads) > _MANY_READERS:
                port = value.name
            elif len(heads) <= 3 and self.outline.is_activation(value):
                port = None  # An encoder's output is the main flow, which a port would hide.
            tail = box_of.get(producer)
            if port is None:
                tail = tail or self._end("in:", value, self.root.children)
                types = list(filter(None, [flow.type_of(value).replace(" ", "")]))
                tail.results += (each for each in types if each not in tail.results)
                for head in heads:
                    self._links.setdefault((tail, head), Link(tail, head)).types += types
                continue
            for head in heads:
                head.takes[port] = flow.names[producer]
            if tail is not None:
                tail.gives[port] = flow.names[producer]
        for (_, producer), heads in readers.items():
            tail, head = box_of.get(producer), next(iter(heads))
            if tail is not None and (tail, head) not in self._links:
                self._links[tail, head] = Link(tail, head, drawn=False)

    def _end(self, prefix: str, value: Node, siblings: list[Frame | Box]) -> Box:
        """Where a value enters or leaves the group in focus."""
        key = prefix + self.outline.flow.names[value]
        if key not in self.boxes:
            self.boxes[key] = Box(key, "end", value.name)
            siblings.append(self.boxes[key])
        return self.boxes[key]


def _closed(stack: Sequence[Group]) -> Box:
    first = stack[0]
    size = counted(len(first.nodes), "op", "ops")
    if len(stack) == 1:
        line = " · ".join(filter(None, [first.caption, size]))
        return Box(first.key, "group", first.title, [line], first.kinds, stack)
    lines = [" · ".join(filter(None, [first.detail, size]))]
    lines += [f"calls {first.call}–{stack[-1].call} of one module"] if first.call else []
    return Box(first.key, "stack", first.title + stack_range(stack), lines, first.kinds, stack)


def _collective_lines(box: Box) -> list[str]:
    if box.shape == "op" or "collective" not in box.kinds:
        return []
    calls = Counter(filter(None, map(_collective_name, members(box.items[0]))))
    return [", ".join(name + f" ×{count}" * (count > 1) for name, count in calls.items())]


def _collective_name(node: Node) -> str:
    name = nodes.op_name(node).rpartition(".")[2] if nodes.is_collective(node) else ""
    return "" if name == "wait_tensor" else name.removesuffix("_into_tensor")


def _type_of_weight(flow: Flow, weight: Node) -> str:
    return " · ".join(filter(None, [flow.type_of(weight), flow.weights.placement(weight)]))


def _state_lines(flow: Flow, box: Box) -> list[str]:
    if not flow.weights.state and not flow.writes:
        return []
    inside = members(box.items[0])
    read = [w for node in inside for w in flow.held.get(node, ()) if w in flow.weights.state]
    reads = [flow.weights[weight].rpartition(".")[2] for weight in dict.fromkeys(read)]
    writes = [key.rpartition(".")[2] for node in inside for key in flow.writes.get(node, ())]
    if box.shape == "op" and len(reads) == 1:
        reads = [f"{reads[0]} {_type_of_weight(flow, read[0])}"]
    uses = {"reads": reads, "writes": writes}
    return [f"{verb} {_listed(names)}" for verb, names in uses.items() if names]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} more"


def _scalars(node: Node) -> str:
    """The number in ``add 1e-06`` or ``pow 2``."""
    if kind_of(node) != "elementwise" or len(node.args) != 2:
        return ""
    number = node.args[1]
    return f"{number:.4g}" if type(number) in (int, float) else ""


def first_opened(outline: Outline, focus: str = "") -> set[str]:
    """Open the largest groups, short of repeated layers, while the picture stays small."""
    shown = list(outline.stacks(outline.groups[focus].children))
    opened: set[str] = set()
    total = len(outline.groups[focus].nodes)
    while closed := [s[0] for s in shown if len(s) == 1 and isinstance(s[0], Group)]:
        closed = [g for g in closed if not g.is_layer or len(shown) < 5]
        group = max(closed, key=lambda each: len(each.nodes), default=None)
        if group is None or len(group.nodes) * 4 < total:
            break
        inside = list(outline.stacks(group.children))
        limit = _FIRST_BOXES * (2 if len(shown) < 8 or len(group.nodes) * 3 > total else 1)
        if len(shown) + len(inside) - 1 > limit:
            break
        opened.add(group.key)
        shown = [stack for stack in shown if stack[0] is not group] + inside
    return opened
