"""Models and readers that the tests of the views share."""

import time
from collections import OrderedDict
from pathlib import Path
from xml.etree import ElementTree

import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery.progress import progress

# Module names may hold anything but a dot.
AWKWARD = ["a\"b'c", "{x|y}", "<script>alert(1)</script>", "模型 é &amp; \\N ]]>"]


def awkward_model():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({name: Pair() for name in AWKWARD})

        def forward(self, x):
            for part in self.parts.values():
                x = part(x)
            return x

    class Pair(nn.Module):
        def forward(self, x):
            return x.sin().relu()

    Awkward.__name__ = "<img src=x onerror=alert(1)>"
    return Awkward().eval(), (torch.randn(2, 4),)


class Codec(nn.Module):
    """Two entries whose nodes have the same names, and a count that one of them writes."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 4), nn.SiLU())
        self.decoder = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Tanh())
        self.register_buffer("total", torch.zeros(4))

    def encode(self, x):
        z = self.encoder(x)
        self.total.add_(z.sum(0))
        return z

    def decode(self, z):
        return self.decoder(z - self.total)


def codec():
    entries = {"encode": (torch.randn(2, 8),), "decode": (torch.randn(2, 4),)}
    return fxs.Surgery(Codec().eval(), entries=entries)


class Page:
    """The workbench without a browser. Outside a kernel, a message is answered at once."""

    def __init__(self, s, variables=None):
        self.widget = fxs.Workbench(s)
        if variables is not None:
            controller = self.widget._controller
            controller.namespace = controller.catalogue._namespace = variables

    def cell(self, source):
        """Run code among the ``variables``, as a notebook would."""
        exec(source, self.widget._controller.namespace)
        self.widget._after_cell()
        return self.send("dismiss")

    def send(self, do, **details):
        self.widget._receive({"do": do, **details})
        return self

    def __getattr__(self, panel):
        return getattr(self.widget, f"_{panel}")

    @property
    def marks(self):
        return self.stage["panes"][0]["marks"]

    @property
    def texts(self):
        return texts(self.pictures["svgs"][0])

    def count(self, name):
        self.widget._controller.catalogue.count(name)
        return self.send("choose", name=name)

    def inspect(self, name):
        self.send("go", key=f"n:{name}")
        controller = self.widget._controller
        controller.catalogue.offered.clear()  # Leaves no counting to be done.
        controller.work_ahead()
        return self.details


def texts(svg):
    """Every text of a picture. Parsing also proves that it is well-formed."""
    found = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [element.text for element in found]


def ignore_the_clock(monkeypatch):
    """Let ``optimize`` keep whatever verifies."""
    monkeypatch.setattr("fxsurgery.optimize.judge.Judge.too_slow", lambda *_: "")
    monkeypatch.setattr("fxsurgery.timing.stopwatch.Timing.slower_than", lambda *_: False)


def wait_for(name):
    """In the kernel: go on once the test has made a file of that name."""
    with progress(f"Waiting for {name}", 1):
        while not Path(name).exists():
            time.sleep(0.02)
    Path(name).unlink()


class Residual(nn.Module):
    """Calls its ``relu`` twice, as a block of a ResNet does."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.relu = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        return self.relu(self.second(self.relu(self.first(x))) + x)


class Shared(nn.Module):
    """Runs one layer three times, as ALBERT does, and ties its head to its first weight."""

    def __init__(self):
        super().__init__()
        self.stem, self.layer, self.head = nn.Linear(4, 4), Residual(), nn.Linear(4, 4)
        self.head.weight = self.stem.weight

    def forward(self, x):
        x = self.stem(x).view(x.shape[0] * 2, 4)
        for _ in range(3):
            x = self.layer(x)
        return torch.cond(x.sum() > 0, torch.sin, lambda y: y.cos(), (self.head(x),))


def shared():
    sizes = ({0: torch.export.Dim("batch")},)
    return fxs.Surgery(Shared().eval(), (torch.randn(3, 2, 4),), dynamic_shapes=sizes)


def deep(depth=8, width=20):
    """Leaves whose long paths differ only at their ends, and which all read one value."""

    class Fan(nn.Module):
        def __init__(self):
            super().__init__()
            self.leaves = nn.ModuleDict({f"leaf_{i}_end": nn.Linear(4, 4) for i in range(width)})

        def forward(self, x):
            x = x.exp()
            return torch.cat([leaf(x) for leaf in self.leaves.values()])

    model = Fan()
    for _ in range(depth):
        model = nn.Sequential(OrderedDict(a_rather_long_name_for_a_block=model))
    return fxs.Surgery(model.eval(), (torch.randn(2, 4),))
