import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fxsurgery as fxs
from fxsurgery import GraphBuilder, single_op_builder
from tests.support import assert_same, count, reloaded, spell_swiglu

aten = torch.ops.aten


def opened(graph_module):
    s = fxs.Surgery(graph_module)
    assert {node.name for node in graph_module.graph.nodes} <= set(s.program.nodes)
    return s


def test_a_graph_with_weights_runs_opens_and_saves():
    x, weight, shift = torch.randn(2, 4), torch.randn(6, 4), torch.randn(3)
    b = GraphBuilder()
    w = b.parameter("fc.weight", weight)
    y = b.call_operator(aten.linear.default, (b.placeholder("x", x), w))
    halves = b.call_operator(aten.split.Tensor, (y, 3), {"dim": 1})
    gate = b.call_operator(aten.silu.default, args=(b.call_getitem(halves, 0),))
    product = b.call_operator(aten.mul, (gate, b.call_getitem(halves, -1)))
    b.output([b.call_operator(aten.add.Tensor, (product, b.buffer("shift", shift)))])
    gm = b.get_graph_module()

    gate, up = (x @ weight.T).split(3, 1)
    expected = [torch.nn.functional.silu(gate) * up + shift]
    assert_same(gm(x), expected)
    assert isinstance(product.to_tensor(), FakeTensor) and product.data.shape == (2, 3)
    assert all("val" in node.meta for node in gm.graph.nodes)
    s = opened(gm)
    assert set(s.program.nodes) == {node.name for node in gm.graph.nodes}
    assert_same(s.program.example_inputs[0], (x,))
    assert len(s.apply(spell_swiglu).matches) == 1
    assert list(s.module().state_dict()) == ["shift", "fc.weight"]
    assert_same(reloaded(s)(x), expected)


def test_one_example_for_two_inputs_gives_two():
    x, other = torch.randn(3), torch.randn(3)
    gm = single_op_builder((x, x), aten.sub.Tensor, (x, x))
    assert_same(gm(x, other), [x - other])
    assert_same(opened(gm).module()(x, other), [x - other])
    assert_same(single_op_builder((x,), aten.mul.Tensor, (x, x))(other), [other * other])
    assert_same(single_op_builder((x, other), aten.sub.Tensor, (other, x))(x, other), [other - x])


@pytest.mark.parametrize("name", ["x", "input", "self", "class", "a b", "0", "", "torch", "graph"])
def test_awkward_and_repeated_names(name):
    x, b = torch.randn(2), GraphBuilder()
    total = b.call_operator(aten.neg.default, (b.placeholder(name, x),))
    for value in (b.placeholder(name, x), b.buffer(name, x), b.buffer(f"{name}.{name}", x)):
        total = b.call_operator(aten.add.Tensor, (total, value))
    b.output([total])
    gm = b.get_graph_module()
    assert_same(gm(x, 5 * x), [6 * x])
    assert_same(reloaded(opened(gm))(x, 5 * x), [6 * x])


def test_fake_examples_get_made_up_inputs():
    with FakeTensorMode():
        table, ids = torch.empty(5, 3, dtype=torch.bfloat16), torch.empty(4, dtype=torch.int64)
    s = opened(single_op_builder([table, ids], aten.embedding.default, [table, ids]))
    (result,) = s.module()(*s.program.example_inputs[0])
    assert (result.shape, result.dtype) == ((4, 3), torch.bfloat16)


def test_several_results_and_custom_operators():
    x = torch.randn(2, 8)
    gm = single_op_builder([x], aten.topk.default, (x, 2))
    assert_same(reloaded(opened(gm))(x), [tuple(x.topk(2))])
    gm = single_op_builder([x], fxs.ops.gated, (x, x, "silu"))
    assert count(opened(gm), "fxsurgery.gated") == 1


def test_a_graph_that_writes_opens_too():
    result, x = torch.zeros(2, 4), torch.randn(2, 8)
    s = fxs.Surgery(single_op_builder([result, x], fxs.ops.silu_and_mul, (result, x)))
    s.module()(result, x)
    assert_same(result, torch.nn.functional.silu(x[:, :4]) * x[:, 4:])


def test_edge_operators_keep_their_dialect():
    pytest.importorskip("executorch")
    from executorch.exir.dialects._ops import ops
    from executorch.exir.pass_base import ExportPass, NodeMetadata

    x, b = torch.randn(2, 3), GraphBuilder()
    a = b.placeholder("a", x)
    gate = b.call_operator(ops.edge.aten.sigmoid.default, (a,), meta=NodeMetadata({"mark": 1}))
    silu = b.call_operator(ops.edge.aten.mul.Tensor, (a, gate))
    b.output([b.call_operator(ops.edge.aten.mul.Tensor, (silu, a))])
    assert gate.node.meta["mark"] == 1
    s = opened(ExportPass()(b.get_graph_module()).graph_module)
    assert s.program.dialect.name == "edge"
    assert len(s.apply(spell_swiglu).matches) == 1
    assert_same(s.exported().module()(x), [x * x.sigmoid() * x])


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_output_opens(mode):
    def function(a, b):
        return (torch.nn.functional.silu(a) * b).view(a.shape[0] * 3) + torch.tensor([2.0])

    s = opened(make_fx(function, tracing_mode=mode)(torch.randn(4, 3), torch.randn(4, 3)))
    assert len(s.apply(spell_swiglu).matches) == 1
    args = [torch.randn(7 if mode == "symbolic" else 4, 3) for _ in range(2)]
    assert_same(s.module()(*args), function(*args))
    assert_same(reloaded(s)(*args), function(*args))


def test_mistakes_are_named_and_change_nothing():
    b, x = GraphBuilder(), torch.randn(2, 3)
    a = b.placeholder("a", x)
    mistakes = {
        "returns nothing yet": b.get_graph_module,
        r"mm cannot take \(f32\[2, 3\], f32\[2, 3\]\)": lambda: b.call_operator(aten.mm, (a, x)),
        "not an operator": lambda: b.call_operator(torch.relu, (a,)),
        r"write \(x,\)": lambda: b.call_operator(aten.relu.default, a),
        "has one result": lambda: b.call_getitem(a, 0),
        "needs a tensor": lambda: b.placeholder("n", 3),
        "another builder": lambda: b.output([GraphBuilder().placeholder("c", x)]),
        "not among the placeholders": lambda: single_op_builder([], aten.relu.default, (x,)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(fxs.SurgeryError, match=message):
            mistake()
    b.output([a])
    assert len(b.get_graph_module().graph.nodes) == 2
    with pytest.raises(fxs.SurgeryError, match="already has its output"):
        b.output([a])
