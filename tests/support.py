"""Models, rules and comparisons that many tests use."""

import functools
import io

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery.ir import nodes
from tests.cases import CASES

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 96,
}
_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def hugging_face(family, dtype=torch.float32, layers=2, **options):
    """A small model with random weights, and ``(args, kwargs)`` for it."""
    import transformers as hf

    torch.manual_seed(0)
    ids = torch.randint(3, 96, (2, 12))
    inputs = (ids,), {}
    if family in ("Llama", "Qwen3", "Gemma", "Mistral"):
        config = getattr(hf, f"{family}Config")(num_hidden_layers=layers, **_DECODER, **options)
        model = getattr(hf, f"{family}ForCausalLM")(config)
    elif family == "GPT2":
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": layers, "vocab_size": 96}
        model = hf.GPT2LMHeadModel(
            hf.GPT2Config(bos_token_id=1, eos_token_id=2, **sizes, **options)
        )
    elif family == "Bert":
        config = hf.BertConfig(num_hidden_layers=layers, vocab_size=96, **_ENCODER, **options)
        model = hf.BertModel(config)
    elif family == "ViT":
        sizes = {"num_hidden_layers": layers, "image_size": 16, "patch_size": 4}
        model = hf.ViTModel(hf.ViTConfig(**sizes, **_ENCODER, **options))
        inputs = (torch.randn(2, 3, 16, 16).to(dtype),), {}
    else:
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "vocab_size": 96}
        model = hf.T5ForConditionalGeneration(hf.T5Config(num_layers=layers, **sizes, **options))
        inputs = (ids,), {"decoder_input_ids": ids[:, :7]}
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Gains of one and biases of zero would hide mistakes.
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype).eval(), *inputs


@functools.cache
def _captured_family(family, dtype):
    return fxs.Surgery(*hugging_face(family, dtype)).program


@functools.cache
def _captured_case(name):
    module, inputs = CASES[name].build()
    return fxs.Surgery(module, inputs, dynamic_shapes=CASES[name].dynamic_shapes).program


def family_surgery(family, dtype=torch.float32):
    """A fresh history on a two-layer model that is captured once per process."""
    return fxs.Surgery(_captured_family(family, dtype))


def case_surgery(name):
    return fxs.Surgery(_captured_case(name))


def count(s, op):
    """How many nodes call ``op``, named like ``linear`` or ``fxsurgery.attention``."""
    return sum(nodes.op_name(node) == op for node in s.program.nodes.values())


def reloaded(s):
    """The current program as a module, after a trip through a ``.pt2`` archive."""
    archive = io.BytesIO()
    torch.export.save(s.exported(), archive)
    archive.seek(0)
    return torch.export.load(archive).module()


def assert_same(actual, expected, **tolerances):
    """Compare nested outputs, FP8 and NaN included."""

    def leaves(outputs):
        found = pytree.tree_leaves(outputs)
        return [
            leaf.float() if isinstance(leaf, torch.Tensor) and leaf.dtype.itemsize == 1 else leaf
            for leaf in found
        ]

    torch.testing.assert_close(leaves(actual), leaves(expected), equal_nan=True, **tolerances)


def rms(x, weight, eps: float):
    h = x.to(torch.float32)
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@fxs.rule(pattern=rms)
def use_rms_norm(x, weight, eps: float):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@fxs.rule(pattern=lambda a, b: F.silu(a) * b)
def spell_swiglu(a, b):
    return a * torch.sigmoid(a) * b
