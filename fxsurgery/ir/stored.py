"""The memory behind weights: how much it is, and giving it up for those of earlier steps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

PLENTY = 1 << 30  # Bytes of computed weights that are worth making twice.

_streaming = ContextVar("streaming", default=False)


def parts_of(weight: Any) -> list[Tensor]:
    """The plain tensors that hold it, such as a quantised one's codes and scales."""
    if hasattr(weight, "__tensor_flatten__"):
        names, _ = weight.__tensor_flatten__()
        return [part for name in names for part in parts_of(getattr(weight, name))]
    return [weight] if isinstance(weight, Tensor) else []


def stored_bytes(weight: Any) -> int:
    if isinstance(weight, Spare):
        return weight.nbytes
    return sum(part.numel() * part.element_size() for part in parts_of(weight))


class Spare:
    """A weight that a step has made, whose memory can be given up while no one works on it.

    It is then made ``again`` on demand. Without that it waits in host memory.
    """

    def __init__(self, tensor: Tensor, again: Callable[[], Tensor] | None) -> None:
        self._again, self.nbytes, self.is_meta = again, stored_bytes(tensor), tensor.is_meta
        self._held: Tensor | None = self._noted(tensor)

    def _noted(self, tensor: Tensor) -> Tensor:
        self.seen = weakref.ref(tensor)
        _SPARES[id(tensor)] = self
        return tensor

    def get(self) -> Tensor:
        """The same object for as long as anyone has it.

        It then stays until the next release, unless weights are being streamed.
        """
        tensor = self.seen()
        if tensor is None:
            assert self._again is not None
            with _streamed():  # What it is made from is not needed afterwards.
                tensor = self._noted(self._again())
        if not _streaming.get():
            self._held = tensor
        return tensor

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
        self._entries = {name: _spare_of(each) or each for name, each in handles(weights).items()}

    def __getitem__(self, name: str) -> Any:
        return fetched(self._entries[name])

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


def handles(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """The weights with the spare ones unmade. A handle is the same object for its weight's life."""
    return weights._entries if isinstance(weights, Weights) else weights


def fetched(handle: Any) -> Any:
    return handle.get() if isinstance(handle, Spare) else handle


def spares_in(stores: Iterable[Mapping[str, Any]]) -> set[Spare]:
    return {each for store in stores for each in handles(store).values() if isinstance(each, Spare)}


def are_plenty(spares: Iterable[Spare]) -> bool:
    return sum(spare.nbytes for spare in spares) >= PLENTY


def keep_only(kept: set[Spare], others: set[Spare]) -> list[Tensor]:
    """Release ``others``, and only then make ``kept``. Returns the tensors of those."""
    for spare in others - kept:
        spare.release()
    return [spare.get() for spare in kept]


@contextmanager
def streaming(spares: set[Spare], *, release: bool = False) -> Iterator[None]:
    """If these are plenty, a released weight takes memory only while it is in use."""
    plenty = are_plenty(spares)
    if plenty and release:
        keep_only(set(), spares)
    with _streamed(plenty or _streaming.get()):
        yield


@contextmanager
def _streamed(on: bool = True) -> Iterator[None]:
    token = _streaming.set(on)
    try:
        yield
    finally:
        _streaming.reset(token)
