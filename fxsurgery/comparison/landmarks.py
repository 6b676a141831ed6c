"""The values of two programs that ought to be equal, going by module paths, weights and outputs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from torch.fx import Node

from fxsurgery.comparison.values import Values
from fxsurgery.comparison.weights import Weights
from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import family


def landmarks(a: Values, b: Values, weights: Weights) -> dict[Node, list[Node]]:
    """For nodes of ``b``: those of ``a`` that leave the same module, or apply the same weight."""
    ours: dict[Hashable, list[Node]] = defaultdict(list)
    live = {*a.calls, *b.calls}
    for node in a.calls:
        for path in _modules_left(node, live):
            ours[path].append(node)
        for source in node.all_input_nodes:
            if source in weights.values:
                ours[source, family(node.target)].append(node)
    found, claims = {}, Counter[str]()
    for node in reversed(b.calls):
        paths = [weights.modules.get(path, "") for path in _modules_left(node, live)]
        # Where b's module hands out more, such as its quantised input, its result comes last.
        keys: list[Hashable] = [path for path in paths if claims[path] < len(ours.get(path, ()))]
        claims.update(paths)
        keys += [(weights.twins.get(n), family(node.target)) for n in node.all_input_nodes]
        if partners := next((ours[key] for key in keys if key in ours), None):
            found[node] = partners
    return found


def _modules_left(node: Node, live: set[Node]) -> Iterator[str]:
    """The modules that return the node's value, innermost first."""
    if not nodes.is_tensor(node):
        return
    readers = [nodes.module_calls(n) for n in node.users if n in live or n.op == "output"]
    is_output = any(user.op == "output" for user in node.users)
    for call, (path, _) in reversed(nodes.module_calls(node).items()):
        if path and (is_output or any(call not in calls for calls in readers)):
            yield path


def paired_outputs(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, str]:
    """From ``a``'s names to ``b``'s: namesakes, then the rest of each kind in order."""
    pairs = {name: name for name in ours if name in theirs}
    for kind in ("output", "write"):
        rest = (
            [n for n in side if n not in pairs and n.startswith(kind)] for side in (ours, theirs)
        )
        pairs |= dict(zip(*rest, strict=False))
    return pairs
