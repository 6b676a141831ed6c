"""The whole job on a real model: on the CPU with SmolLM2, and on a GPU with the real kernels."""

import subprocess
import sys

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import demo, passes
from tests.cases import CASES
from tests.support import assert_same, count, spell_swiglu, use_rms_norm

LOAD_AND_COMPARE = """
import sys, torch, fxsurgery
torch.set_num_threads(1)  # As in the tests: the order of a sum follows the number of threads.
ids, expected = torch.load(sys.argv[2])
with torch.no_grad():
    assert torch.equal(torch.export.load(sys.argv[1]).module()(ids)[0], expected)
"""


def do_the_job(s, ids, layers, folder):
    assert len(s.apply(passes.decompose_sdpa).matches) == layers
    s.undo()
    s.apply(passes.replace_with_triton)
    assert (count(s, "fxsurgery.attention"), count(s, "scaled_dot_product_attention")) == (
        layers,
        0,
    )
    s.apply(passes.quantize_fp8)
    s.apply(passes.fuse_quant)
    assert count(s, "fxsurgery.gated_quantize") == layers
    report = s.verify()
    assert report.ok and not report.unchecked, report
    with torch.no_grad():
        torch.save((ids, s.module()(ids)[0]), folder / "io.pt")
    files = [s.save(folder / "model.pt2"), folder / "io.pt"]
    done = subprocess.run(
        [sys.executable, "-c", LOAD_AND_COMPARE, *files], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return report


@pytest.mark.hub
def test_smollm2_with_its_real_weights(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(name)(
        "A graph is a model, taken apart.", return_tensors="pt"
    )
    s = fxs.Surgery(model, (ids.input_ids,))
    swapped = fxs.rule(pattern=lambda a, b: b * torch.nn.functional.silu(a))(spell_swiglu.function)
    assert [len(s.find(rule)) for rule in (use_rms_norm, spell_swiglu, swapped)] == [61, 30, 30]
    do_the_job(s, ids.input_ids, 30, tmp_path)


@pytest.mark.gpu
def test_a_llama_of_1b_shape_on_the_gpu(tmp_path):
    from benchmarks.models import llama_1b, tokens

    ids = tokens(2, 512)
    report = do_the_job(fxs.Surgery(llama_1b(), (ids,)), ids, 16, tmp_path)
    print(report)
    assert torch.cuda.get_device_name() in report.device
    assert all("kernel" in ran for ran in report.implementations.values())


@pytest.mark.gpu
def test_a_model_captured_on_the_cpu_moves_to_the_gpu_and_compiles():
    model, (ids,) = demo.tiny_llama(2, torch.float32)
    s = fxs.Surgery(model, (ids,))
    s.apply([passes.fuse_rms_norm, passes.fuse_rope, passes.replace_with_triton])
    module, expected = s.module().cuda(), model(ids).cuda()
    with torch.no_grad():
        for runner in (module, torch.compile(module, fullgraph=True)):
            assert_same(runner(ids.cuda()), expected, rtol=1e-4, atol=1e-4)
    assert model.lm_head.weight.device.type == "cpu"


@pytest.mark.gpu
def test_cuda_graphs_follow_inputs_sizes_and_state():
    model, (ids,) = demo.tiny_llama(2)
    s = fxs.Surgery(
        model.cuda(), (ids.cuda(),), dynamic_shapes=({1: torch.export.Dim("n", max=64)},)
    )
    s.apply([passes.fuse_rms_norm, passes.fuse_rope, passes.replace_with_triton])
    plain, replayed = s.module(), s.module(cuda_graph=True)
    inputs = [torch.randint(256, (2, length), device="cuda") for length in (32, 9, 32)]
    assert_same([replayed(x) for x in inputs], [plain(x) for x in inputs], rtol=0, atol=0)

    cache, given = CASES["kv_cache_update"].build()
    module = fxs.Surgery(cache, given).module(cuda_graph=True).cuda()
    for _ in range(3):
        assert_same(module(*(x.cuda() for x in given)).cpu(), cache(*given), rtol=1e-4, atol=1e-4)
    assert module.position.item() == 5


@pytest.mark.gpu
def test_cuda_graphs_follow_the_weights_and_the_grad_mode():
    x = torch.randn(2, 8, device="cuda")
    module = fxs.Surgery(torch.nn.Linear(8, 8).eval().cuda(), (x,)).module(cuda_graph=True)
    with torch.inference_mode():
        module(x)
    changes = [
        lambda: module.weight.data.normal_(),
        lambda: setattr(module.weight, "data", torch.randn_like(module.weight)),
        lambda: setattr(module, "bias", torch.nn.Parameter(torch.randn_like(module.bias))),
    ]
    for change in changes:
        change()
        result = module(x.clone().requires_grad_())
        assert not result.requires_grad
        assert_same(result, torch.nn.functional.linear(x, module.weight, module.bias).detach())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_graphs_without_a_gpu_say_so():
    s = fxs.Surgery(lambda x: x.sin(), (torch.randn(3),))
    for call in (s.module, s.optimize):
        with pytest.raises(fxs.SurgeryError, match="needs a CUDA GPU"):
            call(cuda_graph=True)
