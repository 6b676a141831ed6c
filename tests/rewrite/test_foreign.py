import operator

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_base import PassBase, PassResult

import fxsurgery as fxs
from fxsurgery.ir import nodes
from tests.support import assert_same, count, family_surgery, reloaded, use_rms_norm

aten = torch.ops.aten


def calls(graph, target):
    return graph.find_nodes(op="call_function", target=target)


def small(**options):
    layers = [torch.nn.Linear(4, 4), torch.nn.SiLU(), torch.nn.Linear(4, 4), torch.nn.SiLU()]
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(3, 4)
    return fxs.Surgery(model, (x,), **options), model, x


class SpellSilu(PassBase):
    """As plain fx passes do, it inserts methods and Python operators and sets no metadata."""

    def call(self, graph_module):
        graph = graph_module.graph
        for node in calls(graph, aten.silu.default):
            with graph.inserting_before(node):
                gate = graph.call_method("sigmoid", node.args)
                node.replace_all_uses_with(graph.call_function(operator.mul, (*node.args, gate)))
            graph.erase_node(node)
        return PassResult(graph_module, True)


@pytest.mark.parametrize("action", [SpellSilu(), SpellSilu])
def test_a_pass_is_a_step_like_any_other(action):
    s = family_surgery("Llama")
    step = s.apply(action)
    assert [site.module for site in step.sites] == [f"model.layers.{i}.mlp.act_fn" for i in (0, 1)]
    new = [node for site in step.sites for node in site.after.nodes]
    assert [nodes.op_name(node) for node in new] == ["sigmoid", "mul"] * 2
    assert all(nodes.source_line(node) and nodes.is_tensor(node) for node in new)
    assert set(s.program.nodes) - set(s.original.nodes) == {node.name for node in new}
    assert all(weight is s.original.weights[name] for name, weight in s.program.weights.items())
    assert len(s.apply(use_rms_norm).matches) == 5
    report = s.verify()
    assert report.ok and not report.unchecked
    args = s.program.example_inputs[0]
    assert_same(reloaded(s)(*args), fxs.Surgery(s.original).module()(*args))
    assert count(fxs.Surgery(s.original), "silu") == 2


def test_verification_finds_the_wrong_site():
    def half_wrong(graph):
        first, second = calls(graph, aten.silu.default)
        first.target, second.target = lambda x: x * x.sigmoid(), aten.relu.default

    s, _, _ = small()
    s.apply(half_wrong)
    assert [failure.site.module for failure in s.verify().failures] == ["3"]


def test_changes_that_are_right_only_together_are_one_site():
    def move_scale(graph):
        (scale,), (relu,) = calls(graph, aten.mul.Tensor), calls(graph, aten.relu.default)
        scale.replace_all_uses_with(scale.args[0])
        with graph.inserting_after(relu):
            late = graph.call_function(aten.mul.Tensor, (relu, 4))
        relu.replace_all_uses_with(late, lambda user: user is not late)
        graph.erase_node(scale)

    s = fxs.Surgery(lambda x: ((x * 4) @ x).relu().sin(), (torch.randn(4, 4),))
    assert len(s.apply(move_scale).sites) == 1
    assert s.verify().ok


def test_a_retrace_keeps_names_and_modules():
    def retrace(gm):
        values = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]
        table = {aten.silu.default: lambda x: x * x.sigmoid()}
        return make_fx(gm, table, tracing_mode="fake", pre_dispatch=True)(*values)

    s, model, x = small()
    s.apply(retrace)
    assert nodes.module_path(s.program.node("linear_1")) == "2"
    assert_same(reloaded(s)(x), model(x))


def test_added_tensors_and_modules_become_weights():
    shift, head = torch.randn(4), torch.nn.Linear(4, 4)

    def extend(gm):
        gm.register_buffer("shift", shift)
        gm.head, output = head, gm.graph.output_node()
        with gm.graph.inserting_before(output):
            moved = gm.graph.call_function(torch.add, (*output.args[0], gm.graph.get_attr("shift")))
            output.args = ((gm.graph.call_module("head", (moved,)),),)

    s, model, x = small()
    s.apply(extend)
    s.apply(extend)
    expected = head(head(model(x) + shift) + shift)
    shift.zero_()
    assert len(s.program.weights) == 10
    assert_same(reloaded(s)(x), expected)


def test_a_pass_over_the_program_gets_weights_of_its_own():
    def double(exported_program):
        exported_program.state_dict["0.bias"].data.mul_(2)

    s, model, x = small()
    expected = model(x)
    s.apply(double)
    assert_same(model(x), expected)
    assert_same(s.module().state_dict()["0.bias"], 2 * model[0].bias)
    assert s.program.weights["p_0_weight"] is s.original.weights["p_0_weight"]
    assert not s.verify().ok


def test_a_write_to_shared_weights_is_noticed():
    s, model, _ = small()
    with pytest.raises(fxs.RewriteError, match=r"wrote to the weight 0\.bias"):
        s.apply(lambda gm: model[0].bias.data.add_(1))


def test_a_pass_cannot_fix_a_dynamic_size():
    def bake(graph):
        for node in calls(graph, aten.silu.default):
            node.target = aten.view.default
            node.args += ([int(size) for size in node.meta["val"].shape],)

    s, model, _ = small(dynamic_shapes=({0: torch.export.Dim("n")},))
    with pytest.raises(fxs.RewriteError, match="holds only while"):
        s.apply(bake)
    assert not isinstance(nodes.shape_of(s.program.node("silu").meta["val"])[0], int)
    s.apply(SpellSilu())
    x = torch.randn(9, 4)
    assert_same(reloaded(s)(x), model(x))


def test_branches_state_and_sizes_that_depend_on_data():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total.add_(x)
            y = torch.cond(x.sum() > 0, lambda y: F.silu(y), lambda y: y.cos(), (self.total * 2,))
            return F.silu(y[x > 0])

    def everywhere(gm):
        for nested in list(gm.modules()):
            SpellSilu()(nested)

    model, x = Model().eval(), torch.tensor([1.0, -1, 2, 3])
    s = fxs.Surgery(model, (x,))
    assert [site.graph for site in s.apply(everywhere).sites] == ["", "true_graph_0"]
    assert s.verify().ok
    module = reloaded(s)
    assert_same([module(x), module(-x)], [model(x), model(-x)])


def test_a_pass_that_changes_nothing_keeps_the_program():
    s, _, _ = small()
    step = s.apply(lambda gm: None)
    assert step.after is step.before and not step.sites


def retarget(target, *args):
    def edit(graph):
        node = calls(graph, aten.silu.default)[-1]
        node.target, node.args = target, node.args + args

    return edit


def write_to_input(graph):
    with graph.inserting_before(graph.output_node()):
        graph.call_function(aten.relu_.default, (graph.find_nodes(op="placeholder")[-1],))


def add_input(graph):
    with graph.inserting_before():
        graph.placeholder("extra")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda gm: 1 / 0, "raised ZeroDivisionError"),
        (lambda gm: "done", "returned 'done'"),
        (lambda a, b: a * b, "decorate it with @fxs.rule"),
        (retarget(aten.sum.default), r"changed output 0 from f32\[3, 4\] to f32\[\]"),
        (retarget(aten.view.default, [5]), "not valid"),
        (write_to_input, "writes in place"),
        (add_input, "added the input extra"),
    ],
)
def test_failures_change_nothing(action, message):
    s, model, x = small()
    with pytest.raises(fxs.SurgeryError, match=message):
        s.apply(action)
    assert not s.steps
    assert_same(s.module()(x), model(x))


def test_executorch_passes_run_as_steps():
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
    from executorch.backends.transforms.fuse_batch_norm_with_conv import FuseBatchNormWithConvPass
    from executorch.backends.transforms.fuse_view_copy import FuseViewCopyTransform
    from executorch.backends.transforms.mean_to_sum_div import MeanToSumDiv
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4)
            self.head = torch.nn.Linear(8, 3)
            self.norm.running_mean.normal_()

        def forward(self, x):
            y = self.norm(self.conv(x)).relu().mean([2, 3], keepdim=True)
            return self.head(y.view(2, 4).view(1, 8)) + self.head.bias.exp()

    model, x = Model().eval(), torch.randn(2, 2, 6, 6)
    s = fxs.Surgery(exir.to_edge(torch.export.export(model, (x,))), (x,))
    with pytest.warns(fxs.SurgeryWarning, match="left the Core ATen operator set"):
        s.apply(AddmmToLinearTransform())
    assert count(s, "linear") == 1
    for action, gone in [
        (FuseViewCopyTransform(), "view_copy"),
        (MeanToSumDiv(), "mean"),
        (FuseBatchNormWithConvPass, "_native_batch_norm_legit_no_training"),
        (constant_prop_pass, "exp"),
    ]:
        before = count(s, gone)
        assert s.apply(action).sites
        assert count(s, gone) == before - 1
        assert_same(s.exported().module()(x), model(x))
    report = s.verify()
    assert report.ok and not report.unchecked, report
    s.jump(0)
    assert_same(s.module()(x), model(x))
