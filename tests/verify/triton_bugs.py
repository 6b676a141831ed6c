"""A Triton RMSNorm and a Triton matrix product, with switches that plant bugs in them."""

import torch
import triton
import triton.language as tl


@triton.jit
def _norm(out, x, weight, rows, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    h = tl.load(x + row * WIDTH + column, row < rows, 0.0).to(tl.float32)
    normed = h * tl.rsqrt(tl.sum(h * h, 1)[:, None] / WIDTH + eps)
    tl.store(out + row * WIDTH + column, normed * tl.load(weight + column), row < rows)


def norm(x, weight, *, eps, tiles=triton.cdiv):
    x = x.contiguous()
    out, rows = torch.empty_like(x), x.shape[:-1].numel()
    _norm[(tiles(rows, 16),)](out, x, weight, rows, eps, x.shape[-1], 16)
    return out


@triton.jit
def _project(out, x, weight, bias, K: tl.constexpr, N: tl.constexpr, NARROW: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, N)
    total = tl.load(bias + column).to(tl.float32)
    for k in range(K):
        total += tl.load(x + row * K + k).to(tl.float32) * tl.load(weight + column * K + k)
        if NARROW:
            total = total.to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + row * N + column, total)


def project(x, weight, bias, *, narrow=False):
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], len(weight))
    _project[(x.shape[:-1].numel(),)](out, x, weight, bias, x.shape[-1], len(weight), narrow)
    return out
