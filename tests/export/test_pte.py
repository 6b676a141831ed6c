"""``.pte`` files run in ExecuTorch's runtime, or are refused beforehand."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from tests.cases import CASES
from tests.export import support
from tests.support import assert_same, case_surgery, count

runtime = pytest.importorskip("executorch.runtime")


def method(path):
    return runtime.Runtime.get().load_program(path).load_method("forward")


@pytest.mark.parametrize(("family", "backend"), [("Llama", None), ("Bert", "xnnpack")])
def test_a_rewritten_model_agrees_with_eager(family, backend, tmp_path):
    s, inputs, eager = support.rewritten(family)
    path = s.save(tmp_path / "m.pte", backend=backend)
    assert (b"XnnpackBackend" in path.read_bytes()) == (backend == "xnnpack")
    assert_same(
        method(path).execute(list(inputs)), [x for x in eager.values() if torch.is_tensor(x)]
    )


def test_buffers_start_with_their_values_and_keep_what_is_written(tmp_path):
    module, inputs = CASES["kv_cache_update"].build()
    forward = method(case_surgery("kv_cache_update").save(tmp_path / "m.pte", check=True))
    for _ in range(3):
        assert_same(forward.execute(list(inputs)), module(*inputs))


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_a_buffer_can_take_the_old_value_of_another(order, tmp_path):
    module = support.Shifting(order).eval()
    forward = method(fxs.Surgery(module, (torch.ones(4),)).save(tmp_path / "m.pte"))
    for x in torch.randn(3, 4):
        assert_same(forward.execute([x.clone()])[0], module(x))


def test_dynamic_sizes_stay_dynamic_in_the_file_and_in_the_history(tmp_path):
    case, s = CASES["sdpa_dynamic_causal"], case_surgery("sdpa_dynamic_causal")
    s.apply(passes.replace_with_triton)
    shapes = [nodes.describe(nodes.value_of(node)) for node in s.program.user_inputs]
    inputs = case.other_inputs()
    assert_same(method(s.save(tmp_path / "m.pte")).execute(list(inputs)), case.build()[0](*inputs))
    assert [nodes.describe(nodes.value_of(node)) for node in s.program.user_inputs] == shapes


def test_an_edge_program_that_kept_sdpa_is_lowered(tmp_path):
    from executorch.exir import EdgeCompileConfig

    module, inputs = CASES["sdpa_padding_mask"].build()
    kept = EdgeCompileConfig(preserve_ops=[torch.ops.aten.scaled_dot_product_attention.default])
    s = fxs.Surgery(case_surgery("sdpa_padding_mask").to_edge(kept))
    assert count(s, "scaled_dot_product_attention") == 1
    assert_same(method(s.save(tmp_path / "m.pte")).execute(list(inputs)), module(*inputs))
    s.apply(passes.replace_with_triton)
    assert count(s, "fxsurgery.attention") == 1
    assert_same(method(s.save(tmp_path / "m.pte")).execute(list(inputs)), module(*inputs))


def test_delegation_keeps_the_tanh_form_of_gelu(tmp_path):
    x = torch.linspace(-4, 4, 64)
    s = fxs.Surgery(lambda x: F.gelu(x, approximate="tanh"), (x,))
    path = s.save(tmp_path / "m.pte", backend="xnnpack")
    assert_same(method(path).execute([x]), F.gelu(x, approximate="tanh"))


def test_a_channels_last_example_is_checked_in_its_own_layout(tmp_path):
    from fxsurgery.export.fresh_process import load_pte

    conv = torch.nn.Conv2d(3, 2, 2).eval()
    x = torch.randn(1, 3, 4, 4).to(memory_format=torch.channels_last)
    path = fxs.Surgery(conv, (x,)).save(tmp_path / "m.pte")
    assert_same(load_pte(str(path), 0)(x), conv(x))


def unbounded():
    return fxs.Surgery(lambda x: x + 1, (torch.ones(4),), dynamic_shapes=({0: Dim("n")},))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: case_surgery("swiglu_fp8_divide"), r"no FP8, but \w+ is f8_e4m3fn"),
        (support.with_a_foreign_op, "out variant.* export_tests::twice"),
        (lambda: fxs.Surgery(lambda x: x.lgamma(), (torch.ones(2),)), "no kernel for aten::lgamma"),
        (lambda: fxs.Surgery(lambda x: x + 1, (torch.ones(2, 3).t(),)), r"x has strides \[1, 3\]"),
        (unbounded, "axis 0 of x has no greatest size"),
    ],
)
def test_what_the_runtime_cannot_hold_is_refused_by_name(make, message, tmp_path):
    (tmp_path / "m.pte").write_bytes(b"old")
    with pytest.raises(fxs.ExportError, match=message):
        make().save(tmp_path / "m.pte")
    assert support.contents(tmp_path) == {"m.pte": b"old"}


def test_a_file_that_the_delegate_gets_wrong_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("fxsurgery.export.pte._tanh_gelu", F.gelu)  # as the delegate would
    s = fxs.Surgery(lambda x: F.gelu(x, approximate="tanh"), (torch.linspace(-4, 4, 64),))
    with pytest.raises(fxs.ExportError, match=r"check of m.pte failed.*relative error"):
        s.save(tmp_path / "m.pte", backend="xnnpack")
    assert support.contents(tmp_path) == {}
    assert s.save(tmp_path / "m.pte", backend="xnnpack", check=False).exists()


def test_a_delegated_file_that_cannot_be_checked_says_so(tmp_path):
    s = fxs.Surgery(lambda x: x + torch.rand(3), (torch.ones(3),))
    with pytest.warns(fxs.SurgeryWarning, match="cannot be checked: rand draws"):
        s.save(tmp_path / "m.pte", backend="xnnpack")
