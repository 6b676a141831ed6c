"""``generate`` takes Hugging Face's arguments and gives its result."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import fxsurgery as fxs
from tests.generation.models import prompts, small
from tests.generation.support import MAX_LENGTH, assert_generates_alike, captured


class Bans(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.index_fill(1, torch.arange(input_ids.shape[1], 96, 2), -torch.inf)


class StopsAtSeven(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full(input_ids.shape[:1], input_ids.shape[1] >= 7)


class Collects(hf.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


@pytest.fixture
def model():
    return captured()[0]


@pytest.fixture
def module():
    return captured()[1].module()


@pytest.mark.parametrize("family", ["llama", "lfm2", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 2, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        {"logits_processor": [Bans()], "stopping_criteria": [StopsAtSeven()]},
        {"max_new_tokens": None, "max_length": MAX_LENGTH, "eos_token_id": None},
        {"max_new_tokens": 1, "use_cache": False},
    ],
    ids=lambda options: "-".join(options),
)
def test_arguments(family, options):
    model, s = captured(family)
    assert_generates_alike(s.module(), model, prompts(1, 5), **options)


def test_rows_that_end_at_different_times_are_padded(module, model):
    given = prompts(2, 6, padding=(2,))
    endless = model.generate(**given, max_new_tokens=12, eos_token_id=None)
    ends = [int(endless[0, 8]), int(endless[1, 12])]
    text = assert_generates_alike(module, model, given, eos_token_id=ends)
    assert text.shape[1] < endless.shape[1] and (text[:, -1] == 0).sum() == 1


def test_a_streamer_and_scores(module, model):
    streamers, options = (
        (Collects(), Collects()),
        {"return_dict_in_generate": True, "output_scores": True},
    )
    ours, theirs = (
        each.generate(prompts(1, 4)["input_ids"], max_new_tokens=5, streamer=streamer, **options)
        for each, streamer in zip((module, model), streamers, strict=True)
    )
    assert type(ours) is type(theirs) and streamers[0].seen == streamers[1].seen
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-4, atol=1e-4)


def test_each_call_starts_from_a_clean_cache(module, model):
    for buffer in module.cache.buffers():
        buffer.fill_(torch.nan if buffer.is_floating_point() else 1)
    assert_generates_alike(module, model, prompts(2, 4))


def test_threads_and_copies_do_not_share_a_text(module, model):
    expected = [
        model.generate(**prompts(2, 5, seed=n), max_new_tokens=9).tolist() for n in range(4)
    ]
    modules = [module, module, module, copy.deepcopy(module)]
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(
            lambda n: modules[n].generate(**prompts(2, 5, seed=n), max_new_tokens=9), range(4)
        )
    assert [text.tolist() for text in texts] == expected


def test_the_generation_config_is_the_modules_own(module, model):
    module.generation_config.max_new_tokens = 3
    assert module.generate(**prompts(1, 4)).shape == (1, 7)
    assert model.generation_config.max_new_tokens is None


def test_settings_that_json_lacks_come_through_a_file(tmp_path):
    model = small("llama", num_hidden_layers=1)
    model.generation_config.update(
        watermarking_config=hf.WatermarkingConfig(bias=5.0),
        compile_config=hf.CompileConfig(),
        sequence_bias={(0,): 1.0, (7, 7): -torch.inf, (7,): 4.0},
    )
    path = fxs.Surgery.for_generation(model, MAX_LENGTH).save(tmp_path / "m.pt2")
    assert_generates_alike(fxs.Surgery(path).module(), model, prompts(1, 4), logits_to_keep=1)
    model.generation_config.suppress_tokens = {5}
    with pytest.raises(fxs.CaptureError, match=r"suppress_tokens is \{5\}, which a file"):
        fxs.Surgery.for_generation(model, MAX_LENGTH)


def test_a_module_from_inference_mode_generates_outside_it():
    model, s = captured()
    with torch.inference_mode():
        module = s.module()
    assert_generates_alike(module, model, prompts(1, 4))


@pytest.mark.parametrize(
    ("given", "options", "says"),
    [
        (prompts(1, 30), {}, f"33 long, and the cache has max_length={MAX_LENGTH}"),
        (prompts(3, 4), {}, "batch=2. Capture the model with batch=3"),
        (prompts(2, 4), {"num_beams": 2}, "4 rows"),
        (prompts(1, 4), {"past_key_values": hf.DynamicCache()}, "past_key_values"),
        (prompts(1, 4), {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        (prompts(1, 4), {"output_attentions": True}, "output_attentions"),
        (prompts(1, 4), {"token_type_ids": torch.ones(1, 4)}, "token_type_ids is no option"),
        (prompts(1, 4), {"output_router_logits": True}, "output_router_logits is no option"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_runs(module, given, options, says):
    before = copy.deepcopy(module.cache.state_dict())
    with pytest.raises(fxs.SurgeryError, match=says):
        module.generate(**given, max_new_tokens=3, **options)
    torch.testing.assert_close(module.cache.state_dict(), before, rtol=0, atol=0)


def test_a_processor_may_not_overwrite_the_cache(module):
    with pytest.raises(fxs.SurgeryError, match="processor that calls the model"):
        module.generate(**prompts(1, 4), max_new_tokens=3, guidance_scale=2.0)


def test_a_module_without_a_cache_says_how_to_get_one():
    with pytest.raises(AttributeError, match="for_generation"):
        fxs.Surgery(torch.nn.ReLU().eval(), torch.ones(2)).module().generate(torch.ones(1, 1))
