"""Build an epilogue value by value: checked, shared, and put in canonical order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxsurgery.epilogue.expression import (
    ACCUMULATORS,
    DTYPES,
    MOST_DEPTH,
    MOST_INPUTS,
    MOST_OUTPUTS,
    MOST_STEPS,
    OPERATIONS,
    ROUNDINGS,
    Epilogue,
    EpilogueError,
    Input,
    Kind,
    Operand,
    Output,
    Step,
)
from fxsurgery.epilogue.reference import FUNCTIONS
from fxsurgery.errors import suggestion
from fxsurgery.ir import shims

_FLOAT32_OVERFLOWS_AT = 2.0**128 - 2.0**103


@dataclass(frozen=True, eq=False)
class Value:
    """A leaf (an accumulator's name or an input's kind as ``operation``), or an operation."""

    operation: str
    operands: tuple[Term, ...] = ()
    buffer: str = ""
    is_truth: bool = False
    from_matmul: bool = False
    depth: int = 0


Term = Value | float | bool


def is_truth(term: Term) -> bool:
    return term.is_truth if isinstance(term, Value) else isinstance(term, bool)


class Builder:
    """Equal calls give the same ``Value``, and calls on constants alone give a constant."""

    def __init__(self) -> None:
        self.accumulators = tuple(Value(name, from_matmul=True) for name in ACCUMULATORS)
        self._made: dict[tuple[object, ...], Value] = {}

    def input(self, buffer: str, kind: Kind) -> Value:
        return self._made.setdefault((kind, buffer), Value(kind, buffer=buffer))

    def apply(self, operation: str, *operands: Term) -> Term:
        if operation not in OPERATIONS:
            hint = suggestion(operation, OPERATIONS)
            raise EpilogueError(f"An epilogue has no operation {operation!r}.{hint}")
        takes, gives = OPERATIONS[operation]
        if takes != "".join("t" if is_truth(operand) else "n" for operand in operands):
            wanted = ", ".join("truth" if letter == "t" else "number" for letter in takes)
            raise EpilogueError(f"{operation} takes ({wanted}).")
        operands = tuple(map(_in_range, operands))
        values = [operand for operand in operands if isinstance(operand, Value)]
        if not values:
            return _folded(operation, operands)
        if any(isinstance(operand, bool) for operand in operands):
            return self._with_known_truth(operation, operands)
        depth = 1 + max(value.depth for value in values)
        if depth > MOST_DEPTH:
            raise EpilogueError(f"An epilogue may be at most {MOST_DEPTH} operations deep.")
        # By their text, 0.0 differs from -0.0 and NaN equals itself.
        key = (operation, *(o if isinstance(o, Value) else repr(o) for o in operands))
        from_matmul = any(value.from_matmul for value in values)
        made = Value(operation, operands, "", gives == "t", from_matmul, depth)
        return self._made.setdefault(key, made)

    def number(self, term: Term) -> Term:
        return self.apply("to_f32", term) if is_truth(term) else term

    def truth(self, term: Term) -> Term:
        return term if is_truth(term) else self.apply("ne", term, 0.0)

    def cast(self, term: Term, dtype: torch.dtype) -> Term:
        """The value that a tensor of ``dtype`` would hold."""
        if dtype not in DTYPES.values():
            raise EpilogueError(f"An epilogue has no {dtype} values.")
        if dtype == torch.bool:
            return self.truth(term)
        rounding = ROUNDINGS.get(dtype)
        if is_truth(term) or rounding in (None, getattr(term, "operation", "")):
            return self.number(term)
        return self.apply(str(rounding), term)

    def power(self, base: Term, exponent: Term) -> Term:
        """``pow``, with the exponents that PyTorch computes by cheaper means done likewise."""
        if isinstance(exponent, float):
            if exponent in (0.5, -0.5):
                return self.apply("sqrt" if exponent > 0 else "rsqrt", base)
            if exponent in (-1, -2):
                return self.apply("div", 1.0, self.power(base, -exponent))
            if exponent in (2, 3):
                return self.apply("mul", self.power(base, exponent - 1), base)
            if exponent == 1:
                return base
        return self.apply("pow", base, exponent)

    def finish(self, outputs: Sequence[tuple[Term, torch.dtype, str]]) -> Epilogue:
        """The epilogue that stores each ``(value, dtype, buffer)``."""
        names: dict[Value, str] = dict(zip(self.accumulators, ACCUMULATORS, strict=True))
        inputs: list[Input] = []
        steps: list[Step] = []

        def name(term: Term) -> Operand:
            if not isinstance(term, Value):
                return term
            if term in names:
                return names[term]
            if term.operands:
                # Inner steps come first, so that inputs are numbered as the text first reads them.
                for operand in term.operands:
                    if isinstance(operand, Value) and operand.operands:
                        name(operand)
                operands = tuple(map(name, term.operands))
                names[term] = f"t{len(steps)}"
                steps.append(Step(names[term], term.operation, operands))
            else:
                names[term] = f"{term.operation}{len(inputs)}"
                inputs.append(Input(names[term], term.operation, term.buffer))  # type: ignore[arg-type]
            return names[term]

        stored = [Output(str(name(_stored(*output))), *output[1:]) for output in outputs]
        if not stored:
            raise EpilogueError("The epilogue has no output, so there is nothing to compute.")
        for what, count, most in (
            ("operations", len(steps), MOST_STEPS),
            ("inputs", len(inputs), MOST_INPUTS),
            ("outputs", len(stored), MOST_OUTPUTS),
        ):
            if count > most:
                raise EpilogueError(f"An epilogue may have at most {most} {what}, not {count}.")
        return Epilogue(tuple(inputs), tuple(steps), tuple(stored))

    def _with_known_truth(self, operation: str, operands: Sequence[Term]) -> Term:
        if operation == "where":
            return operands[1] if operands[0] else operands[2]
        known, other = operands if isinstance(operands[0], bool) else operands[::-1]
        if operation == "xor":
            return self.apply("not", other) if known else other
        return other if known == (operation == "and") else known


def _stored(term: Term, dtype: torch.dtype, buffer: str) -> Value:
    if dtype not in DTYPES.values():
        raise EpilogueError(f"The output {buffer} is {dtype}, which an epilogue cannot store.")
    if not (isinstance(term, Value) and term.from_matmul):
        raise EpilogueError(f"The output {buffer} does not depend on the product.")
    if term.is_truth != (dtype == torch.bool):
        raise EpilogueError(f"The output {buffer} must be bool if, and only if, it is a truth.")
    while isinstance(term, Value) and term.operation == ROUNDINGS.get(dtype):
        term = term.operands[0]  # The store rounds.
    assert isinstance(term, Value)
    return term


def _in_range(term: Term) -> Term:
    if isinstance(term, Value | bool):
        return term
    return math.copysign(math.inf, term) if abs(term) >= _FLOAT32_OVERFLOWS_AT else float(term)


def _folded(operation: str, operands: Sequence[Term]) -> Term:
    with shims.outside_any_trace():
        dtypes = (torch.bool if is_truth(operand) else torch.float64 for operand in operands)
        tensors = (torch.tensor(o, dtype=d) for o, d in zip(operands, dtypes, strict=True))
        return _in_range(FUNCTIONS[operation](*tensors).item())
