"""A copy of a module tree that holds the same tensors."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn


def copy_modules(model: nn.Module, tensor: Callable[[Tensor], Tensor] = lambda t: t) -> nn.Module:
    """New modules and plain containers, with ``tensor`` of each tensor. Other objects are shared.

    ``deepcopy`` would copy tokenizers and caches too, and fail on a lock or an open file.
    """
    made: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, nn.Module):
            made[id(value)] = twin = object.__new__(type(value))
            vars(twin).update({name: copied(held) for name, held in vars(value).items()})
            vars(twin).pop("_compiled_call_impl", None)  # It would call the original.
        elif isinstance(value, Tensor):
            made[id(value)] = tensor(value)
        elif type(value) in (dict, OrderedDict):
            made[id(value)] = table = type(value)()
            table.update({key: copied(held) for key, held in value.items()})
        elif type(value) is list:
            made[id(value)] = items = list[Any]()
            items.extend(map(copied, value))
        elif type(value) in (tuple, set):
            made[id(value)] = type(value)(map(copied, value))
        elif inspect.ismethod(value) and id(value.__self__) in members:
            return MethodType(value.__func__, copied(value.__self__))
        elif type(value) is partial and any(id(each) in members for each in value.args):
            return partial(value.func, *map(copied, value.args), **value.keywords)
        return made.get(id(value), value)

    members = set(map(id, model.modules()))
    result: nn.Module = copied(model)
    return result
