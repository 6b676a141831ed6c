"""Everything that fxsurgery raises or warns with."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class SurgeryError(Exception):
    """Base of all errors. The message names the cause and the way out."""


class CaptureError(SurgeryError):
    """A model or file could not be turned into a program."""


class RuleError(SurgeryError):
    """A rule or pass is malformed, whatever graph it meets."""


class RewriteError(SurgeryError):
    """A step could not be applied. Nothing has changed."""


class ExportError(SurgeryError):
    """A program cannot be written in the form that was asked for."""


class RecipeError(SurgeryError):
    """A recipe cannot be read, or does not fit the program. Nothing has changed."""


class SurgeryWarning(UserWarning):
    """Something that is allowed but is probably not what was meant."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known words, or nothing when none is near."""
    near = difflib.get_close_matches(word, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def first_line(error: BaseException) -> str:
    """An exception as one line; PyTorch's often run to pages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def in_words(error: BaseException) -> str:
    """Our own message whole, or else the first line."""
    return str(error) if isinstance(error, SurgeryError) else first_line(error)
