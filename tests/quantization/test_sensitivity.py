import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.optimize import site_losses
from tests.generation.models import small
from tests.generation.support import captured
from tests.quantization.support import correlated, mlp, token_batches, weight_bytes

INT4 = passes.quantize_weights(to="int4")


@pytest.fixture
def as_if_large(monkeypatch):
    return lambda: monkeypatch.setattr(site_losses, "_MOST_FLOPS_TO_MEASURE", 0)


def test_a_row_is_what_that_site_alone_costs_and_saves():
    s = fxs.Surgery(small("llama", num_hidden_layers=1), token_batches(1)[0])
    rows, before = s.sensitivity(INT4), weight_bytes(s)
    assert len(rows) == 8 and not s.steps
    assert [row.loss for row in rows] == sorted((row.loss for row in rows), reverse=True)
    for row in (rows[0], rows[-1]):
        s.apply(INT4, at=row.match)
        assert row.loss == pytest.approx(s.verify().outputs[0].kl, rel=1e-3)
        assert row.bytes_saved == before - weight_bytes(s)
        s.undo()
    assert rows[0].module in repr(rows) and rows[0].module[-20:] in rows.plot().svg


def test_gradients_estimate_the_kl(as_if_large):
    batches = token_batches(6, (4, 32))
    s = fxs.Surgery(small("gpt2", n_layer=1), batches[0])
    measured = {
        row.module: row.loss for row in s.sensitivity(passes.quantize_weights, inputs=batches)
    }
    as_if_large()
    for row in s.sensitivity(passes.quantize_weights, inputs=batches):
        assert not row.measured and row.loss == pytest.approx(measured[row.module], rel=0.35)


def test_gradients_estimate_the_squared_error_of_any_lossy_rule(as_if_large):
    @fxs.rule(pattern=lambda x: F.gelu(x), accuracy="lossy")
    def rough(x):
        return x * torch.sigmoid(1.702 * x)

    batches = correlated(8, 64, 32)
    s = fxs.Surgery(mlp(32, 32, 32, 16), batches[0])
    measured = {row.module: row.loss for row in s.sensitivity(rough, inputs=batches)}
    as_if_large()
    rows = s.sensitivity(rough, inputs=batches)
    assert {row.module: row.loss for row in rows} == pytest.approx(measured, rel=0.35)
    assert [row.bytes_saved for row in rows] == [0, 0] and "squared error" in repr(rows)


def test_without_gradients_each_site_is_measured(as_if_large):
    s = fxs.Surgery(mlp(32, 32, 16), torch.randn(8, 32))
    s.apply(passes.quantize_fp8, within="2")
    as_if_large()
    with pytest.warns(fxs.SurgeryWarning, match="a run of its own"):
        (row,) = s.sensitivity(INT4)
    assert row.measured and row.loss > 1e-3


def test_a_tied_head_saves_nothing_and_prompts_rank_a_model_that_generates():
    s = fxs.Surgery(small("llama", tie_word_embeddings=True), token_batches(1)[0])
    assert [row.module for row in s.sensitivity(INT4) if row.bytes_saved < 0] == ["lm_head"]
    rows = captured()[1].sensitivity(INT4, inputs=token_batches(2))
    assert len(rows) == 15 and all(row.entry == "prefill" and row.loss > 0 for row in rows)


def test_a_pass_that_matches_nothing_is_an_error():
    with pytest.raises(fxs.SurgeryError, match="no site to rank"):
        fxs.Surgery(torch.sin, torch.randn(4)).sensitivity(INT4)
