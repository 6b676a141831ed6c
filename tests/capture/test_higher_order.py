"""Operators that take functions: they are kept, dissolved, or refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxsurgery as fxs
from fxsurgery import passes
from tests.support import assert_same, count

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

SLOPES = torch.tensor([0.5, -0.25])


def by_distance(q):
    return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score - (i - j).abs())


def causal_with_slopes(q):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device="cpu")
    return flex_attention(q, q, q, lambda score, b, h, i, j: score + SLOPES[h] * j, mask)


def mapped(q):
    return torch.vmap(lambda row: row.sum(0).sin() * 1)(q)


def looped(q):
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), q))[1]


def scanned(q):
    return scan(lambda total, row: (total + row, total * row), torch.zeros(16), q[0, 0])[1]


@pytest.mark.parametrize("model", [by_distance, causal_with_slopes, mapped, looped, scanned])
def test_from_capture_to_a_file(model, tmp_path):
    q = torch.randn(1, 2, 16, 16)
    s = fxs.Surgery(model, (q,))
    s.apply(passes.cleanup)
    s.insert_after("q", torch.clone)
    assert s.verify().ok
    other = torch.randn_like(q)
    assert_same(s.module()(other), model(other))
    assert_same(torch.export.load(s.save(tmp_path / "m.pt2")).module()(other), model(other))


def test_flex_attention_is_drawn():
    pytest.importorskip("graphviz")
    s = fxs.Surgery(by_distance, (torch.randn(1, 2, 16, 16),))
    assert "flex_attention" in fxs.draw(s.program).svg


def test_a_score_function_is_not_rewritten():
    s = fxs.Surgery(by_distance, (torch.randn(1, 2, 16, 16),))
    found = s.find(fxs.rule(pattern=lambda x: x.abs())(lambda x: x * x.sign()))
    assert not found and "for each score" in found.refusals[0].reason


def attention(q):
    return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize(
    ("replacement", "kept"),
    [(lambda q: flex_attention(q, q, q), 1), (lambda q: torch.vmap(manual)(q), 0)],
)
def test_as_a_replacement(replacement, kept):
    q = torch.randn(1, 2, 16, 16)
    s = fxs.Surgery(attention, (q,))
    step = s.apply(fxs.rule(pattern=attention)(replacement))
    assert step.matches, step
    assert count(s, "flex_attention") == kept
    s.verify().raise_if_failed(strict=True)
    assert_same(s.module()(q), attention(q))


def test_a_value_that_tracing_cannot_follow_is_no_constant():
    @fxs.rule(root="sin")
    def closing_over_a_fake(at):
        fake = at.value(at.node)
        return at.replace(lambda x: torch.cat([x[:2], fake[2:]]), at.args["self"])

    found = fxs.Surgery(torch.sin, (torch.randn(4),)).find(closing_over_a_fake)
    assert not found and "cannot follow" in found.refusals[0].reason


def manual(q):
    return (q @ q.mT / 4).softmax(-1) @ q


def test_a_triton_launch_is_refused_in_a_replacement_and_kept_in_a_model():
    triton = pytest.importorskip("triton")

    def kernel(out, x):
        pass

    wrapped = triton.runtime.JITFunction(kernel)

    def launch(x):
        out = torch.empty_like(x)
        torch.library.wrap_triton(wrapped)[(1,)](out, x)
        return out

    s = fxs.Surgery(torch.sin, (torch.randn(4),))
    found = s.find(fxs.rule(pattern=lambda x: x.sin())(launch))
    assert not found and "triton_kernel" in found.refusals[0].reason
    s = fxs.Surgery(launch, (torch.randn(4),))  # In a model it stays, with its writes declared.
    s.apply(fxs.passes.cleanup)
    assert "triton_kernel_wrapper_functional" in str(s.program.graph)
