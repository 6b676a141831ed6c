"""A convolution with one filter for each channel, which has no use for the tensor cores.

A thread takes a few adjacent channels at ``SPAN`` positions along a line, so that a value which it
has loaded serves several taps. Its neighbours take more channels and then the lines below, which
read the same values again from L1.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from .implicit_gemm import within


# fmt: off
@triton.jit
def convolve(
    epilogue: tl.constexpr, KINDS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    x, weight, outputs, inputs, input_steps,
    samples, height, width, out_height, out_width, sample_step, line_step, column_step,
    channel_step, UNIT: tl.constexpr,
    CHANNELS: tl.constexpr, VECTOR: tl.constexpr, ABREAST: tl.constexpr, SPAN: tl.constexpr,
    THREADS: tl.constexpr, IS_HUGE: tl.constexpr,
):
    # fmt: on
    """``ABREAST`` threads of ``VECTOR`` channels each lie side by side. The weight is by tap."""
    BLOCKS: tl.constexpr = CHANNELS // (ABREAST * VECTOR)
    program = tl.program_id(0).to(tl.int64 if IS_HUGE else tl.int32)
    thread = program * THREADS + tl.arange(0, THREADS)[:, None]
    rest, spans = thread // ABREAST // out_height, tl.cdiv(out_width, SPAN)
    out_line = (thread // ABREAST % out_height).to(tl.int32)
    out_column = (rest // BLOCKS % spans * SPAN).to(tl.int32)
    sample, block = rest // BLOCKS // spans, rest % BLOCKS
    channel = (block * ABREAST + thread % ABREAST) * VECTOR + tl.arange(0, VECTOR)[None, :]
    is_there, sample = sample < samples, sample.to(tl.int64)

    left = out_column * ACROSS[1] - ACROSS[2]
    x += (sample * sample_step + left.to(tl.int64) * column_step) * UNIT
    x += channel.to(tl.int64) * channel_step
    totals = (tl.zeros((THREADS, VECTOR), tl.float32),) * SPAN
    for down in range(DOWN[0]):
        line = out_line * DOWN[1] - DOWN[2] + down * DOWN[3]
        start, inside = x + line.to(tl.int64) * line_step * UNIT, is_there & within(line, height)
        taps = weight + down * (ACROSS[0] * CHANNELS) + channel
        totals = _added(
            totals, start, taps, inside, left, width, column_step, UNIT, CHANNELS, ACROSS
        )

    row = (sample * out_height + out_line) * out_width + out_column
    for place in tl.static_range(SPAN):
        inside, values = is_there & (out_column + place < out_width), (totals[place],)
        for i in tl.static_range(len(inputs)):
            values += (_read(inputs[i], KINDS[i], input_steps[i], row + place, channel, inside),)
        results = epilogue(*values)
        for i in tl.static_range(len(outputs)):
            target = outputs[i] + (row + place) * CHANNELS + channel
            tl.store(target, results[i].to(target.dtype.element_ty), inside)


# fmt: off
@triton.jit
def _added(
    totals, start, taps, inside, left, width, step,
    UNIT: tl.constexpr, CHANNELS: tl.constexpr, ACROSS: tl.constexpr,
):
    # fmt: on
    """The totals after one more line of the window. The compiler drops a load that no tap reads."""
    seen, weights, after = (), (), ()
    for at in tl.static_range((len(totals) - 1) * ACROSS[1] + (ACROSS[0] - 1) * ACROSS[3] + 1):
        source = start + tl.cast(step, tl.int64) * (at * UNIT)
        seen += (tl.load(source, inside & within(left + at, width), 0.0).to(tl.float32),)
    for tap in tl.static_range(ACROSS[0]):
        weights += (tl.load(taps + tap * CHANNELS).to(tl.float32),)
    for place in tl.static_range(len(totals)):
        total = totals[place]
        for tap in tl.static_range(ACROSS[0]):
            total += seen[place * ACROSS[1] + tap * ACROSS[3]] * weights[tap]
        after += (total,)
    return after


@triton.jit
def _read(source, KIND: tl.constexpr, step, row, channel, inside):
    if KIND == "tile":
        value = tl.load(source + row * step + channel, inside, 0.0)
    elif KIND == "row":
        value = tl.load(source + channel)
    elif KIND == "column":
        value = tl.load(source + row, inside, 0.0)
    else:
        value = tl.load(source)
    return value.to(tl.float32)
