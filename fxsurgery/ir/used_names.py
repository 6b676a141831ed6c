"""The names that a history has given to nodes, in a form that does not grow with its length."""

from __future__ import annotations

import re

_NUMBERED = re.compile(r"(.*)_([1-9]\d{0,5})")


class UsedNames(set[str]):
    """One graph's names. ``in`` also finds those of the graphs before it, kept as one bit each."""

    _earlier: dict[str, int]

    @classmethod
    def after(cls, before: set[str], own: set[str]) -> UsedNames:
        names = cls(own)
        names._earlier = dict(before._earlier) if isinstance(before, UsedNames) else {}
        for stem, number in map(_split, before - own):
            names._earlier[stem] = names._earlier.get(stem, 0) | 1 << number
        return names

    def __contains__(self, name: object) -> bool:
        stem, number = _split(str(name))
        return super().__contains__(name) or bool(self._earlier.get(stem, 0) >> number & 1)


def _split(name: str) -> tuple[str, int]:
    numbered = _NUMBERED.fullmatch(name)
    return (numbered[1], int(numbered[2])) if numbered else (name, 0)
