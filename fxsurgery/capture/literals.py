"""Keep the numbers that a forward writes into tensors on the meta device, which would drop them."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxsurgery.ir.shims import pytree

_FROM_DATA = {torch.tensor: "data", torch.as_tensor: "data", torch.asarray: "obj"}


def kept_on_meta(module: nn.Module, inputs: Any) -> contextlib.AbstractContextManager[Any]:
    tensors = *module.parameters(), *filter(torch.is_tensor, pytree.tree_leaves(inputs))
    return _MadeOnTheCpu() if any(each.is_meta for each in tensors) else contextlib.nullcontext()


class _MadeOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_list_of_positions, indices)):
                args = args[0], tuple(map(_as_index, indices)), *args[2:]
        elif func in _FROM_DATA or func is Tensor.new_tensor:
            usual = args[0].device if func is Tensor.new_tensor else torch.get_default_device()
            device = torch.device(usual if kwargs.get("device") is None else kwargs["device"])
            data = kwargs.get(_FROM_DATA.get(func, "data"), args[-1] if args else None)
            if device.type == "meta" and not any(map(torch.is_tensor, pytree.tree_leaves(data))):
                return func(*args, **kwargs | {"device": "cpu"}).to(device)
        return func(*args, **kwargs)


def _is_list_of_positions(index: Any) -> bool:
    return isinstance(index, list) and bool(index) and all(isinstance(n, int) for n in index)


def _as_index(index: Any) -> Any:
    return torch.tensor(index, device="cpu") if _is_list_of_positions(index) else index
