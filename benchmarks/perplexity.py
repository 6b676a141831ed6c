"""SmolLM2's perplexity on a fixed text, before and after ``optimize()``.

    python -m benchmarks.perplexity --device cuda

On the CPU the operators' references run, so only a CUDA run says anything about the kernels.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxsurgery as fxs
from fxsurgery import passes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOSSLESS_LIMIT, FP8_LIMIT = 0.005, 0.05


def perplexity(module: torch.nn.Module, ids: torch.Tensor) -> float:
    with torch.no_grad():
        logits = module(ids).logits
    return float(F.cross_entropy(logits[0, :-1].float(), ids[0, 1:]).exp())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    options = parser.parse_args()
    device = torch.device(options.device)

    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model, ids = model.to(device).eval(), ids.to(device)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU (references)"
    print(f"{options.model}, bf16, {ids.numel()} tokens, {where}, torch {torch.__version__}")

    original = perplexity(model, ids)
    print(f"original: {original:.3f}")
    captured, held = fxs.Surgery(model, (ids,)).program, True
    # So small a model waits for the host, and only as a CUDA graph does it keep every kernel.
    graph = device.type == "cuda"
    # FP8 is applied outright, since optimize() would drop it wherever it is no faster.
    fp8 = [passes.merge_linears, passes.fuse_rms_norm, passes.quantize_fp8, passes.fuse_quant]
    variants = [
        ("optimize()", [], False, LOSSLESS_LIMIT),
        *[("optimize(cuda_graph=True)", [], True, LOSSLESS_LIMIT)] * graph,
        (f"FP8 on every linear, then optimize(cuda_graph={graph})", fp8, graph, FP8_LIMIT),
    ]
    for name, actions, cuda_graph, limit in variants:
        s = fxs.Surgery(captured)
        for action in actions:
            s.apply(action)
        s.optimize(cuda_graph=cuda_graph)
        now = perplexity(s.module(cuda_graph=cuda_graph), ids)
        change = now / original - 1
        held &= abs(change) <= limit
        steps = ", ".join(f"{step.name} {len(step.matches)}" for step in s.steps)
        print(f"{name}: {now:.3f} ({change:+.2%}, limit {limit:.1%}) after {steps}", flush=True)
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
