"""The workbench without a browser: the page's messages in, the panels out."""

import gc
import weakref
from typing import Literal

import pytest
import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.view.picture import layout
from tests.support import use_rms_norm
from tests.view.support import Page, ignore_the_clock, texts


def test_statistics_are_those_of_the_real_value(s):
    state = torch.get_rng_state()
    facts = dict(Page(s).inspect("silu")["statistics"]["facts"])
    assert torch.equal(state, torch.get_rng_state())
    s.expose("silu")
    value = s.module()(*s.program.example_inputs[0])[1]["silu"].double()
    expected = {"Min": value.min(), "Max": value.max(), "Mean": value.mean(), "Std": value.std()}
    for name, figure in expected.items():
        assert float(facts[name]) == pytest.approx(figure.item(), rel=1e-3)


def test_statistics_count_what_is_not_finite():
    s = fxs.Surgery(lambda x: x.log(), (torch.tensor([-1.0, 0.0, 0.0, 1.0]),))
    facts = dict(Page(s).inspect("log")["statistics"]["facts"])
    assert (facts["NaN"], facts["Infinite"], facts["Max"]) == ("1", "2", "0")


def test_a_meta_model_is_drawn_and_says_why_it_has_no_statistics():
    s = fxs.Surgery(
        torch.nn.Linear(4, 4, device="meta").eval(), (torch.empty(2, 4, device="meta"),)
    )
    assert "meta device" in Page(s).inspect("linear")["statistics"]["problem"]


def test_the_inspector_names_the_step_that_made_a_node_and_shows_its_kernel(s):
    s.apply(passes.fuse_rope)
    s.apply(passes.decompose_sdpa)
    page = Page(s)
    rope = next(name for name, node in s.program.nodes.items() if "fxsurgery" in str(node.target))
    made = {
        name: dict(page.inspect(name)["facts"])["Made by"] for name in ("silu", "softmax", rope)
    }
    assert list(made.values()) == ["the capture", "decompose_sdpa (step 1)", "fuse_rope (step 0)"]
    assert "@triton.jit" in page.send("tab", name="kernel").listing["text"]


def test_an_argument_is_edited_as_a_literal_and_never_as_code(s):
    page = Page(s).send("edit", edit="set_argument", node="add", name="other", text="exit()")
    assert "not a Python literal" in page.status["notice"]["text"] and not s.steps
    page.send("edit", edit="set_argument", node="add", name="other", text="0.5")
    assert page.status["code"] == s.steps[0].code and "0.5" in s.steps[0].code


def test_options_are_controls_and_reach_the_call(s):
    @fxs.make_pass
    def swap(to: Literal["relu", "gelu"] = "relu", on: bool = True):
        return [fxs.rule(pattern=lambda x: F.silu(x))(lambda x: getattr(F, to)(x))] if on else []

    s.find(swap)
    page = Page(s).count("swap")
    choices = [option["choices"] for option in page.passes["chosen"]["options"]]
    assert choices == [["'relu'", "'gelu'"], ["False", "True"]]
    page.send("option", name="to", text="'gelu'").send("apply")
    assert page.status["code"] == "s.apply(swap(to='gelu'))" and len(s.select("gelu")) == 4


def test_refusals_are_listed_with_their_reason_and_lead_to_their_place(s):
    @fxs.rule(root=torch.ops.aten.silu)
    def never(at):
        fxs.refuse("not today")

    s.find(never)
    page = Page(s).count("never")
    (reason,) = page.passes["chosen"]["reasons"]
    assert reason["reason"] == "not today" and len(reason["places"]) == 4
    assert page.send("refusal", index=2).marks["n:silu_2"]["classes"] == ["refused", "selected"]


def test_a_rule_that_raises_spoils_only_its_own_row(s):
    s.rules["broken"] = fxs.rule(root=torch.ops.aten.silu, name="broken")(lambda at: 1 / 0)
    page = Page(s).count("broken").count("decompose_sdpa")
    rows = {row["name"]: row for row in page.passes["rows"]}
    assert "ZeroDivisionError" in rows["broken"]["error"] and rows["decompose_sdpa"]["count"] == 4


def pasted(page):
    namespace = {}
    exec(page.send("skeleton").details["skeleton"], namespace)
    return namespace["my_rule"]


@pytest.mark.parametrize(
    ("key", "matches"),
    [("g:norm", 9), ("g:layers.0.mlp", 4), ("n:scaled_dot_product_attention", 4)],
)
def test_a_skeleton_runs_as_pasted_and_matches_what_was_selected(s, key, matches):
    assert len(s.apply(pasted(Page(s).send("select", key=key))).matches) == matches


@pytest.mark.parametrize(
    "sizes", [None, ({0: torch.export.Dim.DYNAMIC},)], ids=["fixed", "dynamic"]
)
def test_a_skeleton_spells_sizes_infinities_and_several_results(sizes):
    def function(x):
        a, b = x.sin().view(x.shape[0], 2, 4).unbind(1)
        return a.masked_fill(b > 0, -torch.inf).exp()

    s = fxs.Surgery(function, (torch.randn(3, 8),), dynamic_shapes=sizes)
    page = Page(s).send("select", key="n:sin").send("select", key="n:masked_fill", add=True)
    (match,) = s.find(pasted(page))
    assert {"sin", "view", "unbind", "masked_fill"} <= {node.name for node in match.nodes}


def test_a_skeleton_spells_arithmetic_on_sizes():
    def function(x):
        return x.sin().view(x.shape[0] * 2, 4).cos()

    s = fxs.Surgery(function, (torch.randn(3, 8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    page = Page(s)
    for name in s.program.nodes:
        page.send("select", key=f"n:{name}", add=True)
    (match,) = s.find(pasted(page))
    assert {"sin", "view", "cos"} <= {node.name for node in match.nodes}


@pytest.mark.parametrize("lossy", [False, True])
def test_optimize_admits_fp8_only_when_asked(lossy, monkeypatch):
    ignore_the_clock(monkeypatch)
    s = fxs.Surgery(torch.nn.Linear(64, 64).eval(), (torch.randn(4, 64),))
    notice = Page(s).send("optimize", lossy=lossy).status["notice"]
    assert notice["tone"] == "done" and notice["text"].startswith("Kept ")
    assert ("quantize_fp8" in [step.name for step in s.steps]) == lossy


def test_time_sums_up_through_folded_groups(s):
    page = Page(s).send("profile")
    timed = s.last_profile.of(s.program)
    layers = sum(timed.module_ms[f"layers.{index}"] for index in range(4))
    assert page.marks["g:layers.0"]["badge"].endswith(f"{layers / sum(timed.node_ms.values()):.0%}")


def test_a_failure_is_found_although_a_later_step_rewrote_its_site(s):
    s.apply(use_rms_norm, within="norm")
    s.set_argument("rms_norm", "eps", 0.5)
    s.apply(passes.replace_with_triton, within="norm")
    page = Page(s).send("verify")
    (failure,) = page.results["error"]["failures"]
    page.send("failure", index=failure["index"])
    assert page.details["subtitle"].startswith("fxsurgery.")
    assert "failed" in page.marks[f"n:{page.details['node']}"]["classes"]

    page.send("jump", count=1)
    assert page.results["error"]["stale"] and not page.results["error"]["failures"][0]["located"]
    assert not any("failed" in mark["classes"] for mark in page.marks.values())


def test_a_view_too_large_offers_a_smaller_one(s, monkeypatch):
    monkeypatch.setattr(layout, "MOST_BOXES", 32)
    page = Page(s).send("toggle", key="g:layers.0").send("toggle", key="g:layers.0.self_attn")
    assert "too many to lay out" in page.stage["panes"][0]["problem"]
    page.send("focus", key=page.stage["smaller"]["key"])
    assert "q_proj · linear" in page.texts


def test_the_display_bundle_holds_the_widget_and_a_picture(s):
    data, _ = s._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in data
    assert "layers.0–3" in texts(data["image/svg+xml"])


@pytest.mark.parametrize("noise", [False, True])
def test_an_exported_picture_is_what_its_call_draws(s, noise, tmp_path):
    page = Page(s).send("noise", shown=noise).send("toggle", key="g:layers.0")
    page.send("toggle", key="g:layers.0.input_layernorm")
    page.send("export", path=str(tmp_path / "g.svg"))
    assert "self_attn" in texts(written := (tmp_path / "g.svg").read_text(encoding="utf-8"))
    assert eval(page.status["code"], {"fxs": fxs, "s": s}).read_text(encoding="utf-8") == written
    page.send("export", path=str(tmp_path / "m.txt"))
    assert page.status["notice"]["tone"] == "error" and not (tmp_path / "m.txt").exists()


def test_a_closed_workbench_lets_go(s):
    widget = fxs.Workbench(s)
    reference = weakref.ref(widget)
    widget.close()
    del widget
    gc.collect()
    assert reference() is None and s._observers == []


@pytest.mark.parametrize(
    "call",
    [
        lambda x, *rest: fxs.ops.linear_epilogue(x, x, *rest),
        lambda x, *rest: fxs.ops.decode_linear(x, [x], *rest),
    ],
)
def test_the_kernel_tab_shows_a_generated_epilogue(call):
    s = fxs.Surgery(lambda x: call(x, [], "v1; return f32 acc"), torch.ones(2, 16))
    text = Page(s).send("tab", name="kernel").listing["text"]
    assert "def epilogue(acc" in text
