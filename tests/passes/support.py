"""What the tests of the passes share."""

import functools
import json

import torch
from torch.utils import _pytree as pytree

import fxsurgery as fxs
from fxsurgery.ir import nodes
from tests.support import assert_same

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn
EXACT = {"rtol": 0, "atol": 0}


def calls(s):
    """The operators of the current program, in order, less those that only pick or check."""
    names = (nodes.op_name(node) for node in s.program.graph.nodes if node.op == "call_function")
    return [name for name in names if name not in ("getitem", "_assert_tensor_metadata")]


def only(s, op):
    """The arguments of the one call of ``op``."""
    (node,) = [node for node in s.program.graph.nodes if nodes.op_name(node) == op]
    return nodes.arguments(node)


def rewritten(model, inputs, action, matches=1, dynamic_shapes=None, **tolerances):
    """Apply ``action``, and check the count and that the results are the model's."""
    s = fxs.Surgery(model, inputs, dynamic_shapes=dynamic_shapes)
    step = s.apply(action)
    assert len(step.matches) == matches, step
    assert_same(s.module()(*inputs), model(*inputs), **tolerances)
    return s


def refusal(model, inputs, action):
    found = fxs.Surgery(model, inputs).find(action)
    assert not found
    assert found.refusals[0].error is None, found
    return found.refusals[0].reason


def recipe_of(name, rules, sites):
    """One pass, as the first release recorded it."""
    step = {"pass": name, "rules": rules, "sites": sites}
    text = json.dumps({"format": "fxsurgery recipe", "version": 1, "steps": [step]})
    return fxs.Recipe.from_json(text)


def sqnr(actual, expected):
    """Decibels of signal over error, across all outputs."""
    actual, expected = (
        torch.cat([leaf.detach().double().flatten() for leaf in leaves if torch.is_tensor(leaf)])
        for leaves in map(pytree.tree_leaves, (actual, expected))
    )
    return float(20 * torch.log10(expected.norm() / (actual - expected).norm()))


def normal(*shapes, dtype=torch.float32):
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


@functools.cache
def _edge_llama():
    return fxs.Surgery(fxs.Surgery(*_llama()).to_edge()).program


def _llama():
    from fxsurgery import demo

    return demo.tiny_llama(layers=1, dtype=torch.float32)


def check_on_edge_llama(action, matches):
    """Apply ``action`` to a one-layer Llama in edge form, and compare with the model."""
    model, inputs = _llama()
    s = fxs.Surgery(_edge_llama())
    step = s.apply(action)
    assert len(step.matches) == matches, step
    assert_same(s.exported().module()(*inputs), model(*inputs))
    return s
