import copy
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes, progress
from fxsurgery.ir import nodes
from tests.cases import CASES
from tests.support import assert_same, case_surgery, family_surgery, hugging_face, reloaded

X = torch.randn(3, 4)


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)).eval()


def test_every_kind_of_input_is_captured(tmp_path):
    model = small()
    exported = torch.export.export(model, (X,))
    torch.export.save(exported, tmp_path / "m.pt2")
    for s in (
        fxs.Surgery(model, (X,)),
        fxs.Surgery(model, X),
        fxs.Surgery(model, kwargs={"input": X}),
        fxs.Surgery(model.forward, (X,)),
        fxs.Surgery(lambda x: model(x), (X,)),
        fxs.Surgery(torch.fx.symbolic_trace(model), (X,)),
        fxs.Surgery(exported.module(), (X,)),
        fxs.Surgery(exported),
        fxs.Surgery(exported.run_decompositions()),
        fxs.Surgery(tmp_path / "m.pt2"),
        fxs.Surgery(str(tmp_path / "m.pt2"), (X + 1,)),
    ):
        s.insert_after(s.program.graph.output_node().all_input_nodes[0], lambda x: x * 2)
        assert not any(map(nodes.writes, s.program.graph.nodes))
        assert_same(s.module()(X), 2 * model(X))
        args, kwargs = s.program.example_inputs
        assert_same(reloaded(s)(*args, **kwargs), 2 * model(*args, **kwargs))


@pytest.mark.parametrize("family", ["Llama", "GPT2", "T5"])
def test_a_hugging_face_model_is_captured_in_one_call_and_called_as_before(family):
    model, (ids,), kwargs = hugging_face(family)
    module, expected = family_surgery(family).module(), model(ids, **kwargs)
    assert type(module(ids, **kwargs)) is type(expected)
    assert_same(module(input_ids=ids, use_cache=False, **kwargs).logits, expected.logits)
    assert list(module.state_dict()) and set(module.state_dict()) <= set(model.state_dict())
    with pytest.raises(fxs.SurgeryError, match="'use_cache' was not among the example inputs"):
        module(ids, use_cache=True, **kwargs)


def test_one_tensor_for_two_inputs_gives_two_inputs():
    assert_same(fxs.Surgery(lambda a, b: a - b, (X, X)).module()(X, 3 * X), -2 * X)


def test_the_model_and_the_history_keep_their_state():
    model, inputs = CASES["kv_cache_update"].build()
    twin = copy.deepcopy(model)
    s = fxs.Surgery(model, inputs)
    s.apply(passes.decompose_sdpa)
    module = s.module()
    for _ in range(3):
        assert_same(module(*inputs), twin(*inputs))
    s.exported().module()(*inputs)
    assert (model.position.item(), module.position.item()) == (2, 5)
    model(*inputs)
    assert s.module().position.item() == 2


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abc":
            self.register_buffer(name, torch.zeros(3, 4))

    def forward(self, x):
        oldest = self.c.clone()
        self.c.copy_(self.b)
        self.b.copy_(self.a)
        self.a.copy_(x)
        return oldest


def without_clones(graph):
    for node in list(graph.nodes):
        if "clone" in nodes.op_name(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


@pytest.mark.parametrize("edge", [False, True])
@pytest.mark.parametrize("action", [None, passes.cleanup, without_clones])
def test_state_that_is_handed_from_buffer_to_buffer_keeps_its_order(action, edge):
    model = Delay().eval()
    if edge:
        model = pytest.importorskip("executorch.exir").to_edge(torch.export.export(model, (X,)))
    s = fxs.Surgery(model, (X,))
    if action is not None:
        s.apply(action)
    for module in (s.module(), s.exported().module()):
        assert_same([module(X * k) for k in (1, 2, 3, 4, 5)], [X * k for k in (0, 0, 0, 1, 2)])


def test_a_write_to_an_input_is_kept():
    given = X.clone()
    module = fxs.Surgery(lambda x: x.add_(1).sin(), (given,)).module()
    assert torch.equal(given, X)
    assert_same([module(given), given], [(X + 1).sin(), X + 1])


def test_training_mode_warns_and_its_statistics_are_writes():
    model = nn.BatchNorm1d(4)
    with pytest.warns(fxs.SurgeryWarning, match=r"model\.eval\(\)"):
        module = fxs.Surgery(model, (X,)).module()
    module(X)
    assert_same([module.running_mean, model.running_mean], [0.1 * X.mean(0), torch.zeros(4)])


def test_statistics_that_a_schema_does_not_declare_are_writes_too():
    model = nn.Sequential(nn.Tanh(), nn.InstanceNorm1d(3, track_running_stats=True))
    with pytest.warns(fxs.SurgeryWarning, match="training mode"):
        module = fxs.Surgery(model, (X[None],)).module()
    module(X[None])
    assert_same(module.get_submodule("1").running_mean, 0.1 * X.tanh().mean(1))
    assert not model[1].running_mean.any()


def test_a_copy_into_a_fresh_tensor_is_no_clone_of_it():
    s = fxs.Surgery(lambda x, y: x.sin().copy_(y).cos(), (X, X + 1))
    s.apply(passes.cleanup)
    assert_same(s.module()(X, X + 1), (X + 1).cos())


def test_moving_the_module_moves_its_graph_and_not_the_model():
    class Positioned(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.arange(4, device=x.device)

    model = Positioned(4, 4).eval()
    module = fxs.Surgery(model, (X,)).module()
    assert module.weight.data_ptr() == model.weight.data_ptr()
    assert module.eval().to("meta")(X.to("meta")).is_meta
    assert model.weight.device.type == "cpu"
    with pytest.raises(fxs.SurgeryError, match="Cast the model"):
        module.half()


def test_the_module_can_be_copied():
    module = fxs.Surgery(small(), (X,)).module()
    expected, twin = module(X), copy.deepcopy(module)
    twin.get_submodule("0").bias.data += 10
    assert_same(module(X), expected)
    assert (twin(X) > expected).all()


def test_tied_weights_stay_tied():
    module = case_surgery("tied_weights").module()
    assert module.head.weight is module.table.weight


def test_the_module_compiles_without_a_graph_break():
    model = small()
    module = fxs.Surgery(model, (X,)).module()
    assert_same(torch.compile(module, fullgraph=True, backend="eager")(X), model(X))


def test_inputs_that_do_not_fit_are_refused():
    module = fxs.Surgery(small(), (X,), dynamic_shapes=({0: Dim("n", max=8)},)).module()
    assert module(torch.randn(8, 4)).shape == (8, 4)
    for args, message in [
        ((torch.randn(9, 4),), "<= 8"),
        ((torch.randn(3, 5),), "equal to 4"),
        ((X.double(),), "must be f32"),
        ((), "'input' is missing"),
        ((X, X), "too many"),
    ]:
        with pytest.raises(fxs.SurgeryError, match=message):
            module(*args)


@pytest.mark.parametrize(
    "function",
    [lambda x: x @ x.mT, lambda x: x.reshape(-1, 8) * 2, lambda x: x.contiguous().view(-1).exp()],
)
def test_a_sliced_example_of_dynamic_size_stands_for_whole_tensors_too(function, tmp_path):
    x = torch.randn(3, 19, 8)
    s = fxs.Surgery(function, x[:, :5], dynamic_shapes=({1: Dim.DYNAMIC},))
    for module in (s.module(), fxs.Surgery(s.save(tmp_path / "model.pt2")).module()):
        for given in (x, x[:, :7]):
            assert torch.equal(module(given), function(given))


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("grad", [False, True])
def test_a_gap_is_still_needed_where_a_write_would_show_through_a_view(written, grad, tmp_path):
    def function(x):
        both = x, x.reshape(-1, 8)
        with torch.set_grad_enabled(grad):
            both[written].add_(1)
        return both[1 - written] * 2

    x = torch.randn(3, 19, 8)
    s = fxs.Surgery(function, x[:, :5], dynamic_shapes=({1: Dim.DYNAMIC},))
    for module in (s.module(), fxs.Surgery(s.save(tmp_path / "model.pt2")).module()):
        with pytest.raises(fxs.SurgeryError, match="stride"):
            module(x)


def test_a_strided_example_is_traced_as_it_is():
    strided = torch.randn(3, 8)[:, :4]
    s = fxs.Surgery(lambda x: x.contiguous().view(-1).sin(), (strided,))
    assert_same(s.module()(strided), strided.flatten().sin())


def test_a_builtin_function_is_captured():
    assert_same(fxs.Surgery(torch.sin, (X,)).module()(X), X.sin())


def test_capture_reports_progress():
    seen = []
    with progress.listening(lambda *event: seen.append(event)):
        fxs.Surgery(small(), (X,))
    assert seen[0] == ("Capturing Sequential", 0, 3)
    assert seen[-1] == ("Capturing Sequential", 3, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((small(),), "missing a required argument"),
        ((small(), (torch.randn(3, 5),)), "runs on these inputs"),
        ((small(), 3), "tuple of the model's arguments"),
        ((lambda x: x if x.sum() > 0 else -x, (X,)), r"torch\.cond"),
        ((small(), (X,), None, ({1: Dim("n")},)), "dynamic_shapes"),
        ((nn.Linear, (X,)), "nn.Module instance"),
        (("no/such.pt2",), "No such file"),
    ],
)
def test_what_cannot_be_captured_says_why(arguments, message):
    with pytest.raises(fxs.SurgeryError, match=message):
        fxs.Surgery(*arguments)


def test_damaged_and_foreign_files_say_why(tmp_path):
    good = fxs.Surgery(small(), (X,)).save(tmp_path / "m.pt2")
    (tmp_path / "cut.pt2").write_bytes(good.read_bytes()[:-200])
    torch.save(small().state_dict(), tmp_path / "checkpoint.pt2")
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(tmp_path / "op.pt2", "w") as changed:
        for name in source.namelist():
            changed.writestr(name, source.read(name).replace(b"ops.aten.relu.", b"ops.mine.act."))
    for name, message in [("cut", "truncated"), ("checkpoint", "checkpoint"), ("op", "mine::act")]:
        with pytest.raises(fxs.CaptureError, match=message):
            fxs.Surgery(tmp_path / f"{name}.pt2")


HIDDEN_ALIASES = {
    "dropout": lambda h: nn.functional.dropout(h, 0.1, training=False),
    "alpha_dropout": lambda h: nn.functional.alpha_dropout(h, 0.0, training=True),
    "einsum": lambda h: torch.einsum("ii->i", h),
    "meshgrid": lambda h: torch.meshgrid(torch.ones(1), h[0], indexing="ij")[1],
    "broadcast_tensors": lambda h: torch.broadcast_tensors(torch.ones(3), h)[1],
    "type_as": lambda h: h.type_as(h),
    "atleast_2d": lambda h: torch.atleast_2d(h[0]),
    "sum_to_size": lambda h: h.sum_to_size(3, 3),
}


@pytest.mark.parametrize("through", [True, False])
@pytest.mark.parametrize("name", HIDDEN_ALIASES)
def test_a_write_shows_in_an_alias_that_no_schema_declares(name, through):
    def model(x):
        h = x.sin()
        alias = HIDDEN_ALIASES[name](h)
        (alias if through else h).add_(1)
        return h * 2, alias * 3

    x = torch.randn(3, 3)
    assert_same(fxs.Surgery(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("tied", [False, True])
def test_state_that_cannot_be_made_functional_says_what_to_do(tied):
    class Counting(nn.Module):
        def forward(self, x):
            self.a.add_(1)
            return x + self.b

    model, state = Counting().eval(), torch.zeros(3)
    for name in "ab":
        (model.register_buffer if tied else model.__setattr__)(name, state)
    with pytest.raises(fxs.CaptureError, match="as a buffer, under one name"):
        fxs.Surgery(model, (torch.ones(3),))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.contiguous().as_strided((4, 4), (8, 1)) * 2,
        lambda x: x.contiguous().view(-1) * 2,
    ],
)
def test_inputs_may_have_another_layout_than_the_example(model):
    s, transposed = fxs.Surgery(model, (torch.randn(8, 8),)), torch.randn(8, 8).T
    assert_same(s.module()(transposed), model(transposed))
    s.apply(fxs.rule(pattern=lambda x: x * 2)(lambda x: x + x))
    assert s.verify(inputs=(transposed,)).ok


def test_a_written_input_may_have_another_layout_but_no_twin():
    def model(a, b):
        a.add_(b)
        return b * 2

    module = fxs.Surgery(model, (torch.zeros(2, 3), torch.zeros(2, 3))).module()
    a, b = torch.zeros(3, 2).T, torch.randn(2, 3)
    module(a, b)
    assert torch.equal(a, b)
    with pytest.raises(fxs.SurgeryError, match="writes to 'a', and 'b' is the same memory"):
        module(a, a)
    assert torch.equal(a, b)
