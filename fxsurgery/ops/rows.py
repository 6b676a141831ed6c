"""Operators of the row-wise kernel. The names of their parameters say which stages it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir.custom_op import CustomOp
from fxsurgery.kernels.launch import Launcher, Passing
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.scheme import QuantScheme
from fxsurgery.rewrite.patterns.parameters import parameters_of

KERNEL_FILE = "rowwise/rows.py"
# The kernel's tensors, each with the names that schemas and results have for it.
_TENSORS = (
    ("out",), ("x", "gate"), ("residual", "up"), ("total",), ("weight",), ("bias",), ("scale",),
    ("scales",),
)  # fmt: skip


def define_row_op(
    name: str,
    reference: Callable[..., Any],
    *,
    check: Callable[..., str | None],
    norm: str | None = None,
) -> CustomOp:
    """It gives the result, or with a ``scheme`` codes and scales; with a ``residual``, the sum."""
    operands = [parameter.name for parameter in parameters_of(reference) if not parameter.literal]

    def outputs(**named: Any) -> Any:
        results = tuple(_empty_results(named[operands[0]], named).values())
        return results if len(results) > 1 else results[0]

    def prepare(*results: Tensor, **named: Any) -> Launcher:
        from fxsurgery.kernels.rowwise import rowwise_launch

        stages = rowwise_launch.Stages(
            named.get("gain", norm),
            named.get("eps", 0.0),
            named.get("activation"),
            QuantScheme.parse(named["scheme"]) if "scheme" in named else None,
        )
        extras = [*["scales"] * ("scheme" in named), *["total"] * ("residual" in named)]
        pick = _picker(["out", *extras, *operands])
        launcher = rowwise_launch.prepare(stages, *pick(*results, *map(named.get, operands)))
        return Passing(pick, launcher)

    return define_op(
        name, reference, check=check, outputs=outputs, prepare=prepare, kernel_file=KERNEL_FILE
    )


def _picker(names: list[str]) -> Callable[..., tuple[Any, ...]]:
    """Takes the kernel's tensors from values with these names. Those that are absent are None."""
    pick = operator.itemgetter(
        *(next((names.index(n) for n in aliases if n in names), -1) for aliases in _TENSORS)
    )
    return lambda *tensors: pick((*tensors, None))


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
