"""Verify a history with a split in it: all ranks, in one process, against the unsplit model.

The history is one rank's. The others' are made as their own processes would make them, by taking
the same steps on their own weights. Each step is then checked on all ranks joined in one program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fxsurgery.errors import SurgeryError, in_words
from fxsurgery.ir import collectives, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.collectives import Share
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.program import Program
from fxsurgery.parallel import likeness
from fxsurgery.parallel.joining import Joined
from fxsurgery.parallel.replaying import NewHistory, for_rank
from fxsurgery.parallel.weights import by_key
from fxsurgery.progress import progress
from fxsurgery.rewrite.step import Site, Step
from fxsurgery.runtime import running
from fxsurgery.verify.budget import NO_BUDGET
from fxsurgery.verify.report import Report
from fxsurgery.verify.verdict import Verdict
from fxsurgery.verify.verification import verify


def verify_history(
    bundles: Sequence[Bundle],
    steps: Sequence[Step],
    entry: str | None,
    new_history: NewHistory,
    **options: Any,
) -> Report:
    """``verify``, for steps of which one may be a split. ``bundles[n]`` is before ``steps[n]``."""
    original, shares = bundles[0].only(entry), [each.share for each in bundles[: len(steps) + 1]]
    at = next((index - 1 for index, share in enumerate(shares) if share), -1)
    if shares[0]:
        return _of_one_rank(original, steps, shares[0], **options)
    if at < 0:
        return verify(original, steps, **options)
    running.choose_device(original.first, options.get("device"))  # Before any costly work.
    share = shares[at + 1]
    assert share is not None
    histories, objection = [], None
    with progress("take the steps for each rank", share.ranks) as advance:
        for rank in range(share.ranks):
            later = steps[at : objection.step if objection else None]
            if rank != share.rank:
                later, problem = _alike(
                    later, for_rank(bundles[at], later, rank, new_history), rank
                )
                index = at + len(later)
                if problem:
                    objection = Verdict(index, steps[index].name, None, "failed", problem)
            histories.append(later)
            advance()
    together = _Together(by_key(bundles[at]), share.rank)
    joined = [together.step(twins) for twins in zip(*histories, strict=False)]
    report = verify(original, [*steps[:at], *joined], **options)
    verdicts = together.folded(report.verdicts)
    notes = [f"All {share.ranks} ranks ran in this process, with their sums taken in rank order."]
    if objection:
        verdicts.append(objection)
        notes.append(f"Step {objection.step} and those after it were not run.")
    return replace(
        report, steps=tuple(steps), verdicts=tuple(verdicts), notes=(*notes, *report.notes)
    )


def _of_one_rank(original: Bundle, steps: Sequence[Step], share: Share, **options: Any) -> Report:
    """A history that starts with a rank's share has no other rank, and no whole model."""
    if options.get("budget", NO_BUDGET) != NO_BUDGET:
        raise SurgeryError(
            f"This history starts as {share}, so the whole model's loss is not known here. Check "
            "the budget where tensor_parallel is a step on the model with all its weights."
        )
    with collectives.alone():
        report = verify(original, steps, **options)

    def qualified(verdict: Verdict) -> Verdict:
        inside = [*verdict.site.before.nodes, *verdict.site.after.nodes] if verdict.site else []
        if not (verdict.ok and any(map(nodes.is_collective, inside))):
            return verdict
        return replace(verdict, status="unchecked", reason="it needs the other ranks")

    note = f"Only {share} ran, with its own terms for the sums, so there is no end-to-end figure."
    verdicts = tuple(map(qualified, report.verdicts))
    return replace(report, verdicts=verdicts, outputs=(), notes=(note, *report.notes), _loss="")


def _alike(own: Sequence[Step], again: Iterator[Step], rank: int) -> tuple[list[Step], str]:
    """Another rank's steps for as long as they give the same graphs, and why the next does not."""
    made: list[Step] = []
    for ours in own:
        try:
            theirs = next(again)
        except SurgeryError as error:
            return made, f"rank {rank} cannot take it: {in_words(error)}"
        if found := likeness.first_difference(_listing(ours), _listing(theirs)):
            return made, (
                f"it gives rank {rank} another program, as it goes by the values of a weight: "
                f"{found[1]} in place of {found[0]}"
            )
        made.append(theirs)
    return made, ""


def _listing(step: Step) -> list[likeness.Line]:
    return [line for part in step.parts for line in likeness.listing(part.after)]


class _Together:
    """Makes one step of all ranks' steps, and takes its verdicts back to one rank's sites."""

    def __init__(self, whole: Mapping[str, Any], own_rank: int) -> None:
        self._whole, self._own_rank = whole, own_rank
        self._joined: dict[Program, Joined] = {}
        self._origins: dict[Site, tuple[Site, int | None]] = {}

    def step(self, twins: Sequence[Step]) -> Step:
        own = twins[self._own_rank]
        parts = [self._part(each) for each in zip(*(step.parts for step in twins), strict=True)]
        return Step.of(parts, name=own.name)

    def _join(self, programs: Sequence[Program]) -> Joined:
        if programs[0] not in self._joined:
            self._joined[programs[0]] = Joined(programs, self._whole)
        return self._joined[programs[0]]

    def _part(self, twins: Sequence[Step]) -> Step:
        own, after = twins[self._own_rank], self._join([part.after for part in twins])
        if own.before.sharding is None:
            sites = [self._of_the_split(site, own, after) for site in own.sites]
            return replace(own, after=after.program, sites=sites)
        before, distinct = self._join([part.before for part in twins]), dict[Any, Site]()
        for index, site in enumerate(own.sites):
            for rank, part in enumerate(twins):
                moved = _moved(part.sites[index], before.copies[rank], after.copies[rank])
                is_shared = (index, moved.before, moved.after) in distinct
                kept = distinct.setdefault((index, moved.before, moved.after), moved)
                self._origins[kept] = site, None if is_shared else rank
        return replace(own, before=before.program, after=after.program, sites=[*distinct.values()])

    def _of_the_split(self, site: Site, own: Step, after: Joined) -> Site:
        """A write to state is compared once all ranks' parts of it are together."""
        old, new = (each.graph.output_node().args[0] for each in (own.before, after.program))
        results: dict[Any, Any] = dict(zip(old, new, strict=True))  # type: ignore[arg-type]
        local = _region(site.after, after.copies[self._own_rank])
        outputs = map(results.get, site.before.outputs, local.outputs)
        moved = replace(site, after=replace(local, outputs=tuple(outputs)))
        self._origins[moved] = site, None
        return moved

    def folded(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """For each site, its worst rank's verdict."""
        groups: dict[Any, list[Verdict]] = defaultdict(list)
        for verdict in verdicts:
            if verdict.site in self._origins:
                site, rank = self._origins[verdict.site]
                origin = verdict._origin and replace(verdict._origin, site=verdict.site)
                where = "" if rank is None or not verdict.reason else f"on rank {rank}, "
                verdict = replace(verdict, site=site, reason=where + verdict.reason, _origin=origin)
            groups[verdict.site or verdict].append(verdict)
        return [max(group, key=_badness) for group in groups.values()]


def _badness(verdict: Verdict) -> tuple[int, float]:
    return ("passed", "unchecked", "failed").index(verdict.status), verdict.error or 0.0


def _region(region: Region, copies: Mapping[Node, Node]) -> Region:
    """A weight that a step dropped, and a replacement that stands apart, are in no program."""
    return Region(
        *(tuple(copies.get(n, n) for n in side) for side in (region.inputs, region.outputs))
    )


def _moved(site: Site, before: Mapping[Node, Node], after: Mapping[Node, Node]) -> Site:
    match = site.match and replace(
        site.match, fixed=tuple(map(before.__getitem__, site.match.fixed))
    )
    old, new = _region(site.before, before), _region(site.after, after)
    return replace(site, root=before[site.root], before=old, after=new, match=match)
