"""A scene in the DOT language."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fxsurgery.view.picture import metrics
from fxsurgery.view.picture.kinds import KINDS
from fxsurgery.view.picture.scene import Box, Frame, Scene

if TYPE_CHECKING:
    import graphviz

_MONO = "Courier"


def names(scene: Scene, suffix: str = "") -> dict[Box | Frame, str]:
    """DOT's names for the scene's parts. None is the user's text."""
    boxes, frames = enumerate(scene.boxes.values()), enumerate(scene.frames.values())
    named: dict[Box | Frame, str] = {box: f"n{i}{suffix}" for i, box in boxes}
    named.update({frame: f"cluster_{i}{suffix}" for i, frame in frames})
    return named


def digraph(scene: Scene, *, text: bool = True) -> graphviz.Digraph:
    """Without ``text``, labels are blanks of the right size, so that no font is needed."""
    graph = _empty()
    _add_scene(graph, scene, text)
    return graph


def digraph_of_entries(entries: Mapping[str, Scene]) -> graphviz.Digraph:
    """Several entries are a cluster each."""
    if len(entries) == 1:
        return digraph(*entries.values())
    graph = _empty()
    for index, (name, scene) in enumerate(entries.items()):
        cluster = _graph(f"cluster_entry_{index}")
        cluster.attr(label=f"<<B>{_escaped(name)}</B>>", style="rounded", color="#7d8794")
        _add_scene(cluster, scene, text=True, suffix=f"_{index}")
        graph.subgraph(cluster)
    return graph


def _graph(name: str | None = None, **attributes: Any) -> graphviz.Digraph:
    import graphviz  # Only here, so that the controller runs where nothing can be drawn.

    return graphviz.Digraph(name, **attributes)


def _empty() -> graphviz.Digraph:
    graph = _graph(
        graph_attr={"ranksep": "0.32", "nodesep": "0.25", "fontname": "Helvetica", "pad": "0.2"},
        node_attr={"shape": "box", "style": "rounded,filled", "fontname": "Helvetica"},
        edge_attr={"color": "#7d8794", "arrowsize": "0.55", "fontname": _MONO, "fontsize": "10"},
    )
    graph.attr(newrank="true")
    return graph


def _add_scene(graph: graphviz.Digraph, scene: Scene, text: bool, suffix: str = "") -> None:
    named = names(scene, suffix)
    _fill(graph, scene.root, named, text)
    for index, link in enumerate(scene.links):
        attributes = (
            {"id": f"e{index}{suffix}"} if link.drawn else {"style": "invis", "weight": "0"}
        )
        if text and link.types:
            attributes["label"] = f"< {_escaped(link.types[0])}>"
        graph.edge(named[link.tail], named[link.head], **attributes)


def _fill(
    graph: graphviz.Digraph, frame: Frame, named: Mapping[Box | Frame, str], text: bool
) -> None:
    for child in frame.children:
        if isinstance(child, Box):
            graph.node(named[child], **(_labelled(child) if text else _sized(child)))
            continue
        inner = _graph(named[child])
        title = f"<B>{_escaped(child.group.title)}</B> {_escaped(child.group.caption)}"
        label = f"<{title}>" if text else _blank(metrics.header_width(child), metrics.HEADER - 6)
        inner.attr(label=label, labeljust="l", fontsize="12", margin="12")
        inner.attr(style="rounded,filled", color="#c5ccd6", fillcolor="#64748b0f")
        _fill(inner, child, named, text)
        graph.subgraph(inner)


def _sized(box: Box) -> dict[str, str]:
    width, height = metrics.box_size(box)
    # Graphviz's own edge labels bend the edges around them, so ours are part of the box.
    height += metrics.results_height(box)
    size = {"width": f"{width / 72:.3f}", "height": f"{height / 72:.3f}"}
    return {"label": "", "fixedsize": "true", "style": "solid", **size}


def _labelled(box: Box) -> dict[str, str]:
    count = f"  ×{len(box.items)}" if box.shape == "stack" else ""
    ports = [*(f"← {label}" for label in box.takes), *(f"{label} →" for label in box.gives)]
    lines = [*box.rows, "  ".join(ports)] if ports else box.rows
    small = (f'<BR/><FONT FACE="{_MONO}" POINT-SIZE="10">{_escaped(x)}</FONT>' for x in lines)
    colour = KINDS[next(iter(box.kinds))].colour if box.shape == "op" else "#7d8794"
    return {
        "label": f"<<B>{_escaped(box.title)}{count}</B>{''.join(small)}>",
        "color": colour,
        "fillcolor": f"{colour}26" if box.shape == "op" else "white",
        "fontsize": "12",
        "height": "0.36",
        **({"shape": "cylinder", "style": "filled"} if box.state and box.shape == "op" else {}),
        "peripheries": "2" if box.shape == "stack" else "1",
    }


def _blank(width: float, height: float) -> str:
    size = f'WIDTH="{width:.0f}" HEIGHT="{height:.0f}"'
    return f'<<TABLE BORDER="0" FIXEDSIZE="TRUE" {size}><TR><TD></TD></TR></TABLE>>'


def _escaped(text: str) -> str:
    # Graphviz reads \N and its like even in HTML labels, and takes `]` for the end of CDATA.
    escaped = html.escape(metrics.clipped(text)).replace("&#x27;", "'")
    return escaped.replace("\\", "\\\\").replace("]", "&#93;") or " "
