import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import ops, passes
from tests.generation.models import prompts, small
from tests.generation.support import assert_generates_alike, captured
from tests.passes.support import sqnr
from tests.quantization.support import correlated, mixture, mlp, token_batches
from tests.support import assert_same, count

ROTATED = passes.quantize_weights(to="int4", group=32, rotate=True)


def test_the_transform_is_sylvesters_matrix():
    matrix = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(5):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix) / 2**0.5
    found = ops.hadamard(torch.eye(64, dtype=torch.float64), 32)
    torch.testing.assert_close(found, torch.block_diag(matrix, matrix))


@pytest.mark.parametrize(("block", "why"), [(24, "power of two"), (32, "blocks of 32")])
def test_a_block_must_suit_the_rows(block, why):
    assert why in ops.hadamard.unfit(torch.ones(2, 48), block)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("to", ["int4", "int8"])
def test_outliers_among_the_weights_cost_less(to, calibrated):
    model, (x, *batches) = mlp(192, 96, 40), correlated(5, 256, 192)
    for layer in model[::2]:
        layer.weight.data[torch.rand_like(layer.weight) < 0.03] *= 12

    def decibels(rotate):
        s, data = fxs.Surgery(model, (x,)), batches if calibrated else None
        s.apply(passes.quantize_weights(to=to, calibration=data, rotate=rotate))
        return sqnr(s.module()(x), model(x))

    assert decibels(True) > decibels(False) + 2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_before_or_after_fuse_decode(family):
    _, start = captured(family)
    both = [fxs.Surgery(start.entries) for _ in "ab"]
    for s, order in zip(both, (1, -1), strict=True):
        for action in [ROTATED, passes.fuse_decode][::order]:
            s.apply(action)
        s.verify().raise_if_failed(strict=True)
        # Projections of one input share a rotation, and still share a launch.
        for name in ("hadamard", "packed_epilogue"):
            assert len(s.select(f"fxsurgery.{name}", entry="decode")) == 9
    assert_generates_alike(both[0].module(), both[1].module(), prompts(2, 5))


def test_calibration_sees_through_a_fused_norm():
    model, x = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32)).eval(), torch.randn(4, 64)
    model[0].weight.data.exponential_()
    plain, fused = (fxs.Surgery(model, (x,)) for _ in "ab")
    assert fused.apply(passes.fuse_decode).matches and not count(fused, "layer_norm")
    for s in (plain, fused):
        s.apply(ROTATED(calibration=correlated(40, 4, 64)))
    assert sqnr(fused.module()(x), plain.module()(x)) > 100


def test_what_cannot_be_rotated_is_quantised_as_it_is():
    s = fxs.Surgery(mlp(40, 48, 8), torch.randn(3, 40))
    assert len(s.apply(ROTATED).matches) == 2
    assert [node.args[1] for node in s.select("fxsurgery.hadamard")] == [16]
    s = fxs.Surgery(mixture(), token_batches(1)[0])
    s.apply(passes.fuse_experts)
    s.apply(ROTATED)
    assert (count(s, "fxsurgery.packed_experts"), count(s, "fxsurgery.hadamard")) == (1, 3)
    s.verify().raise_if_failed(strict=True)


@pytest.mark.parametrize(
    "name", ["m.pt2", "m.py", "m.onnx", pytest.param("m.pte", marks=pytest.mark.edge)]
)
def test_files_and_recipes_keep_it(name, tmp_path):
    if name == "m.onnx":
        pytest.importorskip("onnxruntime")
    layer, x = nn.Linear(64, 64), torch.randn(3, 64)
    sizes = ({0: torch.export.Dim("rows", max=99)},)
    s = fxs.Surgery(nn.Sequential(layer, nn.Tanh(), layer), (x,), dynamic_shapes=sizes)
    s.apply(ROTATED)
    s.save(tmp_path / name, check=True)
    replayed = fxs.Surgery(s.original)
    replayed.replay(s.recipe)
    assert_same(replayed.module()(x[:2]), s.module()(x[:2]))


def test_a_checkpoint_refuses_it(tmp_path):
    s = fxs.Surgery(small("llama"), token_batches(1)[0])
    s.apply(ROTATED)
    with pytest.raises(fxs.ExportError, match="its input is rotated"):
        s.save(tmp_path / "folder", backend="compressed-tensors")
    assert not any(tmp_path.iterdir())


def test_the_option_is_a_truth():
    with pytest.raises(fxs.RuleError, match="rotate='yes' must be True or False"):
        passes.quantize_weights(rotate="yes")
