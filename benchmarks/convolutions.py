"""A convolution with a bias and a ReLU, against cuDNN followed by one pass over its result.

python -m benchmarks.convolutions
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.operators import normal
from benchmarks.structure import row
from benchmarks.timing import print_table
from fxsurgery import ops
from fxsurgery.ir.calling import in_order
from fxsurgery.ops.convolution import weight_order

EPILOGUE = "v1; t0 = add(acc, row0); t1 = relu(t0); return bf16 t1"
# Samples, their side, channels, filters, the window's side, its stride, and groups.
CASES = (
    (128, 224, 3, 64, 7, 2, 1),
    (128, 56, 64, 64, 3, 1, 1),
    (128, 14, 256, 256, 3, 1, 1),
    (8, 64, 320, 320, 3, 1, 1),
    (128, 28, 256, 256, 3, 1, 16),
    (128, 56, 144, 144, 3, 1, 144),
    (128, 56, 96, 96, 7, 1, 96),
)


def convolution(*case: int) -> Any:
    samples, side, channels, filters, taps, stride, groups = case
    x = normal(samples, side, side, channels)
    weight = normal(filters, taps, taps, channels // groups)
    stored = in_order(weight, weight_order(weight, [stride] * 2, [1, 1], groups))
    window = [stride] * 2, [taps // 2] * 4, [1, 1], groups
    # The bias is zero, so that the peer's one pass can be a plain ReLU.
    ours = partial(ops.conv_epilogue, x, stored, [weight.new_zeros(filters)], EPILOGUE, *window)
    factors = x.movedim(-1, 1), weight.movedim(-1, 1)
    peer = partial(F.conv2d, *factors, None, stride, taps // 2, 1, groups)
    work = f"{samples} x {side} x {side} x {channels} to {filters}, {taps} x {taps}"
    work += f", stride {stride}, {groups} groups"
    return row(work, lambda: ours()[0], lambda: peer().relu_().movedim(1, -1), 1.0)


if __name__ == "__main__":
    with torch.no_grad():
        print_table("Against cuDNN and a ReLU, in us", [convolution(*case) for case in CASES])
