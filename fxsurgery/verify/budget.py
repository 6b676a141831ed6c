"""How much the whole model loses, and may lose, however well each site does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.runtime import running
from fxsurgery.verify import outputs
from fxsurgery.verify.bounds import Guarded
from fxsurgery.verify.outputs import OutputComparison


@dataclass(frozen=True)
class Budget:
    """``max_kl`` holds for each output that is logits, and ``min_sqnr_db`` for every output."""

    max_kl: float | None = None
    min_sqnr_db: float | None = None

    def __post_init__(self) -> None:
        if self.max_kl is not None and not (_is_finite(self.max_kl) and self.max_kl >= 0):
            raise SurgeryError(
                f"max_kl is a number of nats, 0 or more, such as 0.05, not {self.max_kl!r:.50}."
            )
        if self.min_sqnr_db is not None and not _is_finite(self.min_sqnr_db):
            raise SurgeryError(
                f"min_sqnr_db is a number of decibels, such as 20, not {self.min_sqnr_db!r:.50}."
            )

    def __bool__(self) -> bool:
        return self.max_kl is not None or self.min_sqnr_db is not None

    def scaled(self, share: float) -> Budget:
        """The budget for that share of the loss."""
        kl, db = self.max_kl, self.min_sqnr_db
        return Budget(kl and kl * share, None if db is None else db - 10 * math.log10(share))

    def check_applies_to(self, bundle: Bundle) -> None:
        if self.max_kl is None:
            return
        named = [
            (name, nodes.value_of(result))
            for program in bundle.values()
            for name, result in outputs.result_nodes(program).items()
        ]
        if not any(outputs.is_logits(name, value) for name, value in named):
            raise SurgeryError(
                f"max_kl is for logits, and {bundle.first.name} gives none: "
                f"{', '.join(name for name, _ in named):.200}. Logits are an output with 'logits' "
                "in its name, or a lone one, with two axes or more. Use min_sqnr_db instead."
            )

    def overdraft(self, compared: Sequence[OutputComparison]) -> str:
        """Which output loses too much; empty if none does."""
        if self.max_kl is not None and all(output.kl is None for output in compared):
            return "no logits could be compared, so max_kl is not known to hold"
        if self.min_sqnr_db is not None and not compared:
            return "no output could be compared, so min_sqnr_db is not known to hold"
        for output in compared:
            name = f"on {output.inputs}, {output.name}"
            if self.max_kl is not None and output.kl is not None and not output.kl <= self.max_kl:
                return f"{name} has a KL of {output.kl:.3g}, where max_kl is {self.max_kl:g}"
            if (least := self.min_sqnr_db) is not None and not output.sqnr_db >= least:
                return f"{name} has {output.sqnr_db:.1f} dB, where min_sqnr_db is {least:g}"
        return ""


def _is_finite(number: Any) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and math.isfinite(number)


NO_BUDGET = Budget()


def loss_text(compared: Sequence[OutputComparison]) -> str:
    """The whole model's loss, by its worst output."""
    if not compared:
        return "no output could be compared end to end"
    if any(math.isnan(output.relative_l2) for output in compared):
        return "an output is all NaN, so the whole model's loss is unknown"
    sqnr_db = min(output.sqnr_db for output in compared)
    if sqnr_db == math.inf:
        return "the whole model has no loss"
    kl = max((output.kl for output in compared if output.kl is not None), default=None)
    return f"the whole model keeps {sqnr_db:.1f} dB" + ("" if kl is None else f", KL {kl:.2g}")


def whole_loss(original: Bundle, final: Bundle, inputs: Any, device: torch.device) -> str:
    """``loss_text`` from one run of each program. ``inputs`` is as ``verify`` takes it."""
    compared: list[OutputComparison] = []
    with running.measuring_on(device):
        for entry, given in original.by_entry(inputs).items():
            for call in running.input_sets(original[entry], given):
                was, now = (outputs.of(b[entry], Guarded(device), call) for b in (original, final))
                compared += outputs.comparisons(was, now, None, "")
    return loss_text(compared)
