"""A small model with random weights, and its inputs, for an architecture's name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

Example = tuple[nn.Module, dict[str, Tensor]]

MOST_PARAMETERS = 30e6
SMALL = {
    1: "n_group topk_group first_k_dense_replace",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_experts_per_tok depth moe_topk moe_k",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    8: "rotary_dim",
    16: "head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim",
    32: "kv_lora_rank q_lora_rank",
    64: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim",
    96: "intermediate_size moe_intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size shared_expert_intermediate_size",
}
VOCABULARY = 512


def shrunk(config: Any) -> dict[str, Any]:
    """Keywords for a smaller configuration of the same class."""
    held = vars(config)
    options: dict[str, Any] = {}
    for size, names in SMALL.items():
        options |= {name: size for name in names.split() if type(held.get(name)) is int}
    for name in ("layer_types", "mlp_layer_types"):
        if isinstance(kinds := held.get(name), list) and kinds and "num_hidden_layers" in options:
            options[name] = [kinds[0], next((k for k in kinds if k != kinds[0]), kinds[0])]
    if held.get("vocab_size") and (held.get("pad_token_id") or 0) < VOCABULARY:
        options["vocab_size"] = VOCABULARY
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), hf.PretrainedConfig):
            options[name] = {"model_type": inner.model_type, **shrunk(inner)}
    return options


def size_of(make: Callable[[], nn.Module]) -> int:
    with torch.device("meta"):
        return sum(each.numel() for each in make().parameters())


def if_small(make: Callable[[], nn.Module]) -> nn.Module:
    if (count := size_of(make)) > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    return make()


def of_transformers(name: str) -> Example:
    config = hf.AutoConfig.for_model(name, **shrunk(hf.AutoConfig.for_model(name)))
    model = if_small(lambda: hf.AutoModel.from_config(config))
    taken, main = inspect.signature(model.forward).parameters, model.main_input_name
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 64
    image = getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
    ids = torch.randint(3, 20, (2, 12))
    known = {"input_ids": ids, "pixel_values": torch.randn(2, *image)}
    known["input_values"] = torch.randn(2, 4000)
    inputs = {main: known[main]}
    if "return_loss" in taken and {"input_ids", "pixel_values"} <= taken.keys():  # Two towers.
        inputs = {key: known[key] for key in ("input_ids", "pixel_values")}
    if "input_ids" in inputs and "attention_mask" in taken:
        inputs["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = ids[:, :7]
    return model, inputs


def of_timm(family: str) -> Example:
    """The model with the fewest parameters in one of timm's source files."""
    import timm

    names = timm.list_models(module=family)
    smallest = min(names, key=lambda name: size_of(lambda: timm.create_model(name)))
    model = if_small(lambda: timm.create_model(smallest))
    first = next(iter(inspect.signature(model.forward).parameters))
    config = model.pretrained_cfg
    free = config.get("min_input_size") or (config["input_size"][0], 96, 96)
    shape = config["input_size"] if config.get("fixed_input_size") else free
    return model, {first: torch.randn(1, *shape)}


_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
_TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
_JOINT = {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 24}
_TEXT = {"encoder_hidden_states": (2, 7, 32)}
# A class's configuration, and the shapes of its float inputs.
DIFFUSERS: dict[str, tuple[dict[str, Any], dict[str, tuple[int, ...]]]] = {
    "UNet2DModel": (
        _BLOCKS
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": (2, 3, 16, 16)},
    ),
    "UNet2DConditionModel": (
        _BLOCKS
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 32}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "attention_head_dim": 2},
        {"sample": (2, 4, 16, 16), **_TEXT},
    ),
    "AutoencoderKL": (
        _BLOCKS
        | {"down_block_types": ("DownEncoderBlock2D",) * 2}
        | {"up_block_types": ("UpDecoderBlock2D",) * 2},
        {"sample": (2, 3, 16, 16)},
    ),
    "VQModel": ({"block_out_channels": (32,)}, {"sample": (2, 3, 16, 16)}),
    "PixArtTransformer2DModel": (
        _TRANSFORMER | {"sample_size": 8, "cross_attention_dim": 32},
        {"hidden_states": (2, 4, 8, 8), **_TEXT},
    ),
    "SD3Transformer2DModel": (
        _TRANSFORMER | _JOINT | {"sample_size": 8, "caption_projection_dim": 32},
        {"hidden_states": (2, 4, 8, 8), "pooled_projections": (2, 24), **_TEXT},
    ),
    "FluxTransformer2DModel": (
        _TRANSFORMER | _JOINT | {"num_single_layers": 1, "axes_dims_rope": (4, 6, 6)},
        {"hidden_states": (2, 16, 4), "pooled_projections": (2, 24), **_TEXT}
        | {"img_ids": (16, 3), "txt_ids": (7, 3)},
    ),
    "WanTransformer3DModel": (
        _TRANSFORMER | {"in_channels": 4, "text_dim": 32, "ffn_dim": 48, "rope_max_seq_len": 32},
        {"hidden_states": (2, 4, 2, 8, 8), **_TEXT},
    ),
}


def of_diffusers(name: str) -> Example:
    import diffusers

    config, shapes = DIFFUSERS[name]
    model = getattr(diffusers, name)(**config)
    inputs = {key: torch.randn(shape) for key, shape in shapes.items()}
    if "timestep" in inspect.signature(model.forward).parameters:
        inputs["timestep"] = torch.tensor([3, 10])
    return model, inputs


def names_in(library: str) -> list[str]:
    if library == "timm":
        import timm

        return timm.list_modules()
    return sorted(MODEL_MAPPING_NAMES if library == "transformers" else DIFFUSERS)


BUILDERS = {"transformers": of_transformers, "timm": of_timm, "diffusers": of_diffusers}


@torch.no_grad()
def build(library: str, name: str) -> Example:
    torch.manual_seed(0)
    model, inputs = BUILDERS[library](name)
    # Weights that start as all zeros or all ones would hide a rewrite that drops them.
    statistics = [each for key, each in model.named_buffers() if ".running_" in key]
    for weight in (*model.parameters(), *statistics):
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.add_(torch.randn_like(weight), alpha=0.1 if weight.dim() < 2 else 0.02)
    return model.eval(), inputs
