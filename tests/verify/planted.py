"""A bf16 model made of parts, a right rewrite of each part, and bugs planted in those rewrites.

A bug in a rule is a wrong replacement. A bug in a kernel is a custom op whose reference is right.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery.ops.registration import register_op

WIDTH, HIDDEN, HEADS, LENGTH = 64, 256, 4, 20
EPS, SCALE, CODE_SIZE, TILE = 1e-6, 0.3, 0.02, 16
FP8 = torch.float8_e4m3fn

# ---------------------------------------------------------------- the parts, as the model has them


def norm(x, weight):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def rotate(x, cos, sin):
    return x * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * sin


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, scale=SCALE, enable_gqa=True)


def recall(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def gate(gate, up):
    return F.silu(gate) * up


def quantise(x):
    return (x.float() / CODE_SIZE).clamp(-448.0, 448.0).to(FP8)


def project(x, weight, bias):
    return F.linear(x, weight, bias)


def activate(x):
    return F.gelu(x)


def pool(x):
    return x.mean(1, keepdim=True)


def centre(x):
    return F.layer_norm(x, (WIDTH,), eps=1e-5)


class Part(nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        for function in (rotate, attend, recall, gate, quantise, activate, pool, centre):
            self.add_module(function.__name__, Part(function))
        self.norm = Part(norm, 1 + 0.1 * torch.randn(WIDTH))
        weight = torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
        self.project = Part(project, weight, 0.02 * torch.randn(WIDTH))
        self.qkv, self.widen = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * HIDDEN)
        self.memory = nn.Parameter(torch.randn(2, 2, HEADS, 48, 16))

    def forward(self, x, cos, sin, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, 16)).transpose(1, 2).split([4, 2, 2], 1)
        q = self.rotate(q, cos, sin)
        mixed = self.attend(q, k, v, mask) + self.recall(q, self.memory[0], self.memory[1])
        x = x + mixed.transpose(1, 2).flatten(2)
        hidden = self.gate(*self.widen(self.centre(x)).chunk(2, -1))
        hidden = self.quantise(hidden).to(x.dtype) * CODE_SIZE
        return x + self.activate(self.project(hidden)) + self.pool(x)


class Specimen(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, x, visible):
        angles = torch.arange(x.shape[1]).unsqueeze(-1) * 0.6 ** (torch.arange(16) % 8)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, visible[:, None, None])
        return x


@functools.cache
def specimen():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Specimen(layers=2).bfloat16().eval()
        inputs = torch.randn(2, LENGTH, WIDTH).bfloat16(), torch.rand(2, LENGTH) < 0.8
    length = {1: torch.export.Dim("length", min=4, max=40)}
    return fxs.Surgery(model, inputs, dynamic_shapes=(length, length)).program


# ------------------------------------------------------------------------- rewrites, with switches


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def new_norm(x, weight, eps=EPS):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def new_rotate(x, cos, sin, sign=1):
    turned = torch.cat((-x[..., 8:], x[..., :8]), -1)
    return (wide(x) * cos + sign * wide(turned) * sin).to(x.dtype)


def softmax_attention(q, k, v, visible, scale, softmax=lambda scores: scores.softmax(-1)):
    scores = (wide(q) @ wide(k).mT * scale).masked_fill(~visible, -math.inf)
    weights = softmax(scores).masked_fill(~visible.any(-1, keepdim=True), 0.0)
    return (weights @ wide(v)).to(q.dtype)


def new_attend(q, k, v, mask, scale=SCALE, repeat=lambda x: x.repeat_interleave(2, 1), **options):
    return softmax_attention(q, repeat(k), repeat(v), mask, scale, **options)


def new_recall(q, k, v, offset=lambda queries, keys: 0):
    rows = torch.arange(q.shape[2]).unsqueeze(-1) + offset(q.shape[2], k.shape[2])
    return softmax_attention(q, k, v, torch.arange(k.shape[2]) <= rows, 0.25)


def new_gate(gate, up):
    return (wide(gate) * wide(gate).sigmoid() * up).to(gate.dtype)


def new_quantise(x, limit=448.0):
    return (wide(x) * (1 / CODE_SIZE)).clamp(-limit, limit).to(FP8)


def new_project(x, weight, bias):
    return (wide(x) @ wide(weight).T + bias).to(x.dtype)


def new_activate(x):
    return (0.5 * wide(x) * (1 + torch.erf(wide(x) * 0.7071067811865476))).to(x.dtype)


def new_pool(x):
    return (wide(x).sum(1, keepdim=True) / x.shape[1]).to(x.dtype)


def new_centre(x, correction=0):
    variance, mean = torch.var_mean(wide(x), -1, correction=correction, keepdim=True)
    return ((wide(x) - mean) * torch.rsqrt(variance + 1e-5)).to(x.dtype)


RIGHT = {
    norm: lambda x, weight: new_norm(x, weight),
    rotate: lambda x, cos, sin: new_rotate(x, cos, sin),
    attend: lambda q, k, v, mask: new_attend(q, k, v, mask),
    recall: lambda q, k, v: new_recall(q, k, v),
    gate: new_gate,
    quantise: lambda x: new_quantise(x),
    project: new_project,
    activate: new_activate,
    pool: new_pool,
    centre: lambda x: new_centre(x),
}

# ---------------------------------------------------------------------------------------- the bugs


def eps_outside_the_root(x, weight):
    h = wide(x)
    return weight * (h / (h.pow(2).mean(-1, keepdim=True).sqrt() + EPS)).to(x.dtype)


def accumulated_in_bf16(x, weight, bias):
    total = bias.expand(*x.shape[:-1], -1)
    for tile, weights in zip(x.split(TILE, -1), weight.split(TILE, -1), strict=True):
        total = (total + tile.float() @ weights.float().T).to(x.dtype)
    return total


def last_tile_unwritten(gate, up):
    result = new_gate(gate, up).flatten(0, 1)
    result[len(result) // TILE * TILE :] = 0.0
    return result.view(gate.shape)


def one_element_unwritten(x):
    result = new_activate(x).contiguous()
    result.view(-1)[-1] = 0.0
    return result


def strides_ignored(gate, up):
    def as_dense(x):
        return x.as_strided(x.shape, (x.shape[1] * x.shape[2], x.shape[2], 1))

    return new_gate(as_dense(gate), as_dense(up))


def input_overwritten(x):
    result = new_activate(x)
    x.copy_(result)
    return result


def softmax_without_its_maximum(scores):
    return scores.exp() / scores.exp().sum(-1, keepdim=True)


def squares_in_float16(x, weight):
    return weight * (x * torch.rsqrt(x.half().pow(2).float().mean(-1, True) + EPS)).to(x.dtype)


def codes_truncated(x):
    scaled = (x.float() / CODE_SIZE).clamp(-448.0, 448.0)
    return (scaled.view(torch.int32) & -(1 << 20)).view(torch.float32).to(FP8)


def rows_baked_in(x):
    result = torch.zeros_like(x)
    result[:, :LENGTH] = new_centre(x[:, :LENGTH])
    return result


@dataclass(frozen=True)
class Bug:
    part: Callable
    wrong: Callable
    in_kernel: bool = False


def _in_kernel(part, wrong):
    return Bug(part, wrong, in_kernel=True)


BUGS = {
    "eps x10": Bug(norm, lambda x, w: new_norm(x, w, 10 * EPS)),
    "eps dropped": Bug(norm, lambda x, w: new_norm(x, w, 0.0)),
    "eps outside the root": Bug(norm, eps_outside_the_root),
    "gain dropped": Bug(norm, lambda x, w: new_norm(x, None)),
    "rotated the wrong way": Bug(rotate, lambda x, cos, sin: new_rotate(x, cos, sin, -1)),
    "scale dropped": Bug(attend, lambda q, k, v, m: new_attend(q, k, v, m, scale=0.25)),
    "mask inverted": Bug(attend, lambda q, k, v, m: new_attend(q, k, v, ~m)),
    "mask dropped": Bug(attend, lambda q, k, v, m: new_attend(q, k, v, torch.ones_like(m))),
    "GQA heads paired wrongly": Bug(
        attend, lambda q, k, v, m: new_attend(q, k, v, m, repeat=lambda x: x.repeat(1, 2, 1, 1))
    ),
    "causal anchored at the wrong corner": Bug(
        recall, lambda q, k, v: new_recall(q, k, v, lambda queries, keys: keys - queries)
    ),
    "causal off by one": Bug(recall, lambda q, k, v: new_recall(q, k, v, lambda *sizes: 1)),
    "gate and up swapped": Bug(gate, lambda gate, up: new_gate(up, gate)),
    "clamp missing": Bug(quantise, lambda x: (wide(x) / CODE_SIZE).to(FP8)),
    "clamp at 240": Bug(quantise, lambda x: new_quantise(x, 240.0)),
    "bias dropped": Bug(project, lambda x, w, b: F.linear(x, w)),
    "tanh for erf GELU": Bug(activate, lambda x: F.gelu(x, approximate="tanh")),
    "sigmoid for erf GELU": Bug(activate, lambda x: x * torch.sigmoid(1.702 * x)),
    "constant of four digits": Bug(activate, lambda x: 0.5 * x * (1 + torch.erf(x * 0.7072))),
    "length baked in": Bug(pool, lambda x: (wide(x).sum(1, True) / LENGTH).to(x.dtype)),
    "unbiased variance": Bug(centre, lambda x: new_centre(x, correction=1)),
    "kernel: bf16 accumulation": _in_kernel(project, accumulated_in_bf16),
    "kernel: last column skipped": _in_kernel(
        project, lambda x, w, b: new_project(x[..., :-1], w[:, :-1], b)
    ),
    "kernel: last tile unwritten": _in_kernel(gate, last_tile_unwritten),
    "kernel: one element unwritten": _in_kernel(activate, one_element_unwritten),
    "kernel: strides ignored": _in_kernel(gate, strides_ignored),
    "kernel: input overwritten": _in_kernel(activate, input_overwritten),
    "kernel: wrong dtype": _in_kernel(activate, lambda x: new_activate(x.float()).half()),
    "kernel: eps x10": _in_kernel(norm, lambda x, w: new_norm(x, w, 10 * EPS)),
    "kernel: squares in float16": _in_kernel(norm, squares_in_float16),
    "kernel: softmax without its maximum": _in_kernel(
        attend, lambda q, k, v, m: new_attend(q, k, v, m, softmax=softmax_without_its_maximum)
    ),
    "kernel: codes truncated": _in_kernel(quantise, codes_truncated),
    "kernel: rows baked in": _in_kernel(centre, rows_baked_in),
}

_KERNELS = torch.library.Library("planted", "FRAGMENT")


@functools.cache
def with_kernel(reference, kernel):
    """A function that calls a new custom op, which runs ``kernel`` on every device."""
    name = f"op_{with_kernel.cache_info().misses}"
    op = register_op(
        f"{name}(Tensor[] operands) -> Tensor",
        reference=lambda operands: reference(*operands),
        kernel=lambda operands: kernel(*operands).contiguous(),
        fake=lambda operands: (like := reference(*operands)).new_empty(like.shape),
        namespace="planted",
    )
    _KERNELS.impl(name, lambda operands: kernel(*operands).contiguous(), "CPU")
    return lambda **operands: op(list(operands.values()))


@functools.cache
def right_rule(part, in_kernel=False):
    function = with_kernel(RIGHT[part], RIGHT[part]) if in_kernel else RIGHT[part]
    return fxs.rule(pattern=part, name="right")(function)


def wrong_rule(bug):
    function = with_kernel(RIGHT[bug.part], bug.wrong) if bug.in_kernel else bug.wrong
    return fxs.rule(pattern=bug.part, name="wrong")(function)
