"""What ``quantize_weights`` costs real models, beside plain GPTQ. Runs on a CPU, or on a GPU.

python -m benchmarks.quantization [smollm2 gpt2 vit search]

ViT's photographs come with scikit-learn, and need Pillow.
"""

from __future__ import annotations

import argparse
import copy
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import fxsurgery as fxs
from fxsurgery import passes

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
LENGTH, CALIBRATION_TOKENS, GROUP = 512, 8192, 64
TEXTS = {
    "prose": Path(__file__).with_name("perplexity.txt"),
    "licence": Path(sysconfig.get_path("stdlib"), "LICENSE.txt"),
}


def batches_of(tokenizer: Any, text: str, most: int) -> list[Tensor]:
    ids = tokenizer(" ".join(text.split())[: 8 * most], return_tensors="pt").input_ids[:, :most]
    return [each for each in ids.split(LENGTH, 1) if each.shape[1] == LENGTH]


def language_model(name: str) -> tuple[nn.Module, list[Tensor], dict[str, list[Tensor]]]:
    tokenizer = hf.AutoTokenizer.from_pretrained(MODELS[name])
    model = hf.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).eval()
    calibration = batches_of(tokenizer, " ".join(topics.values()), CALIBRATION_TOKENS)
    judged = {
        kind: batches_of(tokenizer, path.read_text(encoding="utf-8"), 2 * LENGTH)
        for kind, path in TEXTS.items()
    }
    return model, calibration, judged


def kl(model: nn.Module, other: Callable[..., Any], batches: Sequence[Tensor]) -> float:
    pairs = ([each(x).logits.log_softmax(-1) for each in (model, other)] for x in batches)
    return sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(batches)


def plain_gptq(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    """As published: Hessians of the original model, 1% damping, and each group's full range."""
    model, grams = copy.deepcopy(model), dict[nn.Module, Tensor]()

    def note(linear: nn.Module, given: tuple[Tensor]) -> None:
        rows = given[0].flatten(0, -2)
        grams[linear] = grams.get(linear, 0) + rows.t() @ rows

    kinds = (nn.Linear, hf.Conv1D)
    linears = [each for each in model.base_model.modules() if isinstance(each, kinds)]
    hooks = [each.register_forward_pre_hook(note) for each in linears]
    for batch in batches:
        model.base_model(batch)
    for hook, linear in zip(hooks, linears, strict=True):
        hook.remove()
        gram = grams.pop(linear).double()
        gram += 0.01 * gram.diagonal().mean() * torch.eye(len(gram))
        factor = torch.linalg.cholesky(gram.inverse(), upper=True).float()
        stored = linear.weight.t() if isinstance(linear, nn.Linear) else linear.weight
        terms = stored.clone(memory_format=torch.contiguous_format)
        for start in range(0, len(terms), GROUP):
            end, errors = start + GROUP, []
            low, high = terms[start:end].amin(0).clamp(max=0), terms[start:end].amax(0).clamp(min=0)
            scale = ((high - low) / 15).clamp(min=1e-12)
            zero = (-low / scale).round()
            for i in range(start, end):
                stored[i] = (((terms[i] / scale).round() + zero).clamp(0, 15) - zero) * scale
                errors.append((terms[i] - stored[i]) / factor[i, i])
                terms[i:end].addr_(factor[i, i:end], errors[-1], alpha=-1)
            terms[end:] -= factor[start:end, end:].t() @ torch.stack(errors)
    return model


def bytes_a_weight(s: fxs.Surgery, model: nn.Module, head: nn.Module) -> float:
    """Of the linears but the head."""
    kinds = (nn.Linear, hf.Conv1D)
    linears = [m for m in model.modules() if isinstance(m, kinds) and m is not head]
    count = sum(each.weight.numel() for each in linears)
    saved = fxs.Surgery(s.original).summary().total.weight_bytes - s.summary().total.weight_bytes
    return 4 - saved / count


def report(title: str, model: nn.Module, other: Any, judged: dict[str, Any], *notes: str) -> None:
    losses = (f"KL on {kind} {kl(model, other, batches):.4f}" for kind, batches in judged.items())
    print(f"  {title}: {', '.join([*losses, *notes])}", flush=True)


def formats(model: nn.Module, head: str, calibration: list[Any], judged: dict[str, Any]) -> None:
    original = fxs.Surgery(model, (calibration[0],)).program
    of_int4 = (("int4", data, rotate) for rotate in (False, True) for data in (None, calibration))
    for to, data, rotate in (("int8", None, False), ("fp8", None, False), *of_int4):
        s, started = fxs.Surgery(original), time.process_time()
        s.apply(passes.quantize_weights(to=to, calibration=data, skip=head, rotate=rotate))
        seconds = f"{time.process_time() - started:.0f} s of CPU time"
        size = f"{bytes_a_weight(s, model, model.get_submodule(head)):.3f} bytes a weight"
        title = f"{to}, {'calibrated' if data else 'nearest'}{', rotated' * rotate}"
        report(title, model, s.module(), judged, size, seconds)


def of_text(name: str) -> None:
    model, calibration, judged = language_model(name)
    formats(model, "lm_head", calibration, judged)
    report("int4, plain GPTQ", model, plain_gptq(model, calibration), judged)


def of_images(_: str) -> None:
    """Crops of one photograph calibrate, and those of another judge."""
    from sklearn.datasets import load_sample_images

    def crops(photograph: Any, count: int) -> list[Tensor]:
        pixels = torch.tensor(photograph).permute(2, 0, 1) / 127.5 - 1
        corners = (torch.rand(count, 2) * (torch.tensor(pixels.shape[1:]) - 224)).long()
        return list(torch.stack([pixels[:, y : y + 224, x : x + 224] for y, x in corners]).split(4))

    torch.manual_seed(0)
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    first, second = load_sample_images().images
    formats(model, "classifier", crops(first, 40), {"another photograph": crops(second, 16)})


def search(_: str) -> None:
    model, calibration, judged = language_model("smollm2")
    s, started = fxs.Surgery(model, (calibration[0],)), time.process_time()
    result = s.optimize(lossy=True, inputs=calibration, max_kl=0.05, goal="size")
    seconds = f"{time.process_time() - started:.0f} s of CPU time"
    print(result, result.plans, sep="\n")
    size = f"{bytes_a_weight(s, model, model.lm_head):.3f} bytes a weight"
    report("max_kl=0.05", model, s.module(), judged, size, seconds)


CASES = {"smollm2": of_text, "gpt2": of_text, "vit": of_images, "search": search}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    for name in parser.parse_args().cases:
        print(f"{name}, float32, {torch.get_num_threads()} threads")
        with torch.no_grad():
            CASES[name](name)


if __name__ == "__main__":
    main()
