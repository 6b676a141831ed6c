"""A Llama decoder written for the compiler: a static cache, merged weights, and one CUDA graph."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from fxsurgery.runtime.cuda_graph import recorded

_TUNED = {"coordinate_descent_tuning": True}  # This also makes products of one row reductions.


class Block(nn.Module):
    def __init__(self, layer: Any, key_heads: int, slots: int) -> None:
        super().__init__()
        self.layer, attention = layer, layer.self_attn
        weights = [each.weight for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.widths = [weight.shape[0] for weight in weights]
        self.qkv = nn.Buffer(torch.cat(weights))
        self.keys = nn.Buffer(self.qkv.new_zeros(1, key_heads, slots, attention.head_dim))
        self.values = nn.Buffer(torch.zeros_like(self.keys))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, at: Tensor, mask: Tensor) -> Tensor:
        layer = self.layer
        packed = F.linear(layer.input_layernorm(x), self.qkv).split(self.widths, -1)
        q, k, v = (p.unflatten(-1, (-1, layer.self_attn.head_dim)).transpose(1, 2) for p in packed)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        self.keys[:, :, at], self.values[:, :, at] = k, v
        heads = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + layer.self_attn.o_proj(heads.transpose(1, 2).flatten(2))
        return x + layer.mlp(layer.post_attention_layernorm(x))


class CompiledDecoder:
    """Greedy, at batch 1. Its cache has just the slots that the text needs."""

    def __init__(self, model: Any, slots: int) -> None:
        self._model, device = model, model.device
        heads = model.config.num_key_value_heads
        self._blocks = [Block(layer, heads, slots) for layer in model.model.layers]
        self._angles = model.model.rotary_emb(
            self._blocks[0].keys, torch.arange(slots).to(device)[None]
        )
        self._mask = torch.ones(slots, slots, dtype=torch.bool, device=device).tril()
        self._token = torch.zeros(1, 1, dtype=torch.int64, device=device)
        self._at = torch.zeros(1, dtype=torch.int64, device=device)
        parts = (self._before, *self._blocks, self._after)
        tuned = [torch.compile(p, options=_TUNED, dynamic=False, fullgraph=True) for p in parts]

        def step() -> None:
            logits = self._through(tuned, self._token, self._at)
            self._token.copy_(logits.argmax(-1))
            self._at.add_(1)

        self._graph, _ = recorded(step, device, [self._token, self._at])

    def generate(self, input_ids: Tensor, max_new_tokens: int) -> Tensor:
        at = torch.arange(input_ids.shape[1], device=input_ids.device)
        logits = self._through((self._before, *self._blocks, self._after), input_ids, at)
        self._token.copy_(logits.argmax(-1))
        self._at.fill_(input_ids.shape[1])
        text = [input_ids, self._token.clone()]
        for _ in range(max_new_tokens - 1):
            self._graph.replay()
            text.append(self._token.clone())
        return torch.cat(text, 1)

    def _through(self, parts: Any, ids: Tensor, at: Tensor) -> Tensor:
        x, cos, sin, mask = parts[0](ids, at)
        for block in parts[1:-1]:
            x = block(x, cos, sin, at, mask)
        return parts[-1](x)

    def _before(self, ids: Tensor, at: Tensor) -> tuple[Tensor, ...]:
        cos, sin = (each[:, at] for each in self._angles)
        return self._model.model.embed_tokens(ids), cos, sin, self._mask[None, None, at]

    def _after(self, x: Tensor) -> Tensor:
        return self._model.lm_head(self._model.model.norm(x[:, -1:]))
