import pytest
import torch

import fxsurgery as fxs
from fxsurgery import demo, passes
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Timing
from tests.support import assert_same, count


@pytest.fixture
def s():
    return fxs.Surgery(*demo.tiny_llama(1, torch.float32))


def clock(monkeypatch, cost):
    """Let a program's time follow from its operators, so that no test depends on a real clock."""

    def times(variants, *args, **kwargs):
        return [Timing((cost(fxs.Surgery(p)),) * 7) for p, _ in variants]

    monkeypatch.setattr(stopwatch, "time_programs", times)


def outcomes(result):
    return {decision.name: decision.kept for decision in result.decisions}


def test_what_is_slower_is_dropped_and_the_report_says_so(s, monkeypatch):
    clock(monkeypatch, lambda s: 100 + 50 * count(s, "fxsurgery.rope") + count(s, "linear"))
    result = s.optimize()
    kept = outcomes(result)
    assert (kept["fuse_rope"], kept["fuse_rms_norm"], kept["merge_linears"]) == (False, True, True)
    assert not kept["replace_with_triton(only='attention')"]
    assert "no clear gain" in str(result)
    assert s.steps == result.steps
    assert count(s, "fxsurgery.scaled_linear") == 0
    model, inputs = demo.tiny_llama(1, torch.float32)
    assert_same(s.module()(*inputs), model(*inputs))


def test_quantising_is_judged_together_with_its_fusion(s, monkeypatch):
    def cost(s):
        fused, apart = count(s, "fxsurgery.gated_quantize"), count(s, "fxsurgery.quantize")
        return 100 + apart - 50 * fused

    clock(monkeypatch, cost)
    assert outcomes(s.optimize(lossy=True))["quantize_fp8 + fuse_quant"]
    assert [step.name for step in s.steps][-3:-1] == ["quantize_fp8", "fuse_quant"]


def test_a_lossy_run_states_the_whole_models_loss(s, monkeypatch):
    clock(monkeypatch, lambda s: 100 - count(s, "fxsurgery.scaled_linear"))
    model, inputs = demo.tiny_llama(1, torch.float32)
    summary = s.optimize(lossy=True).summary
    was, now = (m(*inputs) for m in (model, s.module()))
    sqnr_db = 20 * (was.norm() / (now - was).norm()).log10()
    assert sqnr_db < 40 and f"the whole model keeps {sqnr_db:.1f} dB, KL " in summary


def test_what_does_not_verify_is_dropped(s, monkeypatch):
    @fxs.make_pass
    def fuse_rope():
        return [fxs.rule(pattern=lambda x: x.rsqrt())(lambda x: (x * 1.001).rsqrt())]

    clock(monkeypatch, lambda s: 100)
    monkeypatch.setattr(passes, "fuse_rms_norm", fuse_rope)
    (first,) = [each for each in s.optimize().decisions if "does not verify" in each.reason]
    assert not first.kept
    assert first.steps[0] not in s.steps


def test_small_losses_that_add_up_are_all_dropped(s, monkeypatch):
    def cost(s):
        return 100 + 1.5 * sum(bool(count(s, f"fxsurgery.{op}")) for op in ("rope", "rms_norm"))

    clock(monkeypatch, cost)
    assert "all together were slower" in str(s.optimize())
    assert s.steps == ()


def test_an_interrupt_changes_nothing(s, monkeypatch):
    def cost(s):
        if count(s, "fxsurgery.rope"):
            raise KeyboardInterrupt
        return 100

    clock(monkeypatch, cost)
    with pytest.raises(KeyboardInterrupt):
        s.optimize()
    assert s.steps == ()


def test_on_the_cpu_it_says_so(s):
    assert "references ran in place of the kernels" in s.optimize(device="cpu").summary
