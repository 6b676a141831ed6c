"""The cards of the Results panel."""

import sys

import torch
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery.ir import compiler_shims
from fxsurgery.view import workbench
from fxsurgery.view.workbench.stretches import uncovered
from tests.quantization.support import mlp
from tests.view.support import Page, ignore_the_clock

NEW_CARD = """
from fxsurgery.view.workbench.card import Card

class SizeCard(Card):
    name, overlay_label, scale = "size", "Size", {"low": "few", "high": "many", "label": "nodes"}

    def on_size(self):
        self.controller.measure("Sizing", "s.summary()", self.surgery.summary, self)

    def content(self):
        return {"headline": f"{len(self.surgery.program.nodes)} nodes"}

    def overlay(self):
        return self

    def mark(self, marks):
        marks.add("heated", marks.scene.boxes)
"""


def test_a_card_with_its_action_and_overlay_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "size_card.py").write_text(NEW_CARD)
    monkeypatch.setattr(workbench, "__path__", [*workbench.__path__, str(tmp_path)])
    page = Page(fxs.Surgery(torch.sin, (torch.randn(2),))).send("size")
    del sys.modules[f"{workbench.__name__}.size_card"], workbench.size_card
    assert page.results["order"] == ["size"] and page.results["size"]["headline"] == "3 nodes"
    assert page.stage["overlay"] == "size" and "heated" in page.marks["n:sin"]["classes"]


def test_the_waterfall_starts_from_eager_and_the_compiler_and_goes_stale(monkeypatch):
    ignore_the_clock(monkeypatch)
    # Inductor's own work is tested with the runtime, and takes long.
    monkeypatch.setattr(compiler_shims, "compile_with_inductor", lambda graph, *_: graph)
    s = fxs.Surgery(lambda x: F.silu(x) * x.sin(), (torch.randn(2, 8),))
    page = Page(s).send("optimize", compile=True)
    assert page.status["code"] == "s.optimize(compile=True)"
    bars = page.results["optimize"]["bars"]
    labels = ["eager", "torch.compile", "replace_with_triton", "compile", "optimized"]
    assert [bar["label"] for bar in bars] == labels
    assert all(0 <= bar["from"] <= bar["to"] <= 1 for bar in bars)
    assert not page.results["optimize"]["stale"] and page.send("undo").results["optimize"]["stale"]
    assert page.send("decision", index=0).stage["comparison"]["steps"] == (0, 1)


def test_stretches_count_their_bytes_and_flops_and_alike_ones_are_one():
    def function(x, w):
        for _ in range(2):
            x = (x @ w).sin().cumsum(0)
        return x

    s = fxs.Surgery(function, (torch.randn(4, 8), torch.randn(8, 8)))
    found = {each.title: each for each in uncovered(s.profile().of(s.program), ())}
    figures = {title: (len(each.places), each.bytes, each.flops) for title, each in found.items()}
    assert figures == {
        "matmul": (2, 2 * 4 * (32 + 64 + 32), 2 * 2 * 4 * 8 * 8),
        "sin, cumsum": (2, 2 * 4 * (32 + 32), 0),
    }
    assert set(found["matmul"].bounds(torch.device("cpu"))) == {"memory", "arithmetic"}


def test_advice_leaves_out_what_a_pass_covers_and_lapses_with_its_program():
    s = fxs.Surgery(lambda x: (F.silu(x) * x).cumsum(0), (torch.randn(8, 8),))
    page = Page(s).send("attach", view="a").send("profile").send("dismiss")
    assert [row["title"] for row in page.results["time"]["advice"]["rows"]] == ["cumsum"]
    s.bypass("silu")
    assert "Run Profile again" in page.send("stretch", index=0).status["notice"]["text"]
    assert page.results["time"]["stale"] and page.results["time"]["advice"] is None


def ranked(action):
    s = fxs.Surgery(mlp(64, 64, 64, 8), torch.randn(8, 64))
    s.find(action)
    page = Page(s)
    assert page.count(action.name).passes["chosen"]["lossy"]
    return page.send("sensitivity"), s


def test_a_click_leaves_a_layer_out_of_a_lossy_pass():
    page, s = ranked(fxs.passes.quantize_weights)
    assert (
        page.stage["overlay"] == "sensitivity" and "heated" in page.marks["n:linear_1"]["classes"]
    )
    for key in ("n:linear", "n:linear_1", "n:linear", "n:gelu"):
        page.send("leave_out", key=key)
    assert page.marks["n:linear_1"]["badge"] == "left out"
    card = page.results["sensitivity"]
    assert [bar["text"] for bar in card["bars"]].count("left out") == 1
    page.send(**card["buttons"][0]["message"])
    assert s.steps[0].code == "s.apply(passes.quantize_weights(skip=['2']))"
    assert page.results["sensitivity"]["stale"] and not page.stage["overlay"]


def test_a_rule_of_ones_own_is_applied_at_the_sites_that_stay():
    page, s = ranked(
        fxs.rule(pattern=lambda x: F.gelu(x), accuracy="lossy", name="rough")(lambda x: x.relu())
    )
    page.send("leave_out", index=0).send("apply_the_rest")
    assert [match.module for match in s.steps[0].matches] == [s.last_sensitivity[1].module]


def test_a_search_shows_loss_against_size():
    s = fxs.Surgery(mlp(64, 64, 64, 8), torch.randn(8, 64))
    s.optimize(lossy=True, min_sqnr_db=30, goal="size")
    bars = Page(s).results["plans"]["bars"]
    assert (bars[0]["note"], bars[0]["to"]) == ("Before", 1)
    assert [bar["to"] < 0.4 for bar in bars if bar["kind"] == "kept"] == [True]
