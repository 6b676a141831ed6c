"""Go through the candidates, and then decide on compiling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from fxsurgery.capture.state import attributes_restored
from fxsurgery.errors import SurgeryError
from fxsurgery.inspection.summary import short_figure
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.generation import DECODE
from fxsurgery.ir.stored import streaming
from fxsurgery.optimize.candidates import PRECISIONS, Candidate, candidates
from fxsurgery.optimize.judge import Judge, gain, total
from fxsurgery.optimize.precisions import Goal, MakeStep, PrecisionSearch, after_steps
from fxsurgery.optimize.result import Decision, Optimization
from fxsurgery.parallel import job
from fxsurgery.progress import progress
from fxsurgery.rewrite import Step
from fxsurgery.rewrite.step import keep_weights_of
from fxsurgery.runtime import running
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Form, Timing
from fxsurgery.verify.budget import NO_BUDGET, Budget, whole_loss


def optimize(
    original: Bundle,
    make_step: MakeStep,
    *,
    lossy: bool = False,
    device: running.Device = None,
    inputs: Any = None,
    form: Form,
    model: Callable[..., Any] | None = None,
    budget: Budget = NO_BUDGET,
    goal: Goal = "speed",
    captured: Bundle | None = None,
) -> Optimization:
    """``model`` is timed beside the result. ``budget`` is for the loss since ``captured``."""
    _check_options(lossy, budget, goal)
    chosen = running.choose_device(original.first, device)
    compile, form = form.compile, form._replace(compile=False)  # Steps are judged uncompiled.
    form.check(original, chosen)
    search = None
    if budget:
        search = PrecisionSearch(captured or original, inputs, budget, goal, chosen)
        search.check_has_room(original)
        inputs = {entry: calls[:1] for entry, calls in search.held_out.items()}
        inputs = inputs if len(original) > 1 else inputs[original.first.entry]
    judge = Judge(original, inputs, chosen)
    bundle, decisions, times = original, list[Decision](), {}
    several = len(original) > 1
    tried = [PRECISIONS] if goal == "size" else list(candidates(lossy, bool(budget)))
    with progress("optimize", len(tried) + 1) as advance:
        for candidate in tried:
            for entry in list(bundle) if several and not candidate.replaces_weights else [None]:
                if search and candidate is PRECISIONS:
                    made, bundle = _within_budget(search, goal, bundle, make_step, judge, form)
                else:
                    made, bundle = _tried(candidate, bundle, entry, make_step, judge, form)
                decisions += made
                keep_weights_of(bundle, (step for each in decisions for step in each.steps))
            advance()
        compiled = set()
        for entry in bundle:
            times[entry], decision = _finally(entry, original, bundle, judge, form, bool(compile))
            if decision:
                decisions.append(replace(decision, entry=entry if several else None))
                compiled |= {entry} if decision.kept else set()
        advance()
    # Losses too small to see one by one may add up.
    timed = [pair for entry, pair in times.items() if entry not in _may_slow(search, goal, bundle)]
    slower = timed and judge.too_slow(Candidate(()), [list(map(total, zip(*timed, strict=True)))])
    objection, loss = "all together were slower" if slower else "", ""
    if search and not objection and bundle is not original:
        loss, overdraft = search.verdict(bundle)
        objection = overdraft and f"all together are over the budget: {overdraft}"
    if objection:
        undone: dict[str, Any] = {"kept": False, "reason": objection}
        decisions = [replace(each, **undone) if each.kept else each for each in decisions]
        bundle, compiled, loss = original, set(), ""
        times = {entry: (first, first) for entry, (first, _) in times.items()}
    form = form._replace(compile=frozenset(compiled) or False)
    eager = _eager_time(model, original, judge)
    paths = frozenset(path for program in original.values() for path in program.modules)
    if lossy and not search:
        loss = whole_loss(original, bundle, inputs, chosen)
    measured = times, eager, bundle, form, chosen, paths, judge.no_triton, loss
    return Optimization(tuple(decisions), *measured, search.plans if search else None)


def _check_options(lossy: bool, budget: Budget, goal: Goal) -> None:
    if goal not in get_args(Goal):
        raise SurgeryError(f"goal={goal!r:.50} must be 'speed' or 'size'.")
    if budget and not lossy:
        raise SurgeryError("A budget is for lossy steps. Add lossy=True, or leave the budget out.")
    if goal == "size" and not budget:
        raise SurgeryError(
            "goal='size' needs a limit on the loss. Add lossy=True, and max_kl= or min_sqnr_db=."
        )


def _may_slow(search: PrecisionSearch | None, goal: Goal, bundle: Bundle) -> frozenset[str]:
    """Packed weights speed up each token, at a small cost for the prompt."""
    if goal == "size":
        return frozenset(bundle)
    return frozenset(bundle) - {DECODE} if search and bundle.generates else frozenset()


def _within_budget(
    search: PrecisionSearch,
    goal: Goal,
    before: Bundle,
    make_step: MakeStep,
    judge: Judge,
    form: Form,
) -> tuple[list[Decision], Bundle]:
    steps, objection = search.search(before, make_step)
    if objection or not steps:
        return [Decision(steps, False, objection)] * bool(steps), before
    after = after_steps(steps, before)
    candidate = PRECISIONS._replace(may_slow=_may_slow(search, goal, before))
    decision = judge.steps(before, steps, after, candidate, form)
    if not decision.kept:
        return [decision], before
    sizes = (short_figure(each.weight_bytes) for each in (before, after))
    return [replace(decision, reason="the weights go from {}B to {}B".format(*sizes))], after


def _tried(
    candidate: Candidate,
    before: Bundle,
    entry: str | None,
    make_step: MakeStep,
    judge: Judge,
    form: Form,
) -> tuple[list[Decision], Bundle]:
    after, steps, decisions = before, list[Step](), list[Decision]()
    for each in candidate.passes:
        with streaming(after.spares, release=candidate.replaces_weights):
            step = make_step(after, each, entry)
        slower = judge.slower_kinds(step) if candidate.by_kind else {}
        for reason, sites in slower.items():
            left_out = make_step(after, each, entry, at=[site.match for site in sites])
            decisions.append(Decision((left_out,), False, reason, entry=entry))
        if slower:
            faster = set(step.sites).difference(*slower.values())
            if not faster:
                continue
            step = make_step(after, each, entry, at=[s.match for s in step.sites if s in faster])
        if step.matches:
            steps.append(step)
            after = step.applied_to(after)
        elif candidate.all_or_none:
            return decisions, before
    if not steps:
        return decisions, before
    decision = judge.steps(before, tuple(steps), after, candidate, form)
    return [*decisions, decision], after if decision.kept else before


def _finally(
    entry: str, original: Bundle, bundle: Bundle, judge: Judge, form: Form, compile: bool
) -> tuple[tuple[Timing, Timing], Decision | None]:
    """One measurement gives the summary's figure and the decision on compiling."""
    changed = bundle[entry] is not original[entry]
    objection = job.objection(judge.objection_to_compiling(bundle[entry])) if compile else ""
    variants = [(original, form), *[(bundle, form)] * changed]
    variants += [(bundle, form._replace(compile=True))] * (compile and not objection)
    times = judge.times(entry, variants)
    first, last = times[0], times[changed]
    if not compile or objection:
        return (first, last), Decision((), False, objection) if compile else None
    objection = judge.too_slow(Candidate(()), [(last, times[-1])])
    decision = Decision((), not objection, objection or gain(last, times[-1]), last, times[-1])
    return (first, last if objection else times[-1]), decision


def _eager_time(model: Callable[..., Any] | None, original: Bundle, judge: Judge) -> Timing | None:
    """None where calling the model would change it, or where it lies on another device."""
    program = original.first
    if model is None or len(original) > 1 or program.written or program.device != judge.device:
        return None
    if any(map(nodes.reaches_outside, filter(None, map(nodes.operator_of, program.names)))):
        return None
    args, kwargs = running.copied_inputs(judge.timed[program.entry], judge.device)
    with running.measuring_on(judge.device), attributes_restored(model):
        call = stopwatch.Stateless(lambda: model(*args, **kwargs))
        return stopwatch.time_calls([[call]], judge.device)[0]
