import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery.verify.verification import verify
from tests.cases import CASES
from tests.support import family_surgery
from tests.verify.pipelines import apply_each_pass_alone, apply_every_pass

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
WITHOUT_EVIDENCE = {"zero_size_batch", "sdpa_dropout"}


@DTYPES
@pytest.mark.parametrize("name", CASES)
def test_each_pass_on_the_cases(name, dtype):
    def converted(x):
        return x.to(dtype) if x.is_floating_point() and x.dim() else x

    module, inputs = CASES[name].build()
    inputs = pytree.tree_map(converted, inputs)
    s = fxs.Surgery(module.to(dtype), inputs, dynamic_shapes=CASES[name].dynamic_shapes)
    for _ in apply_each_pass_alone(s):
        verify(s.original, s.steps).raise_if_failed(strict=name not in WITHOUT_EVIDENCE)


@DTYPES
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert", "ViT", "T5"])
def test_every_pass_on_a_model(family, dtype):
    s = apply_every_pass(family_surgery(family, dtype))
    report = verify(s.original, s.steps)
    report.raise_if_failed(strict=True)
    assert len(report.verdicts) == sum(len(step.sites) for step in s.steps) > 10
    notes = [note for verdict in report.verdicts for note in verdict.notes]
    if pytorchs_attention_drops_nan():  # Then it is no false alarm to say so.
        notes = [note for note in notes if not re.match("attention.* an input holds NaN", note)]
    assert not notes


def pytorchs_attention_drops_nan():
    """It does on a CPU whose vectors hold more floats than these models have keys."""
    keys = torch.ones(1, 1, 12, 16)
    return not F.scaled_dot_product_attention(keys * torch.nan, keys, keys).isnan().any()
