"""The memory behind weights: how much it is, and giving it up for those of earlier steps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor


def parts_of(weight: Any) -> list[Tensor]:
    """The plain tensors that hold it, such as a quantised one's codes and scales."""
    if hasattr(weight, "__tensor_flatten__"):
        names, _ = weight.__tensor_flatten__()
        return [part for name in names for part in parts_of(getattr(weight, name))]
    return [weight] if isinstance(weight, Tensor) else []


def stored_bytes(weight: Any) -> int:
    return sum(part.numel() * part.element_size() for part in parts_of(weight))


class Spare:
    """A weight that a step has made, whose memory can be given up while no one works on it.

    It is then made ``again`` on demand. Without that it waits in host memory.
    """

    def __init__(self, tensor: Tensor, again: Callable[[], Tensor] | None) -> None:
        self._again = again
        self._hold(tensor)

    def _hold(self, tensor: Tensor) -> Tensor:
        self._held: Tensor | None = tensor
        self.seen = weakref.ref(tensor)
        _SPARES[id(tensor)] = self
        return tensor

    def get(self) -> Tensor:
        """The same object for as long as anyone has it, and at least until the next release."""
        tensor = self.seen()
        if tensor is None:
            assert self._again is not None
            tensor = self._again()
        return self._hold(tensor)

    def release(self) -> None:
        held = self._held
        if held is not None and self._again is None and held.is_cuda:
            self._again = functools.partial(held.cpu().to, held.device)
        if self._again is not None:
            self._held = None


_SPARES: weakref.WeakValueDictionary[int, Spare] = weakref.WeakValueDictionary()


class Weights(Mapping[str, Any]):
    """Weights by name. Those that steps have made stay spare ones, wherever they are taken."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._entries = {name: _spare_of(weight) or weight for name, weight in weights.items()}
        self.spares = [each for each in self._entries.values() if isinstance(each, Spare)]

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        return entry.get() if isinstance(entry, Spare) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def without(self, names: Container[str]) -> Weights:
        return Weights({name: each for name, each in self._entries.items() if name not in names})


def _spare_of(weight: Any) -> Spare | None:
    spare = _SPARES.get(id(weight))
    return spare if spare is not None and spare.seen() is weight else None


def keep_only(
    current: Iterable[Mapping[str, Any]], others: Iterable[Mapping[str, Any]]
) -> list[Any]:
    """Release the spare weights that only ``others`` have. Returns those of ``current``."""
    kept = {spare: spare.get() for each in current for spare in getattr(each, "spares", ())}
    for spare in {spare for each in others for spare in getattr(each, "spares", ())} - kept.keys():
        spare.release()
    return list(kept.values())
