"""Recognise activation(gate) x up."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery.passes._reading import call_of
from fxsurgery.rewrite import Binding, Cursor


class Gate(NamedTuple):
    """The arguments of ``ops.gated``. Packed halves are views, which the kernel reads in place."""

    gate: Node
    up: Node
    activation: str


def swiglu(gate: Tensor, up: Tensor) -> Tensor:  # Llama, Mistral, Qwen
    return F.silu(gate) * up


def swiglu_spelled_out(gate: Tensor, up: Tensor) -> Tensor:
    return gate * torch.sigmoid(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate) * up


def geglu_tanh(gate: Tensor, up: Tensor) -> Tensor:  # Gemma
    return F.gelu(gate, approximate="tanh") * up


def geglu_spelled_out(gate: Tensor, up: Tensor) -> Tensor:  # Flan-T5's "gelu_new"
    inner = math.sqrt(2.0 / math.pi) * (gate + 0.044715 * torch.pow(gate, 3.0))
    return 0.5 * gate * (1.0 + torch.tanh(inner)) * up


_ACTIVATIONS = {
    swiglu: "silu",
    swiglu_spelled_out: "silu",
    geglu: "gelu",
    geglu_tanh: "gelu_tanh",
    geglu_spelled_out: "gelu_tanh",
}


def read_gate(at: Cursor, node: Node) -> Gate | None:
    """The gated activation that computes ``node``: ours, or a plain spelling."""
    if args := call_of(at, node, "fxsurgery.gated"):
        return Gate(**args)
    if call_of(at, node, "mul"):
        for pattern, activation in _ACTIVATIONS.items():
            if isinstance(found := at.match(pattern, node), Binding):
                return Gate(found["gate"], found["up"], activation)
    return None
