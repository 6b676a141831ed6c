"""Try the pass library on a program, and keep what verifies and costs no time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fxsurgery import passes
from fxsurgery.errors import SurgeryError
from fxsurgery.ir.program import Program
from fxsurgery.ir.public import public
from fxsurgery.ir.table import Table, Tabular
from fxsurgery.measure import replay, running, timing
from fxsurgery.measure.timing import Timing
from fxsurgery.measure.verify import verify
from fxsurgery.progress import progress
from fxsurgery.rewrite import Pass, Step

_NOISE = 1.03


class Candidate(NamedTuple):
    """Passes that are judged together. One that merely swaps a kernel must win to stay."""

    passes: tuple[Pass, ...]
    must_gain: bool = False


def _candidates(lossy: bool) -> Iterator[Candidate]:
    kernels = dict.fromkeys(rule.name for rule in passes.replace_with_triton.rules)
    others = [name for name in kernels if name != "attention"]
    # An unused copy of the attention weights would keep attention from fusing.
    drop_dead_code = passes.cleanup.with_rules("drop_dead_code")
    yield Candidate((drop_dead_code, passes.fuse_sdpa, passes.simplify_attention))
    yield Candidate((passes.fuse_rms_norm,))
    yield Candidate((passes.fuse_rope,))
    yield Candidate((passes.replace_with_triton(only=others),))
    yield Candidate((passes.merge_linears,))
    yield Candidate((passes.replace_with_triton(only="attention"),), must_gain=True)
    yield Candidate((passes.fuse_quant,))
    if lossy:
        yield Candidate((passes.quantize_fp8, passes.fuse_quant), must_gain=True)
    yield Candidate((passes.fuse_epilogue,), must_gain=True)
    yield Candidate((passes.cleanup,))


@public("name kept reason before after")
@dataclass(frozen=True)
class Decision:
    """What became of some steps, and the time of a call without and with them."""

    steps: tuple[Step, ...]
    kept: bool
    reason: str
    before: Timing
    after: Timing

    @property
    def name(self) -> str:
        return " + ".join(repr(step.action) for step in self.steps)


@public("summary speedup steps decisions")
@dataclass(frozen=True, repr=False)
class Optimization(Tabular):
    """The decisions of ``optimize``, in order. Passes that matched nothing are left out."""

    device: str
    decisions: tuple[Decision, ...]
    speedup: float

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for each in self.decisions if each.kept for step in each.steps)

    @property
    def summary(self) -> str:
        kept = sum(decision.kept for decision in self.decisions)
        return (
            f"Kept {kept} of {len(self.decisions)} changes, {self.speedup:.2f}x as fast, "
            f"judged on {self.device}"
        )

    def _table(self) -> Table:
        rows = [
            (
                each.name,
                str(sum(len(step.matches) for step in each.steps)),
                f"{each.before.median:.4g}",
                f"{each.after.median:.4g}",
                ("kept: " if each.kept else "dropped: ") + each.reason,
            )
            for each in self.decisions
        ]
        numeric = ("sites", "ms before", "ms after")
        return Table(self.summary, ("passes", *numeric, "outcome"), rows, numeric)


def optimize(
    original: Program,
    make_step: Callable[[Program, Pass], Step],
    *,
    lossy: bool = False,
    device: running.Device = None,
    inputs: Any = None,
    cuda_graph: bool = False,
) -> Optimization:
    chosen = running.choose_device(original, device)
    if cuda_graph and chosen.type != "cuda":
        raise SurgeryError(f"cuda_graph=True needs a CUDA GPU, not {chosen}. Leave it off.")
    if cuda_graph:
        replay.check_recordable(original)
    timed_inputs = running.input_sets(original, inputs)[0]

    def times(*programs: Program) -> list[Timing]:
        return timing.time_programs(programs, timed_inputs, chosen, replayed=cuda_graph)

    program, decisions = original, []
    candidates = list(_candidates(lossy))
    with progress("optimize", len(candidates)) as advance:
        for candidate in candidates:
            steps = _steps(program, candidate, make_step)
            if steps:
                before, after = times(program, steps[-1].after)
                objection = _too_slow(candidate, before, after)
                report = None if objection else verify(program, steps, device=chosen, inputs=inputs)
                if report is not None and (doubts := (*report.failures, *report.unchecked)):
                    objection = f"it does not verify at {doubts[0].site}: {doubts[0].reason}"
                gain = f"{before.median / after.median:.2f}x as fast"
                reason = objection or (gain if after.faster_than(before) else "no slower")
                decisions.append(Decision(steps, not objection, reason, before, after))
                if not objection:
                    program = steps[-1].after
            advance()
    speedup = 1.0
    if program is not original:
        first, last = times(original, program)
        if last.slower_than(first):  # Losses too small to see one by one may add up.
            undone: dict[str, Any] = {"kept": False, "reason": "all together were slower"}
            decisions = [replace(each, **undone) if each.kept else each for each in decisions]
        else:
            speedup = first.median / last.median
    where = running.device_name(chosen) + (", replayed as a CUDA graph" if cuda_graph else "")
    if chosen.type != "cuda":
        where += " (no GPU: references ran in place of the kernels)"
    return Optimization(where, tuple(decisions), speedup)


def _steps(
    program: Program, candidate: Candidate, make_step: Callable[[Program, Pass], Step]
) -> tuple[Step, ...]:
    steps: list[Step] = []
    for each in candidate.passes:
        step = make_step(steps[-1].after if steps else program, each)
        if step.matches:
            steps.append(step)
    return tuple(steps)


def _too_slow(candidate: Candidate, before: Timing, after: Timing) -> str:
    ratio = f"{after.median / before.median:.2f}x the time"
    # Under heavy noise nothing is provably slower, so the medians must agree too.
    if after.slower_than(before) or after.median > _NOISE * before.median:
        return f"{ratio}; the old code stays"
    if candidate.must_gain and not after.faster_than(before):
        return f"no clear gain ({ratio})"
    return ""
