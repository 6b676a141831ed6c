"""How soon the workbench shows a large model, and how much memory it takes.

    python -m benchmarks.drawing [llama] [large] [peer] [--limit SECONDS]

``llama`` is a 70B-shaped Llama on the meta device: its first picture, opening a layer, and the
peak memory after exploring and rewriting it. ``peer`` gives PyTorch's ``FxGraphDrawer`` the same
graph under a time limit; it needs pydot and ``dot``. ``large`` is two 50,000-node graphs without
modules. A time runs from the call or click to the SVG being ready to send, Graphviz included.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import platform
import random
import resource
import shutil
import signal
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.view.picture import layout
from fxsurgery.view.workbench.widget import Workbench

aten = torch.ops.aten
ROUNDS = 5
missed: list[str] = []


def report(what: str, figures: list[float], target: float, unit: str = "s") -> None:
    """The worst round is held to the target, since a user meets the first one."""
    held = max(figures) <= target
    missed.extend([] if held else [what])
    told = f"median {statistics.median(figures):.2f} {unit}, worst {max(figures):.2f} {unit}"
    print(f"{what:42} {told}; target {target:g} {unit}: {'met' if held else 'MISSED'}", flush=True)


def timed(work: Callable[..., object], *args: object) -> float:
    layout._placed.cache_clear()
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def opened(s: fxs.Surgery, benches: list[Workbench]) -> None:
    """What showing ``s`` does: the widget, and the still picture beside it."""
    benches.append(Workbench(s))
    data, _ = benches[-1]._repr_mimebundle_()
    assert "<svg" in benches[-1]._pictures["svgs"][0] and "image/svg+xml" in data


def click(bench: Workbench, message: dict[str, object]) -> None:
    before = bench._pictures["svgs"]
    bench._receive(message)
    assert bench._pictures["svgs"] not in (before, [""]), bench._status


def llama_70b() -> fxs.Surgery:
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
        ids = torch.zeros(1, 2048, dtype=torch.int64)
    s = fxs.Surgery(model, (ids,))
    print(f"Llama, {model.num_parameters() / 1e9:.1f}B parameters, {len(s.program.nodes):,} nodes")
    return s


def llama(s: fxs.Surgery) -> None:
    benches: list[Workbench] = []
    report("first picture", [timed(opened, s, benches) for _ in range(ROUNDS)], 1.0)
    for what, key in (
        ("a layer", "g:model.layers.0"),
        ("its attention", "g:model.layers.0.self_attn"),
    ):
        message = {"do": "toggle", "key": key}
        report(f"opening {what}", [timed(click, bench, message) for bench in benches], 0.3)
    for bench in benches[1:]:
        bench.close()
    for action in (passes.replace_with_triton, passes.quantize_fp8, passes.fuse_quant):
        benches[0]._receive({"do": "choose", "name": action.name})
        benches[0]._receive({"do": "apply"})
        assert s.steps[-1].name == action.name and s.steps[-1].matches, benches[0]._status
        print(f"  {s.steps[-1].name}: {len(s.steps[-1].matches)} sites")
    click(benches[0], {"do": "go", "key": "g:model.layers.40.mlp"})
    click(benches[0], {"do": "compare", "left": 0, "right": 3})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    report("peak memory, capture included", [peak], 4.0, "GB")


def peer(program: fxs.Program, limit: float) -> None:
    if importlib.util.find_spec("pydot") is None or shutil.which("dot") is None:
        print("FxGraphDrawer: not timed, as it needs pydot and dot")
        return
    from torch.fx.passes.graph_drawer import FxGraphDrawer

    def draw() -> None:
        os.setsid()  # So that dot can be stopped with it.
        FxGraphDrawer(program.graph_module, "llama").get_dot_graph().create_svg()

    process = multiprocessing.get_context("fork").Process(target=draw)
    process.start()
    seconds = timed(process.join, limit)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        print(f"FxGraphDrawer: no picture within {limit:g} s")
    else:
        print(f"FxGraphDrawer: {'failed after ' if process.exitcode else ''}{seconds:.1f} s")


def flat_graph(size: int, period: int) -> fxs.Surgery:
    """Elementwise operators that read recent values, the same every ``period`` nodes."""
    graph, mode = fx.Graph(), FakeTensorMode()
    values = [graph.placeholder("x")]
    for index in range(size):
        draw = random.Random(index % period)
        op = draw.choice([aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor])
        other = draw.choice([draw.choice(values[-6:]), draw.random()])
        values.append(graph.call_function(op, (values[-1], other)))
    for node in values:
        with mode:
            node.meta["val"] = torch.empty(8, 64)
    graph.output((values[-1],))
    return fxs.Surgery(fx.GraphModule({}, graph), (torch.randn(8, 64),))


def large() -> None:
    for what, period in (("repeating", 100), ("never repeating", 50_000)):
        s, benches = flat_graph(50_000, period), list[Workbench]()
        report(
            f"{len(s.program.nodes):,} nodes, {what}",
            [timed(opened, s, benches) for _ in range(3)],
            5.0,
        )
        for bench in benches:
            bench.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["llama", "peer", "large"])
    parser.add_argument("--limit", type=float, default=120.0, help="seconds for FxGraphDrawer")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"llama", "peer", "large"}:
        parser.error(f"no part is called {unknown.pop()}: choose from llama, peer and large")
    graphviz = "system dot" if shutil.which("dot") else "pygraphviz"
    print(f"{os.cpu_count()} {platform.machine()} cores, torch {torch.__version__}, {graphviz}")
    if {"llama", "peer"} & set(options.parts):
        s = llama_70b()
        if "llama" in options.parts:
            llama(s)
        if "peer" in options.parts:
            peer(s.original, options.limit)
    if "large" in options.parts:
        large()
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
