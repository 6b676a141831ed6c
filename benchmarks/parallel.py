"""Tensor parallelism on the CPU: the figures of docs/parallel.md.

torchrun --master-addr 127.0.0.1 --nproc-per-node 3 -m benchmarks.parallel smollm2
torchrun --master-addr 127.0.0.1 --nproc-per-node 4 -m benchmarks.parallel families [NAME ...]
python -m benchmarks.parallel verify 4 [NAME ...]    # all ranks in one process
python -m benchmarks.parallel llama70b [PICTURE.svg]
"""

from __future__ import annotations

import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from fxsurgery.parallel.weights import by_key
from fxsurgery.timing.token_rate import bytes_read_whole
from fxsurgery.view.picture.drawing import Drawing
from fxsurgery.view.picture.outline import Outline
from fxsurgery.view.picture.scene import Scene, first_opened
from tests.generation.models import DECODERS, ENCODER_DECODERS, prompts, small

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_70B = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
    "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 8192, "dtype": torch.bfloat16,
}  # fmt: skip
H100_BYTES_A_SECOND = 3.02e12  # A plain read, measured on one H100.
ASSUMED_SECONDS_A_COLLECTIVE = (10e-6, 30e-6)

_SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 12}
_GATED = {**_SIZES, "intermediate_size": 144, "num_key_value_heads": 12}
_GROUPED = {**_GATED, "num_key_value_heads": 4, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
# The pass was written against the tests' families. It was not against these.
OTHERS: dict[str, dict[str, Any]] = {
    "bloom": _SIZES,
    "cohere": _GROUPED,
    "deepseek_v3": {
        **_GATED, **_EXPERTS, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1,
        "topk_group": 1, "kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
    "falcon": _SIZES,
    "gpt_bigcode": {"n_embd": 96, "n_layer": 2, "n_head": 12},
    "gpt_oss": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "gptj": {"n_embd": 96, "n_layer": 2, "n_head": 12, "rotary_dim": 4},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "olmo2": _GATED,
    "phi": _GATED,
    "qwen2_moe": {**_GROUPED, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 48},
    "starcoder2": _GROUPED,
}  # fmt: skip
FAMILIES = list(DECODERS | ENCODER_DECODERS | OTHERS)


def say(*parts: Any) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(*parts, flush=True)


def described(s: fxs.Surgery, whole: Any) -> str:
    """The all-reduces of a token, and a rank's share of the matrices inside the layers."""

    def layer_bytes(bundle: Any) -> int:
        weights = by_key(bundle).items()
        numbered = [(key, w) for key, w in weights if any(map(str.isdigit, key.split(".")))]
        return sum(w.nbytes for key, w in numbered if not key.startswith("cache."))

    sums = sum("all_reduce" in nodes.op_name(node) for node in s.entries["decode"].names)
    reasons = {each.reason for each in s.steps[0].refusals}
    share = layer_bytes(s.entries) / layer_bytes(whole)
    return f"{sums} all-reduces, {share:.1%} of the layers' weights" + "".join(
        f"\n    {reason}" for reason in sorted(reasons)[:2]
    )


def against_model(name: str, model: Any, s: fxs.Surgery, given: dict[str, Any], count: int) -> bool:
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    module = s.module()
    ours, theirs = (
        each.generate(**given, **options, output_logits=True, return_dict_in_generate=True)
        for each in (module, model)
    )
    found, expected = torch.stack(ours.logits), torch.stack(theirs.logits)
    texts = ours.sequences, module.generate(**given, **options)  # Each of the two loops.
    equal: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(equal, all(torch.equal(text, theirs.sequences) for text in texts))
    error = float((found - expected).norm() / expected.norm())
    say(
        f"{name}: {count} tokens equal on {sum(equal)} of {len(equal)} ranks, "
        f"logits off by {error:.1e}"
    )
    return all(equal)


def smollm2() -> bool:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    given = hf.AutoTokenizer.from_pretrained(folder)(
        "The capital of France is", return_tensors="pt"
    )
    with torch.device("meta"):
        empty = hf.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32).eval()
    results = []
    for name, captured in (("SmolLM2", model), ("SmolLM2 from the meta device", empty)):
        s = fxs.Surgery.for_generation(captured, max_length=128)
        whole = s.entries
        s.apply(passes.tensor_parallel(ranks=dist.get_world_size()))
        say(described(s, whole), "\n", s.summary().rank)
        s = s.with_weights(folder) if captured is empty else s
        results.append(against_model(name, model, s, dict(given), 64))
    return all(results)


def split_family(family: str, ranks: int) -> tuple[Any, fxs.Surgery]:
    model = small(family, **OTHERS.get(family, {}))
    s = fxs.Surgery.for_generation(model, max_length=32, batch=2)
    whole = s.entries
    s.apply(passes.tensor_parallel(ranks=ranks))
    say(f"{family}: {described(s, whole)}")
    return model, s


def families(*names: str) -> bool:
    ranks, given = dist.get_world_size(), prompts(2, 9, padding=[3])
    return all([against_model(n, *split_family(n, ranks), given, 16) for n in names or FAMILIES])  # noqa: C419


def verify(ranks: str, *names: str) -> bool:
    reports = []
    for family in names or FAMILIES:
        reports.append(split_family(family, int(ranks))[1].verify())
        say(f"    {reports[-1].summary}", *reports[-1].failures[:1], *reports[-1].unchecked[:1])
    return all(reports)


def llama70b(picture: str = "") -> bool:
    started = time.perf_counter()
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**LLAMA_70B)).eval()
    s = fxs.Surgery.for_generation(model, max_length=8192)
    whole, captured = s.entries, time.perf_counter()
    s.apply(passes.tensor_parallel(ranks=8))
    split, outline = time.perf_counter(), Outline.of(s.entries["decode"])
    svg = Drawing({"decode": Scene(outline, {*first_opened(outline), "g:model.layers.0"})}).svg
    if picture:
        Path(picture).write_text(svg, encoding="utf-8")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    say(
        f"captured in {captured - started:.0f} s, split in {split - captured:.0f} s, drawn in "
        f"{time.perf_counter() - split:.0f} s, within {peak:.2f} GiB\n{described(s, whole)}"
    )
    cost, read = s.summary().rank, bytes_read_whole(s.entries["decode"])
    assert cost is not None
    say(f"{cost}\na token reads {read / 1e9:.2f} GB of a rank's weights")
    for each in (0.0, *ASSUMED_SECONDS_A_COLLECTIVE):
        seconds = read / H100_BYTES_A_SECOND + cost.collectives * each
        say(f"estimate at {each * 1e6:.0f} us a collective: {1 / seconds:.0f} tokens/s")
    return peak < 4


def main() -> None:
    run = {each.__name__: each for each in (smollm2, families, verify, llama70b)}
    if len(sys.argv) < 2 or sys.argv[1] not in run:
        sys.exit(__doc__)
    if is_job := sys.argv[1] in ("smollm2", "families"):
        dist.init_process_group("gloo")
    ok = run[sys.argv[1]](*sys.argv[2:])
    if is_job:
        dist.destroy_process_group()
    sys.exit(0 if ok else 1)


if __name__ == "__main__":
    main()
