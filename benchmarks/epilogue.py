"""Check fuse_epilogue's results, then time both backends in turn with their peers. Needs CUDA.

    python -m benchmarks.epilogue [--random]

CuTeDSL is timed where it can run. The exit status is 1 if a result is wrong; a missed speed target
is marked in the second table.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxsurgery as fxs
from benchmarks.operators import check, normal
from benchmarks.timing import figure, print_table, ratio, time_in_turn
from fxsurgery import ops, passes
from fxsurgery.ir import nodes

BACKENDS = ("triton", "cutedsl", "auto")
MODES = {"max-autotune": "max-autotune-no-cudagraphs", "torch.compile": None}
ONE_ROUNDING, SEVERAL_ROUNDINGS = 2.5e-3, 6e-3  # relative error in bfloat16


class Layer(nn.Module):
    def __init__(self, form: str, columns: int, terms: int) -> None:
        super().__init__()
        self.form = form
        count = 2 if form == "gated" else 1
        self.linears = nn.ModuleList(
            nn.Linear(terms, columns, form == "gelu") for _ in range(count)
        )

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        y = self.linears[0](x)
        if self.form == "gated":
            return F.silu(y) * self.linears[1](x)
        return (F.gelu(y) if self.form == "gelu" else y) + residual


@dataclass(frozen=True)
class Workload:
    form: str
    sizes: tuple[int, int, int]
    peer: str | None = None
    most_over_cublas: float | None = None

    @property
    def name(self) -> str:
        return f"{self.form} {' x '.join(map(str, self.sizes))}"

    def build(self) -> tuple[Layer, tuple[Tensor, Tensor]]:
        rows, columns, terms = self.sizes
        with torch.device("cuda"):
            layer = Layer(self.form, columns, terms).bfloat16().eval().requires_grad_(False)
        return layer, (normal(rows, terms), normal(rows, columns))


WORKLOADS = (
    Workload("gelu", (8192, 3072, 768), "max-autotune", 1.25),
    Workload("gelu", (8192, 8192, 2048), "max-autotune", 1.10),
    Workload("gated", (8192, 8192, 2048), "torch.compile"),
    Workload("residual", (8192, 2048, 8192)),
    Workload("gelu", (1024, 3072, 768)),
    Workload("gated", (128, 8192, 2048)),
    Workload("residual", (32, 1024, 16384)),
)


def random_workloads() -> list[Workload]:
    """Off the sizes on which the tiles were measured."""
    draw = random.Random(0).randrange
    sizes = ((draw(2048, 16384), 8 * draw(128, 1024), 64 * draw(32, 128)) for _ in range(20))
    return [Workload("gelu", each) for each in sizes]


def fused(layer: Layer, inputs: tuple[Tensor, Tensor]) -> dict[str, Callable[[], Any]]:
    """The call that the pass makes of the layer, on each backend that can run it."""
    s = fxs.Surgery(layer, inputs)
    s.apply(passes.fuse_epilogue)
    (node,) = [n for n in s.program.graph.nodes if nodes.op_name(n) == "fxsurgery.linear_epilogue"]
    given = [node for node in s.program.graph.nodes if node.op == "placeholder"]
    values = dict(zip(given, s.program.flat_inputs(), strict=True))
    arguments = torch.fx.map_arg(node.args[:4], values.__getitem__)
    return {
        backend: partial(ops.linear_epilogue, *arguments, backend)
        for backend in BACKENDS
        if ops.linear_epilogue.unfit(*arguments, backend) is None
    }


def compiled(work: Workload, layer: Layer, inputs: tuple[Tensor, Tensor]) -> Callable[[], Any]:
    return partial(torch.compile(layer, mode=MODES[str(work.peer)], dynamic=False), *inputs)


def compile_ahead(work: Workload, peer: bool) -> None:
    """Fill Triton's cache. Inductor's is thrown away: it was tuned while others used the GPU."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        layer, inputs = work.build()
        (compiled(work, layer, inputs) if peer else fused(layer, inputs)["triton"])()


def measure(work: Workload) -> dict[str, float]:
    layer, inputs = work.build()
    calls = fused(layer, inputs)
    calls["eager"] = partial(layer, *inputs)
    if work.peer:
        calls[work.peer] = compiled(work, layer, inputs)
    wide = {name: weight.float() for name, weight in layer.state_dict().items()}
    expected = torch.func.functional_call(layer, wide, tuple(each.float() for each in inputs))
    for name, call in calls.items():
        tolerance = ONE_ROUNDING if name in BACKENDS else SEVERAL_ROUNDINGS
        check(f"{work.name} by {name}", call(), expected, tolerance)
    weight = torch.cat([linear.weight for linear in layer.linears])
    return time_in_turn({"bare cuBLAS": partial(F.linear, inputs[0], weight), **calls})


def targets(work: Workload, times: dict[str, float]) -> list[dict[str, object]]:
    ours = {backend: times[backend] for backend in BACKENDS[:2] if backend in times}
    ratios = []
    if work.most_over_cublas:
        best = min(ours.values()) / times["bare cuBLAS"]
        ratios.append(("better backend / bare cuBLAS", best, work.most_over_cublas))
    if work.peer:
        most = 1 / 1.10 if work.form == "gated" else 1.0
        ratios += [
            (f"{name} / {work.peer}", t / times[work.peer], most) for name, t in ours.items()
        ]
    return [
        {
            "Work": work.name,
            "Times": name,
            "Ratio": f"{found:.2f}",
            "At most": f"{most:.2f}{'' if found <= most else ' MISSED'}",
        }
        for name, found, most in ratios
    ]


def against_cublas(times: list[dict[str, float]]) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for backend in (name for name in BACKENDS if name in times[0]):
        shares = [each[backend] / each["bare cuBLAS"] for each in times]
        worst, mean = ratio(max(shares), 1, 0.92), ratio(statistics.geometric_mean(shares), 1, 0.98)
        rows.append({"Backend": backend, "Worst": worst, "Geometric mean": mean})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", action="store_true", help="20 seeded random shapes")
    workloads = random_workloads() if (is_random := parser.parse_args().random) else WORKLOADS
    if not torch.cuda.is_available():
        raise SystemExit("needs a CUDA device")
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))
    jobs = [(work, True) for work in workloads if work.peer] + [(w, False) for w in workloads]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), spawn) as pool:
        running = [pool.submit(compile_ahead, *job) for job in jobs]
        for work in workloads:  # CuTeDSL's kernels are cached in the process alone.
            fused(*work.build()).get("cutedsl", lambda: None)()
        for job in running:
            job.result()
    times = {work: measure(work) for work in workloads}
    rows = [
        {"Work": work.name, **{name: figure(time) for name, time in row.items()}}
        for work, row in times.items()
    ]
    print_table("Epilogues, M x N x K: microseconds", rows)
    if is_random:
        print_table("Speed against bare cuBLAS", against_cublas(list(times.values())))
    else:
        print_table("Targets", [row for work in workloads for row in targets(work, times[work])])


if __name__ == "__main__":
    main()
