"""Linears become FP8 products, with the quantisation of their inputs left in sight."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.errors import RuleError
from fxsurgery.passes.quantize_weights import quantising_rule
from fxsurgery.passes.recognize.linears import LINEARS, as_given, check_linear, read_linear
from fxsurgery.passes.recognize.reading import call_if_fit
from fxsurgery.passes.weights.choices import Choices, globs_in, weight_name
from fxsurgery.passes.weights.fitting import WeightFitter
from fxsurgery.rewrite import (
    Cursor,
    GraphReader,
    Proposal,
    Rule,
    make_pass,
    precomputed,
    refuse,
    require,
    rule,
)

_FLOOR = 1e-12  # A row of zeros would otherwise get the scale 0, and NaN for codes.
_PER_ROW = ops.QuantScheme("fp8_e4m3", "token", amax_floor=_FLOOR)
_ELEMENTS_AT_ONCE = 1 << 26
_STATIC = ops.QuantScheme("fp8_e4m3", "static")


def _quantised_rows(weight: Tensor) -> tuple[Tensor, ...]:
    """A large weight goes in pieces, since each step copies it in float32."""
    if weight.numel() <= _ELEMENTS_AT_ONCE:
        return tuple(ops.quantize.reference(weight, None, str(_PER_ROW)))
    rows = max(1, _ELEMENTS_AT_ONCE // weight.shape[1])
    pieces = [
        ops.quantize.reference(weight[start : start + rows], None, str(_PER_ROW))
        for start in range(0, len(weight), rows)
    ]
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    flattened: bool,
    amax: float | None,
) -> Tensor:
    if amax is None:
        codes, scale = call_if_fit(ops.quantize, x, None, str(_PER_ROW))
    else:
        unit = amax / _STATIC.highest
        scale = precomputed(torch.full((), unit, dtype=torch.float32, device=x.device), "x_scale")
        codes, _ = call_if_fit(ops.quantize, x, scale, str(_STATIC))
    weight_codes, weight_scale = _quantised_rows(weight.t() if transposed else weight)
    result = call_if_fit(
        ops.scaled_linear,
        codes,
        scale,
        precomputed(weight_codes, "weight_codes"),
        precomputed(weight_scale.squeeze(-1), "weight_scale"),
        bias,
        x.dtype,
    )
    return as_given(result, flattened)


@make_pass
def quantize_fp8(
    skip: str | Sequence[str] = (), amax: Mapping[str, float] | None = None
) -> list[Rule]:
    """Turn linears into FP8 products: per-channel weights, per-token activations. Lossy.

    ``skip`` names modules to leave alone, as globs. With ``amax``, from ``passes.calibrate``,
    each linear's input gets a static scale, unless it was all zeros. Stacks of experts get FP8
    weights, and keep their activations.
    """
    globs = globs_in(skip)
    if amax is not None and not (
        isinstance(amax, Mapping)
        and all(isinstance(top, int | float) and 0 <= top < math.inf for top in amax.values())
    ):
        raise RuleError(
            "amax must give a finite magnitude for each weight's name. "
            "Measure them with passes.calibrate(s.program, inputs)."
        )

    @rule(root=LINEARS, accuracy="lossy")
    def linear_to_fp8(at: Cursor) -> Proposal | None:
        if at.program is not None and at.memo.setdefault(linear_to_fp8, at.node) is at.node:
            for glob in globs:  # A mistyped name would quantise the very layer that was to stay.
                at.program.check_module(glob)
        linear = read_linear(at, at.node)
        if linear is None or any(at.graph.is_within(at.node, glob) for glob in globs):
            return None
        if reason := check_linear(at, at.node, linear):
            refuse(reason)
        require(at.graph.dialect.name != "edge", "ExecuTorch's edge dialect has no FP8")
        largest = None
        if amax is not None:
            name = weight_name(at.program, linear.weight)
            require(name in amax, f"amax has no entry for {name}: calibrate the current program")
            # Zeros say nothing of the inputs to come, as with an expert that no token reached.
            largest = float(amax[name]) if amax[name] >= _FLOOR else None
        return at.replace(fp8_linear, *linear, largest, share=True)

    choices = Choices("fp8", None, globs, routers=False)
    stacks = quantising_rule("experts_to_fp8", "fp8", choices, WeightFitter(choices), True)
    return [linear_to_fp8, stacks]


class _Magnitudes(fx.Interpreter):
    """Notes the largest magnitude that meets each weight in a product."""

    def __init__(self, program: Any) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._program = program
        self._reader = GraphReader(program.graph_module, program.dialect, weights=program.constants)
        self.largest: dict[str, float] = defaultdict(float)

    def run_node(self, n: Node) -> Any:
        if n.target in LINEARS:
            operands: Any = n.args[1:] if n.target is torch.ops.aten.addmm.default else n.args
            values, weight = self.env[operands[0]], operands[1]
            if self._reader.is_constant(weight) and values.numel():
                name, top = weight_name(self._program, weight), float(values.abs().amax())
                if not math.isfinite(top):
                    raise RuleError(f"The input of {n.name} holds {top}. Calibrate on other data.")
                self.largest[name] = max(self.largest[name], top)
        return super().run_node(n)


def calibrate(program: Any, inputs: Iterable[Any]) -> dict[str, float]:
    """The largest input magnitude of each linear, by its weight's name, for ``quantize_fp8``.

    Each of ``inputs`` is one call's: a tensor, a tuple of arguments, a mapping of keywords
    (a tokenizer's output), or ``(args, kwargs)``.
    """
    if not hasattr(program, "flat_inputs") or isinstance(inputs, Tensor | Mapping):
        raise RuleError("Write passes.calibrate(s.program, [first_inputs, second_inputs, ...]).")
    magnitudes, calls = _Magnitudes(program), 0
    for given in inputs:
        with torch.no_grad():
            magnitudes.run(
                *program.flat_inputs(program.one_call(given)), enable_io_processing=False
            )
        calls += 1
    if not calls:
        raise RuleError("There is nothing to calibrate on: give the inputs of at least one call.")
    return dict(magnitudes.largest)
