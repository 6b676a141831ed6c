import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.optimize import judge
from tests.generation.models import prompts, small
from tests.generation.support import captured
from tests.passes.support import EXACT
from tests.quantization.support import correlated, mlp, token_batches, weight_bytes
from tests.support import assert_same, count


def formats(result):
    return {match.rule.name for step in result.steps for match in step.matches}


def test_a_larger_budget_gives_a_smaller_model_and_each_holds_on_new_inputs():
    batches, sizes = token_batches(8, (4, 32)), []
    program = fxs.Surgery(small("llama", num_hidden_layers=1), batches[0]).program
    for max_kl in (2e-4, 0.03, 5.0):
        s = fxs.Surgery(program)
        result = s.optimize(lossy=True, inputs=batches, max_kl=max_kl, goal="size")
        assert s.verify(inputs=token_batches(1, (4, 32), seed=9), max_kl=max_kl).ok
        assert "held-out batches" in result.summary and "chosen" in repr(result.plans)
        sizes.append((weight_bytes(s), formats(result)))
    assert sizes[0][0] > sizes[1][0] > sizes[2][0]
    assert [each for _, each in sizes] == [{"to_int8"}, {"to_int8", "to_int4"}, {"to_int4"}]
    assert "budget" in result.plans.plot().svg


def test_it_fits_on_some_batches_and_a_recipe_has_each_choice():
    model, batches = mlp(64, 64, 64, 64, 16), correlated(4, 128, 64)
    s, other = (fxs.Surgery(model, batches[0]) for _ in range(2))
    (step,) = s.optimize(lossy=True, inputs=batches, min_sqnr_db=30, goal="size").steps
    assert len(step.action.options["calibration"]["forward"]) == 3
    assert set(s.recipe.steps[0]["options"]["to"]) <= set(model.state_dict())
    other.replay(fxs.Recipe.from_json(s.recipe.to_json()), rules={"calibration": batches[:3]})
    assert_same(other.module()(batches[0]), s.module()(batches[0]), **EXACT)


def test_a_budget_that_nothing_fits_changes_nothing():
    s = fxs.Surgery(mlp(32, 32, 8), torch.randn(8, 32))
    result = s.optimize(lossy=True, min_sqnr_db=90, goal="size")
    assert not s.steps and "budget" in result.decisions[0].reason


def test_it_is_never_over_the_budget_on_a_batch_that_it_fitted_on():
    model = mlp(32, 8)
    # The outputs of the first batch nearly cancel, so any error is large beside them.
    model[0].bias.data.zero_()
    silent = torch.linalg.svd(model[0].weight.detach()).Vh[8:] * 1e-3
    batches = [silent + 1e-7 * torch.randn(24, 32), *torch.randn(7, 24, 32)]
    s = fxs.Surgery(model, batches[1])
    result = s.optimize(lossy=True, inputs=batches, min_sqnr_db=25, goal="size")
    assert not result.steps and s.verify(inputs=batches).ok


def test_one_batch_is_said_to_be_no_held_out_one():
    s = fxs.Surgery(mlp(64, 64, 8), torch.randn(32, 64))
    assert "on the only batch" in s.optimize(lossy=True, min_sqnr_db=30, goal="size").summary


@pytest.fixture
def any_time_will_do(monkeypatch):
    monkeypatch.setattr(judge.Judge, "too_slow", lambda *_: "")


@pytest.mark.parametrize(("rows", "op"), [(4, "packed"), (64, "scaled_linear")])
def test_for_speed_few_rows_get_small_weights_and_many_get_fp8(rows, op, any_time_will_do):
    batches = correlated(8, rows, 64)
    s = fxs.Surgery(mlp(64, 64, 64), batches[0])
    result = s.optimize(lossy=True, inputs=batches, min_sqnr_db=15)
    lossy = next(step for step in result.steps if step.name.startswith("quantize"))
    assert len(lossy.matches) == 2 and op in str(lossy.after.graph)
    assert s.verify(inputs=batches, min_sqnr_db=15).ok


def test_a_model_that_generates():
    _, s = captured()
    result = s.optimize(lossy=True, inputs=token_batches(4, (2, 24)), max_kl=0.05, goal="size")
    assert count(s, "fxsurgery.packed_linear") and result.plans.tried[0].loss > 0
    assert (
        result.module().generate(**prompts(2, 4), max_new_tokens=3, min_new_tokens=3).shape[1] == 7
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_kl": 0.1}, "Add lossy=True"),
        ({"lossy": True, "goal": "size"}, "needs a limit"),
        ({"lossy": True, "max_kl": 0.1, "goal": "small"}, "'speed' or 'size'"),
        ({"lossy": True, "min_sqnr_db": 40}, "over the budget already"),
    ],
)
def test_bad_options(options, message):
    s = fxs.Surgery(mlp(32, 32, 8), torch.randn(8, 32))
    s.apply(passes.quantize_weights(to="int4"), within="0")
    with pytest.raises(fxs.SurgeryError, match=message):
        s.optimize(**options)
