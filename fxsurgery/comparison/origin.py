"""From two values that differ back to the calls at which they part, and what sets those apart."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fxsurgery.comparison.values import Values, distance
from fxsurgery.comparison.weights import Weights
from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import Call, canonical, family, same_literal
from fxsurgery.verify.compare import MASKED, Truth
from fxsurgery.verify.judge import SAME_FUNCTION

_OPERATORS_NAMED = 5
_PLUMBING = {"cast", "copy", "getitem", "reshape", "expand", "permute", "dropout", "detach"}
_VIEWS = ("reshape", "cast", "copy")  # They keep the order of the elements.
_RETYPED = 0.01  # More than rounding a number to 16 bits changes it.
_TENSOR = "a tensor"
Pair = tuple[Node, Node]


@dataclass(frozen=True)
class Tracer:
    a: Values
    b: Values
    weights: Weights

    def origin(self, x: Node, y: Node) -> Pair:
        """Steps back while both sides do the same to values that differ already."""
        while x not in self.a.settled and y not in self.b.settled:
            earlier = self._earlier_operands(x, y) or self._module_inputs(x, y)
            if earlier is None:
                break
            x, y = earlier
        return x, y

    def with_residual(self, x: Node, y: Node) -> Pair:
        """A fused matmul also adds the residual, which the other side adds after the module."""

        def sum_after(side: Values, node: Node, fused_side: Values, fused: Node) -> Node | None:
            users = [user for user in node.users if user in side.of]
            if len(users) != 1 or nodes.op_name(users[0]) != "add":
                return None
            residuals = [side.of[n] for n in users[0].all_input_nodes if n is not node]
            read = [fused_side.of[n] for n in _call_behind(fused).all_input_nodes]
            return users[0] if any(not distance(r, v) for r in residuals for v in read) else None

        if (later := sum_after(self.b, y, self.a, x)) and later not in self.b.settled:
            return x, later
        return sum_after(self.a, x, self.b, y) or x, y

    def with_another_eps(self, near: list[Node], y: Node) -> Node | None:
        """Among ``near``, the same call as ``y`` but for a number. Large inputs would drown it."""
        alike = [x for x in near if self._operands(x, y) == []]
        if alike and all(any(self._changed_literals(x, y, _RETYPED)) for x in alike):
            return alike[0] if distance(self.a.of[alike[0]], self.b.of[y]) else None
        return None

    def module(self, x: Node, y: Node) -> str:
        """By ``a``'s path, where it has one."""
        if y in self.b.settled:
            x = _before_views(self.a, x)
        elif x in self.a.settled:
            y = _before_views(self.b, y)
        ours, theirs = nodes.module_path(x), nodes.module_path(y)
        theirs = self.weights.modules.get(theirs, theirs)
        only_b_acts = (x in self.a.settled or x.op != "call_function") and y not in self.b.settled
        is_deeper = y not in self.b.settled and nodes.is_within(theirs, ours)
        return theirs if only_b_acts or is_deeper else ours

    def reason(self, x: Node, y: Node) -> str:
        ours, theirs = self.a.of[x], self.b.of[y]
        error, cause = distance(ours, theirs), self._cause(x, y)
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            return f"{cause}; b gives {nodes.describe(theirs)} in place of {nodes.describe(ours)}"
        if ours.numel() != theirs.numel() or ours.is_complex() != theirs.is_complex():
            kinds = [nodes.describe(nodes.value_of(node)) for node in (x, y)]
            return f"{cause}; the result is {kinds[0]} in a, {kinds[1]} in b"
        truth, theirs = Truth(ours), theirs.to(ours.device).reshape(ours.shape)
        if misplaced := truth.misplaced(theirs):
            return f"{cause}; on the same inputs b gives {misplaced}"
        place = truth.worst_place(theirs)
        return f"{cause}; on the same inputs they differ by {error:.1e} in float64: b gives {place}"

    # ------------------------------------------------------------------------ stepping back

    def _differ(self, x: Node, y: Node) -> bool:
        return distance(self.a.of[x], self.b.of[y]) > SAME_FUNCTION

    def _is_activation(self, side: Values, node: Node) -> bool:
        """A mask is none: it is often built far from the attention that it belongs to."""
        value = side.of[node]
        if (
            node in self.weights.values
            or not isinstance(value, Tensor)
            or value.dtype == torch.bool
        ):
            return False
        if not value.is_floating_point() or value.itemsize == 1:
            return True
        hidden = value <= -MASKED
        return not (hidden.any() and (hidden | (value == 0)).all())

    def _operands(self, x: Node, y: Node) -> list[Pair] | None:
        """The tensors that differ between two calls of one operator; None for other calls."""
        calls = _same_operator(x, y)
        if calls is None:
            return None
        ours, theirs = (
            list(filter(nodes.is_tensor, nodes.operands((), call.args))) for call in calls
        )
        if len(ours) != len(theirs):
            return None
        orders = [theirs, theirs[::-1]] if calls[0].commutes else [theirs]
        differing = ([p for p in zip(ours, o, strict=True) if self._differ(*p)] for o in orders)
        return min(differing, key=len)

    def _earlier_operands(self, x: Node, y: Node) -> Pair | None:
        if any(self._changed_literals(x, y)):
            return None
        pairs = (
            (u, v)
            for u, v in self._operands(x, y) or ()
            if self._is_activation(self.a, u) and self._is_activation(self.b, v)
        )
        return min(pairs, key=lambda pair: pair[1], default=None)

    def _module_inputs(self, x: Node, y: Node) -> Pair | None:
        """Where one module is spelled in two ways, and its only input differs."""
        ours, theirs = nodes.module_path(x), nodes.module_path(y)
        if not ours or self.weights.modules.get(theirs) != ours:
            return None
        left, right = _entering(x), _entering(y)
        if self._largest_weight(left) != self._largest_weight(right):
            return None  # One side has folded another module into it.
        left = [node for node in left if self._is_activation(self.a, node)]
        right = [node for node in right if self._is_activation(self.b, node)]
        if len(left) == len(right) == 1 and self._differ(left[0], right[0]):
            return left[0], right[0]
        return None

    def _largest_weight(self, read: list[Node]) -> int:
        weights = self.weights.values
        return max((weights[node].numel() for node in read if node in weights), default=1)

    # ------------------------------------------------------------------------------ in words

    def _cause(self, x: Node, y: Node) -> str:
        name = nodes.op_name(x)
        if changed := list(self._changed_literals(x, y)):
            return f"{name} has {'; '.join(changed)}"
        operands = self._operands(x, y) or []
        weights = [pair for pair in operands if all(n in self.weights.values for n in pair)]
        ours, theirs = self._calls(self.a, x), self._calls(self.b, y)
        read = {source for node in ours for source in node.all_input_nodes}
        twins = ((self.weights.twins.get(v), v) for node in theirs for v in node.all_input_nodes)
        weights += [(u, v) for u, v in twins if u is not None and u in read and self._differ(u, v)]
        if weights:
            return self._weight_cause(*weights[0])
        if operands and not self._is_activation(self.a, operands[0][0]):
            return (
                f"{name} reads another mask, {operands[0][0].name} in a, {operands[0][1].name} in b"
            )
        if x in self.a.settled and y in self.b.settled:
            return f"a goes on with {x.name}, b with another value, {y.name}"
        return f"a computes {_listed(ours)} where b computes {_listed(theirs)}"

    def _changed_literals(
        self, x: Node, y: Node, slack: float = SAME_FUNCTION / 8
    ) -> Iterator[str]:
        calls = _same_operator(x, y)
        if calls is None or calls[0].name in ("reshape", "cast", "expand"):
            return
        for name, argument in calls[0].args.items():
            ours = self._literal(self.a, argument)
            theirs = self._literal(self.b, calls[1].args.get(name, ours))
            if isinstance(ours, torch.dtype) or isinstance(theirs, torch.dtype):
                continue
            numbers = isinstance(ours, float) and isinstance(theirs, float)
            if numbers and math.isclose(ours, theirs, rel_tol=slack):
                continue
            if _TENSOR in (ours, theirs) and None not in (ours, theirs):
                continue
            if not same_literal(ours, theirs):
                shown = [f"{each:.7g}" if numbers else each for each in (ours, theirs)]
                yield f"{name}={shown[0]} in a, {shown[1]} in b"

    def _literal(self, side: Values, argument: Any) -> Any:
        """Some exporters wrap numbers in tensors."""

        def plain(node: Node) -> Any:
            value = side.of.get(node)
            if not isinstance(value, Tensor):
                return value
            is_number = not value.dim() and side.is_constant(node)
            return value.item() if is_number else _TENSOR

        return map_arg(argument, plain)

    def _calls(self, side: Values, node: Node) -> list[Node]:
        return [] if node in side.settled or node.op != "call_function" else side.upstream(node)

    def _weight_cause(self, x: Node, y: Node) -> str:
        ours, theirs, key = self.a.of[x], self.b.of[y], self.weights.keys[x]
        if ours.dim() == 2 and ours.T.shape == theirs.shape and not distance(ours.T, theirs):
            return f"the weight {key} is transposed in b"
        if ours.shape != theirs.shape or (ours.itemsize == 1) != (theirs.itemsize == 1):
            return f"the weight {key} is {nodes.describe(ours)} in a, {nodes.describe(theirs)} in b"
        return f"the weight {key} differs by {distance(ours, theirs):.1e}"


def _same_operator(x: Node, y: Node) -> tuple[Call, Call] | None:
    if x.op != "call_function" or y.op != "call_function":
        return None
    ours, theirs = canonical(x), canonical(y)
    if ours.name == theirs.name == "getitem":  # It stands for the call that it picks from.
        same = x.args[1] == y.args[1]
        return _same_operator(x.all_input_nodes[0], y.all_input_nodes[0]) if same else None
    return (ours, theirs) if ours.name == theirs.name else None


def _entering(node: Node) -> list[Node]:
    """What the node's module reads from outside to compute it."""
    call, inside, found = list(nodes.module_calls(node))[-1], [node], list[Node]()
    seen = {node}
    for each in inside:
        for source in each.all_input_nodes:
            if source not in seen:
                seen.add(source)
                is_inside = source.op == "call_function" and call in nodes.module_calls(source)
                (inside if is_inside else found).append(source)
    return found


def _before_views(side: Values, node: Node) -> Node:
    """Where only one side acts, the module that reshapes the result is not the one to blame."""
    while node not in side.settled and node.op == "call_function":
        earlier = canonical(node).args.get("self") if canonical(node).name in _VIEWS else None
        if earlier is None or earlier in side.settled or earlier.op != "call_function":
            break
        node = earlier
    return node


def _call_behind(node: Node) -> Node:
    return node.all_input_nodes[0] if nodes.op_name(node) == "getitem" else node


def _listed(calls: list[Node]) -> str:
    names = [family(node.target) for node in calls]
    names = list(dict.fromkeys([name for name in names if name not in _PLUMBING] or names))
    more = "..., " * (len(names) > _OPERATORS_NAMED)
    return more + ", ".join(names[-_OPERATORS_NAMED:]) or "nothing"
