"""One pass over the rows of a matrix: add, normalise, gate, quantise.

Each stage is compiled in only when its operand is given::

    x + residual  ->  norm  ->  activation(x) * up  ->  store, or quantise and store

Values are rounded to the input's dtype after each stage, as eager PyTorch rounds them. A program
takes a tile of ROWS x BLOCK, which spans whole rows when a norm or a per-token scale needs them.
A scale that covers more than a tile takes two launches: the first only gathers the maximum.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    wide = x.to(tl.float32)
    if ACTIVATION == "gelu":
        y = 0.5 * wide * (1.0 + tl.erf(wide * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u); the factor is -2 sqrt(2 / pi) log2(e)
        y = wide / (1.0 + tl.exp2((wide + 0.044715 * wide * wide * wide) * -2.302208198144325))
    elif x.dtype == tl.float32:
        y = tl.div_rn(wide, 1.0 + libdevice.exp(-wide))
    else:
        # Half the instructions of the line above, and the same result for every bfloat16.
        y = wide / (1.0 + tl.exp2(wide * -1.4426950408889634))
    return y.to(x.dtype)


@triton.jit
def _normalise(
    x, inside, columns, width, eps, weight, bias, weight_step, bias_step, NORM: tl.constexpr
):
    y = x.to(tl.float32)
    if NORM == "layer" or NORM == "modulated":
        y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + tl.cast(eps, tl.float32))
    if weight is not None:
        gain = tl.load(weight + columns * weight_step, columns < width, 0.0).to(tl.float32)
        if NORM == "modulated":
            y = y.to(x.dtype).to(tl.float32) * (1.0 + gain).to(x.dtype).to(tl.float32)
            y, gain = y.to(x.dtype).to(tl.float32), 1.0
        if NORM == "after_cast":
            y = y.to(x.dtype).to(tl.float32)
        if NORM == "one_plus":
            gain += 1.0
        y *= gain
    if bias is not None:
        y += tl.load(bias + columns * bias_step, columns < width, 0.0).to(tl.float32)
    return y.to(x.dtype)


@triton.jit
def _magnitude_bits(x):
    # As integers these sort like |x|, with NaN on top: a maximum of them keeps NaN.
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_for(
    amax_bits,
    dtype: tl.constexpr,
    AMAX_FLOOR: tl.constexpr,
    DIVISOR: tl.constexpr,
    SCALE_FLOOR: tl.constexpr,
):
    amax = amax_bits.to(tl.float32, bitcast=True)
    amax = tl.maximum(amax, tl.full((), AMAX_FLOOR, tl.float32), tl.PropagateNan.ALL)
    # PyTorch on CUDA divides by a Python number by multiplying with its reciprocal.
    scale = amax.to(dtype).to(tl.float32) * tl.full((), 1.0 / DIVISOR, tl.float32)
    scale = tl.maximum(scale, tl.full((), SCALE_FLOOR, tl.float32), tl.PropagateNan.ALL)
    return scale.to(dtype).to(tl.float32)


@triton.jit
def _reciprocal(x):
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _divide(x, divisor):
    """``x / divisor`` as a true division rounds it, in three instructions for each element.

    The reciprocal is held to 44 bits as a sum of two parts. They have one sign, so that infinities
    and signed zeros come through.
    """
    size = tl.abs(divisor)
    boost = tl.where(size < 2.0**-64, 2.0**64, tl.where(size > 2.0**64, 2.0**-64, 1.0))
    divisor *= boost
    inverse = _reciprocal(divisor)
    high = inverse * (1.0 - 2.0**-22)
    low = tl.fma(-high, divisor, tl.full(divisor.shape, 1.0, tl.float32)) * inverse
    low = tl.where(low == low, low, inverse)  # the divisor is zero or infinite
    x *= boost
    return tl.fma(x, high, x * low)


@triton.jit
def _encode(
    x,
    scale,
    zero_point,
    code: tl.constexpr,
    LOWEST: tl.constexpr,
    NARROW: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    HOPPER: tl.constexpr,
):
    working: tl.constexpr = x.dtype if NARROW else tl.float32
    scale = scale.to(working).to(tl.float32)
    if RECIPROCAL:
        quotient = x.to(tl.float32) * _reciprocal(scale).to(working).to(tl.float32)
    else:
        quotient = _divide(x.to(tl.float32), scale)
    quotient = quotient.to(working).to(tl.float32)
    if code == tl.int8:
        offset = tl.cast(zero_point, tl.float32)
        quotient = tl.where(quotient == quotient, quotient, 0.0)
        quotient = tl.clamp(quotient, LOWEST - offset, 127.0 - offset)
        # Adding 1.5 * 2**23 rounds to the nearest even integer and leaves it in the low bits.
        codes = ((quotient + 12582912.0).to(tl.int32, bitcast=True) + offset.to(tl.int32)).to(
            tl.int8
        )
    else:
        if not HOPPER:
            # On Ada, Triton truncates to float16 first. A sticky bit keeps that from making a tie.
            bits = quotient.to(tl.int32, bitcast=True)
            quotient = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
        codes = quotient.to(code)  # cvt.satfinite: saturates at 448 and keeps NaN
    return codes


@triton.jit(do_not_specialize=["row_count", "sample_rows"])
def rowwise_kernel(
    out,
    x,
    other,
    total,
    weight,
    bias,
    static_scale,
    scales,
    amax,
    row_count,
    width,
    x_row_step,
    x_step,
    other_row_step,
    other_step,
    weight_step,
    bias_step,
    sample_rows,
    weight_sample_step,
    bias_sample_step,
    eps,
    zero_point,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT_ROWS: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATHER_AMAX: tl.constexpr,
    HOPPER: tl.constexpr,
    SCALING: tl.constexpr,
    LOWEST: tl.constexpr,
    AMAX_FLOOR: tl.constexpr,
    DIVISOR: tl.constexpr,
    SCALE_FLOOR: tl.constexpr,
    NARROW_SCALE: tl.constexpr,
    NARROW_QUOTIENT: tl.constexpr,
    RECIPROCAL: tl.constexpr,
):
    """``other`` is ``up`` where there is an activation, and otherwise the residual."""
    program = tl.program_id(0)
    across = tl.maximum(tl.cdiv(width, BLOCK), 1) if SPLIT_ROWS else 1
    rows = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first_column = (program % across).to(tl.int64) * BLOCK
    columns = first_column + tl.arange(0, BLOCK)[None, :]
    inside = (rows < row_count) & (columns < width)
    dense = rows * width + columns

    padding: tl.constexpr = 0.0 if ACTIVATION is None else 1.0  # dividing 0 takes a slow path
    y = tl.load(x + rows * x_row_step + columns * x_step, inside, padding)
    if other is not None:
        second = tl.load(other + rows * other_row_step + columns * other_step, inside, 0.0)
        if ACTIVATION is not None:
            activated = activate(y, ACTIVATION)
            y = (activated.to(tl.float32) * second.to(tl.float32)).to(y.dtype)
        else:
            y = (y.to(tl.float32) + second.to(tl.float32)).to(y.dtype)
            if not GATHER_AMAX:
                tl.store(total + dense, y, inside)
    if NORM == "modulated":  # Each sample has a weight and a bias of its own.
        samples = tl.minimum(rows, row_count - 1) // sample_rows
        weight += samples * weight_sample_step
        bias += samples * bias_sample_step
    if NORM is not None:
        y = _normalise(y, inside, columns, width, eps, weight, bias, weight_step, bias_step, NORM)

    if GATHER_AMAX:
        largest = tl.max(tl.where(inside, _magnitude_bits(y), 0), 1, keep_dims=True)
        if SCALING == "tensor":
            tl.atomic_max(amax, tl.max(largest), sem="relaxed")
        else:
            tl.atomic_max(amax + rows, largest, rows < row_count, sem="relaxed")
    elif SCALING is None:
        tl.store(out + dense, y, inside)
    else:
        if SCALING == "static":
            scale = tl.load(static_scale).to(tl.float32)
        else:
            if SCALING == "tensor":
                largest = tl.load(amax)
            elif amax is not None:
                largest = tl.load(amax + rows, rows < row_count, 0)
            elif SCALING == "token":
                largest = tl.max(_magnitude_bits(y), 1, keep_dims=True)
            else:
                y = tl.reshape(y, (ROWS, BLOCK // 128, 128))
                largest = tl.max(_magnitude_bits(y), 2, keep_dims=True)
            scale_dtype: tl.constexpr = y.dtype if NARROW_SCALE else tl.float32
            scale = _scale_for(largest, scale_dtype, AMAX_FLOOR, DIVISOR, SCALE_FLOOR)
        code: tl.constexpr = out.dtype.element_ty
        codes = _encode(y, scale, zero_point, code, LOWEST, NARROW_QUOTIENT, RECIPROCAL, HOPPER)
        tl.store(out + dense, tl.reshape(codes, (ROWS, BLOCK)), inside)

        if SCALING == "token":
            # Without the last comparison, the interpreter of Triton 3.9 makes integers of this.
            first = ((rows < row_count) & (first_column == 0)) != 0
            tl.store(scales + rows, scale, first)
        elif SCALING == "group128":
            groups = first_column // 128 + tl.arange(0, BLOCK // 128)[None, :]
            tl.store(
                scales + rows * (width // 128) + groups,
                tl.reshape(scale, (ROWS, BLOCK // 128)),
                (rows < row_count) & (groups < width // 128),
            )
        elif scales is not None:
            tl.store(scales, scale, program == 0)
