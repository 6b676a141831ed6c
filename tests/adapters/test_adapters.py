import logging
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_manager import PassManager

import fxsurgery as fxs
from fxsurgery import adapters, ops, passes
from fxsurgery.ir import nodes
from fxsurgery.ops.registration import record_implementations
from tests.support import assert_same, rms, use_rms_norm

FP8 = torch.float8_e4m3fn
settings = types.ModuleType("settings")
settings.factor = 2


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with inductor_config.patch(fx_graph_cache=False, compile_threads=1):
        yield


def called(graph):
    return [nodes.op_name(node) for node in graph.nodes if node.op == "call_function"]


def swiglu(a, b):
    return F.silu(a) * b


@fxs.rule(pattern=swiglu)
def use_gated(a, b):
    return ops.gated(a, b, "silu")


@fxs.rule(pattern=swiglu)
def shifted(a, b):
    """Wrong on purpose, so that a result shows whether it was applied."""
    return F.silu(a) * b + 1


def two_kernels(result, middle, x, scale):
    ops.silu_and_mul(middle, x)
    ops.static_scaled_fp8_quant(result, middle, scale)
    return result


@fxs.rule(pattern=two_kernels)
def one_kernel(result, x, scale):
    ops.silu_and_mul_quant(result, x, scale)
    return result


def serving(x, scale):
    shape = (x.shape[0], x.shape[1] // 2)
    return two_kernels(x.new_empty(shape, dtype=FP8), x.new_empty(shape), x, scale)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.q(x), self.k(x), x, is_causal=True)


@pytest.mark.parametrize("source", ["export", "unlifted", "make_fx"])
def test_fx_pass_in_a_pass_manager(source, tmp_path, caplog):
    args = (torch.randn(2, 4), torch.randn(2, 4))
    exported = fxs.Surgery(swiglu, args).exported()
    gm = {"export": exported.graph_module, "unlifted": exported.module()}.get(source)
    adapter = adapters.fx_pass(use_gated, dump=tmp_path / "graphs")
    with caplog.at_level(logging.INFO, "fxsurgery.adapters"):
        result = PassManager([adapter], steps=3)(gm or make_fx(swiglu)(*args))
    assert result.modified and called(result.graph_module.graph) == ["fxsurgery.gated"]
    assert_same(result.graph_module(*args), swiglu(*args))
    assert [run.matches for run in adapter.runs] == [1, 0]
    assert "use_gated: 1 rewritten, 0 refused" in caplog.text
    assert "silu" in (tmp_path / "graphs/use_gated.0.before.py").read_text()
    assert "gated" in (tmp_path / "graphs/use_gated.0.after.py").read_text()


def test_bad_uses(tmp_path):
    with pytest.raises(fxs.SurgeryError, match=r"need meta\['val'\]"):
        adapters.fx_pass(use_gated)(torch.fx.symbolic_trace(swiglu))
    with pytest.raises(fxs.SurgeryError, match="not a GraphModule"):
        adapters.fx_pass(use_gated)(Attention())
    with pytest.raises(fxs.SurgeryError, match="Choose 'inductor' or 'eager'"):
        adapters.compile_backend(use_gated, then="tvm")
    (tmp_path / "file").touch()
    with pytest.raises(fxs.SurgeryError, match="Cannot dump"):
        adapters.fx_pass(use_gated, dump=tmp_path / "file")


def test_decompose_sdpa_under_executorch():
    exir = pytest.importorskip("executorch.exir")
    model, x = Attention().eval(), torch.randn(1, 2, 4, 8)
    kept = [torch.ops.aten.scaled_dot_product_attention.default, torch.ops.aten.linear.default]
    config = exir.EdgeCompileConfig(preserve_ops=kept)
    manager = exir.to_edge(torch.export.export(model, (x,)), compile_config=config)
    adapter = adapters.edge_pass(passes.decompose_sdpa, compile_config=config)
    merge = adapters.edge_pass(passes.merge_linears, compile_config=config)
    transformed = manager.transform([adapter, merge])
    program = transformed.exported_program()
    assert adapter.matches == 1
    if hasattr(exir.pass_base, "ExportedProgramPassBase"):
        assert called(program.graph).count("linear") == 1
    else:
        assert "fake weights" in merge.runs[0].refusals[0]
    assert "scaled_dot_product_attention" not in called(program.graph)
    assert "scaled_dot_product_attention" in called(manager.exported_program().graph)
    assert_same(program.module()(x), model(x))
    assert transformed.to_executorch().buffer
    result = adapter(manager.exported_program().graph_module)
    assert result.modified and "scaled_dot_product_attention" not in called(
        result.graph_module.graph
    )


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("hook", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_mutating_ops_fuse_in_every_compilation(v2, hook):
    adapter = adapters.inductor_pass(one_kernel)
    options = {hook: adapter, "enable_auto_functionalized_v2": v2}
    for round, dynamic in enumerate([False, False, True], start=1):
        torch.compiler.reset()
        compiled = torch.compile(serving, fullgraph=True, dynamic=dynamic, options=options)
        for rows in (4, 7) if dynamic else (4,):
            x, scale = torch.randn(rows, 16), torch.tensor([0.1])
            with record_implementations() as ran:
                result = compiled(x, scale)
            assert list(ran) == ["fxsurgery::silu_and_mul_quant"], adapter.runs
            assert_same(result, serving(x, scale), rtol=0, atol=0)
        assert adapter.matches == round


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pattern_is_lowered_as_inductor_lowers(dtype):
    adapter = adapters.inductor_pass(use_gated)
    a, b = torch.randn(2, 4, 8, dtype=dtype)
    result = torch.compile(swiglu, options={"post_grad_custom_pre_pass": adapter})(a, b)
    assert adapter.matches == 1, adapter.runs
    assert_same(result, swiglu(a, b))


def test_a_replacement_is_lowered_for_inductor():
    adapter = adapters.inductor_pass(use_rms_norm)
    x, weight = torch.randn(4, 8), torch.randn(8)
    compiled = torch.compile(rms, options={"post_grad_custom_pre_pass": adapter})
    assert_same(compiled(x, weight, 1e-5), rms(x, weight, 1e-5))
    assert adapter.matches == 1, adapter.runs


def test_new_weights_are_refused_in_a_compiler():
    backend, model = adapters.compile_backend(passes.merge_linears, then="eager"), Attention()
    x = torch.randn(1, 2, 4, 8)
    assert_same(torch.compile(model, backend=backend)(x), model(x))
    assert backend.matches == 0 and "fake weights" in backend.runs[0].refusals[0]


def test_uuid_follows_code_options_and_what_the_rule_reads():
    def uuid(action):
        return adapters.inductor_pass(action).uuid()

    def scaled(factor):
        return fxs.rule(pattern=swiglu)(lambda a, b: a * b * factor * settings.factor)

    assert uuid(scaled(1)) == uuid(scaled(1)) is not None
    known = [uuid(scaled(1)), uuid(scaled(2)), uuid(scaled(torch.ones(2)))]
    known += [uuid(scaled(torch.zeros(2))), uuid(use_gated), uuid(shifted)]
    known += [uuid(fxs.rule(pattern=swiglu)(f)) for f in (lambda a, b: a + b, lambda a, b: a - b)]
    known += [*map(uuid, passes.BUILTIN.values()), uuid(passes.quantize_fp8(skip="head"))]
    settings.factor += 1
    known.append(uuid(scaled(1)))
    assert None not in known and len(set(known)) == len(known)
    assert uuid(scaled(threading.Lock())) is None


def test_uuid_follows_what_is_read_by_a_detour():
    def factor_of(module):
        return module.factor

    def importing(a, b):
        from elsewhere import factor

        return a * b * factor

    table = {"factor": 1}
    look_up, name = table.get, "factor"
    replacements = [
        lambda a, b: a * b * factor_of(settings),
        lambda a, b, module=settings: a * b * module.factor,
        lambda a, b: a * b * vars(settings)["factor"],
        lambda a, b: a * b * look_up(name),
        importing,
    ]
    *seen, unseen = (adapters.inductor_pass(fxs.rule(pattern=swiglu)(f)) for f in replacements)
    before = [each.uuid() for each in seen]
    assert before == [each.uuid() for each in seen]
    table["factor"] = settings.factor = settings.factor + 1
    assert {*before, None}.isdisjoint(each.uuid() for each in seen) and unseen.uuid() is None


def test_the_cache_is_used_and_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    a, b = torch.randn(2, 4, 8)
    for activation, runs in [("silu", 1), ("silu", 0), ("gelu", 1)]:
        torch.compiler.reset()
        rule = fxs.rule(pattern=swiglu)(lambda a, b, kind=activation: ops.gated(a, b, kind))
        adapter = adapters.inductor_pass(rule)
        options = {"post_grad_custom_pre_pass": adapter, "fx_graph_cache": True}
        assert_same(torch.compile(swiglu, options=options)(a, b), getattr(F, activation)(a) * b)
        assert len(adapter.runs) == runs


def test_backend_sees_the_operators_that_surgery_shows():
    backend, model = adapters.compile_backend(passes.decompose_sdpa, then="eager"), Attention()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    for length in (5, 7):
        x = torch.randn(3, 2, length, 8, requires_grad=True)
        assert_same(compiled(x), model(x))
        assert_same(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, model)))
    assert [run.matches for run in backend.runs] == [1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_backend_hands_on_to_inductor(dynamic):
    backend, (a, b) = adapters.compile_backend(use_gated), torch.randn(2, 4, 8)
    with record_implementations() as ran:
        result = torch.compile(swiglu, backend=backend, dynamic=dynamic)(a, b)
    assert list(ran) == ["fxsurgery::gated"]
    assert_same(result, swiglu(a, b))


@pytest.mark.parametrize("then", ["inductor", "eager"])
def test_backend_fuses_mutating_ops(then):
    backend, args = adapters.compile_backend(one_kernel, then=then), (torch.randn(4, 16),)
    args += (torch.tensor([0.1]),)
    assert_same(torch.compile(serving, backend=backend)(*args), serving(*args))
    assert backend.matches == 1


def test_backend_keeps_writes_to_inputs_and_autocast():
    def writing(a, b):
        b.add_(1)
        return swiglu(a, b)

    def casting(a, b):
        with torch.autocast("cpu"):
            return swiglu(a, b) - 1, a @ b

    a, b = torch.randn(2, 4, 4)
    backend, written = adapters.compile_backend(shifted, then="eager"), b.clone()
    assert_same(torch.compile(writing, backend=backend)(a, written), swiglu(a, b + 1) + 1)
    assert_same(written, b + 1)
    assert_same(torch.compile(casting, backend=backend)(a, b), (swiglu(a, b), casting(a, b)[1]))


def test_backend_keeps_the_edge_of_no_grad(tmp_path):
    def stopping(a, b):
        with torch.no_grad():
            gate = F.silu(a)
        return gate * b + a

    def with_a_table(a, b):
        with torch.no_grad():
            table = torch.arange(4.0).cos()
        return swiglu(a, b) + table

    spelled_out = fxs.rule(pattern=swiglu)(lambda a, b: a * a.sigmoid() * b)
    args = [torch.randn(3, 4, requires_grad=True) for _ in range(2)]
    for model in (stopping, with_a_table):
        backend = adapters.compile_backend(
            spelled_out, then="eager", dump=tmp_path / model.__name__
        )
        compiled = torch.compile(model, backend=backend)
        assert_same(*(torch.autograd.grad(f(*args).sum(), args) for f in (compiled, model)))
    # A block that stops no gradient does not send the rules to the lowered graph.
    (seen,) = (tmp_path / "with_a_table").glob("*.before.py")
    assert backend.matches == 1 and "aten.silu" in seen.read_text()
