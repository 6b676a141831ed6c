import itertools

import torch
from torch import nn

from tests.generation.models import small

EXPERTS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
EXPERTS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}


def token_batches(count=4, shape=(2, 12), seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 96, shape, generator=generator) for _ in range(count)]


def correlated(count, rows, width, seed=1):
    """Batches with a few strong directions, as activations have."""
    torch.manual_seed(0)
    mixing = torch.randn(width, width) * torch.logspace(0, -2, width)[:, None]
    torch.manual_seed(seed)
    return [torch.randn(rows, width) @ mixing for _ in range(count)]


def mlp(*widths):
    torch.manual_seed(0)
    pairs = itertools.pairwise(widths)
    layers = [each for pair in pairs for each in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1]).eval()


def mixture(family="mixtral", way="grouped_mm", dtype=torch.float32, **options):
    options = EXPERTS | {"num_local_experts": 4} | options
    return small(family, dtype, **options, experts_implementation=way)


def weight_bytes(s):
    return s.summary().total.weight_bytes
