"""The two questions at one site, for one set of values.

Is it the same function? Both sides run in float64 and must agree. Is it computed well? The new
side runs as it is, and its error against float64 is held to the old side's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.runtime.running import NodeError, Runner
from fxsurgery.verify import probes
from fxsurgery.verify.bounds import Guarded
from fxsurgery.verify.compare import (
    Distance,
    Truth,
    as_real,
    decibels,
    identical,
    largest,
    rounding_of,
)
from fxsurgery.verify.elements import Elements, Stray, coarsest
from fxsurgery.verify.finding import Fault, Finding, Question
from fxsurgery.verify.float64 import Float64
from fxsurgery.verify.noise import ROUNDINGS, PerturbedWeights, perturbed
from fxsurgery.verify.probes import Probe
from fxsurgery.verify.sides import Side, Sides
from fxsurgery.verify.survey import Survey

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
# A lossy site's budget was set for real inputs.
_SPARE_DB = 6.0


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
        self._asks = (probe or probes.MADE_UP).asks
        self._on_ties = probe in (probes.TIES, probes.THRESHOLDS)
        self._own = sides.in_own_dtypes(values) if self._on_ties else values
        self._stored = sides.new.stored()  # Or each run might make them again.
        self._usual_sizes = dict(enumerate(usual_sizes))
        self.survey = Survey(device)
        self._finding = Finding()
        self._differences: dict[int, Distance] = {}
        self._errors: dict[int, tuple[Distance, Distance]] = {}  # The new side's and the old one's.
        self._lossy = sides.site.accuracy == "lossy"

    def judge(self) -> Finding:
        finding = self._finding
        try:
            self._truths = [Truth(value) for value in self._run(self.survey, self._sides.old)]
            finding.fault = self._first_fault()
        except NodeError as error:
            finding.ran = False
            finding.notes.append(f"the old side cannot run: {error}")
            return finding
        finding.evidence = any(truth.count for truth in self._truths)
        finding.sizes = tuple(truth.rms for truth in self._truths)
        finding.notes += [
            f"{name} did not run in float64 ({why}), so only errors above its rounding can be seen"
            for name, why in self.survey.narrow.items()
        ]
        finding.notes += [
            f"{name} has no reference, so it was itself run in float64"
            for name in sorted(self.survey.opaque)
        ]
        return finding

    def _first_fault(self) -> Fault | None:
        try:
            # Both are asked, so that a wrong function has its error figures too.
            computation = self._computed_well()
            return self._same_function() or computation or self._first_stray()
        except NodeError as error:
            if error.node in self._sides.old.nodes:
                raise
            self._as_it_is(self._sides.old)  # It may refuse these values too.
            return Fault("computation", f"the new side fails: {error}")

    # ----------------------------------------------------------------------------- running

    def _run(self, runner: Runner, side: Side) -> list[Any]:
        return side.run(runner, side.arguments(self._values))

    def _as_it_is(self, side: Side) -> list[Any]:
        return side.run(Guarded(self._device), side.arguments(self._own))

    @cached_property
    def _old(self) -> list[Any]:
        return self._as_it_is(self._sides.old)

    @cached_property
    def _unfolded(self) -> list[Any]:
        return self._run(self.survey, self._sides.unfolded)

    def _sensitivity(self, shake: Callable[[Any, int], Any]) -> list[Distance]:
        """How far the truth moves when the inputs are moved by a rounding."""
        side = self._sides.old
        arguments = [
            value if node.name in self._sides.step.before.constants else shake(value, seed)
            for seed, (node, value) in enumerate(
                zip(self._sides.needs, side.arguments(self._values), strict=False)
            )
        ]
        moved = side.run(Float64(self._device), arguments)
        return [
            truth.distance(value) if truth.has_shape_of(value) else Distance()
            for truth, value in zip(self._truths, moved, strict=True)
        ]

    # -------------------------------------------------------------------- the same function?

    def _same_function(self) -> Fault | None:
        worst = 0.0
        for index, (truth, unfolded) in enumerate(zip(self._truths, self._unfolded, strict=True)):
            if self.survey.narrow or not truth.has_shape_of(unfolded):
                return None  # The other question has the answer.
            if misplaced := truth.misplaced(unfolded, lenient=True):
                return self._fault("function", index, f"in float64 it gives {misplaced}")
            if self._lossy or "function" not in self._asks:
                continue
            self._differences[index] = truth.distance(unfolded)
            error = self._differences[index].l2
            self._finding.function_error = worst = max(worst, error)
            limit = self._function_limit
            if error > limit and error > (limit := limit + self._constants_explain[index]):
                reason = (
                    f"in float64 the two sides differ by {error:.1e}, where {limit:.0e} is "
                    f"allowed; {truth.worst_place(unfolded)}"
                )
                return self._fault("function", index, reason, Distance(limit, math.inf), error)
        return None

    @property
    def _function_limit(self) -> float:
        return _SAME_FUNCTION_IF_OPAQUE if self.survey.opaque else SAME_FUNCTION

    @cached_property
    def _constants_explain(self) -> list[float]:
        """The effect of literals rounded to float32, and of new weights rounded to their dtype."""
        moved = self._sensitivity(lambda x, seed: perturbed(x, seed, like=torch.float32))
        side = self._sides.unfolded
        perturber = PerturbedWeights(self._device, side.stored())
        stored = perturber.perturbed(self._run(perturber, side))
        return [
            8 * inputs.l2 + _FACTOR * Truth(unfolded).distance(value).l2
            for inputs, unfolded, value in zip(moved, self._unfolded, stored, strict=True)
        ]

    # ----------------------------------------------------------------------- computed well?

    def _computed_well(self) -> Fault | None:
        activations = [
            (node, value, value.clone())
            for node, value in zip(self._sides.needs, self._own, strict=True)
            if isinstance(value, Tensor) and node.name not in self._sides.step.before.constants
        ]
        # First, or memory that a kernel leaves unwritten might hold the old side's right answer.
        new = self._new = self._as_it_is(self._sides.new)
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
        if not truth.has_shape_of(old):  # A size that depends on data, and so on rounding.
            truth = self._truths[index] = Truth(old)
        elif self._lenient and not largest(as_real(old)) < math.inf:
            # Where the old side overflows, even its float64 value may be short of digits.
            defined = truth.values.where(as_real(old).isfinite(), math.nan)
            truth = self._truths[index] = Truth(defined)
        error, baseline = truth.distance(new), truth.distance(old)
        self._errors[index] = error, baseline
        if truth.count and (finding.error is None or error.l2 > finding.error):
            finding.error, finding.baseline = error.l2, baseline.l2
            if self._probe is None:
                finding.histograms = truth.histogram(old), truth.histogram(new)

        def fault(reason: str, limit: Distance | None = None) -> Fault:
            return self._fault("computation", index, reason, limit, error.l2 if limit else math.inf)

        if "overflow" in self._asks and (
            misplaced := truth.misplaced(new, old, lenient=self._lenient)
        ):
            if self._probe is None:
                finding.error = math.inf
            return fault(f"it gives {misplaced}")
        if not ("rounding" in self._asks or self._on_ties) or not truth.count:
            return None
        if self._must_be_identical(index, new):
            place = Truth(old).worst_place(new)
            reason = f"it is declared exact but gives {place}. Declare accuracy='rounding'"
            return fault(reason, Distance())
        is_long = getattr(old, "dtype", None) == torch.int64
        if is_long and not (self._lossy or error.worst or baseline.worst or identical(old, new)):
            return fault("its integers differ in digits that float64 does not hold")
        if self._on_ties:
            return None
        if self._lossy:
            if "budget" in self._asks and (overdraft := self._over_budget(index, new, error)):
                return overdraft
            if self._probe not in (None, probes.FRESH, probes.MADE_UP) or self.survey.narrow:
                return None
            if self._sides.is_fitted:  # The loss is in the weights, and no excuse for a kernel.
                truth = Truth(self._unfolded[index])
                error = truth.distance(new)
            else:
                baseline |= truth.distance(self._unfolded[index])

        limit = self._limit(index, baseline)
        if error.l2 > limit.l2 or error.worst > limit.worst:
            limit = self._limit(index, baseline | self._rounding_explains[index], careful=True)
        if error.l2 > limit.l2:
            own = self._lossy and not self._sides.is_fitted
            was = "its own loss in float64" if own else "the old side's"
            reason = (
                f"its error against float64 is {error.l2:.1e}, where {was} is {baseline.l2:.1e} "
                f"and {limit.l2:.1e} is allowed; {truth.worst_place(new)}"
            )
            return fault(reason, limit)
        if error.worst > limit.worst:
            reason = f"it gives {truth.worst_place(new)}, where {limit.worst:.1e} off is allowed"
            return fault(reason, limit)
        return None

    def _over_budget(self, index: int, new: Any, error: Distance) -> Fault | None:
        truth, budget = self._truths[index], self._sides.site.budget_db
        rest, least = truth.without_fills(), budget - _SPARE_DB * (self._probe is not None)
        loss = error.l2 if rest is truth or not rest.norm else max(error.l2, rest.distance(new).l2)
        if decibels(loss) >= least:
            return None
        where = " without its largest values" * (loss > error.l2)
        reason = f"its SQNR{where} is {decibels(loss):.1f} dB, under the budget of {budget:g}"
        limit = 10 ** (-least / 20) * error.l2 / loss
        return self._fault("computation", index, reason, Distance(limit, math.inf), loss)

    def _must_be_identical(self, index: int, new: Any) -> bool:
        sides, old = self._sides, self._old[index]
        if sides.site.accuracy != "exact" or identical(old, new):
            return False
        if not Truth(old).distance(new).worst:
            return False  # They differ only where NaN and infinity have been judged already.
        if sides.new.rounded and sides.step.before.device != self._device:
            return False  # The new weights were computed by another device's operators.
        return identical(old, self._as_it_is(sides.old)[index])

    @cached_property
    def _rounding_explains(self) -> list[Distance]:
        slack = self._probe.slack if self._probe else 1.0
        return self._sensitivity(lambda x, seed: perturbed(x, seed, slack=slack))

    def _limit(self, index: int, baseline: Distance, *, careful: bool = False) -> Distance:
        truth, slack = self._truths[index], self._probe.slack if self._probe else 1.0
        size = self._usual_sizes.get(index, 0.0)
        usual = baseline | _one_rounding(truth, self._old[index], size / slack * (truth.rms < size))
        one_kernel = self._sides.new.rounds_once and not self._lossy
        factor = _FACTOR_FOR_ONE_KERNEL if one_kernel else _FACTOR
        if careful and truth.norm:
            # Where a few elements carry the norm, luck decides more of it.
            ordinary = truth.values.where(truth.values.abs() <= truth.max_abs, 0.0)
            factor += 6 * (torch.linalg.vector_norm(ordinary, 4).item() / truth.norm) ** 2
        return Distance(slack * factor * usual.l2, slack * _FACTOR_FOR_WORST * usual.worst)

    # ------------------------------------------------------- both again, element by element

    def _first_stray(self) -> Fault | None:
        if self._lossy or self._sides.old.random or self._sides.new.random:
            return None
        return next(filter(None, map(self._stray, range(len(self._truths)))), None)

    def _stray(self, index: int) -> Fault | None:
        truth, unfolded = self._truths[index], self._unfolded[index]
        old, new = self._old[index], self._new[index]
        if not truth.count or self.survey.narrow or not truth.has_shape_of(unfolded):
            return None
        elements = Elements(
            self._sides,
            truth,
            self._device,
            lambda runner, side: self._run(runner, side)[index],
            self._on_ties,
        )

        def fault(question: Question, how: str, value: Any, stray: Stray) -> Fault:
            reason = (
                f"{how} {truth.place(value, stray.flat)}, where {stray.allowed:.1e} off is allowed"
            )
            return replace(self._fault(question, index, reason), stray=stray)

        difference = self._differences.get(index)
        may_differ = difference is None or difference.worst > elements.float64_noise(truth)
        if "function by element" in self._asks and may_differ:
            # A tie that only float64 breaks, as between 0.3 and its float32, never shows.
            seen = (as_real(new) - as_real(old)).abs() if self._on_ties else None
            limit, opaque = self._function_limit, bool(self.survey.opaque)
            if stray := elements.other_function(unfolded, limit, opaque=opaque, seen=seen):
                return fault("function", "in float64 it gives", unfolded, stray)

        error, baseline = self._errors[index]
        is_codes = isinstance(new, Tensor) and new.itemsize == 1 and new.dtype != torch.bool
        if "rounding by element" not in self._asks or not error.worst:
            return None
        if is_codes and not self._on_ties:
            return None  # Their scale is one for all, so the norm has judged them.
        dtype = coarsest(self._sides.old)
        unit = max(_usual_rounding(dtype), baseline.l2 if not self._on_ties else 0.0)
        others = []
        if self._probe is probes.THRESHOLDS and dtype.itemsize == 2:
            # A kernel compares in float32, where a rounded threshold is one no more.
            side = self._sides.old
            others.append(side.run(Float64(self._device), side.arguments(self._own))[index])
        least = ROUNDINGS * _underflow(getattr(new, "dtype", torch.int64))
        stray = elements.badly_computed(new, old, unfolded, unit, least, *others)
        return fault("computation", "it gives", new, stray) if stray else None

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


def _usual_rounding(dtype: torch.dtype) -> float:
    return rounding_of(dtype) * (1 if dtype.itemsize == 2 else _FLOAT32_ROUNDINGS)


def _underflow(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    info = torch.finfo(dtype)
    return info.smallest_normal * (info.eps if dtype == torch.float16 else 1.0)


def _one_rounding(truth: Truth, like: Any, least_size: float) -> Distance:
    """What storing the truth in the output's dtype may cost, even if the old side was lucky."""
    dtype = like.dtype if isinstance(like, Tensor) else torch.int64
    norm = truth.norm or 1.0
    if dtype == torch.int8 or (dtype.is_floating_point and dtype.itemsize == 1):
        # The truth is in codes already; a tie may fall the other way now and then.
        step = 1.0 if dtype == torch.int8 else torch.finfo(dtype).eps * truth.max_abs
        return Distance(step / 2 / norm, step / 4)
    if not (dtype.is_floating_point or dtype.is_complex):
        return Distance()
    relative = _usual_rounding(dtype)
    absolute = max(_underflow(dtype), relative * least_size)
    return Distance(
        relative + absolute * math.sqrt(truth.count) / norm, relative * truth.max_abs + absolute
    )
