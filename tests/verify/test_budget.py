"""The whole model's loss: stated in the summary, and held to a budget."""

import math

import pytest
import torch

import fxsurgery as fxs
from fxsurgery.ir.bundle import Bundle
from fxsurgery.verify.budget import whole_loss

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def many_small_losses(finish=lambda x: x):
    def model(x):
        for _ in range(8):
            x = -x
        return finish(x)

    s = fxs.Surgery(model, X)
    s.apply(fxs.rule(pattern=lambda x: -x, accuracy="lossy")(lambda x: x * -1.05))
    return s


def test_losses_pile_up_though_each_site_passes():
    s = many_small_losses()
    report = s.verify()
    loss = f"the whole model keeps {-20 * math.log10(1.05**8 - 1):.1f} dB, KL "
    assert report.ok and loss in report.summary
    ends = Bundle.of(s.original), Bundle.of(s.program)
    assert report.summary.endswith(whole_loss(*ends, None, torch.device("cpu")))
    kl = report.outputs[0].kl
    assert s.verify(max_kl=1.01 * kl, min_sqnr_db=6).ok
    for budget in ({"max_kl": 0.99 * kl}, {"min_sqnr_db": 7}):
        (failure,) = s.verify(**budget).failures
        assert failure.site is None and next(iter(budget)) in failure.reason


def test_the_worst_set_of_inputs_decides():
    s = many_small_losses()
    (failure,) = s.verify(inputs=[(X / 100,), (X,)], max_kl=1e-3).failures
    assert "on input set 1" in failure.reason


def test_masked_logits_hide_no_loss():
    s = many_small_losses(lambda x: x.masked_fill(torch.arange(16) > 11, -1e9))
    assert not s.verify(min_sqnr_db=7).ok


def test_max_kl_needs_logits():
    with pytest.raises(fxs.SurgeryError, match=r"gives none: output\['hidden'\].*min_sqnr_db"):
        many_small_losses(lambda x: {"hidden": x}).verify(max_kl=0.05)
    assert not many_small_losses(lambda x: {"logits": x, "top": x.max()}).verify(max_kl=1e-3).ok


@pytest.mark.parametrize("bad", ["0.1", True, math.nan, math.inf, [1.0]])
@pytest.mark.parametrize("name", ["max_kl", "min_sqnr_db"])
def test_a_budget_is_a_number(name, bad):
    with pytest.raises(fxs.SurgeryError, match=f"{name} is a number"):
        fxs.Surgery(torch.sin, X).verify(**{name: bad})


def test_max_kl_is_not_negative():
    with pytest.raises(fxs.SurgeryError, match="0 or more"):
        fxs.Surgery(torch.sin, X).verify(max_kl=-1)
