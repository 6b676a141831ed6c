"""Apply each mutant of a rewrite, and ask both verification and the oracle."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import fxsurgery as fxs
from benchmarks.mutations import oracle
from benchmarks.mutations.corpus import Rewrite
from benchmarks.mutations.mutants import mutants
from fxsurgery.ir.program import Program
from tests.verify.planted import with_kernel


class Model(nn.Module):
    def __init__(self, function: Callable[..., Any], weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        return self.function(*inputs, *self.weights)


def captured(rewrite: Rewrite, dtype: str) -> Program:
    given = list(zip(oracle.operands(rewrite), oracle.example(rewrite, dtype), strict=True))
    weights = [x for (_, kind, _), x in given if kind == "w"]
    inputs = given[: len(given) - len(weights)]
    size = torch.export.Dim("N", min=oracle.LEAST_SIZE, max=oracle.MOST_SIZE)
    shapes = [{axis: size for axis, n in enumerate(shape) if n == "N"} for (*_, shape), _ in inputs]
    model = Model(oracle.compiled(rewrite, rewrite.old, dtype), weights).eval()
    return fxs.Surgery(model, ([x for _, x in inputs],), dynamic_shapes=(shapes,)).program


def verified(program: Program, rewrite: Rewrite, new: Callable[..., Any]) -> fxs.Report | None:
    """None if ``apply`` refuses the rewrite, as it does one of another shape or dtype."""
    (result,) = program.graph.output_node().all_input_nodes
    placeholders = program.graph.find_nodes(op="placeholder")
    operands = [*program.user_inputs, *(n for n in placeholders if n not in program.user_inputs)]
    named = dict(zip((name for name, _, _ in oracle.operands(rewrite)), operands, strict=True))

    @fxs.rule(root=result.target, accuracy=rewrite.accuracy)
    def mutant(at: fxs.Cursor) -> Any:
        return at.replace(new, **named) if at.node is result else None

    s = fxs.Surgery(program)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was rewritten", fxs.SurgeryWarning)
        step = s.apply(mutant)
    return s.verify(device="cpu") if step.matches else None


@dataclass(frozen=True)
class Outcome:
    """``witness`` is how the oracle saw it go wrong, and ``failure`` how verification did."""

    name: str
    kind: str
    source: str
    standing: oracle.Standing
    witness: str
    failure: str


def outcomes(rewrite: Rewrite, dtype: str, as_kernels: bool) -> Iterator[Outcome]:
    """That of the rewrite ``unchanged``, and of each mutant that can be applied."""
    program, right = captured(rewrite, dtype), oracle.compiled(rewrite, rewrite.new, dtype)
    example = oracle.example(rewrite, dtype)
    for source, kind in {rewrite.new: "unchanged", **mutants(rewrite.new)}.items():
        new = oracle.compiled(rewrite, source, dtype)
        if as_kernels and not _gives_the_same_type(new, right, example):
            continue
        report = verified(program, rewrite, with_kernel(right, new) if as_kernels else new)
        assert report is not None or kind != "unchanged", f"{rewrite.name} does not apply"
        if report is not None:
            judged = oracle.judge(rewrite, source, dtype, as_kernel=as_kernels)
            failure = report.failures[0].reason if report.failures else ""
            yield Outcome(f"{rewrite.name}, {dtype}", kind, source, *judged, failure)


def _gives_the_same_type(new: Any, right: Any, example: list[torch.Tensor]) -> bool:
    """A kernel that fails on its first call would be too easy a catch."""
    try:
        got, wanted = new(*example), right(*example)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return bool((got.shape, got.dtype) == (wanted.shape, wanted.dtype))
