"""Right rewrites, as source text, for ``benchmarks.mutations`` to spoil."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rewrite:
    """``old`` and ``new`` are statements, of which the last is the result.

    ``inputs`` has a word ``name:kind:shape`` for each. The kinds are ``f`` (a float of the model's
    dtype ``T``), ``p`` (a positive one), ``w`` (a weight), ``m`` (a mask), ``n`` (an integer) and
    ``i`` (an index under 24). A size ``N`` is dynamic, from 3 to 1024.
    """

    name: str
    inputs: str
    old: str
    new: str
    dtypes: tuple[str, ...] = ("float32", "bfloat16")
    accuracy: str = "rounding"


_QKV = "q:f:2x2x6x8 k:f:2x2x6x8 v:f:2x2x6x8"
_ONCE = ("float32",)

REWRITES = (
    Rewrite(
        "rms norm",
        "x:f:16x16 w:w:16",
        "F.rms_norm(x, (16,), w, 1e-6)",
        "h = x.to(F32); (h * torch.rsqrt(h.pow(2).mean(dim=-1, keepdim=True) + 1e-6) * w).to(T)",
    ),
    Rewrite(
        "layer norm",
        "x:f:16x16 w:w:16 b:w:16",
        "F.layer_norm(x, (16,), w, b, 1e-5)",
        "h = x.to(F32); c = h - h.mean(dim=-1, keepdim=True); "
        "var = (c * c).sum(dim=-1, keepdim=True) / 16; (c / (var + 1e-5).sqrt() * w + b).to(T)",
    ),
    Rewrite(
        "unit length",
        "x:f:12x12",
        "F.normalize(x, dim=-1, eps=1e-4)",
        "h = x.to(F32); (h / h.pow(2).sum(dim=-1, keepdim=True).sqrt().clamp(min=1e-4)).to(T)",
    ),
    Rewrite(
        "tanh GELU",
        "x:f:8x16",
        "F.gelu(x, approximate='tanh')",
        "h = x.to(F32); "
        "(0.5 * h * (1 + torch.tanh(0.7978845608028654 * (h + 0.044715 * h ** 3)))).to(T)",
    ),
    Rewrite(
        "SwiGLU",
        "x:f:8x32",
        "a, b = x.chunk(2, -1); F.silu(a) * b",
        "a = x[:, 0:16].to(F32); (a / (1 + torch.exp(-a)) * x[:, 16:32]).to(T)",
    ),
    Rewrite(
        "softplus",
        "x:f:8x16",
        "F.softplus(x, beta=2.0, threshold=5.0)",
        "h = x.to(F32); torch.where(h * 2.0 > 5.0, h, torch.log1p(torch.exp(h * 2.0)) / 2.0).to(T)",
    ),
    Rewrite(
        "hard swish",
        "x:f:8x16",
        "F.hardswish(x)",
        "h = x.to(F32); (h * (h + 3.0).clamp(0.0, 6.0) / 6.0).to(T)",
    ),
    Rewrite(
        "hard shrink",
        "x:f:8x16",
        "F.hardshrink(x, 0.75)",
        "torch.where((x >= -0.75) & (x <= 0.75), 0.0, x)",
        accuracy="exact",
    ),
    Rewrite(
        "Huber loss",
        "a:f:8x16 b:f:8x16",
        "F.huber_loss(a, b, reduction='none', delta=1.5)",
        "d = (a.to(F32) - b).abs(); torch.where(d < 1.5, 0.5 * d * d, 1.5 * (d - 0.75)).to(T)",
    ),
    Rewrite(
        "soft cap",
        "x:f:8x16",
        "30.0 * torch.tanh(x / 30.0)",
        "(torch.tanh(x.to(F32) * (1 / 30.0)) * 30.0).to(T)",
    ),
    Rewrite(
        "log softmax",
        "x:f:12x12",
        "F.log_softmax(x, -1)",
        "h = x.to(F32); s = h - h.amax(dim=-1, keepdim=True); "
        "(s - s.exp().sum(dim=-1, keepdim=True).log()).to(T)",
    ),
    Rewrite(
        "scores beside a fill",
        "q:f:8x8 k:f:8x8 m:m:8x8",
        "(q @ k.T / 4).masked_fill(~m, -1e9)",
        "torch.where(m, (q.to(F32) * 0.25) @ k.to(F32).transpose(0, 1), -1e9).to(T)",
    ),
    Rewrite(
        "causal attention",
        _QKV,
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "s = q.to(F32) @ k.to(F32).transpose(-2, -1) * 8 ** -0.5; at = torch.arange(6); "
        "s = s.masked_fill(at[None, :] > at[:, None], -inf); (s.softmax(dim=-1) @ v.to(F32)).to(T)",
    ),
    Rewrite(
        "masked attention",
        f"{_QKV} m:m:2x1x6x6",
        "F.scaled_dot_product_attention(q, k, v, m, scale=0.3)",
        "s = (q.to(F32) @ k.to(F32).mT * 0.3).masked_fill(m == 0, -inf); "
        "p = torch.where(m.sum(dim=-1, keepdim=True) > 0, s.softmax(dim=-1), 0.0); "
        "(p @ v.to(F32)).to(T)",
    ),
    Rewrite(
        "sliding window",
        "s:f:NxN",
        "seen = torch.ones_like(s, dtype=torch.bool).tril().triu(-31); s.masked_fill(~seen, -1e4)",
        "at = torch.arange(s.shape[0]); d = at[:, None] - at[None, :]; "
        "torch.where((d >= 0) & (d < 32), s, -1e4)",
        _ONCE,
    ),
    Rewrite(
        "rotary embedding",
        "x:f:2x6x8 cos:f:6x8 sin:f:6x8",
        "x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin",
        "a = x[..., :4].to(F32); b = x[..., 4:].to(F32); torch.cat((a * cos[:, :4] - b * "
        "sin[:, :4], b * cos[:, 4:] + a * sin[:, 4:]), dim=-1).to(T)",
    ),
    Rewrite(
        "interleaved pairs",
        "x:f:8x8",
        "torch.stack((-x[:, 1::2], x[:, ::2]), -1).flatten(1)",
        "p = x.unflatten(1, (4, 2)); torch.stack((-p[..., 1], p[..., 0]), dim=2).flatten(1)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "grouped heads",
        "k:f:2x2x2x4",
        "k.repeat_interleave(2, 1)",
        "k.unsqueeze(dim=2).expand(2, 2, 2, 2, 4).clone().flatten(1, 2)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "masked mean",
        "x:f:8x8 m:m:8x8",
        "(x * m).sum(-1) / m.sum(-1).clamp(min=1)",
        "n = m.sum(dim=-1); total = torch.where(m, x.to(F32), 0.0).sum(dim=-1); "
        "torch.where(n > 0, total / n, 0.0).to(T)",
    ),
    Rewrite(
        "variance of any length",
        "x:f:Nx8",
        "x.var(0)",
        "h = x.to(F32); c = h - h.sum(dim=0) / x.shape[0]; "
        "(c.pow(2).sum(dim=0) / (x.shape[0] - 1)).to(T)",
    ),
    Rewrite(
        "sum in two parts",
        "x:f:Nx4",
        "x.sum(0)",
        "at = torch.arange(x.shape[0])[:, None]; "
        "(x * (at < 128)).sum(dim=0) + (x * (at >= 128)).sum(dim=0)",
        _ONCE,
    ),
    Rewrite(
        "linear in two parts",
        "x:f:16x16 w:w:16x16 b:w:16",
        "F.linear(x, w, b)",
        "h = x.to(F32); u = w.to(F32); (h[:, :8] @ u[:, :8].T + h[:, 8:] @ u[:, 8:].T + b).to(T)",
    ),
    Rewrite(
        "short convolution",
        "x:f:2x4x12 w:w:4x1x3",
        "F.conv1d(F.pad(x, (2, 0)), w, groups=4)",
        "p = F.pad(x.to(F32), (2, 0)); "
        "(p[..., 0:12] * w[:, :, 0] + p[..., 1:13] * w[:, :, 1] + p[..., 2:14] * w[:, :, 2]).to(T)",
    ),
    Rewrite(
        "int8 codes",
        "x:f:8x16",
        "(x.to(F32) / 0.25).round().clamp(-128, 127).to(torch.int8)",
        "(x.to(F32) * 4.0).clamp(-128.0, 127.0).round().to(torch.int8)",
    ),
    Rewrite(
        "FP8 by row",
        "x:f:16x16",
        "h = x.to(F32); s = h.abs().amax(-1, True).clamp(min=1e-3) / 448; "
        "((h / s).clamp(-448, 448).to(FP8).to(F32) * s).to(T)",
        "h = x.to(F32); s = torch.maximum(h, -h).amax(dim=-1, keepdim=True).clamp(min=1e-3) / 448; "
        "(s * (h / s).clamp(-448.0, 448.0).to(FP8).to(F32)).to(T)",
    ),
    Rewrite(
        "saturating sum",
        "a:f:8x16 b:f:8x16",
        "(a + b).clamp(-65504, 65504)",
        "F.hardtanh(a.to(F32) + b, -65504.0, 65504.0).to(T)",
        ("float16",),
    ),
    Rewrite(
        "top-k filter",
        "x:f:12x12",
        "x.masked_fill(x < x.topk(3).values[:, -1:], -1e9)",
        "torch.where(x >= x.sort(dim=-1, descending=True).values[:, 2:3], x, -1e9)",
    ),
    Rewrite(
        "first maximum",
        "x:f:12x12",
        "x.argmax(-1)",
        "torch.where(x == x.amax(dim=-1, keepdim=True), torch.arange(12), 12).amin(dim=-1)",
        _ONCE,
    ),
    Rewrite(
        "buckets",
        "x:f:8x16",
        "torch.bucketize(x, torch.arange(3) * 40.0 - 2.5)",
        "(x > -2.5).to(I64) + (x > 37.5).to(I64) + (x > 77.5).to(I64)",
        _ONCE,
    ),
    Rewrite(
        "logarithm of a ratio",
        "a:p:8x16 b:p:8x16",
        "torch.log(a + 1e-3) - torch.log(b + 1e-3)",
        "torch.log((a.to(F32) + 1e-3) / (b.to(F32) + 1e-3)).to(T)",
    ),
    Rewrite(
        "blocks of positions",
        "n:n:16",
        "n // 16 * 3 + n % 16",
        "(n.to(I64) >> 4) * 3 + (n & 15)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "clipped distances",
        "n:n:8",
        "(n[None] - n[:, None]).clamp(-300, 300) + 300",
        "d = n[None, :].to(I64) - n[:, None]; "
        "torch.where(d < -300, 0, torch.where(d > 300, 600, d + 300))",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "positions from a mask",
        "m:m:8x8",
        "(m.long().cumsum(-1) - 1).masked_fill(~m, 1)",
        "torch.where(m, m.to(I64).cumsum(dim=-1) - 1, 1)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "cache write",
        "cache:f:24x4 at:i:1 row:f:1x4",
        "cache.index_copy(0, at, row)",
        "torch.where(torch.arange(0, 24)[:, None] == at[0], row, cache)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "cross entropy",
        "x:f:24x24 y:i:24",
        "F.cross_entropy(x, y, reduction='none')",
        "h = x.to(F32); (h.logsumexp(dim=1) - h.gather(dim=1, index=y[:, None])[:, 0]).to(T)",
    ),
    Rewrite(
        "batch norm",
        "x:f:8x8 var:p:8 mean:w:8",
        "(x - mean) * torch.rsqrt(var + 1e-3)",
        "((x.to(F32) - mean) / (var.to(F32) + 1e-3) ** 0.5).to(T)",
    ),
    Rewrite(
        "group norm",
        "x:f:4x4x8",
        "F.group_norm(x, 2, eps=1e-5)",
        "g = x.to(F32).unflatten(1, (2, 2)).flatten(2, 3); c = g - g.mean(dim=2, keepdim=True); "
        "(c * (c.square().mean(dim=2, keepdim=True) + 1e-5).rsqrt()).reshape(x.shape).to(T)",
    ),
    Rewrite(
        "ELU",
        "x:f:8x16",
        "F.elu(x, 0.5)",
        "h = x.to(F32); (h.clamp(min=0.0) + 0.5 * torch.expm1(h.clamp(max=0.0))).to(T)",
    ),
    Rewrite(
        "clamped gate",
        "a:f:8x16 b:f:8x16",
        "g = a.clamp(max=7.0); g * torch.sigmoid(g * 1.702) * (b.clamp(-7.0, 7.0) + 1)",
        "g = torch.where(a > 7.0, 7.0, a.to(F32)); u = F.hardtanh(b.to(F32), -7.0, 7.0); "
        "(F.silu(1.702 * g) / 1.702 * (u + 1.0)).to(T)",
    ),
    Rewrite(
        "cosine similarity",
        "a:f:12x12 b:f:12x12",
        "F.cosine_similarity(a, b, eps=1e-6)",
        "g = a.to(F32); h = b.to(F32); (g * h).sum(dim=1) / "
        "(g.norm(dim=1).clamp(min=1e-6) * h.norm(dim=1).clamp(min=1e-6))",
        _ONCE,
    ),
    Rewrite(
        "softmax with a sink",
        "s:f:8x8 sink:w:8x1",
        "torch.cat((s, sink), -1).softmax(-1)[:, :-1]",
        "h = s.to(F32); top = torch.maximum(h.amax(dim=-1, keepdim=True), sink); "
        "e = (h - top).exp(); (e / (e.sum(dim=-1, keepdim=True) + (sink - top).exp())).to(T)",
    ),
    Rewrite(
        "ALiBi",
        "s:f:2x8x8 slope:w:2x1x1",
        "at = torch.arange(8); s - slope * (at[:, None] - at).abs()",
        "d = torch.arange(0, 8)[None, :] - torch.arange(0, 8)[:, None]; "
        "s + slope * torch.where(d <= 0, d, -d).to(F32)",
        _ONCE,
    ),
    Rewrite(
        "router weights",
        "x:f:12x12",
        "p = x.softmax(-1).topk(2).values; p / p.sum(-1, True)",
        "x.to(F32).sort(dim=-1, descending=True).values[:, 0:2].softmax(dim=-1).to(T)",
    ),
    Rewrite(
        "repetition penalty",
        "x:f:8x16 seen:m:8x16",
        "torch.where(seen, torch.where(x < 0, x * 1.25, x / 1.25), x)",
        "torch.where(seen == 0, x, torch.minimum(x.to(F32) * 1.25, x.to(F32) * 0.8)).to(T)",
    ),
    Rewrite(
        "last token",
        "x:f:8x8 m:m:8x8",
        "x.gather(1, (m.sum(1, True) - 1).clamp(min=0))[:, 0]",
        "n = m.to(I64).sum(dim=1, keepdim=True); "
        "(x * (torch.arange(8) == torch.where(n > 0, n - 1, 0))).sum(dim=1)",
        _ONCE,
    ),
    Rewrite(
        "max pooling",
        "x:f:2x8x8",
        "F.max_pool2d(x, 2)",
        "r = torch.maximum(x[:, 0::2], x[:, 1::2]); r.unflatten(2, (4, 2)).amax(dim=3)",
    ),
    Rewrite(
        "patches",
        "x:f:1x4x4x4",
        "F.pixel_shuffle(x, 2)",
        "x.unflatten(1, (1, 2, 2)).permute(0, 1, 4, 2, 5, 3).reshape(1, 1, 8, 8).clone()",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "shift of any length",
        "x:f:Nx4",
        "x.roll(1, 0)",
        "at = torch.arange(x.shape[0]); x[torch.where(at == 0, x.shape[0] - 1, at - 1)]",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "blocks of any length",
        "s:f:NxN",
        "at = torch.arange(s.shape[0]) // 64; s * (at[:, None] == at)",
        "at = torch.arange(s.shape[0]); torch.where((at[:, None] ^ at[None, :]) < 64, s, 0.0)",
        _ONCE,
    ),
    Rewrite(
        "nibbles",
        "n:n:32",
        "(n % 16 - 8) * (n // 16 % 16 - 8)",
        "((n & 15) - 8) * (((n >> 4) & 15).to(I64) - 8)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "int4 with a zero point",
        "x:f:8x16",
        "((x / 0.125).round().add(8).clamp(0, 15) - 8) * 0.125",
        "((x.to(F32) * 8.0).round().clamp(-8.0, 7.0) / 8.0).to(T)",
    ),
    Rewrite(
        "ring buffer write",
        "cache:f:16x4 at:n:1 row:f:1x4",
        "cache.index_copy(0, at % 16, row)",
        "cache.index_put((at - (at >> 4) * 16,), row)",
        _ONCE,
        "exact",
    ),
    Rewrite(
        "low-rank update",
        "x:f:8x8 w:w:8x8 a:w:8x8 b:w:8x8",
        "F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.25",
        "(x.to(F32) @ (w + 0.25 * (b.to(F32) @ a.to(F32))).transpose(0, 1)).to(T)",
    ),
)
