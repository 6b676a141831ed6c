"""Follow nodes by name from one point of a history to another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fxsurgery.rewrite import Step


def parts_of(steps: Iterable[Step], entry: str) -> list[Step]:
    return [part for step in steps for part in step.parts if part.before.entry == entry]


def successors(part: Step, backwards: bool = False) -> dict[str, list[str]]:
    """For each node that a part removed, the names of those that took over its work."""
    old, new = (part.after, part.before) if backwards else (part.before, part.after)
    taken_over = {}
    for site in part.sites:
        was, now = (site.after, site.before) if backwards else (site.before, site.after)
        made = [new.names[node] for node in now.nodes or now.outputs if node in new.names]
        gone = (old.names[node] for node in was.nodes if old.names[node] not in new.nodes)
        taken_over.update(dict.fromkeys(gone, made))
    return taken_over


def carried(
    names: Iterable[str], old: Sequence[Step], new: Sequence[Step], entry: str
) -> list[str]:
    """What nodes of the program after the ``old`` steps are in the one after the ``new``."""
    shared = sum(a is b for a, b in zip(old, new, strict=False))
    undone = [successors(part, True) for part in reversed(parts_of(old[shared:], entry))]
    now = list(names)
    for taken_over in (*undone, *map(successors, parts_of(new[shared:], entry))):
        now = [each for name in now for each in taken_over.get(name, [name])[-1:]]
    return list(dict.fromkeys(now))
