"""Paint a laid-out scene as SVG. Colours come from the style sheet, so themes need no redraw."""

from __future__ import annotations

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from fxsurgery.view.picture import metrics
from fxsurgery.view.picture.kinds import KINDS
from fxsurgery.view.picture.layout import Layout
from fxsurgery.view.picture.metrics import BUTTON, LINE, PADDING, PORT_ROW, TITLE_ROW
from fxsurgery.view.picture.routing import Rectangle, Route
from fxsurgery.view.picture.scene import Box, Frame, Link, Scene
from fxsurgery.view.resources import asset

_MARGIN = 16
_HEADING = 26
_GAP = 32
_CYLINDER = "a4.5 1.8 0 0 1 9 0v5.5a4.5 1.8 0 0 1-9 0zm0 0a4.5 1.8 0 0 0 9 0"


def paint(scene: Scene, layout: Layout, classes: Mapping[str, str] | None = None) -> str:
    """For a page that has the style sheet. ``classes`` marks boxes by key."""
    svg = _svg(layout.width + 2 * _MARGIN, layout.height + 2 * _MARGIN)
    _scene(svg, scene, layout, classes or {})
    return tostring(svg, encoding="unicode")


def paint_standalone(entries: Mapping[str, tuple[Scene, Layout]]) -> str:
    """With the style sheet and a legend. Several entries stand side by side, under their names."""
    boxes = [box for scene, _ in entries.values() for box in scene.boxes.values()]
    legend = [kind for kind in KINDS if any(kind in box.kinds for box in boxes)]
    top = _HEADING if len(entries) > 1 else 0
    widths = [
        max(layout.width, metrics.title_width(name) if top else 0)
        for name, (_, layout) in entries.items()
    ]
    bottom = top + max(layout.height for _, layout in entries.values())
    width = max(sum(widths) + _GAP * (len(widths) - 1), 270 if legend else 0) + 2 * _MARGIN
    columns = max(int(width - _MARGIN) // 135, 1)
    height = bottom + 2 * _MARGIN + (12 + 16 * -(-len(legend) // columns) if legend else 0)
    svg = _svg(width, height)
    SubElement(svg, "style").text = asset("graph.css")
    _add(svg, "rect", "paper", x=-_MARGIN, y=-_MARGIN, width=width, height=height)
    left = 0.0
    for (name, (scene, layout)), wide in zip(entries.items(), widths, strict=True):
        if top:
            _text(svg, "title centred", name, left + wide / 2, 10)
            _add(svg, "path", "wire", d=f"M{_n(left)} 18h{_n(wide)}")
        shift = f"translate({_n(left + (wide - layout.width) / 2)} {top})"
        _scene(_add(svg, "g", "entry", transform=shift), scene, layout, {})
        left += wide + _GAP
    for index, kind in enumerate(legend):
        x, y = 135 * (index % columns), bottom + 18 + 16 * (index // columns)
        _add(svg, "rect", "swatch", x=x, y=y, width=9, height=9, rx=2, fill=KINDS[kind].colour)
        _text(svg, "small", KINDS[kind].label, x + 14, y + 8)
    return tostring(svg, encoding="unicode")


def _svg(width: float, height: float) -> Element:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg")
    svg.attrib |= {"class": "fxs-graph", "width": f"{width:.0f}", "height": f"{height:.0f}"}
    svg.set("viewBox", f"{-_MARGIN} {-_MARGIN} {width:.0f} {height:.0f}")
    return svg


def _scene(svg: Element, scene: Scene, layout: Layout, classes: Mapping[str, str]) -> None:
    frames = list(reversed(scene.frames.values()))
    for frame in frames:
        _frame(svg, frame, layout.places[frame])
    for link, route in layout.routes.items():
        _link(svg, link, route)
    for box in scene.boxes.values():
        _results(svg, box, layout.places[box])
    for frame in frames:
        _header(svg, frame, layout.places[frame])
    for box in scene.boxes.values():
        _box(svg, box, layout.places[box], classes.get(box.key, ""))


def _add(parent: Element, tag: str, classes: str, **attributes: float | str) -> Element:
    spelled = {
        name.replace("_", "-"): metrics.printable(value) if isinstance(value, str) else _n(value)
        for name, value in attributes.items()
    }
    return SubElement(parent, tag, {"class": classes.strip(), **spelled})


def _n(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0")


def _text(parent: Element, classes: str, text: str, x: float, y: float) -> None:
    _add(parent, "text", classes, x=x, y=y).text = metrics.clipped(text)


def _placed(parent: Element, classes: str, key: str, place: Rectangle, tooltip: str) -> Element:
    shift = f"translate({_n(place[0])} {_n(place[1])})"
    where = " ".join(map(_n, place))
    group = _add(parent, "g", classes, data_key=key, data_place=where, transform=shift)
    SubElement(group, "title").text = metrics.printable(tooltip)
    return group


def _toggle(parent: Element, x: float, y: float, opens: bool) -> None:
    button = _add(parent, "g", "toggle", transform=f"translate({_n(x)} {_n(y)})")
    _add(button, "rect", "", x=-8, y=-8, width=16, height=16, rx=4)
    _add(button, "path", "", d="M-4 0H4" + ("M0 -4V4" if opens else ""))


def _frame(svg: Element, frame: Frame, place: Rectangle) -> None:
    x, y, width, height = place
    _add(svg, "rect", "frame", x=x, y=y, width=width, height=height, rx=10)


def _header(svg: Element, frame: Frame, place: Rectangle) -> None:
    """Painted over the links, which may cross it."""
    group = frame.group
    header = _placed(svg, "header", group.key, place, group.module or group.title)
    _add(header, "rect", "body", x=3, y=3, width=metrics.header_width(frame) + 8, height=22, rx=7)
    _toggle(header, 14, 14, opens=False)
    _text(header, "title", group.title, BUTTON + 5, 18)
    _text(header, "small", group.caption, BUTTON + 11 + metrics.title_width(group.title), 18)


def _link(svg: Element, link: Link, route: Route) -> None:
    group = _add(svg, "g", "link", data_tail=link.tail.key, data_head=link.head.key)
    SubElement(group, "title").text = ", ".join(link.types)
    start, *rest = (f"{_n(x)} {_n(y)}" for x, y in route.points)
    _add(group, "path", "wire", d=f"M{start}C{' '.join(rest)}")
    (x, y), (tip_x, tip_y) = route.points[-1], route.tip
    scale = 2.8 / (math.hypot(tip_x - x, tip_y - y) or 1)
    across, along = (tip_y - y) * scale, (x - tip_x) * scale
    corners = [(tip_x, tip_y), (x + across, y + along), (x - across, y - along)]
    _add(group, "path", "arrow", d="M" + "L".join(f"{_n(a)} {_n(b)}" for a, b in corners) + "Z")


def _results(svg: Element, box: Box, place: Rectangle) -> None:
    x, y = place[0] + place[2] / 2, place[1] + place[3] + metrics.results_height(box) - 3.5
    for index, result in enumerate(reversed(box.results)):
        _text(svg, "small centred", result, x, y - LINE * index)


def _box(svg: Element, box: Box, place: Rectangle, classes: str) -> None:
    _, _, width, height = place
    tooltip = "\n".join([box.title, *box.rows])
    group = _placed(svg, f"box {box.shape} {classes}", box.key, place, tooltip)
    radius = {"op": 5, "end": 13}.get(box.shape, 8)
    if box.shape == "stack":
        for shift in (6, 3):
            _add(group, "rect", "card", x=shift, y=shift, width=width, height=height, rx=radius)
    _add(group, "rect", "body", width=width, height=height, rx=radius)
    left = PADDING
    if box.shape == "op":
        left += 4
        colour = KINDS[next(iter(box.kinds))].colour
        _add(group, "rect", "tint", width=width, height=height, rx=radius, fill=colour)
        _add(group, "rect", "kind", x=4, y=5, width=4, height=height - 10, rx=2, fill=colour)
    top = PORT_ROW if box.takes else 0
    _ports(group, box.takes, left, 6, "takes")
    if box.shape == "end":
        _text(group, "title centred", box.title, width / 2, top + 17)
    else:
        _text(group, "title", box.title, left, top + 17)
    y = top + TITLE_ROW
    for line in box.lines:
        _text(group, "small", line, left, y + 6)
        y += LINE
    for line in box.state:
        _add(group, "path", "store", d=f"M{left} {y}{_CYLINDER}")
        _text(group, "small state", line, left + metrics.STATE_MARK, y + 6)
        y += LINE
    if box.shape in ("group", "stack"):
        _toggle(group, width - 14, top + 13, opens=True)
        _mix(group, box.kinds, y + 1, width - 2 * PADDING)
    if box.shape == "stack":
        x, wide = left + metrics.title_width(box.title) + 4, metrics.count_width(box)
        _add(group, "rect", "count", x=x, y=top + 4.5, width=wide, height=17, rx=8.5)
        _text(group, "title centred counted", f"×{len(box.items)}", x + wide / 2, top + 17.2)
    _ports(group, box.gives, left, height - PORT_ROW - 1, "gives")


def _mix(parent: Element, kinds: Mapping[str, int], y: float, width: float) -> None:
    """A bar that shows what kinds of operator a closed group holds."""
    x, total = float(PADDING), sum(kinds.values())
    spare = width - 3 * len(kinds)
    for kind, count in kinds.items():
        share = 3 + spare * count / total
        colour = KINDS[kind].colour
        _add(parent, "rect", "kind", x=x, y=y, width=share - 1, height=4, rx=1, fill=colour)
        x += share


def _ports(parent: Element, ports: Mapping[str, str], x: float, y: float, classes: str) -> None:
    for label, producer in ports.items():
        port = _add(parent, "g", f"port {classes}", data_port=label, data_node=producer)
        width = metrics.port_width(label)
        SubElement(port, "title").text = f"Shared value, made by {producer}"
        _add(port, "rect", "", x=x, y=y, width=width, height=14, rx=7)
        _text(port, "small centred", label, x + width / 2, y + 10.3)
        x += width + 4
