"""What every operator owes PyTorch's tracers and its users' saved programs."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fxsurgery import ops
from fxsurgery.passes.weights.grids import Format, nearest

FP8 = torch.float8_e4m3fn
TOKEN, STATIC, GROUP = "fp8_e4m3,token", "fp8_e4m3,static", "int8,group128"
NORM = (1e-6, "after_cast")
EPILOGUE = "v1; t0 = add(acc, tile0); return f16 t0"


def examples(batch=3, length=5):
    def rows(width=128):
        return torch.randn(batch, length, width)

    def heads(count):
        return torch.randn(batch, length, count, 8).transpose(1, 2)

    def one(count):
        return torch.randn(2, count, 1, 8)

    def slots():
        return torch.randn(2, 2, 11, 8)

    angles, position = [torch.randn(length, 4) for _ in "ab"], torch.tensor([6])
    tokens, stacks = torch.randn(batch, 8).round(), torch.randn(4, 2, 8).round()  # Exact sums.
    padded = torch.randn(4, 2, 16).round(), torch.randn(4, 8, 16).round()
    routed = torch.rand(batch, 4).topk(2)[::-1]
    gain, scale, mask = torch.randn(128), torch.tensor(0.1), torch.randn(length, length) > 0
    linear = (rows().to(FP8), rows(1), torch.randn(16, 128).to(FP8), torch.rand(16))
    codes, scales = nearest(torch.randn(16, 128).round(), Format("int4", 64))
    of_experts = [(each.to(torch.int8), torch.ones(*each.shape[:2], 1, 1)) for each in padded]
    return {
        "dequantize": (codes, scales, 100),
        "packed_linear": (rows(), codes, scales, torch.randn(16)),
        "packed_epilogue": (rows(), [codes], [scales], [rows(16)], EPILOGUE),
        "packed_experts": (
            tokens,
            *(c for c, _ in of_experts),
            *routed,
            *(s for _, s in of_experts),
            "silu",
        ),
        "attention": (heads(4), heads(2), heads(2), mask, True, 0.3),
        "quantize": (rows(256), None, GROUP),
        "gated": (rows(), rows(), "gelu_tanh"),
        "gated_quantize": (rows(), rows(), scale, "silu", STATIC),
        "scaled_linear": (*linear, torch.randn(16), torch.bfloat16),
        "silu_and_mul": (rows(), rows(256)),
        "static_scaled_fp8_quant": (rows().to(FP8), rows(), scale),
        "silu_and_mul_quant": (rows().to(FP8), rows(256), scale),
        "rms_norm": (rows(), gain, *NORM),
        "add_rms_norm": (rows(), rows(), gain, *NORM),
        "rms_norm_quantize": (rows(), gain, None, *NORM, "int8,tensor"),
        "add_rms_norm_quantize": (rows(), rows(), gain, None, *NORM, TOKEN),
        "layer_norm": (rows(), gain, gain + 1, 1e-5),
        "rope": (heads(4), torch.randn(length, 8), torch.randn(length, 8)),
        "rotary": ([heads(4), heads(2)], *angles, [torch.randn(8), torch.randn(8)], True),
        "add_layer_norm": (rows(), rows(), gain, gain + 1, 1e-5),
        "modulated_layer_norm": (rows(), *[torch.randn(batch, 1, 128) for _ in "ab"], 1e-5),
        "group_norm_silu": (rows().mT, gain, gain + 1, 4, 1e-5),
        "hadamard": (rows(), 32),
        "conv_epilogue": (
            *(heads(4).round(), torch.randn(16, 2, 2, 4).round()),
            *([torch.randn(batch, 2, length, 16)], EPILOGUE, [2, 1], [0, 1, 0, 1], [1, 1], 2),
        ),
        "structured_attention": (
            heads(4),
            heads(2),
            heads(2),
            mask,
            2,
            0,
            0.3,
            9.0,
            gain[:4, None, None],
        ),
        "decode_attention": (one(4), slots(), slots(), None, position[0], position[0] + 4),
        "append_and_attend": (one(4), one(2), one(2), slots(), slots(), position),
        "decode_linear": (torch.randn(2, 128), [torch.randn(16, 128)], [], "v1; return f32 acc"),
        "experts": (tokens, stacks, torch.randn(4, 8, 1), *routed, "silu"),
        "linear_epilogue": (rows().half(), torch.randn(16, 128).half(), [rows(16)], EPILOGUE),
    }


each_op = pytest.mark.parametrize("name", examples())


def filled(given, argument):
    return next(given) if argument is ... else argument


class Calls(torch.nn.Module):
    """Calls each named function, with the tensors of its example replaced by the given ones."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.constants = pytree.tree_map_only(torch.Tensor, lambda _: ..., examples())

    def forward(self, tensors):
        results = {}
        for name, function in self.functions.items():
            given = iter(tensors[name])
            args = pytree.tree_map(partial(filled, given), self.constants[name])
            result = function(*args)
            results[name] = args[0].clone() if result is None else result
        return results


def tensors_of(arguments):
    return {
        name: list(filter(torch.is_tensor, pytree.tree_leaves(args)))
        for name, args in arguments.items()
    }


def export_with_free_batch_and_length(functions, length=None):
    free = {3: torch.export.Dim("batch", min=2), 5: length or torch.export.Dim("length", min=2)}
    tensors = tensors_of(examples())
    shapes = pytree.tree_map(lambda t: [free.get(size) for size in t.shape], tensors)
    return torch.export.export(Calls(functions), (tensors,), dynamic_shapes=(shapes,))


def assert_gives_the_ops_results_at_other_sizes(program):
    tensors = tensors_of(examples(2, 7))
    direct = Calls({name: getattr(ops, name) for name in tensors})
    results = [run(pytree.tree_map(torch.clone, tensors)) for run in (program.module(), direct)]
    torch.testing.assert_close(*pytree.tree_map(torch.Tensor.float, results), rtol=0, atol=0)


def test_every_op_has_an_example():
    assert {name for name in ops.__all__ if name.islower()} == set(examples())


@each_op
def test_opcheck(name):
    args = examples()[name]
    checks = ["test_faketensor"]
    # The schema check compares inputs with allclose, which has no FP8 kernel.
    if not any(torch.is_tensor(arg) and arg.dtype == FP8 for arg in args):
        checks.append("test_schema")
    outcome = torch.library.opcheck(getattr(ops, name).overload, args, test_utils=checks)
    assert outcome == dict.fromkeys(checks, "SUCCESS")


@pytest.fixture(scope="module")
def program():
    return export_with_free_batch_and_length({name: getattr(ops, name) for name in examples()})


def symbolic_arguments(program, name):
    (node,) = program.graph.find_nodes(op="call_function", target=getattr(ops, name).overload)
    return torch.fx.map_arg(node.args, lambda operand: operand.meta["val"])


@each_op
def test_preconditions_and_launchers_add_no_guard(program, name):
    pytest.importorskip("triton")
    from fxsurgery.kernels.launch import traceable

    args = symbolic_arguments(program, name)
    guards = pytree.tree_leaves(args)[0].fake_mode.shape_env.guards
    before = len(guards)
    assert getattr(ops, name).unfit(*args) is None
    with traceable():
        trace = make_fx(Calls({name: getattr(ops, name).kernel}), tracing_mode="symbolic")
        assert "triton_kernel_wrapper" in trace(tensors_of({name: args})).code
    assert [str(guard.expr) for guard in guards[before:]] == []


def test_a_saved_program_runs_at_other_sizes(program, tmp_path):
    torch.export.save(program, tmp_path / "ops.pt2")
    assert_gives_the_ops_results_at_other_sizes(torch.export.load(tmp_path / "ops.pt2"))


def test_references_trace_with_symbolic_sizes():
    references = {name: getattr(ops, name).reference for name in examples()}
    # For a named size, torch 2.11 cannot prove min(8 * n, 16 * n) == 8 * n in its own reshape.
    length = torch.export.Dim.DYNAMIC if torch.__version__ < "2.13" else None
    program = export_with_free_batch_and_length(references, length)
    assert_gives_the_ops_results_at_other_sizes(program)


def test_writing_ops_functionalise():
    def fused(packed, scale):
        result = packed.new_empty(3, 5, 128, dtype=FP8)
        ops.silu_and_mul_quant(result, packed, scale)
        return result.float()

    args = examples()["silu_and_mul_quant"][1:]
    assert torch.equal(
        torch.compile(fused, backend="aot_eager", fullgraph=True)(*args), fused(*args)
    )


def test_importing_the_ops_leaves_triton_alone():
    code = "import sys, fxsurgery.ops; print([m for m in sys.modules if 'triton' == m[:6]])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("version", [1, 2])
def test_released_schemas_are_unchanged(version):
    released = Path(__file__).parents[1] / "fixtures" / f"schemas.format{version}.txt"
    now = {str(getattr(ops, name).overload._schema) for name in examples()}
    assert set(released.read_text(encoding="utf-8").splitlines()) <= now
