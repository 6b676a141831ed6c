"""``optimize`` on each family, against the best of eager and ``torch.compile``, graphed or not.

    python -m benchmarks.zoo [family ...]

The exit status is 1 if a result is wrong; a missed speed target is marked in its table.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fxsurgery as fxs
from benchmarks import side_by_side
from benchmarks.families import FAMILIES, HELD_OUT, MORE
from benchmarks.models import DEVICE, replayed
from benchmarks.timing import busy_microseconds, kernel_times, print_table, ratio, time_in_turn

# Each form of optimize, with the geometric mean that it should reach.
FORMS = {"cuda_graph": 1.0, "compile, cuda_graph": 1.25}
BUSY = "eager, its kernels alone"


def cast(given: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in given.items()}


def measure(family: str, with_kernels: bool) -> dict[str, float]:
    """Microseconds for each variant. A result may be twice as far from float32's as eager's."""
    torch.manual_seed(0)
    with DEVICE:
        model, given = (FAMILIES | MORE | HELD_OUT)[family]()
    model, given = (
        model.to(torch.bfloat16).eval().requires_grad_(False),
        cast(given, torch.bfloat16),
    )
    truth = copy.deepcopy(model).float()(**cast(given, torch.float32))[0]
    torch.cuda.empty_cache()  # The families share the GPU.

    def call(module: Any) -> Any:
        return lambda: module(**given)[0]

    seconds: dict[str, Any] = {}

    @contextmanager
    def stopwatch(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start

    calls = {"eager": call(model), "torch.compile": call(torch.compile(model, dynamic=False))}
    with stopwatch("torch.compile"):
        calls["torch.compile"]()
    with stopwatch("capture"):
        s = fxs.Surgery(model, (), given)
    calls["torch.compile, as a graph"] = replayed(calls["torch.compile"])
    with stopwatch("optimize"):
        result = s.optimize(compile=True, cuda_graph=True)
        calls["compile, cuda_graph"] = call(result.module())
        calls["compile, cuda_graph"]()
    print(f"\n{family}: {result}", flush=True)
    # Steps are judged uncompiled, so optimize(cuda_graph=True) would choose the same.
    calls["cuda_graph"] = call(s.module(cuda_graph=True))
    ready = seconds["capture"] + seconds["optimize"]
    seconds["against its limit"] = ratio(ready, max(3 * seconds["torch.compile"], 120), 1.0)
    print_table(f"{family}: seconds until ready, longer beside other families", [seconds])
    errors = {name: float((each() - truth).norm() / truth.norm()) for name, each in calls.items()}
    with side_by_side.alone():
        for name in (*FORMS, "torch.compile") if with_kernels else ():
            kernel_times(f"{family}: {name}", calls[name])
        times = time_in_turn(calls, rounds=10, with_host=True)
        # While a graph is recorded, Hugging Face's code makes masks that it otherwise spares.
        times[BUSY], errors[BUSY] = busy_microseconds(calls["eager"]), errors["eager"]
    rows = [{"variant": name, "us": times[name], "error": f"{errors[name]:.4f}"} for name in times]
    print_table(family, rows)
    if not all(errors[form] <= 2 * errors["eager"] for form in FORMS):
        raise SystemExit(f"{family} is wrong")
    return times


def report(times: dict[str, dict[str, float]]) -> None:
    best = {
        family: min(us for n, us in each.items() if n not in FORMS)
        for family, each in times.items()
    }
    rows: list[dict[str, Any]] = [
        {"family": family, "eager, us": each[BUSY], "best peer, us": best[family]}
        | {form: ratio(each[form], best[family], float("compile" in form)) for form in FORMS}
        for family, each in times.items()
    ]
    if tuned := times.keys() - HELD_OUT.keys():
        mean = statistics.geometric_mean
        means = {
            form: ratio(mean(times[n][form] / best[n] for n in tuned), 1.0, target)
            for form, target in FORMS.items()
        }
        rows.append({"family": "geometric mean, without those held out", **means})
    print_table("Against the best peer", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"{', '.join(FAMILIES)}; by name only: {', '.join(MORE | HELD_OUT)}"
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=names)
    parser.add_argument("--timeout", type=float, default=1200, help="in seconds, for all")
    parser.add_argument("--into", type=Path, help="run one family here, and write its times there")
    parser.add_argument("--kernels", action="store_true", help="say where the time goes")
    arguments = parser.parse_args()
    if arguments.into:
        side_by_side.let_optimize_time_alone()
        with torch.no_grad():
            times = measure(arguments.families[0], arguments.kernels)
        arguments.into.write_text(json.dumps(times), encoding="utf-8")
        return
    with tempfile.TemporaryDirectory() as folder:
        files = {family: Path(folder, family) for family in arguments.families}
        try:
            more = ["--kernels"] * arguments.kernels
            jobs = [(family, "--into", str(file), *more) for family, file in files.items()]
            side_by_side.run("benchmarks.zoo", jobs, arguments.timeout)
        finally:
            if done := {n: json.loads(f.read_bytes()) for n, f in files.items() if f.exists()}:
                report(done)


if __name__ == "__main__":
    main()
