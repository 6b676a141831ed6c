"""One process checks all ranks, and finds a fault that only one of them has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir.placement import Placement
from tests.parallel.models import WIDTH, Attention, Block, collectives_in, example, split


class Remembering(nn.Module):
    """Its state lies between the two layers, as a cache does."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 8) for _ in range(2))
        self.down = nn.Linear(8, WIDTH)
        self.register_buffer("past", torch.randn(2, 5, 8))

    def forward(self, x):
        self.past.copy_(0.5 * self.past + self.gate(x).sigmoid() * self.up(x))
        return self.down(self.past)


def test_later_steps_are_checked_on_every_rank_with_its_state():
    s = split(Remembering())
    assert s.program.weights["b_past"].shape == (2, 5, 4)
    assert s.apply(passes.merge_linears).matches
    report = s.verify(device="cpu")
    report.raise_if_failed(strict=True)
    assert [v.site for v in report.verdicts] == [site for step in s.steps for site in step.sites]
    assert {each.name for each in report.outputs} == {"output", "write to past"}
    assert max(each.relative_l2 for each in report.outputs) < 1e-6


def test_a_wrong_part_on_another_rank_fails(monkeypatch):
    s, take = split(Attention(4, 2)), Placement.take
    monkeypatch.setattr(Placement, "take", lambda self, whole, rank: take(self, whole, 0))
    (failure,) = s.verify(device="cpu").failures
    assert failure.site is s.steps[0].sites[0] and "not the same function" in failure.reason


def _with_a_large_weight_on_rank_one():
    model = Block()
    with torch.no_grad():
        model.up.weight[-1, 0] = 3.0
    return split(model)


def test_a_rule_that_is_wrong_for_one_ranks_weights_fails_there(tmp_path):
    @fxs.rule(pattern=lambda x, w, b: F.linear(x, w, b))
    def clamped(x, w, b):
        return F.linear(x, fxs.precomputed(w.clamp(-1, 1)), b)

    s = _with_a_large_weight_on_rank_one()
    s.apply(clamped)
    (failure,) = s.verify(device="cpu").failures
    assert (failure.module, failure.step) == ("up", 1) and failure.reason.startswith("on rank 1")
    assert failure.write_script(tmp_path / "fault.py").exists()


def test_a_rule_that_gives_ranks_different_programs_fails():
    @fxs.rule(root="linear")
    def transposed(at):
        fxs.require(at.graph.constant(at.args["weight"]).max() < 1, "it is large")
        return at.replace(lambda x, w, b: x @ w.T + (0 if b is None else b), *at.args.values())

    s = _with_a_large_weight_on_rank_one()
    s.apply(transposed)
    (failure,) = s.verify(device="cpu").failures
    assert failure.step == 1 and "gives rank 1 another program" in failure.reason


def test_an_edit_that_drops_a_sum_fails():
    s = split(Block())
    s.replace(s.select(where=lambda node: "c10d" in str(node.target)), torch.clone)
    assert [each.step for each in s.verify(device="cpu").failures] == [1]


@pytest.mark.parametrize("split_first", [True, False])
def test_quantising_before_or_after_the_split_loses_the_same(split_first):
    """Groups end where ranks' parts do, so both orders give the same codes."""
    model = Block(hidden=128).eval()
    whole, s = (fxs.Surgery(model, (example(),)) for _ in range(2))
    steps = [passes.quantize_weights(to="int4", group=32), passes.tensor_parallel(ranks=2)]
    whole.apply(steps[0])
    for action in steps[::-1] if split_first else steps:
        assert s.apply(action).matches
    assert collectives_in(s.program) == ["all_reduce"]
    report = s.verify(device="cpu", min_sqnr_db=20)
    report.raise_if_failed(strict=True)
    with torch.no_grad():
        exact = model(example())
        loss = (whole.module()(example()) - exact).norm() / exact.norm()
    assert report.outputs[0].relative_l2 == pytest.approx(float(loss), rel=1e-3)


def test_what_needs_the_other_ranks_is_refused():
    s = split(nn.Sequential(Block(), nn.LayerNorm(WIDTH), Block()))
    with pytest.raises(fxs.SurgeryError, match="before tensor_parallel"):
        s.apply(passes.quantize_weights(to="int4", calibration=[example()]))
    with pytest.raises(fxs.SurgeryError, match="before tensor_parallel"):
        s.sensitivity(passes.quantize_weights)
    with pytest.raises(fxs.SurgeryError, match="whole model's loss"):
        s.optimize(lossy=True)
    s = fxs.Surgery(Block(hidden=96).eval(), (example(),))
    s.apply(passes.quantize_weights(to="int4", group=32))
    assert "no whole groups of 32" in s.why_not(passes.tensor_parallel(ranks=2)).reason


def test_a_history_that_starts_as_one_rank_claims_no_more():
    s = fxs.Surgery(split(Remembering()).entries)
    s.apply(passes.merge_linears)
    report = s.verify(device="cpu")
    assert report.ok and report.verdicts and not report.outputs
    with pytest.raises(fxs.SurgeryError, match="loss is not known"):
        s.verify(min_sqnr_db=20)
