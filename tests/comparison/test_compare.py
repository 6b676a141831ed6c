"""Ports, copies, files and bad input, on models of a few layers."""

import copy
import json
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.cli.app import app
from tests.view.support import Codec, Page, codec

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


def mlp(names=("up", "act", "mid", "norm", "down"), act=nn.SiLU):
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32), act(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)]
    return nn.Sequential(OrderedDict(zip(names, layers, strict=True))).eval()


def modules(result):
    return [row.module for row in result.differences]


def test_a_port_with_other_names_is_aligned_by_its_weights():
    port = mlp("vwxyz", nn.GELU)
    port.z.bias.data[0] += 0.5
    result = fxs.compare(mlp(), port, inputs=(X,))
    assert not result.ok and modules(result) == ["act", "down"]
    assert "a computes silu where b computes gelu" in result.first.reason
    assert "down.bias differs" in result.differences[1].reason


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(32, 2), nn.Linear(2, 32)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.query(x).view(4, 2, 16).mT @ self.key(x).view(4, 2, 16)


def test_an_adapter_is_blamed_on_the_layer_that_it_wraps():
    plain = nn.Sequential(Heads(), nn.Tanh()).eval()
    tuned = copy.deepcopy(plain)
    tuned[0].query, tuned[0].key = (Adapted(layer).eval() for layer in tuned[0].children())
    assert modules(fxs.compare(plain, tuned, X)) == ["0.query", "0.key"]
    assert modules(fxs.compare(tuned, plain, X)) == ["0.query", "0.key"]


@pytest.mark.edge
def test_a_weight_that_torchao_quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantised = mlp()
    quantize_(quantised, Int8WeightOnlyConfig(), lambda _, path: path == "mid")
    result = fxs.compare(mlp(), quantised, X)
    assert modules(result) == ["mid"] and 1e-4 < result.first.error < 1e-2
    assert fxs.compare(quantised, quantised, X).ok
    assert type(quantised.mid.weight).__name__ == "Int8Tensor"


def test_a_model_that_does_not_export_is_compared_by_its_parts(capsys):
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[0](x if x.sum() > 0 else -x)

    a, b = Branching(mlp()).eval(), Branching(mlp(act=nn.GELU)).eval()
    with pytest.raises(fxs.CaptureError, match="the part's path as entry="):
        fxs.compare(a, b, X)
    assert "def forward" not in capsys.readouterr().err  # Export would print its partial graph.
    assert modules(fxs.compare(a, fxs.Surgery(b, X, parts="auto"), entry="0")) == ["0.act"]


def test_a_function_without_modules_is_aligned_by_its_values():
    def spelled(x, eps):
        return (x * x.sigmoid() / (x.square().mean(-1, keepdim=True) + eps).sqrt()).cumsum(0)

    def plain(x):
        return (F.silu(x) * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).cumsum(0)

    x = X.bfloat16()
    assert fxs.compare(plain, lambda x: spelled(x, 1e-6), x).ok
    result = fxs.compare(lambda x: spelled(x, 1e-6), lambda x: spelled(x, 1e-5), x)
    assert result.first.a.name == "add" and result.first.error < 1e-4


def test_a_small_difference_is_not_lost_in_a_large_residual():
    class Block(nn.Module):
        def __init__(self, eps):
            super().__init__()
            self.norm = nn.RMSNorm(32, eps)

        def forward(self, x):
            return x + self.norm(x) / 1000

    assert modules(fxs.compare(Block(1e-6).eval(), Block(1e-5).eval(), X)) == ["norm"]
    large = fxs.compare(Block(1e-6).eval(), Block(1e-5).eval(), X * 100)
    assert "eps=1e-06 in a, 1e-05 in b" in large.first.reason and large.first.error < 1e-8


def test_two_uses_of_one_value_with_their_own_eps_are_no_difference():
    def both(x):
        return x.abs() + 1e-9, x.abs() + 1e-8

    assert fxs.compare(both, lambda x: both(x * 2 / 2), X).ok


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.half)])
def test_another_dtype_is_no_difference_and_hides_none(dtypes):
    a, b = (mlp().to(dtype) for dtype in dtypes)
    assert fxs.compare(a, b, X.to(dtypes[0])).ok
    b.norm.eps = 2e-5
    assert modules(fxs.compare(a, b, X.to(dtypes[0]))) == ["norm"]


def test_each_quantised_layer_is_blamed_for_its_own_error_only():
    a = mlp().bfloat16()
    b = copy.deepcopy(a)
    for layer in (b.up, b.down):
        scale = layer.weight.data.float().abs().amax(1, keepdim=True) / 127
        layer.weight.data.copy_((layer.weight.data / scale).round() * scale)
    result = fxs.compare(a, b, X.bfloat16())
    assert modules(result) == ["up", "down"]
    (middle,) = [row for row in result.rows if row.module == "mid"]
    assert middle.error == 0 < middle.drift


def test_a_folded_weight_may_be_rounded_again():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    model = nn.Sequential(*layers).bfloat16().eval()
    model[1].running_var.uniform_(0.5, 2)
    s = fxs.Surgery(model, torch.randn(2, 3, 8, 8).bfloat16())
    assert s.apply(passes.fold_batch_norm).matches
    assert fxs.compare(model, s).ok and fxs.compare(s, model).ok
    wrong = copy.deepcopy(model)
    wrong[1].eps = 0.1
    assert modules(fxs.compare(wrong, s)) == ["1"]


def test_an_overflow_shows_although_the_function_is_the_same():
    a = mlp()
    a.mid.weight.data *= 3e5
    result = fxs.compare(a, copy.deepcopy(a).half(), X * 4)
    assert result.first.module == "mid" and "as b runs, linear (f16[4, 32])" in result.first.reason


def test_a_kernel_is_held_to_its_reference():
    from fxsurgery.ops.definition import define_op

    def reference(x: torch.Tensor) -> torch.Tensor:
        return x.tanh()

    op = define_op("squash", reference, check=lambda x: None, prepare=None, namespace="compared")
    s = fxs.Surgery(lambda x: op(x).sum(0), X)
    assert fxs.compare(lambda x: x.tanh().sum(0), s).ok
    with torch.library._scoped_library("compared", "FRAGMENT") as library:
        library.impl("squash", lambda x: x.clamp(-1, 1), "CPU")
        result = fxs.compare(lambda x: x.tanh().sum(0), s)
    assert "b's kernel for compared.squash" in result.first.reason


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda x: (x.sin(), x.cos(), x + 1), r"only b has output[2]"),
        (lambda x: (x.cos(), x.sin()), "b with another value"),
        (lambda x: (x.sin(), x.cos()[1:]), "f32[4, 32] in a, f32[3, 32] in b"),
        (lambda x: (x.sin(), x.cos().flatten()), "f32[4, 32] in a, f32[128] in b"),
        (lambda x: (x.sin(), 3), "f32[4, 32] in a, 3 in b"),
        (lambda x: (x.sin(), x), "a computes cos where b computes nothing"),
        (lambda x: (x.sin(), x.cos().masked_fill(x > 2, torch.nan)), "nan in place of"),
    ],
)
def test_outputs_that_do_not_correspond(other, reason):
    assert reason in fxs.compare(lambda x: (x.sin(), x.cos()), other, X).first.reason


def test_entries_and_their_writes():
    s, changed = codec(), Codec().eval()
    with pytest.raises(fxs.SurgeryError, match="entry='encode'"):
        fxs.compare(s, s)
    changed.load_state_dict(s.module().state_dict())
    assert fxs.compare(s, changed, entry="encode").ok
    changed.total += 1
    assert "total" in fxs.compare(s, changed, entry="encode").first.reason


def test_bad_input_is_named():
    with pytest.raises(fxs.SurgeryError, match=r"Pass them: inputs="):
        fxs.compare(mlp(), mlp())
    with pytest.raises(fxs.SurgeryError, match="b draws random numbers at rand_like"):
        fxs.compare(torch.sin, lambda x: x + torch.rand_like(x), X)
    with pytest.raises(fxs.SurgeryError, match="b cannot take these inputs"):
        fxs.compare(fxs.Surgery(torch.sin, X), fxs.Surgery(torch.sin, X[:2]))
    with pytest.raises(fxs.SurgeryError, match="one call"):
        fxs.compare(torch.sin, torch.sin, [(X,), (X,)])
    with pytest.raises(fxs.SurgeryError, match=r"b is m\.onnx.*check=True"):
        fxs.compare(torch.sin, "m.onnx", X)
    with pytest.raises(fxs.CaptureError, match="Cannot capture 3"):
        fxs.compare(3, torch.sin, X)


def test_the_report_and_the_workbench_show_the_difference():
    pytest.importorskip("anywidget")
    names = ("up", "<b>act", "mid", "norm", "down")
    s = fxs.Surgery(mlp(names), X)
    page = Page(s)
    result = fxs.compare(s, mlp(names, nn.GELU))
    assert repr(result).startswith("They first differ at <b>act.") and "differs" in repr(result)
    html = result._repr_html_()
    assert "<b>act" not in html and "&lt;b&gt;act" in html and result.plot().svg in html
    assert result.plot().svg.count('r="7"') == 1

    (row,) = page.send("dismiss").results["compare"]["failures"]
    for shown in (page.send(**row["message"]), Page(result)):
        assert shown.stage["comparison"]["caption"].startswith("<b>act: a computes silu")
        assert [list(pane["marks"]) for pane in shown.stage["panes"]] == [["n:silu"], ["n:gelu"]]
    s.bypass("silu")
    assert page.send("dismiss").results["compare"]["stale"]


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {"a": mlp(), "b": mlp(act=nn.GELU)}.items():
        torch.export.save(torch.export.export(model, (X,)), f"{name}.pt2")
    torch.save((X + 1,), "x.pt")

    def run(line):
        return CliRunner().invoke(app, ["compare", *line.split()])

    same, different = run("a.pt2 a.pt2 --inputs x.pt"), run("a.pt2 b.pt2 --json")
    assert same.exit_code == 0 and same.stdout.startswith("No difference")
    data = json.loads(different.stdout)
    assert different.exit_code == 1 and not data["ok"]
    assert data["comparison"]["first"]["module"] == "act" and len(data["comparison"]["rows"]) == 5
    assert run("a.pt2 missing.pt2").exit_code == 2
