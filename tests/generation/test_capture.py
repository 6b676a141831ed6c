import pytest
import torch
import transformers as hf
from transformers.integrations import executorch as hf_export

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import prompts, small
from tests.generation.support import assert_generates_alike, captured


def test_the_entries_share_the_models_weights_and_one_cache():
    model, s = captured()
    module, (ids, mask) = s.module(), prompts(2, 7).values()
    assert list(s.entries) == ["prefill", "decode"]
    assert module.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    with torch.no_grad():
        found = torch.cat([module.prefill(ids[:, :6], mask[:, :6]), module.decode(ids[:, 6:])], 1)
        torch.testing.assert_close(found, model(ids).logits[:, -2:], rtol=1e-4, atol=1e-4)


def test_prefill_gives_all_logits_if_asked():
    model, given = small("gpt2", n_layer=1), prompts(1, 5)
    module = fxs.Surgery.for_generation(model, 16, logits_to_keep=0).module()
    torch.testing.assert_close(module.prefill(**given), model(**given).logits, rtol=1e-4, atol=1e-4)


def test_a_prompt_of_a_length_that_prefill_does_not_take_goes_on_in_steps():
    model = small("mamba", hidden_size=32, num_hidden_layers=1, state_size=4)
    module = fxs.Surgery.for_generation(model, 20, batch=2).module()
    for length in (3, 14):
        assert_generates_alike(module, model, prompts(2, length), max_new_tokens=6)
    with pytest.raises(fxs.SurgeryError, match="cannot hold padding"):
        module.generate(**prompts(2, 5, padding=(2,)), max_new_tokens=1)


def test_a_model_without_values_is_captured():
    with torch.device("meta"):
        model = small("llama", num_hidden_layers=1)
    s = fxs.Surgery.for_generation(model, 16)
    s.apply(passes.fuse_decode)
    assert len(s.select("fxsurgery.append_and_attend", entry="decode")) == 1


@pytest.mark.parametrize(
    ("device", "work", "message"),
    [
        ("meta", lambda x: x.sum().item(), "does not run on the meta device"),
        ("cpu", lambda x: x.to_sparse().mul_(2), "cannot be undone"),
    ],
)
def test_a_first_run_that_fails_names_its_cause(device, work, message):
    with torch.device(device):
        model = small("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda _, args, result: (work(result), result)[1])
    with pytest.raises(fxs.CaptureError, match=message):
        fxs.Surgery.for_generation(model, 16)


def test_a_counter_in_python_is_refused_by_name():
    def count(norm, args, result):
        norm.calls += 1
        return result * norm.calls

    model = small("llama")
    model.model.norm.calls = 0
    model.model.norm.register_forward_hook(count)
    with pytest.raises(fxs.CaptureError, match=r"changes model\.norm\.calls"):
        fxs.Surgery.for_generation(model, 16)
    assert model.model.norm.calls == 0


def test_a_window_that_only_the_cache_enforces_is_refused():
    model = small("llama", sliding_window=8)  # Its mask ignores that, and its cache does not.
    with pytest.raises(fxs.CaptureError, match="max_length=8"):
        fxs.Surgery.for_generation(model, max_length=16)


def test_an_assertion_in_the_model_is_a_capture_error():
    def fail(*_):
        raise AssertionError

    model = small("llama")
    model.lm_head.register_forward_pre_hook(fail)
    with pytest.raises(fxs.CaptureError, match="does not run with a static cache"):
        fxs.Surgery.for_generation(model, max_length=16)


def test_a_past_that_is_not_in_the_cache_is_refused():
    model = small("gpt2", n_layer=1)
    model.transformer.h[0].mlp.register_forward_hook(lambda _, args, result: result.cumsum(1))
    with pytest.raises(fxs.CaptureError, match="outside its cache"):
        fxs.Surgery.for_generation(model, 16)


def test_a_window_that_hangs_on_the_caches_end_is_refused_in_half_precision_too():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_layers": 1, "num_heads": 4}
    config = hf.GPTNeoConfig(attention_types=[[["local"], 1]], window_size=30, **sizes)
    with pytest.raises(fxs.CaptureError, match="try a max_length within"):
        fxs.Surgery.for_generation(hf.GPTNeoForCausalLM(config).bfloat16().eval(), 32)


@pytest.mark.parametrize(
    ("make", "options", "says"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "no Hugging Face model"),
        (lambda: small("llama").model, {}, "with its head"),
        (lambda: small("llama").train(), {}, "model.eval"),
        (lambda: small("llama"), {"max_length": 1}, "max_length is a whole number"),
        (lambda: small("llama"), {"batch": 1.0}, "batch is a whole number"),
    ],
)
def test_bad_requests(make, options, says):
    with pytest.raises(fxs.CaptureError, match=says):
        fxs.Surgery.for_generation(make(), **options)


def test_a_kind_of_layer_that_is_not_followed_is_named(monkeypatch):
    class Compressing(hf.cache_utils.StaticLayer):
        pass

    monkeypatch.setitem(hf.cache_utils.STATIC_LAYER_TYPE_MAPPING, "full_attention", Compressing)
    with pytest.raises(fxs.CaptureError, match="keeps its past in Compressing"):
        fxs.Surgery.for_generation(small("llama"), 16)


@pytest.mark.parametrize("step", [3, 1])
def test_hugging_faces_static_cache_wrapper_is_captured(step):
    model, ids = small("llama", num_hidden_layers=1), torch.arange(6)[None]
    expected = model(ids, use_cache=False).logits
    model.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static")
    wrapper = hf_export.TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=16)
    calls = [{"input_ids": ids[:, at], "cache_position": at} for at in torch.arange(6).split(step)]
    s = fxs.Surgery(wrapper.eval(), (), calls[0])
    s.apply(passes.fuse_decode)
    assert bool(s.select("fxsurgery.append_and_attend")) == (step == 1)
    module = s.module()
    found = torch.cat([module(**call) for call in calls], 1)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_registered_dynamic_cache_is_an_input():
    hf_export.register_dynamic_cache_export_support()
    model, ids = small("llama", num_hidden_layers=1), torch.arange(6)[None]

    def call():
        cache = hf.DynamicCache()
        with torch.no_grad():
            model(ids[:, :5], past_key_values=cache)
        return {"input_ids": ids[:, 5:], "past_key_values": cache, "use_cache": True}

    s = fxs.Surgery(model, (), call())
    s.apply(passes.fuse_decode)
    s.verify().raise_if_failed(strict=True)
    result = s.module()(**call())
    torch.testing.assert_close(result.logits, model(ids).logits[:, 5:], rtol=1e-4, atol=1e-4)
    assert result[1].get_seq_length() == 6
