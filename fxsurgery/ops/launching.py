"""Built-in operators check and plan once for each layout of their operands, then only launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery.kernels.launch import is_tracing
from fxsurgery.ops.custom_op import CustomOp, define_op
from fxsurgery.ops.preconditions import OperandError

Run = Callable[..., Any]

_MOST_PREPARED = 4096
_PREPARED: dict[tuple[Any, ...], Run] = {}


def define_builtin(
    schema: str,
    *,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    unfit: Callable[..., str | None],
    prepare: Callable[..., Run],
    kernel_file: str,
) -> CustomOp:
    """``prepare`` takes the operator's arguments, and returns a function that takes them again.

    That function serves every later call with such arguments. It must hold on to no tensor.
    """
    name = schema.partition("(")[0]

    def checked_run(args: Sequence[Any]) -> Run:
        if reason := unfit(*args):
            raise OperandError(f"fxsurgery::{name} cannot run: {reason}.")
        return prepare(*args)

    def kernel(*args: Any) -> Any:
        if is_tracing():  # Symbolic sizes cannot be keys.
            return checked_run(args)(*args)
        device = args[0].get_device()
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return kernel(*args)
        key = (name, *_layouts(args))
        run = _PREPARED.get(key)
        if run is None:
            if len(_PREPARED) >= _MOST_PREPARED:
                forget_prepared()
            run = _PREPARED[key] = checked_run(args)
        return run(*args)

    return define_op(
        schema, reference=reference, kernel=kernel, fake=fake, unfit=unfit, kernel_file=kernel_file
    )


def forget_prepared() -> None:
    _PREPARED.clear()


def _layouts(args: Sequence[Any]) -> list[Any]:
    """All that checks and launches depend on."""
    return [
        (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 16)
        if isinstance(each, Tensor)
        else (*_layouts(each),)
        if type(each) is list
        else each
        for each in args
    ]
