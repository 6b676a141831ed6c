"""What one rank of a split model holds and sends, counted from shapes alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxsurgery.ir import collectives, nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import DECODE
from fxsurgery.ir.program import Program
from fxsurgery.ir.stored import stored_bytes


@dataclass(frozen=True)
class RankCost:
    """``weight_bytes`` and ``state_bytes`` are those of all entries. Activations come on top.

    ``sent_bytes`` are for one token, or one call of a model that embeds no tokens, as ``per`` says.
    They are those of a ring, and take ``collectives`` calls.
    """

    ranks: int
    weight_bytes: int
    state_bytes: int
    sent_bytes: int
    collectives: int
    per: str

    def __str__(self) -> str:
        state = f" and {_size(self.state_bytes)} of state" if self.state_bytes else ""
        return (
            f"each of {self.ranks} ranks holds {_size(self.weight_bytes)} of weights{state}, and "
            f"sends {_size(self.sent_bytes)} for a {self.per} in {self.collectives} collectives"
        )


def rank_cost(bundle: Bundle, entry: str | None) -> RankCost | None:
    if bundle.share is None:
        return None
    held: dict[bool, dict[int, int]] = {False: {}, True: {}}
    for program in bundle.values():
        for name, weight in program.weights.items():
            if not _is_a_view(program, name):
                held[name in program.state][id(weight)] = stored_bytes(weight)
    program = bundle[DECODE] if bundle.generates else bundle.only(entry).first
    ranks, tokens = bundle.share.ranks, _tokens(program)
    calls = list(filter(collectives.share_of, program.names))
    sent = round(sum(_sent(call, ranks) for call in calls) / (tokens or 1))
    weights, state = (sum(each.values()) for each in held.values())
    return RankCost(ranks, weights, state, sent, len(calls), "token" if tokens else "call")


def _is_a_view(program: Program, name: str) -> bool:
    """As a head's part is of the embedding that it is tied to."""
    sources = program.sharding.sources if program.sharding else {}
    weight = program.weights[name]
    if (source := sources.get(str(program.input_specs[name].target))) is None:
        return False
    stays = any(spec.target == source for spec in program.input_specs.values())
    return stays and weight.untyped_storage().nbytes() > weight.nbytes


def _elements(node: Any) -> int:
    return int(math.prod(shims.example_size(size) or 0 for size in nodes.value_of(node).shape))


def _sent(call: Node, ranks: int) -> float:
    size = _elements(call.args[0]) * nodes.value_of(call).itemsize
    share = 2 / ranks if collectives.kind_of(call) == "all_reduce" else 1
    return float((ranks - 1) * size * share)


def _tokens(program: Program) -> int:
    """How many the example call takes."""
    return next(map(_elements, filter(nodes.embedding_tables, program.user_inputs)), 0)


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
