"""Tell the new weights of a step apart, and let a rule work out their values for all its sites."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from torch import Tensor, fx
from torch.fx import Node

from fxsurgery.ir import graphs, interpreter, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.shims import OpOverload
from fxsurgery.ir.stored import Spare, handles
from fxsurgery.rewrite.reader import GraphReader

if TYPE_CHECKING:
    from fxsurgery.rewrite.match import Match
    from fxsurgery.rewrite.rules import Rule

# Besides views: what reads each weight about once, and always gives the same bits.
_EXACT = {"cat", "stack", "clone", "to", "_to_copy", "new_zeros", "full", "abs", "amax", "clamp"}
_EXACT |= {"clamp_min", "mul", "div", "fxsurgery_trace.precomputed"}

Derivation = tuple[Any, ...]
Computed = dict[Any, Any]  # What a step has worked out so far, for its other entries.


class Fitter(Protocol):
    """Gives a rule's new weights values that depend on more than the site, as calibration does.

    The rule's own ``precomputed`` values then stand for their shapes. All its loss lies in them.
    """

    def check(self, bundle: Bundle) -> None:
        """Raise if the rule's options do not suit the model."""

    def values(
        self, matches: Sequence[Match], bundle: Bundle, computed: Computed
    ) -> Sequence[Sequence[Tensor]]:
        """For each match, its new weights in the order in which its replacement makes them."""


def derivation(node: Node, reader: GraphReader, operands: Mapping[Node, Node] = {}) -> Derivation:
    """How a constant follows from the real weights, in terms that hold in any graph."""
    labels: dict[Node, Any] = {}
    places: dict[Node, str] = {}
    for each in graphs.ancestors([node]):
        places[each] = f"%{len(places)}"
        if each in operands:
            labels[each] = derivation(operands[each], reader)
        elif each.op == "call_function":
            given = fx.map_arg((each.args, each.kwargs), places.__getitem__)
            labels[each] = (each.target, repr(given))
        elif each.op == "get_attr":
            labels[each] = f"attribute {id(graphs.attribute(each))}"
        else:
            reader.check_constant(each)
            labels[each] = id(handles(reader.weights or {})[each.name])
    return tuple(labels.values())


def made(
    weight: Node, reader: GraphReader, operands: Mapping[Node, Node], key: Any, computed: Computed
) -> Any:
    """The value of a replacement's new weight, which is worked out once in a step."""

    def compute() -> Tensor:
        with shims.outside_any_trace():
            (value,) = interpreter.evaluate([weight], lambda node: reader.constant(operands[node]))
        # An attribute is the user's, who may go on changing it.
        return cast(Tensor, value.detach().clone() if weight.op == "get_attr" else value)

    if (Spare, key) not in computed:
        can_repeat = key not in computed and _is_cheap_and_exact(key)
        value = computed[key] if key in computed else compute()
        computed[Spare, key] = Spare(value, compute if can_repeat else None)
    return computed[Spare, key].get()


def _is_cheap_and_exact(steps: Derivation) -> bool:
    for step in steps:
        if isinstance(step, tuple) and step and isinstance(step[0], OpOverload):
            if not (step[0].is_view or nodes.operator_name(step[0]) in _EXACT):
                return False
        elif not (isinstance(step, int) or (isinstance(step, tuple) and _is_cheap_and_exact(step))):
            return False
    return True


def new_weights_of(match: Match) -> dict[Node, Derivation]:
    fragment = match._fragment
    if fragment is None:
        return {}
    operands = dict(zip(fragment.inputs, match._operands, strict=True))
    return {each: derivation(each, match._reader, operands) for each in fragment.new_weights}


def check_options(rules: Sequence[Rule], bundle: Bundle) -> None:
    for fitter in dict.fromkeys(filter(None, (rule.fitter for rule in rules))):
        fitter.check(bundle)


def fit(matches: Sequence[Match], bundle: Bundle, computed: Computed) -> None:
    """Put into ``computed`` the new weights of the rules that have a fitter."""
    fitted: dict[Fitter, list[Match]] = defaultdict(list)
    for match in matches:
        if match.rule.fitter is not None:
            fitted[match.rule.fitter].append(match)
    for fitter, own in fitted.items():
        for match, values in zip(own, fitter.values(own, bundle, computed), strict=True):
            computed.update(zip(new_weights_of(match).values(), values, strict=True))
