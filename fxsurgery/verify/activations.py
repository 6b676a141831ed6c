"""Which values of a program a probe may draw anew, and from what range."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.canonical import family
from fxsurgery.ir.program import Program
from fxsurgery.verify.bounds import INDEXING
from fxsurgery.verify.float64 import WIDER
from fxsurgery.verify.sides import Side, Sides

# An index keeps to the range that it had. Only an unbounded value may turn negative, or grow if
# it is an integer. The rest were made by something that may bound them, as argmax and abs do.
Freedom = Literal["index", "bounded", "unbounded"]
Free = Mapping[int, Freedom]

_CODES = (torch.int8, torch.uint8)  # They mean nothing without their scales, unless they are given.
_INTEGERS = (*_CODES, torch.int16, torch.int32, torch.int64)
_VARIED = (*WIDER, *WIDER.values(), *_INTEGERS, torch.bool)
_READS_NO_VALUES = {"sym_size", "sym_numel", "sym_stride", "new_ones", "new_zeros", "new_full"}
_READS_NO_VALUES |= {"ones_like", "zeros_like", "full_like", "_assert_tensor_metadata"}
_MOVES = {"reshape", "permute", "expand", "slice", "select", "cat", "stack", "getitem", "split"}
_MOVES |= {"split_with_sizes", "chunk", "unbind", "copy", "cast", "detach", "flip", "roll"}
_ARITHMETIC = {"add", "sub", "rsub", "neg", "mul", "div", "floor_divide"}
_SUMS = {"sum", "cumsum", "amax", "amin", "max", "min", "any", "all", "matmul", "mm", "bmm"}
_BITS = {"bitwise_and", "bitwise_or", "__xor__", "__lshift__", "__rshift__"}
_TAKE_ANY_INTEGER = _READS_NO_VALUES | _MOVES | _ARITHMETIC | _SUMS | _BITS
_TAKE_ANY_INTEGER |= {"masked_fill", "output", "tril", "triu", "pad", "constant_pad_nd", "repeat"}
_TAKE_ANY_INTEGER |= {"argmax", "argmin", "argsort", "sort", "topk", "cummax", "cummin", "diff"}
_TAKE_ANY_INTEGER |= {"mean", "prod", "count_nonzero", "narrow", "where"}
# Their second operand must not be zero, or not negative.
_PARTIAL = {"div", "floor_divide", "remainder", "fmod", "pow", "__lshift__", "__rshift__"}
_PARTIAL |= {"bitwise_left_shift", "bitwise_right_shift"}
_LOOKUPS = {"embedding", "index_select", "gather", "index"}
# Their integers are valid positions, whatever they were given.
_FIND_POSITIONS = {"argmax", "argmin", "argsort", "sort", "topk", "max", "min", "nonzero"}


class Activations:
    """What is known about the values of one program."""

    def __init__(self, program: Program) -> None:
        self._varying: set[Node] = set()  # Their values follow the inputs or the state.
        indices = behind_indices(program)
        self._given: set[Node] = set()  # Only views and arithmetic lie between them and the inputs.
        self._unbounded = set(program.user_inputs).difference(filter(_is_integer, indices))
        for node in program.names:
            read = [n for n in nodes.operands(node.args, node.kwargs) if n in self._varying]
            if node.op == "placeholder":
                is_weight = node.graph is program.graph and node.name in program.constants
                if nodes.is_tensor(node) and not is_weight:
                    self._varying.add(node)
                    self._given.add(node)
            elif nodes.is_random(node) or (read and _name(node) not in _READS_NO_VALUES):
                self._varying.add(node)
                spreads = _name(node) in _MOVES | _ARITHMETIC and len(set(read)) == len(read)
                if spreads and self._unbounded.issuperset(read):
                    self._unbounded.add(node)
                if spreads and self._given.issuperset(read):
                    self._given.add(node)

    def free(self, sides: Sides, values: Sequence[Any]) -> dict[int, Freedom]:
        """The site's inputs that probes vary, by position. An invalid index would end a GPU run."""
        held, indices = set[int](), set[int]()
        for side in (sides.old, sides.new):
            sources = zip(graphs.placeholders(side.graph_module.graph), side.sources, strict=True)
            positions = {node: source for node, source in sources if isinstance(source, int)}
            for call, operand in _restricted(side.nodes):
                if side is sides.new and not (nodes.is_aten(call) or _nests(call)):
                    continue  # A kernel must take whatever the old side takes.
                if operand in positions and _name(call) in _LOOKUPS:
                    indices.add(positions[operand])
                    continue
                for node in _behind([operand]) & positions.keys():
                    if _is_integer(node) or INDEXING.search(_name(call)):
                        held.add(positions[node])
        found: dict[int, Freedom] = {}
        for position in sides.unproved:
            if position not in held and self._varies(sides, values, position):
                is_unbounded = sides.needs[position] in self._unbounded
                reach: Freedom = "unbounded" if is_unbounded else "bounded"
                found[position] = "index" if position in indices else reach
        return found

    def behind_lookups(self, sides: Sides, values: Sequence[Any], free: Free) -> Free:
        """What ``free`` holds back, for a site where a bad index can only make a lookup raise."""
        if not (only_looks_up(sides.old) and only_looks_up(sides.new)):
            return {}
        held = (i for i in sides.unproved if i not in free and self._varies(sides, values, i))
        return {
            i: "index" if _is_integer(sides.needs[i]) and not is_flags(values[i]) else "bounded"
            for i in held
        }

    def _varies(self, sides: Sides, values: Sequence[Any], position: int) -> bool:
        node, value = sides.needs[position], values[position]
        if not (isinstance(value, Tensor) and value.numel() and value.dtype in _VARIED):
            return False
        return node in self._varying and (value.dtype not in _CODES or node in self._unbounded)

    def given_integers(self, sides: Sides) -> list[int]:
        """The site's integers that the model's caller or its state sets, by position."""
        needs = sides.needs
        return [i for i in sides.unproved if needs[i] in self._given and _is_integer(needs[i])]


def is_flags(x: Tensor) -> bool:
    """Hugging Face's attention masks are integers."""
    return x.dtype == torch.bool or bool(((x == 0) | (x == 1)).all())


def behind_indices(program: Program, of: str = "") -> set[Node]:
    """The nodes from which indices are computed: all, or those ``of`` one operator."""
    restricted = _restricted(program.graph.nodes)
    return _behind(source for call, source in restricted if of in ("", _name(call)))


def takes_indices(side: Side) -> bool:
    return any(_restricted(side.nodes))


def is_an_input(node: Node) -> bool:
    """Whether the caller or the state sets each element, so that none follows from another."""
    while _name(node) in ("cast", "reshape", "copy", "detach"):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def only_looks_up(side: Side) -> bool:
    return all(_name(call) in _LOOKUPS for call, _ in _restricted(side.nodes))


def _name(node: Node) -> str:
    op = nodes.operator_of(node)
    return node.op if op is None else family(op)


def _nests(node: Node) -> bool:
    return any(source.op == "get_attr" for source in node.all_input_nodes)


def _is_integer(node: Any) -> bool:
    return nodes.is_tensor(node) and nodes.value_of(node).dtype in _INTEGERS


def _restricted(calls: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Each call with an integer operand of which it may not take every value."""
    for call in calls:
        name, tags = _name(call), getattr(nodes.operator_of(call), "tags", ())
        if name in _PARTIAL and _is_integer(call):
            operands: Sequence[Any] = call.args[1:]
        elif name not in _TAKE_ANY_INTEGER and torch.Tag.pointwise not in tags:
            operands = call.all_input_nodes
        else:
            continue
        yield from ((call, each) for each in operands if _is_integer(each))


def _behind(operands: Iterable[Node]) -> set[Node]:
    """The nodes whose values could make one of these operands invalid."""
    pending = list(operands)
    found = set(pending)
    while pending:
        node = pending.pop()
        finds = _name(node) in _FIND_POSITIONS and not any(map(_is_integer, node.all_input_nodes))
        if not finds and _name(node) not in _READS_NO_VALUES:
            pending += set(node.all_input_nodes) - found
            found.update(node.all_input_nodes)
    return found
