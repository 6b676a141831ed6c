"""Small random models of a library's architectures, from capture to a file. Runs on a CPU.

python -m benchmarks.architectures results.jsonl [--library timm] [--every 3] [--only llama t5]

Each gets one line in the file, and a second run goes on with those that have none.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from benchmarks.small_models import BUILDERS, build, names_in
from fxsurgery import passes
from fxsurgery.errors import first_line

MOST_CPU_SECONDS, MOST_BYTES, TOLERANCE = 180, 8 << 30, 1e-3
NOT_BUILT = "no small model"


def tensors(results: Any) -> list[torch.Tensor]:
    if isinstance(results, dict):  # A cache is no output of ours. RWKV's is a list, called state.
        results = [x for k, x in results.items() if k != "state" and not isinstance(x, hf.Cache)]
    return [each for each in pytree.tree_leaves(results) if torch.is_tensor(each)]


def agree(found: Any, expected: Any) -> bool:
    ours, theirs = tensors(found), tensors(expected)
    return 0 < len(ours) == len(theirs) and all(
        a.shape == b.shape and (a.double() - b.double()).norm() <= TOLERANCE * b.double().norm()
        for a, b in zip(ours, theirs, strict=True)
    )


def operate(model: nn.Module, inputs: dict[str, torch.Tensor], expected: Any) -> tuple[str, str]:
    try:
        s, outcome, why = fxs.Surgery(model, inputs), "whole", ""
    except fxs.CaptureError as error:
        s, outcome, why = fxs.Surgery(model, inputs, parts="auto"), "in parts", first_line(error)
    for each in passes.BUILTIN.values():
        if all(rule.accuracy != "lossy" for rule in each.rules):
            s.apply(each)
    report = s.verify()
    if not report.ok:
        return "failed verification", str(report)
    if not agree(s.module()(**inputs), expected):
        return "wrong", "the module differs from the model"
    with tempfile.TemporaryDirectory() as folder:
        loaded = fxs.Surgery(s.save(Path(folder, "model.pt2"))).module()
    for entry, program in s.entries.items():
        args, kwargs = program.example_inputs
        original = model.get_submodule(entry) if entry != "forward" else model
        if not agree(getattr(loaded, entry)(*args, **kwargs), original(*args, **kwargs)):
            return "wrong", f"{entry} in the file differs from the model"
    return outcome, why


@torch.no_grad()
def outcomes(library: str, name: str) -> Iterator[tuple[str, str]]:
    """Each stands if the process dies before the next."""
    yield NOT_BUILT, "the eager model takes too much time or memory"
    try:
        model, inputs = build(library, name)
        expected = model(**inputs)
        if not agree(model(**inputs), expected):
            raise ValueError("two eager runs differ, or give NaN")
    except Exception as error:  # It is the result for this architecture.
        yield NOT_BUILT, first_line(error)
        return
    yield "no result", f"it crashed, or took over {MOST_CPU_SECONDS} s"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*use_cache=False|.*is not .* as you call it")
            yield operate(model, inputs, expected)
    except fxs.SurgeryWarning as warning:
        yield "differs, with a warning", str(warning)
    except fxs.SurgeryError as error:
        yield "refused", first_line(error)
    except Exception as error:
        yield "bare exception", first_line(error)


def in_a_process(library: str, name: str) -> dict[str, Any]:
    def work() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        for outcome, why in outcomes(library, name):
            results.put(
                {"outcome": outcome, "why": why[:600], "seconds": round(time.process_time())}
            )

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=work)
    process.start()
    process.join()
    row = {"library": library, "name": name}
    while not results.empty():
        row |= results.get()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--library", choices=BUILDERS, default="transformers")
    parser.add_argument("--every", type=int, default=1, help="take every n-th, in name order")
    parser.add_argument("--only", nargs="+", help="take these names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)  # Threads do not survive a fork.
    options.results.touch()
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    rows = [row for row in rows if row["library"] == options.library]
    list(outcomes("transformers", "llama"))  # So that no child pays for the first imports.
    for name in options.only or names_in(options.library)[:: options.every]:
        if all(row["name"] != name for row in rows):
            rows.append(in_a_process(options.library, name))
            with options.results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    for outcome, count in Counter(row["outcome"] for row in rows).most_common():
        print(f"{count:4} {outcome}")


if __name__ == "__main__":
    main()
