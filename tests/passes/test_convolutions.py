import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from tests.support import assert_same, count

OP, WINDOWS = "fxsurgery.linear_epilogue", "fxsurgery.conv_epilogue"


def last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def applied(function, *inputs, convolutions=True, **options):
    s = fxs.Surgery(function, inputs, **options)
    step = s.apply(passes.fuse_epilogue(convolutions=convolutions))
    found, expected = s.module()(*inputs), function(*inputs)
    assert_same(found, expected, rtol=1e-4, atol=1e-4)
    assert s.verify().ok
    return s, step


def operations(s, op=OP):
    (node,) = s.select(op)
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
    s, _ = applied(lambda x, w, z: tail(F.conv2d(x, w), z), *inputs, convolutions=False)
    assert operations(s) == name and not count(s, "conv2d")


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv3d])
def test_other_ranks_and_a_dynamic_batch(convolve):
    sizes = [5] * (1 if convolve is F.conv1d else 3)
    inputs = last(3, 4, *sizes), torch.randn(8, 4, *[1] * len(sizes)), torch.randn(8)
    dynamic = {"x": {0: torch.export.Dim("batch", max=16)}, "w": None, "b": None}
    s, _ = applied(lambda x, w, b: convolve(x, w, b), *inputs, dynamic_shapes=dynamic)
    assert operations(s) == "add"


# Each with the shape of its weight, and the calls of pad that stay.
OVERLAPPING = {
    "dilated": (lambda x, w: F.conv2d(x, w, stride=2, dilation=(2, 1)), (4, 32, 2, 2), 0),
    "padded point": (lambda x, w: F.conv2d(x, w, padding=(1, 0)), (4, 32, 1, 1), 0),
    "odd patch": (lambda x, w: F.conv2d(x[:, :3], w, stride=2), (4, 3, 2, 2), 0),
    "grouped": (lambda x, w: F.conv2d(x, w, groups=2), (6, 16, 3, 2), 0),
    "same": (lambda x, w: F.conv2d(x, w, None, 1, "same", (1, 3), 32), (32, 1, 4, 2), 0),
    "zeros": (lambda x, w: F.conv2d(F.pad(x, (1, 2, 3, 0)), w, None, 2, 1), (4, 32, 3, 3), 0),
    "causal": (lambda x, w: F.conv1d(F.pad(x[:, :, 0], (3, 0)), w, groups=32), (32, 1, 4), 0),
    "ones": (lambda x, w: F.conv2d(F.pad(x, (1, 1), value=1.0), w), (4, 32, 3, 3), 1),
    "mirrored": (lambda x, w: F.conv2d(F.pad(x, (1,) * 4, "reflect"), w), (4, 32, 3, 3), 1),
    "cropped": (lambda x, w: F.conv2d(F.pad(x, (-1, 1)), w), (4, 32, 3, 3), 1),
    "channels": (lambda x, w: F.conv2d(F.pad(x, (0, 1, 0, 0, 1, 0)), w), (4, 33, 3, 3), 1),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_windows_that_overlap(name):
    convolve, shape, pads = OVERLAPPING[name]
    inputs = torch.randn(2, 32, 6, 7), torch.randn(shape) / 8
    s, _ = applied(lambda x, w: convolve(x, w).relu(), *inputs)
    assert (operations(s, WINDOWS), count(s, "pad")) == ("relu", pads)


@pytest.mark.parametrize(
    ("convolve", "why"),
    [
        (lambda x, w: F.conv2d(x, w[:, :3], groups=2), "groups have 3 channels"),
        (lambda x, w: F.conv3d(x[..., None], w[..., None]), "three dimensions"),
        (lambda x, w: F.conv2d(x.double(), w.double()), "float64"),
        (lambda x, w: F.conv2d(x[0], w), None),
        (lambda x, w: torch.convolution(x, w, None, [1], [0], [1], True, [0], 1), None),
    ],
)
def test_other_convolutions_stay(convolve, why):
    _, step = applied(lambda x, w: convolve(x, w).relu(), last(2, 6, 6, 6), torch.randn(6, 6, 3, 3))
    assert not step.matches and (why is None or why in step.refusals[0].reason)


def flops_at(s, size):
    flops = s.summary().total.flops
    return flops.subs(dict.fromkeys(flops.free_symbols, size))


@pytest.mark.parametrize(
    ("tail", "taken"),
    [
        (lambda y: F.gelu(y.relu().flatten(2).transpose(1, 2)) * 2, "relu gelu mul"),
        (lambda y: F.silu(y[..., :-1]).view(-1), "silu"),
        (lambda y: (z := y.relu().flatten(2)).tanh() * z, "relu tanh mul"),
        (lambda y: ((z := y.relu().flatten(2)).tanh(), z), "relu"),
        (lambda y: y.relu().mT.tanh() + torch.arange(6), "relu tanh"),
        (lambda y: y.relu().mT * torch.arange(6.0)[:, None, None], "relu"),
    ],
)
def test_what_reads_nothing_else_is_taken_from_behind_views(tail, taken):
    inputs = torch.randn(2, 6, 6, 6), torch.randn(6, 6, 3, 3) / 7
    s, _ = applied(lambda x, w: tail(F.conv2d(x, w, padding=1)), *inputs)
    assert operations(s, WINDOWS) == taken


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Conv2d(8, 8, 3, 2, 1)
        self.depthwise = torch.nn.Conv2d(8, 8, 5, 2, 2, groups=8)

    def forward(self, x):
        return (self.dense(x).relu() + F.gelu(self.depthwise(x))).flatten(2)


@pytest.mark.parametrize("name", ["m.pt2", "m.py", "m.onnx"])
def test_two_branches_at_any_size_and_in_a_file(name, tmp_path):
    if name == "m.onnx":
        pytest.importorskip("onnxruntime")
    model, sizes = Branches().eval(), dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    s = fxs.Surgery(model, torch.randn(2, 8, 9, 12), dynamic_shapes=(sizes,))
    flops = flops_at(s, 7)
    s.apply(passes.fuse_epilogue(convolutions=True))
    assert [count(s, each) for each in (WINDOWS, "add", "conv2d")] == [2, 0, 0]
    assert flops_at(s, 7) == flops == 7 * 4 * 4 * 2 * 8 * (9 * 8 + 25)
    s.save(tmp_path / name, check=True)
    assert_same(s.module()(x := torch.randn(3, 8, 14, 5)), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("order", [last, torch.randn], ids=["last", "first"])
@pytest.mark.parametrize(
    ("sizes", "strides"), [((3, 3), 3), ((2, 1), (3, 2)), ((4,), 4), ((2, 3, 3), (2, 3, 4))]
)
def test_patches_with_a_rest_that_no_patch_reaches(order, sizes, strides):
    convolve = getattr(F, f"conv{len(sizes)}d")
    inputs = order(2, 8, *[11] * len(sizes)), order(8, 8, *sizes), torch.randn(8)
    s, _ = applied(lambda x, w, b: convolve(x, w, b, strides).relu().flatten(1), *inputs)
    assert operations(s) == "add relu"


def test_patches_are_taken_on_request_and_replay_and_ship(tmp_path):
    model, x = torch.nn.Conv2d(3, 8, 4, 4).eval(), torch.randn(2, 3, 8, 8)
    s, other = fxs.Surgery(model, x), fxs.Surgery(model, x)
    assert not s.find(passes.fuse_epilogue)
    s.apply(passes.fuse_epilogue(convolutions=True).with_rules("patch_epilogue"))
    other.replay(fxs.Recipe.from_json(s.recipe.to_json()))
    assert count(other, OP) == 1
    assert_same(fxs.Surgery(other.save(tmp_path / "m.pt2")).module()(x), model(x))


@pytest.mark.parametrize("op", [OP, WINDOWS])
def test_a_strided_shortcut_with_a_dynamic_batch(op):
    inputs = last(2, 6, 7, 9), torch.randn(8, 6, 1, 1), torch.randn(8)
    dynamic = {"x": {0: torch.export.Dim.DYNAMIC}, "w": None, "b": None}
    options = {"dynamic_shapes": dynamic, "convolutions": op == WINDOWS}
    s, _ = applied(lambda x, w, b: F.conv2d(x, w, b, 2), *inputs, **options)
    x = last(5, 6, 7, 9)
    assert operations(s, op) == "add"
    assert_same(s.module()(x, *inputs[1:]), F.conv2d(x, *inputs[1:], 2), rtol=1e-4, atol=1e-4)


def test_channels_first_is_refused_unless_asked_for():
    inputs = torch.randn(2, 6, 5, 5), torch.randn(6, 6, 1, 1)
    _, step = applied(lambda x, w: F.conv2d(x, w).relu(), *inputs, convolutions=False)
    assert "not channels-last" in step.refusals[0].reason
    s, _ = applied(lambda x, w: (F.conv2d(x, w) + x).relu().view(2, -1), *inputs)
    assert operations(s) == "add relu"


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
    s.undo()
    s.apply(passes.fuse_epilogue(convolutions=True))
    assert not any(count(s, name) for name in ("conv2d", "pad", "add", "relu", "hardtanh"))
    s.verify().raise_if_failed()
