import json
import re
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import small
from tests.passes.support import sqnr
from tests.quantization.support import mixture, mlp, token_batches, weight_bytes
from tests.support import assert_same

BACKEND = "compressed-tensors"
MIXED = {"*.self_attn": "int8", "*.gate_proj": "fp8", "*.mlp": "int4", "lm_head": "int4"}
LOAD = """
import sys, torch, transformers
ids = torch.load(sys.argv[1])
models = map(transformers.AutoModelForCausalLM.from_pretrained, sys.argv[2:])
torch.save([model(ids).logits for model in models], sys.argv[1])
"""
edge = pytest.mark.edge


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("m.pt2", None),
        ("m.py", None),
        ("m.onnx", None),
        pytest.param("m.pte", "xnnpack", marks=edge),
    ],
)
def test_files_keep_the_weights_packed(name, backend, tmp_path):
    if name == "m.onnx":
        pytest.importorskip("onnxruntime")
    s = fxs.Surgery(mlp(500, 512, 512), torch.randn(3, 500))
    s.apply(passes.quantize_weights(to={"0": "int4", "2": "int8"}))
    s.save(tmp_path / name, backend=backend, check=True)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.15 * weight_bytes(s)


@edge
def test_a_model_that_pt2e_quantised_passes_the_check_and_a_wrong_file_does_not(
    tmp_path, monkeypatch
):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from fxsurgery.export import checking

    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    x = torch.randn(2, 16, 16, 16)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(nn.Sequential(*layers), (x,)).module(), quantizer)
    prepared(x)
    s = fxs.Surgery(torch.export.export(convert_pt2e(prepared), (x,)))
    run, given = checking._run_file, []
    monkeypatch.setattr(checking, "_run_file", lambda *a, **k: given.extend(run(*a, **k)) or given)
    s.save(tmp_path / "m.pte", backend="xnnpack")
    assert 30 < sqnr(given, s.module()(x)) < 80
    monkeypatch.setattr(checking, "_run_file", lambda *_, **__: [given[0] * 1.1])
    with pytest.raises(fxs.ExportError, match="relative error"):
        s.save(tmp_path / "m.pte", backend="xnnpack")


def test_checkpoints_load_in_a_fresh_process_and_give_the_logits(tmp_path):
    pytest.importorskip("compressed_tensors")
    model, batches = small("qwen2", num_hidden_layers=1, tie_word_embeddings=True), token_batches()
    program = fxs.Surgery(model, batches[0])
    steps = {
        "mixed": [passes.quantize_weights(to=MIXED, group=32, calibration=batches)],
        "merged": [passes.merge_linears, passes.quantize_weights(skip="lm_head")],
        "fp8": [passes.quantize_fp8(skip="lm_head")],
    }
    expected = []
    for name, actions in steps.items():
        program.jump(0)
        for action in actions:
            program.apply(action)
        if name == "merged":
            with pytest.warns(fxs.SurgeryWarning, match="cannot express merge_linears"):
                program.save(tmp_path / name, backend=BACKEND)
        else:
            program.save(tmp_path / name, backend=BACKEND)
        expected.append(program.module()(batches[0]).logits)
    torch.save(batches[0], exchange := tmp_path / "exchange")
    folders = [tmp_path / name for name in steps]
    subprocess.run([sys.executable, "-c", LOAD, exchange, *folders], check=True)
    found = torch.load(exchange)
    assert_same(found[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert sqnr(found[2], expected[2]) > sqnr(model(batches[0]).logits, expected[2]) + 10
    config = json.loads((tmp_path / "merged" / "config.json").read_bytes())
    assert config["tie_word_embeddings"] and config["quantization_config"]["ignore"] == ["lm_head"]


def refusal(s, folder):
    with pytest.raises(fxs.ExportError) as caught:
        s.save(folder, backend=BACKEND)
    return str(caught.value)


def test_what_a_checkpoint_cannot_express_is_named(tmp_path):
    s, folder = fxs.Surgery(mixture(), token_batches(1)[0]), tmp_path / "out"
    assert "No step has quantised" in refusal(s, folder)
    s.apply(passes.quantize_weights)
    assert "a batch of matrices, such as a stack of experts" in refusal(s, folder)
    s.jump(0)
    s.bypass(s.select("silu")[0])
    assert "cannot express step 0, bypass" in refusal(s, folder)
    s = fxs.Surgery(small("llama", num_hidden_layers=1), token_batches(1)[0])
    s.apply(passes.quantize_weights(to="int4"))
    assert "groups of 64 do not divide its width, 96" in refusal(s, folder)
    assert "needs the Hugging Face model" in refusal(fxs.Surgery(s.program), folder)
    assert not list(tmp_path.iterdir())


def test_generation_and_folders_that_exist(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = small("llama", num_hidden_layers=1)
    s = fxs.Surgery.for_generation(model, 16)
    s.apply(passes.quantize_weights, entry="decode")
    assert "quantised in one place and not at" in refusal(s, tmp_path / "out")
    s.undo()
    s.apply(passes.quantize_weights)
    model.save_pretrained(tmp_path / "original")
    assert "holds another model" in refusal(s, tmp_path / "original")
    folder = s.save(tmp_path / "out", backend=BACKEND)
    for name in ("tokenizer.json", "model.safetensors.index.json"):
        (folder / name).touch()
    s.save(folder, backend=BACKEND)
    kept = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(file.name for file in folder.iterdir()) == kept


SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1}
TEXT = {**SIZES, "vocab_size": 96}


def masked_lm():
    model = hf.BertForMaskedLM(hf.BertConfig(**TEXT))
    nn.init.normal_(model.cls.predictions.bias)
    return model


def tied_in_a_part():
    text = {"model_type": "llama", "tie_word_embeddings": True, **TEXT}
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 8, **SIZES}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(text_config=text, vision_config=vision))


def reads_its_weights_to_initialise():
    return hf.T5EncoderModel(hf.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=1))


@pytest.mark.parametrize(
    ("make", "skip", "stored"),
    [
        (masked_lm, (), "cls.predictions.decoder.weight_packed"),
        (tied_in_a_part, (), "language_model.lm_head.weight_packed"),
        (reads_its_weights_to_initialise, (), "encoder.block.0.layer.0.SelfAttention.q.weight"),
        (
            lambda: small("mixtral", **TEXT, num_key_value_heads=2),
            "*experts*",
            "lm_head.weight_packed",
        ),
    ],
)
def test_a_checkpoint_takes_a_form_that_loads(make, skip, stored, tmp_path, recwarn):
    pytest.importorskip("compressed_tensors")
    model, ids = make().eval(), torch.arange(3, 11)[None]
    s = fxs.Surgery(model, ids)
    s.apply(passes.quantize_weights(skip=skip))
    loaded = type(model).from_pretrained(s.save(tmp_path, backend=BACKEND))
    assert_same(loaded(ids)[0], s.module()(ids)[0], rtol=1e-4, atol=1e-4)
    assert stored in load_file(tmp_path / "model.safetensors")
    is_usual = make in (masked_lm, tied_in_a_part)
    assert any("Other loaders" in str(each.message) for each in recwarn) != is_usual


def test_a_checkpoint_that_would_not_load_replaces_nothing(tmp_path):
    pytest.importorskip("compressed_tensors")
    s = fxs.Surgery(reads_its_weights_to_initialise().eval(), torch.arange(8)[None])
    s.apply(passes.quantize_weights)
    before = {file: file.read_bytes() for file in s.save(tmp_path, backend=BACKEND).iterdir()}
    s.undo()
    s.apply(passes.quantize_weights(to="int4", group=32))
    assert re.search("no attribute 'weight'.* int8 in place of int4", refusal(s, tmp_path))
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}
