"""What each lossy site, applied alone, costs the model's output.

A small model runs once for each site. A large one runs forwards and backwards once, with random
weights on its outputs whose covariance is the loss's curvature. A site's loss is then the square
of its error times its gradient, which holds while the error is small.
"""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.errors import SurgeryError, SurgeryWarning, first_line
from fxsurgery.inspection.summary import summary
from fxsurgery.ir import nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.generation import ENCODE
from fxsurgery.ir.program import Program
from fxsurgery.progress import progress
from fxsurgery.rewrite import Site
from fxsurgery.runtime import running
from fxsurgery.verify import outputs
from fxsurgery.verify.compare import HUGE, decibels
from fxsurgery.verify.sides import Sides

Metric = Literal["KL", "squared error"]

_MOST_FLOPS_TO_MEASURE, _MOST_CALLS_TO_MEASURE = 2e11, 1e5
# A weight's error moves neighbouring rows alike, so they are summed before they are squared.
_RUNS_OF_ROWS = 32


class SiteLoss(NamedTuple):
    """``sqnr_db`` is that of the site's own outputs, on its worst batch."""

    loss: float
    sqnr_db: float
    measured: bool


def metric_of(program: Program) -> Metric:
    named = outputs.result_nodes(program).items()
    has_logits = any("logits" in n and outputs.is_logits(n, nodes.value_of(r)) for n, r in named)
    is_prompt = program.generation is not None and program.entry != ENCODE
    return "KL" if has_logits or is_prompt else "squared error"


class _Recorder(running.Runner):
    """Keeps the values of ``wanted``. Those of ``given`` stand in for their nodes."""

    def __init__(
        self,
        device: torch.device,
        wanted: set[Node],
        differentiated: set[Node],
        given: Mapping[Node, Any],
    ) -> None:
        super().__init__(device)
        self._wanted, self._differentiated, self._given = wanted, differentiated, given
        self.values: dict[Node, Any] = {}

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node in self._given:
            return self._given[node]
        if nodes.op_name(node) == "detach":  # An error passes through it.
            return args[0]
        result = super().compute(node, args, kwargs)
        if node in self._differentiated and _is_float(result) and not result.requires_grad:
            return result.detach().requires_grad_()
        return result

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        if node in self._wanted:
            self.values[node] = values[node]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


def site_losses(
    sites: Sequence[Sides], batches: Sequence[Inputs], metric: Metric, device: torch.device
) -> dict[Site, SiteLoss]:
    """The sites are of one program. A loss is the mean over the batches."""
    program = sites[0].step.before
    for each in sites:
        if each.site.graph:
            raise SurgeryError(
                f"{each.site} lies in the nested graph {each.site.graph}, where its error cannot "
                "be followed. Rank a pass that skips it, or a cut of the model without it."
            )
    runs, flops = len(sites) * len(batches), summary(program).total.flops
    is_small = runs * len(program.nodes) <= _MOST_CALLS_TO_MEASURE and (
        runs * _at_the_example(flops, program) <= _MOST_FLOPS_TO_MEASURE
    )
    found: dict[Site, list[SiteLoss]] = defaultdict(list)
    with running.measuring_on(device), progress("Sensitivity", runs) as advance:
        for seed, batch in enumerate(batches):
            run = _Batch(program, sites, batch, metric, device, None if is_small else seed)
            for each in sites:
                found[each.site].append(run.loss_of(each))
                advance()
    return {
        site: SiteLoss(
            sum(each.loss for each in losses) / len(losses),
            min(each.sqnr_db for each in losses),
            all(each.measured for each in losses),
        )
        for site, losses in found.items()
    }


def _at_the_example(size: Any, program: Program) -> float:
    if isinstance(size, int):
        return size
    return float(size.subs(dict.fromkeys(size.free_symbols, _longest_axis(program))))


def _longest_axis(program: Program) -> int:
    values = (nodes.value_of(node) for node in program.user_inputs)
    sizes = (size for value in values for size in getattr(value, "shape", ()))
    return max((shims.example_size(size) or 1 for size in sizes), default=1)


class _Batch:
    """One run of the program as it is. With a ``seed``, a backward pass too."""

    def __init__(
        self,
        program: Program,
        sites: Sequence[Sides],
        inputs: Inputs,
        metric: Metric,
        device: torch.device,
        seed: int | None,
    ) -> None:
        self._program, self._inputs, self._metric, self._device = program, inputs, metric, device
        ends = {node for each in sites for node in each.site.before.outputs}
        wanted = ends.union(*(each.needs for each in sites))
        recorder = _Recorder(device, wanted, set() if seed is None else ends, {})
        with torch.set_grad_enabled(seed is not None):
            results = self._outputs(recorder)
        self._values = recorder.values
        self._gradients = {} if seed is None else self._backward(results, sorted(ends), seed)
        self._results = {name: value.detach() for name, value in results.items()}

    def _outputs(self, runner: running.Runner) -> dict[str, Tensor]:
        given = running.arguments_for(self._program, self._inputs, self._device)
        given = [each.detach() if isinstance(each, Tensor) else each for each in given]
        with running.same_random_state(self._device):
            results = runner.run(self._program.graph_module, given)
        named = outputs.named_outputs(self._program, results).items()
        found = {
            name: value
            for name, value in named
            if _is_float(value) and value.numel() and name.startswith("output")
            if self._metric != "KL" or outputs.is_logits(name, value)
        }
        if not found:
            raise SurgeryError(
                f"{self._program.title} gives no floating-point tensor to measure a loss on. "
                "Rank the sites of s.cut(...), a part of the model that gives one."
            )
        return found

    def _backward(
        self, results: Mapping[str, Tensor], ends: Sequence[Node], seed: int
    ) -> dict[Node, Any]:
        """Empty if an operator has no gradient. The sites are then measured one by one."""
        generator = torch.Generator(self._device).manual_seed(seed)
        reached = [each for each in results.values() if each.requires_grad]
        weights = [_curvature_sample(each.detach(), self._metric, generator) for each in reached]
        ends = [node for node in ends if getattr(self._values[node], "requires_grad", False)]
        if not (reached and ends):
            return {}
        try:
            given = [self._values[node] for node in ends]
            gradients = torch.autograd.grad(reached, given, weights, allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except (SurgeryError, RuntimeError) as error:
            message = f"Each site takes a run of its own, as gradients fail: {first_line(error)}"
            warnings.warn(message, SurgeryWarning, stacklevel=2)
            return {}
        return {n: each for n, each in zip(ends, gradients, strict=True) if each is not None}

    def loss_of(self, sides: Sides) -> SiteLoss:
        ends, given = sides.site.before.outputs, [self._values[node] for node in sides.needs]
        new = sides.new.run(running.Runner(self._device), sides.new.arguments(given))
        pairs = [(self._values[n], now) for n, now in zip(ends, new, strict=True)]
        errors = [(was.float(), now.float() - was.float()) for was, now in pairs if _is_float(was)]
        worst = max(
            (float(error.norm() / was.norm().clamp(min=1e-30)) for was, error in errors),
            default=0.0,
        )
        if all(node in self._gradients for node in ends):
            moves = (self._gradients[n] * error for n, (_, error) in zip(ends, errors, strict=True))
            if math.isfinite(loss := sum(map(_squared_in_runs, moves))):
                return SiteLoss(loss, decibels(worst), False)
        changed = self._outputs(
            _Recorder(self._device, set(), set(), dict(zip(ends, new, strict=True)))
        )
        compared = outputs.comparisons(self._results, changed, None, "")
        return SiteLoss(
            sum(loss_in(each, self._metric) for each in compared), decibels(worst), True
        )


def loss_in(compared: outputs.OutputComparison, metric: Metric) -> float:
    loss = (compared.kl or 0.0) if metric == "KL" else compared.relative_l2**2
    return math.inf if math.isnan(loss) else max(loss, 0.0)


def _curvature_sample(result: Tensor, metric: Metric, generator: torch.Generator) -> Tensor:
    """A random ``g`` such that ``(g * change).sum() ** 2`` is the change's loss, on average."""
    values = result.float()
    signs = torch.empty_like(values).bernoulli_(generator=generator).mul_(2).sub_(1)
    if metric == "KL":
        likely = values.softmax(-1)
        signs *= likely.sqrt()
        signs -= likely * signs.sum(-1, keepdim=True)
        return (signs / math.sqrt(2 * values.shape[:-1].numel())).to(result.dtype)
    ordinary = values.abs() < HUGE
    return (signs * ordinary / values.where(ordinary, 0).norm().clamp(min=1e-30)).to(result.dtype)


def _squared_in_runs(moves: Tensor) -> float:
    rows = torch.atleast_1d(moves).sum(-1).flatten()
    return float(sum(run.sum().square() for run in rows.tensor_split(_RUNS_OF_ROWS)))
