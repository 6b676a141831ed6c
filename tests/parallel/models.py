"""Small blocks, each with one thing that a split must get right."""

import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import collectives
from fxsurgery.ir.interpreter import Interpreter
from fxsurgery.parallel import job
from fxsurgery.parallel.joining import Joined
from fxsurgery.parallel.weights import by_key

WIDTH = 24


class Attention(nn.Module):
    """With one projection for queries, keys and values, and a slope for each head."""

    def __init__(self, heads, key_heads, spelling="repeat", size=4):
        super().__init__()
        self.counts, self.spelling, self.size = (heads, key_heads, key_heads), spelling, size
        self.qkv = nn.Linear(WIDTH, sum(self.counts) * size)
        self.out = nn.Linear(heads * size, WIDTH)
        self.register_buffer("slopes", torch.rand(heads, 1, 1))

    def forward(self, x):
        parts = self.qkv(x).split([count * self.size for count in self.counts], -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        bias, times = (
            self.slopes * torch.arange(x.shape[1], device=x.device),
            self.counts[0] // self.counts[1],
        )
        if self.spelling == "gqa":
            mixed = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
        elif self.spelling == "repeat":
            k, v = (each.repeat_interleave(times, 1) for each in (k, v))
            mixed = (q @ k.mT + bias).softmax(-1) @ v
        else:
            k, v = (each[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2) for each in (k, v))
            mixed = torch.einsum("bhqk,bhkd->bhqd", (q @ k.mT + bias).softmax(-1), v)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Two layers with any function between them."""

    def __init__(self, between=F.gelu, hidden=WIDTH * 2, features=None):
        super().__init__()
        self.between = between
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(features or hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.between(self.up(x)))


def example():
    return torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(1))


def split(model, ranks=2):
    s = fxs.Surgery(model.eval(), (example(),))
    s.apply(passes.tensor_parallel(ranks=ranks))
    return s


def collectives_in(program):
    kinds = map(collectives.kind_of, program.names)
    return [kind for kind in kinds if kind not in ("", "wait_tensor")]


def share(bundle, rank, ranks):
    s = fxs.Surgery(bundle)
    with job.playing(rank):
        s.apply(passes.tensor_parallel(ranks=ranks))
    return s


def run_on_all_ranks(s, ranks):
    """The results of the first entry, without the cost of ``verify``."""
    whole = s.steps[0].ends[0]
    programs = [share(whole, rank, ranks).program for rank in range(ranks)]
    program = Joined(programs, by_key(whole)).program
    with torch.no_grad():
        return Interpreter().run(program.graph_module, program.flat_inputs())
