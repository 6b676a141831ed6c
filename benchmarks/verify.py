"""What verification catches that ``allclose`` cannot, and what it costs.

    python -m benchmarks.verify bugs    # on the CPU
    python -m benchmarks.verify cost    # Llama-1B at 4 x 2048 tokens on a GPU; --small for the CPU

``cost --layers 16`` times one depth only. To time another checkout with the same steps, run
``PYTHONPATH=checkout python -P benchmarks/verify.py cost --layers 16``.

The exit status is 1 if a bug is missed, a right rewrite fails, or a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import time

import torch
import transformers

import fxsurgery as fxs
from fxsurgery import passes

MOST_SECONDS = 30.0
MOST_GROWTH = 1.2
# Spelled out, so that times stay comparable as the library grows.
TIMED = (
    *("cleanup", "decompose_sdpa", "fuse_sdpa", "simplify_attention", "fuse_rope"),
    *("fuse_rms_norm", "merge_linears", "replace_with_triton", "quantize_fp8", "fuse_quant"),
    "fuse_epilogue",
)


def bugs() -> bool:
    """Each rewrite is applied in every layer, which gives ``allclose`` the most to see."""
    # Not at the top: ``cost`` keeps to public names, so that it runs on any release.
    from fxsurgery.display.table import Table
    from tests.verify import planted

    program = planted.specimen()
    assert program.example_inputs is not None
    args = program.example_inputs[0]
    expected = fxs.Surgery(program).module()(*args).double()

    def measured(rule: fxs.Rule) -> tuple[float, bool]:
        """The least ``rtol = atol`` at which allclose passes, and whether verification does."""
        s = fxs.Surgery(program)
        s.apply(rule)
        ok = s.verify(device="cpu").ok
        try:
            actual = s.module()(*args).double()
        except RuntimeError:  # A crash is a catch for any check.
            return torch.inf, ok
        needed = (actual - expected).abs() / (1 + expected.abs())
        return needed.nan_to_num(torch.inf).max().item(), ok

    right = [measured(planted.right_rule(part)) for part in planted.RIGHT]
    tolerance = max(needed for needed, _ in right)
    wrong = {name: measured(planted.wrong_rule(bug)) for name, bug in planted.BUGS.items()}
    word = {True: "caught", False: "missed"}
    rows = [
        (name, f"{needed:.3f}", word[needed > tolerance], word[not ok])
        for name, (needed, ok) in wrong.items()
    ]
    print(Table("Planted bugs", ("bug", "passes allclose at", "allclose", "verify"), rows))
    by_allclose, by_verify = (sum(row[column] == "caught" for row in rows) for column in (2, 3))
    false_alarms = sum(not ok for _, ok in right)
    print(
        f"\nOf {len(rows)} bugs, verify catches {by_verify}, with {false_alarms} false alarms on "
        f"{len(right)} right rewrites. allclose catches {by_allclose} at rtol = atol = "
        f"{tolerance:.3f}, the least that passes the right ones. CPU, torch {torch.__version__}."
    )
    return by_verify == len(rows) and not false_alarms


def llama(layers: int, small: bool) -> fxs.Surgery:
    """Llama-1B's shape without its head, or a sixteenth of its width."""
    shrink = 16 if small else 1
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=2048 // shrink,
        intermediate_size=8192 // shrink,
        num_attention_heads=4 if small else 32,
        num_key_value_heads=1 if small else 8,
        vocab_size=128256 // shrink,
    )
    torch.manual_seed(0)
    with torch.device("cpu" if small else "cuda"):
        model = transformers.LlamaModel(config).bfloat16().eval()
        ids = torch.randint(config.vocab_size, (4, 32 if small else 2048))
    return fxs.Surgery(model, (ids,))


def cost_at(layers: int, small: bool) -> tuple[float, int, bool]:
    """Seconds, bytes beyond the weights of all steps, and the outcome."""
    s = llama(layers, small)
    for name in TIMED:
        s.apply(getattr(passes, name))
    print(f"{layers} layers, compiling kernels: {s.verify().seconds:.1f} s", flush=True)
    gc.collect()
    held = 0
    if not small:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    started = time.perf_counter()
    report = s.verify()
    seconds = time.perf_counter() - started
    extra = 0 if small else torch.cuda.max_memory_allocated() - held
    print(f"\n{report}\n\n{layers} layers: {seconds:.1f} s, {extra / 2**30:.2f} GiB", flush=True)
    return seconds, extra, report.ok and not report.unchecked


def cost(small: bool, layers: int | None) -> bool:
    if not small and not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA device. Add --small to try it on the CPU.")
    if layers:
        return cost_at(layers, small)[2]
    _, shallow, shallow_ok = cost_at(4, small)
    seconds, deep, deep_ok = cost_at(16, small)
    if small:
        return shallow_ok and deep_ok
    print(
        f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}: {seconds:.1f} s "
        f"(target: under {MOST_SECONDS:g}); extra memory is {deep / shallow:.2f}x that at 4 layers "
        f"(target: at most {MOST_GROWTH})."
    )
    return shallow_ok and deep_ok and seconds < MOST_SECONDS and deep <= MOST_GROWTH * shallow


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["bugs", "cost"])
    parser.add_argument("--small", action="store_true", help="a narrow model, on the CPU")
    parser.add_argument("--layers", type=int, help="one depth, in place of 4 and 16")
    options = parser.parse_args()
    with torch.no_grad():
        passed = bugs() if options.part == "bugs" else cost(options.small, options.layers)
    raise SystemExit(not passed)
