"""Call Hugging Face decoders without their cache, which a graph can neither take nor return."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn


def drop_caches(model: nn.Module, *, of_root: bool = True) -> bool:
    """Make ``use_cache=False`` the default of each decoder in ``model``, which must be a copy."""
    decoders = [
        module
        for module in model.modules()
        if hasattr(module, "config")
        and "use_cache" in inspect.signature(module.forward).parameters
        and (of_root or module is not model)
    ]
    for module in decoders:
        place = list(inspect.signature(module.forward).parameters).index("use_cache")
        module.register_forward_pre_hook(_NoCacheByDefault(place), with_kwargs=True)
    return bool(decoders)


class _NoCacheByDefault:
    def __init__(self, place: int) -> None:
        self._place = place

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = any(kwargs.get(name) is not None for name in ("use_cache", "past_key_values"))
        return None if asked or len(args) > self._place else (args, {**kwargs, "use_cache": False})
