import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import demo, passes, progress
from fxsurgery.verify.nonfinite import first_nonfinite
from fxsurgery.verify.report import VerificationError
from tests.cases import CASES
from tests.support import case_surgery, rms, use_rms_norm
from tests.verify.planted import with_kernel

aten = torch.ops.aten
FP8 = torch.float8_e4m3fn


def rewritten(old, new, *inputs, **options):
    s = fxs.Surgery(old, inputs)
    assert s.apply(fxs.rule(pattern=old, **options)(new)).sites
    return s


def row(dtype=torch.bfloat16, rows=16):
    return torch.randn(rows, 64).to(dtype)


def only_failure(report):
    (failure,) = report.failures
    assert not report.ok
    return failure


# ------------------------------------------------------------------------------------- accuracy


def test_exact_means_bit_for_bit():
    old, x = (lambda x: x * 3 / 7), row()
    assert rewritten(old, lambda x: x * (3 / 7), x).verify().ok
    assert rewritten(old, lambda x: (3 * x).div(7), x, accuracy="exact").verify().ok
    report = rewritten(old, lambda x: x * (3 / 7), x, accuracy="exact").verify()
    assert "declared exact" in only_failure(report).reason


def through_fp8(x):
    return x.clamp(-448, 448).to(FP8).to(x.dtype).relu()


def test_a_loss_must_be_declared_and_keep_to_its_budget():
    old, x = (lambda x: x.relu()), row()
    assert "not the same function" in only_failure(rewritten(old, through_fp8, x).verify()).reason
    (verdict,) = rewritten(old, through_fp8, x, accuracy="lossy").verify().verdicts
    expected = (through_fp8(x).double() - old(x).double()).norm() / old(x).double().norm()
    assert verdict.ok and verdict.sqnr_db == pytest.approx(-20 * math.log10(expected))
    report = rewritten(old, through_fp8, x, accuracy="lossy", budget_db=40).verify()
    assert "under the budget of 40" in only_failure(report).reason


def test_a_budget_hides_neither_a_missing_clamp_nor_an_unwritten_element():
    def unwritten(x):
        result = through_fp8(x)
        result[-1] = 0
        return result

    old, x = (lambda x: x.relu()), row(rows=512)
    report = rewritten(old, lambda x: x.to(FP8).to(x.dtype).relu(), x, accuracy="lossy").verify()
    assert "large values" in only_failure(report).reason
    failure = only_failure(
        rewritten(old, with_kernel(through_fp8, unwritten), x, accuracy="lossy").verify()
    )
    assert failure.sqnr_db > 20 and "computed wrongly" in failure.reason


def plain_attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def plain_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), plain_attention, 3),
        (lambda x: F.gelu(x, approximate="tanh"), plain_gelu, 1),
        (lambda x: F.silu(x), lambda x: x / (1 + (-x).exp()), 1),
        (lambda x: F.log_softmax(x, -1), lambda x: x - x.logsumexp(-1, True), 1),
        (lambda x: x.exp().log(), lambda x: x.clone(), 1),
        (lambda x: x.tanh(), lambda x: 2 * (2 * x).sigmoid() - 1, 1),
    ],
    ids=["attention", "gelu", "silu", "log_softmax", "log of exp", "tanh"],
)
def test_a_plain_spelling_rounds_more_and_is_still_right(one, other, count, dtype):
    s = fxs.Surgery(one, tuple(torch.randn(2, 2, 9, 64).to(dtype) for _ in range(count)))
    s.replace([node for node in s.program.graph.nodes if node.op == "call_function"], other)
    s.verify().raise_if_failed(strict=True)


@pytest.mark.parametrize(("factor", "ok"), [(1.0, True), (1.0001, False)])
def test_a_new_weight_is_judged_before_it_is_rounded(factor, ok):
    @fxs.rule(pattern=lambda x, weight: F.linear(x, weight) * 0.3)
    def fold(x, weight):
        return F.linear(x, fxs.precomputed(weight * (0.3 * factor)))

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 0.3

    s = fxs.Surgery(Scaled(64, 8, bias=False).bfloat16().eval(), row())
    s.apply(fold)
    assert [verdict.ok for verdict in s.verify().verdicts] == [ok]


@pytest.mark.parametrize(("factor", "ok"), [(0.3, True), (0.33, False)])
def test_a_constant_that_comes_rounded_is_allowed_its_rounding(factor, ok):
    constant = torch.full((64,), factor).bfloat16()
    assert rewritten(lambda x: x * 0.3, lambda x: x * constant, row()).verify().ok == ok


@pytest.mark.parametrize(("to", "ok"), [("tanh", True), ("exp", False)])
def test_a_value_reused_from_elsewhere_is_compared_from_the_common_input(to, ok):
    s = fxs.Surgery(lambda x: x.exp().tanh() * x.exp().tanh(), row())
    s.bypass("tanh_1", to=to)
    assert [verdict.ok for verdict in s.verify().verdicts] == [ok]


def test_probes_leave_alone_what_a_rule_has_proved():
    def dropping_the_mask(fixed):
        @fxs.rule(root=aten.where.self)
        def drop(at):
            mask, x = at.args["condition"], at.args["self"]
            return at.replace(lambda mask, x: x.clone(), mask, x, fixed=[mask] if fixed else [])

        s = fxs.Surgery(lambda x: torch.where(x.abs() >= 0, x, -x), row())
        s.apply(drop)
        return s.verify()

    assert dropping_the_mask(fixed=True).ok
    assert "fresh random values" in only_failure(dropping_the_mask(fixed=False)).reason


# ------------------------------------------------------------------------------------ structure


@fxs.rule(root=aten.silu.default)
def silu_as_gelu(at):
    return at.replace(F.gelu, at.args["self"])


@pytest.mark.parametrize("taken", [True, False])
def test_both_branches_of_a_cond_are_checked(taken):
    s = case_surgery("cond_branches")
    s.apply(silu_as_gelu)
    failure = only_failure(
        s.verify(inputs=None if taken else CASES["cond_branches"].other_inputs())
    )
    assert failure.site.graph
    assert ("branch not taken" in failure.reason) != taken


def test_a_site_in_a_loop_is_checked():
    def looped(x):
        return torch.while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, F.silu(x)), (torch.tensor(0), x)
        )[1]

    s = fxs.Surgery(looped, row())
    s.apply(silu_as_gelu)
    assert "not the same function" in only_failure(s.verify()).reason


def test_writes_are_compared_and_nothing_of_the_users_changes():
    module, inputs = CASES["kv_cache_update"].build()
    s = fxs.Surgery(module, inputs)
    s.apply(passes.decompose_sdpa)
    s.expose(s.steps[0].sites[0].after.outputs[0], "attended")
    keys, random_state = module.keys.clone(), torch.get_rng_state()
    report = s.verify()
    assert report.ok
    names = {"output", "write to keys", "write to values", "write to position"}
    assert {output.name for output in report.outputs} == names
    assert torch.equal(module.keys, keys) and module.position == 2
    assert torch.equal(torch.get_rng_state(), random_state)


def test_every_input_set_is_used():
    s = fxs.Surgery(lambda ids: ids.abs().clamp(max=5000), torch.arange(8))
    s.apply(fxs.rule(pattern=lambda ids: ids.clamp(max=5000))(lambda ids: ids.clone()))
    assert s.verify().ok
    report = s.verify(inputs=[(torch.arange(8),), {"ids": torch.arange(8) + 4995}])
    assert "input set 1" in only_failure(report).reason
    assert [output.max_abs for output in report.outputs] == [0, 2]


def test_an_empty_tensor_is_no_evidence():
    s = case_surgery("zero_size_batch")
    s.apply(silu_as_gelu)
    report = s.verify()
    assert [verdict.ok for verdict in report.verdicts] == [None]
    assert report.summary.startswith("OK, but not all checked")
    report.raise_if_failed()
    with pytest.raises(VerificationError, match="no evidence"):
        report.raise_if_failed(strict=True)


@pytest.mark.parametrize(
    ("new", "status"),
    [
        (lambda x: F.dropout(x, 0.5) * 2, "passed"),
        (lambda x: F.dropout(x.flip(0), 0.5).flip(0) * 2, "unchecked"),
        (lambda x: F.dropout(x.flip(0), 0.5).flip(0) * 3, "failed"),
        (lambda x: F.dropout(x, 0.4) * 2, "failed"),
        (lambda x: x * 2, "failed"),
    ],
    ids=["same draws", "other draws", "other draws and wrong", "another rate", "dropped"],
)
def test_random_sites(new, status):
    report = rewritten(lambda x: F.dropout(x * 2, 0.5), new, row()).verify()
    assert [verdict.status for verdict in report.verdicts] == [status]


def test_an_edge_program():
    pytest.importorskip("executorch.exir")
    s = fxs.Surgery(case_surgery("swiglu_operands_swapped").to_edge())
    s.replace(s.select("sigmoid"), lambda x: (torch.tanh(x / 2) + 1) / 2)
    s.replace(s.select("tanh"), torch.erf)
    assert [verdict.ok for verdict in s.verify().verdicts] == [True, False]


# ----------------------------------------------------------------------------------- custom ops


@torch.library.custom_op("unreferenced::gelu", mutates_args=())
def users_gelu(x: torch.Tensor, approximate: str, only_bf16: bool) -> torch.Tensor:
    if only_bf16 and x.dtype != torch.bfloat16:
        raise TypeError("bfloat16 only")
    return F.gelu(x.float(), approximate=approximate).to(x.dtype)


users_gelu.register_fake(lambda x, approximate, only_bf16: torch.empty_like(x))


def test_an_op_without_a_reference_is_tried_in_float64():
    for approximate, ok in (("none", True), ("tanh", False)):
        new = lambda x, approximate=approximate: users_gelu(x, approximate, False)  # noqa: E731
        report = rewritten(lambda x: F.gelu(x), new, row()).verify()
        assert report.ok == ok
        assert "unreferenced.gelu has no reference" in repr(report)


def test_an_op_without_a_float64_path_is_checked_as_far_as_it_can_be():
    report = rewritten(lambda x: F.gelu(x), lambda x: users_gelu(x, "none", True), row()).verify()
    assert report.ok and report.verdicts[0].function_error is None
    assert "did not run in float64 (TypeError: bfloat16 only)" in repr(report)
    assert not rewritten(lambda x: F.silu(x), lambda x: users_gelu(x, "none", True), row()).verify()


def test_an_op_that_writes_its_result_runs_through_its_reference():
    def fused(x):
        result = x.new_empty(16, 32)
        fxs.ops.silu_and_mul(result, x)
        return result

    s = fxs.Surgery(lambda x: F.silu(x[:, :32]) * x[:, 32:], row())
    s.replace([node for node in s.program.graph.nodes if node.op == "call_function"], fused)
    report = s.verify(device="cpu")
    (verdict,) = report.verdicts
    assert verdict.ok and verdict.function_error < 1e-15 and not verdict.notes
    assert report.implementations == {"fxsurgery::silu_and_mul": "reference"}


def test_a_kernel_that_raises_is_a_failure_and_later_steps_are_unchecked():
    def raising(x):
        raise RuntimeError("out of resources")

    s = fxs.Surgery(lambda x: F.silu(x.relu()), row())
    s.apply(fxs.rule(pattern=lambda x: x.relu())(with_kernel(torch.relu, raising)))
    s.apply(silu_as_gelu)
    report = s.verify()
    assert [verdict.status for verdict in report.verdicts] == ["failed", "unchecked"]
    assert "RuntimeError: out of resources" in report.failures[0].reason


# ------------------------------------------------------------------------------ NaN and infinity


def test_nan_that_appears_only_downstream_is_traced_to_its_step_and_node():
    x = row().abs() + 1
    s = fxs.Surgery(lambda x: (x.relu() - x).sqrt() * 2, x)
    s.replace("mul", lambda y: y + y)
    s.replace("relu", through_fp8, accuracy="lossy")
    report = s.verify()
    failure = only_failure(report)
    assert (failure.step, failure.site) == (1, None)
    assert "NaN first appears at sqrt" in failure.reason
    assert report.first_nonfinite.count == int((through_fp8(x) < x).sum())


def test_an_overflow_is_found_and_a_mask_is_not():
    def model(x):
        masked = (x.masked_fill(x < 0, -math.inf) + 1).softmax(-1)
        return masked + (x * 100).exp() * 0

    s = fxs.Surgery(model, row())
    found = first_nonfinite(s.program)
    assert (found.node.name, found.kind) == ("exp", "infinity")
    assert first_nonfinite(s.program, inputs=row() / 100) is None
    with pytest.raises(fxs.SurgeryError, match=r"such as s\.program"):
        first_nonfinite(s)


def test_nan_must_stay_where_it_was():
    x = row()
    x[3, 5] = math.nan
    report = rewritten(lambda x: x.relu(), lambda x: x.where(x > 0, 0.0), x).verify()
    assert "0 in place of nan at [3, 5]" in only_failure(report).reason


# -------------------------------------------------------------------------------------- the run


def test_end_to_end_figures():
    model, inputs = demo.tiny_llama(1)
    s = fxs.Surgery(model, inputs)
    s.apply(fxs.rule(pattern=rms)(lambda x, weight: F.rms_norm(x, (128,), weight, 0.1)))
    (output,) = s.verify(device="cpu").outputs
    with torch.no_grad():
        was, now = model(*inputs).double(), s.module()(*inputs).double()
    assert output.max_abs == (now - was).abs().max()
    assert output.relative_l2 == pytest.approx((now - was).norm() / was.norm())
    assert output.cosine == pytest.approx(F.cosine_similarity(was.flatten(), now.flatten(), 0))
    assert output.top1 == (was.argmax(-1) == now.argmax(-1)).double().mean()
    kl = F.kl_div(now.log_softmax(-1), was.log_softmax(-1), log_target=True, reduction="sum")
    assert output.kl == pytest.approx(kl / 64)
    assert 1e-3 < output.noise_floor < 1e-2 < output.error


def test_progress_reaches_its_total_and_a_listener_can_cancel():
    class Cancelled(Exception):
        pass

    def cancel(label, done, total):
        if done == 2:
            raise Cancelled

    s = case_surgery("cond_branches")
    s.apply(passes.decompose_sdpa)
    seen = []
    with progress.listening(lambda label, done, total: seen.append((done, total))):
        s.verify()
    assert seen == [(done, 8) for done in range(9)]
    with progress.listening(cancel), pytest.raises(Cancelled):
        s.verify()
    assert torch.is_grad_enabled() and s.verify().ok


def test_memory_does_not_grow_with_depth():
    def peak(layers):
        s = fxs.Surgery(*demo.tiny_llama(layers))
        s.apply(use_rms_norm)
        gc.collect()
        gc.freeze()  # From here on, get_objects() lists only what verification makes.
        gc.disable()
        held = []

        def measure(*_):
            tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
            held.append(sum(x.nbytes for x in tensors))

        try:
            with progress.listening(measure):
                s.verify(device="cpu")
        finally:
            gc.enable()
            gc.unfreeze()
        return max(held)

    assert 0 < peak(4) <= 1.05 * peak(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "has no device"),
        ({"device": "meta"}, "Cannot measure on meta"),
        ({"inputs": []}, "empty list"),
        ({"inputs": 3}, "must be a tuple"),
        ({"inputs": (torch.tensor([[0.5]]),)}, "must be i64"),
        ({"inputs": torch.full((2, 5), 99), "device": "cpu"}, "before any step: embedding"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fxs.SurgeryError, match=message):
        case_surgery("tied_weights").verify(**options)


def test_a_model_on_the_meta_device_is_refused():
    s = fxs.Surgery(nn.Linear(2, 2, device="meta").eval(), torch.empty(1, 2, device="meta"))
    with pytest.raises(fxs.SurgeryError, match="meta device"):
        s.verify()


@pytest.mark.parametrize("measure", ["verify", "profile", "optimize"])
def test_running_out_of_memory_says_what_to_do_and_loses_nothing(measure, monkeypatch):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    s = fxs.Surgery(*fxs.demo.tiny_llama(1))
    step = s.apply(fxs.passes.fuse_rope)
    monkeypatch.setattr("fxsurgery.runtime.running.copied_inputs", exhausted)
    with pytest.raises(fxs.SurgeryError, match=r"ran out of memory\. Pass smaller inputs"):
        getattr(s, measure)()
    assert s.steps == (step,)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(fxs.SurgeryError, match=r"has no device.*cpu"):
        fxs.Surgery(torch.sin, (torch.ones(2),)).verify(device="cuda")


@pytest.mark.parametrize(("least", "ok"), [(1, False), (3, True)])
def test_a_replacement_that_is_wrong_only_at_size_one(least, ok):
    shapes = [{0: torch.export.Dim("n", min=least)}]
    s = fxs.Surgery(lambda x: x.mean(0).sin(), (torch.randn(4, 3),), dynamic_shapes=shapes)
    s.apply(fxs.rule(pattern=lambda a: a.mean(0))(lambda a: a.squeeze(0).mean(0)))
    s.apply(fxs.rule(pattern=lambda a: a.sin())(lambda a: -(-a).sin()))
    report = s.verify()
    assert report.ok == ok
    assert [(f.step, "a size of 1, [1, 3]" in f.reason) for f in report.failures] == [(0, True)] * (
        not ok
    )


def test_a_budget_for_the_whole_model_decides():
    s = fxs.Surgery(*fxs.demo.tiny_llama(1))
    s.apply(fxs.passes.quantize_fp8)
    assert s.verify(max_kl=1.0, min_sqnr_db=10).ok
    assert "KL" in s.verify(max_kl=1e-9).failures[0].reason
    assert "dB" in s.verify(min_sqnr_db=90).failures[0].reason
