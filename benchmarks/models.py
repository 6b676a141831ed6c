"""Whole models after ``optimize()``, timed in turn with eager and ``torch.compile``.

    python -m benchmarks.models [prefill] [fp8] [replay] [bert] [gpt2] [vit]

The exit status is 1 if a result is wrong; a missed speed target is marked in its table.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fxsurgery as fxs
from benchmarks import side_by_side
from benchmarks.timing import host_milliseconds, kernel_times, print_table, ratio, time_in_turn
from fxsurgery.runtime.cuda_graph import recorded

DEVICE = torch.device("cuda")
Calls = dict[str, Callable[[], Tensor]]
# Deep models with random weights turn FP8's 4% at each product into a third at the end.
MOST_LOSSY_ERROR = 0.5
EVERYTHING = "optimize(compile=True, cuda_graph=True)"


def build(model_class: Any, config: Any) -> nn.Module:
    torch.manual_seed(0)
    with DEVICE:
        return model_class(config).to(torch.bfloat16).eval().requires_grad_(False)


def llama_1b(layers: int = 16) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    return build(transformers.LlamaModel, config)


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(30000, (batch, length), device=DEVICE)


class RestructuredBlock(nn.Module):
    """A Llama layer as one would write it for speed: merged weights, no mask, no repeated heads."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, attention, mlp = layer, layer.self_attn, layer.mlp
        qkv = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        self.widths = [weight.shape[0] for weight in qkv]
        self.register_buffer("qkv", torch.cat(qkv))
        self.register_buffer("gate_up", torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        layer = self.layer
        packed = F.linear(layer.input_layernorm(x), self.qkv).split(self.widths, -1)
        q, k, v = (p.unflatten(-1, (-1, layer.self_attn.head_dim)).transpose(1, 2) for p in packed)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        gate, up = F.linear(layer.post_attention_layernorm(x), self.gate_up).chunk(2, -1)
        return x + layer.mlp.down_proj(F.silu(gate) * up)


def restructured(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    blocks = [torch.compile(RestructuredBlock(layer), dynamic=False) for layer in model.layers]

    def run() -> Tensor:
        x = model.embed_tokens(ids)
        cos, sin = model.rotary_emb(x, torch.arange(ids.shape[1], device=DEVICE)[None])
        for block in blocks:
            x = block(x, cos, sin)
        return model.norm(x)

    return run


def hidden_state(module: Callable[..., Any], given: Tensor) -> Callable[[], Tensor]:
    return lambda: module(given).last_hidden_state


def compiled(model: Any, given: Tensor) -> Callable[[], Tensor]:
    return hidden_state(torch.compile(model, dynamic=False), given)


def replayed(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A bare replay, without the copies in and out that our own module makes."""
    graph, output = recorded(call, DEVICE)

    def run() -> Tensor:
        graph.replay()
        return output

    return run


def optimized(s: fxs.Surgery, given: Tensor, **options: Any) -> Callable[[], Tensor]:
    result = s.optimize(**options)
    print(f"\n{result}", flush=True)
    return hidden_state(result.module(), given)


def compare(title: str, model: Any, given: Tensor, calls: Calls, targets: dict[str, float]) -> None:
    """Check against float32, where a result may err twice as much as eager's. Then time."""
    calls = {"eager": hidden_state(model, given), **calls}
    wide = given.float() if given.is_floating_point() else given
    truth = hidden_state(copy.deepcopy(model).float(), wide)()
    errors = {name: float((call() - truth).norm() / truth.norm()) for name, call in calls.items()}
    for name, error in errors.items():
        most = MOST_LOSSY_ERROR if "lossy" in name else 2 * errors["eager"]
        if not error <= most:
            raise SystemExit(f"{title}: {name} is wrong, with errors of {errors}")
    with side_by_side.alone():
        times = time_in_turn(calls, with_host=True)
        host = {name: host_milliseconds(call) for name, call in calls.items()}
    rows = [
        {
            "variant": name,
            "ms": f"{times[name] / 1000:.2f}",
            "host's ms": f"{host[name]:.2f}",
            "against eager": ratio(times[name], times["eager"], 1.0 if "optimize" in name else 0),
            "against torch.compile": ratio(
                times[name], times["torch.compile"], targets.get(name, 0)
            ),
            "relative L2 from float32": f"{errors[name]:.3f}",
        }
        for name in calls
    ]
    print_table(title, rows)


def prefill() -> None:
    model, ids = llama_1b(), tokens(4, 2048)
    s = fxs.Surgery(model, (ids,))
    calls = {
        "torch.compile": compiled(model, ids),
        "restructured by hand, compiled": restructured(model, ids),
        "optimize()": optimized(s, ids),
        EVERYTHING: optimized(fxs.Surgery(s.original), ids, compile=True, cuda_graph=True),
    }
    targets = {"optimize()": 1.35, EVERYTHING: 1.35}
    compare("Llama-1B, 4 x 2048 tokens", model, ids, calls, targets)
    with side_by_side.alone():
        kernel_times(EVERYTHING, calls[EVERYTHING])


def fp8() -> None:
    model, ids = llama_1b(), tokens(4, 2048)
    name = "optimize(lossy=True, cuda_graph=True)"
    ours = optimized(fxs.Surgery(model, (ids,)), ids, lossy=True, cuda_graph=True)
    calls = {"torch.compile": compiled(model, ids), name: ours}
    compare("Llama-1B, 4 x 2048 tokens, with FP8", model, ids, calls, {name: 1.9})


def replay() -> None:
    model, ids = llama_1b(), tokens(1, 128)
    s = fxs.Surgery(model, (ids,))
    calls = {
        "optimize()": optimized(s, ids, cuda_graph=True),
        EVERYTHING: optimized(fxs.Surgery(s.original), ids, compile=True, cuda_graph=True),
        "torch.compile": replayed(compiled(model, ids)),
    }
    title = "Llama-1B, 1 x 128 tokens, as CUDA graphs but for eager"
    compare(title, model, ids, calls, {"optimize()": 1.15})


ENCODERS: dict[str, Callable[[], tuple[Any, Tensor]]] = {
    "BERT-base, 32 x 512": lambda: (
        build(transformers.BertModel, transformers.BertConfig()),
        tokens(32, 512),
    ),
    "GPT-2, 8 x 1024": lambda: (
        build(transformers.GPT2Model, transformers.GPT2Config(use_cache=False)),
        tokens(8, 1024),
    ),
    "ViT-base, 64 images": lambda: (
        build(transformers.ViTModel, transformers.ViTConfig()),
        torch.randn(64, 3, 224, 224, device=DEVICE, dtype=torch.bfloat16),
    ),
}


def encoder(title: str) -> None:
    model, given = ENCODERS[title]()
    s, peer = fxs.Surgery(model, (given,)), compiled(model, given)
    calls = {"torch.compile": peer, "optimize()": optimized(s, given)}
    compare(title, model, given, calls, {"optimize()": 1.0})
    ours = optimized(fxs.Surgery(s.original), given, cuda_graph=True)
    calls = {"torch.compile": replayed(peer), "optimize()": ours}
    compare(f"{title}, as CUDA graphs but for eager", model, given, calls, {})


def compiled_encoder(title: str) -> Callable[[], Tensor]:
    return compiled(*ENCODERS[title]())


_ENCODER_PARTS = dict(zip(("bert", "gpt2", "vit"), ENCODERS, strict=True))
PARTS: dict[str, Callable[[], None]] = {
    "prefill": prefill,
    "fp8": fp8,
    "replay": replay,
    **{part: partial(encoder, title) for part, title in _ENCODER_PARTS.items()},
}
# Compiled by processes of their own, while the part that needs them runs optimize.
PEERS: dict[str, Callable[[], Callable[[], Tensor]]] = {
    "prefill compiled": lambda: compiled(llama_1b(), tokens(4, 2048)),
    "prefill restructured": lambda: restructured(llama_1b(1), tokens(4, 2048)),
    "replay compiled": lambda: compiled(llama_1b(), tokens(1, 128)),
    **{f"{part} compiled": partial(compiled_encoder, t) for part, t in _ENCODER_PARTS.items()},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--timeout", type=float, default=900, help="in seconds, for all")
    parser.add_argument("--only", choices=[*PARTS, *PEERS], help="run this in this process")
    arguments = parser.parse_args()
    if not arguments.only:
        peers = [peer for peer in PEERS if peer.split()[0] in arguments.parts]
        jobs = [("--only", job) for job in (*arguments.parts, *peers)]
        return side_by_side.run("benchmarks.models", jobs, arguments.timeout)
    side_by_side.let_optimize_time_alone()
    with torch.no_grad():
        if arguments.only in PARTS:
            return PARTS[arguments.only]()
        PEERS[arguments.only]()()


if __name__ == "__main__":
    main()
