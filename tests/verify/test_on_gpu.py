import operator
import os
from functools import partial

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import demo, passes
from fxsurgery.timing.profile import profile
from fxsurgery.verify.verification import verify
from tests.verify import planted
from tests.verify.pipelines import apply_each_pass_alone, apply_every_pass, llama

pytestmark = pytest.mark.gpu


def assert_passed_with_kernels(s):
    report = verify(s.original, s.steps)
    print(report)
    report.raise_if_failed(strict=True)
    assert torch.cuda.get_device_name() in report.device
    assert set(report.implementations.values()) == {"kernel"}
    assert not any(verdict.notes for verdict in report.verdicts)


@pytest.mark.parametrize("without", [(), ("quantize_fp8",)], ids=["fp8", "bf16"])
def test_every_pass_on_llama_1b_layers(without):
    s = fxs.Surgery(*llama(layers=2, tokens=(2, 1000)))
    assert_passed_with_kernels(apply_every_pass(s, without=without))


@pytest.mark.hub
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_minilm_with_its_weights_left_on_the_cpu(dtype):
    import transformers

    name = os.environ.get("FXSURGERY_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    sentences = ["The kernel reads each row once and keeps it in registers.", "It rained."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()
    s = fxs.Surgery(model, tokenizer(sentences, padding=True, return_tensors="pt"))
    for _ in apply_each_pass_alone(s):
        verify(s.original, s.steps).raise_if_failed(strict=True)
    assert_passed_with_kernels(apply_every_pass(s))


@pytest.mark.parametrize(
    ("part", "right", "bug"),
    [
        (planted.norm, {"eps": planted.EPS}, {"eps": 10 * planted.EPS}),
        (planted.norm, {"eps": planted.EPS}, {"tiles": operator.floordiv}),
        (planted.project, {}, {"narrow": True}),
    ],
    ids=["eps x10", "last tile unwritten", "bf16 accumulation"],
)
def test_a_bug_in_a_triton_kernel(part, right, bug):
    from tests.verify import triton_bugs

    s = fxs.Surgery(planted.specimen())
    for layer, options in enumerate([right, right | bug]):
        kernel = partial(getattr(triton_bugs, part.__name__), **options)
        rule = fxs.rule(pattern=part)(planted.with_kernel(planted.RIGHT[part], kernel))
        s.apply(rule, within=f"layers.{layer}.{part.__name__}")
    report = verify(s.original, s.steps)
    assert [verdict.status for verdict in report.verdicts] == ["passed", "failed"], report
    assert report.failures[0].reason.startswith("computed wrongly")
    assert "raised" not in report.failures[0].reason


def test_a_model_on_the_cpu_is_verified_and_profiled_on_the_gpu():
    s = apply_every_pass(fxs.Surgery(*demo.tiny_llama(2)))
    assert_passed_with_kernels(s)
    assert profile(s.original, s.steps).device.startswith("cuda")


def test_the_profile_finds_the_slow_step_and_its_nodes():
    s = fxs.Surgery(*llama(layers=2))
    s.apply(passes.decompose_sdpa)
    found = profile(s.original, s.steps)
    print(found)
    before, after = found.programs
    assert found.slower == [0]
    assert next(iter(before.operator_ms)) == "linear"
    assert after.module_ms["layers.0.self_attn"] > after.module_ms["layers.0.mlp"]
    assert after.peak_bytes > 4 * 32 * 2048 * 2048 * 4 > before.peak_bytes
    assert after.kernels > before.kernels
