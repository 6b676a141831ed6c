"""A gradient is the reference's, or an error."""

import pytest
import torch
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery import demo, ops, passes
from tests.ops.test_definitions import examples

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
DIFFERENTIABLE = [
    "attention",
    "gated",
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "rope",
    "linear_epilogue",
    *("structured_attention", "rotary", "add_layer_norm", "modulated_layer_norm", "experts"),
    *("decode_linear", "decode_attention", "group_norm_silu", "hadamard", "conv_epilogue"),
    *("dequantize", "packed_linear", "packed_epilogue", "packed_experts"),
]


def with_leaves(name, device):
    def leaf(x):
        return x.to(device).requires_grad_(x.is_floating_point() and x.itemsize > 1)

    args = pytree.tree_map_only(torch.Tensor, leaf, examples()[name])
    return args, [x for x in pytree.tree_leaves(args) if getattr(x, "requires_grad", False)]


def loss(results):
    return sum(
        (x.float() * x.new_ones(x.shape).float().cumsum(-1)).sum()
        for x in pytree.tree_leaves(results)
    )


@DEVICES
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_gradient_is_the_references(name, device):
    op, (args, leaves) = getattr(ops, name), with_leaves(name, device)
    actual, expected = (torch.autograd.grad(loss(f(*args)), leaves) for f in (op, op.reference))
    torch.testing.assert_close(actual, expected)
    torch.library.opcheck(op.overload, args, test_utils="test_autograd_registration")


@DEVICES
@pytest.mark.parametrize("name", sorted(set(examples()) - set(DIFFERENTIABLE)))
def test_the_others_raise_on_backward(name, device):
    args, _ = with_leaves(name, device)
    writes = "written" in getattr(ops, name).roles
    if writes:
        schema = getattr(ops, name).overload._schema.arguments
        args = [x.detach() if each.is_write else x for x, each in zip(args, schema, strict=False)]
    results = getattr(ops, name)(*args)
    results = pytree.tree_leaves(args[0] if results is None else results)
    results = [x for x in results if x.requires_grad]
    with pytest.raises(fxs.SurgeryError, match=f"{name} has no gradient"):
        sum(x.float().sum() for x in results).backward()


def test_one_tensor_as_two_operands_and_second_derivatives():
    x = torch.randn(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: ops.gated(x, x, "silu"), (x,))
    assert torch.autograd.gradcheck(lambda x: ops.gated(x, x, "silu"), (x,))


def test_a_quantised_program_compiles_with_gradients_on():
    model, (ids,) = demo.tiny_llama(1)
    s = fxs.Surgery(model, (ids,))
    s.apply(passes.quantize_fp8)
    result = torch.compile(s.module(), backend="aot_eager", fullgraph=True)(ids)
    with pytest.raises(fxs.SurgeryError, match="has no gradient"):
        result.sum().backward()


@DEVICES
@pytest.mark.parametrize("in_a_module", [False, True])
def test_a_write_is_known_to_autograd(device, in_a_module):
    result, packed = (x.to(device) for x in examples()["silu_and_mul"])

    def write(result, packed):
        ops.silu_and_mul(result, packed)
        return packed + 1

    call = fxs.Surgery(write, (result, packed)).module() if in_a_module else write
    for _ in range(3):
        saved = result * torch.ones((), requires_grad=True)
        call(result, packed)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()
