"""Launches without the dispatcher, Inductor and CUDA graphs, on the real kernels."""

import copy
import gc
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery import demo, ops, passes
from fxsurgery.ops.launching import Kernel
from fxsurgery.passes.weights.grids import Format, nearest
from fxsurgery.runtime.cuda_graph import recorded
from tests.kernels.support import assert_identical, normal
from tests.kernels.test_repeated_calls import CALLS, LAYOUTS
from tests.support import assert_same

pytestmark = pytest.mark.gpu
FORMS = [{}, {"cuda_graph": True}, {"compile": True}, {"compile": True, "cuda_graph": True}]
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: "+".join(form) or "plain")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def llama(dtype=torch.bfloat16, **options):
    model, (ids,) = demo.tiny_llama(2, dtype)
    s = fxs.Surgery(model.cuda(), (ids.cuda(),), **options)
    for each in (
        "fuse_rms_norm",
        "fuse_rope",
        "replace_with_triton",
        "merge_linears",
        "fuse_epilogue",
    ):
        s.apply(passes.BUILTIN[each])
    return s, model, ids.cuda()


class Holding(nn.Module):
    """Holds the operands as buffers, which no check of the inputs tidies up."""

    def __init__(self, call):
        super().__init__()
        self.op, *arguments = call
        leaves, self.spec = pytree.tree_flatten(arguments)
        self.literals = [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.hold(self, call)

    @staticmethod
    def hold(module, call):
        for index, leaf in enumerate(pytree.tree_leaves(list(call[1:]))):
            if torch.is_tensor(leaf):
                module.register_buffer(f"operand{index}", leaf)

    def forward(self, unused):
        leaves = [
            getattr(self, f"operand{i}") if x is ... else x for i, x in enumerate(self.literals)
        ]
        return self.op(*self.spec.unflatten(leaves))


@pytest.mark.parametrize("name", CALLS)
def test_a_site_follows_its_operands_layouts_and_values(name):
    x = normal(1)
    module = fxs.Surgery(Holding(CALLS[name](normal)).eval(), x).module()
    for layout in [*LAYOUTS, "dense"]:
        call = CALLS[name](LAYOUTS[layout])
        Holding.hold(module, call)
        for _ in range(4):
            call[1].copy_(normal(*call[1].shape))
            pytree.tree_map(assert_identical, module(x), call[0](*call[1:]))


def test_later_calls_neither_dispatch_nor_prepare(monkeypatch):
    s, _, ids = llama()
    module = s.module()
    for _ in range(6):
        module(ids)
    expected = module(ids).cpu()
    module(ids)
    monkeypatch.setattr(Kernel, "prepared", lambda *_: pytest.fail("a launch was looked up"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert torch.equal(module(ids).cpu(), expected)
    assert not [event.name for event in profiler.events() if "fxsurgery" in event.name]


def test_a_launch_with_scratch_is_kept_and_never_writes_where_its_scratch_was(monkeypatch):
    x, gain, text = normal(16, 8192), normal(8192), "v1; return bf16 acc"
    codes, scales = nearest(normal(256, 8192), Format("int4", 64))

    def product(x):
        return ops.packed_epilogue(x, [codes], [scales], [], text, "after_cast", gain)[0]

    module, expected = fxs.Surgery(product, x).module(), product(x).cpu()
    for _ in range(3):
        module(x)
    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "prepared", lambda *_: pytest.fail("a launch was looked up"))
        assert torch.equal(module(x).cpu(), expected)
    taken = []
    for size in (8 * 16 * 256, 16 * 8192 // 2) * 4:  # Those of the sums, and of the normed rows.
        taken.append(torch.full((size,), 7.0, device="cuda"))
        assert torch.equal(module(x).cpu(), expected)
    assert all((each == 7).all() for each in taken)


def test_a_site_keeps_no_tensor_alive():
    module = fxs.Surgery(lambda q: ops.attention(q, q, q), normal(1, 2, 256, 64)).module()
    given = normal(1, 2, 256, 64)
    watched = [weakref.ref(x.untyped_storage()) for x in (given, module(given), module(given))]
    del given
    gc.collect()
    assert not any(storage() is not None for storage in watched)


def test_sites_follow_the_current_stream_and_triton_s_profilers():
    from triton import knobs

    x, side, seen = normal(4096, 4096), torch.cuda.Stream(), []
    module = fxs.Surgery(lambda x: ops.rms_norm(x, None, 1e-5, "one_plus"), x).module()
    expected = [module(x + 1) for _ in range(3)][-1]
    module(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        result = module(x.add_(1))
    torch.cuda.synchronize()
    assert_identical(result, expected)
    knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        module(x), module(x)
    finally:
        knobs.runtime.launch_enter_hook.remove(seen.append)
    assert len(seen) == 2


@each_form
def test_each_form_takes_dynamic_sizes_inside_and_outside_autocast(form):
    s, model, _ = llama(torch.float32, dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    module = s.module(**form)
    for length in (32, 9, 32, 17):
        ids = torch.randint(256, (2, length), device="cuda")
        with torch.autocast("cuda"):
            inside = module(ids)
        torch.full((1 << 20,), torch.nan, device="cuda")  # It takes the place of what was freed.
        assert_identical(module(ids), inside)
        assert_same(inside, model(ids), rtol=1e-3, atol=1e-3)


@each_form
def test_entries_share_state_in_each_form(form):
    from tests.test_entries import Codec, examples

    model, given = Codec().eval().cuda(), pytree.tree_map(torch.Tensor.cuda, examples())
    (x,), ((z,), keywords) = given.values()
    s = fxs.Surgery(model, entries=given)
    s.apply([passes.merge_linears, passes.replace_with_triton])
    module = s.module(**form)
    for _ in range(3):
        for each in (module, model):
            each.encode(x.normal_() if each is module else x)
        assert_same(module.decode(z, **keywords), model.decode(z, **keywords), rtol=1e-4, atol=1e-4)


def test_a_written_input_under_a_cuda_graph():
    def step(cache, x):
        cache[1] += x
        return cache.sum(0)

    cache, x = normal(4, 8), normal(8)
    module, twin = fxs.Surgery(step, (cache, x)).module(cuda_graph=True), cache.clone()
    for _ in range(3):
        assert_identical(module(twin, x), step(cache, x))
    assert_identical(twin, cache)


def test_gradients_of_a_module_are_the_models():
    with torch.enable_grad():
        model, (ids,) = demo.tiny_llama(1, torch.float32)
        s = fxs.Surgery(model.cuda(), (ids := ids.cuda(),))
        s.apply([passes.fuse_rms_norm, passes.fuse_rope, passes.replace_with_triton])
        for each in (model, module := s.module()):
            each(ids).square().mean().backward()
    for name, weight in module.named_parameters():
        assert_same(weight.grad, model.get_parameter(name).grad, rtol=1e-3, atol=1e-5)


def test_optimize_ships_the_compiled_replay():
    model, (ids,) = demo.tiny_llama(1, torch.float32)
    result = fxs.Surgery(model, (ids,)).optimize(compile=True, cuda_graph=True)
    print(result)
    assert result.decisions[-1].before is not None, result.decisions[-1].reason
    assert_same(result.module()(ids.cuda()).cpu(), model(ids), rtol=1e-3, atol=1e-3)


def test_without_triton_optimize_skips_what_needs_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("fxsurgery.kernels.")]:
        if name != "fxsurgery.kernels.launch":
            monkeypatch.delitem(sys.modules, name)
    model, (ids,) = demo.tiny_llama(1, torch.float32)
    s = fxs.Surgery(model, (ids,))
    monkeypatch.setitem(sys.modules, "triton", None)
    result = s.optimize(compile=True)
    assert "Triton does not work here" in result.summary
    reasons = {each.name: each.reason for each in result.decisions}
    assert "skipped" in reasons["fuse_rope"] and "skipped" in reasons["compile"]
    assert "skipped" not in reasons["merge_linears"]
    assert_same(result.module()(ids.cuda()).cpu(), model(ids), rtol=1e-4, atol=1e-4)


def test_a_failed_recording_leaves_the_process_as_it_was():
    x, stream = normal(8), torch.cuda.current_stream()
    with pytest.raises(fxs.SurgeryError, match="cannot be recorded"):
        recorded(lambda: torch.rand_like(x).sum().item(), x.device)
    assert torch.cuda.current_stream() == stream
    assert not torch.equal(normal(8), normal(8))
    torch.cuda.empty_cache()
    graph, result = recorded(lambda: x + 1, x.device)
    graph.replay()
    assert_identical(result, x + 1)


class Scaled(nn.Linear):
    def __init__(self, factor):
        super().__init__(8, 8, device="cuda")
        self.factor = factor
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return super().forward(x) * self.factor(self)


def test_a_recording_follows_a_number_on_the_cpu():
    model, x = Scaled(lambda m: m.scale).eval(), torch.randn(2, 8, device="cuda")
    module = fxs.Surgery(model, x).module(cuda_graph=True)
    for _ in range(2):
        assert_same(module(x), model(x))
        model.scale.add_(1)
    assert_same(copy.deepcopy(module)(x), model(x))


class FromTheCpu(nn.Linear):
    def __init__(self):
        super().__init__(8, 8, device="cuda")
        self.order = torch.randperm(8)

    def forward(self, x):
        torch.rand(())  # As the layer drop of speech models does, in evaluation too.
        y = super().forward(x)[:, self.order] + torch.arange(x.shape[0]).sin()[:, None].to(x)
        y = torch.where(y > 0, y, torch.tensor(-3.0)) * torch.tensor(2).type_as(y)
        y[0] = torch.tensor([1.0, 2] * 4)
        return y


@each_form
def test_what_is_made_on_the_cpu_reaches_the_gpu(form):
    model, sizes = FromTheCpu().eval(), ({0: torch.export.Dim("rows", max=64)},)
    s = fxs.Surgery(model, torch.randn(3, 8, device="cuda"), dynamic_shapes=sizes)
    module = s.module(**form)
    with torch.no_grad():
        for rows in (3, 5, 3, 5):
            x = torch.randn(rows, 8, device="cuda")
            assert_same(module(x), model(x))
            module.order.copy_(model.order.copy_(torch.randperm(8)) if rows == 5 else model.order)


@pytest.mark.parametrize("factor", [lambda m: torch.rand(()), lambda m: m.scale.add_(1)])
def test_a_recording_refuses_what_changes_on_the_cpu(factor):
    x = torch.randn(2, 8, device="cuda")
    with pytest.raises(fxs.SurgeryError, match="changes on the CPU"):
        fxs.Surgery(Scaled(factor).eval(), x).module(cuda_graph=True)(x)


def test_a_tma_launch_may_be_a_threads_first_cuda_call():
    query, results = normal(1, 2, 512, 64), []
    expected = [ops.attention(query, query, query) for _ in range(2)][0]  # noqa: RUF015
    thread = threading.Thread(target=lambda: results.append(ops.attention(query, query, query)))
    thread.start()
    thread.join()
    assert_identical(results[0], expected)
