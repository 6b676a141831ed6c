"""Writes go back in place where nothing can tell. Eager PyTorch is the judge."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxsurgery as fxs
from fxsurgery import ops, passes
from fxsurgery.runtime.lower import lower
from tests.support import assert_same

ROWS = 64


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("cache", torch.randn(2, ROWS, 8))
        self.register_buffer("other", torch.randn(2, ROWS, 8))

    def forward(self, x, at):
        self.step(self, x, at)
        return self.cache.sum(1) + self.other.sum(1)


def assign(tensor, index, values):
    tensor[index] = values


EVERY = slice(None)
IN_PLACE = {
    "row": lambda m, x, at: assign(m.cache, (0, 3), x),
    "slice": lambda m, x, at: assign(m.cache, (EVERY, slice(2, 5)), x),
    "index": lambda m, x, at: assign(m.cache, (EVERY, at), x),
    "index in a layer": lambda m, x, at: assign(m.cache[1], at, x),
    "index_copy": lambda m, x, at: m.cache.index_copy_(1, at, x.expand(2, 1, 8)),
    "index_add": lambda m, x, at: m.cache[0].index_add_(0, at, x[None]),
    "accumulate": lambda m, x, at: m.cache[:, 5].add_(x),
    "whole": lambda m, x, at: m.cache.mul_(0.5).add_(x),
    "flat": lambda m, x, at: assign(m.cache.view(-1, 8), at, x),
    "read between": lambda m, x, at: [
        assign(m.cache[i], at, x + m.cache[1 - i].mean(0)) for i in (0, 1, 0)
    ],
    "two buffers": lambda m, x, at: [
        assign(m.cache[0], at, x),
        assign(m.other[1], at, m.cache[0, 1]),
    ],
    "our operator": lambda m, x, at: ops.silu_and_mul(m.cache[1], x.repeat(2).expand(ROWS, 16)),
}
COPIED = {
    "transposed": lambda m, x, at: m.cache.transpose(0, 1).index_copy_(0, at, x.expand(1, 2, 8)),
    "shift": lambda m, x, at: assign(m.cache, (EVERY, slice(1, None)), m.cache[:, :-1].clone()),
    "own row": lambda m, x, at: assign(m.cache[0], at, m.cache[0, 2].clone()),
    "swap": lambda m, x, at: [old := m.cache.clone(), m.cache.copy_(m.other), m.other.copy_(old)],
    "old value": lambda m, x, at: [old := m.cache.clone(), m.cache.add_(x), m.other.add_(old)],
    "restored": lambda m, x, at: [
        old := m.cache.add_(x).clone(),
        m.cache.mul_(2),
        assign(m.cache, slice(0, 2), old),
    ],
    "roll": lambda m, x, at: m.cache.copy_(m.cache.roll(1, 1)),
    "rebound": lambda m, x, at: setattr(m, "cache", m.cache.flip(0) + x),
}


def calls(count=3):
    return [(torch.randn(8), torch.tensor([7 * index + 1])) for index in range(count)]


def assert_follows_eager(model, module):
    with torch.no_grad():
        for call in calls():
            assert_same(module(*call), model(*call), rtol=1e-5, atol=1e-4)
    assert_same(module.cache, model.cache, rtol=1e-5, atol=1e-4)


class Largest(TorchDispatchMode):
    """The most elements that any call allocates, or copies to other memory."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in args if torch.is_tensor(each)}
        copies = op is torch.ops.aten.copy_.default and args[0].data_ptr() != args[1].data_ptr()
        if torch.is_tensor(result) and (copies or result.untyped_storage().data_ptr() not in given):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("tidy", [False, True], ids=["captured", "tidied"])
@pytest.mark.parametrize("name", [*IN_PLACE, *COPIED])
def test_state_follows_eager(name, tidy):
    model = Stateful({**IN_PLACE, **COPIED}[name]).eval()
    s = fxs.Surgery(model, calls()[0])
    if tidy:  # It drops the clones, and the graph then reads old versions.
        s.apply(passes.cleanup)
    assert_follows_eager(model, s.module())


@pytest.mark.parametrize("name", [name for name in IN_PLACE if name != "our operator"])
def test_the_buffer_is_not_copied(name):
    program = fxs.Surgery(Stateful(IN_PLACE[name]).eval(), calls()[0]).program
    values = [value.clone() for value in program.flat_inputs()]
    with Largest() as largest:
        lower(program, program.device).in_place(*values)
    assert 0 < largest.elements < ROWS * 8


def test_our_operator_writes_to_the_buffer_itself():
    def step(m, x, at):
        ops.silu_and_mul(m.cache, x.repeat(2).expand(2, ROWS, 16))

    program = fxs.Surgery(model := Stateful(step).eval(), calls()[0]).program
    graph = lower(program, program.device).in_place.graph
    (call,) = graph.find_nodes(op="call_function", target=ops.silu_and_mul.overload)
    assert call.args[0].name == "b_cache"
    assert_follows_eager(model, fxs.Surgery(program).module())


@pytest.mark.parametrize("seed", range(12))
def test_random_runs_of_writes(seed):
    cases = {**IN_PLACE, **COPIED}
    chosen = random.Random(seed).choices([name for name in cases if name != "rebound"], k=4)
    model = Stateful(lambda *args: [cases[name](*args) for name in chosen]).eval()
    s = fxs.Surgery(model, calls()[0])
    s.apply(passes.cleanup) if seed % 2 else None
    assert_follows_eager(model, s.module())


def test_a_result_is_not_changed_by_the_next_call():
    class Returns(Stateful):
        def forward(self, x, at):
            self.cache[0, at] = x
            return self.cache[0]

    first, second = calls(2)
    module = fxs.Surgery(Returns(None).eval(), first).module()
    result = module(*first)
    kept = result.clone()
    module(*second)
    assert torch.equal(result, kept) and not torch.equal(module.cache[0], kept)


@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.t().contiguous().t()])
def test_an_input_is_written_whatever_its_layout(layout):
    def step(cache, x):
        cache[1] = x
        return cache.sum(0)

    cache, x = torch.randn(4, 8), torch.randn(8)
    given = layout(cache)
    assert_same(fxs.Surgery(step, (cache, x)).module()(given, x), step(cache, x))
    assert torch.equal(given, cache)


def test_gradients_flow_through_a_write_and_state_stays_a_leaf():
    model = Stateful(IN_PLACE["index"]).eval()
    (x, at), *_ = calls()
    module = fxs.Surgery(model, (x, at)).module()
    x.requires_grad_()
    first, _ = module(x, at), module(x, at)
    (expected,) = torch.autograd.grad(copy.deepcopy(model)(x, at).sum(), x)
    assert_same(torch.autograd.grad(first.sum(), x)[0], expected)
    assert not module.cache.requires_grad


def test_timing_starts_each_call_from_the_same_state():
    class Advances(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(2, 8))
            self.register_buffer("position", torch.zeros(1, dtype=torch.long))

        def forward(self, x):
            self.cache.index_copy_(0, self.position, x)
            self.position += 1
            return self.cache.sum()

    found = fxs.Surgery(Advances().eval(), torch.ones(1, 8)).profile()
    assert found.programs[0].node_ms["index_copy"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("form", [{}, {"cuda_graph": True}], ids=str)
@pytest.mark.parametrize("name", [*IN_PLACE, *COPIED])
def test_state_follows_eager_on_the_gpu(name, form):
    model = Stateful({**IN_PLACE, **COPIED}[name]).eval()
    module = fxs.Surgery(model, calls()[0]).module(**form).cuda()
    with torch.device("cuda"):
        assert_follows_eager(model.cuda(), module)
    with torch.no_grad():  # Outside the mode above, which takes the traceable path.
        for call in calls():
            call = [each.cuda() for each in call]
            assert_same(module(*call), model(*call), rtol=1e-5, atol=1e-4)
