"""The submodules of a program's module hold weights and run nothing, so they cannot be swapped."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any, NoReturn

from torch import nn

from fxsurgery.errors import SurgeryError, SurgeryWarning


class Submodules(dict[str, Any]):
    """A module's ``_modules``, which every way to replace a submodule goes through.

    ``weightless`` are the model's submodules that have nothing to hold.
    """

    def __init__(self, path: str = "", weightless: Collection[str] = ()) -> None:
        super().__init__()
        self._path, self._weightless = path, weightless

    def __setitem__(self, name: str, module: Any) -> None:
        replaces = isinstance(self.get(name), Holder) and self[name] is not module
        if replaces or (
            not isinstance(module, Holder) and (self._path or name in self._weightless)
        ):
            self._refuse(name)
        super().__setitem__(name, module)

    def __delitem__(self, name: str) -> None:
        if isinstance(self[name], Holder):
            self._refuse(name)
        super().__delitem__(name)

    def __reduce__(self) -> Any:
        return Submodules, (self._path, self._weightless), None, None, iter(self.items())

    def _refuse(self, name: str) -> NoReturn:
        path = f"{self._path}.{name}".lstrip(".")
        raise SurgeryError(
            f"The module runs a graph, so replacing {path!r} would have no effect. Assign to its "
            f"weights, or call s.replace(s.select(module={path!r}), function), or change the model "
            "and capture it again."
        )


class Holder(nn.Module):
    """Stands where the model has a submodule with weights."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.training, self._path = False, path
        vars(self)["_modules"] = Submodules(path)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_hook()
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_hook()
        return super().register_forward_pre_hook(*args, **kwargs)

    def _warn_of_hook(self) -> None:
        warnings.warn(
            f"A hook on {self._path!r} never runs, since the module runs a graph. To see a value, "
            "use s.expose(node); to change it, s.insert_after(node, function).",
            SurgeryWarning,
            stacklevel=3,
        )
