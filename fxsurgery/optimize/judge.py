"""Time and check changes on one device, with one set of inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.program import Program
from fxsurgery.ir.stored import are_plenty, keep_only, streaming
from fxsurgery.ops.availability import triton_problem
from fxsurgery.optimize.candidates import Candidate
from fxsurgery.optimize.result import Decision
from fxsurgery.parallel import job
from fxsurgery.rewrite import Step
from fxsurgery.rewrite.step import Site, spares_of
from fxsurgery.runtime import running
from fxsurgery.runtime.compiler import CompileError
from fxsurgery.timing import node_times, stopwatch
from fxsurgery.timing.stopwatch import Form, Timing
from fxsurgery.verify.float64 import Float64
from fxsurgery.verify.other_runtime import deviation
from fxsurgery.verify.outputs import Outputs, named_outputs
from fxsurgery.verify.verification import verify

_NOISE = 1.03
_MOST_GROWTH = 1.05


class Judge:
    def __init__(self, original: Bundle, inputs: Any, device: torch.device) -> None:
        self._inputs, self.device = original.by_entry(inputs), device
        self.timed = {
            entry: running.input_sets(original[entry], given)[0]
            for entry, given in self._inputs.items()
        }
        self.no_triton = job.objection(triton_problem(device) if device.type == "cuda" else "")

    def times(self, entry: str, variants: Sequence[tuple[Bundle, Form]]) -> list[Timing]:
        alone = [(bundle.only(entry), form) for bundle, form in variants]
        inputs, spares = {entry: self.timed[entry]}, [bundle.spares for bundle, _ in alone]
        everything = set[Any]().union(*spares)
        if not all(are_plenty(everything - own) for own in spares):
            timings = stopwatch.time_programs(alone, inputs, self.device)
        else:  # One's weights at a time, there and back, so that a drift affects all alike.
            samples: list[list[float]] = [[] for _ in alone]
            for index in (*range(len(alone)), *reversed(range(len(alone)))):
                keep_only(spares[index], everything)
                (timing,) = stopwatch.time_programs([alone[index]], inputs, self.device)
                samples[index] += timing.samples
            timings = [Timing(tuple(each)) for each in samples]
        return job.agreed("a timing", timings, _of_the_slowest)

    def steps(
        self, before: Bundle, steps: tuple[Step, ...], after: Bundle, of: Candidate, form: Form
    ) -> Decision:
        """No entry that the steps change may be slower."""
        changed = [entry for entry in before if after[entry] is not before[entry]]
        named = changed[0] if len(changed) == 1 < len(before) else None
        if objection := job.objection(
            self._cannot_stay(before, steps, after, not of.replaces_weights)
        ):
            return Decision(steps, False, objection, entry=named)
        pairs = [self.times(entry, [(before, form), (after, form)]) for entry in changed]
        timed = zip(changed, pairs, strict=True)
        objection = self.too_slow(of, [pair for entry, pair in timed if entry not in of.may_slow])
        if not objection:
            original = Bundle(map(before.__getitem__, changed))
            inputs = {entry: self._inputs[entry] for entry in changed}
            inputs = inputs if len(changed) > 1 else inputs[changed[0]]
            with streaming(before.spares | spares_of(steps), release=True):
                report = verify(original, steps, device=self.device, inputs=inputs)
            if doubts := (*report.failures, *report.unchecked):
                objection = f"it does not verify at {doubts[0].site}: {doubts[0].reason}"
            objection = job.objection(objection)
        old, new = map(total, zip(*pairs, strict=True))
        return Decision(steps, not objection, objection or gain(old, new), old, new, named)

    def too_slow(self, candidate: Candidate, pairs: Sequence[Sequence[Timing]]) -> str:
        """``pairs`` has the times before and after, for each entry."""
        for old, new in pairs:
            # Under heavy noise nothing is provably slower, so the medians must agree too.
            if new.slower_than(old) or new.median > _NOISE * old.median:
                return f"{_ratio(old, new)}; the old code stays"
        if candidate.must_gain and pairs and not any(new.faster_than(old) for old, new in pairs):
            return f"no clear gain ({_ratio(*pairs[0])})"
        return ""

    def _cannot_stay(
        self, before: Bundle, steps: Sequence[Step], after: Bundle, may_copy: bool
    ) -> str:
        added = (node for step in steps for site in step.sites for node in site.after.nodes)
        if self.no_triton and any(map(custom_op_of, added)):
            return f"skipped, as {self.no_triton}"
        if len(before) > 1 and may_copy and after.weight_bytes > _MOST_GROWTH * before.weight_bytes:
            return "it would keep a second copy of weights that another entry reads"
        return ""

    def slower_kinds(self, step: Step) -> dict[str, list[Site]]:
        """The sites at which the new code takes the GPU longer, with a reason for each kind."""
        kinds: dict[Any, list[Site]] = defaultdict(list)
        for site in step.sites:
            if any(map(custom_op_of, site.after.nodes)):
                kinds[site.rule, *map(_kind_of_operand, site.before.inputs)].append(site)
        if len(kinds) < 2 or self.device.type != "cuda" or self.no_triton:
            return {}
        old, new = map(self._node_ms, (step.before, step.after))
        slower: dict[str, list[Site]] = defaultdict(list)
        for sites in kinds.values():
            was = sum(old.get(node, 0.0) for site in sites for node in site.before.nodes)
            now = sum(new.get(node, 0.0) for site in sites for node in site.after.nodes)
            was, now = job.agreed("the times of some sites", (was, now), lambda ranks: ranks[0])
            if now > was > 0:
                shape = nodes.describe(nodes.value_of(sites[0].root))
                slower[f"{now / was:.2f}x the time where it gives {shape}"] += sites
        return slower

    def _node_ms(self, program: Program) -> dict[Node, float]:
        with running.measuring_on(self.device):
            module = stopwatch.module_on(Bundle([program]), Form(), self.device, {})
            call = stopwatch.Call(module, program, self.timed[program.entry])
            stopwatch.warmed_up([call], self.device)
            times = node_times.milliseconds(program, call, self.device)
        return {program.nodes[name]: ms for name, ms in times.items()}

    def objection_to_compiling(self, program: Program) -> str:
        if self.no_triton:
            return f"skipped, as {self.no_triton}"
        device, inputs = self.device, self.timed[program.entry]
        with running.measuring_on(device):
            module = stopwatch.module_on(Bundle([program]), Form(compile=True), device, {})
            call = stopwatch.Call(module, program, inputs)
            try:
                problem = _compiled_deviation(program, call, inputs, device)
            except CompileError as error:
                return str(error).partition(". Leave")[0]
        return problem and f"the compiled program does not verify: {problem}"


def _of_the_slowest(ranks: list[list[Timing]]) -> list[Timing]:
    return max(ranks, key=lambda timings: sum(each.median for each in timings))


def _kind_of_operand(node: Node) -> str:
    """Two masks of one shape may hide very different shares."""
    value = nodes.value_of(node)
    return node.name if getattr(value, "dtype", None) == torch.bool else nodes.describe(value)


def _compiled_deviation(
    program: Program, call: stopwatch.Call, inputs: Inputs, device: torch.device
) -> str:
    if random := next(filter(nodes.is_used_draw, program.names), None):
        return f"{random.name} draws random numbers, which compiled code draws differently"

    def run(runner: running.Runner) -> Outputs:
        results = runner.run(program.graph_module, running.arguments_for(program, inputs, device))
        return named_outputs(program, running.on_device(results, device))

    returned = iter(program.calling.out_spec.flatten_up_to(call()))
    state = dict(zip(map(str, graphs.placeholders(program.graph)), call.values, strict=True))
    results = [
        state[program.written[index]] if index in program.written else next(returned)
        for index in range(len(program.output_specs))
    ]
    actual = named_outputs(program, running.on_device(results, device))
    problem = deviation(actual, run(running.Runner(device)), lambda: run(Float64(device)))
    call.reset()
    return problem


def total(timings: Sequence[Timing]) -> Timing:
    return Timing(tuple(map(sum, zip(*(each.samples for each in timings), strict=False))))


def gain(before: Timing, after: Timing) -> str:
    ratio = before.median / after.median
    return f"{ratio:.2f}x as fast" if after.faster_than(before) else "no slower"


def _ratio(before: Timing, after: Timing) -> str:
    return f"{after.median / before.median:.2f}x the time"
