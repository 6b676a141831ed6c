"""What is marked on a picture: matches, differences and heat, summed through folded groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from fxsurgery.rewrite import Found
from fxsurgery.view.picture.scene import Scene


class Marks(dict[str, dict[str, Any]]):
    """For each key of a scene: its ``classes``, and perhaps a ``badge`` and a ``heat``."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene

    def at(self, key: str) -> dict[str, Any]:
        return self.setdefault(key, {"classes": []})

    def add(self, name: str, keys: Iterable[str]) -> None:
        for key in keys:
            self.at(key)["classes"].append(name)

    def keys_of(self, chosen: Iterable[Node]) -> Counter[str]:
        """Hidden nodes count only when nothing else does, or they would mark their inputs."""
        chosen = list(chosen)
        return self.scene.keys_of(chosen) or self.scene.keys_of(chosen, hidden=True)

    def matches(self, found: Found) -> None:
        counts = Counter(key for match in found for key in self.keys_of(match.nodes))
        refused = self.scene.keys_of(r.root for r in found.refusals if r.root is not None)
        for key in counts:
            self.pop(key, None)  # What is left to do says more than what was done.
        self.add("match", counts)
        self.add("refused", refused.keys() - counts.keys())
        self._count(counts, "{}")

    def changes(self, name: str, changed: Iterable[Node]) -> None:
        """Mark ``added`` or ``removed`` nodes. A changed weight marks the op that holds it."""
        changed = set(changed)
        held = self.scene.outline.flow.held
        changed.update(node for node, weights in held.items() if not changed.isdisjoint(weights))
        counts = self.scene.keys_of(changed)
        self.add(name, counts)
        self._count(counts, "+{}" if name == "added" else "−{}")

    def _count(self, counts: Counter[str], form: str) -> None:
        for key, count in counts.items():
            if self.scene.boxes[key].shape in ("group", "stack"):
                self.at(key)["badge"] = form.format(count)
