"""Small random Hugging Face models through every pass, alone and in turn."""

import functools
from importlib.metadata import version

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from tests.passes.support import BF16, sqnr
from tests.support import assert_same, family_surgery, hugging_face, reloaded

FAMILIES = ("Llama", "Qwen3", "Gemma", "Mistral", "GPT2", "Bert", "ViT", "T5")
# Matches in two layers, in the order of FAMILIES. T5 has two in its encoder and two in its decoder.
ALONE = {
    "cleanup": (50, 66, 62, 54, 29, 19, 16, 106),
    "fuse_sdpa": (0, 0, 0, 0, 0, 0, 0, 0),
    "simplify_attention": (2, 2, 2, 2, 2, 2, 2, 2),  # T5 keeps its position biases.
    "decompose_sdpa": (2, 2, 2, 2, 2, 2, 2, 6),
    "replace_with_triton": (4, 4, 4, 4, 7, 7, 7, 6),
    "fuse_rms_norm": (5, 9, 5, 5, 0, 0, 0, 12),
    "fuse_layer_norm": (0, 0, 0, 0, 4, 4, 4, 0),
    "fuse_experts": (0, 0, 0, 0, 0, 0, 0, 0),
    "fuse_rope": (4, 4, 4, 4, 0, 0, 0, 0),
    "fold_batch_norm": (0, 0, 0, 0, 0, 0, 0, 0),
    "merge_lora": (0, 0, 0, 0, 0, 0, 0, 0),
    "merge_linears": (4, 4, 4, 4, 0, 2, 2, 6),
    "quantize_fp8": (15, 15, 15, 15, 9, 13, 13, 33),
    "quantize_weights": (15, 15, 15, 15, 9, 13, 13, 33),
    "tensor_parallel": (0, 0, 0, 0, 0, 0, 0, 0),  # By default there is one rank.
    "fuse_quant": (0, 0, 0, 0, 0, 0, 0, 0),
    "fuse_decode": (0, 0, 0, 0, 0, 1, 1, 26),  # The poolers, and a decoder of 14 rows.
    "fuse_epilogue": (6, 6, 6, 6, 6, 7, 7, 14),
}
LOSSLESS = ("merge_linears", "fuse_rms_norm", "fuse_rope", "replace_with_triton")
IN_TURN = {
    **{name: ALONE[name] for name in LOSSLESS},
    "quantize_fp8": (9, 9, 9, 9, 9, 9, 9, 23),
    "fuse_quant": (7, 7, 7, 7, 0, 0, 0, 10),
}
FP8_DB, INT8_DB = 18, 36  # The error adds up over the layers of a random model.


def outputs(s, module=None):
    args, kwargs = s.program.example_inputs
    with torch.no_grad():
        return (module or s.module())(*args, **kwargs)


@functools.cache
def original(family):
    return outputs(family_surgery(family))


@pytest.mark.parametrize("name", passes.BUILTIN)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_pass_alone(family, name):
    s = family_surgery(family)
    step = s.apply(passes.BUILTIN[name])
    # How many no-ops a model has changes with each release of transformers.
    if name == "cleanup" and not version("transformers").startswith("5.27."):
        assert step.matches
    else:
        assert len(step.matches) == ALONE[name][FAMILIES.index(family)], step
    if name == "quantize_fp8":
        assert sqnr(outputs(s), original(family)) > FP8_DB
    elif name == "quantize_weights":
        assert sqnr(outputs(s), original(family)) > INT8_DB
    elif step.matches:
        assert_same(outputs(s), original(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_passes_in_turn(family):
    s = family_surgery(family)
    for name, counts in IN_TURN.items():
        before = outputs(s)
        step = s.apply(passes.BUILTIN[name])
        assert len(step.matches) == counts[FAMILIES.index(family)], step
        if name == "quantize_fp8":
            assert sqnr(outputs(s), before) > FP8_DB
        else:
            assert_same(outputs(s), before)
    assert_same(outputs(s, reloaded(s)), outputs(s))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "GPT2", "Bert"])
def test_a_padded_batch_of_any_size(family, device):
    def batch(rows, length):
        ids = torch.randint(3, 96, (rows, length), device=device)
        mask = torch.ones_like(ids)
        mask[0, length // 2 :] = 0
        return {"input_ids": ids, "attention_mask": mask}

    model, example = hugging_face(family)[0].to(device), batch(2, 12)
    sizes = {0: torch.export.Dim.DYNAMIC(max=8), 1: torch.export.Dim.DYNAMIC(max=64)}
    s = fxs.Surgery(model, example, dynamic_shapes=dict.fromkeys(example, sizes))
    for name in LOSSLESS:
        step = s.apply(passes.BUILTIN[name])
        assert len(step.matches) == ALONE[name][FAMILIES.index(family)], step
    assert s.apply(passes.fuse_epilogue).matches
    for given in (batch(3, 7), batch(5, 64)):
        with torch.no_grad():
            assert_same(s.module()(**given)[0], model(**given)[0])


def moves_memory(node):
    value, first = nodes.value_of(node), nodes.value_of(node.all_input_nodes[0])
    if nodes.op_name(node) == "reshape":  # It copies unless the strides allow a view.
        like = torch.empty_strided(first.shape, first.stride())
        return like.reshape(value.shape).data_ptr() != like.data_ptr()
    views = ("getitem", "view", "transpose", "unsqueeze", "expand", "split_with_sizes", "alias")
    return nodes.op_name(node) not in views


@pytest.mark.parametrize(
    "order",
    [
        [*LOSSLESS, "quantize_fp8", "fuse_quant"],
        ["quantize_fp8", "fuse_quant", *reversed(LOSSLESS)],
        ["replace_with_triton", "quantize_fp8", "merge_linears", "fuse_quant", "fuse_rope"],
    ],
    ids=lambda order: order[0],
)
def test_a_llama_layer_ends_as_kernels_and_views_in_any_order(order):
    s = family_surgery("Llama", BF16)
    for name in ("simplify_attention", *order):
        s.apply(passes.BUILTIN[name])
    layer = [
        nodes.op_name(node).removeprefix("fxsurgery.")
        for node in s.program.graph.nodes
        if nodes.is_within(nodes.module_path(node), "model.layers.1") and moves_memory(node)
    ]
    assert layer == [
        *("add_rms_norm_quantize", "scaled_linear", "rope", "rope", "attention"),
        *("quantize", "scaled_linear"),
        *("add_rms_norm_quantize", "scaled_linear", "gated_quantize", "scaled_linear"),
    ]
