import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import assert_same


def norm(kind, channels, **options):
    made = kind(channels, **options)
    for tensor in made.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return made


def norms_left(s):
    return len(s.select("*batch_norm*"))


FOLDED = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, padding="same", bias=False), nn.BatchNorm1d, (2, 4, 9)),
    "2d grouped": (lambda: nn.Conv2d(4, 6, 3, 2, groups=2), nn.BatchNorm2d, (2, 4, 7, 7)),
    "reflected": (
        lambda: nn.Conv2d(4, 6, 3, 1, 1, padding_mode="reflect"),
        nn.BatchNorm2d,
        (2, 4, 5, 5),
    ),
    "3d": (lambda: nn.Conv3d(4, 6, 2), nn.BatchNorm3d, (2, 4, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(6, 6, 3, 2, 1, 1), nn.BatchNorm1d, (2, 6, 5)),
    "transposed grouped": (
        lambda: nn.ConvTranspose2d(4, 6, 3, groups=2),
        nn.BatchNorm2d,
        (2, 4, 5, 5),
    ),
    "linear": (lambda: nn.Linear(4, 6), nn.BatchNorm1d, (5, 4)),
}


@pytest.mark.parametrize("lowered", [False, True], ids=["exported", "lowered"])
@pytest.mark.parametrize("name", FOLDED)
def test_it_folds(name, lowered):
    layer, kind, shape = FOLDED[name]
    model, x = nn.Sequential(layer(), norm(kind, 6, affine=name != "3d")).eval(), torch.randn(shape)
    s = fxs.Surgery(model, x, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    s = fxs.Surgery(s.exported().run_decompositions()) if lowered else s
    assert s.apply(passes.fold_batch_norm).matches and not norms_left(s)
    assert_same(s.module()(x), model(x), rtol=1e-5, atol=1e-5)
    s.verify().raise_if_failed(strict=True)


def test_a_convolution_under_two_norms_gets_two_weights():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4, 1)
            self.first, self.second = (norm(nn.BatchNorm2d, 4) for _ in range(2))

        def forward(self, x):
            return self.second(self.conv(self.first(self.conv(x)))) + self.conv(x)

    model, x = Shared().eval(), torch.randn(2, 4, 3, 3)
    s = fxs.Surgery(model, x)
    assert len(s.apply(passes.fold_batch_norm).matches) == 2
    assert_same(s.module()(x), model(x), rtol=1e-5, atol=1e-5)


class Frozen(nn.Module):
    def __init__(self, conv, shape):
        super().__init__()
        self.conv = conv
        self.scale, self.shift = (nn.Buffer(torch.rand(shape) + 0.5) for _ in range(2))

    def forward(self, x):
        return self.shift + self.conv(x) * self.scale.rsqrt()


@pytest.mark.parametrize(
    ("kind", "shape", "sites"),
    [
        (nn.Conv2d, (1, 6, 1, 1), 1),
        (nn.ConvTranspose2d, (6, 1, 1), 1),
        (nn.Conv2d, (6,), 0),
        (nn.Conv2d, (6, 1, 1, 1), 0),
    ],
)
def test_a_scale_and_shift_fold_only_if_they_go_by_channel(kind, shape, sites):
    model, x = Frozen(kind(4, 6, 1, groups=2), shape).eval(), torch.randn(6, 4, 6, 6)
    s = fxs.Surgery(model, x)
    assert len(s.apply(passes.fold_batch_norm).matches) == sites == 1 - len(s.select("mul"))
    assert_same(s.module()(x), model(x), rtol=1e-5, atol=1e-5)
    s.verify().raise_if_failed(strict=True)


class Reused(nn.Sequential):
    def forward(self, x):
        return self[1](y := self[0](x)) + y


def overflowing():
    model = nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6, eps=1e-12)).half()
    model[1].running_var.zero_()
    return model


@pytest.mark.parametrize(
    ("build", "shape", "reason"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), (2, 6, 6), "second axis"),
        (lambda: nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6)), (6, 6), "no batch axis"),
        (lambda: Reused(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6)), (2, 6, 6), "also used"),
        (overflowing, (2, 6, 6), "overflow float16"),
        (
            lambda: nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6, track_running_stats=False)),
            (2, 6, 6),
            "statistics of each batch",
        ),
    ],
)
def test_it_refuses(build, shape, reason):
    model = build().eval()
    found = fxs.Surgery(model, torch.randn(shape).to(model[0].weight)).find(passes.fold_batch_norm)
    assert not found and reason in found.refusals[0].reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_channels_last_resnet_stays_so(dtype):
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = ResNetModel(config).eval().to(dtype, memory_format=torch.channels_last)
    x = torch.randn(2, 3, 32, 32).to(dtype, memory_format=torch.channels_last)
    s = fxs.Surgery(model, x)
    s.apply(passes.fold_batch_norm)
    s.apply(passes.cleanup)
    assert not norms_left(s)
    weights = (node.args[1].meta["val"] for node in s.select("conv2d"))
    assert all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)
    s.verify().raise_if_failed(strict=True)


@pytest.mark.parametrize("kernel", [(1, 7), (7, 1), (1, 3, 3)], ids=str)
def test_a_flat_grouped_kernel_that_is_channels_last(kernel):
    rank = len(kernel)
    layout = torch.channels_last if rank == 2 else torch.channels_last_3d
    layers = getattr(nn, f"Conv{rank}d")(16, 16, kernel, groups=2), getattr(nn, f"BatchNorm{rank}d")
    model = nn.Sequential(layers[0], layers[1](16)).eval().to(memory_format=layout)
    x = torch.randn(2, 16, *[12] * rank).contiguous(memory_format=layout)
    s = fxs.Surgery(model, (x,))
    assert s.apply(passes.fold_batch_norm).matches
    torch.testing.assert_close(s.module()(x), model(x))
