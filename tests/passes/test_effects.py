"""Collectives and declared side effects run when the model runs: no more, no less, no earlier."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import count

X = torch.randn(4, 16)
ALL_REDUCE = "_c10d_functional.all_reduce"
NOTES = []


@torch.library.custom_op("fxsurgery_tests::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    NOTES.append(1)
    return x.clone()


@torch.library.custom_op("fxsurgery_tests::note_in_place", mutates_args=("x",))
def note_in_place(x: torch.Tensor) -> None:
    NOTES.append(1)


note.register_fake(torch.empty_like)
torch.fx.node.has_side_effect(torch.ops.fxsurgery_tests.note.default)
torch.fx.node.has_side_effect(torch.ops.fxsurgery_tests.note_in_place.default)


@pytest.fixture
def group():
    """Rank 0 of a pretend group of two: no socket, no second process."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


def collectives_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def summed(x):
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))


def _under_autocast(x):
    with torch.autocast("cpu"):
        note(x)


@pytest.mark.parametrize(
    "effect",
    [
        note,
        lambda x: note(torch.ones(2)).sin(),
        lambda x: (note(x), note(x)),
        lambda x: note_in_place(x * 2),
        _under_autocast,
    ],
)
def test_a_declared_side_effect_stays(effect):
    def model(x):
        effect(x)
        return x + 1

    NOTES.clear()
    model(X)
    expected, s = list(NOTES), fxs.Surgery(model, (X,))
    NOTES.clear()
    s.apply(passes.cleanup)
    assert not NOTES
    s.module()(X)
    assert expected == NOTES


@pytest.mark.parametrize(
    "talk",
    [
        lambda x: dist.all_reduce(x * 2),
        lambda x: dist.all_reduce(torch.ones(2)),
        lambda x: (summed(x), summed(x)),
        lambda x: functional.wait_tensor(functional.broadcast(x, 0, dist.group.WORLD)),
        lambda x: dist.barrier(),
    ],
)
def test_a_collective_whose_result_this_rank_ignores_stays(talk, group):
    def model(x):
        talk(x)
        return x + 1

    s = fxs.Surgery(model, (X,))
    assert not collectives_run_by(lambda: s.apply(passes.cleanup))
    module, expected = s.module(), collectives_run_by(lambda: model(X))
    assert expected and collectives_run_by(lambda: module(X)) == expected


class Sharded(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Parameter(torch.randn(16, 16)) for _ in range(2))

    def forward(self, x):
        h = F.silu(F.linear(x, summed(self.gate) * 2)) * F.linear(x, summed(self.up))
        mask = summed(torch.ones(4, 4).tril()) > 0
        return F.scaled_dot_product_attention(h[None], h[None], h[None], mask)


@pytest.mark.parametrize("name", passes.BUILTIN)
def test_a_value_behind_a_collective_is_no_constant(name, group):
    made = []
    assert not collectives_run_by(lambda: made.append(fxs.Surgery(Sharded().eval(), (X,))))
    assert not collectives_run_by(lambda: made[0].apply(passes.BUILTIN[name]))
    assert count(made[0], ALL_REDUCE) == 3


def test_a_rewrite_that_stands_for_a_collective_replaces_it(group):
    s = fxs.Surgery(lambda x: summed(x * 2).sin(), (X,))
    s.apply(fxs.rule(pattern=lambda x: summed(x * 2))(lambda x: summed(x) * 2))
    assert s.steps[0].matches and count(s, ALL_REDUCE) == 1
    s.replace([node for node in s.program.graph.nodes if "c10d" in str(node.target)], torch.clone)
    assert count(s, ALL_REDUCE) == 0


def test_a_rewrite_that_only_stops_reading_a_collective_keeps_it(group):
    s = fxs.Surgery(lambda x: x.cos() + torch.zeros_like(summed(x)), (X,))
    rule = fxs.rule(root="add")(lambda at: at.replace(torch.cos, at.program.user_inputs[0]))
    assert s.apply(rule).matches and count(s, ALL_REDUCE) == 1


def test_a_new_weight_cannot_come_from_a_collective(group):
    @fxs.rule(root="linear")
    def stored(at):
        def replacement(x, weight):
            return F.linear(x, fxs.precomputed(summed(weight)))

        return at.replace(replacement, at.args["input"], at.args["weight"])

    assert "has an effect" in fxs.Surgery(nn.Linear(16, 4).eval(), (X,)).why_not(stored).reason


def test_a_foreign_pass_runs_no_collective(group):
    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    s = fxs.Surgery(lambda x: summed(x.sin()).sin(), (X,))
    assert not collectives_run_by(lambda: s.apply(swap))
    assert count(s, "cos") == 2
