"""The two questions at one site, for one set of values.

Is it the same function? Both sides run in float64 and must agree. Is it computed well? The new
side runs as it is, and its error against float64 is held to the old side's.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from fxsurgery.ir import nodes
from fxsurgery.ir.shims import pytree
from fxsurgery.measure import probes
from fxsurgery.measure.compare import Distance, Truth, as_real, decibels, identical, largest
from fxsurgery.measure.float64 import Float64
from fxsurgery.measure.probes import Probe
from fxsurgery.measure.running import NodeError, Runner, on_device, same_random_state
from fxsurgery.measure.sides import Side, Sides

# Admits a constant rounded to float32. One rounding to bfloat16 is 1,600 times as much.
SAME_FUNCTION = 1e-6
# An operator without a reference may compute in float32 whatever it is given.
_SAME_FUNCTION_IF_OPAQUE = 1e-5
# Errors add in squares, so this is nine roundings where the old side has one.
_FACTOR = 3.0
# One kernel keeps what lies between its input and its output in float32.
_FACTOR_FOR_ONE_KERNEL = 2.0
# The largest of many errors varies more than their norm.
_FACTOR_FOR_WORST = 8.0
# In float32, the order of a sum and fast exponentials matter as much as the final rounding.
_FLOAT32_ROUNDINGS = 64

Question = Literal["function", "computation"]


@dataclass(frozen=True)
class Fault:
    """``limit`` is how far the new side's ``output`` was allowed to lie from the truth."""

    question: Question
    reason: str
    output: int = 0
    limit: Distance | None = None
    error: float = math.inf


@dataclass
class Finding:
    """Errors are relative L2 against the old side in float64, for the worst output."""

    fault: Fault | None = None
    evidence: bool = False
    error: float | None = None
    baseline: float | None = None
    function_error: float | None = None
    sizes: tuple[float, ...] = ()  # The RMS of each output.
    histograms: tuple[tuple[int, ...], ...] = ()
    notes: list[str] = field(default_factory=list)


class Trial:
    """With ``lenient``, the new side is free wherever the old one gives NaN or infinity.

    ``usual_sizes`` is each output's RMS on ordinary values. An error that would vanish in the
    rounding of those is no fault in a tiny result either: ``2 * sigmoid(2 * x) - 1`` is a tanh.
    """

    def __init__(
        self,
        sides: Sides,
        values: Sequence[Any],
        device: torch.device,
        probe: Probe | None = None,
        *,
        lenient: bool = False,
        usual_sizes: Sequence[float] = (),
    ) -> None:
        self._sides, self._values, self._device, self._probe = sides, values, device, probe
        self._lenient = lenient or probe is not None
        self._asks = (probe or probes.FRESH).asks
        self._usual_sizes = dict(enumerate(usual_sizes))
        self._wide = Float64(device)
        self._finding = Finding()
        self._lossy = sides.site.accuracy == "lossy"

    def judge(self) -> Finding:
        finding = self._finding
        try:
            self._truths = [Truth(value) for value in self._run(self._wide, self._sides.old)]
            finding.fault = self._first_fault()
        except NodeError as error:
            finding.notes.append(f"the old side cannot run: {error}")
            return finding
        finding.evidence = any(truth.count for truth in self._truths)
        finding.sizes = tuple(truth.rms for truth in self._truths)
        finding.notes += [
            f"{name} did not run in float64 ({why}), so only errors above its rounding can be seen"
            for name, why in self._wide.narrow.items()
        ]
        finding.notes += [
            f"{name} has no reference, so it was itself run in float64"
            for name in sorted(self._wide.opaque)
        ]
        return finding

    def _first_fault(self) -> Fault | None:
        try:
            # Both are asked, so that a wrong function has its error figures too.
            computation = self._computed_well()
            return self._same_function() or computation
        except NodeError as error:
            if error.node in self._sides.old.nodes:
                raise
            self._run(Runner(self._device), self._sides.old)  # It may refuse these values too.
            return Fault("computation", f"the new side fails: {error}")

    # ----------------------------------------------------------------------------- running

    def _run(self, runner: Runner, side: Side, arguments: Sequence[Any] | None = None) -> list[Any]:
        arguments = side.arguments(self._values) if arguments is None else arguments
        with same_random_state(self._device) if side.random else contextlib.nullcontext():
            results = runner.run(side.graph_module, arguments)
        return list(on_device(pytree.tree_leaves(results), self._device))

    @cached_property
    def _old(self) -> list[Any]:
        return self._run(Runner(self._device), self._sides.old)

    @cached_property
    def _meant(self) -> list[Any]:
        return self._run(self._wide, self._sides.meant)

    def _sensitivity(self, shake: Callable[[Any, int], Any]) -> list[Distance]:
        """How far the truth moves when the inputs are moved by a rounding."""
        side = self._sides.old
        arguments = [
            value if node.name in self._sides.step.before.constants else shake(value, seed)
            for seed, (node, value) in enumerate(
                zip(self._sides.needs, side.arguments(self._values), strict=False)
            )
        ]
        moved = self._run(Float64(self._device), side, arguments)
        return [
            truth.distance(value) if _same_shape(truth, value) else Distance()
            for truth, value in zip(self._truths, moved, strict=True)
        ]

    # -------------------------------------------------------------------- the same function?

    def _same_function(self) -> Fault | None:
        worst = 0.0
        for index, (truth, meant) in enumerate(zip(self._truths, self._meant, strict=True)):
            if self._wide.narrow or not _same_shape(truth, meant):
                return None  # The other question has the answer.
            if misplaced := truth.misplaced(meant, lenient=True):
                return self._fault("function", index, f"in float64 it gives {misplaced}")
            if self._lossy or "function" not in self._asks:
                continue
            error = truth.distance(meant).l2
            self._finding.function_error = worst = max(worst, error)
            limit = _SAME_FUNCTION_IF_OPAQUE if self._wide.opaque else SAME_FUNCTION
            if error > limit and error > (limit := limit + self._constants_explain[index]):
                reason = (
                    f"in float64 the two sides differ by {error:.1e}, where {limit:.0e} is "
                    f"allowed; {truth.worst_place(meant)}"
                )
                return self._fault("function", index, reason, Distance(limit, math.inf), error)
        return None

    @cached_property
    def _constants_explain(self) -> list[float]:
        """The effect of literals rounded to float32, and of new weights rounded to their dtype."""
        moved = self._sensitivity(lambda x, seed: probes.shaken(x, seed, like=torch.float32))
        side = self._sides.meant
        shaker = _ShakenWeights(self._device, [side.sources[index] for index in side.rounded])
        stored = shaker.shaken(self._run(shaker, side))
        return [
            8 * inputs.l2 + _FACTOR * Truth(meant).distance(value).l2
            for inputs, meant, value in zip(moved, self._meant, stored, strict=True)
        ]

    # ----------------------------------------------------------------------- computed well?

    def _computed_well(self) -> Fault | None:
        activations = [
            (node, value, value.clone())
            for node, value in zip(self._sides.needs, self._values, strict=True)
            if isinstance(value, Tensor) and node.name not in self._sides.step.before.constants
        ]
        # First, or memory that a kernel leaves unwritten might hold the old side's right answer.
        new = self._run(Runner(self._device), self._sides.new)
        for node, value, saved in activations:
            if not identical(value, saved):
                value.copy_(saved)
                return Fault("computation", f"it overwrites its input {node.name}")
        del activations
        for index, (was, now) in enumerate(zip(self._old, new, strict=True)):
            if isinstance(was, Tensor) and nodes.type_of(was) != nodes.type_of(now):
                reason = f"it gives {nodes.describe(now)} in place of {nodes.describe(was)}"
                return self._fault("computation", index, reason)
        faults = [self._output_fault(index, value) for index, value in enumerate(new)]
        return next(filter(None, faults), None)

    def _output_fault(self, index: int, new: Any) -> Fault | None:
        truth, old, finding = self._truths[index], self._old[index], self._finding
        if not _same_shape(truth, old):  # A size that depends on data, and so on rounding.
            truth = self._truths[index] = Truth(old)
        elif self._lenient and not largest(as_real(old)) < math.inf:
            # Where the old side overflows, even its float64 value may be short of digits.
            defined = truth.values.where(as_real(old).isfinite(), math.nan)
            truth = self._truths[index] = Truth(defined)
        error, baseline = truth.distance(new), truth.distance(old)
        if truth.count and (finding.error is None or error.l2 > finding.error):
            finding.error, finding.baseline = error.l2, baseline.l2
            if self._probe is None:
                finding.histograms = truth.histogram(old), truth.histogram(new)

        def fault(reason: str, limit: Distance | None = None) -> Fault:
            return self._fault("computation", index, reason, limit, error.l2 if limit else math.inf)

        if "overflow" in self._asks and (
            misplaced := truth.misplaced(new, old, lenient=self._lenient)
        ):
            return fault(f"it gives {misplaced}")
        if "rounding" not in self._asks or not truth.count:
            return None
        if self._must_be_identical(index, new):
            place = Truth(old).worst_place(new)
            reason = f"it is declared exact but gives {place}. Declare accuracy='rounding'"
            return fault(reason, Distance())
        is_long = getattr(old, "dtype", None) == torch.int64
        if is_long and not (self._lossy or error.worst or baseline.worst or identical(old, new)):
            return fault("its integers differ in digits that float64 does not hold")
        if self._lossy:
            budget = self._sides.site.budget_db
            if self._probe is None and decibels(error.l2) < budget:
                reason = f"its SQNR is {decibels(error.l2):.1f} dB, under the budget of {budget:g}"
                return fault(reason, Distance(10 ** (-budget / 20), math.inf))
            if self._probe not in (None, probes.FRESH) or self._wide.narrow:
                return None
            baseline |= truth.distance(self._meant[index])

        limit = self._limit(index, baseline)
        if error.l2 > limit.l2 or error.worst > limit.worst:
            limit = self._limit(index, baseline | self._rounding_explains[index], careful=True)
        if error.l2 > limit.l2:
            was = "its own loss in float64" if self._lossy else "the old side's"
            reason = (
                f"its error against float64 is {error.l2:.1e}, where {was} is {baseline.l2:.1e} "
                f"and {limit.l2:.1e} is allowed; {truth.worst_place(new)}"
            )
            return fault(reason, limit)
        if error.worst > limit.worst:
            reason = f"it gives {truth.worst_place(new)}, where {limit.worst:.1e} off is allowed"
            return fault(reason, limit)
        return None

    def _must_be_identical(self, index: int, new: Any) -> bool:
        sides, old = self._sides, self._old[index]
        if sides.site.accuracy != "exact" or identical(old, new):
            return False
        if not Truth(old).distance(new).worst:
            return False  # They differ only where NaN and infinity have been judged already.
        if sides.new.rounded and sides.step.before.device != self._device:
            return False  # The new weights were computed by another device's operators.
        return identical(old, self._run(Runner(self._device), sides.old)[index])

    @cached_property
    def _rounding_explains(self) -> list[Distance]:
        slack = self._probe.slack if self._probe else 1.0
        return self._sensitivity(lambda x, seed: probes.shaken(x, seed, slack=slack))

    def _limit(self, index: int, baseline: Distance, *, careful: bool = False) -> Distance:
        truth, slack = self._truths[index], self._probe.slack if self._probe else 1.0
        size = self._usual_sizes.get(index, 0.0)
        usual = baseline | _one_rounding(truth, self._old[index], size / slack * (truth.rms < size))
        one_kernel = self._sides.new.rounds_once and not self._lossy
        factor = _FACTOR_FOR_ONE_KERNEL if one_kernel else _FACTOR
        if careful and truth.norm:
            # Where a few elements carry the norm, luck decides more of it.
            ordinary = truth.values.where(truth.values.abs() <= truth.peak, 0.0)
            factor += 6 * (torch.linalg.vector_norm(ordinary, 4).item() / truth.norm) ** 2
        return Distance(slack * factor * usual.l2, slack * _FACTOR_FOR_WORST * usual.worst)

    def _fault(
        self,
        question: Question,
        index: int,
        reason: str,
        limit: Distance | None = None,
        error: float = math.inf,
    ) -> Fault:
        which = f"output {index}: " if len(self._truths) > 1 else ""
        return Fault(question, which + reason, index, limit, error)


class _ShakenWeights(Float64):
    """Moves ``weights`` and the graph's own constants by a rounding, each only as it is read."""

    def __init__(self, device: torch.device, weights: Sequence[Any]) -> None:
        super().__init__(device)
        self._seeds = {id(weight): seed for seed, weight in enumerate(weights)}

    def shaken(self, values: Any) -> Any:
        return map_aggregate(
            values, lambda x: probes.shaken(x, self._seeds[id(x)]) if id(x) in self._seeds else x
        )

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return super().call(node, *self.shaken((args, kwargs)))

    def _attribute(self, node: Node) -> Any:
        return probes.shaken(super()._attribute(node), 0)


def _same_shape(truth: Truth, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return truth.values.dim() == 0
    return truth.values.shape == (*value.shape, *[2] * value.is_complex())


def _one_rounding(truth: Truth, like: Any, least_size: float) -> Distance:
    """What storing the truth in the output's dtype may cost, even if the old side was lucky."""
    dtype = like.dtype if isinstance(like, Tensor) else torch.int64
    norm = truth.norm or 1.0
    if dtype == torch.int8 or (dtype.is_floating_point and dtype.itemsize == 1):
        # The truth is in codes already; a tie may fall the other way now and then.
        step = 1.0 if dtype == torch.int8 else torch.finfo(dtype).eps * truth.peak
        return Distance(step / 2 / norm, step / 4)
    if not (dtype.is_floating_point or dtype.is_complex):
        return Distance()
    info = torch.finfo(dtype)
    relative = probes.rounding_of(dtype) * (1 if dtype.itemsize == 2 else _FLOAT32_ROUNDINGS)
    underflow = info.smallest_normal * (info.eps if dtype == torch.float16 else 1.0)
    absolute = max(underflow, relative * least_size)
    return Distance(
        relative + absolute * math.sqrt(truth.count) / norm, relative * truth.peak + absolute
    )
