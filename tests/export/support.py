"""Programs that several formats are tested on."""

import functools
import itertools

import torch

import fxsurgery as fxs
from fxsurgery import passes
from tests.ops.test_definitions import Calls, examples, tensors_of
from tests.support import hugging_face


@torch.library.custom_op("export_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(lambda x: torch.empty_like(x))


def with_a_foreign_op():
    return fxs.Surgery(lambda x: twice(x).sin(), (torch.randn(3),))


def with_a_users_kernel():
    @fxs.triton_kernel(torch.ops.aten.tanh.default)
    def export_tanh(x):
        return x.data_ptr()  # As a launch without wrap_triton does.

    s = fxs.Surgery(lambda x: x.tanh() + 1, (torch.randn(3),))
    s.apply(export_tanh.rule)
    export_tanh.remove()
    return s


EPILOGUE = "v1; t0 = add(acc, row0); t1 = gelu(t0); t2 = add(t1, tile1); return f32 t2"


class EveryOp(Calls):
    def __init__(self):
        super().__init__({name: getattr(fxs.ops, name) for name in examples()})

    def forward(self, tensors):
        x, weight, *inputs = tensors["fused"]
        fused = fxs.ops.linear_epilogue(x, weight, inputs, EPILOGUE)
        return {**super().forward(tensors), "linear_epilogue": fused}


def calling_every_op():
    """A module that calls each of our operators, and its arguments."""
    tensors = tensors_of(examples(batch=1, length=2))
    tensors["fused"] = [torch.randn(shape) for shape in [(2, 8), (4, 8), (4,), (2, 4)]]
    return EveryOp().eval(), (tensors,)


@functools.cache
def _rewritten(family):
    model, inputs, _ = hugging_face(family, layers=1)
    s = fxs.Surgery(model, inputs)
    for each in (passes.fuse_rope, passes.fuse_rms_norm, passes.merge_linears):
        s.apply(each)
    assert s.apply(passes.replace_with_triton).sites
    return s.program, inputs, model(*inputs)


def rewritten(family):
    """A history on a small model that calls our operators, its inputs, and eager's outputs."""
    program, inputs, expected = _rewritten(family)
    return fxs.Surgery(program), inputs, expected


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Shifting(torch.nn.Module):
    """Each buffer takes the old value of another, so the order of the writes matters."""

    def __init__(self, order):
        super().__init__()
        self.order = order
        for index, name in enumerate("abc"):
            self.register_buffer(name, torch.full((4,), float(index)))

    def forward(self, x):
        y = x + 2 * self.a + 3 * self.b + 5 * self.c
        for target, source in itertools.pairwise([*map(self.get_buffer, self.order), x]):
            target.copy_(source)
        return y


class Appending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(3))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        self.rows.index_copy_(0, self.position.view(1), x)
        self.position.add_(1)
        return self.rows.clone()


def assert_appends(call):
    results = [call(torch.tensor([each])) for each in (1.0, 2.0, 3.0)]
    assert torch.stack(results).tolist() == [[1, 0, 0], [1, 2, 0], [1, 2, 3]]
