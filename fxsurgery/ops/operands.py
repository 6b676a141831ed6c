"""What an operand is to its operator, as annotations for the reference's parameters.

Code outside ``ops/`` asks for these roles, so it needs no list of operators. A plain ``Tensor`` is
an activation with no further meaning.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from fxsurgery.ops.scheme import PLAIN_SCHEMES
from fxsurgery.rewrite.patterns.parameters import OneOf


class Role(NamedTuple):
    name: str


# The effect: the operator writes its result into this operand.
Written = Annotated[Tensor, Role("written")]

Weight = Annotated[Tensor, Role("weight")]  # A norm's gain.
Bias = Annotated[Tensor, Role("bias")]
Residual = Annotated[Tensor, Role("residual")]

Gate = Annotated[Tensor, Role("gate")]
Up = Annotated[Tensor, Role("up")]

Query = Annotated[Tensor, Role("query")]
Key = Annotated[Tensor, Role("key")]
Value = Annotated[Tensor, Role("value")]
Mask = Annotated[Tensor, Role("mask"), OneOf((torch.float32, torch.bool))]

# A matmul of rows by an [N, K] matrix.
Matrix = Annotated[Tensor, Role("matrix")]
MatrixScale = Annotated[Tensor, Role("matrix_scale")]
FastAccum = Annotated[bool, Role("fast_accum")]
EpilogueText = Annotated[str, Role("epilogue")]

# An operator that takes codes or a scheme rounds to 8 bits, and has no gradient.
Codes = Annotated[Tensor, Role("codes")]
Scale = Annotated[Tensor, Role("scale")]
Scheme = Annotated[str, Role("scheme"), OneOf(PLAIN_SCHEMES)]

# A matmul of floating rows by a weight that is stored as ``packing.py`` says.
PackedMatrix = Annotated[Tensor, Role("packed_matrix")]
PackedScales = Annotated[Tensor, Role("packed_scales")]
