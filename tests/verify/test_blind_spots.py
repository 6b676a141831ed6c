"""Faults that a norm, a random draw or one layer hides, each beside right rewrites of its kind."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.verify.other_runtime import deviation
from tests.verify.planted import with_kernel

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X, Y = randn(16, 32), randn(16, 32, seed=1)
HIDE = Y > 0
IDS = torch.arange(2, 18)


def verdict_on(old, new, *inputs, accuracy="rounding"):
    s = fxs.Surgery(old, inputs)
    assert s.apply(fxs.rule(pattern=old, accuracy=accuracy)(new)).matches
    (verdict,) = s.verify().verdicts
    return verdict


def assert_caught(verdict, on, folder):
    assert verdict.status == "failed" and f"on {on}" in verdict.reason, verdict
    script = verdict.write_script(folder / "bug.py")
    with pytest.raises(AssertionError, match=r"misplaced|error is over|is off by"):
        exec(compile(script.read_text(), script, "exec"), {"__file__": str(script)})


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


# ---------------------------------------------------------------------------------------- scale


def filled(factor):
    return lambda x, hide: (x * factor).masked_fill(hide, -1e9)


def scaled(x, scale):
    return x.sin() * scale


def rounded_early(x, hide):
    return (x.to(BF16).float() * 0.5).masked_fill(hide, -1e9)


def one_row_off(x, scale):
    return scaled(x, scale) * (1 + 0.3 * (scale < 1e-3))


SMALL_ROW = torch.ones(16, 1).index_fill(0, torch.tensor(3), 1e-7)


@cases(
    fill=(filled(0.5), filled(-0.1), X, HIDE),
    nearly_all_filled=(filled(0.5), filled(0.501), X, Y > -1.8),
    kernel=(filled(0.5), with_kernel(filled(0.5), filled(0.51)), X, HIDE),
    kernel_in_bf16=(filled(0.5), with_kernel(filled(0.5), filled(0.7)), X.to(BF16), Y > -1.5),
    precision=(filled(0.5), rounded_early, X, HIDE),
    added=(lambda x, m: x * 2 + m, lambda x, m: x * 2.1 + m, X, HIDE * -1e9),
    small_row=(scaled, with_kernel(scaled, one_row_off), X, SMALL_ROW),
    small_column=(scaled, with_kernel(scaled, one_row_off), X.T, SMALL_ROW.T),
    tail=(lambda x: x.softmax(-1), lambda x: x.softmax(-1) + 1e-9, X * 8),
)
def test_an_error_beside_larger_values(case, tmp_path):
    assert_caught(verdict_on(*case), "real activations", tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@cases(
    centred=(lambda a, b: a - b.mean(-1, True), lambda a, b: a - b.sum(-1, True) / 32),
    squares=(lambda a, b: (a - b) * (a + b), lambda a, b: a * a - b * b),
    product=(lambda a, b: a @ b.T, lambda a, b: a[:, :9] @ b[:, :9].T + a[:, 9:] @ b[:, 9:].T),
    gelu_tail=(
        lambda a, b: F.gelu(a * 4) * b,
        with_kernel(
            lambda a, b: F.gelu(a * 4) * b,
            lambda a, b: (2 * a.float() * (2 - (a.float() * 8**0.5).erfc()) * b).to(a.dtype),
        ),
    ),
    step=(lambda a, b: torch.where(a * 0.3 > b, a, b), lambda a, b: torch.where(a > b / 0.3, a, b)),
    fill=(
        lambda a, b: (a * 0.1).masked_fill(b > 0, -1e9),
        lambda a, b: torch.where(b > 0, -1e9, a / 10),
    ),
)
def test_what_cancels_is_no_fault(case, dtype):
    verdict = verdict_on(*case, X.to(dtype), Y.to(dtype))
    assert verdict.ok, verdict


def test_a_fill_hides_no_loss():
    def quantised(x, hide):
        return filled(0.5)(x.clamp(-448, 448).to(FP8).float(), hide)

    assert verdict_on(filled(0.5), quantised, X, HIDE, accuracy="lossy").ok
    verdict = verdict_on(filled(0.5), filled(-0.1), X, HIDE, accuracy="lossy")
    assert "SQNR without its largest values is -1.6 dB" in verdict.reason
    right, wrong = ({"y": filled(factor)(X, HIDE)} for factor in (0.5, 0.51))
    assert "relative error of 2.0e-02" in deviation(wrong, right, lambda: right)


# -------------------------------------------------------------------------- ties and thresholds


def chosen(a, b):
    return torch.where(a > b, a.sin(), b.cos())


def chosen_on_ties_too(a, b):
    return torch.where(a >= b, a.sin(), b.cos())


def last_argmax(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


@cases(
    operands=(chosen, chosen_on_ties_too, X, Y),
    kernel=(chosen, with_kernel(chosen, chosen_on_ties_too), X, Y),
    few=(chosen, chosen_on_ties_too, X[0, :3], Y[0, :3]),
    scalars=(chosen, chosen_on_ties_too, torch.tensor(-0.3), torch.tensor(0.7)),
    zero=(lambda x: (x > 0).float(), lambda x: (x >= 0).float(), X),
    halves=(lambda x: x.round(), lambda x: (x + 0.5).floor(), X),
    halves_in_a_kernel=(
        lambda x: x.round(),
        with_kernel(lambda x: x.round(), lambda x: (x.abs() + 0.5).floor() * x.sign()),
        X,
    ),
    argmax=(lambda x: x.argmax(-1), last_argmax, X),
    ceiling=(lambda x: x.ceil(), lambda x: x.floor() + 1, X),
)
def test_ties(case, tmp_path):
    assert_caught(verdict_on(*case), "ties and halves", tmp_path)


@cases(
    inexact=(lambda x: x * (x > 0.3), lambda x: x * (x >= 0.3), X),
    far=(lambda x: x * (x < 317.0), lambda x: x * (x <= 317.0), X),
    near_miss=(lambda x: x * (x < 20.0), lambda x: x * (x < 20.01), X),
    behind_arithmetic=(lambda x: x * (x * 4 > 37), lambda x: x * (x * 4 >= 37), X),
    in_a_reference=(
        lambda x: x * (x > 7.25),
        with_kernel(lambda x: x * (x > 7.25), lambda x: x * (x >= 7.25)),
        X,
    ),
    integer=(lambda n: n * (n != 77777), lambda n: n * 1, IDS),
    counter=(lambda n: n * (n != 77777), lambda n: n * 1, torch.tensor([0])),
    steps=(
        lambda x: (x * 4).clamp(-9, 9).round(),
        lambda x: (x * 4.0004).clamp(-9, 9).round(),
        X[:2],
    ),
    compared_in_16_bits=(lambda x: x > 20.0, lambda x: x.half() > 20.0, X),
)
def test_thresholds(case, tmp_path):
    assert_caught(verdict_on(*case), "the site's own thresholds", tmp_path)


def test_a_floor_that_tiny_values_do_not_reach(tmp_path):
    def unit(floor):
        return lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=floor)

    assert_caught(verdict_on(unit(1e-6), unit(2e-6), X), "values under the site's floor", tmp_path)
    assert verdict_on(unit(1e-6), lambda x: F.normalize(x, eps=1e-6), X).ok


@cases(
    overflow=(lambda x: x * 3, lambda x: (x.half().float() * 3).to(BF16), X.to(BF16)),
    vanishes=(lambda x: 1 / x, lambda x: (1 / x.half().float()).to(BF16), (X.abs() + 1).to(BF16)),
)
def test_bfloat16_that_passes_through_float16(case, tmp_path):
    assert_caught(verdict_on(*case), "values beyond float16's range", tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@cases(
    continuous=(lambda x: torch.where(x > 0, x, 0.1 * x), lambda x: torch.where(x >= 0, x, x / 10)),
    as_a_tensor=(lambda x: x * (x >= 0.3), lambda x: x * (x >= torch.tensor(0.3))),
    reciprocal=(lambda x: (x.float() / 0.2).round(), lambda x: (x.float() * 5).round()),
)
def test_a_tie_that_changes_nothing_is_no_fault(case, dtype):
    verdict = verdict_on(*case, X.to(dtype))
    assert verdict.ok and "ties and halves" in verdict.tried, verdict


def test_an_order_that_pytorch_leaves_open_is_a_note():
    def last_of_equals(x):
        return 31 - x.flip(-1).sort(stable=True, descending=True).indices[:, :2]

    verdict = verdict_on(lambda x: x.topk(2).indices, last_of_equals, X)
    assert verdict.ok and "differs on ties" in verdict.notes[0]


# ------------------------------------------------------------------------- integers and masks


@cases(
    int16=(lambda n: n * 3 + 1, lambda n: (n.short() * 3 + 1).long(), IDS),
    int32=(lambda n: n + 1, lambda n: n.int().long() + 1, IDS),
    float32=(lambda n: n + 1, lambda n: (n.float() + 1).long(), IDS.int().long()),
    float16=(lambda n: n * 0.5, lambda n: n.half().float() * 0.5, IDS),
    float64=(lambda n: n * 3, lambda n: (n.double() * 3).long(), IDS),
    from_zero=(lambda n: n + 1, lambda n: n.short().long() + 1, torch.tensor(0)),
    square=(lambda n: n * n, lambda n: (n.int() * n.int()).long(), IDS),
    midpoint=(lambda n: n // 2 * 2, lambda n: (n // 2 * 4) // 2, IDS.int()),
)
def test_integers_far_beyond_the_example(case, tmp_path):
    assert_caught(verdict_on(*case), "far integers", tmp_path)


def test_integers_stop_short_of_where_the_old_side_wraps():
    verdict = verdict_on(lambda n: (n * 64) // 32, lambda n: n * 2, IDS.int())
    assert verdict.ok and "far integers" in verdict.tried, verdict


def test_bytes_that_the_caller_gives_vary():
    verdict = verdict_on(lambda n: n.float(), lambda n: n.char().float(), IDS.byte())
    assert verdict.status == "failed"


def test_an_index_goes_to_the_end_of_its_table(tmp_path):
    def written(table, at, row):
        return table.index_copy(0, at, row)

    verdict = verdict_on(
        written, lambda table, at, row: written(table, at % 8, row), X, IDS[:1], Y[:1]
    )
    assert_caught(verdict, "the last valid indices", tmp_path)


@cases(
    one_for_all_rows=(torch.zeros(4, dtype=torch.long), lambda at: at[:1].expand(4)),
    in_a_run=(torch.arange(4), lambda at: at[0] + torch.arange(4)),
)
def test_the_callers_positions_need_not_keep_in_step(case, tmp_path):
    def written(place):
        return lambda table, rows, at, x: table.index_put((rows, place(at)), x)

    inputs = X, torch.arange(4), case[0], Y[0, :4]
    assert verdict_on(written(lambda at: at), written(lambda at: at + 0), *inputs).ok
    verdict = verdict_on(written(lambda at: at), written(case[1]), *inputs)
    assert_caught(verdict, "indices moved apart", tmp_path)


def test_a_position_goes_past_where_a_ring_wraps():
    def written(wrap):
        return lambda table, at, row: table.index_copy(0, wrap(at), row)

    ring, inputs = written(lambda at: at % 16), (X, IDS[:1], Y[:1])
    assert verdict_on(ring, written(lambda at: at & 15), *inputs).ok
    verdict = verdict_on(ring, written(lambda at: at.clamp(max=15)), *inputs)
    assert "on other values behind an index" in verdict.reason


def pooled(x, mask):
    return (x * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def attention(q, k, mask):
    return F.scaled_dot_product_attention(q, k, k, mask, scale=1.0)


ONES = torch.ones(16, 32, dtype=torch.bool)


@cases(
    whole=(pooled, lambda x, m: (x * m).sum(-1) / m.sum(-1), X, ONES),
    of_integers=(pooled, lambda x, m: (x * m).sum(-1) / m.sum(-1), X, ONES.long()),
    one_row=(pooled, lambda x, m: (x * m).sum(-1) / (m.sum(-1) + ~m.any()), X, ONES),
    of_floats=(
        lambda x, m: x + m.amax(-1, True).sign(),
        lambda x, m: x + m.amax().sign(),
        X,
        ONES.float(),
    ),
    attention=(
        attention,
        lambda q, k, m: (q @ k.T).masked_fill(~m, -math.inf).softmax(-1) @ k,
        X.T,
        Y.T,
        ONES.repeat(2, 1),
    ),
    additive=(
        attention,
        lambda q, k, m: (q @ k.T + m).softmax(-1) @ k,
        X,
        Y,
        torch.full((16, 16), -math.inf).triu(1),
    ),
)
def test_masks_that_are_all_false(case):
    verdict = verdict_on(*case)
    assert verdict.status == "failed" and "that are all false" in verdict.reason, verdict


def test_a_row_with_one_true_and_rows_that_differ_between_batches():
    def mean(least, axis):
        return lambda x, m: torch.where(m.sum(axis, True) > least, x / m.sum(-1, True), 0.0)

    inputs = X.view(2, 8, 32), ONES.view(2, 8, 32)
    for wrong in (mean(1, -1), mean(0, (0, -1))):
        assert "on rows of a mask" in verdict_on(mean(0, -1), wrong, *inputs).reason


def test_a_mask_varies_though_an_index_follows_from_it():
    def last(x, mask):
        return x.gather(1, (mask.sum(1, True) - 1).clamp(min=0))

    assert verdict_on(last, lambda x, m: x.gather(1, (m.sum(1, True) - 1).relu()), X, ONES).ok
    verdict = verdict_on(last, lambda x, m: x[:, -1:] * 1, X, ONES)
    assert "on other values behind an index" in verdict.reason
    verdict = verdict_on(last, lambda x, m: x.gather(1, m.sum(1, True) - 1), X, ONES)
    assert "on masks that are all false" in verdict.reason


# ------------------------------------------------------------------------------------------ NaN


@cases(
    maximum=(lambda a, b: torch.maximum(a, b), lambda a, b: torch.where(a > b, a, b), X, Y),
    second_operand=(lambda a, b: torch.maximum(a, b), lambda a, b: torch.where(a < b, b, a), X, Y),
    negated=(lambda a, b: a <= b, lambda a, b: ~(a > b), X, Y),
    hidden=(lambda x, m: x.where(m, 0.0).sum(), lambda x, m: (x * m).sum(), X, HIDE),
)
def test_nan_fails_an_exact_rule_and_is_a_note_on_others(case, tmp_path):
    assert_caught(verdict_on(*case, accuracy="exact"), "NaN", tmp_path)
    verdict = verdict_on(*case)
    assert verdict.ok and "where an input holds NaN" in verdict.notes[0]


def test_nan_that_both_sides_treat_alike_leaves_no_note():
    verdict = verdict_on(lambda x: x.relu(), lambda x: x.clamp(min=0), X, accuracy="exact")
    assert verdict.ok and "NaN" in verdict.tried and not verdict.notes


@pytest.mark.parametrize("hide", [torch.arange(6) >= 4, torch.arange(6) < 0], ids=["end", "none"])
def test_nan_in_hidden_keys_is_noted(hide):
    def model(q, k, v, hide):
        return (q @ k.mT).masked_fill(hide, -torch.inf).softmax(-1) @ v

    q, k, v = (randn(1, 2, 6, 8, seed=seed) for seed in range(3))
    s = fxs.Surgery(model, (q, k, v, hide.view(1, 1, 1, 6)))
    assert s.apply(passes.fuse_sdpa).matches
    (verdict,) = s.verify().verdicts
    assert verdict.ok and "gives NaN where the old side gives a number" in verdict.notes[0]


def test_an_output_that_is_all_nan_shows_no_small_error():
    s = fxs.Surgery(lambda x: x.relu(), X)
    s.replace("relu", lambda x: x * math.nan)
    report = s.verify()
    (output,) = report.outputs
    assert report.verdicts[0].error == output.max_abs == output.error == output.kl == math.inf
    assert output.sqnr_db == -math.inf and "-inf dB" in report.summary and report._repr_html_()

    s = fxs.Surgery(lambda x: x.relu() * math.nan, X)
    s.replace("relu", lambda x: x.clamp(min=0))
    report = s.verify()
    assert math.isnan(report.outputs[0].relative_l2) and "all NaN" in report.summary
    assert not s.verify(min_sqnr_db=1).ok


# --------------------------------------------------------------------------------------- layers


class Gain(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        return limited(x, self.weight)


def limited(x, weight):
    return (x.tanh() * weight).clamp(-1, 1)


@pytest.mark.parametrize("rows", [4, 4096], ids=["whole", "in slices"])
def test_a_rule_that_is_right_for_some_layers_weights(rows, tmp_path):
    layers = nn.Sequential(*(Gain(torch.full((32,), gain)) for gain in (0.5, 0.9, 3.0, 0.1)))
    s = fxs.Surgery(layers.eval(), randn(rows, 32) / 100)
    s.apply(fxs.rule(pattern=limited)(lambda x, weight: x.tanh() * weight))
    report = s.verify()
    assert [verdict.ok for verdict in report.verdicts] == [True, True, False, True]
    assert_caught(report.failures[0], "large values", tmp_path)


def test_a_rule_that_spells_out_a_static_size_is_not_judged_on_slices():
    class Centre(Gain):
        def forward(self, x):
            return centred(x, self.weight)

    def centred(x, weight):
        return (x - x.mean(0) * weight).tanh()

    s = fxs.Surgery(nn.Sequential(Centre(X[0]), Centre(Y[0])).eval(), randn(4096, 32))
    s.apply(fxs.rule(pattern=centred)(lambda x, weight: (x - x.sum(0) / 4096 * weight).tanh()))
    report = s.verify()
    assert [verdict.ok for verdict in report.verdicts] == [True, True]
    assert "large values" in report.verdicts[1].tried
