"""Example values on which a pattern runs, so that it can be traced with no site at hand."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import shims
from fxsurgery.ir.shims import pytree
from fxsurgery.rewrite.patterns.alternatives import run_with
from fxsurgery.rewrite.patterns.parameters import Parameter

_SIZE = 8
_WIDEST = 2**20
_TRIALS = 1500

_LIBRARY = torch.library.Library("fxsurgery_trace", "FRAGMENT")
_LIBRARY.define("any_size(Tensor self, SymInt[] size) -> Tensor")
_LIBRARY.impl(
    "any_size",
    lambda x, size: x.new_empty([_SIZE if length == -1 else length for length in size]),
    "CompositeExplicitAutograd",
)
ANY_SIZE = torch.ops.fxsurgery_trace.any_size.default


class Kind(NamedTuple):
    """A stand-in for a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


_KINDS = (
    *(Kind((_SIZE,) * rank, torch.float32) for rank in (2, 1, 3, 4, 0)),
    Kind((_SIZE,), torch.bool),
    Kind((_SIZE,), torch.int64),
    Kind((_SIZE, _SIZE), torch.int64),
    Kind((_SIZE, _SIZE // 2), torch.float32),
)


def kind_of(dtype: torch.dtype) -> Kind:
    """A tensor that broadcasts against the usual examples."""
    return Kind((_SIZE,), dtype)


def materialise(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype) if isinstance(value, Kind) else value


class AnySize(TorchFunctionMode):
    """Lets a reshape to spelled-out sizes take any tensor, as ``ANY_SIZE``.

    An outline only counts reshapes, and a search for operands that truly fit would take seconds.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("view", "reshape", "unflatten") and len(args) > 1 and not kwargs:
            x, sizes = args[0], list(args[-1] if isinstance(args[-1], list | tuple) else args[1:])
            if name == "unflatten":
                axis = range(x.dim())[args[1]]
                sizes = [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]]
            if all(type(size) is int for size in sizes) and not _holds(sizes, x.numel()):
                return ANY_SIZE(x, sizes)
        return func(*args, **(kwargs or {}))


def _holds(sizes: Sequence[int], count: int) -> bool:
    product = math.prod(sizes)
    return count % product == 0 if product < 0 else count == product


def find_example(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    *,
    rank: int = 2,
    given: Mapping[str, Any] | None = None,
    near: Mapping[str, Any] | None = None,
    more_kinds: Iterable[Kind] = (),
) -> dict[str, Any] | Exception:
    """Arguments on which the pattern runs, or the error that stopped the furthest attempt.

    Starts with equal square tensors, or with ``near``, and changes those that reach the failing
    call. What is ``given`` stays.
    """
    given = given or {}
    kinds = [*_KINDS, *more_kinds]
    choices = {p.name: p.trials if p.literal else kinds for p in parameters}
    square = Kind((_SIZE,) * rank, torch.float32)
    start = {p.name: choices[p.name][0] if p.literal else square for p in parameters}
    start |= {**(near or {}), **given}
    order = itertools.count()
    pending: list[tuple[int, int, dict[str, Any]]] = [(0, next(order), start)]
    seen = {repr(start)}
    furthest: tuple[int, Exception] | None = None
    for _ in range(_TRIALS):
        if not pending:
            break
        example = heapq.heappop(pending)[2]
        attempt = _Attempt()
        error = attempt.run(function, example)
        if error is None:
            return example
        if isinstance(error, SurgeryError):  # The pattern itself declines these choices.
            return error
        if furthest is None or attempt.calls > furthest[0]:
            furthest = (attempt.calls, error)
        suspects = [n for n in example if n in (attempt.suspects or example) and n not in given]
        tensors = [name for name in suspects if choices[name] is kinds]
        direct = [name for name in tensors if name in attempt.direct]
        # Where a pattern spells a size out, the failing call shows how wide the others must be.
        fitting = [
            Kind((width,) * rank, torch.float32) for width in attempt.widths for rank in (2, 1)
        ]
        changes: list[dict[str, Any]] = [{name: kind} for name in direct for kind in fitting]
        changes += [dict.fromkeys(direct, kind) for kind in fitting]
        changes += [dict.fromkeys(direct[1:], kind) for kind in kinds]
        changes += [dict.fromkeys(direct, kind) for kind in kinds]
        changes += [dict.fromkeys(tensors[1:], kind) for kind in kinds]
        changes += [dict.fromkeys(tensors, kind) for kind in kinds]
        changes += [{name: choice} for name in suspects for choice in choices[name]]
        for changed in (example | change for change in changes):
            if repr(changed) not in seen:
                seen.add(repr(changed))
                heapq.heappush(pending, (-attempt.calls, next(order), changed))
    assert furthest is not None
    return furthest[1]


class _Attempt(TorchFunctionMode):
    """Runs a pattern on fake tensors; counts its calls, and notes whose values broke one."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.suspects: set[str] = set()
        self.direct: set[str] = set()  # The suspects that the failing call was given as they are.
        self.widths: list[int] = []  # Unusual last sizes, and numbers, among its arguments.
        self._parameters: dict[int, str] = {}
        self._origins: dict[int, tuple[torch.Tensor, set[str]]] = {}
        self._literals: set[str] = set()

    def run(self, function: Callable[..., Any], example: Mapping[str, Any]) -> Exception | None:
        with shims.outside_any_trace(), shims.quietly(), shims.scratch_mode():
            values = {name: materialise(value) for name, value in example.items()}
            for name, value in values.items():
                if isinstance(value, torch.Tensor):
                    self._origins[id(value)] = (value, {name})
                    self._parameters[id(value)] = name
                else:
                    self._literals.add(name)
            try:
                with self, AnySize():
                    run_with(function, values, None)
            except Exception as error:
                return error
        return None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        known = (self._origins[id(leaf)][1] for leaf in leaves if id(leaf) in self._origins)
        origins = set().union(*known)
        self.suspects = origins | self._literals
        self.direct = {
            self._parameters[id(leaf)] for leaf in leaves if id(leaf) in self._parameters
        }
        computed = (leaf for leaf in leaves if id(leaf) not in self._parameters)
        sizes = (size for leaf in computed for size in getattr(leaf, "shape", ())[-1:])
        self.widths = [
            n for n in (*sizes, *leaves) if type(n) is int and 1 < n < _WIDEST and n != _SIZE
        ]
        result = func(*args, **(kwargs or {}))
        self.calls, self.suspects = self.calls + 1, set()
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._origins[id(leaf)] = (leaf, origins)
        return result
