import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery.inspection.diff import diff
from fxsurgery.ir import nodes
from tests.support import family_surgery, use_rms_norm


def program(function, count=1):
    return fxs.Surgery(function, tuple(torch.randn(4, 4) for _ in range(count))).program


def ops(members):
    return [nodes.op_name(node) for node in members]


def sides(compared):
    return [(ops(change.removed), ops(change.added)) for change in compared.changes]


def test_a_program_equals_itself_and_its_recapture():
    first, second = (program(lambda x: F.silu(x) * x + float("nan")) for _ in range(2))
    assert not diff(first, first)
    assert not diff(first, second)
    assert repr(diff(first, second)) == "No difference"


def test_regions_of_a_step_are_its_sites():
    s = family_surgery("Llama")
    step = s.apply(use_rms_norm)
    compared = diff(step.before, step.after)
    assert ops(compared.added) == ["rms_norm"] * 5
    assert all(old.name == new.name for old, new in compared.paired.items())
    assert [c.after.outputs for c in compared.changes] == [x.after.outputs for x in step.sites]
    assert all(len(change.before.inputs) == 1 for change in compared.changes)
    assert len(diff(step.after, step.before).changes) == 5


def test_a_retraced_model_is_aligned_by_structure():
    s = family_surgery("Llama")
    s.apply(use_rms_norm, within="model.layers.0")
    retraced = fxs.Surgery(s.module(), *s.program.example_inputs).program
    changes = diff(s.original, retraced).changes
    assert [ops(change.added) for change in changes] == [["rms_norm"]] * 2
    assert [change.module for change in changes] == [
        "model.layers.0.input_layernorm",
        "model.layers.0.post_attention_layernorm",
    ]


def test_unchanged_nodes_between_two_changes_are_kept():
    before = program(lambda x: x.relu().exp().sin().relu() + 1)
    after = program(lambda x: x.abs().exp().sin().abs() + 1)
    assert sides(diff(before, after)) == [(["relu"], ["abs"])] * 2


@pytest.mark.parametrize(("old", "new"), [(0.0, -0.0), (1e-5, 1e-6)])
def test_a_changed_literal_is_a_change(old, new):
    compared = diff(program(lambda x: x * old), program(lambda x: x * new))
    assert sides(compared) == [(["mul"], ["mul"])]


def test_swapped_operands_are_a_change_without_new_nodes():
    compared = diff(program(lambda a, b: a - b, 2), program(lambda a, b: b - a, 2))
    assert compared and not compared.added and not compared.removed
    assert [(c.before.outputs[0].name, c.after.outputs[0].name) for c in compared.changes] == [
        ("a", "b"),
        ("b", "a"),
    ]


def test_a_merged_duplicate_is_compared_from_the_input_of_both():
    def shared(x):
        y = x.exp()
        return y.sin() + y.cos()

    (change,) = diff(program(lambda x: x.exp().sin() + x.exp().cos()), program(shared)).changes
    assert [node.name for node in change.before.inputs] == ["x"]
    assert ops(change.before.nodes) == ops(change.after.nodes) == ["exp"]


def test_a_weight_with_other_numbers_is_a_change():
    model, x = torch.nn.Linear(4, 4).eval(), torch.randn(2, 4)
    other = torch.nn.Linear(4, 4).eval()
    other.bias.data.copy_(model.bias)
    compared = diff(fxs.Surgery(model, (x,)).program, fxs.Surgery(other, (x,)).program)
    assert [node.name for node in compared.removed] == ["p_weight"]
    assert len(compared.changes) == 1


def test_changes_in_a_branch_name_their_graph():
    def branching(activation):
        return lambda x: torch.cond(x.sum() > 0, lambda y: activation(y), torch.cos, (x,))

    (change,) = diff(program(branching(torch.sin)), program(branching(torch.tanh))).changes
    assert (change.graph, ops(change.added)) == ("true_graph_0", ["tanh"])


def test_only_programs_can_be_compared():
    with pytest.raises(fxs.SurgeryError, match="Pass two programs"):
        diff(family_surgery("Llama"), family_surgery("Llama"))


def test_both_sides_of_a_change_have_the_same_type():
    before = program(lambda x: x.view(16).view(2, 8).sin())
    (change,) = diff(before, program(lambda x: x.view(2, 8).sin())).changes
    assert (ops(change.removed), ops(change.added)) == (["view", "view"], ["view"])
