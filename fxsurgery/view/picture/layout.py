"""Run Graphviz in a process that can be stopped: the system's, or else pygraphviz's own."""

from __future__ import annotations

import functools
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from fxsurgery.errors import SurgeryError
from fxsurgery.view.picture import dot, metrics
from fxsurgery.view.picture.routing import Point, Rectangle, Route, Router
from fxsurgery.view.picture.scene import Box, Frame, Link, Scene

TIME_LIMIT = 8.0
MOST_BOXES = 2500

_BUNDLED = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


class TooLarge(SurgeryError):
    """A view that cannot be laid out in time."""


@dataclass(frozen=True)
class Layout:
    """Rectangles are ``(left, top, width, height)``, with y growing downwards."""

    width: float
    height: float
    places: dict[Box | Frame, Rectangle]
    routes: dict[Link, Route]


def run_graphviz(source: str, output_format: str, time_limit: float) -> bytes:
    system = shutil.which("dot")
    command = [system, "-T"] if system else [sys.executable, "-P", "-c", _BUNDLED]
    try:
        done = subprocess.run(
            [*command, output_format],
            input=source.encode(),
            capture_output=True,
            timeout=time_limit,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TooLarge(f"This view took more than {time_limit:g} s to lay out.") from None
    if done.returncode or not done.stdout:
        said = done.stderr.decode(errors="replace").strip().splitlines() or ["no message"]
        way_out = "Draw fewer groups open." if system else "Install Graphviz, or pygraphviz>=2."
        raise SurgeryError(f"Graphviz could not draw this view ({said[-1]}). {way_out}")
    return done.stdout


def lay_out(scene: Scene, time_limit: float = TIME_LIMIT) -> Layout:
    if len(scene.boxes) > MOST_BOXES:
        raise TooLarge(f"This view has {len(scene.boxes):,} boxes, too many to lay out.")
    placed = _placed(dot.digraph(scene, text=False).source, time_limit)
    _, _, width, height = _numbers(placed["bb"])

    def point(text: str) -> Point:
        x, y = _numbers(text.removeprefix("e,"))
        return x, height - y

    objects = {each["name"]: each for each in placed.get("objects", ())}
    places: dict[Box | Frame, Rectangle] = {}
    with_labels: dict[Box, Rectangle] = {}
    for part, name in dot.names(scene).items():
        if isinstance(part, Frame):
            left, bottom, right, top = _numbers(objects[name]["bb"])
            places[part] = (left, height - top, right - left, top - bottom)
        else:
            x, y = point(objects[name]["pos"])
            wide, high = (72 * float(objects[name][side]) for side in ("width", "height"))
            with_labels[part] = (x - wide / 2, y - high / 2, wide, high)
            places[part] = (*with_labels[part][:3], high - metrics.results_height(part))
    router = Router(with_labels.values(), [places[frame] for frame in scene.frames.values()])
    routes = {}
    for edge in placed.get("edges", ()):
        if edge.get("id"):
            link = scene.links[int(edge["id"][1:])]
            tail, head = with_labels[link.tail], with_labels[link.head]
            # Graphviz leaves out a spline that it cannot fit. No link may go missing for that.
            straight = [head[:2], tail[:2], tail[:2], head[:2], head[:2]]
            spline = edge.get("pos", "").partition(";")[0].split()
            tip, *points = list(map(point, spline)) or straight
            routes[link] = router.route(tail, head, Route(points, tip))
    return Layout(width, height, places, routes)


@functools.lru_cache(maxsize=32)
def _placed(source: str, time_limit: float) -> Any:
    return json.loads(run_graphviz(source, "json0", time_limit))


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]
