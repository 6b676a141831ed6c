"""Random epilogues, and operands for them."""

import torch

from fxsurgery.epilogue.builder import Builder, Value
from fxsurgery.epilogue.expression import KINDS, OPERATIONS

GELU_RESIDUAL = "v1; t0 = add(acc, row0); t1 = gelu(t0); t2 = add(t1, tile1); return {} t2"
SWIGLU = "v1; t0 = silu(acc); t1 = mul(t0, acc2); return {} t1"
_CONSTANTS = (0.0, -0.0, 0.5, 1.0, -1.5, 2.0, 1e-3, 0.3)
_JUMPS = ("eq", "ne", "lt", "le", "gt", "ge", "to_bf16", "to_f16")


def random_epilogue(rng, dtypes=(torch.bfloat16,), gated=False, operations=OPERATIONS, size=10):
    """A well-conditioned expression, in which most of the steps that are drawn are used.

    What jumps (comparisons and roundings) reads leaves alone: they are exact on ``operands``.
    """
    builder = Builder()
    apply = builder.apply
    accumulators = builder.accumulators[: 1 + gated]
    leaves = [*accumulators, *(builder.input(f"b{i}", rng.choice(KINDS)) for i in range(3))]
    numbers, truths = list(leaves), [apply("gt", accumulators[0], 0.25)]
    total = accumulators[-1]
    for _ in range(size):
        name = rng.choice(list(operations))
        pool = leaves if name in _JUMPS else numbers
        takes = OPERATIONS[name].takes
        operands = [rng.choice(truths if letter == "t" else pool) for letter in takes]
        if takes.count("n") > 1 and rng.random() < 0.3:
            operands[rng.choice((-1, -2))] = rng.choice(_CONSTANTS)
        if name in ("log", "sqrt", "rsqrt", "pow", "div"):
            place = -1 if name == "div" else 0
            operands[place] = apply("add", apply("abs", operands[place]), 0.5)
        if name in ("exp", "pow"):
            operands[-1] = apply("clamp", operands[-1], -1.5, 1.5)
        value = apply(name, *operands)
        if isinstance(value, Value):
            (truths if value.is_truth else numbers).append(value)
            total = apply("add", total, builder.number(value))
    candidates = [n for n in numbers if n.from_matmul]
    values = [*rng.sample(candidates, min(rng.randrange(3), len(candidates))), total]
    outputs = [(value, rng.choice(dtypes)) for value in values]
    outputs = [(truths[0] if dtype == torch.bool else value, dtype) for value, dtype in outputs]
    return builder.finish([(*output, f"out{index}") for index, output in enumerate(outputs)])


def operands(epilogue, leading, columns, terms, dtype, device, input_dtype=None):
    """``x, weight, inputs`` of a few bits each, so that every order of summing is exact."""

    def coarse(shape, most, step, dtype):
        return (torch.randint(-most, most + 1, shape, device=device) * step).to(dtype)

    shapes = {"scalar": (), "row": (columns,), "column": (*leading, 1), "tile": (*leading, columns)}
    x = coarse((*leading, terms), 4, 0.25, dtype)
    weight = coarse((columns * (1 + epilogue.gated), terms), 4, 0.0625, dtype)
    return x, weight, [coarse(shapes[k], 16, 0.125, input_dtype or dtype) for k in epilogue.kinds]
