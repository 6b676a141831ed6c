import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.ir import nodes
from fxsurgery.view.picture import layout, metrics, routing
from tests.view.support import AWKWARD, Codec, awkward_model, deep, shared, texts

graphviz = pytest.importorskip("graphviz")


@pytest.fixture(params=["system dot", "no system dot"])
def any_graphviz(request, monkeypatch, tmp_path):
    if request.param == "no system dot":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif shutil.which("dot") is None:
        pytest.skip("needs Graphviz's dot on PATH")
    layout._placed.cache_clear()


def layer_titles(drawing):
    return [
        text for text in texts(drawing.svg) if text and text.startswith(("layers", "block", "×"))
    ]


def test_a_drawing_folds_layers_and_saves_in_three_formats(s, any_graphviz, tmp_path):
    drawing = fxs.draw(s.program)
    assert layer_titles(drawing) == ["layers.0–3", "×4"]
    assert {"lm_head · linear", "weight bf16[256, 128]", "bf16[2,32,128]", "Matmul"} <= set(
        texts(drawing.svg)
    )
    assert isinstance(drawing.graphviz, graphviz.Digraph)
    assert drawing.save(tmp_path / "g.svg").read_text(encoding="utf-8") == drawing.svg
    assert drawing.save(tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")
    assert "×4" in drawing.save(tmp_path / "g.dot").read_text(encoding="utf-8")


def test_awkward_names_show_as_typed_in_our_svg_and_in_graphvizs(any_graphviz):
    program = fxs.Surgery(*awkward_model()).program
    for expand in ((), "*"):
        drawing = fxs.draw(program, expand=expand)
        theirs = layout.run_graphviz(drawing.graphviz.source, "svg", 20).decode()
        for svg in (drawing.svg, theirs):
            assert {f"parts.{name}" for name in AWKWARD} <= set(texts(svg))


def test_a_layer_that_surgery_changed_stands_apart(s):
    s.apply(passes.decompose_sdpa, within="layers.2")
    assert layer_titles(fxs.draw(s.program)) == ["layers.0–1", "×2", "layers.2", "layers.3"]
    s.apply(passes.decompose_sdpa)
    assert layer_titles(fxs.draw(s.program)) == ["layers.0–3", "×4"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s.set_argument("add", "other", 1e-5),
        lambda s: s.replace("add_3", lambda x, y: y + x),
    ],
    ids=["a literal", "the wiring"],
)
def test_the_smallest_difference_sets_a_layer_apart(s, edit):
    edit(s)
    assert layer_titles(fxs.draw(s.program))[:2] == ["layers.0", "layers.1–3"]


def test_values_that_feed_every_layer_are_ports_and_not_edges(s):
    drawing = fxs.draw(s.program, expand="layers.?")
    shown = texts(drawing.svg)
    assert shown.count("cos") == shown.count("sin") == 1 + 4
    assert 'data-tail="g:rotary"' not in drawing.svg


def test_edges_only_go_down_and_never_through_a_box(s, any_graphviz):
    s.apply(passes.decompose_sdpa)
    scene = fxs.draw(s.program, expand="layers.1.*")._scenes["forward"]
    placed = layout.lay_out(scene)
    assert set(placed.routes) == {link for link in scene.links if link.drawn}
    boxes = [placed.places[box] for box in scene.boxes.values()]
    for route in placed.routes.values():
        heights = [y for _, y in route.points]
        assert heights == sorted(heights)
        for x, y in routing._sampled(route.points):
            assert not any(a < x < a + wide and b < y < b + high for a, b, wide, high in boxes)


def test_noise_is_hidden_until_asked_for():
    program = fxs.Surgery(fxs.demo.RMSNorm(8).eval(), (torch.randn(2, 8),)).program
    quiet, noisy = (texts(fxs.draw(program, noise=n).svg) for n in (False, True))
    assert "rsqrt" in quiet and not {"to", "_assert_tensor_metadata"} & set(quiet)
    assert {"rsqrt", "to", "_assert_tensor_metadata"} <= set(noisy)


def test_edges_carry_symbolic_sizes():
    sizes = ({0: torch.export.Dim("batch")},)
    program = fxs.Surgery(
        nn.Linear(4, 6).eval(), (torch.randn(3, 4),), dynamic_shapes=sizes
    ).program
    assert "f32[batch,6]" in texts(fxs.draw(program).svg)


def test_a_graph_without_modules_folds_where_it_repeats():
    def repetitive(x, w):
        x = x.abs()
        for _ in range(20):
            x = x + (x @ w).relu().softmax(-1)
        return x.sum()

    s = fxs.Surgery(repetitive, (torch.randn(2, 4), torch.randn(4, 4)))
    assert layer_titles(fxs.draw(s.program)) == ["block 0–19", "×20"]
    s.bypass("relu_10")
    assert sum(title.startswith("×") for title in layer_titles(fxs.draw(s.program))) == 2


def test_a_graph_that_never_repeats_is_cut_into_parts():
    def irregular(x):
        for constant in range(100):
            x = x + constant
        return x

    drawing = fxs.draw(fxs.Surgery(irregular, (torch.randn(2),)).program)
    assert "add … add_23" in texts(drawing.svg) and drawing.svg.count('class="box') < 40


def test_nested_graphs_are_drawn_with_their_operands():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x.exp(),))

    svg = fxs.draw(fxs.Surgery(branching, (torch.randn(3),)).program, expand="*").svg
    assert 'data-tail="n:exp" data-head="n:true_graph_0/sin"' in svg
    assert 'data-tail="n:false_graph_0/cos" data-head="n:cond"' in svg


def test_a_view_too_large_says_so_and_how_to_get_a_smaller_one(s, any_graphviz):
    with pytest.raises(fxs.SurgeryError, match=r"more than 0.001 s.*within="):
        fxs.draw(s.program, expand="*", time_limit=0.001)


def test_bad_input_is_named(s, tmp_path):
    with pytest.raises(fxs.SurgeryError, match=r"Pass s\.program"):
        fxs.draw(s)
    with pytest.raises(fxs.SurgeryError, match=r"Did you mean 'layers\.0\.mlp'"):
        fxs.draw(s.program, within="layers.0.mpl")
    for given in ({"expand": True}, {"within": 3}):
        with pytest.raises(fxs.SurgeryError, match="named by its path or a glob"):
            fxs.draw(s.program, **given)
    for limit in (0, None, float("inf")):
        with pytest.raises(fxs.SurgeryError, match="number of seconds"):
            fxs.draw(s.program, time_limit=limit)
    with pytest.raises(fxs.ExportError, match=r"\.svg, \.png or \.dot"):
        fxs.draw(s.program).save(tmp_path / "g.jpg")


def test_a_module_has_a_box_for_each_call_and_no_link_leads_back():
    s = shared()
    for expand in ((), "layer", "*"):
        (scene,) = fxs.draw(s.program, expand=expand)._scenes.values()
        order = {node: index for index, node in enumerate(s.program.graph.nodes)}
        ends = [(link.tail.nodes[-1], link.head.nodes[0]) for link in scene.links]
        assert all(order[a] < order[b] for a, b in ends if a in order and b in order)
    shown = texts(fxs.draw(s.program, expand="*").svg)
    assert shown.count("relu · relu") == 6
    assert {text for text in shown if "call" in text} == {f"Residual · call {n}" for n in (1, 2, 3)}


def test_no_node_is_in_a_module_or_on_a_line_that_export_made_up():
    s = shared()
    assert s.select("sym_size") and "_empty" not in repr(s.summary()) + repr(s.program.modules)
    sources = {nodes.source_line(node) for node in s.program.names} - {None}
    assert {Path(source.file).name for source in sources} == {"support.py"}


def test_ties_and_dims_are_drawn_after_a_round_trip_too(tmp_path):
    loaded = fxs.Surgery(shared().save(tmp_path / "m.pt2"))
    assert {"  tied to head.weight", "f32[2*batch,4]"} <= set(texts(fxs.draw(loaded.program).svg))


@pytest.mark.parametrize("portable", [False, True])
def test_dims_keep_their_names_through_files(tmp_path, portable):
    rows, half = torch.export.Dim("rows"), torch.export.Dim("half")
    inputs = {"encode": (torch.randn(6, 8),), "decode": (torch.randn(6, 4),)}
    sizes = {"encode": ({0: rows},), "decode": ({0: 2 * half},)}
    s = fxs.Surgery(Codec().eval(), entries=inputs, dynamic_shapes=sizes)
    for name in ("first.pt2", "second.pt2"):
        s = fxs.Surgery(s.save(tmp_path / name, portable=portable))
        assert {"f32[rows,8]", "f32[2*half,4]"} <= set(texts(fxs.draw(s.entries).svg))
    assert s.select(shape=("rows", 4))


def test_tables_and_boxes_keep_the_end_of_a_path():
    s = deep(width=2)
    s.bypass("linear_1")
    assert ".leaves.leaf_1_end " in repr(s.diff())
    assert metrics.clipped("encoder." * 9 + "layers.17.attention").endswith(".layers.17.attention")
