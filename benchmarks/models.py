"""Whole models after ``optimize()``, timed in turn with eager and ``torch.compile``.

    python -m benchmarks.models [prefill] [replay] [encoders]

The exit status is 1 if a result is wrong; a missed speed target is marked in its table.
"""

from __future__ import annotations

import argparse
import copy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fxsurgery as fxs
from benchmarks.timing import host_milliseconds, print_table, ratio, time_in_turn
from fxsurgery.measure.replay import recorded

DEVICE = torch.device("cuda")
Calls = dict[str, Callable[[], Tensor]]
# Deep models with random weights turn FP8's 4% at each product into a third at the end.
MOST_LOSSY_ERROR = 0.5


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
    started = time.perf_counter()
    print(
        f"\n{s.optimize(**options)}\nThat took {time.perf_counter() - started:.0f} s.", flush=True
    )
    return hidden_state(s.module(cuda_graph=options.get("cuda_graph", False)), given)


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
    times = time_in_turn(calls, with_host=True)
    rows = [
        {
            "variant": name,
            "ms": f"{times[name] / 1000:.2f}",
            "host's ms": f"{host_milliseconds(call):.2f}",
            "against eager": ratio(times[name], times["eager"], 1.0 if "optimize" in name else 0),
            "against torch.compile": ratio(
                times[name], times["torch.compile"], targets.get(name, 0)
            ),
            "relative L2 from float32": f"{errors[name]:.3f}",
        }
        for name, call in calls.items()
    ]
    print_table(title, rows)


def kernel_times(name: str, call: Callable[[], Tensor]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    events = [event for event in events if event.device_time_total >= 50]
    rows = [
        {
            "kernel": event.key[:60],
            "calls": event.count,
            "ms": f"{event.device_time_total / 1000:.2f}",
        }
        for event in events
    ]
    print_table(f"The kernels of {name}", rows)


def prefill() -> None:
    model, ids = llama_1b(), tokens(4, 2048)
    s = fxs.Surgery(model, (ids,))
    lossy = fxs.Surgery(s.original)
    calls = {
        "torch.compile": compiled(model, ids),
        "restructured by hand, compiled": restructured(model, ids),
        "optimize()": optimized(s, ids),
        "optimize(lossy=True)": optimized(lossy, ids, lossy=True),
    }
    targets = {"optimize()": 1.35, "optimize(lossy=True)": 1.9}
    compare("Llama-1B, 4 x 2048 tokens", model, ids, calls, targets)
    for name in targets:
        kernel_times(name, calls[name])


def replay() -> None:
    model, ids = llama_1b(), tokens(1, 128)
    calls = {
        "torch.compile": replayed(compiled(model, ids)),
        "optimize()": optimized(fxs.Surgery(model, (ids,)), ids, cuda_graph=True),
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


def encoders() -> None:
    for title, make in ENCODERS.items():
        model, given = make()
        s, peer = fxs.Surgery(model, (given,)), compiled(model, given)
        compare(title, model, given, {"torch.compile": peer, "optimize()": optimized(s, given)}, {})
        calls = {
            "torch.compile": replayed(peer),
            "optimize()": optimized(fxs.Surgery(s.original), given, cuda_graph=True),
        }
        compare(f"{title}, as CUDA graphs but for eager", model, given, calls, {})


def compiled_encoder(title: str) -> Callable[[], Tensor]:
    return compiled(*ENCODERS[title]())


PARTS = {"prefill": prefill, "replay": replay, "encoders": encoders}
PEERS: dict[str, Callable[[], Callable[[], Tensor]]] = {
    "prefill compiled": lambda: compiled(llama_1b(), tokens(4, 2048)),
    "prefill restructured": lambda: restructured(llama_1b(1), tokens(4, 2048)),
    "replay compiled": lambda: compiled(llama_1b(), tokens(1, 128)),
    **{f"encoders {title}": partial(compiled_encoder, title) for title in ENCODERS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--compile-peer", choices=PEERS, help="only fill the compiler's cache")
    arguments = parser.parse_args()
    with torch.no_grad():
        if arguments.compile_peer:
            PEERS[arguments.compile_peer]()()
            return
        command = [sys.executable, "-m", "benchmarks.models", "--compile-peer"]
        wanted = [peer for peer in PEERS if peer.split()[0] in arguments.parts]
        for process in [subprocess.Popen([*command, peer]) for peer in wanted]:
            if process.wait():
                raise SystemExit(f"Compiling a peer failed: {process.args}")
        for part in arguments.parts:
            PARTS[part]()


if __name__ == "__main__":
    main()
