from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery.ir import nodes
from fxsurgery.passes.cleanup import cleanup
from tests.cases import CASES
from tests.support import assert_same, case_surgery, count, family_surgery, reloaded

X = torch.randn(4, 6)


def calls(s):
    return [nodes.op_name(node) for node in s.program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (lambda x: (F.dropout(x.float().clone(), 0.5, False) * 1).view(4, 6).sin(), ["sin"]),
        (lambda x: x.sin().cos() + x.float().sin().cos(), ["sin", "cos", "add"]),
        (lambda x: (x.exp().log().float(), x.sin())[1], ["sin"]),
        (lambda x: x * torch.arange(6).float().sqrt(), ["mul"]),
        (lambda x: (x + 0).sin(), ["add", "sin"]),
        (lambda x: x * 0.0 + x * -0.0, ["mul", "mul", "add"]),
        (lambda x: (x.sin(), x.sin(), x.clone()), ["sin", "sin", "clone"]),
        (lambda x: torch.rand_like(x) - torch.rand_like(x), ["rand_like", "rand_like", "sub"]),
    ],
)
def test_what_is_left(model, left):
    s = fxs.Surgery(model, (X,))
    s.apply(cleanup)
    assert calls(s) == left
    module = reloaded(s)
    torch.manual_seed(0)
    expected = model(X)
    torch.manual_seed(0)
    assert_same(module(X), expected, rtol=0, atol=0)


def test_folding_keeps_to_its_limit():
    class Scaled(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * 2, self.bias * 2)

    s = fxs.Surgery(Scaled(6, 6).eval(), (X,))
    s.apply(cleanup(fold_limit=6 * 4))
    assert (count(s, "mul"), list(s.exported().state_dict)) == (1, ["weight", "folded"])


def test_every_write_is_kept():
    s = case_surgery("kv_cache_update")
    s.apply(cleanup)
    (model, inputs), module = CASES["kv_cache_update"].build(), s.module()
    for _ in range(2):
        assert_same(module(*inputs), model(*inputs))
    assert_same([module.get_buffer(name) for name in model.state_dict()], model.state_dict())


def test_a_real_model_loses_its_noise_in_one_step():
    s = family_surgery("Llama")
    inputs, before = s.program.example_inputs[0], s.module()
    s.apply(cleanup)
    assert not {"to", "alias", "arange", "cos", "_assert_tensor_metadata"} & set(calls(s))
    assert torch.equal(reloaded(s)(*inputs).logits, before(*inputs).logits)


def test_arithmetic_on_dynamic_sizes_is_left_alone():
    def model(x):
        return x.reshape(x.shape[0] * 6).sin()

    s = fxs.Surgery(model, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    s.apply(cleanup)
    assert calls(s) == ["sym_size", "mul", "reshape", "sin"]


def test_folding_assumes_nothing_about_dynamic_sizes():
    def model(x):
        return x * torch.arange(6).float().sqrt()

    s = fxs.Surgery(model, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    s.apply(cleanup(fold_limit=100))
    x = torch.randn(50, 6)
    assert calls(s) == ["mul"] and torch.equal(s.module()(x), model(x))


@pytest.mark.parametrize("shapes", [[(4, 6)], [(6, 4), (4, 6)]], ids=["no-ops", "twins"])
def test_the_work_on_a_chain_of_views_follows_its_length(shapes, monkeypatch):
    def questions(length):
        def viewed(x):
            for shape in shapes * length:
                x = x.view(shape)
            return x

        s = fxs.Surgery(lambda x: viewed(x).sin() + viewed(x).cos() * viewed(torch.ones(4, 6)), X)
        with monkeypatch.context() as patch:
            patch.setattr(nodes, "aliased_input", asked := Mock(wraps=nodes.aliased_input))
            s.apply(cleanup)
        assert count(s, "view") == (4 * length if len(shapes) > 1 else 0)
        return asked.call_count

    assert questions(40) < 2.1 * questions(20)


def test_a_file_opens_after_a_slice_with_an_unknown_offset_is_gone(tmp_path):
    def model(x, start):
        kept = x[start.item() :]
        torch._check(kept.shape[0] == x.shape[0])
        return kept[:, 2:].sin()

    given = X, torch.tensor(0)
    s = fxs.Surgery(model, given)
    assert count(s, "sym_storage_offset")
    s.apply(cleanup)
    assert count(s, "slice") == 1
    assert torch.equal(fxs.Surgery(s.save(tmp_path / "m.pt2")).module()(*given), model(*given))
