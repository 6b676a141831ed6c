"""Which weight gets which format, and why the others stay as they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import RuleError, suggestion
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.program import Program
from fxsurgery.ir.stored import stored_bytes
from fxsurgery.ops.packing import CODES, GROUPS
from fxsurgery.passes.recognize.reading import results
from fxsurgery.passes.weights.grids import Format
from fxsurgery.passes.weights.products import Product, is_product
from fxsurgery.passes.weights.rotation import block_for
from fxsurgery.rewrite import Cursor, refuse, require

_USUAL_GROUP = 64
_CHOOSING = ("topk", "argmax", "argsort", "sort", "max")
_LARGE_BYTES, _LARGE_SHARE = 1 << 20, 0.01


def globs_in(skip: Any) -> list[str]:
    globs: list[Any] = list(skip) if isinstance(skip, list | tuple) else [skip]
    if not all(isinstance(glob, str) and glob for glob in globs):
        raise RuleError(f"skip={skip!r:.80} must list module paths or globs, such as '*.o_proj'.")
    return globs


def weight_name(program: Program | None, weight: Node) -> str:
    """The state-dict key of a weight, or of what it is a view or a cast of."""
    while weight.all_input_nodes:
        weight = weight.all_input_nodes[0]
    spec = program.input_specs.get(weight.name) if program else None
    return str(spec.target) if spec and spec.target else weight.name


class Choices:
    """The options of ``quantize_weights``. A name is a glob for modules, or for weights' keys."""

    def __init__(self, to: Any, group: Any, skip: Any, routers: Any, rotate: Any = False) -> None:
        by_name = to if isinstance(to, Mapping) else {"": to}
        if not all(isinstance(name, str) for name in by_name) or not by_name:
            raise RuleError(
                f"to={to!r:.80} must map names to formats, as {{'*.mlp': 'int4'}} does."
            )
        if not (group in (None, "auto") or (type(group) is int and group in GROUPS)):
            raise RuleError(
                f"group={group!r:.50} must be 32, 64, 128, or None for a whole channel."
            )
        for name, flag in (("routers", routers), ("rotate", rotate)):
            if not isinstance(flag, bool):
                raise RuleError(f"{name}={flag!r:.50} must be True or False.")
        self.formats = {name: _format(each, group) for name, each in by_name.items()}
        self._skip, self._routers, self._rotate = globs_in(skip), routers, rotate

    def check(self, bundle: Bundle) -> None:
        """A mistyped name would quantise the very layer that was to stay."""
        known = {
            name
            for program in bundle.values()
            for name in (*program.modules, *(s.target or "" for s in program.input_specs.values()))
        }
        for glob in (*self._skip, *self.formats):
            if glob not in known and not any(nodes.is_within(name, glob) for name in known):
                hint = suggestion(glob, known) or " program.modules lists the paths."
                raise RuleError(
                    f"No module or weight of {bundle.first.name} matches {glob!r}.{hint}"
                )

    def format_of(self, at: Cursor, product: Product) -> Format:
        """Refuses the site if it is to stay."""
        keys = [weight_name(at.program, matrix.node) for matrix in product.matrices]
        names = [*keys, at.graph.module(product.node)]
        for glob in self._skip:
            require(not any(nodes.is_within(n, glob) for n in names), f"skip has {glob!r}")
        exact = next((self.formats[name] for name in names if name and name in self.formats), None)
        if exact is None:
            require(
                self._routers or product.node not in routers(at),
                f"{keys[0]} routes tokens, where a small error changes the choice (routers=False)",
            )
        globbed = (f for g, f in self.formats.items() if any(nodes.is_within(n, g) for n in names))
        format = exact or next(globbed, None) or refuse(f"to= does not name {keys[0]}")
        return format._replace(block=block_for(product)) if self._rotate else format


def _format(to: Any, group: Any) -> Format:
    if not isinstance(to, str) or to not in CODES:
        raise RuleError(f"to={to!r:.50} must be 'int4', 'int8' or 'fp8', or map names to those.")
    return Format(to, (_USUAL_GROUP if to == "int4" else None) if group == "auto" else group)


def routers(at: Cursor) -> set[Node]:
    """The products from whose results something is chosen for a later product."""
    if routers not in at.memo:
        everything = list(at.graph.graph.nodes)
        products = {n for n in everything if n.op == "call_function" and is_product(at, n)}
        last = max(products, default=everything[0])
        choosing = [n for n in everything if n < last and _gives_places(n)]
        between = graphs.ancestors(choosing, stop=products)
        at.memo[routers] = {source for node in between for source in node.all_input_nodes}
    return at.memo[routers]


def _gives_places(node: Node) -> bool:
    name, value = nodes.op_name(node), nodes.value_of(node)
    if name not in _CHOOSING or not nodes.value_of(node.all_input_nodes[0]).is_floating_point():
        return False
    is_pair = isinstance(value, tuple | list)
    return any(places.users for places in results(node, 1)) if is_pair else name.startswith("arg")


def large_weights_read_by(at: Cursor) -> Iterator[Node]:
    """The floating matrices and stacks that the node reads, and that matter for the size."""
    if large_weights_read_by not in at.memo:
        held = filter(at.graph.is_constant, graphs.placeholders(at.graph.graph))
        sizes = {node: stored_bytes(at.value(node)) for node in held}
        least = min(_LARGE_BYTES, _LARGE_SHARE * sum(sizes.values()))
        at.memo[large_weights_read_by] = {
            node for node, size in sizes.items() if size >= least and at.value(node).dim() > 1
        }
    constants: Sequence[Node] = list(filter(at.graph.is_constant, at.node.all_input_nodes))
    for node in graphs.ancestors(constants):
        value = at.value(node)
        is_wide = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1
        if is_wide and node in at.memo[large_weights_read_by]:
            yield node
