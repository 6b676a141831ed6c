"""What a site computes, down to the inside of references: it decides which probes can tell."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import family
from fxsurgery.verify import bounds
from fxsurgery.verify.float64 import Float64

# They only move or pick values, so their results need no rounding.
COPYING = {"reshape", "permute", "expand", "slice", "select", "cat", "stack", "split", "unbind"}
COPYING |= {"split_with_sizes", "copy", "assign", "cast", "detach", "flip", "roll", "repeat", "neg"}
COPYING |= {"unsafe_split", "unsafe_split_with_sizes"}
_POLYNOMIAL = COPYING | {"add", "sub", "mul", "sum", "mm", "bmm", "addmm", "convolution"}
_COMPARING = {"eq", "ne", "lt", "le", "gt", "ge", "clamp", "hardtanh", "maximum", "minimum"}
_COMPARING |= {"threshold", "softplus", "hardshrink", "softshrink", "bucketize", "searchsorted"}
_COMPARING |= {"remainder", "fmod", "floor_divide", "isin"}
# Where each first jumps, on either side of an even number.
_ROUNDING = {"round": (0.5, 1.5), "floor": (1.0,), "ceil": (1.0,), "trunc": (1.0,)}
_COMPARING |= _ROUNDING.keys()
_JUMPING = _COMPARING | {"sign", "argmax", "argmin", "max", "min"}
_JUMPING -= {"clamp", "hardtanh", "maximum", "minimum"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}
_MAY_WRAP = {"add", "sub", "rsub", "mul", "pow", "neg", "sum", "cumsum", "prod", "mm", "bmm"}
_SHIFTS_LEFT = {"__lshift__", "bitwise_left_shift"}


@functools.cache
def name_of(op: Any) -> str:
    name = family(op)
    return name if name.endswith("__") else name.removesuffix("_")


class Survey(Float64):
    """A float64 run that notes its operators, their literals, and the sizes that indices meet."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._on_gpu, self.checks = self.checks, True
        self._operators: set[str] = set()
        self._sizes: dict[int, int] = {}
        self._all_sizes: set[int] = set()
        self._to_integers = False
        self.compared: set[float] = set()
        self.factors: set[float] = set()

    @property
    def is_polynomial(self) -> bool:
        """Then two sides that agree on random values agree on all."""
        unseen = self.opaque or self.narrow
        return self._operators <= _POLYNOMIAL and not (unseen or self._to_integers)

    @property
    def compares(self) -> bool:
        return not self._operators.isdisjoint(_COMPARING)

    @property
    def jumps(self) -> bool:
        return not self._operators.isdisjoint(_JUMPING)

    @property
    def sizes_indexed(self) -> list[int]:
        return sorted(self._all_sizes)

    def size_indexed_by(self, index: Tensor) -> int | None:
        return self._sizes.get(index.untyped_storage().data_ptr())

    def check(self, op: Any, args: Any, kwargs: Any) -> None:
        for index, _, size in bounds.indices_of(op, args, kwargs) or ():
            address = index.untyped_storage().data_ptr()
            self._sizes[address] = min(size, self._sizes.get(address, size))
            self._all_sizes.add(size)
        if self._on_gpu:
            super().check(op, args, kwargs)

    def aten(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = super().aten(op, args, kwargs)
        self._operators.add(name := name_of(op))
        if name == "cast":
            self._to_integers |= result.dtype != torch.float64
        elif name in _COMPARING:
            self.compared.update(_ROUNDING.get(name) or _numbers(args))
        elif name in _ARITHMETIC:
            self.factors.update(_numbers(args))
        elif name in ("scalar_tensor", "full", "full_like", "new_full"):
            self.compared.update(_numbers(args))
        return result


def _numbers(args: Any) -> list[float]:
    return [float(x) for x in args if type(x) in (int, float) and math.isfinite(x)]


class Wrapping(Float64):
    """Afterwards ``wrapped`` says whether integer arithmetic left its dtype's range."""

    wrapped = False

    def aten(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, exact = name_of(op), None
        if name in _MAY_WRAP | _SHIFTS_LEFT and not nodes.may_write(op):
            wide = [x.double() if isinstance(x, Tensor) else x for x in args]
            plain = {key: value for key, value in kwargs.items() if key != "dtype"}
            exact = wide[0] * 2.0 ** wide[1] if name in _SHIFTS_LEFT else op(*wide, **plain)
        result = super().aten(op, args, kwargs)
        if exact is not None and not (result.is_floating_point() or result.dtype == torch.bool):
            limits = torch.iinfo(result.dtype)
            self.wrapped |= bool(((exact < limits.min) | (exact > limits.max)).any())
        return result
