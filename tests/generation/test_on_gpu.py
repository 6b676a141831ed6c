import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.optimize.judge import Judge
from tests.generation.models import prompts, small
from tests.generation.support import LOSSLESS, assert_generates_alike

pytestmark = pytest.mark.gpu


def on_gpu(given):
    return {name: value.cuda() for name, value in given.items()}


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2", "lfm2", "t5"])
def test_a_replayed_step_gives_the_models_tokens(family):
    model = small(family).cuda()
    s = fxs.Surgery.for_generation(model, max_length=200, batch=2)
    for each in LOSSLESS:
        s.apply(each)
    module = s.module(cuda_graph=True)
    text = assert_generates_alike(
        module, model, on_gpu(prompts(2, 70, padding=(3,))), eos_token_id=None
    )
    for options in ({"eos_token_id": int(text[1, -6])}, {"do_sample": True}, {"num_beams": 2}):
        assert_generates_alike(module, model, on_gpu(prompts(1, 5)), **options)
    ends = [int(text[0, -9]), int(text[1, -6])]
    assert_generates_alike(module, model, on_gpu(prompts(2, 70, padding=(3,))), eos_token_id=ends)


@pytest.mark.parametrize(("family", "batch"), [("qwen3", 1), ("gpt2", 3)])
def test_the_kernels_verify_in_bfloat16(family, batch):
    s = fxs.Surgery.for_generation(small(family, torch.bfloat16).cuda(), 200, batch)
    s.apply(passes.fuse_decode)
    report = s.verify()
    report.raise_if_failed(strict=True)
    assert report.implementations["fxsurgery::append_and_attend"] == "kernel"


def test_rotated_weights_replayed_give_the_tokens_of_their_references():
    model = small("llama")
    s = fxs.Surgery.for_generation(model, max_length=64, batch=2)
    s.apply(passes.quantize_weights(to="int4", group=32, rotate=True))
    s.apply(passes.fuse_decode)
    report = s.verify(device="cuda")
    report.raise_if_failed(strict=True)
    assert report.implementations["fxsurgery::hadamard"] == "kernel"
    given = prompts(2, 9)
    expected = s.module().generate(**given, max_new_tokens=12)
    found = s.module(cuda_graph=True).cuda().generate(**on_gpu(given), max_new_tokens=12)
    assert torch.equal(found.cpu(), expected)


def test_optimize_and_profile(monkeypatch):
    monkeypatch.setattr(Judge, "too_slow", lambda *_: "")  # Other tests share the GPU.
    model = small("llama", num_hidden_layers=1).cuda()
    s = fxs.Surgery.for_generation(model, max_length=64)
    result = s.optimize(cuda_graph=True)
    assert {each.name: each.kept for each in result.decisions}["decode: fuse_decode"], result
    assert_generates_alike(result.module(), model, on_gpu(prompts(1, 5)))
    assert 0 < s.profile(cuda_graph=True).generation.memory_share < 1


def test_compiled_and_replayed():
    model = small("llama", num_hidden_layers=1).cuda()
    s = fxs.Surgery.for_generation(model, max_length=64)
    s.apply(passes.fuse_decode)
    assert_generates_alike(s.module(compile=True, cuda_graph=True), model, on_gpu(prompts(1, 5)))
