"""Histories with several entries, and steps with several parts."""

import pytest
import torch.nn.functional as F

import fxsurgery as fxs
from fxsurgery.view.picture import layout
from tests.view.support import Page, codec, texts


@fxs.rule(pattern=lambda x: F.silu(x))
def to_relu(x):
    return x.relu()


@fxs.rule(pattern=lambda x: x.relu())
def to_clamp(x):
    return x.clamp(min=0)


@fxs.make_pass
def staged():
    return [[to_relu], [to_clamp]]


def test_one_drawing_holds_every_entry(tmp_path):
    drawing = fxs.draw(codec().entries, expand="*")
    theirs = layout.run_graphviz(drawing.graphviz.source, "svg", 20).decode()
    for svg in (drawing.svg, theirs):
        assert {"encode", "decode", "encoder", "decoder", "2 · tanh"} <= set(texts(svg))
        assert texts(svg).count("1 · silu") == 2
    assert drawing.save(tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


def test_within_draws_the_entries_that_run_the_module():
    entries = codec().entries
    shown = texts(fxs.draw(entries, within="decoder").svg)
    assert "2 · tanh" in shown and shown.count("1 · silu") == 1
    with pytest.raises(fxs.SurgeryError, match="Did you mean 'decoder'"):
        fxs.draw(entries, within="decodr")


def test_the_report_shows_each_entry_and_its_changes(tmp_path):
    s = codec()
    s.apply(to_relu)
    s.profile()
    page = s.save(tmp_path / "r.html").read_text(encoding="utf-8")
    assert "Entry encode" in page and "Entry decode" in page and "<h2>Time" in page
    assert page.count('class="box op added" data-key="n:relu"') == 2
    s.bypass("tanh")
    assert "<h2>Time" not in s.save(tmp_path / "r.html").read_text(encoding="utf-8")


def test_matches_edits_and_comparisons_follow_the_entry():
    s = codec()
    s.find(to_relu)
    page = Page(s).count("to_relu")
    assert page.send("walk", index=1).history["entry"] == "decode"
    page.send("edit", edit="bypass", node="silu")
    assert "silu" in s.entries["encode"].nodes and "silu" not in s.entries["decode"].nodes
    page.send("entry", name="encode").send("compare", left=0, right=1)
    assert page.history["entry"] == "decode" and page.stage["comparison"]["removed"] == 1
    assert len(eval(page.status["code"], {"fxs": fxs, "s": s}).removed) == 1
    assert page.send("entry", name="encode").stage["comparison"]["changes"] == 0


def test_a_failure_is_found_in_its_entry_through_the_parts_of_its_step():
    s = codec()
    s.apply(staged)
    assert len(s.steps[0].parts) == 4
    page = Page(s).send("verify")
    failure = page.results["error"]["failures"][-1]
    page.send("failure", index=failure["index"])
    assert page.history["entry"] == "decode" and page.details["node"] == "clamp"
    assert "failed" in page.marks["n:clamp"]["classes"]
    assert dict(page.details["facts"])["Made by"] == "staged (step 0)"
