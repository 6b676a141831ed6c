"""The Export menu: the call that writes a file, chosen by the file's name."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from fxsurgery.errors import ExportError
from fxsurgery.surgery import Surgery
from fxsurgery.view.picture.drawing import Drawing
from fxsurgery.view.picture.stage import Stage

_PICTURES = (".svg", ".png", ".dot")


def target(typed: str) -> Path:
    """Refuses a place that cannot be written before minutes go into what to write there."""
    file = Path(os.path.expanduser(typed.strip()))
    try:
        file.stat()
    except FileNotFoundError as error:
        if not file.parent.is_dir():
            raise _unwritable(file, f"There is no folder {file.parent}") from error
    except (OSError, ValueError) as error:
        raise _unwritable(file, getattr(error, "strerror", None) or str(error)) from error
    return file


def saving(s: Surgery, stage: Stage, file: Path, portable: bool) -> tuple[str, Callable[[], Path]]:
    """The call as text, and the call itself."""
    suffix, entry, several = file.suffix.lower(), stage.program.entry, len(s.entries) > 1
    if suffix == ".json":
        return f"s.recipe.save({str(file)!r})", lambda: s.recipe.save(file)
    if suffix in _PICTURES:
        scene = stage.explorer.picture(stage.inspected).scene
        opened = sorted({f.group.module for f in scene.frames.values() if f.group.module})
        given = [f"s.entries[{entry!r}]" if several else "s.program"]
        given += [f"within={scene.root.group.module!r}"] if scene.root.group.module else []
        given += [f"expand={opened!r}", *(["noise=True"] if stage.explorer.noise else [])]
        code = f"fxs.draw({', '.join(given)}).save({str(file)!r})"
        return code, lambda: Drawing({entry: scene}).save(file)
    only = entry if several and suffix in (".py", ".onnx") else None  # The others hold all.
    options = (", portable=True" if portable else "") + (f", entry={only!r}" if only else "")
    return f"s.save({str(file)!r}{options})", lambda: s.save(file, portable=portable, entry=only)


def _unwritable(file: Path, reason: str) -> ExportError:
    return ExportError(
        f"Cannot write {str(file)!r:.200}: {reason}. Choose a file in a folder that exists."
    )
