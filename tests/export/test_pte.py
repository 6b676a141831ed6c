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
    assert_same(load_pte(str(path), {"forward": 0})["forward"](x), conv(x))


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


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def mixed(x):
    shifted = torch.where(x > 0, x + 1, 0.0) * torch.arange(3.0).view(3, 1, 1)
    moved = x.permute(0, 2, 3, 1).view(-1, 3) + 1
    return shifted, moved, torch.cat([x, x], 1), x.softmax(1)[:, 1:], x.mul_(2)


def convolution():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
    return torch.nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("make", "layout", "as_edge", "backend"),
    [
        (lambda: lambda x: x + 1, channels_last, False, None),
        (lambda: lambda x: x + 1, channels_last, True, None),
        (lambda: mixed, channels_last, False, None),
        (lambda: lambda x: channels_last(x) * 2 + 1, torch.clone, False, None),
        (convolution, torch.clone, False, None),
        (lambda: convolution()[0], channels_last, False, "xnnpack"),
    ],
)
def test_channels_last_tensors(make, layout, as_edge, backend, tmp_path):
    from fxsurgery.export.fresh_process import load_pte

    model, x = make(), layout(torch.randn(2, 3, 4, 5))
    s = fxs.Surgery(model, (x,))
    s = fxs.Surgery(s.to_edge()) if as_edge else s
    path = s.save(tmp_path / "m.pte", backend=backend, check=False)
    run = load_pte(str(path), {"forward": int(model is mixed)})["forward"]
    assert_same(run(x.clone()), model(x.clone()))


@pytest.mark.parametrize("write", [lambda w, x: w.add_(x), lambda w, x: w.copy_(x * w)])
def test_written_state_that_requires_grad(write, tmp_path):
    from fxsurgery.export.fresh_process import load_pte

    class Running(torch.nn.Linear):
        def forward(self, x):
            write(self.bias.detach(), x)
            return super().forward(x)

    model, x = Running(4, 4).eval(), torch.randn(4)
    path = fxs.Surgery(model, (x,)).save(tmp_path / "m.pte")
    run = load_pte(str(path), {"forward": 0})["forward"]
    for _ in range(3):
        assert_same(run(x), model(x))


def test_channels_last_state(tmp_path):
    from fxsurgery.export.fresh_process import load_pte

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", channels_last(torch.randn(2, 3, 4, 5)))

        def forward(self, x):
            return self.total.add_(x) + 1

    model, x = Total().eval(), torch.randn(2, 3, 4, 5)
    path = fxs.Surgery(model, (x,)).save(tmp_path / "m.pte", check=False)
    run = load_pte(str(path), {"forward": 0})["forward"]
    for _ in range(2):
        assert_same(run(x), model(x))


def test_one_convolution_under_two_batch_norms(tmp_path):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 4, 1)
            self.norms = torch.nn.ModuleList(torch.nn.BatchNorm2d(4) for _ in range(2))
            self.norms[1].running_mean.fill_(1.0)

        def forward(self, x):
            return self.norms[0](self.conv(x)), self.norms[1](self.conv(x + 1))

    from executorch.runtime import Runtime

    model, x = Twice().eval(), torch.randn(1, 3, 4, 4)
    path = fxs.Surgery(model, x).save(tmp_path / "m.pte", backend="xnnpack", check=False)
    results = Runtime.get().load_program(path).load_method("forward").execute([x])
    torch.testing.assert_close(tuple(results), model(x))


def test_a_tensor_and_its_copy_both_leave_the_delegate(tmp_path):
    def model(x):
        turned = x.relu().permute(0, 2, 1)
        return turned.cumsum(1), turned.contiguous().cumsum(2)

    fxs.Surgery(model, x := torch.randn(2, 3, 4)).save(
        tmp_path / "m.pte", backend="xnnpack", check=False
    )
    assert_same(tuple(method(tmp_path / "m.pte").execute([x])), model(x))
    assert b"XnnpackBackend" in (tmp_path / "m.pte").read_bytes()
