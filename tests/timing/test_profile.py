"""Time is simulated here: a clock that only the operators under test move."""

import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery.ops.registration import register_op
from fxsurgery.timing import node_times, stopwatch
from fxsurgery.timing.stopwatch import Timing, time_programs
from tests.support import case_surgery


class Clock:
    now = 0.0

    @classmethod
    def perf_counter(cls):
        cls.now += 1e-9
        return cls.now


def _work(x, milliseconds):
    Clock.now += milliseconds / 1000
    return x


work = register_op(
    "work(Tensor x, float milliseconds) -> Tensor",
    reference=_work,
    kernel=_work,
    fake=lambda x, milliseconds: torch.empty_like(x),
    namespace="simulated",
)


class Work(nn.Module):
    def __init__(self, milliseconds):
        super().__init__()
        self.milliseconds = milliseconds

    def forward(self, x):
        return work(x, self.milliseconds).t()


@pytest.fixture
def s(monkeypatch):
    for module in (stopwatch, node_times):
        monkeypatch.setattr(module, "time", Clock)
    model = nn.Sequential(Work(2.0), nn.Sequential(Work(3.0), Work(5.0)))
    return fxs.Surgery(model.eval(), torch.randn(16, 16))


def test_time_goes_to_steps_nodes_and_modules(s):
    s.set_argument("work", "milliseconds", 12.0)
    s.bypass("work_1")
    found = s.profile(device="cpu")
    assert [each.time.median for each in found.programs] == pytest.approx([10, 20, 17], abs=1e-3)
    assert found.slower == [0] and found.speedup == pytest.approx(10 / 17, abs=1e-3)
    assert "Step 0 (set_argument) made the model 2.00x slower." in repr(found)
    original = found.of(s.original)
    by_node = {"work": 2, "t": 0, "work_1": 3, "t_1": 0, "work_2": 5, "t_2": 0}
    assert original.node_ms == pytest.approx(by_node, abs=1e-3)
    assert original.module_ms == pytest.approx({"1": 8, "1.1": 5, "1.0": 3, "0": 2}, abs=1e-3)
    assert [each.kernels for each in found.programs] == [3, 3, 2]
    assert original.peak_bytes == 2 * 16 * 16 * 4


def test_two_programs_in_turn(s):
    s.bypass("work_1")
    variants = [(bundle, stopwatch.PLAIN) for bundle in s.steps[0].ends]
    old, new = time_programs(variants, {"forward": s.program.example_inputs}, torch.device("cpu"))
    assert new.faster_than(old) and old.slower_than(new) and not old.slower_than(old)


def test_a_change_within_the_spread_is_not_called_one():
    noisy = Timing((8.0, 9.0, 10.0, 11.0, 12.0))
    assert (noisy.low, noisy.median, noisy.high) == (9, 10, 11)
    assert not Timing((10.0, 10.5, 11.5, 12.0, 13.0)).slower_than(noisy)
    assert not Timing((10.1, 10.1)).slower_than(Timing((10.0, 10.0)))


def test_the_branch_that_ran_gets_the_time():
    found = case_surgery("cond_branches").profile().programs[0]
    assert found.node_ms["true_graph_0/silu"] > 0
    assert found.node_ms["false_graph_0/scaled_dot_product_attention"] == found.node_ms["cond"] == 0


def test_several_input_sets_are_refused(s):
    with pytest.raises(fxs.SurgeryError, match="one set of inputs"):
        s.profile(inputs=[(torch.randn(16, 16),)] * 2)
