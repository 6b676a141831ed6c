"""Models and readers that the tests of the views share."""

from xml.etree import ElementTree

import torch
from torch import nn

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


def texts(svg):
    """Every text of a picture. Parsing also proves that it is well-formed."""
    found = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [element.text for element in found]


def ignore_the_clock(monkeypatch):
    """Let ``optimize`` keep whatever verifies."""
    monkeypatch.setattr("fxsurgery.measure.optimize._too_slow", lambda *_: "")
    monkeypatch.setattr("fxsurgery.measure.timing.Timing.slower_than", lambda *_: False)
