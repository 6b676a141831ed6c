"""Monte Carlo arithmetic: how far rounding can move each element of a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsurgery.ir import nodes
from fxsurgery.verify.compare import MASKED, rounding_of
from fxsurgery.verify.float64 import WIDER, Float64
from fxsurgery.verify.survey import COPYING, name_of

ROUNDINGS = 8  # Noise reaches this many times the RMS of a rounding.
_EXACT = COPYING | {"abs", "sign", "relu", "clamp", "hardtanh", "maximum", "minimum", "max", "min"}
_EXACT |= {"amax", "amin", "where", "masked_fill", "round", "floor", "ceil", "trunc", "sort"}
_EXACT |= {"index", "index_select", "gather", "index_put", "index_copy", "scatter", "tril", "triu"}
_EXACT |= {"eq", "ne", "lt", "le", "gt", "ge", "argmax", "argmin", "topk"}
_EXACT |= {"scalar_tensor", "full", "arange"}
_EXACT |= {"full_like", "new_full", "zeros", "zeros_like", "ones", "ones_like", "constant_pad_nd"}
_EXACT |= {"floor_divide", "bucketize", "searchsorted", "threshold", "hardshrink", "heaviside"}
_SIGNED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Noisy(Float64):
    """Moves the operands and the result of each call that rounds, by up to ``amplitude`` of them.

    Runs ``2n`` and ``2n + 1`` move them in opposite ways, so one of the two crosses a near tie.
    With ``keep``, only results that this dtype cannot hold are moved, so exact ties stay.
    ``stored`` are weights that come rounded to their own dtype.
    """

    def __init__(
        self,
        device: torch.device,
        run: int,
        amplitude: float,
        keep: torch.dtype | None = None,
        stored: Sequence[Any] = (),
    ) -> None:
        super().__init__(device)
        self._generator = torch.Generator(device).manual_seed(run // 2)
        self._sign, self._amplitude, self._keep = (-1) ** run, amplitude, keep
        self._stored = {id(weight) for weight in stored}

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return super().call(node, *self.with_stored_moved((args, kwargs)))

    def with_stored_moved(self, values: Any) -> Any:
        return map_aggregate(values, lambda x: self._unrounded(x) if id(x) in self._stored else x)

    def _attribute(self, node: Node) -> Any:
        return self._unrounded(super()._attribute(node))

    def _unrounded(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.dtype not in WIDER:
            return x
        return self._moved(x.to(self.device, WIDER[x.dtype]), ROUNDINGS * rounding_of(x.dtype))

    def aten(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(op)
        if name in _EXACT or op.is_view or kwargs.get("rounding_mode"):
            return super().aten(op, args, kwargs)
        in_place = nodes.may_write(op)
        if self._keep is None:
            args = (*args[:in_place], *map_aggregate(tuple(args[in_place:]), self._moved))
        result = super().aten(op, args, kwargs)

        def rounded(x: Any) -> Any:
            if (moved := self._moved(x)) is x:
                return x
            if self._keep is not None and not x.is_complex():
                exact = (x.to(self._keep) == x) & _is_exact_in_kernels(name, args)
                moved = x.where(exact, moved)
            return x.copy_(moved)  # Views that follow rely on its strides.

        map_aggregate(result, rounded)
        return result

    def _moved(self, x: Any, amplitude: float | None = None) -> Any:
        if not isinstance(x, Tensor) or x.dtype not in WIDER.values() or x.device != self.device:
            return x
        reach = self._sign * (amplitude or self._amplitude)
        noise = torch.rand(x.shape, generator=self._generator, device=x.device).double()
        return x * noise.mul_(2 * reach).add_(1 - reach)


def _is_exact_in_kernels(name: str, args: Any) -> Tensor | bool:
    """Kernels multiply by a reciprocal, which only a power of two has exactly."""
    if name == "div":
        return torch.as_tensor(args[1]).double().frexp().mantissa.abs() == 0.5
    return name != "mean"


class Flipped(Float64):
    """Gives its inputs random signs, so that terms which cancel by design do so no more.

    Runs ``2n`` and ``2n + 1`` have opposite signs.
    """

    def __init__(self, device: torch.device, run: int) -> None:
        super().__init__(device)
        self._generator, self._odd = torch.Generator(device).manual_seed(run // 2), bool(run % 2)

    def observe(self, node: Node, values: Any) -> None:
        x = values[node]
        if node.op == "placeholder" and isinstance(x, Tensor) and x.dtype in _SIGNED:
            heads = torch.rand(x.shape, generator=self._generator, device=self.device) < 0.5
            x = x.to(self.device)
            values[node] = x.where((heads == self._odd) | (x <= -MASKED), -x)


def perturbed(value: Any, seed: int, *, slack: float = 1.0, like: torch.dtype | None = None) -> Any:
    """A tensor in float64, moved about as far as rounding to its dtype, or ``like``, moves one."""
    if not isinstance(value, Tensor) or value.dtype not in WIDER:
        return value
    generator = torch.Generator(value.device).manual_seed(seed)
    noise = torch.randn(value.shape, generator=generator, device=value.device).double()
    return value * noise.mul_(slack * rounding_of(like or value.dtype)).add_(1.0)


class PerturbedWeights(Float64):
    """Moves ``weights`` and the graph's own constants by a rounding, each only as it is read."""

    def __init__(self, device: torch.device, weights: Sequence[Any]) -> None:
        super().__init__(device)
        self._seeds = {id(weight): seed for seed, weight in enumerate(weights)}

    def perturbed(self, values: Any) -> Any:
        return map_aggregate(
            values, lambda x: perturbed(x, self._seeds[id(x)]) if id(x) in self._seeds else x
        )

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return super().call(node, *self.perturbed((args, kwargs)))

    def _attribute(self, node: Node) -> Any:
        return perturbed(super()._attribute(node), 0)
