"""What verification catches that ``allclose`` cannot, and what it costs.

    python -m benchmarks.verify bugs    # on the CPU
    python -m benchmarks.verify cost    # Llama-1B at 4 x 2048 tokens on a GPU; --small for the CPU

The exit status is 1 if a bug is missed, a right rewrite fails, or a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import time

import torch

import fxsurgery as fxs
from fxsurgery.ir.table import Table
from fxsurgery.measure.verify import verify
from tests.measure import planted
from tests.measure.pipelines import apply_every_pass, llama

MOST_SECONDS = 30.0
MOST_GROWTH = 1.2


def bugs() -> bool:
    """Each rewrite is applied in every layer, which gives ``allclose`` the most to see."""
    program = planted.specimen()
    assert program.example_inputs is not None
    args = program.example_inputs[0]
    expected = fxs.Surgery(program).module()(*args).double()

    def measured(rule: fxs.Rule) -> tuple[float, bool]:
        """The least ``rtol = atol`` at which allclose passes, and whether verification does."""
        s = fxs.Surgery(program)
        s.apply(rule)
        ok = verify(s.original, s.steps, device="cpu").ok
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


def cost_at(layers: int, small: bool) -> tuple[float, int, bool]:
    """Seconds, bytes beyond the weights of all steps, and the outcome."""
    s = apply_every_pass(fxs.Surgery(*llama(layers, small=small)))
    verify(s.original, s.steps)  # Compiles the kernels.
    gc.collect()
    held = 0
    if not small:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    started = time.perf_counter()
    report = verify(s.original, s.steps)
    seconds = time.perf_counter() - started
    extra = 0 if small else torch.cuda.max_memory_allocated() - held
    print(f"\n{report}\n\n{layers} layers: {seconds:.1f} s, {extra / 2**30:.2f} GiB", flush=True)
    return seconds, extra, report.ok and not report.unchecked


def cost(small: bool) -> bool:
    if not small and not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA device. Add --small to try it on the CPU.")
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
    parser.add_argument("--small", action="store_true", help="a tiny model, on the CPU")
    options = parser.parse_args()
    with torch.no_grad():
        raise SystemExit(not (bugs() if options.part == "bugs" else cost(options.small)))
