"""What other libraries put around a model."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import assert_same, count, family_surgery, hugging_face


class Sample(OrderedDict):
    """Registered as diffusers registers its outputs: without keys."""


pytree.register_pytree_node(
    Sample,
    lambda sample: (list(sample.values()), list(sample)),
    lambda values, keys: Sample(zip(keys, values, strict=True)),
)


def test_an_output_class_without_keys(tmp_path):
    x = torch.randn(2, 8)
    s = fxs.Surgery(lambda x: Sample(sample=x.sin().exp(), rest=(x.cos(),)), (x,))
    s.replace("exp", lambda y: torch.e**y)
    s.verify().raise_if_failed(strict=True)
    assert_same(s.module()(x)["sample"], x.sin().exp())
    assert_same(fxs.Surgery(s.save(tmp_path / "m.pt2")).module()(x).sample, x.sin().exp())


def test_a_decoder_inside_a_wrapper():
    class Scorer(nn.Module):
        def __init__(self, decoder):
            super().__init__()
            self.decoder = decoder

        def forward(self, ids):
            return self.decoder.forward(ids)  # As peft calls it, past any hook.

    decoder, (ids,), _ = hugging_face("Llama", layers=1)
    model = Scorer(decoder).eval()
    assert_same(fxs.Surgery(model, (ids,)).module()(ids).logits, model(ids).logits)
    assert model(ids).past_key_values is not None


class Attending(nn.Module):
    def __init__(self, results):
        super().__init__()
        self.attention, self.results = nn.MultiheadAttention(32, 2, batch_first=True), results

    def forward(self, x, padding):
        return self.attention(x, x, x, key_padding_mask=padding)[: self.results]


@pytest.mark.parametrize("padding", [None, torch.arange(6) >= torch.tensor([[6], [4]])])
def test_multihead_attention_fuses_if_its_weights_are_unused(padding):
    model, args = Attending(results=1).eval(), (torch.randn(2, 6, 32), padding)
    s = fxs.Surgery(model, args)
    released = passes.fuse_sdpa.with_rules("attention_to_sdpa", "attention_variant_to_sdpa")
    assert not s.find(released)
    assert len(s.apply(passes.fuse_sdpa).matches) == 1
    assert not count(s, "softmax")
    s.verify().raise_if_failed(strict=True)
    assert_same(s.module()(*args), model(*args))
    assert not fxs.Surgery(Attending(results=2).eval(), args).find(passes.fuse_sdpa)


def test_an_input_that_was_none_is_not_ignored():
    x = torch.randn(3)
    module = fxs.Surgery(lambda x, mask: x + 1 if mask is None else x * mask, (x, None)).module()
    with pytest.raises(fxs.SurgeryError, match="'mask' was None"):
        module(x, x)


def test_a_foreign_pass_that_returns_a_pair():
    s = fxs.Surgery(torch.sin, (torch.randn(3),))
    with pytest.raises(fxs.RewriteError, match=r"returned a tuple.*PassResult\(graph_module"):
        s.apply(lambda graph_module: (graph_module, True))


def test_a_view_of_half_precision_attention_lowers_to_edge():
    pytest.importorskip("executorch.exir")
    s = family_surgery("GPT2", torch.bfloat16)
    assert fxs.compare(s, fxs.Surgery(s.to_edge())).ok
