"""Random programs with views, writes, shared values and dynamic sizes, under awkward rules."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.interpreter import Interpreter
from tests.support import assert_same, reloaded, spell_swiglu

WIDTH = 6


def _written_through_a_view(a, b, model):
    copy = a.clone()
    activated = F.silu(copy)
    copy[:, :2].mul_(0.5)
    return activated * b + copy


def _written_to_the_buffer(a, b, model):
    model.total.add_(a.mean(0))
    return b + model.total


def _sum_read_early(a, b, model):
    total = a + b
    early = total.cos()
    return total * (a - early).tanh() + total * b.tanh()


PURE = [
    lambda a, b, model: F.silu(a) * b,
    lambda a, b, model: b * F.silu(a.float()),
    lambda a, b, model: a + b,
    lambda a, b, model: a - b,
    lambda a, b, model: a * 1,
    lambda a, b, model: -(-a),  # noqa: B002
    lambda a, b, model: a.tanh(),
    lambda a, b, model: a.tanh().tanh(),
    lambda a, b, model: a.reshape(-1).cos().view(-1, WIDTH),
    lambda a, b, model: a.t().contiguous().t(),
    lambda a, b, model: a[:, :1].expand(-1, WIDTH),
    lambda a, b, model: torch.cat(a.chunk(2, -1)[::-1], -1),
    lambda a, b, model: model.linear(a),
    lambda a, b, model: (a + b).relu_(),
    _sum_read_early,
]
WRITING = [_written_through_a_view, _written_to_the_buffer]


class RandomModel(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))
        choices = PURE + WRITING * 2 * (chance.random() < 0.4)
        self.plan = [
            (chance.choice(choices), chance.randrange(max(0, n - 3), n), chance.randrange(n))
            for n in range(2, 14)
        ]
        self.returned = [13, 12, *chance.choices(range(14), k=2)]

    def forward(self, x, y):
        values = [x, y]
        for operation, a, b in self.plan:
            values.append(operation(values[a], values[b], self))
        return [values[index] for index in self.returned]


def _column_major(x):
    return x.t().clone(memory_format=torch.contiguous_format).t()


def _sum_and_product(a, b, c):
    total = a + b
    return total, total * c


def _negated_in_place(a, b):
    result = b.clone()
    result[:, :].neg_()
    return result + a


RULES = [
    spell_swiglu,
    fxs.rule(pattern=lambda a, b: F.silu(a) * b, exclusive=False)(spell_swiglu.function),
    fxs.rule(pattern=lambda x: x * 1)(lambda x: x),
    fxs.rule(pattern=lambda x: x.neg().neg())(lambda x: x),
    fxs.rule(pattern=lambda x: x.tanh())(lambda x: _column_major(x).tanh()),
    fxs.rule(pattern=lambda x: x.tanh().tanh())(
        lambda x: torch.cat([x, x], 1).tanh().tanh()[:, WIDTH:]
    ),
    fxs.rule(pattern=lambda a, b: a - b)(_negated_in_place),
    fxs.rule(pattern=_sum_and_product)(lambda a, b, c: (a + b + 0 * c, a * c + b * c)),
    fxs.rule(pattern=lambda x, w, b: F.linear(x, w, b))(
        lambda x, w, b: x @ fxs.precomputed(w.T) + b
    ),
]


class MetadataChecker(Interpreter):
    def observe(self, node, values):
        if nodes.is_tensor(node):
            fake, real = nodes.value_of(node), values[node]
            assert (fake.dtype, fake.dim()) == (real.dtype, real.dim()), node
            if all(isinstance(size, int) for size in (*fake.shape, *fake.stride())):
                assert (fake.shape, nodes.layout_of(fake)) == (real.shape, nodes.layout_of(real)), (
                    node
                )


@pytest.mark.parametrize("seed", range(16))
def test_rewritten_random_graphs_stay_right_and_save(seed):
    chance = random.Random(seed)
    model, rows = RandomModel(chance).eval(), Dim("rows", min=2, max=32)
    dynamic = ({0: rows}, {0: rows}) if seed % 2 else None
    s = fxs.Surgery(model, tuple(torch.randn(2, 4, WIDTH)), dynamic_shapes=dynamic)
    for _ in range(6):
        s.apply(chance.sample(RULES, k=3))
        for _, nested in graphs.nested_graphs(s.program.graph_module):
            nested.graph.lint()
    assert sum(len(step.matches) for step in s.steps) > 0
    MetadataChecker().run(s.program.graph_module, s.program.flat_inputs())

    inputs = tuple(torch.randn(9 if dynamic else 4, WIDTH) for _ in range(2))
    live, loaded = s.module(), reloaded(s)
    for _ in range(2):
        expected = model(*inputs)
        for module in (live, loaded):
            actual = module(*inputs)
            assert_same([actual, module.total], [expected, model.total], rtol=1e-4, atol=1e-4)
            for new, old in zip(actual, expected, strict=True):
                if any(new.data_ptr() == given.data_ptr() for given in inputs):
                    assert new.data_ptr() == old.data_ptr()
