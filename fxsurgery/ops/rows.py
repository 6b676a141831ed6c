"""Operators of the row-wise kernel. The names in a schema say which stages it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsurgery.kernels.launch import allocator
from fxsurgery.ops.custom_op import CustomOp
from fxsurgery.ops.launching import Run, define_builtin
from fxsurgery.ops.scheme import QuantScheme

# The kernel's tensors, each with the names that schemas and results have for it.
_TENSORS = (
    ("out",), ("x", "gate"), ("residual", "up"), ("total",), ("weight",), ("bias",), ("scale",),
    ("scales",),
)  # fmt: skip


def define_row_op(
    schema: str,
    *,
    reference: Callable[..., Any],
    unfit: Callable[..., str | None],
    norm: str | None = None,
) -> CustomOp:
    """It gives the result, or with a ``scheme`` codes and scales; with a ``residual``, the sum."""
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]

    def fake(*args: Any) -> Any:
        results = tuple(_empty_results(args[0], dict(zip(names, args, strict=True))).values())
        return results if len(results) > 1 else results[0]

    def prepare(*args: Any) -> Run:
        from fxsurgery.kernels import rowwise_launch

        named = dict(zip(names, args, strict=True))
        results = _empty_results(args[0], named)
        stages = rowwise_launch.Stages(
            named.get("gain", norm),
            named.get("eps", 0.0),
            named.get("activation"),
            QuantScheme.parse(named["scheme"]) if "scheme" in named else None,
        )
        pick = _picker([*names, *results])
        fill = rowwise_launch.prepare(stages, *pick((*args, *results.values(), None)))
        allocators = [allocator(result) for result in results.values()]

        def run(*args: Any) -> Any:
            results = [new() for new in allocators]
            fill(*pick((*args, *results, None)))
            return tuple(results) if len(results) > 1 else results[0]

        return run

    return define_builtin(
        schema,
        reference=reference,
        fake=fake,
        unfit=unfit,
        prepare=prepare,
        kernel_file="rowwise.py",
    )


def _picker(names: list[str]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Takes the kernel's tensors from values with these names, and a last None for the absent."""
    return operator.itemgetter(
        *(next((names.index(n) for n in aliases if n in names), -1) for aliases in _TENSORS)
    )


def _empty_results(x: Tensor, named: dict[str, Any]) -> dict[str, Tensor]:
    if "scheme" in named:
        how = QuantScheme.parse(named["scheme"])
        shape: tuple[Any, ...] = ()
        if how.scaling == "token":
            shape = (*x.shape[:-1], 1)
        elif how.group_size:
            shape = (*x.shape[:-1], x.shape[-1] // how.group_size)
        results = {
            "out": x.new_empty(x.shape, dtype=how.dtype),
            "scales": x.new_empty(shape, dtype=torch.float32),
        }
    else:
        results = {"out": x.new_empty(x.shape)}
    if "residual" in named:
        results["total"] = x.new_empty(x.shape)
    return results
