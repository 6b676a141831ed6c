import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from tests.support import assert_same, count

OP = "fxsurgery.linear_epilogue"


def last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def applied(function, *inputs, **options):
    s = fxs.Surgery(function, inputs, **options)
    step = s.apply(passes.fuse_epilogue(patches=True))
    found, expected = s.module()(*inputs), function(*inputs)
    assert_same(found, expected, rtol=1e-4, atol=1e-4)
    assert s.verify().ok
    return s, step


def operations(s):
    (node,) = s.select(OP)
    steps = nodes.arguments(node)["epilogue"].split("; ")[1:-1]
    return " ".join(step.split(" = ")[1].partition("(")[0] for step in steps)


# As many channels as rows and columns, so that sizes cannot tell the axes apart.
TAILS = {
    "add relu": (lambda y, z: (y + z).relu(), last(2, 6, 6, 6)),
    "mul clamp": (lambda y, z: F.relu6(y * z), torch.randn(6, 1, 1)),
    "silu mul": (lambda y, z: y * y.sigmoid() * z, torch.randn(())),
    "relu": (lambda y, z: y.relu() * z, torch.randn(6)),  # Along the width.
    "tanh": (lambda y, z: y.tanh() + z, torch.randn(2, 6, 6, 6)),  # In another layout.
    "exp": (lambda y, z: (y := y.exp()) * y.mean((2, 3), keepdim=True) + z, last(2, 6, 6, 6)),
    "neg": (lambda y, z: ((y := -y).relu(), y + z), last(2, 6, 6, 6)),
    "abs": (lambda y, z: (y.abs() > 0.5) * z, last(2, 6, 6, 6)),
}


@pytest.mark.parametrize("name", TAILS)
def test_it_takes_what_it_can_read_in_place(name):
    tail, other = TAILS[name]
    inputs = last(2, 6, 6, 6), torch.randn(6, 6, 1, 1) / 3, other
    s, _ = applied(lambda x, w, z: tail(F.conv2d(x, w), z), *inputs)
    assert operations(s) == name and not count(s, "conv2d")


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv3d])
def test_other_ranks_and_a_dynamic_batch(convolve):
    sizes = [5] * (1 if convolve is F.conv1d else 3)
    inputs = last(3, 4, *sizes), torch.randn(8, 4, *[1] * len(sizes)), torch.randn(8)
    dynamic = {"x": {0: torch.export.Dim("batch", max=16)}, "w": None, "b": None}
    s, _ = applied(lambda x, w, b: convolve(x, w, b), *inputs, dynamic_shapes=dynamic)
    assert operations(s) == "add"


@pytest.mark.parametrize(
    "convolve",
    [
        lambda x, w: F.conv2d(x, w.repeat(1, 1, 2, 2), stride=2, dilation=2),
        lambda x, w: F.conv2d(x, w.repeat(1, 1, 2, 2), stride=(2, 1)),
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda x, w: F.conv2d(x, w[:, :3], groups=2),
        lambda x, w: F.conv2d(x[0], w),
        lambda x, w: F.conv2d(x, w.repeat(1, 1, 1, 2)),
        lambda x, w: torch.convolution(x, w, None, [1], [0], [1], True, [0], 1),
    ],
)
def test_other_convolutions_stay(convolve):
    s, _ = applied(lambda x, w: convolve(x, w).relu(), last(2, 6, 6, 6), torch.randn(6, 6, 1, 1))
    assert not count(s, OP)


@pytest.mark.parametrize("order", [last, torch.randn], ids=["last", "first"])
@pytest.mark.parametrize(
    ("sizes", "strides"), [((3, 3), 3), ((2, 1), (3, 2)), ((4,), 4), ((2, 3, 3), (2, 3, 4))]
)
def test_patches_with_a_rest_that_no_patch_reaches(order, sizes, strides):
    convolve = getattr(F, f"conv{len(sizes)}d")
    inputs = order(2, 3, *[11] * len(sizes)), order(8, 3, *sizes), torch.randn(8)
    s, _ = applied(lambda x, w, b: convolve(x, w, b, strides).relu().flatten(1), *inputs)
    assert operations(s) == "add relu"


def test_patches_are_taken_on_request_and_replay_and_ship(tmp_path):
    model, x = torch.nn.Conv2d(3, 8, 4, 4).eval(), torch.randn(2, 3, 8, 8)
    s, other = fxs.Surgery(model, x), fxs.Surgery(model, x)
    assert not s.find(passes.fuse_epilogue)
    s.apply(passes.fuse_epilogue(patches=True).with_rules("patch_epilogue"))
    other.replay(fxs.Recipe.from_json(s.recipe.to_json()))
    assert count(other, OP) == 1
    assert_same(fxs.Surgery(other.save(tmp_path / "m.pt2")).module()(x), model(x))


def test_a_strided_shortcut_with_a_dynamic_batch():
    inputs = last(2, 6, 7, 9), torch.randn(8, 6, 1, 1), torch.randn(8)
    dynamic = {"x": {0: torch.export.Dim.DYNAMIC}, "w": None, "b": None}
    s, _ = applied(lambda x, w, b: F.conv2d(x, w, b, 2), *inputs, dynamic_shapes=dynamic)
    x = last(5, 6, 7, 9)
    assert operations(s) == "add"
    assert_same(s.module()(x, *inputs[1:]), F.conv2d(x, *inputs[1:], 2), rtol=1e-4, atol=1e-4)


def test_channels_first_is_refused():
    inputs = torch.randn(2, 6, 5, 5), torch.randn(6, 6, 1, 1)
    _, step = applied(lambda x, w: F.conv2d(x, w).relu(), *inputs)
    assert "not channels-last" in step.refusals[0].reason


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "config", "fused"),
    [
        ("resnet", {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 2]}, 8),
        ("mobilenet_v1", {"depth_multiplier": 0.25}, 13),
    ],
)
def test_real_families(family, config, fused, device):
    model = hf.AutoModel.from_config(
        hf.AutoConfig.for_model(family, **config, initializer_range=0.2)
    )
    model = model.to(device, torch.bfloat16, memory_format=torch.channels_last).eval()
    s = fxs.Surgery(model, last(2, 3, 64, 64).to(device, torch.bfloat16))
    for each in (passes.fold_batch_norm, passes.fuse_epilogue):
        s.apply(each)
    assert count(s, OP) == fused
    s.verify().raise_if_failed()
