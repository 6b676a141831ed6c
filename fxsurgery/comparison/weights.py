"""Which weights and modules of two programs stand for each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir.program import Program
from fxsurgery.verify.compare import Truth
from fxsurgery.verify.float64 import WIDER

_CLOSE = 0.3  # Quantised or fine-tuned. A weight further off may have had another folded into it.
_ELEMENTS_AT_ONCE = 1 << 22


class Weights:
    """``values`` holds each side's weights, a finer one rounded where the other side has it so.

    ``twins`` and ``modules`` lead from ``b``'s weights and module paths to ``a``'s. ``own`` are the
    weights whose numbers the other side lacks, and ``computed`` those of them that may be the
    rounded result of a fold.
    """

    def __init__(self, a: Program, b: Program) -> None:
        ours, theirs = _read(a), _read(b)
        self.values = ours | theirs
        self.keys = {
            node: str(program.input_specs[node.name].target)
            for program, read in ((a, ours), (b, theirs))
            for node in read
        }
        self.own = set(self.values)
        self.twins: dict[Node, Node] = {}
        self._pair_by_numbers(ours, theirs)
        self.modules = self._module_paths(a, b)
        changed = self._pair_by_key(ours, theirs)
        self._find_rows(ours, theirs)
        self.computed = {n for n in self.own - changed if self.values[n].dtype in WIDER}

    def _pair_by_numbers(self, ours: Iterable[Node], theirs: Iterable[Node]) -> None:
        """In any order of the elements, and in the coarser of the two dtypes."""
        groups: dict[tuple[torch.dtype, Hashable], tuple[list[Node], list[Node]]]
        groups = defaultdict(lambda: ([], []))
        dtypes = defaultdict(set)
        for weight in self.values.values():
            dtypes[weight.numel()].add(weight.dtype)
        for side, members in enumerate((ours, theirs)):
            for node in members:
                weight = self.values[node]
                for dtype in dtypes[weight.numel()]:
                    if dtype == weight.dtype or _is_coarser(dtype, weight.dtype):
                        groups[dtype, _fingerprint(weight.to(dtype))][side].append(node)
        # Finest first, so that a weight which the other side has as it is stays so.
        for (dtype, _), (left, right) in sorted(groups.items(), key=_finest_first):
            members = [*left, *right]
            if left and right and any(self.values[n].dtype == dtype for n in members):
                for node in self.own.intersection(members):
                    self.values[node] = self.values[node].to(dtype)
                self.own.difference_update(members)
                if len(left) == len(right) == 1:
                    self.twins[right[0]] = left[0]

    def _module_paths(self, a: Program, b: Program) -> dict[str, str]:
        by_weights: dict[str, str] = {}
        for theirs, ours in self.twins.items():
            left, right = _parent(self.keys[ours]), _parent(self.keys[theirs])
            while left and right:
                if _wraps(left, right):
                    left = _parent(left)
                by_weights.setdefault(right, left)
                left, right = left if _wraps(right, left) else _parent(left), _parent(right)
        paths: dict[str, str] = {}
        for path, kind in b.modules.items():
            # A list of layers is not called, so it is no module of the program.
            around = _parent(path)
            while around and around not in paths and around not in by_weights:
                around = _parent(around)
            moved = paths.get(around, by_weights.get(around, "")) + path[len(around) :]
            guesses = (
                path if a.modules.get(path) == kind else "",
                by_weights.get(path),
                moved,
                path,
            )
            if found := next((guess for guess in guesses if guess in a.modules), None):
                paths[path] = found
        return paths

    def _pair_by_key(self, ours: Iterable[Node], theirs: Iterable[Node]) -> set[Node]:
        """Returns the weights that are their namesake, changed a little."""
        by_key, changed = {self.keys[node]: node for node in ours}, set[Node]()
        for right in theirs:
            owner, dot, name = self.keys[right].rpartition(".")
            left = by_key.get(self.modules.get(owner, owner) + dot + name)
            if left is None or self.own.isdisjoint((left, right)):
                continue
            self.twins.setdefault(right, left)
            x, y = self.values[left], self.values[right].to(self.values[left].device)
            if x.shape != y.shape or x.dtype not in WIDER or y.dtype not in WIDER:
                continue
            if x.dtype != y.dtype and _within_a_rounding(x, y):
                self.values[right] = x
                self.own -= {left, right}
            elif Truth(x).distance(y).l2 < _CLOSE:
                changed |= {left, right}
        return changed

    def _find_rows(self, ours: Iterable[Node], theirs: Iterable[Node]) -> None:
        """A weight that was merged or split is not rounded again: its rows are all there."""
        sides = [
            {n: _lines(self.values[n]) for n in side if n in self.own} for side in (ours, theirs)
        ]
        for side, other in (sides, sides[::-1]):
            known = [lines for each in other.values() for lines in each]
            pool = torch.cat(known) if known else torch.empty(0)
            for node, each in side.items():
                if any(torch.isin(lines, pool).all() for lines in each):
                    self.own.discard(node)


def _read(program: Program) -> dict[Node, Tensor]:
    weights = {program.nodes[name]: weight for name, weight in program.weights.items()}
    return {n: w.detach() for n, w in weights.items() if n.users and isinstance(w, Tensor)}


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _wraps(path: str, other: str) -> bool:
    """Whether ``path`` lies inside the namesake of ``other``, as an adapter's base layer does."""
    *outer, own = path.split(".")
    name = other.rpartition(".")[2]
    return outer[-1:] == [name] and own != name and not name.isdigit()


def _is_coarser(dtype: torch.dtype, than: torch.dtype) -> bool:
    floats = all(each.is_floating_point and each.itemsize > 1 for each in (dtype, than))
    return floats and torch.finfo(dtype).eps > torch.finfo(than).eps


def _finest_first(group: tuple) -> float:
    dtype = group[0][0]
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def _sums_of_squares(table: Tensor) -> Tensor:
    rows = max(1, _ELEMENTS_AT_ONCE // max(table.shape[1], 1))
    wide = torch.complex128 if table.is_complex() else torch.float64
    pieces = (piece.to(wide).abs().nan_to_num(1.0, 2.0) for piece in table.split(rows))
    return torch.cat([piece.square().sum(1) for piece in pieces]).cpu()


def _as_table(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.dim() > 1 else weight.reshape(-1, 1)


def _fingerprint(weight: Tensor) -> Hashable:
    # Eleven digits, since the order of the sum moves the last ones.
    return weight.numel(), f"{_sums_of_squares(_as_table(weight)).sum().item():.10e}"


def _lines(weight: Tensor) -> list[Tensor]:
    """A fingerprint of each row, and of each column."""
    table = _as_table(weight)
    return [
        _sums_of_squares(x).float() for x in ([table, table.T] if weight.dim() > 1 else [table])
    ]


def _within_a_rounding(x: Tensor, y: Tensor) -> bool:
    infos = [torch.finfo(each.dtype) for each in (x, y)]
    step, least = max(i.eps for i in infos), max(i.smallest_normal * i.eps for i in infos)
    wide = WIDER[x.dtype]
    return torch.allclose(x.to(wide), y.to(WIDER[y.dtype]).to(wide), step, least, equal_nan=True)
