"""The cost of capture, of a step and of history, beside PyTorch's own tools. Runs on a CPU.

python -m benchmarks.rewriting
"""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.fx import subgraph_rewriter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import fxsurgery as fxs
from fxsurgery.display.table import Table
from fxsurgery.ir import graphs, nodes

IDS = torch.randint(64, (1, 16))


def llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **heads)
    return transformers.LlamaModel(config).to(torch.bfloat16).eval()


def swiglu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return F.silu(a) * b


@fxs.rule(pattern=swiglu)
def spelled_out(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * torch.sigmoid(a) * b


def seconds(call: Callable[..., Any], *args: Any) -> float:
    gc.collect()
    started = time.process_time()
    call(*args)
    return time.process_time() - started


def in_turn(*timers: Callable[[], float], rounds: int = 7) -> list[float]:
    samples = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def ours(program: fxs.Program, layers: int) -> Callable[[], float]:
    def step(s: fxs.Surgery) -> None:
        assert len(s.apply(spelled_out).matches) == layers

    return lambda: seconds(step, fxs.Surgery(program))


def theirs(program: fxs.Program, layers: int, *, with_metadata: bool) -> Callable[[], float]:
    """It is handed the ATen pattern and a copy to edit in place; neither is timed."""
    pattern, replacement = (
        make_fx(function, pre_dispatch=True)(torch.randn(2), torch.randn(2))
        for function in (swiglu, spelled_out.function)
    )
    fakes = [nodes.value_of(node) for node in graphs.placeholders(program.graph)]

    def step(module: torch.fx.GraphModule) -> None:
        assert len(subgraph_rewriter.replace_pattern(module, pattern, replacement)) == layers
        if with_metadata:
            FakeTensorProp(module, fakes[0].fake_mode).propagate_dont_convert_inputs(*fakes)

    return lambda: seconds(step, graphs.copy_graph_module(program.graph_module, lazy=False))


def undoing(program: fxs.Program) -> Callable[[], float]:
    s = fxs.Surgery(program)
    s.apply(spelled_out)
    return lambda: seconds(lambda: [(s.undo(), s.redo()) for _ in range(20_000)]) / 40_000


def weights_copied(model: torch.nn.Module, program: fxs.Program) -> int:
    s = fxs.Surgery(program)
    back = fxs.rule(pattern=spelled_out.function)(swiglu)
    for index in range(100):
        assert s.apply(back if index % 2 else spelled_out, within="layers.0").matches
    own = {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    return len({w.data_ptr() for step in s.steps for w in step.after.weights.values()} - own)


def main() -> None:
    model, small_model = llama(80), llama(7)
    small, large = (fxs.Surgery(each, (IDS,)).program for each in (small_model, model))
    growth = len(large.nodes) / len(small.nodes)
    capture, export = in_turn(
        lambda: seconds(fxs.Surgery, model, (IDS,)),
        lambda: seconds(torch.export.export, model, (IDS,), {"use_cache": False}),
        rounds=3,
    )
    step, small_step, bare, valid = in_turn(
        ours(large, 80),
        ours(small, 7),
        theirs(large, 80, with_metadata=False),
        theirs(large, 80, with_metadata=True),
    )
    undo, small_undo = in_turn(undoing(large), undoing(small))
    rows = [
        (what, f"{1000 * mine:.5g}", beside, f"{1000 * other:.5g}", f"{mine / other:.2f}")
        for what, mine, beside, other in [
            ("find and replace", step, "subgraph_rewriter, then FakeTensorProp", valid),
            ("find and replace", step, "subgraph_rewriter, leaving no metadata", bare),
            ("find and replace", step, f"ours on {growth:.1f}x fewer nodes", small_step),
            ("undo", undo, f"ours on {growth:.1f}x fewer nodes", small_undo),
            ("capture", capture, "torch.export.export", export),
        ]
    ]
    title = f"80-layer Llama, {len(large.nodes)} nodes, CPU time, torch {torch.__version__}"
    print(Table(title, ("work", "ms", "beside", "its ms", "ratio"), rows))
    print(f"Weights copied by 100 steps: {weights_copied(model, large)}")


if __name__ == "__main__":
    main()
