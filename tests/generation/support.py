import functools

import torch

import fxsurgery as fxs
from fxsurgery import passes
from tests.generation.models import small

MAX_LENGTH = 32
LOSSLESS = [
    each for name, each in passes.BUILTIN.items() if not name.startswith(("quantize", "decompose"))
]


@functools.cache
def _captured(family):
    model = small(family)
    return model, fxs.Surgery.for_generation(model, MAX_LENGTH, batch=2).entries


def captured(family="llama"):
    """A model, and a fresh history on it. It is captured once in each process."""
    model, entries = _captured(family)
    return model, fxs.Surgery(entries)


def assert_generates_alike(module, model, given, **options):
    results = []
    for each in (module, model):
        torch.manual_seed(3)
        results.append(each.generate(**given, **{"max_new_tokens": 12, **options}))
    assert results[0].tolist() == results[1].tolist()
    return results[0]


def number_tokenizer():
    """Each token is its own number."""
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "3"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def negated_head(s):
    """A wrong step, which leaves the first new token alone."""
    s.insert_after(s.select("linear", entry="decode")[-1], lambda logits: -logits)
