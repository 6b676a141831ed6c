"""An epilogue: a pointwise function of a matrix product, as a flat list of steps.

Every value is a float32 number or a truth. Nothing is rounded unless a step or an output says so.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.public import public

Kind = Literal["scalar", "row", "column", "tile"]
Operand = str | float  # the name of a value, or a constant

KINDS: tuple[Kind, ...] = ("scalar", "row", "column", "tile")
ACCUMULATOR, SECOND_ACCUMULATOR = ACCUMULATORS = ("acc", "acc2")
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "bool": torch.bool}
ROUNDINGS = {torch.bfloat16: "to_bf16", torch.float16: "to_f16"}
MOST_STEPS, MOST_DEPTH, MOST_INPUTS, MOST_OUTPUTS = 128, 64, 8, 4


class EpilogueError(SurgeryError):
    """An epilogue is malformed, too large, or cannot be read from what was given."""


class Signature(NamedTuple):
    """A letter for each operand and for the result: ``n`` is a number, ``t`` a truth."""

    takes: str
    gives: str


def _all(names: str, takes: str, gives: str) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(takes, gives))


# Users' files hold these names. Add to them; never change what one means.
OPERATIONS: Mapping[str, Signature] = {
    **_all("neg abs exp log sqrt rsqrt sin cos erf tanh sigmoid", "n", "n"),
    **_all("relu gelu gelu_tanh silu to_bf16 to_f16", "n", "n"),
    **_all("add sub mul div pow min max", "nn", "n"),
    **_all("eq ne lt le gt ge", "nn", "t"),
    **_all("and or xor", "tt", "t"),
    "not": Signature("t", "t"),
    "to_f32": Signature("t", "n"),
    "clamp": Signature("nnn", "n"),
    "where": Signature("tnn", "n"),
}


@dataclass(frozen=True)
class Input:
    """A captured tensor, read as numbers. ``buffer`` is what its reader called it.

    A ``row`` has one value for each of the product's columns, as a bias does; a ``column`` has
    one for each row; a ``tile`` has one for each element.
    """

    name: str
    kind: Kind
    buffer: str = field(compare=False)


@dataclass(frozen=True)
class Step:
    """``name = operation(*operands)``. Not all operands are constants."""

    name: str
    operation: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Output:
    """A value that depends on the product, stored as ``dtype``."""

    value: str
    dtype: torch.dtype
    buffer: str = field(compare=False)


@public("gated kinds")
@dataclass(frozen=True)
class Epilogue:
    """Made by a ``Builder`` or by ``parse``, so it is well typed and in canonical order.

    ``str`` gives its text form. Inputs are in the order in which the steps first read them.
    """

    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    @property
    def gated(self) -> bool:
        """Whether the product has two halves, ``acc`` and ``acc2``, each as wide as an output."""
        read = [operand for step in self.steps for operand in step.operands]
        return SECOND_ACCUMULATOR in (*read, *(output.value for output in self.outputs))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(each.kind for each in self.inputs)

    def __str__(self) -> str:
        names = {dtype: name for name, dtype in DTYPES.items()}
        steps = (f"{s.name} = {s.operation}({', '.join(map(str, s.operands))})" for s in self.steps)
        outputs = ", ".join(f"{names[output.dtype]} {output.value}" for output in self.outputs)
        return "; ".join(("v1", *steps, f"return {outputs}"))


@public("name source reads outputs results")
@dataclass(frozen=True)
class Generated:
    """What a printer returns: ``source`` is a module that defines the function ``name``.

    ``reads`` are the buffers of its arguments after the accumulators, ``outputs`` those of its
    results, and ``results`` maps each result's name in the source to its buffer.
    """

    name: str
    source: str
    reads: tuple[str, ...]
    outputs: tuple[str, ...]
    results: Mapping[str, str]

    @classmethod
    def of(cls, epilogue: Epilogue, name: str, source: str) -> Generated:
        outputs = tuple(output.buffer for output in epilogue.outputs)
        results = dict(zip(result_names(epilogue), outputs, strict=True))
        return cls(name, source, tuple(each.buffer for each in epilogue.inputs), outputs, results)


def result_names(epilogue: Epilogue) -> tuple[str, ...]:
    """``output0, output1, ...``, with the last named ``D`` as in CUTLASS."""
    return (*(f"output{index}" for index in range(len(epilogue.outputs) - 1)), "D")
