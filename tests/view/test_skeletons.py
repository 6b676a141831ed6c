"""Make a rule, and Make a kernel: the text matches the nodes that it came from, or is refused."""

import pytest
import torch

import fxsurgery as fxs
from fxsurgery import passes
from tests.view.support import Page

DYNAMIC = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=64)},)


def selected(s, names):
    page = Page(s)
    for name in names:
        page.send("select", key=f"n:{name}", add=True)
    return page


def matched(s, names):
    page, namespace = selected(s, names).send("skeleton"), {}
    assert page.status["notice"] is None
    exec(page.details["skeleton"], namespace)
    return [{node.name for node in match.nodes} for match in s.find(namespace["my_rule"])]


@pytest.mark.parametrize("sizes", [None, DYNAMIC], ids=["fixed", "dynamic"])
def test_a_rule_of_decomposed_attention_matches_it(sizes):
    s = fxs.Surgery(*fxs.demo.tiny_llama(layers=1), dynamic_shapes=sizes)
    (site,) = s.apply(passes.decompose_sdpa).sites
    (found,) = matched(s, [node.name for node in site.after.nodes])
    assert {"softmax", "matmul", "matmul_1"} <= found


@pytest.mark.parametrize("sizes", [None, (*DYNAMIC, None)], ids=["fixed", "dynamic"])
def test_a_rule_of_an_index_matches_it(sizes):
    def function(x, rows):
        return x[rows].exp()

    s = fxs.Surgery(function, (torch.randn(5, 6), torch.tensor([0, 1])), dynamic_shapes=sizes)
    assert matched(s, ["index", "exp"]) == [{"index", "exp"}]


def test_a_rule_that_no_pattern_can_express_checks_its_nodes_one_by_one():
    def function(x, weight):
        return torch.conv3d(x, weight, groups=3).view(2, 9, -1)[:, :, 26].exp()

    s = fxs.Surgery(function, (torch.randn(2, 6, 5, 5, 5), torch.randn(9, 2, 3, 3, 3)))
    names = ["conv3d", "view", "select", "exp"]
    assert "@fxs.rule(root=" in selected(s, names).send("skeleton").details["skeleton"]
    assert matched(s, names) == [set(names)]


@pytest.mark.parametrize("action", ["skeleton", "kernel"])
def test_what_cannot_be_made_is_refused_with_its_reason(action):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    page = selected(fxs.Surgery(function, (torch.randn(3),)), ["gt", "cond"]).send(action)
    assert page.status["notice"]["text"] == "A pattern cannot hold cond. Leave cond out."
    assert not page.details["skeleton"]
