"""Calls that look idle and are not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from tests.passes.support import EXACT, calls
from tests.support import assert_same, count

BATCH = ({0: Dim("batch", min=1, max=8)},)


def cleaned(model, *inputs, **options):
    s = fxs.Surgery(model, inputs, **options)
    s.apply(passes.cleanup)
    return s


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.sin().squeeze(0) + 1,
        lambda x: x.sin().squeeze() + 1,
        lambda x: x.sin().squeeze((-2, -1)) + 1,
        lambda x: x.squeeze(0).sin().view(-1, 4) + 1,
        lambda x: x.squeeze(0).sin() + x.sin().squeeze(0).sum(0),
    ],
)
def test_a_squeeze_that_acts_at_size_one(model):
    s = cleaned(model, torch.randn(3, 4), dynamic_shapes=BATCH)
    for x in (torch.randn(1, 4), torch.randn(5, 4)):
        assert_same(s.exported().module()(x), model(x), **EXACT)


def test_a_squeeze_that_never_acts_goes():
    shapes = ({0: Dim("batch", min=3)},)
    s = cleaned(lambda x: x.squeeze(0).squeeze(1).sin(), torch.randn(3, 4), dynamic_shapes=shapes)
    assert calls(s) == ["sin"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.linear(x, torch.ones(4, 4)).relu().squeeze(0) + 1,
        lambda x: F.linear(x.squeeze(0), torch.ones(4, 4)).relu() + x,
    ],
)
def test_an_epilogue_keeps_such_a_squeeze(model):
    s = fxs.Surgery(model, (torch.randn(3, 4),), dynamic_shapes=BATCH)
    s.apply(passes.fuse_epilogue)
    x = torch.randn(1, 4)
    assert_same(s.module()(x), model(x))


@pytest.mark.parametrize(
    "idle", [lambda z: z + 0, lambda z: z - 0, lambda z: z * 1, lambda z: z / 1]
)
def test_complex_arithmetic(idle):
    def model(z):
        return torch.view_as_real(idle(z).sqrt())

    z = torch.complex(torch.tensor([-4.0, torch.inf, -0.0]), torch.tensor([-0.0, 0.0, -1.0]))
    assert_same(cleaned(model, z).module()(z), model(z), **EXACT)


def test_a_difference_that_adds_zero():
    s = cleaned(lambda x: 1 / torch.sub(x, 0, alpha=-1), torch.ones(1))
    assert s.module()(torch.tensor([-0.0])) == torch.inf
    assert calls(cleaned(lambda x: (x - 0).sin(), torch.ones(1))) == ["sin"]


def test_a_copy_that_resolves_a_conjugate():
    def model(z):
        return torch.view_as_real(z.sin().conj().clone()) * 2

    z = torch.randn(4, dtype=torch.complex64)
    assert_same(cleaned(model, z).module()(z), model(z), **EXACT)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.sin()[1:].clone().view(torch.float32) * 2,
        lambda x: x.sin()[1:].clone().clone()[2:].view(torch.float32) * 2,
        lambda x: (x.sin()[1:] * 1).view(torch.float32) * 2,
        lambda x: x.sin()[1:].to(x.dtype, copy=True).view(torch.float32) * 2,
        lambda x: torch.view_as_complex(x.float()[1:].clone().view(4, 2)) * 2,
        lambda x: x.sin()[1:].clone().as_strided((2, 2), (2, 1), 0) * 2,
        lambda x: x[:8].clone().view(torch.float32) * 2,
    ],
)
def test_a_copy_whose_storage_offset_matters(model):
    s, odd = cleaned(model, torch.randn(9).half()), torch.randn(10).half()[1:]
    assert_same(s.module()(odd), model(odd), **EXACT)
    assert not s.find(passes.cleanup)


def test_a_copy_of_a_new_tensor_goes():
    s = cleaned(lambda x: x.sin().clone().view(torch.float32) * 2, torch.randn(8).half())
    assert "clone" not in calls(s)


def test_a_merged_linear_gives_a_bitcast_its_alignment():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.odd, self.even = nn.Linear(8, 3), nn.Linear(8, 4)

        def forward(self, x):
            return self.odd(x).sin(), torch.view_as_complex(self.even(x).view(2, 2)) * 2

    model, x = Packed().eval(), torch.randn(1, 8)
    s = fxs.Surgery(model, (x,))
    assert s.apply(passes.merge_linears).matches
    assert_same(s.module()(x), model(x))


def _item(at):
    start = at.item()
    torch._check(start >= 0)
    torch._check(start <= 4)
    return start


@pytest.mark.parametrize(
    "pick", [lambda at: at[0], lambda at: at[0].long(), lambda at: (at + 1).sum().clone()]
)
def test_two_items_keep_a_symbol_each(pick, tmp_path):
    def model(x, at):
        return x.sin().narrow(0, _item(pick(at)), 2) + x.cos().narrow(0, _item(pick(at)), 2)

    inputs = torch.randn(8, 4), torch.tensor([1])
    fxs.Surgery(model, inputs).save(tmp_path / "m.pt2")
    for s in (cleaned(model, *inputs), fxs.Surgery(tmp_path / "m.pt2")):
        s.apply(passes.cleanup)
        assert len({node.args[0] for node in s.select("item")}) == 2
        assert_same(s.exported().run_decompositions().module()(*inputs), model(*inputs))


@pytest.mark.edge
@pytest.mark.parametrize(
    "model",
    [
        lambda x, at: x.narrow(0, _item(at[0]), 2) + x.cos().narrow(0, _item(at[0]), 2),
        lambda x, at: (x > 0).nonzero().sum() + (x > 0).nonzero().sum() * 2,
    ],
)
def test_what_reads_sizes_from_data_still_lowers(model, tmp_path):
    cleaned(model, torch.randn(8, 4), torch.tensor([1])).save(tmp_path / "m.pte")


def test_an_unused_branch_that_draws_random_numbers():
    def model(x):
        with torch.autocast("cpu"):
            torch.rand_like(x)
        return torch.rand_like(x)

    s = cleaned(model, x := torch.ones(4))
    torch.manual_seed(0)
    expected = model(x)
    torch.manual_seed(0)
    assert count(s, "rand_like") == 2 and torch.equal(s.module()(x), expected)
