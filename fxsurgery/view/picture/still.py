"""The picture that a notebook shows of a workbench while no kernel serves it."""

from __future__ import annotations

import base64
from collections.abc import Mapping

from fxsurgery.errors import SurgeryError
from fxsurgery.view.picture.drawing import Drawing
from fxsurgery.view.picture.outline import Outline
from fxsurgery.view.picture.scene import Scene, first_opened

# JupyterLab prints an error for a widget without a kernel, and takes no fallback in its place.
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .{name}):not(:has(.fxs))"
    " {{ display: none; }}</style>"
)


def still(
    outlines: Mapping[str, Outline], name: str = "", after_widget: bool = False
) -> dict[str, str]:
    """A display bundle. ``name`` is the class by which the live widget hides it."""
    try:
        svg = Drawing({entry: Scene(o, first_opened(o)) for entry, o in outlines.items()}).svg
    except SurgeryError as error:
        return {"text/plain": str(error)}
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    tooltip = "Run the cell for the workbench"
    image = f'<img class="{name}" alt="The graph" title="{tooltip}" src="{source}">'
    style = _HIDE_DEAD_WIDGET.format(name=name) if after_widget else ""
    return {"text/html": image + style, "image/svg+xml": svg, "text/plain": tooltip}
