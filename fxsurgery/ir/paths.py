"""The path of each leaf of a nested value, also where a library registered its class without."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from fxsurgery.ir.shims import pytree


def leaves_with_path(
    tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> list[tuple[tuple[Any, ...], Any]]:
    """As pytree's own, which raises for a class that has no keys, such as diffusers' outputs."""

    def lacks_keys(value: Any) -> bool:
        known = pytree.SUPPORTED_NODES.get(type(value))
        return known is not None and known.flatten_with_keys_fn is None and not is_leaf(value)

    found = []
    for path, value in pytree.tree_leaves_with_path(tree, lambda v: is_leaf(v) or lacks_keys(v)):
        if not lacks_keys(value):
            found.append((path, value))
            continue
        items = list(pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0])
        named = isinstance(value, Mapping) and len(value) == len(items)
        keys: Any = map(pytree.MappingKey, value) if named else map(pytree.SequenceKey, count())
        for key, item in zip(keys, items, strict=False):
            found += [((*path, key, *rest), leaf) for rest, leaf in leaves_with_path(item, is_leaf)]
    return found
