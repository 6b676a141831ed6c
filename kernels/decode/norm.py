"""A norm inside another kernel or just before it, rounded where its reference rounds."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def with_gain(normed, gain, places, inside, NORM: tl.constexpr, dtype: tl.constexpr):
    """``normed`` and the result are float32. The caller rounds the result."""
    if gain is not None:
        factor = tl.load(gain + places, inside, 0.0).to(tl.float32)
        if NORM == "after_cast":
            normed = normed.to(dtype).to(tl.float32)
        normed *= 1.0 + factor if NORM == "one_plus" else factor
    return normed


@triton.jit
def statistics(x, eps, DEPTH: tl.constexpr, SPAN: tl.constexpr, NORM: tl.constexpr):
    """The mean and the reciprocal deviation of the rows that start at ``x``."""
    mean, factor = 0.0, 1.0
    if NORM == "layer":
        mean = _total(x, 0.0, DEPTH, SPAN, False) / DEPTH
    if NORM != "none":
        factor = tl.rsqrt(_total(x, mean, DEPTH, SPAN, True) / DEPTH + tl.cast(eps, tl.float32))
    return mean, factor


@triton.jit
def _total(x, mean, DEPTH: tl.constexpr, SPAN: tl.constexpr, SQUARED: tl.constexpr):
    total = tl.zeros((x.shape[0], SPAN), tl.float32)
    for start in range(0, DEPTH, SPAN):
        terms = start + tl.arange(0, SPAN)[None, :]
        inside = (terms < DEPTH) | (DEPTH % SPAN == 0)
        values = tl.where(inside, tl.load(x + terms, inside, 0.0).to(tl.float32) - mean, 0.0)
        total += values * values if SQUARED else values
    return tl.sum(total, 1)[:, None]


@triton.jit
def normed_terms(x, gain, shift, terms, inside, mean, factor, NORM: tl.constexpr):
    """Some terms of those rows after the norm, if there is one. Zero where not ``inside``."""
    values = tl.load(x + terms, inside, 0.0)
    if NORM != "none":
        normed = (values.to(tl.float32) - mean) * factor
        normed = with_gain(normed, gain, terms, inside, NORM, values.dtype)
        if shift is not None:
            normed += tl.load(shift + terms, inside, 0.0).to(tl.float32)
        values = tl.where(inside, normed, 0.0).to(values.dtype)
    return values


@triton.jit
def norm_rows(
    out, x, gain, shift, eps,
    DEPTH: tl.constexpr, X_STEP: tl.constexpr, SPAN: tl.constexpr, NORM: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program for each row. The product that follows may start while it runs."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.full((1, 1), tl.program_id(0), tl.int64)
    x += row * X_STEP
    mean, factor = statistics(x, eps, DEPTH, SPAN, NORM)
    for start in range(0, DEPTH, SPAN):
        terms = start + tl.arange(0, SPAN)[None, :]
        values = normed_terms(x, gain, shift, terms, terms < DEPTH, mean, factor, NORM)
        tl.store(out + row * DEPTH + terms, values, terms < DEPTH)
