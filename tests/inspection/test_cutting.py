import pytest
import torch

import fxsurgery as fxs
from fxsurgery.inspection.cutting import cut
from fxsurgery.inspection.selection import select
from tests.support import assert_same, family_surgery, hugging_face, reloaded, use_rms_norm


def run(piece):
    return fxs.Surgery(piece).module()(*piece.example_inputs[0])


def test_a_module_gets_its_real_input_and_shares_its_weights():
    model, args, _ = hugging_face("Llama")
    seen = []
    model.model.layers[1].mlp.register_forward_hook(lambda _, x, y: seen.extend([x, y]))
    model(*args)
    program = family_surgery("Llama").program
    piece = cut(program, "model.layers.1.mlp")
    assert_same(piece.example_inputs[0], seen[0])
    assert_same(run(piece), seen[1])
    assert_same(reloaded(fxs.Surgery(piece))(*seen[0]), seen[1])
    assert len(piece.weights) == 3
    assert all(weight is program.weights[name] for name, weight in piece.weights.items())


def test_a_match_can_be_cut_out_and_rewritten():
    s = family_surgery("Llama")
    piece = cut(s.program, s.find(use_rms_norm)[2])
    small = fxs.Surgery(piece)
    assert len(small.apply(use_rms_norm).matches) == 1
    assert_same(run(small.program), run(piece))
    site = s.apply(use_rms_norm).sites[2]
    assert len(s.cut(site).select("rms_norm")) == 1
    assert_same(run(s.cut(site).program), run(piece))


def test_any_single_node_or_layer_runs():
    program = family_surgery("Llama").program
    for node in select(program, module="model.layers.0.self_attn")[::3]:
        if node.op == "call_function":
            assert run(cut(program, node)).shape == node.meta["val"].shape
    assert run(cut(program, "model.layers.0")).shape == (2, 12, 64)


def test_dynamic_sizes_take_their_real_values():
    def function(x):
        return x.sin().reshape(x.shape[0] * 3).chunk(1)[0].cos()

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = fxs.Surgery(function, (torch.ones(5, 3),), dynamic_shapes=shapes).program
    x = torch.randn(7, 3)
    piece = cut(program, ["reshape", "getitem"], ((x,), {}))
    assert_same(reloaded(fxs.Surgery(piece))(x.sin()), x.sin().flatten())


def test_branches():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.exp().sin(), lambda y: y.cos(), (x,))

    x = torch.ones(3)
    program = fxs.Surgery(function, (x,)).program
    assert_same(cut(program, "true_graph_0/sin").example_inputs[0], (x.exp(),))
    assert_same(run(cut(program, "cond")), function(x))
    with pytest.raises(fxs.SurgeryError, match="never reach"):
        cut(program, "false_graph_0/cos")


@pytest.mark.parametrize(
    ("what", "message"),
    [([], "nothing to cut"), ("model.layers.9", "No module"), ("sliu", "Did you mean 'silu'")],
)
def test_bad_regions(what, message):
    with pytest.raises(fxs.SurgeryError, match=message):
        cut(family_surgery("Llama").program, what)
