"""The scripts, style sheets and templates that ship with the package."""

from __future__ import annotations

import importlib.resources


def asset(*names: str) -> str:
    """The text of some files of ``assets/``, one after another."""
    folder = importlib.resources.files("fxsurgery.view").joinpath("assets")
    return "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)
