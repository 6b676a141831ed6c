"""Buffers that Inductor really lowered, against the FX reader and against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import ir
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.test_operators import realize
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.epilogue import EpilogueError, generate, parse, read_inductor
from fxsurgery.epilogue.reference import evaluate
from tests.passes.support import normal, only

NAMES = ("a_1", "b_1", "row_1", "column_1", "tile_1", "scalar_1")


def lowered(tail, dtype=torch.float32):
    """The model, its inputs, its graph, and the buffers after the product, which is ``buf0``."""

    def model(a, b, row, column, tile, scalar):
        results = tail(a @ b, row, column, tile, scalar)
        return results if isinstance(results, tuple) else (results,)

    torch.manual_seed(0)
    inputs = normal((6, 16), (16, 8), (8,), (6, 1), (6, 8), (1,), dtype=dtype)
    traced = make_fx(model, select_decomp_table())(*inputs)
    graph = GraphLowering(traced, inputs)
    mode = FakeTensorMode()
    with V.set_graph_handler(graph), V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        graph.run(*map(mode.from_tensor, inputs))
    return model, inputs, graph, [b for b in graph.buffers if isinstance(b, ir.ComputedBuffer)]


def read(tail, removed=("buf0",)):
    *_, graph, buffers = lowered(tail)
    return read_inductor("buf0", buffers, removed, graph=graph)


def gelu_new(y):
    return 0.5 * y * (1.0 + torch.tanh(0.7978845608028654 * (y + 0.044715 * torch.pow(y, 3.0))))


SAME_TEXT = {
    "gelu": lambda y, row, column, tile, scalar: F.gelu(y + row) + tile,
    "gelu_new": lambda y, row, column, tile, scalar: gelu_new(y * column),
    "silu": lambda y, row, column, tile, scalar: F.silu(y * scalar) * tile,
    "choice": lambda y, row, column, tile, scalar: torch.where(y > row, y.exp(), y.sin().relu()),
    "two outputs": lambda y, row, column, tile, scalar: (y.tanh(), (y + tile).half()),
    "reshaped": lambda y, row, column, tile, scalar: y.view(2, 3, 8).sigmoid() * row,
}
SAME_VALUES = {
    "gelu_tanh": lambda y, row, column, tile, scalar: F.gelu(y, approximate="tanh") - tile / 3,
    "bounds": lambda y, row, column, tile, scalar: y.clamp(-1, 2).abs().add(1) ** -0.5 + 1 / y,
    "logic": lambda y, row, column, tile, scalar: (~(y > 0) | (y == row)) & (y <= column),
}


@pytest.mark.parametrize("name", [*SAME_TEXT, *SAME_VALUES])
def test_it_agrees_with_the_fx_reader_and_with_eager(name):
    model, inputs, graph, buffers = lowered((SAME_TEXT | SAME_VALUES)[name])
    removed = {buffer.get_name() for buffer in graph.buffers} - set(graph.get_output_names())
    epilogue = read_inductor("buf0", buffers, removed, graph=graph)
    given = [inputs[NAMES.index(each.buffer)] for each in epilogue.inputs]
    results = evaluate(epilogue, [inputs[0] @ inputs[1]], given)

    s = fxs.Surgery(model, inputs)
    s.apply(passes.fuse_epilogue)
    for expected in (model(*inputs), s.module()(*inputs)):
        torch.testing.assert_close(results, [each.reshape(6, 8) for each in expected])
    if name in SAME_TEXT:
        assert epilogue == parse(only(s, "fxsurgery.linear_epilogue")["epilogue"])


def test_stores_feed_later_loads_and_removed_buffers_are_no_outputs():
    def tail(y, row, column, tile, scalar):
        first = realize(y * tile)
        return first.relu() + row

    *_, graph, buffers = lowered(tail, torch.bfloat16)
    first, last = (buffer.get_name() for buffer in buffers)
    with V.set_graph_handler(graph):
        alone = read_inductor("buf0", buffers, {"buf0", first})
        everything = read_inductor("buf0", buffers)
    assert (
        str(alone) == "v1; t0 = mul(acc, tile0); t1 = relu(t0); t2 = add(t1, row1); return bf16 t2"
    )
    assert str(everything) == (
        "v1; t0 = to_bf16(acc); t1 = mul(t0, tile0); t2 = to_bf16(t1); t3 = relu(t2); "
        "t4 = add(t3, row1); return bf16 acc, bf16 t1, bf16 t4"
    )
    for backend in ("triton", "cutedsl"):
        generated = generate(everything, backend)
        assert generated.reads == ("tile_1", "row_1")
        assert generated.outputs == ("buf0", first, last)
        assert generated.results == {"output0": "buf0", "output1": first, "D": last}


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda y, *_: y.sum(-1), "reduction"),
        (lambda y, *_: (y + 1).view(torch.int32).float(), "bitcast"),
        (lambda y, *_: y.lgamma(), "uses lgamma"),
        (lambda y, *_: y.flip(1) + 1, "element by element"),
        (lambda y, *_: y[:3] + 1, "not one element for each"),
        (lambda y, row, column, tile, scalar: y + tile[0], "not as a scalar, a row"),
    ],
)
def test_what_is_no_epilogue_is_an_error(tail, reason):
    with pytest.raises(EpilogueError, match=reason):
        read(tail)


def test_an_epilogue_needs_an_output_and_a_graph():
    with pytest.raises(EpilogueError, match="no output"):
        read(lambda y, *_: y.relu(), removed={"buf0", "buf1"})
    with pytest.raises(EpilogueError, match="compiling no graph"):
        read_inductor("buf0", [])
