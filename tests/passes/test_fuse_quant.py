import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import adapters, demo, ops, passes
from fxsurgery.adapters.compiler import without_code_generation
from tests.passes.support import (
    BF16,
    EXACT,
    FP8,
    calls,
    normal,
    only,
    recipe_of,
    refusal,
    rewritten,
)
from tests.support import assert_same, count, rms

fuse = passes.fuse_quant
FUSED = "fxsurgery.gated_quantize"


def to_fp8(scaled):
    return scaled.clamp(-448, 448).to(FP8)


def per_token(y):
    scale = y.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448
    return to_fp8(y.float() / scale), scale


def per_token_narrow(y):
    scale = y.abs().amax(-1) / 448
    return to_fp8(y / scale.unsqueeze(-1)), scale


def per_token_by_max(y):
    scale = y.abs().max(dim=-1, keepdim=True)[0].clamp(min=1e-8) / 448
    return to_fp8(y / scale), scale


def per_token_as_in_vllm(y):
    largest, _ = y.abs().max(dim=-1)
    scale = (largest.unsqueeze(-1).float() / 448).clamp(min=1e-6)
    return to_fp8(y.float() / scale), scale


def per_group_by_max(y):
    groups = y.float().unflatten(-1, (-1, 128))
    scale = torch.max(groups.abs(), 3, True).values / 448
    return to_fp8(groups / scale).flatten(-2), scale


def per_tensor(y):
    scale = (y.abs().max().float() / 448).clamp(min=1e-9)
    return to_fp8(y.float() * (1 / scale)), scale


def per_group(y):
    groups = y.float().unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1, keepdim=True) / 448
    return to_fp8(groups / scale).flatten(-2), scale.squeeze(-1)


def per_group_flat(y):
    groups = y.view(-1, 128).float()
    scale = groups.abs().amax(1, keepdim=True) / 448
    return to_fp8(groups / scale).view(y.shape), scale


def int8_per_token(y):
    scale = y.abs().amax(-1, keepdim=True).float() / 127
    return (y / scale).round().clamp(-127, 127).to(torch.int8), scale


def int8_literal(y):
    return (y.float() / 0.02).clamp(-128, 127).round().to(torch.int8)


def multiplied(y):
    return to_fp8(y.float() * 64)


def ours(y):
    return ops.quantize(y.flatten(0, 1), None, "int8,token,scale_floor=0.001")


SCHEMES = {
    per_token: "fp8_e4m3,token,amax_floor=1e-06",
    per_token_narrow: "fp8_e4m3,token,narrow_scale,narrow_quotient",
    per_token_by_max: "fp8_e4m3,token,amax_floor=1e-08,narrow_scale,narrow_quotient",
    per_token_as_in_vllm: "fp8_e4m3,token,scale_floor=1e-06",
    per_group_by_max: "fp8_e4m3,group128",
    per_tensor: "fp8_e4m3,tensor,scale_floor=1e-09,reciprocal",
    per_group: "fp8_e4m3,group128",
    per_group_flat: "fp8_e4m3,group128",
    int8_per_token: "int8_symmetric,token",
    int8_literal: "int8,static",
    multiplied: "fp8_e4m3,static",
    to_fp8: "fp8_e4m3,static,narrow_quotient",
    ours: "int8,token,scale_floor=0.001",
}


@pytest.mark.parametrize("quantizer", SCHEMES)
def test_each_spelling_gives_eagers_codes_at_any_length(quantizer):
    def model(gate, up):
        return quantizer(F.silu(gate) * up)

    length = {1: torch.export.Dim("length", max=64)}
    inputs = normal((2, 3, 256), (2, 3, 256), dtype=BF16)
    s = rewritten(model, inputs, fuse, dynamic_shapes=(length, length), **EXACT)
    assert only(s, FUSED)["scheme"] == SCHEMES[quantizer]
    assert not {"silu", "abs", "clamp", "div", "fxsurgery.quantize"} & set(calls(s))
    longer = normal((2, 5, 256), (2, 5, 256), dtype=BF16)
    assert_same(s.module()(*longer), model(*longer), **EXACT)


@pytest.mark.parametrize(
    "quantizer", [per_token, per_token_narrow, per_group, per_token_as_in_vllm]
)
def test_spellings_as_inductor_lowers_them(quantizer):
    def model(gate, up):
        return quantizer(F.silu(gate) * up)

    inputs, rewrite = normal((3, 256), (3, 256), dtype=BF16), adapters.inductor_pass(fuse)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda *a: without_code_generation(*a, rewrite))
    assert_same(compiled(*inputs), model(*inputs), **EXACT)
    assert rewrite.matches == 1, rewrite.runs


@pytest.mark.parametrize("halves", [lambda x: x.chunk(2, -1), lambda x: (x[:, :16], x[:, 16:])])
def test_packed_gate_and_up_are_read_in_place(halves):
    def model(packed, scale):
        gate, up = halves(packed)
        return to_fp8((F.gelu(gate) * up).float() * scale.reciprocal())

    s = rewritten(model, (*normal((4, 32), dtype=BF16), torch.tensor([0.01])), fuse, **EXACT)
    assert set(calls(s)) <= {"chunk", "slice", FUSED}
    assert only(s, FUSED)["activation"] == "gelu"


def test_norm_and_residual():
    def model(x, skip, weight):
        total = x + skip
        return per_token(rms(total, weight, 1e-5)), total, per_token(rms(x, weight, 1e-3))

    s = rewritten(model, normal((4, 16), (4, 16), (16,), dtype=BF16), fuse, 2, **EXACT)
    assert calls(s) == ["fxsurgery.add_rms_norm_quantize", "fxsurgery.rms_norm_quantize"]


@pytest.mark.parametrize(
    ("quantizer", "reason"),
    [
        (lambda y: (y / 0.5).to(FP8), "no clamp"),
        (lambda y: (y / 0.5).clamp(-240, 240).to(FP8), "[-240, 240]"),
        (lambda y: (y / 0.5).clamp(-448, 448).to(torch.float8_e5m2), "e5m2"),
        (lambda y: (y / 0.5).clamp(-128, 127).to(torch.int8), "truncates"),
        (lambda y: to_fp8(y / y.abs().amax(0, keepdim=True)), "axes [0]"),
        (lambda y: to_fp8(y / y.abs().amax(-1)), "do not line up"),
        (lambda y: to_fp8(y / y.amax(-1, keepdim=True)), "also used"),
        (lambda y: to_fp8(y.view(-1, 8) / y.view(-1, 8).abs().amax(-1, True)), "covers 8"),
        (lambda y: to_fp8(y / torch.arange(1.0, 17.0)), "one number"),
        (lambda y: to_fp8(y * (448 / y.abs().amax())), "reciprocal"),
        (lambda y: (y / 0.3).clamp(-448, 448).half().to(FP8), "through torch.float16"),
        (lambda y: (to_fp8(y / 0.5), to_fp8(y / 0.25)), "more than one way"),
    ],
)
def test_look_alikes_are_refused(quantizer, reason):
    inputs = normal((16, 16), (16, 16))
    assert reason in refusal(lambda gate, up: quantizer(F.silu(gate) * up), inputs, fuse)


def test_a_quantisation_of_something_else_is_no_business_of_the_pass():
    found = fxs.Surgery(lambda x: (x.tanh() / 0.5).to(FP8), normal((4, 16))).find(fuse)
    assert not found and all(refusal.closeness == 0 for refusal in found.refusals)


class NormedMLP(demo.MLP):
    def __init__(self):
        super().__init__(32)
        self.norm = demo.RMSNorm(32)

    def forward(self, x):
        return super().forward(self.norm(x))


@pytest.mark.parametrize(("granularity", "scaling"), [("PerRow", "token"), ("PerTensor", "tensor")])
@pytest.mark.edge
def test_torchao_fp8(granularity, scaling, monkeypatch):
    from torchao import quantization as ao

    if granularity == "PerRow" and torch.__version__ < "2.13":
        pytest.skip("this torch has no row-wise _scaled_mm on the CPU")
    # torchao asks for a GPU before it converts, though the CPU can trace and run the result.
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)
    model = NormedMLP().to(BF16).eval()
    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=getattr(ao, granularity)())
    ao.quantize_(model, config)
    s = rewritten(model, normal((2, 4, 32), dtype=BF16), fuse, 2, **EXACT)
    assert only(s, FUSED)["scheme"] == f"fp8_e4m3,{scaling},narrow_scale"
    assert count(s, "fxsurgery.rms_norm_quantize") == 1
    assert count(s, "torchao.choose_scale_float8") == count(s, "clamp") == 0


def pt2e(model, inputs, qscheme, dynamic):
    """The model with the inputs of its linears quantised to int8."""
    from torchao.quantization import pt2e as observers
    from torchao.quantization.pt2e import quantizer as annotations
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    observer = observers.PlaceholderObserver if dynamic else observers.MinMaxObserver
    spec = annotations.QuantizationSpec(
        torch.int8, observer.with_args(eps=2**-12), -128, 127, qscheme, is_dynamic=dynamic
    )

    class LinearInputs(annotations.Quantizer):
        def annotate(self, graph_module):
            linear = torch.ops.aten.linear.default
            for node in graph_module.graph.find_nodes(op="call_function", target=linear):
                if dynamic and "down_proj" not in node.args[1].name:
                    continue  # PT2E cannot convert a dynamic quantisation that two linears share.
                node.meta["quantization_annotation"] = annotations.QuantizationAnnotation(
                    {node.args[0]: spec}, _annotated=True
                )
            return graph_module

        def validate(self, graph_module):
            return None

    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), LinearInputs())
    prepared(*inputs)
    return convert_pt2e(prepared)


@pytest.mark.parametrize(
    ("qscheme", "dynamic"),
    [
        (torch.per_tensor_affine, False),
        (torch.per_tensor_symmetric, False),
        (torch.per_tensor_symmetric, True),
    ],
)
@pytest.mark.edge
def test_pt2e_int8(qscheme, dynamic):
    inputs = normal((2, 4, 32))
    model = pt2e(NormedMLP(), inputs, qscheme, dynamic)
    s = rewritten(model, inputs, fuse, 1 if dynamic else 2)
    assert ("zero_point" in only(s, FUSED)["scheme"]) == (qscheme == torch.per_tensor_affine)
    assert count(s, "quantized_decomposed.quantize_per_tensor") == 0


@pytest.mark.edge
def test_pt2e_with_a_computed_zero_point_is_refused():
    inputs = normal((2, 4, 32))
    model = pt2e(NormedMLP(), inputs, torch.per_tensor_affine, dynamic=True)
    assert "zero point" in refusal(model, inputs, fuse)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_pt2e_fp8_rounds_to_integers_and_is_refused(dtype):
    import torch.ao.quantization.fx._decomposed

    def model(gate, up):
        quantize = torch.ops.quantized_decomposed.quantize_per_tensor
        return quantize(F.silu(gate) * up, 0.5, 0, -448, 448, dtype)

    assert "rounds to an integer" in refusal(model, normal((4, 32), (4, 32)), fuse)


@pytest.mark.parametrize(
    ("before", "rule"),
    [
        (lambda a, b: F.silu(a) * b, "gated_quantize"),
        (lambda a, b: F.rms_norm(a, (64,), b[0], 1e-6), "rms_norm_quantize"),
        (lambda a, b: F.rms_norm(a + b, (64,), b[0], 1e-6), "add_rms_norm_quantize"),
    ],
)
def test_a_row_maximum_spelled_with_max_has_rules_of_its_own(before, rule):
    def model(a, b):
        return per_token_by_max(before(a, b)), per_token(before(b, a))

    s = fxs.Surgery(model, normal((4, 64), (4, 64)))
    assert sorted(match.rule.name for match in s.apply(fuse).matches) == [rule, f"{rule}_by_max"]
    assert (report := s.verify(device="cpu")).ok, report
    s.undo()
    released = "gated_quantize add_rms_norm_quantize rms_norm_quantize silu_and_mul_quant"
    s.replay(recipe_of("fuse_quant", released.split(), sites=1))
    assert [match.rule.name for match in s.steps[0].matches] == [rule]


@pytest.mark.parametrize(("axis", "reason"), [(-1, "max_1 is also used"), (0, "over axes [0]")])
def test_a_max_whose_indices_are_used_or_that_runs_down_the_columns(axis, reason):
    def model(gate, up):
        y = F.silu(gate) * up
        largest, places = y.abs().max(axis, keepdim=True)
        return to_fp8(y / (largest / 448)), places if axis else None

    assert reason in refusal(model, normal((4, 64), (4, 64)), fuse)
