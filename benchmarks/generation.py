"""Tokens a second through ``generate``, beside Hugging Face's compiled loop and the memory's limit.

    python -m benchmarks.generation [case ...]

The exit status is 1 if a result is wrong; a missed speed target is marked in its table.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fxsurgery as fxs
from benchmarks import side_by_side
from benchmarks.compiled_decoder import CompiledDecoder
from benchmarks.timing import kernel_times, print_table
from fxsurgery import passes
from fxsurgery.timing.token_rate import bytes_read_whole, read_rate
from fxsurgery.verify.generation import Text

DEVICE = torch.device("cuda")
NEW_TOKENS, ROUNDS = 96, 3
MOST_ERROR = 0.1  # Two runs in bfloat16, each a few percent from the truth.
PASSES = ("simplify_attention", "fuse_experts", "fuse_rms_norm", "fuse_rope", "replace_with_triton")
PASSES += ("fuse_decode", "cleanup")


def _sizes(
    width: int, inner: int, layers: int, heads: int, key_heads: int, size: int
) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    given = dict(zip(names, (width, inner, layers, heads), strict=True))
    return {**given, "num_key_value_heads": key_heads, "head_dim": size}


LLAMA = {"vocab_size": 128256, "max_position_embeddings": 8192}
LLAMA_1B = {**_sizes(2048, 8192, 16, 32, 8, 64), **LLAMA}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


class Case(NamedTuple):
    """``target`` is the share of the limit to reach. With one, the written decoder runs too."""

    family: str
    config: dict[str, Any]
    batch: int = 1
    prompt: int = 128
    target: float = 0.0
    max_length: int = 4096
    optimized: bool = False


CASES = {
    "llama-1b": Case("llama", LLAMA_1B, target=0.8, optimized=True),
    "llama-8b": Case("llama", {**_sizes(4096, 14336, 32, 32, 8, 128), **LLAMA}, target=0.9),
    "batch-16": Case("llama", LLAMA_1B, batch=16, max_length=1024),
    "context-4000": Case("llama", LLAMA_1B, prompt=3999),
    "qwen3-0.6b": Case("qwen3", _sizes(1024, 3072, 28, 16, 8, 128)),
    "gemma3-1b": Case("gemma3_text", {**_sizes(1152, 6912, 26, 4, 1, 256), "sliding_window": 512}),
    "qwen3-moe": Case("qwen3_moe", {**_sizes(2048, 6144, 4, 32, 4, 128), **EXPERTS}),
}


def build(case: Case) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.family, **case.config)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # The loops look for an end at each token, and find none.
    model.generation_config.update(eos_token_id=config.vocab_size, pad_token_id=0)
    return model.eval().requires_grad_(False)


def prompt_for(case: Case) -> Tensor:
    return torch.randint(3, 30000, (case.batch, case.prompt), device=DEVICE)


def compiled_generate(model: Any) -> Callable[..., Tensor]:
    return partial(model.generate, cache_implementation="static")


def error_of(model: Any, module: Any, ids: Tensor) -> float:
    """Of the last eight positions' logits, fed one by one, against the model on the whole text."""
    found = Text(ids, torch.ones_like(ids), ids.shape[1] - 7, ()).logits(module._decoder()).float()
    expected = model(ids, use_cache=False, logits_to_keep=8).logits.float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def seconds(generate: Callable[..., Tensor], ids: Tensor, count: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    text = generate(ids, max_new_tokens=count)
    torch.cuda.synchronize()
    assert text.shape[1] == ids.shape[1] + count
    return time.perf_counter() - started


def measure(name: str, with_peers: bool) -> None:
    case = CASES[name]
    model, ids = build(case), prompt_for(case)
    s = fxs.Surgery.for_generation(model, case.max_length, case.batch)
    weights = bytes_read_whole(s.entries["decode"])
    for each in PASSES:
        s.apply(passes.BUILTIN[each])
    module = s.module(cuda_graph=True)
    loops = {"ours": module.generate}
    if case.optimized:
        s.jump(0)
        print(result := s.optimize(compile=True, cuda_graph=True))
        loops["optimize(compile=True, cuda_graph=True)"] = result.module().generate
    del s
    gc.collect()
    torch.cuda.empty_cache()  # The cases share the GPU.
    if not (error := error_of(model, module, ids)) < MOST_ERROR:
        raise SystemExit(f"{name}: the logits are {error:.2f} from the model's")
    module.generate(ids, max_new_tokens=9)
    with side_by_side.alone():
        kernel_times(f"{name}, 9 tokens", partial(module.generate, ids, max_new_tokens=9))
    if with_peers and case.target:
        loops["written for the compiler"] = CompiledDecoder(model, 256).generate
    if with_peers:
        loops["Hugging Face, compiled"] = compiled_generate(model)
    counts = (NEW_TOKENS + 1, 1)
    for loop in loops.values():
        for count in (*counts, counts[0]):
            seconds(loop, ids, count)
    samples: dict[tuple[str, int], list[float]] = {}
    with side_by_side.alone():
        rate = read_rate(DEVICE)
        for _ in range(ROUNDS):
            for key in ((title, count) for title in loops for count in counts):
                samples.setdefault(key, []).append(seconds(loops[key[0]], ids, key[1]))
    rows = []
    for title in loops:
        whole, first = (statistics.median(samples[title, count]) for count in counts)
        step = (whole - first) / NEW_TOKENS
        share = weights / rate / step
        missed = f", misses {case.target}" if title == "ours" and share < case.target else ""
        rows.append(
            {
                "loop": title,
                "tokens/s": case.batch / step,
                "of the limit": f"{share:.3f}{missed}",
                "first token, ms": 1000 * first,
            }
        )
    print_table(f"{name}: a plain read has {rate / 1e12:.2f} TB/s; error {error:.3f}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--timeout", type=float, default=900, help="in seconds, for all")
    parser.add_argument("--no-peers", action="store_true", help="time our loop alone")
    parser.add_argument("--only", choices=CASES, help="run this in this process")
    arguments = parser.parse_args()
    if not arguments.only:
        jobs = [("--only", case, *["--no-peers"] * arguments.no_peers) for case in arguments.cases]
        return side_by_side.run("benchmarks.generation", jobs, arguments.timeout)
    with torch.no_grad():
        measure(arguments.only, not arguments.no_peers)


if __name__ == "__main__":
    main()
