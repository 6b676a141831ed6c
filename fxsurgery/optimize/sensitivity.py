"""``s.sensitivity``: the sites of a lossy step, ranked by what each would cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, overload

import torch
from torch.fx import Node

from fxsurgery.display import charts
from fxsurgery.display.table import Table, Tabular
from fxsurgery.errors import SurgeryError
from fxsurgery.inspection.summary import short_figure
from fxsurgery.ir import graphs
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.generation import PREFILL
from fxsurgery.ir.program import Program
from fxsurgery.ir.public import public
from fxsurgery.ir.stored import handles, stored_bytes
from fxsurgery.optimize.site_losses import Metric, metric_of, site_losses
from fxsurgery.rewrite import Site, Step
from fxsurgery.rewrite.match import counted
from fxsurgery.rewrite.step import keep_weights_of
from fxsurgery.runtime import running
from fxsurgery.verify.sides import Sides

_BARS = 24


@public("module loss bytes_saved sqnr_db measured match entry")
@dataclass(frozen=True)
class Row:
    """``loss`` is a KL in nats for logits, and otherwise the outputs' relative squared error.

    It was ``measured`` by a run of its own, or else estimated from gradients. ``sqnr_db`` is the
    site's own. A weight that stays for another reader saves nothing.
    """

    module: str
    loss: float
    bytes_saved: int
    sqnr_db: float
    measured: bool
    site: Site = field(repr=False)
    bytes_unread: int = field(repr=False)  # In each call.

    @property
    def match(self) -> Any:
        return self.site.match

    @property
    def entry(self) -> str:
        return self.site.entry


@public("plot")
class Sensitivity(Tabular, Sequence[Row]):
    """A row for each site, worst first."""

    def __init__(self, step: Step, rows: Sequence[Row], metric: Metric, batches: int) -> None:
        self.step, self.metric, self._batches = step, metric, batches
        self._rows = sorted(rows, key=lambda row: -row.loss)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def _table(self) -> Table:
        total = sum(row.loss for row in self) or 1.0
        numeric = (self.metric, "share", "bytes saved", "own SQNR")
        rows = [
            (
                self.label(row),
                f"{row.loss:.2e}",
                f"{row.loss / total:.1%}",
                short_figure(row.bytes_saved),
                f"{row.sqnr_db:.1f} dB",
            )
            for row in self
        ]
        how = "measured" if all(row.measured for row in self) else "estimated from gradients"
        title = (
            f"{self.step.action!r}: each of {len(self)} sites alone, {how} on "
            f"{counted(self._batches, 'batch', 'batches')}"
        )
        return Table(title, ("module", *numeric), rows, numeric)

    def plot(self) -> charts.Chart:
        """The worst sites as bars. Red ones lose five times the usual for their bytes."""
        usual = sum(row.loss for row in self) / max(sum(row.bytes_saved for row in self), 1)
        bars = [
            (
                self.label(row),
                min(row.loss, 1e30),
                f"{row.loss:.2g}, saves {short_figure(row.bytes_saved)}B",
                row.loss > 5 * usual * row.bytes_saved,
            )
            for row in self[:_BARS]
        ]
        worst = f", the worst {_BARS} of {len(self)}" * (len(self) > _BARS)
        return charts.bars(f"{self.metric} of each site alone{worst}", bars)

    def label(self, row: Row) -> str:
        is_shared = sum(other.module == row.module for other in self) > 1
        return f"{row.module}: {row.site.root.name}" if is_shared or not row.module else row.module


def batches_by_entry(bundle: Bundle, inputs: Any) -> dict[str, list[Inputs]]:
    """Of the entries that are judged. A model that generates is judged on its prompts."""
    given = bundle.by_entry(inputs)
    entries = [PREFILL] if bundle.generates else list(bundle)
    return {entry: running.input_sets(bundle[entry], given[entry]) for entry in entries}


def sensitivity(step: Step, bundle: Bundle, inputs: Any, device: running.Device) -> Sensitivity:
    """``step`` has been made from ``bundle``, and is not applied."""
    batches = batches_by_entry(bundle, inputs)
    metric = metric_of(bundle[next(iter(batches))])
    (rows,) = rows_of([step], batches, metric, running.choose_device(bundle.first, device))
    keep_weights_of(bundle, [step])
    if not rows:
        why = f": {step.refusals[0].reason}" if step.refusals else ""
        raise SurgeryError(f"{step.name} rewrites nothing here, so it has no site to rank{why}.")
    return Sensitivity(step, rows, metric, max(map(len, batches.values())))


def rows_of(
    steps: Sequence[Step],
    batches: Mapping[str, Sequence[Inputs]],
    metric: Metric,
    device: torch.device,
) -> list[list[Row]]:
    """For each of some alternative steps. Those on one program share its runs."""
    on: dict[Program, list[Sides]] = defaultdict(list)
    for part in (part for step in steps for part in step.parts if part.before.entry in batches):
        if part.sites:
            on[part.before] += [Sides(part, site) for site in part.sites]
    found = {}
    for program, sites in on.items():
        found.update(site_losses(sites, batches[program.entry], metric, device))
    return [
        [
            Row(site.module, loss, saved, sqnr_db, measured, site, unread)
            for part in step.parts
            for site, saved, unread in _savings(part)
            if site in found
            for loss, sqnr_db, measured in [found[site]]
        ]
        for step in steps
    ]


def weights_read(program: Program, ends: Sequence[Node], stop: Sequence[Node]) -> dict[str, Any]:
    """By key: handles of the weights from which ``ends`` follow, short of ``stop``."""
    read = (n for n in graphs.ancestors(ends, stop) if n.name in program.constants)
    return {str(program.input_specs[n.name].target): handles(program.weights)[n.name] for n in read}


def _savings(part: Step) -> Iterator[tuple[Site, int, int]]:
    """The bytes that leave the program, and those that a call no longer reads."""
    sides = []
    for site in part.sites:
        assert site.match is not None
        varying = [not site.match._reader.is_constant(node) for node in site.before.inputs]
        regions = (part.before, site.before), (part.after, site.after)
        sides.append(
            [
                weights_read(program, region.outputs, list(compress(region.inputs, varying)))
                for program, region in regions
            ]
        )
    readers = Counter(id(weight) for pair in sides for read in pair for weight in read.values())
    before, after = (set(map(id, handles(p.constants).values())) for p in (part.before, part.after))
    for site, (old, new) in zip(part.sites, sides, strict=True):
        gone = sum(stored_bytes(w) / readers[id(w)] for w in old.values() if id(w) not in after)
        made = sum(stored_bytes(w) / readers[id(w)] for w in new.values() if id(w) not in before)
        was, now = (sum(map(stored_bytes, read.values())) for read in (old, new))
        yield site, round(gone - made), was - now
