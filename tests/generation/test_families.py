"""Greedy tokens are the model's own, before and after every pass that is not lossy."""

import pytest
import torch
import transformers as hf

import fxsurgery as fxs
from tests.generation.models import DECODERS, ENCODER_DECODERS, WINDOW, prompts
from tests.generation.support import LOSSLESS, assert_generates_alike, captured

FAMILIES = [*DECODERS, *ENCODER_DECODERS]


def check(s, model, *requests, **options):
    for _ in ("as captured", "after the passes"):
        module = s.module()
        texts = [assert_generates_alike(module, model, given, **options) for given in requests]
        for each in LOSSLESS if not s.steps else ():
            s.apply(each)
    return texts


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_other_prompts_and_a_run_past_the_window(family):
    model, s = captured(family)
    requests = [prompts(2, 9, padding=(3,)), prompts(1, 3 * WINDOW, seed=1), prompts(2, 1, seed=2)]
    texts = check(s, model, *requests)
    assert max(len(set(text[0, -12:].tolist())) for text in texts) > 2  # Or little would be shown.
    assert s.select("fxsurgery.decode_linear", entry="decode")
    appends = s.select("fxsurgery.append_and_attend", entry="decode")
    assert appends and all(node.kwargs["last"] is not None for node in appends)


@pytest.mark.hub
def test_real_gpt2():
    name = "openai-community/gpt2"  # The notebook on generation checks SmolLM2.
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [["The capital of France is", "Once upon a time, in a small village, there"], ["1, 2,"]]
    requests = [tokenizer(each, return_tensors="pt", padding=True) for each in texts]
    check(fxs.Surgery.for_generation(model, max_length=32, batch=2), model, *requests)


@pytest.mark.hub
def test_real_whisper():
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    extractor = hf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    time = torch.arange(32000) / 16000
    sounds = [(time * time * 900).sin().numpy(), ((time * 2000).sin() * (time * 20).sin()).numpy()]
    features = extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    requests = [{"input_features": features}, {"input_features": features[1:], "language": "fr"}]
    s = fxs.Surgery.for_generation(model, max_length=32, batch=2)
    assert list(s.entries) == ["encode", "prefill", "decode"]
    assert all(text.numel() for text in check(s, model, *requests))
