"""Choose a precision for each site, so that the whole model stays within a budget.

Gradients put all possible choices in one order, from the least loss for each byte or operation
gained. How far to go along it is then found by fitting some plans and measuring them.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from fxsurgery import passes
from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.stored import fetched, streaming
from fxsurgery.ops.few_rows import MOST_ROWS
from fxsurgery.optimize import loss
from fxsurgery.optimize.plans import Plan, Plans
from fxsurgery.optimize.sensitivity import Row, batches_by_entry, rows_of, weights_read
from fxsurgery.optimize.site_losses import Metric, loss_in
from fxsurgery.rewrite import Site, Step
from fxsurgery.rewrite.step import spares_of
from fxsurgery.verify.budget import Budget, loss_text

Goal = Literal["speed", "size"]
MakeStep = Callable[..., Step]  # (bundle, pass, entry, at=sites)
Batches = Mapping[str, Sequence[Inputs]]

_HELD_OUT_SHARE = 0.25
# The held-out batches steer the search, and other inputs will differ from them.
_USABLE_SHARE = 0.8
# Calibration fits their kind of input too. SmolLM2 then lost 2.6 times as much on other English.
_USABLE_SHARE_IF_CALIBRATED = 1 / 3
_CLOSE_ENOUGH = 0.7
_CALIBRATION_GAIN = 0.6  # A first guess, which each measurement replaces.
_ROUNDS, _MOST_ROUNDS = 3, 8
_SPARE_DB = 3.0


class _Choice(NamedTuple):
    """Lowers weights that go together to the format ``to``. The figures are beyond the last."""

    keys: tuple[str, ...]
    to: str
    loss: float
    bytes_saved: int


class PrecisionSearch:
    """``captured`` is what losses are measured against."""

    def __init__(
        self, captured: Bundle, inputs: Any, budget: Budget, goal: Goal, device: torch.device
    ) -> None:
        budget.check_applies_to(captured)
        self._captured, self._budget, self._goal, self._device = captured, budget, goal, device
        self._metric: Metric = "squared error" if budget.max_kl is None else "KL"
        self._batches = batches_by_entry(captured, inputs)
        self.held_out, self._fitting = dict[str, Any](), dict[str, Any]()
        for entry, calls in self._batches.items():
            count = math.ceil(_HELD_OUT_SHARE * len(calls))
            self._fitting[entry], self.held_out[entry] = calls[:-count], calls[-count:]
        self.plans: Plans | None = None

    def check_has_room(self, bundle: Bundle) -> None:
        if any(program is not self._captured[entry] for entry, program in bundle.items()):
            figures = loss.compared(self._captured, bundle, self.held_out, self._device, "batch")
            if overdraft := self._budget.overdraft(figures):
                raise SurgeryError(
                    f"The steps so far are over the budget already: {overdraft}. Undo the lossy "
                    "ones, or allow more."
                )

    def search(self, bundle: Bundle, make_step: MakeStep) -> tuple[tuple[Step, ...], str]:
        """The steps of the best plan within the budget; or of the mildest, and an objection."""
        trials = [make_step(bundle, passes.quantize_weights(to="int8"))]
        by_activations = self._goal == "speed" and not self._is_bound_by_memory(bundle, trials[0])
        with streaming(spares_of(trials), release=True):
            if by_activations:
                trials = [make_step(bundle, passes.quantize_fp8)]
            else:
                trials.append(make_step(bundle, passes.quantize_weights(to="int4")))
        ranking = {e: self._fitting[e] or self.held_out[e] for e in self._batches}
        with streaming(spares_of(trials), release=True):
            rows = rows_of(trials, ranking, self._metric, self._device)
        formats = ["fp8"] if by_activations else ["int8", "int4"]
        choices = self._in_order(bundle, dict(zip(formats, rows, strict=True)))
        matches = {site.match: _keys(bundle, site) for site in trials[0].sites}
        del trials, rows  # They hold a copy of each weight in each format.
        calibration = {entry: calls for entry, calls in self._fitting.items() if calls}

        def steps_for(count: int) -> tuple[Step, ...]:
            plan = {key: choice.to for choice in choices[:count] for key in choice.keys}
            if not by_activations:
                action = passes.quantize_weights(to=plan, calibration=calibration or None)
                return (make_step(bundle, action),)
            at = [match for match, keys in matches.items() if plan.keys() & keys]
            first = make_step(bundle, passes.quantize_fp8, at=at)
            second = make_step(first.applied_to(bundle), passes.fuse_quant)
            return (first, second) if second.matches else (first,)

        if not choices:
            return (), ""
        if by_activations or not calibration:
            return self._along(bundle, choices, steps_for, 1.0, _USABLE_SHARE)
        return self._along(
            bundle, choices, steps_for, _CALIBRATION_GAIN, _USABLE_SHARE_IF_CALIBRATED
        )

    def _along(
        self,
        bundle: Bundle,
        choices: Sequence[_Choice],
        steps_for: Callable[[int], tuple[Step, ...]],
        factor: float,
        share: float,
    ) -> tuple[tuple[Step, ...], str]:
        """``factor`` is the measured loss over the estimated one. ``share`` is of the budget."""
        estimates = [0.0, *itertools.accumulate(choice.loss for choice in choices)]
        most, tried = self._most_loss(), dict[int, Plan]()
        within, over, best, objection = 0, len(choices) + 1, tuple[Step, ...](), ""
        steps = best
        while within + 1 < over and len(tried) < (_ROUNDS if within else _MOST_ROUNDS):
            aim = (1 + _CLOSE_ENOUGH) / 2 * share * most / max(factor, 1e-9)
            count = min(max(bisect.bisect(estimates, aim) - 1, within + 1), over - 1)
            if not within and len(tried) >= _ROUNDS:  # The estimates mislead.
                count = max(min(count, over // 2), 1)
            with streaming(spares_of((*best, *steps)), release=True):
                steps = steps_for(count)
            after = after_steps(steps, bundle)
            figures = loss.compared(self._captured, after, self.held_out, self._device, "batch")
            measured = max(loss_in(each, self._metric) for each in figures)
            tried[count] = Plan(_mix(steps[0]), after.weight_bytes, measured)
            factor = min(measured / max(estimates[count], 1e-30), 1e9)
            problem = self._budget.scaled(share).overdraft(figures)
            if problem:
                over = count
                best, objection = (best, "") if within else (steps, loss_text(figures))
            else:
                within, best, objection = count, steps, ""
                if measured >= _CLOSE_ENOUGH * share * most:
                    break
        scale = tried[within].loss / max(estimates[within], 1e-30) if within else factor
        saved = itertools.accumulate((choice.bytes_saved for choice in choices), initial=0)
        size = bundle.weight_bytes
        curve = [(size - less, scale * each) for less, each in zip(saved, estimates, strict=True)]
        plans = [plan._replace(chosen=count == within) for count, plan in tried.items()]
        self.plans = Plans(plans, curve, self._metric, most)
        return best, objection and f"even so {objection}, too near the budget or over it"

    def _most_loss(self) -> float:
        budget = self._budget
        return 10 ** (-(budget.min_sqnr_db or 0) / 10) if budget.max_kl is None else budget.max_kl

    def _is_bound_by_memory(self, bundle: Bundle, trial: Step) -> bool:
        """Smaller weights speed up a few rows. Many rows need faster arithmetic, which FP8 has."""
        results = (nodes.value_of(site.before.outputs[0]) for site in trial.sites)
        rows = (math.prod(shims.example_size(n) or 1 for n in x.shape[:-1]) for x in results)
        return bundle.generates or max(rows, default=0) <= MOST_ROWS

    def _in_order(self, bundle: Bundle, rows: Mapping[str, Sequence[Row]]) -> list[_Choice]:
        """``rows`` has the formats from the finest to the coarsest."""
        together = _units(bundle, next(iter(rows.values())))
        totals: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for to, own in rows.items():
            for row in own:
                if read := _keys(bundle, row.site):
                    totals[together[read[0]]][to].append(row)
        ranked: list[tuple[float, _Choice]] = []
        for keys, by_format in totals.items():
            lost, gained, saved, price = 0.0, 0, 0, 0.0
            for to, own in by_format.items():
                if any(not row.sqnr_db >= row.site.budget_db + _SPARE_DB for row in own):
                    break  # It would not verify.
                losing, saving = sum(row.loss for row in own), sum(row.bytes_saved for row in own)
                gaining = saving if self._goal == "size" else sum(row.bytes_unread for row in own)
                if gaining > gained and math.isfinite(losing):
                    more = max(losing - lost, 0.0)
                    price = max(price, more / (gaining - gained))
                    ranked.append((price, _Choice(keys, to, more, saving - saved)))
                    lost, gained, saved = losing, gaining, saving
        return [choice for _, choice in sorted(ranked, key=lambda each: each[0])]

    def verdict(self, final: Bundle) -> tuple[str, str]:
        """The loss on the held-out batches in words, and any overdraft on any batch."""
        held_out, fitted = (
            loss.compared(self._captured, final, batches, self._device, label)
            for batches, label in ((self.held_out, "held-out batch"), (self._fitting, "batch"))
        )
        count = max(map(len, self.held_out.values()))
        where = f"on the worst of {count} held-out batches" if count > 1 else "on a held-out batch"
        if not fitted:
            where = "on the only batch, which also ranked the sites (inputs= takes a list),"
        return f"{where} {loss_text(held_out)}", self._budget.overdraft([*held_out, *fitted])


def _keys(bundle: Bundle, site: Site) -> list[str]:
    """Of the matrices that a site reads."""
    assert site.match is not None
    varying = [node for node in site.before.inputs if not site.match._reader.is_constant(node)]
    read = weights_read(bundle[site.entry], site.before.outputs, varying)
    return [key for key, weight in read.items() if fetched(weight).dim() > 1]


def _units(bundle: Bundle, rows: Sequence[Row]) -> dict[str, tuple[str, ...]]:
    """For each weight, those that get its precision. Projections of one input stay mergeable."""
    groups: dict[Any, set[Any]] = {}
    for row in rows:
        site, reader = row.site, row.match._reader
        inputs = tuple(node for node in site.before.inputs if not reader.is_constant(node))
        members = [*_keys(bundle, site), (inputs, site.module.rpartition(".")[0])]
        joined = set(members).union(*(groups.get(each, ()) for each in members))
        groups.update(dict.fromkeys(joined, joined))
    return {
        key: tuple(sorted(each for each in group if isinstance(each, str)))
        for key, group in groups.items()
    }


def after_steps(steps: Sequence[Step], bundle: Bundle) -> Bundle:
    for step in steps:
        bundle = step.applied_to(bundle)
    return bundle


def _mix(step: Step) -> str:
    counts = Counter(m.rule.name.rpartition("_")[2] for m in step.parts[0].matches)
    return ", ".join(f"{count} {to}" for to, count in sorted(counts.items()))
