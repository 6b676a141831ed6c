"""Up to 16 rows of 16 bits times packed weights, with each warp on its own slice of the terms.

A slice lies within one group, so the tensor cores take whole-numbered steps and its sum is scaled
afterwards. Codes become floats two at a time, in the halves of a word: masked into the mantissa of
the power of two whose last bit is 1, which is then taken away together with the zero point.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

# fmt: off


@triton.jit
def slice_inputs(
    x, first, DEPTH: tl.constexpr, HALVES: tl.constexpr, COUNT: tl.constexpr, WHOLE: tl.constexpr,
    BY_WORDS: tl.constexpr,
):
    """Each half's terms as [slices, terms, rows], for COUNT blocks from each slice's ``first``."""
    SLICES: tl.constexpr = first.shape[0]
    ROWS: tl.constexpr = x.shape[2]
    places = tl.arange(0, COUNT * 16)[None, :, None]
    inputs = ()
    for half in tl.static_range(HALVES):
        terms = (first + places // 16) * (16 * HALVES) + 16 * half + places % 16
        values = tl.load(x + terms, (terms < DEPTH) | WHOLE, 0.0)
        if BY_WORDS:  # A word gives its bytes in the order 0, 2, 1, 3.
            values = values.reshape(SLICES, COUNT * 4, 2, 2, ROWS).permute(0, 1, 3, 2, 4)
        inputs += (values.reshape(SLICES, COUNT * 16, ROWS),)
    return inputs


@triton.jit
def slice_sums(
    codes, scales, channels, first, inputs,
    COUNT: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr, WHOLE: tl.constexpr,
):
    """The scaled products, as [slices, channels, rows]. Codes and scales start on a word."""
    dtype: tl.constexpr = scales.dtype.element_ty
    UNIT: tl.constexpr = 128.0 if dtype == tl.bfloat16 else 1024.0
    UNITS: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
    channels = channels.to(tl.int64)[None, :, None]
    groups = channels * GROUPS + tl.minimum(first, BLOCKS - 1) // (BLOCKS // GROUPS)
    if codes.dtype.element_ty == tl.uint8:
        words = _load(codes.to(tl.pointer_type(tl.int32)), channels, first, 4, COUNT, BLOCKS, WHOLE)
        scale, zero = _halves(tl.load(scales.to(tl.pointer_type(tl.int32)) + groups), dtype)
        zero += tl.full((), UNIT, dtype)
        # UNITS again. Hidden from the compiler, they and a mask are one instruction.
        units = (zero.to(tl.int16, bitcast=True).to(tl.int32) & 0x7FF0) * 0x10001
        total = tl.dot(_steps(_pairs(words) & 0x000F000F | units, zero, zero), inputs[0])
        steps = _steps(_pairs(words >> 4) & 0x000F000F | units, zero, zero)
        total = tl.dot(steps, inputs[1], total)
    else:
        scale = tl.load(scales + groups)
        if codes.dtype.element_ty == tl.int8:  # The sign bit stands for -128.
            words = codes.to(tl.pointer_type(tl.int32))
            pairs = _pairs(_load(words, channels, first, 4, COUNT, BLOCKS, WHOLE))
            steps = _steps(pairs & 0x007F007F | UNITS, *_halves(pairs & 0x00800080 | UNITS, dtype))
        else:
            steps = _load(codes, channels, first, 16, COUNT, BLOCKS, WHOLE)
            # The direct conversion to bfloat16 runs at an eighth of the rate.
            steps = (steps.to(tl.float32) if dtype == tl.bfloat16 else steps).to(dtype)
        total = tl.dot(steps, inputs[0])
    return total * scale.to(tl.float32)


@triton.jit
def _load(
    codes, channels, first,
    OF_A_BLOCK: tl.constexpr, COUNT: tl.constexpr, BLOCKS: tl.constexpr, WHOLE: tl.constexpr,
):
    places = first * OF_A_BLOCK + tl.arange(0, COUNT * OF_A_BLOCK)[None, None, :]
    inside = (places < BLOCKS * OF_A_BLOCK) | WHOLE
    codes += channels * (BLOCKS * OF_A_BLOCK) + places
    return tl.load(codes, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _pairs(words):
    """Two words for each, whose halves start with its bytes 0 and 2, and then 1 and 3."""
    return tl.interleave(words, words >> 8)


@triton.jit
def _halves(words, dtype: tl.constexpr):
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return low.to(dtype, bitcast=True), high.to(dtype, bitcast=True)


@triton.jit
def _steps(pairs, low_zero, high_zero):
    low, high = _halves(pairs, low_zero.dtype)
    high -= high_zero  # In the other order, LLVM swaps the halves of each word and swaps them back.
    return tl.interleave(low - low_zero, high)
