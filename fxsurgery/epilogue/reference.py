"""What each operation means, in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.epilogue.expression import ACCUMULATORS, OPERATIONS, Epilogue, Operand

_SPELLED_OTHERWISE: dict[str, Callable[..., Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "to_bf16": lambda x: x.to(torch.bfloat16).to(x.dtype),
    "to_f16": lambda x: x.to(torch.float16).to(x.dtype),
    "to_f32": lambda truth: truth.to(torch.float32),
    "min": torch.minimum,
    "max": torch.maximum,
    "clamp": lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
}
FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    name: _SPELLED_OTHERWISE.get(name) or getattr(torch, name) for name in OPERATIONS
}


def evaluate(
    epilogue: Epilogue, accumulators: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The outputs, computed in the accumulators' dtype. Inputs broadcast against them."""
    first = accumulators[0]
    values = dict(zip(ACCUMULATORS, accumulators, strict=False))
    for each, tensor in zip(epilogue.inputs, inputs, strict=True):
        values[each.name] = tensor.to(first.dtype)

    def read(operand: Operand) -> Tensor:
        if isinstance(operand, str):
            return values[operand]
        return torch.scalar_tensor(operand, dtype=first.dtype, device=first.device)

    for step in epilogue.steps:
        result = FUNCTIONS[step.operation](*map(read, step.operands))
        values[step.name] = result.to(first.dtype) if result.is_floating_point() else result
    return [values[output.value].to(output.dtype) for output in epilogue.outputs]
