"""The line between what users may rely on and what the package's own parts share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(members: str) -> Callable[[Class], Class]:
    """Name the members that the manual promises: ``dir`` and a notebook's Tab key offer no other.

    The rest, and the constructor, serve the package and may change in any release.
    """

    def decorate(cls: Class) -> Class:
        setattr(cls, "__dir__", lambda _: members.split())  # noqa: B010
        return cls

    return decorate
