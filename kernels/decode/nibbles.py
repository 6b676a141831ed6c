"""One row times int4 weights, with a mask and a multiply-add for each weight.

A code that is masked out of its word, and read as a float32, is a subnormal number: the code times
a power of two. GPUs multiply those at full rate, so the input takes the inverse power and no code
is converted. Zero points come off once for each block, times the sum of its inputs.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

_LIFT = tl.constexpr(64)  # Octaves, which keep the products far from both ends of the range.
_REST = tl.constexpr(2.0 ** (149 - 64))  # The least subnormal is 2^-149.
_LEAST_UNIT = tl.constexpr(2.0**-60)
# Of each code in a word. The last two lie in the exponent, and are shifted down first.
_POWERS = tl.constexpr(tuple(16 ** (place % 6) for place in range(8)))

# fmt: off


@triton.jit
def lifted(values):
    """From both halves of some blocks: the inputs by their code's place, each block's unit and sum.

    The first are [1, blocks, 4 words]. The unit is a power of two that they were divided by.
    """
    COUNT: tl.constexpr = values[0].shape[1] // 16
    low = values[0].to(tl.float32).reshape(1, COUNT, 4, 4)
    high = values[1].to(tl.float32).reshape(1, COUNT, 4, 4)
    largest = tl.max(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 3), 2)
    exponent = tl.maximum(largest, _LEAST_UNIT).to(tl.int32, bitcast=True) & 0x7F800000
    lift = (0x7F000000 - exponent + (_LIFT << 23)).to(tl.float32, bitcast=True)[:, :, None]
    inputs = ()
    for byte in tl.static_range(4):
        inputs += (_of_byte(low, byte) * (lift * (1 / _POWERS[2 * byte])),)
        inputs += (_of_byte(high, byte) * (lift * (1 / _POWERS[2 * byte + 1])),)
    return inputs, exponent.to(tl.float32, bitcast=True), tl.sum(tl.sum(low + high, 3), 2)


@triton.jit
def _of_byte(values, BYTE: tl.constexpr):
    return values.reshape(1, values.shape[1], 4, 2, 2).split()[BYTE % 2].split()[BYTE // 2]


@triton.jit
def block_sums(
    codes, scales, channel, first, inputs, unit, input_sum,
    HEIGHT: tl.constexpr, COUNT: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr,
):
    """The scaled products of HEIGHT channels from ``channel`` on, for COUNT blocks.

    Codes and scales start on a word, and a scale with its zero point is one.
    """
    dtype: tl.constexpr = scales.dtype.element_ty
    codes = codes.to(tl.pointer_type(tl.int32)) + channel.to(tl.int64) * (BLOCKS * 4)
    scales = scales.to(tl.pointer_type(tl.int32)) + channel.to(tl.int64) * GROUPS
    offsets = tl.arange(0, HEIGHT)[:, None]
    places = first * 4 + tl.arange(0, COUNT * 4)[None, :]
    inside = (places < BLOCKS * 4) | (BLOCKS % COUNT == 0)
    words = tl.load(codes + places + offsets * (BLOCKS * 4), inside, 0,
                    eviction_policy="evict_first").reshape(HEIGHT, COUNT, 4)
    total = (words & 15).to(tl.float32, bitcast=True) * inputs[0]
    for place in tl.static_range(1, 8):
        code = (words if place < 6 else words >> 24) & (15 * _POWERS[place])
        total = tl.fma(code.to(tl.float32, bitcast=True), inputs[place], total)
    groups = tl.minimum(first + tl.arange(0, COUNT)[None, :], BLOCKS - 1) // (BLOCKS // GROUPS)
    pairs = scales + groups + offsets * GROUPS
    pairs = tl.load(pairs.reshape(HEIGHT * COUNT)).reshape(HEIGHT, COUNT)
    scale = pairs.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    zero = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return (tl.sum(total, 2) * _REST * unit - zero * input_sum) * scale
