"""Evaluate a graph in float64: the function that it stands for, without its rounding.

Casts between 16- and 32-bit floats vanish, casts to 8 bits stay, and custom ops run through their
references. Each weight is widened for one call only, and a large one in pieces.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsurgery.errors import first_line
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.custom_op import by_role, custom_op_for
from fxsurgery.ir.interpreter import retargeted
from fxsurgery.ir.shims import OpOverload, TorchDispatchMode
from fxsurgery.verify import large_weights
from fxsurgery.verify.bounds import Guarded, Unsafe, may_assert

aten = torch.ops.aten
WIDER = {
    torch.bfloat16: torch.float64,
    torch.float16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_E4M3_OVERFLOWS_ABOVE = 464.0
_TIE_GRID = 2.0**24
_MOST_SCORES = 2**27  # 1 GiB in float64


def widened(values: Any) -> Any:
    def widen(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in WIDER:
            return value.to(WIDER[value.dtype])
        return WIDER.get(value, value) if isinstance(value, torch.dtype) else value

    return map_aggregate(values, widen)


class Float64(Guarded):
    """Afterwards ``narrow`` says which operators had to run in their own dtype, and why.

    ``opaque`` are those without a reference that took float64, whatever they did with it.
    With ``strict`` there are neither: such an operator raises.
    """

    def __init__(self, device: torch.device, *, strict: bool = False) -> None:
        super().__init__(device)
        self.strict = strict
        self.narrow: dict[str, str] = {}
        self.opaque: set[str] = set()

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op, name = nodes.operator_of(node), nodes.op_name(node)
        if not isinstance(op, OpOverload):
            return super().compute(node, args, kwargs)
        if name in ("embedding", "sym_size", "fxsurgery_trace.precomputed"):
            return widened(super().compute(node, args, kwargs))
        if op in (aten.view.dtype, aten.view_copy.dtype):
            return self._in_own_dtype(node, args, kwargs)
        if large_weights.is_viewed(node, args):
            return super().compute(node, args, kwargs)  # Its readers widen what they read.
        return large_weights.by_channels(self._widened_call, node, args, kwargs)

    def _widened_call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op, name = nodes.operator_of(node), nodes.op_name(node)
        try:
            return self._in_float64(node, op, *widened((args, kwargs)))
        except (torch.OutOfMemoryError, Unsafe):
            raise
        except Exception as error:
            if self.strict:
                raise
            # If the call is at fault and not its dtype, this raises again.
            result = self._in_own_dtype(node, args, kwargs)
            self.narrow[name] = str(error) if isinstance(error, _Opaque) else first_line(error)
            return result

    def _in_float64(self, node: Node, op: Any, args: Any, kwargs: Any) -> Any:
        name = nodes.op_name(node)
        call, args, kwargs = retargeted(op, args, kwargs, self.device)
        if nodes.is_functionalised(node):
            wrapper: Any = node.target
            call = wrapper.py_kernels[torch.DispatchKey.CompositeExplicitAutograd]
        elif restated := _attention if "query" in by_role(node) else _RESTATED.get(name):
            names = [argument.name for argument in shims.schema(op).arguments]
            named = {**nodes.arguments(node), **dict(zip(names, args, strict=False)), **kwargs}
            dtype = nodes.value_of(node.all_input_nodes[0]).dtype
            call, args, kwargs = restated, (op, dtype, named), {}
        with _Widening(self):
            return call(*args, **kwargs)

    def aten(self, op: Any, args: Any, kwargs: Any) -> Any:
        """One of the operators that calls and references come down to, on widened operands."""
        if self.checks and may_assert(op):
            self.check(op, args, kwargs)
        if op is aten._to_copy.default and kwargs.get("dtype") == torch.float8_e4m3fn:
            # Some devices and releases saturate here, which would hide a missing clamp.
            wide = args[0].double()
            args = (wide.masked_fill(wide.abs() > _E4M3_OVERFLOWS_ABOVE, torch.nan),)
        elif op is aten.round.default and args[0].is_floating_point():
            # x / s and x * (1 / s) must break a tie alike. Casts to FP8 do so through float32.
            args = ((args[0] * _TIE_GRID).round() / _TIE_GRID,)
        result = op(*args, **kwargs)
        if not (isinstance(result, Tensor) and result.dtype in WIDER):
            return result
        if torch.Tag.nondeterministic_seeded in op.tags:
            return widened(result)
        # Made from integers or from nothing, in the default dtype.
        if any(a.name == "dtype" and a.kwarg_only for a in shims.schema(op).arguments):
            return op(*args, **{**kwargs, "dtype": WIDER[result.dtype]})
        args = map_aggregate(args, _integers_widened)
        return widened(op(*args, **kwargs))

    def _in_own_dtype(self, node: Node, args: Any, kwargs: Any) -> Any:
        dtypes = iter(_dtypes_read_by(node))

        def narrow(value: Any) -> Any:
            return value.to(next(dtypes)) if isinstance(value, Tensor) else value

        return widened(super().compute(node, *map_aggregate((args, kwargs), narrow)))


def rehearsing(device: torch.device) -> Guarded:
    """A runner for inputs that are made up."""
    return Guarded(device, Float64(device))


def _dtypes_read_by(node: Node) -> list[torch.dtype]:
    read = nodes.operands(node.args, node.kwargs)
    return [nodes.value_of(source).dtype for source in read if nodes.is_tensor(source)]


class _Opaque(Exception):
    pass


class _Widening(TorchDispatchMode):
    """Keeps in float64 whatever a composite operator or a reference does inside."""

    def __init__(self, runner: Float64) -> None:
        super().__init__()
        self._runner = runner

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = widened((args, kwargs or {}))
        if custom := custom_op_for(op):
            with self:
                return custom.reference(*args, **kwargs)
        if op.namespace not in ("aten", "prims"):
            return widened(self._without_reference(op, args, kwargs))
        return self._runner.aten(op, args, kwargs)

    def _without_reference(self, op: Any, args: Any, kwargs: Any) -> Any:
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        if self._runner.strict or any(isinstance(x, Tensor) and x.is_cuda for x in leaves):
            raise _Opaque("it has no reference")  # A kernel may misread a dtype that it never met.
        with self:
            result = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        self._runner.opaque.add(nodes.operator_name(op))
        return result


def _integers_widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and not value.is_complex() else value


def _rms_norm(op: Any, dtype: torch.dtype, named: dict[str, Any]) -> Any:
    if named["eps"] is None:  # That of the dtype that it computes in.
        named["eps"] = min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    return op(*named.values())


def _nan_to_num(op: Any, dtype: torch.dtype, named: dict[str, Any]) -> Any:
    if dtype.is_floating_point:
        limits = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
        named.update({name: limit for name, limit in limits.items() if named[name] is None})
    return op(*named.values())


def _scaled_mm(op: Any, dtype: torch.dtype, named: dict[str, Any]) -> Tensor:
    product = named["self"].double() @ named["mat2"].double() * named["scale_a"] * named["scale_b"]
    product = product if named["bias"] is None else product + named["bias"]
    return product.to(named["out_dtype"] or dtype)


def _attention(op: Any, dtype: torch.dtype, named: dict[str, Any]) -> Tensor:
    """One batch entry or group of heads at a time, where the scores would take gigabytes."""
    query, key = named["query"], named["key"]
    if query.shape[:-1].numel() * key.shape[-2] > _MOST_SCORES and not named.get("dropout_p"):
        for axis in range(-min(query.dim(), key.dim()), -2):
            if key.shape[axis] > 1:
                parts = (
                    {name: _part(x, axis, index, key.shape[axis]) for name, x in named.items()}
                    for index in range(key.shape[axis])
                )
                return torch.cat([_attention(op, dtype, part) for part in parts], axis)
    return op(**named)


def _part(value: Any, axis: int, index: int, parts: int) -> Any:
    if not isinstance(value, Tensor) or value.dim() < -axis or value.shape[axis] == 1:
        return value
    return value.chunk(parts, axis)[index]


# Operators whose defaults depend on the dtype, or that cannot be called in float64 as they are.
_RESTATED: dict[str, Callable[[Any, torch.dtype, dict[str, Any]], Any]] = {
    "rms_norm": _rms_norm,
    "_fused_rms_norm": _rms_norm,
    "nan_to_num": _nan_to_num,
    "_softmax": lambda op, dtype, named: op(named["self"], named["dim"], False),
    "_scaled_mm": _scaled_mm,
    "scaled_dot_product_attention": _attention,
}
