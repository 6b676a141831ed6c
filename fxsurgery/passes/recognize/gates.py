"""Recognise activation(gate) x up."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.gating import Activation
from fxsurgery.passes.recognize.reading import call_of
from fxsurgery.rewrite import Binding, Cursor, either


class Gate(NamedTuple):
    """The arguments of ``ops.gated``. Packed halves are views, which the kernel reads in place."""

    gate: Node
    up: Node
    activation: str


def _gelu_new(x: Tensor) -> Tensor:  # Flan-T5
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return either(F.silu(gate), gate * torch.sigmoid(gate)) * up
    if activation == "gelu":
        return F.gelu(gate) * up
    return either(F.gelu(gate, approximate="tanh"), _gelu_new(gate)) * up


def read_gate(at: Cursor, node: Node) -> Gate | None:
    """The gated activation that computes ``node``: ours, or a plain spelling."""
    if args := call_of(at, node, ops.gated):
        return Gate(**args)
    found = at.match(gated, node) if call_of(at, node, "mul") else None
    return Gate(**found.values) if isinstance(found, Binding) else None
