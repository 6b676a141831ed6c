"""Models of many families with random weights, at their published widths and a few layers deep."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]
_NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _model(family: str, **config: Any) -> Any:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config))


def text(
    family: str, sizes: Any, batch: int, length: int, padded: bool = False, **more: Any
) -> Built:
    config = {"num_hidden_layers": 4, "use_cache": False, **dict(zip(_NAMES, sizes, strict=False))}
    given = {"input_ids": torch.randint(3, 30000, (batch, length))}
    if padded:
        lengths = torch.linspace(length, length // 2, batch).long()
        given["attention_mask"] = (torch.arange(length) < lengths[:, None]).long()
    return _model(family, **config | more), given


def images(family: str, batch: int, convolutional: bool = False, **config: Any) -> Built:
    layout = torch.channels_last if convolutional else torch.contiguous_format
    pixels = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)
    model = _model(family, **config)
    return model.to(memory_format=layout) if convolutional else model, {"pixel_values": pixels}


def whisper() -> Built:
    sizes = {"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_attention_heads": 20}
    model = _model(
        "whisper", **sizes, encoder_layers=4, decoder_layers=1, decoder_attention_heads=20
    )
    return model.encoder, {"input_features": torch.randn(8, 80, 3000)}


class DiffusionBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.modulation = heads, nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        def normed(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift

        parts = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        heads = self.qkv(normed(x, *parts[:2])).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4).unbind())
        x = x + parts[2] * self.out(attended.transpose(1, 2).flatten(2))
        return x + parts[5] * self.mlp(normed(x, *parts[3:5]))


class DiffusionTransformer(nn.ModuleList):
    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor]:
        for block in self:
            x = block(x, condition)
        return (x,)


def diffusion() -> Built:
    model = DiffusionTransformer(DiffusionBlock(1152, 16) for _ in range(6))
    return model, {"x": torch.randn(16, 1024, 1152), "condition": torch.randn(16, 1152)}


def t5() -> Built:
    sizes = {"d_model": 1024, "d_ff": 2816, "num_heads": 16, "feed_forward_proj": "gated-gelu"}
    model, given = text("t5", (), 16, 512, padded=True, num_decoder_layers=1, **sizes)
    return model.encoder, given


def bart() -> Built:
    model, given = text("bart", (), 16, 512, padded=True, encoder_layers=3, decoder_layers=3)
    return model, given | {"decoder_input_ids": given["input_ids"][:, :128].clone()}


def wav2vec2() -> Built:
    return _model("wav2vec2", num_hidden_layers=4), {"input_values": torch.randn(8, 160_000)}


_LATENT = {"n_routed_experts": 64, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
_LATENT |= {"num_hidden_layers": 3, "vocab_size": 32000}
_RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_RELATIVE |= {"share_att_key": True, "position_biased_input": False}
_BASIC = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
FAMILIES: dict[str, Callable[[], Built]] = {
    "llama-8b": partial(text, "llama", (4096, 14336, 32, 8), 4, 2048),
    "qwen3": partial(text, "qwen3", (2560, 9728, 32, 8), 8, 1024, padded=True),
    "gemma2": partial(text, "gemma2", (2304, 9216, 8, 4), 1, 8192),
    "qwen3-moe": partial(text, "qwen3_moe", (2048, 6144, 32, 4), 4, 1024, head_dim=128, **_EXPERTS),
    "gpt2": partial(text, "gpt2", (), 8, 1024),
    "bert": partial(text, "bert", (), 32, 512, padded=True),
    "modernbert": partial(text, "modernbert", (), 8, 2048, padded=True, num_hidden_layers=6),
    "whisper": whisper,
    "diffusion": diffusion,
    "vit": partial(images, "vit", 64, num_hidden_layers=6),
    "resnet-50": partial(images, "resnet", 128, convolutional=True),
    "convnext": partial(images, "convnext", 128, convolutional=True),
}


# Further kinds and sizes, which ``zoo`` runs by name: all at once would not fit on one GPU.
MORE: dict[str, Callable[[], Built]] = {
    "t5": t5,
    "bart": bart,
    "wav2vec2": wav2vec2,
    "deberta": partial(text, "deberta-v2", (768, 3072, 12), 16, 512, padded=True, **_RELATIVE),
    "gpt-oss": partial(text, "gpt_oss", (), 2, 2048, num_hidden_layers=2, num_local_experts=32),
    "deepseek": partial(text, "deepseek_v3", (2048, 10944, 16, 16), 4, 1024, **_LATENT),
    "bloom": partial(text, "bloom", (2048,), 4, 1024, n_head=16, vocab_size=32000),
    "phi3-short": partial(text, "phi3", (), 1, 200),
    "clip-text": partial(text, "clip_text_model", (768, 3072, 12), 128, 77),
    "dinov2": partial(images, "dinov2", 32, num_hidden_layers=4),
    # With its default initialisation the result is too small for bfloat16's error to show.
    "mobilenet": partial(images, "mobilenet_v2", 128, convolutional=True, initializer_range=0.15),
    "segformer": partial(images, "segformer", 64),
    "resnet-18": partial(images, "resnet", 32, **_BASIC),
}
# Nothing is tuned on these. Once something has been, they join the others and new ones come here.
HELD_OUT: dict[str, Callable[[], Built]] = {
    "gpt-neox": partial(text, "gpt_neox", (2560, 10240, 32), 4, 2048),
    "roberta-large": partial(text, "roberta", (1024, 4096, 16), 24, 384, padded=True),
    "swin": partial(images, "swin", 64),
    "olmo2": partial(text, "olmo2", (2048, 8192, 16, 16), 6, 1536),
    "focalnet": partial(images, "focalnet", 48),
}
