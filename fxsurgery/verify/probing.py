"""Choose the probes for one site, and run them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.runtime.running import NodeError
from fxsurgery.verify import edge_cases, nan_inputs, probes, slices
from fxsurgery.verify.activations import Activations, Free, is_an_input
from fxsurgery.verify.finding import Finding
from fxsurgery.verify.judge import Trial
from fxsurgery.verify.probes import Draw, Probe
from fxsurgery.verify.sides import Sides
from fxsurgery.verify.survey import Survey, Wrapping

Probed = tuple[Probe, Draw, Finding]

_INTEGER_BITS = (62, 57, 40, 31, 26, 20, 15, 12)  # Of these the most at which the old side holds.
_ORDER_OF_TIES_IS_OPEN = ("topk", "sort", "argsort", "kthvalue", "mode", "median", "nanmedian")


class Prober:
    """Probes the sites of one step. Of sites of one form, the later get what weights can sway."""

    def __init__(self, activations: Activations, device: torch.device) -> None:
        self._activations, self._device = activations, device
        self._cuts: dict[Hashable, tuple[slices.Cut, ...]] = {}
        self._seen: set[Hashable] = set()
        self._notes: dict[Hashable, list[str]] = {}  # For each form that has passed.

    def findings(
        self, sides: Sides, values: Sequence[Any], real: Finding, survey: Survey
    ) -> Iterator[Probed]:
        """Ends with the first fault, if there is one."""
        free = self._activations.free(sides, values)
        form = (sides.form, *free.items())
        # What probes leave alone: weights, above all.
        held = tuple(n for i, n in enumerate(sides.needs) if i not in free and nodes.is_tensor(n))
        is_new = (form, held) not in self._seen or bool(sides.new.rounded)
        self._seen.add((form, held))
        if real.evidence and form in self._notes:
            if is_new:
                yield from self._again(form, sides, values, free, survey)
            if self._notes[form]:
                yield probes.NAN, list, Finding(notes=self._notes[form])
            return
        for probed in self._tried(sides, values, self._chosen(sides, values, free, survey)):
            yield probed
            if probed[2].fault:
                return
        notes: list[str] = []
        for probed in self._with_nan(sides, values, free):
            yield probed
            notes += probed[2].notes
            if probed[2].fault:
                return
        self._notes[form] = notes

    def _again(
        self, form: Hashable, sides: Sides, values: Sequence[Any], free: Free, survey: Survey
    ) -> Iterator[Probed]:
        if form not in self._cuts:
            self._cuts[form] = slices.cuts_for(sides, values, self._device)
        chosen = list(self._chosen(sides, values, free, survey, again=True))
        if cuts := self._cuts[form]:
            found = []
            for probed in self._tried(sides, slices.sliced(sides, values, cuts), iter(chosen)):
                found.append(probed)
                if probed[2].fault or not probed[2].ran:
                    break  # The rule may hold for the real sizes only, so those decide.
            else:
                yield from found
                return
        for probed in self._tried(sides, values, iter(chosen)):
            yield probed
            if probed[2].fault:
                return

    def _tried(
        self, sides: Sides, values: Sequence[Any], chosen: Iterator[tuple[Probe, Draw]]
    ) -> Iterator[Probed]:
        sizes: tuple[float, ...] = ()
        for probe, draw in chosen:
            found = Trial(sides, draw(values), self._device, probe, usual_sizes=sizes).judge()
            sizes = sizes or found.sizes
            found.evidence &= "rounding" in probe.asks
            if found.fault and probe in (probes.TIES, probes.THRESHOLDS) and _orders(sides):
                note = f"{sides.site.rule} differs on ties, whose order PyTorch leaves open"
                found = replace(found, fault=None, notes=[note], function_error=None)
            yield probe, draw, found

    def _chosen(
        self, sides: Sides, values: Sequence[Any], free: Free, survey: Survey, again: bool = False
    ) -> Iterator[tuple[Probe, Draw]]:
        is_plain = survey.is_polynomial and not any(map(custom_op_of, sides.new.nodes))
        if again and is_plain and free:
            yield probes.FRESH, partial(probes.probed, probes.FRESH, free=free)
            return
        if free:
            yield from probes.by_size(sides, values, free)
        if sides.old.random or sides.new.random:
            return
        if free and not is_plain and sides.site.accuracy != "lossy" and (survey.jumps or not again):
            yield from probes.on_ties(survey, values, free)
            yield from probes.under_floors(survey, free)
        yield from probes.on_whole_masks(values, free, _masks(values, free))
        yield from self._on_integers(sides, values, free, survey)

    def _on_integers(
        self, sides: Sides, values: Sequence[Any], free: Free, survey: Survey
    ) -> Iterator[tuple[Probe, Draw]]:
        floats = {index: how for index, how in free.items() if values[index].is_floating_point()}
        unbounded = [i for i, how in free.items() if how == "unbounded" and i not in floats]
        integers = [index for index in unbounded if not values[index].is_complex()]
        if far := [i for i in integers if edge_cases.is_number(values[i], "unbounded")]:
            for probe, lengths in ((probes.FAR, _INTEGER_BITS), (probes.PAST_16_BITS, (17,))):
                draws = (partial(edge_cases.far_integers, which=far, bits=n) for n in lengths)
                if draw := next((d for d in draws if not self._wraps(sides, d(values))), None):
                    yield probe, probes.after_fresh(draw, floats)
        offsets = {
            index: size - 1 - int(values[index].max())
            for index in self._activations.given_integers(sides)
            if values[index].numel() and (size := survey.size_indexed_by(values[index]))
        }
        if survey.narrow or survey.opaque:
            return  # Nothing would stop a bad index.
        if any(offsets.values()):
            shift = partial(edge_cases.shifted, offsets=offsets)
            yield probes.LAST_INDICES, probes.after_fresh(shift, floats)
        several = (i for i in offsets if values[i].numel() > 1 and i not in free)
        if apart := [index for index in several if is_an_input(sides.needs[index])]:
            yield probes.SPREAD, probes.after_fresh(partial(edge_cases.spread, which=apart), floats)
        yield from self._behind_indices(sides, values, free, survey)

    def _behind_indices(
        self, sides: Sides, values: Sequence[Any], free: Free, survey: Survey
    ) -> Iterator[tuple[Probe, Draw]]:
        """Vary what the site computes indices from. The old side says which values are valid."""
        if held := self._activations.behind_lookups(sides, values, free):
            every = {**free, **held}
            yield probes.BEHIND_INDICES, partial(probes.probed, probes.FRESH, free=every)
            yield from probes.on_whole_masks(values, every, _masks(values, held))
        # Several positions may come to coincide, and which of two writes wins is left open.
        positions = [
            index
            for index in self._activations.given_integers(sides)
            if index not in free and (values[index].numel() == 1 or index in held)
        ]
        floats = {index: how for index, how in free.items() if values[index].is_floating_point()}
        for size in survey.sizes_indexed[-2:] if positions else ():
            for end in (size - 1, size, size + 1, 3 * size - 1):
                offsets = {index: max(end - int(values[index].max()), 0) for index in positions}
                shift = partial(edge_cases.shifted, offsets=offsets)
                yield probes.BEHIND_INDICES, probes.after_fresh(shift, floats)

    def _wraps(self, sides: Sides, values: Sequence[Any]) -> bool:
        runner = Wrapping(self._device)
        try:
            sides.old.run(runner, sides.old.arguments(values))
        except NodeError:
            return True  # It takes no such values.
        return runner.wrapped

    def _with_nan(self, sides: Sides, values: Sequence[Any], free: Free) -> Iterator[Probed]:
        """One input at a time, until a difference shows: NaN in one would hide it in another."""
        masks = _masks(values, free)
        floats = [index for index in free if values[index].is_floating_point()]
        numbers = [index for index in floats if index not in masks or values[index].min() >= 0]
        for index in () if sides.old.random or sides.new.random else numbers:
            others = [mask for mask in masks if mask != index]
            for place in get_args(edge_cases.Place):
                draw = partial(edge_cases.with_nan, masks=others, index=index, place=place)
                found = nan_inputs.judge(sides, draw(values), self._device, sides.needs[index].name)
                yield probes.NAN, draw, found
                if found.notes:
                    return


def _masks(values: Sequence[Any], free: Free) -> list[int]:
    return [i for i, how in free.items() if how != "index" and edge_cases.is_mask(values[i])]


def _orders(sides: Sides) -> bool:
    """Whether the old side picks among equal values in a way that PyTorch does not promise."""
    return any(
        nodes.op_name(node) in _ORDER_OF_TIES_IS_OPEN and not nodes.arguments(node).get("stable")
        for node in sides.old.nodes
    )
